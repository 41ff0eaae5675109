"""Keeps spawned workers from running a notebook's own script. This runs in the kernel.

Under `ipython script.py`, `%run`, or an editor that runs a file's cells, `__main__` has a file, and a spawned worker
starts by running it. A notebook's script cannot be run that way: it has magics, or comes to the same parallel call
again. The worker dies, and a `Pool` replaces it for ever. So such a file is left out, and workers start as a kernel's
do.
"""

from __future__ import annotations

import ast
import linecache
import os
import sys
import traceback
import warnings
from types import FrameType
from typing import Any

from nbsafe.definitions.source.statements import SCOPES
from nbsafe.definitions.source.text import quietly
from nbsafe.libraries.hooks import Hooks, Proceed, Stop

_MAIN_PATH = "init_main_from_path"
_BRANCHES = ("If", "IfExp", "While", "Try", "TryStar", "Match")
_ADVICE = 'Put the parallel call under `if __name__ == "__main__":`'


def hook_spawn(hooks: Hooks, spawn: Any) -> None:
    run_as_cells: set[str] = set()  # remembered for a pool's later workers, which start on another thread

    @hooks.around(spawn, "get_preparation_data")
    def get_preparation_data(proceed: Proceed, name: str) -> dict[str, Any]:
        data: dict[str, Any] = proceed(name)
        path = data.get(_MAIN_PATH)
        if path is not None and (path in run_as_cells or _is_a_notebook(path)):
            run_as_cells.add(path)
            del data[_MAIN_PATH]  # so workers start as a kernel's do
        return data


def _is_a_notebook(path: str) -> bool:
    """Whether a worker would certainly fail in the file. Stop the call if doing without the file cannot help.

    it is not Python, is an .ipynb, or certainly runs a magic       True
    it has a `__main__` guard, or the call is not part of it        False
    the call is under a branch, which a worker may not take         False, with a warning
    the call is in the file, which is being run as a plain script   `Stop`
    the call is in the file, which is being run as cells            True
    """
    try:
        with open(path, "rb") as file, quietly():
            script = ast.parse(file.read())
    except OSError:
        return False
    except (SyntaxError, ValueError):
        return True
    if path.endswith(".ipynb") or any(map(_runs_a_magic, script.body)):
        return True
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if _is_mains(frame)]
    if not frames or _tells_workers_apart(script):
        return False
    places = [_nodes_around(frame) for frame in frames]
    statements = {ast.dump(statement) for statement in script.body}
    if frames[-1].f_code.co_name != "<module>" or not places[-1] or ast.dump(places[-1][0]) not in statements:
        return False  # the call was typed at the prompt, and the file may only define things
    problem = f"each worker starts by running {os.path.basename(path)} from the top"
    if any(type(node).__name__ in _BRANCHES for place in places for node in place):
        warnings.warn(f"{problem}. If it comes to this call again, the call never ends. {_ADVICE}.", stacklevel=1)
        return False
    if _is_same_file(frames[-1].f_code.co_filename, path):
        raise Stop(
            RuntimeError(
                f"{problem}, and would come to this call again. The file is not being run as cells, so nothing in it "
                f"is portable. {_ADVICE}, or run the notebook itself, as with `ipython notebook.ipynb`."
            )
        )
    return True


def _runs_a_magic(node: ast.AST) -> bool:
    """Whether running it must call something like `get_ipython().run_line_magic(...)`, as nbconvert writes."""
    match node:
        case ast.Attribute(ast.Call(ast.Name("get_ipython"))):
            return True
    is_certain = type(node).__name__ not in _BRANCHES and not isinstance(node, (*SCOPES, ast.Lambda, ast.BoolOp))
    return is_certain and any(map(_runs_a_magic, ast.iter_child_nodes(node)))


def _tells_workers_apart(script: ast.Module) -> bool:
    """Whether the script has something like `if __name__ == "__main__":`."""
    for node in ast.walk(script):
        match node:
            case ast.Constant("__main__" | "__mp_main__"):
                return True
            case ast.Name(name) | ast.Attribute(attr=name) if name in ("parent_process", "current_process"):
                return True
    return False


def _is_mains(frame: FrameType) -> bool:
    return frame.f_globals is vars(sys.modules["__main__"])


def _nodes_around(frame: FrameType) -> list[ast.AST]:
    """Give what holds the line that the frame is running, outermost first."""
    try:
        with quietly():
            tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):
        return []
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr))
    return [node for node in nodes if node.lineno <= frame.f_lineno <= (node.end_lineno or 0)]


def _is_same_file(first: str, second: str) -> bool:
    return os.path.exists(first) and os.path.samefile(first, second)
