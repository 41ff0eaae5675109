"""Reads, in the kernel, the files that a new worker will run: the user's own modules, and its `__main__`.

A notebook has no main file. A script does, and so does a kernel after `%run -i`, or under an editor that runs a
script's cells.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import re
import sys
from collections import Counter
from collections.abc import Hashable

from nbsafe.definitions.parts import own_variables
from nbsafe.definitions.source.bytecode import nested_code
from nbsafe.definitions.source.cell import outside_functions
from nbsafe.definitions.source.text import quietly
from nbsafe.guard.objects import notebook
from nbsafe.guard.workers.fingerprints import of_code
from nbsafe.snapshot.route import Route


class SourceFile:
    """A Python file as it is on the disk, which may differ from the module that the kernel imported. It is not run."""

    def __init__(self, path: str) -> None:
        with open(path, "rb") as file, quietly():
            source = file.read()
            tree = ast.parse(source)
            code = compile(tree, path, "exec", dont_inherit=True)
        # Every word in its text, and `*` if it has a star import.
        self.words = set(re.findall(r"\w+|(?<=import )\*", source.decode(errors="replace")))
        # What `of_code` gives for each function, so that one in the kernel can be looked for here.
        self.functions: set[Hashable] = set(map(of_code, nested_code(code)))
        # The names that some function assigns, after `global`.
        self.reassigned = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
        # The values of the names whose only mention outside functions gives them a literal, as `RATE = 2` does.
        self.literals: dict[str, object] = {}
        mentions = Counter(getattr(node, "id", None) or getattr(node, "name", None) for node in outside_functions(tree))
        for statement in tree.body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    if mentions[name] == 1 and "*" not in mentions:  # a star import may replace any name
                        with contextlib.suppress(ValueError, TypeError):
                            self.literals[name] = ast.literal_eval(value)


def modified(module: str) -> float:
    """When a module's file was last changed, or 0 if it has none."""
    try:
        return os.stat(own_variables(sys.modules[module])["__file__"]).st_mtime
    except (KeyError, TypeError, OSError):
        return 0.0


def file_of(module: str) -> SourceFile | None:
    """A module's source file as it is now. None if it has no file, or one that does not compile."""
    return _read(vars(sys.modules[module])["__file__"], when) if (when := modified(module)) else None


@functools.lru_cache(maxsize=64)
def _read(path: str, when: float) -> SourceFile | None:
    """`when` is only part of the cache's key, so that an edited file is read again."""
    try:
        return SourceFile(path)
    except (OSError, SyntaxError, ValueError):
        return None


def has_main_file() -> bool:
    """Whether `__main__` names a file or a module. multiprocessing runs that again in each spawned worker."""
    return bool(notebook().get("__file__") or getattr(notebook().get("__spec__"), "name", None))


def workers_may_define(route: Route, qualified_name: str) -> bool:
    """Whether workers may get this name by running the main file. Those of loky and Dask do not run it.

    It errs towards yes, so as to raise no false alarm. Any mention of the name will do; and so will `exec`, `globals`,
    a star import, or a file that cannot be read.
    """
    if not has_main_file() or (route.copies_globals and not route.starts_process):
        return False
    file = file_of("__main__")
    return file is None or not {qualified_name.partition(".")[0], "exec", "globals", "*"}.isdisjoint(file.words)
