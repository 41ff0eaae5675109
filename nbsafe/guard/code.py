"""What a function does with global names, from its bytecode and its source."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import textwrap
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

MUTATORS = frozenset({"append", "appendleft", "extend", "add", "insert", "update", "setdefault"})


class GlobalUse(NamedTuple):
    names: tuple[str, ...]  # every global that it reads or writes, in order of appearance
    assigned: frozenset[str]
    assigned_first: frozenset[str]  # assigned before any read, so their earlier value does not matter
    imports: tuple[str, ...]


class Changes(NamedTuple):
    changed: frozenset[str]  # `name = ...` after `global name`, `name[k] = ...`, `name.append(...)`
    consulted: frozenset[str]  # read for any other purpose than changing them
    environment_reads: tuple[str, ...] = ()  # variables that it looks up by a literal name, and does not set


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=4096)
def mentioned_names(code: CodeType) -> frozenset[str]:
    """Every name or attribute in the code, and the strings that it might give to `getattr`."""
    names: set[str] = set()
    for part in nested_code(code):
        names.update(part.co_names)
        names.update(text for text in part.co_consts if isinstance(text, str) and text.isidentifier())
    return frozenset(names)


@functools.lru_cache(maxsize=4096)
def global_use(code: CodeType) -> GlobalUse:
    first_operation: dict[str, str] = {}
    assigned, imports = set(), []
    for part in nested_code(code):
        for instruction in dis.get_instructions(part):
            if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"):
                first_operation.setdefault(instruction.argval, instruction.opname)
            if instruction.opname == "STORE_GLOBAL":
                assigned.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                imports.append(instruction.argval)
    first = frozenset(name for name, operation in first_operation.items() if operation == "STORE_GLOBAL")
    return GlobalUse(tuple(first_operation), frozenset(assigned), first, tuple(imports))


@functools.lru_cache(maxsize=4096)
def changes(code: CodeType) -> Changes:
    use = global_use(code)
    try:
        tree = ast.parse(textwrap.dedent("".join(inspect.getsourcelines(code)[0])))
    except Exception:  # no source, or a lambda in the middle of a statement
        return Changes(use.assigned, frozenset(use.names) - use.assigned_first)
    receivers = {receiver for node in ast.walk(tree) if (receiver := _changed_in_place(node))}
    loads = {node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    changed = use.assigned | {node.id for node in receivers}
    consulted = frozenset(node.id for node in loads - receivers)
    return Changes(changed & set(use.names), consulted & set(use.names), _environment_reads(tree))


def _environment_reads(tree: ast.Module) -> tuple[str, ...]:
    read: set[str] = set()
    written: set[str] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(value=table, slice=ast.Constant(value=str(name))):
                if ast.unparse(table).endswith("environ"):
                    (read if isinstance(node.ctx, ast.Load) else written).add(name)
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("environ.get", "getenv")):
                    read.add(name)
    return tuple(sorted(read - written))


def _changed_in_place(node: ast.AST) -> ast.Name | None:
    match node:
        case ast.Subscript(value=target, ctx=ast.Store()) | ast.Attribute(value=target, ctx=ast.Store()):
            pass
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=target, attr=method))) if method in MUTATORS:
            pass
        case _:
            return None
    while isinstance(target, ast.Subscript):
        target = target.value
    return target if isinstance(target, ast.Name) else None
