"""The import statements with which a written module gets what the notebook imported. It runs in any process."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from nbsafe.definitions.parts import is_importable, is_instance
from nbsafe.snapshot.sending.origin import Origin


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
    submodules = {each for each in origin.imports.submodules if each.startswith(module + ".")}
    if "__path__" in vars(value):  # it is a package
        submodules.update(f"{module}.{each}" for each in attributes if is_instance(vars(value).get(each), ModuleType))
    lines = [f"import {each}" for each in sorted(submodules & sys.modules.keys())]
    if module == name:
        return lines or [f"import {module}"]
    # `import scipy.stats` binds `scipy`, which in the notebook may be a variable.
    package = module.partition(".")[0]
    is_free = origin.namespace.get(package, sys.modules[package]) is sys.modules[package]
    return [f"import {module} as {name}", *(lines if is_free else ())]


def in_order(lines: Iterable[str]) -> list[str]:
    """Sort import lines much as isort does: `__future__`, the standard library, then the rest."""

    def rank(line: str) -> tuple[bool, bool, bool, str]:
        package = line.split()[1].partition(".")[0]
        return package != "__future__", package not in sys.stdlib_module_names, line.startswith("from"), line

    return sorted(set(lines), key=rank)
