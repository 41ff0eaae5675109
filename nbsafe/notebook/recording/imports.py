"""The notebook's imports: noted as cells run, and written out again for a module."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType

from nbsafe.definitions.parts import is_importable, is_instance
from nbsafe.definitions.source.statements import bound_names, in_scope
from nbsafe.snapshot.sending.origin import Origin

_WIDTH = 88


def note_imports(tree: ast.Module, origin: Origin) -> None:
    """Notes where each imported name comes from, before the cell runs, so that a worker can import it too."""
    imports = origin.imports
    for statement in in_scope(tree.body):
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                imports.expect(alias.name)
                _note_statement(ast.Import([alias]), origin)
                package, _, submodule = alias.name.rpartition(".")
                if package:
                    imports.submodules.add(alias.name)
                if package and alias.asname:
                    imports.names[alias.asname] = (package, submodule)
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            imports.expect(statement.module)
            for alias in statement.names:
                if alias.name != "*":
                    _note_statement(ast.ImportFrom(statement.module, [alias], 0), origin)
                    imports.names[alias.asname or alias.name] = (statement.module, alias.name)
                elif statement.module not in imports.stars:
                    imports.stars.insert(0, statement.module)  # the latest wins


def _note_statement(statement: ast.stmt, origin: Origin) -> None:
    [name] = bound_names(statement)
    origin.imports.bound.add(name)
    origin.import_statements[name] = ast.unparse(statement)


def import_lines(name: str, value: object, origin: Origin, attributes: Iterable[str]) -> list[str]:
    """Statements that bind `name` to `value` in another process; none if it is the notebook's own."""
    source = origin.import_source(name, value)
    if source is None and is_instance(value, FunctionType | type) and is_importable(value):
        source = (value.__module__, value.__qualname__)
    if source is not None and "." not in source[1]:
        return [f"from {source[0]} import {source[1]}" + (f" as {name}" if source[1] != name else "")]
    if not is_instance(value, ModuleType) or sys.modules.get(module := value.__name__) is not value:
        return []
    if not all(part.isidentifier() for part in module.split(".")):
        return []
    if module != name:
        return [f"import {module} as {name}"]
    named = {each for each in origin.imports.submodules if each.startswith(module + ".")}
    named.update(f"{module}.{attribute}" for attribute in attributes if _is_submodule(sys.modules[module], attribute))
    return [f"import {each}" for each in sorted(named & sys.modules.keys()) or [module]]


def _is_submodule(package: ModuleType, attribute: str) -> bool:
    name = f"{package.__name__}.{attribute}"
    return "__path__" in vars(package) and name in sys.modules and vars(package).get(attribute) is sys.modules[name]


def in_order(lines: Iterable[str]) -> list[str]:
    """As isort would have them, near enough: `__future__`, the standard library, then the rest."""

    def rank(line: str) -> tuple[bool, bool, bool, str]:
        package = line.split()[1].partition(".")[0]
        return package != "__future__", package not in sys.stdlib_module_names, line.startswith("from"), line

    merged: list[str] = []
    for line in sorted(set(lines), key=rank):
        start, _, names = line.partition(" import ")
        if names and merged and merged[-1].startswith(start + " import ") and len(merged[-1] + names) < _WIDTH - 2:
            merged[-1] += f", {names}"
        else:
            merged.append(line)
    return merged
