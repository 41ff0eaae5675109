"""Keeps spawned workers from running a notebook's own file. This runs in the kernel.

Under `ipython script.py`, `%run`, or an editor that runs a file's cells, `__main__` has a file, and a spawned worker
starts by running it. A notebook cannot be run that way: it has magics, or comes to the same parallel call again. The
worker dies, and a `Pool` replaces it for ever. So such a file is left out, and workers start as a kernel's do.

A file that workers may be able to run is left to them, since they may find the task in it.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
import os
import sys
import traceback
from types import FrameType
from typing import Any

from nbsafe.definitions.source.text import quietly
from nbsafe.libraries.hooks import Hooks, Proceed, Stop

_MAIN_PATH = "init_main_from_path"
_BRANCHES = ("If", "IfExp", "While", "Try", "TryStar", "Match")
# A script with any of these may tell workers from their parent, as `if __name__ == "__main__":` does.
_GUARDS = ("__main__", "__mp_main__", "parent_process", "current_process")
_NOT_CELLS = (
    "each worker starts by running {} from the top, and would come to this call again. The file is not being run as "
    'cells, so nothing in it is portable. Put the parallel call under `if __name__ == "__main__":`.'
)


def hook_spawn(hooks: Hooks, spawn: Any) -> None:
    notebooks: set[str] = set()  # remembered for a pool's later workers, which start on another thread

    @hooks.around(spawn, "get_preparation_data")
    def get_preparation_data(proceed: Proceed, name: str) -> Any:
        data = proceed(name)
        if (path := data.get(_MAIN_PATH)) and (path in notebooks or _is_a_notebook(path)):
            notebooks.add(data.pop(_MAIN_PATH))
        return data


def _is_a_notebook(path: str) -> bool:
    """Whether a worker would certainly fail in the file: it is not Python, or runs a magic, or makes this very call.

    In the last case, leaving the file out helps only if it is being run as cells. Otherwise the call is stopped.
    """
    try:
        with open(path, "rb") as file, quietly():
            script = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError) as error:
        return not isinstance(error, OSError)
    statements = [ast.unparse(statement) for statement in script.body]
    # nbconvert writes each magic as a call such as `get_ipython().run_line_magic(...)`.
    if path.endswith(".ipynb") or any(each.startswith("get_ipython().") for each in statements):
        return True
    main = vars(sys.modules["__main__"])
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals is main]
    places = [_nodes_around(frame) for frame in frames]
    if not places or not places[-1] or ast.unparse(places[-1][0]) not in statements:
        return False  # the call was typed at a prompt, and the file may only define things
    may_skip_call = any(type(node).__name__ in _BRANCHES for place in places for node in place)
    if may_skip_call or any(word in each for word in _GUARDS for each in statements):
        return False
    if os.path.realpath(frames[-1].f_code.co_filename) == os.path.realpath(path):
        raise Stop(RuntimeError(_NOT_CELLS.format(os.path.basename(path))))
    return True


def _nodes_around(frame: FrameType) -> list[ast.AST]:
    """Give the statements and expressions that hold the line which the frame is running, outermost first."""
    with contextlib.suppress(SyntaxError, ValueError), quietly():
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        nodes = [node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr)]
        return [node for node in nodes if node.lineno <= frame.f_lineno <= (node.end_lineno or 0)]
    return []
