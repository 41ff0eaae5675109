"""Answers "what does this source change?", for a cell's statements and for a function's body.

Everything here reads source, so it says what code *may* do. The guard uses it to explain and to advise.
`notebook/resets.py` uses it to find the statements to watch, and counts a reset only when one of them has run. Only
`sending/shared_arguments.py` acts on an answer, where it must choose before a task runs between two valid results.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import textwrap
from collections.abc import Iterator
from types import CodeType
from typing import Literal, NamedTuple

from nbsafe.definitions.source.bytecode import global_use, mentioned_names
from nbsafe.definitions.source.statements import parse_quietly

# The methods of built-in containers that are called as a statement to put something in.
MUTATORS = frozenset({"append", "appendleft", "extend", "add", "insert", "update", "setdefault"})
ENVIRONMENT = frozenset({"environ", "getenv"})  # code that mentions neither reads no environment variable


class Effect(NamedTuple):
    """One assignment, deletion or bare call.

    | Source                   | `kind`      | `names`                     |
    | ------------------------ | ----------- | --------------------------- |
    | `rate = 2`               | "name"      | ("rate",)                   |
    | `config.rate = 2`        | "attribute" | ("config", "rate")          |
    | `config.paths["a"] = 2`  | "item"      | ("config", "paths")         |
    | `config.paths.clear()`   | "call"      | ("config", "paths", "clear") |
    """

    names: tuple[str, ...]
    kind: Literal["name", "attribute", "item", "call"]
    node: ast.expr

    @property
    def changed(self) -> tuple[str, ...] | None:
        """The dotted name that is rebound or changed in place. None for a call whose effect is unknown."""
        if self.kind != "call":
            return self.names
        return self.names[:-1] if len(self.names) > 1 and self.names[-1] in MUTATORS else None


def effects_in(tree: ast.AST) -> Iterator[Effect]:
    """Every effect in the tree, including those inside functions."""
    return filter(None, map(effect_of, ast.walk(tree)))


def effect_of(node: ast.AST) -> Effect | None:
    """The effect of an assignment's or deletion's target, or of a statement that is only a call.

    None for any other node, and for one that does not begin with a name, such as `make().rate = 2`.
    """
    match node:
        case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
            return Effect((name,), "name", node)
        case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
            if names := dotted_name(node):
                has_subscript = any(isinstance(part, ast.Subscript) for part in ast.walk(node))
                return Effect(names, "item" if has_subscript else "attribute", node)
        case ast.Expr(value=ast.Call(ast.Name(id="setattr"), [owner, ast.Constant(value=str(name)), _]) as call):
            if names := dotted_name(owner):
                return Effect((*names, name), "attribute", call)
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=receiver, attr=method)) as call):
            if names := dotted_name(receiver):
                return Effect((*names, method), "call", call)
        case ast.Expr(value=ast.Call(func=ast.Name(id=name)) as call):
            return Effect((name,), "call", call)
    return None


def dotted_name(node: ast.expr) -> tuple[str, ...]:
    """The names in `a.b.c[0].d`, up to the first subscript. Empty if the expression does not begin with a name."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        attributes = [node.attr, *attributes] if isinstance(node, ast.Attribute) else []
        node = node.value
    return (node.id, *attributes) if isinstance(node, ast.Name) else ()


class FunctionChanges(NamedTuple):
    """What calling a function may change, going by its own statements and not by those of the functions it calls."""

    changed: frozenset[str]  # globals: `name = ...` after `global name`, `name[key] = ...`, `name.append(...)`
    attributes: frozenset[str]  # of any object, that it assigns or changes in place


@functools.lru_cache(maxsize=4096)
def changes(code: CodeType) -> FunctionChanges:
    """What a function's own statements change. Without its source, only the globals that it assigns are known."""
    use = global_use(code)
    targets = [effect.changed for effect in effects_in(source_of(code)) if effect.changed]
    changed = {target[0] for target in targets}.intersection(use.names)
    return FunctionChanges(use.assigned | changed, frozenset(name for target in targets for name in target[1:]))


@functools.lru_cache(maxsize=4096)
def changes_an_argument(code: CodeType) -> bool:
    """Whether a function has a statement like `row["a"] = 1`, `image -= dark` or `graph.remove_node(0)`."""
    tree, parameters = source_of(code), set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self"}
    augmented = [node.target for node in ast.walk(tree) if isinstance(node, ast.AugAssign)]
    effects = [each for each in effects_in(tree) if each.names[0] in parameters]
    return any(len(each.names) > 1 or each.kind == "item" or each.node in augmented for each in effects)


@functools.lru_cache(maxsize=4096)
def tests_identity(code: CodeType) -> bool:
    """Whether a function calls `id`, or uses `is` on something other than a constant such as None."""
    comparisons = [node for node in ast.walk(source_of(code)) if isinstance(node, ast.Compare)]
    pairs = [pair for each in comparisons for pair in zip(each.ops, each.comparators, strict=True)]
    uses_is = any(isinstance(op, ast.Is | ast.IsNot) and not isinstance(other, ast.Constant) for op, other in pairs)
    return uses_is or "id" in global_use(code).names


@functools.lru_cache(maxsize=4096)
def environment_reads(code: CodeType) -> tuple[str, ...]:
    """The environment variables that a function looks up by a literal name, and does not set itself."""
    read: set[str] = set()
    written: set[str] = set()
    for node in ast.walk(source_of(code)) if ENVIRONMENT & mentioned_names(code) else ():
        match node:
            case ast.Subscript(table, ast.Constant(str(name))) if ast.unparse(table).endswith("environ"):
                (read if isinstance(node.ctx, ast.Load) else written).add(name)
            case ast.Call(get, [ast.Constant(str(name)), *_]) if ast.unparse(get).endswith(("environ.get", "getenv")):
                read.add(name)
    return tuple(sorted(read - written))


@functools.lru_cache(maxsize=4096)
def only_tested_for(code: CodeType) -> frozenset[str]:
    """The names that a function uses nowhere but in `isinstance(x, name)`, so that it cannot be calling them."""
    if "isinstance" not in mentioned_names(code):
        return frozenset()
    nodes = list(ast.walk(source_of(code)))
    tests = [node for node in nodes if isinstance(node, ast.Call) and dotted_name(node.func) == ("isinstance",)]
    tested = {node for test in tests for classes in test.args[1:] for node in ast.walk(classes)}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    return frozenset(node.id for node in names) - {node.id for node in names if node not in tested}


@functools.lru_cache(maxsize=4096)
def attributes_used(code: CodeType, name: str) -> frozenset[str] | None:
    """The attributes through which a function uses a name, as in `file.name`. None if it also uses it otherwise."""
    nodes = list(ast.walk(source_of(code)))
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
    attributes = [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.value in uses]
    return frozenset(attributes) if len(attributes) == len(uses) > 0 else None


def source_of(code: CodeType) -> ast.Module:
    """The function's statement, parsed; or an empty module if that cannot be had.

    It does not use `inspect.getsource`, which searches every imported module for each function of a notebook.
    """
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    try:
        return parse_quietly(textwrap.dedent("".join(inspect.getblock(lines))))
    except Exception:  # there are no lines, or it is a lambda in the middle of a statement
        return ast.Module([], [])
