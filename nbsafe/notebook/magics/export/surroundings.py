"""What the module's results depend on, and no name of it holds: the state of other modules, and the user's files.

The report names these. The module does not set them, since its import would then change its user's own program.
"""

from __future__ import annotations

import ast
import os
import re
import sys
from collections.abc import Iterator
from types import ModuleType

from nbsafe.guard.objects import MISSING, is_user_module
from nbsafe.guard.sources import Sources
from nbsafe.guard.workers import options
from nbsafe.guard.workers.assignments import changes_in
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.tasks.kernel.host import Host
from nbsafe.tasks.settings import Environment


def imports_for_effect(origin: Origin, sources: Sources) -> list[str]:
    """Of modules that no cell then uses, as in `from sklearn.experimental import enable_iterative_imputer`."""
    used = {node.id for cell in sources.cells for node in ast.walk(cell.tree) if isinstance(node, ast.Name)}
    return [
        f"from {package} import {name}"
        for name, (package, original) in origin.imports.names.items()
        if name == original and name not in used and isinstance(origin.namespace.get(name), ModuleType)
    ]


class Surroundings:
    def __init__(self, text: str, packages: set[str], sources: Sources) -> None:
        self._text, self._sources = text, sources
        # A function or a set-up cell may import more than the module's own first lines do.
        used = packages | set(re.findall(r"(?m)^\s*(?:from|import)\s+(\w+)", text))
        self._modules = {name: each for name, each in sys.modules.copy().items() if name.partition(".")[0] in used}

    @property
    def packages(self) -> set[str]:
        return {name for name in self._modules if "." not in name}

    def own_files(self) -> list[str]:
        """No installer will give these to whoever gets the module."""
        tops = [each for name, each in sorted(self._modules.items()) if "." not in name and is_user_module(each)]
        return [str(each.__file__).removesuffix(f"{os.sep}__init__.py") for each in tops]

    def changes(self) -> list[str]:
        return list(dict.fromkeys([*self._options(), *self._attributes(), *self._variables()]))

    def _is_left_out(self, line: str) -> bool:
        """False for one in an exported function or set-up cell."""
        return line.strip() not in self._text

    def _options(self) -> Iterator[str]:
        for setter in options.SETTERS:
            if setter.library in self._modules and (changed := options.changed(setter)):
                lines = (line for cell in self._sources.cells for line in cell.lines)
                if any(re.search(setter.pattern, line) and self._is_left_out(line) for line in lines):
                    yield f"{setter.library}'s " + ", ".join(f"{name} = {value!r}" for name, value in changed.items())

    def _attributes(self) -> Iterator[str]:
        for target, _, place in changes_in(self._sources, self._modules):
            is_used = target.module in self._modules and target.value() is not MISSING
            if is_used and self._is_left_out(place.cell.lines[place.line - 1]):
                yield f"{target.module}.{target.attribute}"

    def _variables(self) -> Iterator[str]:
        """Never their values, which may be passwords."""
        if part := Host.here().reader.read().get(Environment.name):
            for name, value in part.values.items():
                quoted = f"[\"']{re.escape(name)}[\"']"
                is_set_there = re.search(rf"{quoted}\]\s*=(?!=)", self._text)
                if value != part.defaults.get(name) and re.search(quoted, self._text) and not is_set_there:
                    yield f"the environment variable {name}"
