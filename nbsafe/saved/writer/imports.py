"""The import statements with which a written module gets what the notebook imported."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from nbsafe.definitions.parts import is_importable, is_instance
from nbsafe.snapshot.sending.origin import Origin

_LINE_LENGTH = 88


def import_lines(name: str, value: Any, origin: Origin, attributes: Iterable[str] = ()) -> list[str]:
    """Give the statements that bind `name` to `value` in another process, or none if the notebook made the value.

    `attributes` are those that the code uses. `import xml` does not bring `xml.dom`, which the kernel happens to have.
    """
    source = origin.import_source(name, value)
    if source is None and is_instance(value, FunctionType | type) and is_importable(value):
        source = (value.__module__, value.__qualname__)
    if source is not None and "." not in source[1]:
        module, original = source
        return [f"from {module} import {original}" + (f" as {name}" if original != name else "")]
    if not is_instance(value, ModuleType) or sys.modules.get(module := value.__name__) is not value:
        return []
    if not all(step.isidentifier() for step in module.split(".")):
        return []
    submodules = {each for each in origin.imports.submodules if each.startswith(module + ".")}
    submodules.update(f"{module}.{each}" for each in attributes if _is_submodule(value, each))
    lines = [f"import {each}" for each in sorted(submodules & sys.modules.keys())]
    if module == name:
        return lines or [f"import {module}"]
    # `import scipy.stats` binds `scipy`, which in the notebook may be a variable.
    package = module.partition(".")[0]
    is_free = origin.namespace.get(package, sys.modules[package]) is sys.modules[package]
    return [f"import {module} as {name}", *(lines if is_free else ())]


def _is_submodule(package: Any, attribute: str) -> bool:
    submodule = sys.modules.get(f"{package.__name__}.{attribute}")
    return "__path__" in vars(package) and submodule is not None and vars(package).get(attribute) is submodule


def home_of(obj: object, module: object, name: object) -> tuple[str, str] | None:
    """Find the module from which any process can import `obj`, and its name there. None if there is no such module.

    A whole package is preferred to the submodule that defines it. Only modules that are imported already are tried.
    """
    if not isinstance(module, str) or not isinstance(name, str):
        return None
    package = module.partition(".")[0]
    if package in ("__main__", "__mp_main__", "nbsafe"):
        return None
    for candidate in (package, module):
        try:
            if operator.attrgetter(name)(sys.modules[candidate]) is obj:
                return candidate, name
        except (KeyError, AttributeError):
            continue
    return None


def package_of(import_line: str) -> str:
    """Give the top-level package that an import statement names: `scipy` for `from scipy.stats import norm`."""
    return import_line.split()[1].partition(".")[0]


def in_order(lines: Iterable[str]) -> list[str]:
    """Sort and merge import lines much as isort does: `__future__`, the standard library, then the rest."""

    def rank(line: str) -> tuple[bool, bool, bool, str]:
        package = package_of(line)
        return package != "__future__", package not in sys.stdlib_module_names, line.startswith("from"), line

    merged: list[str] = []
    for line in sorted(set(lines), key=rank):
        start, _, names = line.partition(" import ")
        continues_last = names and merged and merged[-1].startswith(f"{start} import ")
        if continues_last and len(f"{merged[-1]}, {names}") < _LINE_LENGTH:
            merged[-1] += f", {names}"
        else:
            merged.append(line)
    return merged
