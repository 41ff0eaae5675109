"""The file that a spawned worker runs as its `__main__`.

A notebook has none. A script does, and so does a kernel after `%run -i`, or under an editor that runs a script's cells.
"""

from __future__ import annotations

import ast
import functools
import os

from nbsafe.definitions.source.cell import outside_functions
from nbsafe.definitions.source.text import quietly
from nbsafe.guard.objects import main_is_importable, notebook
from nbsafe.snapshot.route import Route


def is_run_by_workers(route: Route) -> bool:
    """multiprocessing's workers run it. loky's and Dask's do not."""
    return route.pickler in ("pickle", "dill") or route.starts_process


def may_define(qualified_name: str) -> bool:
    """False only if workers certainly will not find this name there."""
    if not main_is_importable():
        return False
    tree, name = read(), qualified_name.partition(".")[0]
    return tree is None or any(_may_bind(node, name) for node in ast.walk(tree))


def _may_bind(node: ast.AST, name: str) -> bool:
    match node:
        case ast.FunctionDef(name=bound) | ast.AsyncFunctionDef(name=bound) | ast.ClassDef(name=bound):
            return bound == name
        case ast.Name(id=bound, ctx=context):
            return bound in ("exec", "globals") or (bound == name and isinstance(context, ast.Store))
        case ast.alias():
            return (node.asname or node.name) in (name, "*")
    return False


def definition_of(name: str) -> ast.AST | None:
    """The file's last `def` or `class` statement for this name."""
    tree = read() if main_is_importable() else None
    return last_definition(tree, name) if tree else None


def last_definition(tree: ast.Module, name: str) -> ast.AST | None:
    statements = (node for node in outside_functions(tree) if isinstance(node, ast.stmt))
    return next((node for node in list(statements)[::-1] if getattr(node, "name", None) == name), None)


def read() -> ast.Module | None:
    try:
        path = notebook()["__file__"]
        return _parse(path, os.stat(path).st_mtime_ns)
    except (KeyError, TypeError, OSError, SyntaxError, ValueError):
        return None


@functools.lru_cache(maxsize=4)
def _parse(path: str, modified: int) -> ast.Module:
    with open(path, "rb") as file, quietly():
        return ast.parse(file.read())
