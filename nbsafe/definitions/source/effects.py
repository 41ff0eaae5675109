"""What a function changes, and what it only consults, from its source."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import textwrap
from types import CodeType
from typing import NamedTuple

from nbsafe.definitions.source.bytecode import global_use, mentioned_names
from nbsafe.definitions.source.statements import parse_quietly

MUTATORS = frozenset({"append", "appendleft", "extend", "add", "insert", "update", "setdefault"})
ENVIRONMENT = frozenset({"environ", "getenv"})


class Changes(NamedTuple):
    changed: frozenset[str]  # `name = ...` after `global name`, `name[k] = ...`, `name.append(...)`
    consulted: frozenset[str]  # read for any other purpose than changing them
    attributes: frozenset[str] = frozenset()  # of any object, that it assigns or changes in place
    environment_reads: tuple[str, ...] = ()  # variables that it looks up by a literal name, and does not set


@functools.lru_cache(maxsize=4096)
def changes(code: CodeType) -> Changes:
    use = global_use(code)
    needs_source = use.stores or not mentioned_names(code).isdisjoint(MUTATORS | ENVIRONMENT)
    if not needs_source or (tree := _source_of(code)) is None:
        return Changes(use.assigned, frozenset(use.names) - use.assigned_first)
    targets = [target for node in ast.walk(tree) if (target := _changed_in_place(node))]
    receivers = {target for target in targets if isinstance(target, ast.Name)}
    stored = (node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), ast.Store))
    attributes = frozenset(node.attr for node in (*targets, *stored) if isinstance(node, ast.Attribute))
    loads = {node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    changed = use.assigned | {node.id for node in receivers}
    consulted = frozenset(node.id for node in loads - receivers)
    return Changes(changed & set(use.names), consulted & set(use.names), attributes, _environment_reads(tree))


@functools.lru_cache(maxsize=4096)
def only_tested_for(code: CodeType) -> frozenset[str]:
    """The names that appear nowhere but in `isinstance(x, name)`."""
    tree = _source_of(code) if "isinstance" in mentioned_names(code) else None
    nodes = list(ast.walk(tree)) if tree else []
    tests = (node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance")
    tested = {node for test in tests for classes in test.args[1:] for node in ast.walk(classes)}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    return frozenset(node.id for node in names) - {node.id for node in names if node not in tested}


def _source_of(code: CodeType) -> ast.Module | None:
    """Not by `inspect.getsource`, which searches every module for each function of a notebook."""
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    try:
        return parse_quietly(textwrap.dedent("".join(inspect.getblock(lines)))) if lines else None
    except Exception:  # a lambda in the middle of a statement
        return None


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


def _changed_in_place(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Subscript(value=target, ctx=ast.Store()) | ast.Attribute(value=target, ctx=ast.Store()):
            pass
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=target, attr=method))) if method in MUTATORS:
            pass
        case _:
            return None
    while isinstance(target, ast.Subscript):
        target = target.value
    return target
