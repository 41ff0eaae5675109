"""What a module's file says now, and so what a worker gets when it imports the module."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
from collections import Counter
from collections.abc import Hashable
from types import ModuleType
from typing import NamedTuple

from nbsafe.definitions.source.bytecode import nested_code
from nbsafe.definitions.source.cell import outside_functions
from nbsafe.definitions.source.text import quietly
from nbsafe.guard.objects import attributes
from nbsafe.guard.workers.fingerprints import of_code


class ModuleFile(NamedTuple):
    code: frozenset[Hashable]  # of each function in it
    literals: dict[str, object]  # names whose only mention outside functions gives them a literal
    reassigned: frozenset[str]  # by a function, after `global`


def modified(module: ModuleType) -> float:
    try:
        return os.stat(attributes(module)["__file__"]).st_mtime
    except (KeyError, TypeError, OSError):
        return 0.0


def read(module: ModuleType) -> ModuleFile | None:
    return _read(attributes(module)["__file__"], when) if (when := modified(module)) else None


@functools.lru_cache(maxsize=64)
def _read(path: str, when: float) -> ModuleFile | None:
    try:
        with open(path, "rb") as file, quietly():
            tree = ast.parse(file.read())
            code = compile(tree, path, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError):
        return None
    reassigned = frozenset(name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names)
    return ModuleFile(frozenset(map(of_code, nested_code(code))), _literals(tree), reassigned)


def _literals(tree: ast.Module) -> dict[str, object]:
    mentions = Counter(node.id for node in outside_functions(tree) if isinstance(node, ast.Name))
    mentions.update(node.asname or node.name for node in outside_functions(tree) if isinstance(node, ast.alias))
    if "*" in mentions:  # a star import may replace any of them
        return {}
    found = {}
    for statement in tree.body:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ) if mentions[name] == 1:
                with contextlib.suppress(ValueError, TypeError):
                    found[name] = ast.literal_eval(value)
    return found
