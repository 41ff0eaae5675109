"""Code written in a notebook, made to work in worker processes. Start with `%load_ext nbsafe`."""

# Every worker imports this file, so it imports nothing until asked.
from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from nbsafe.diagnostics.model import ParallelCallError
    from nbsafe.errors import NotPortableError
    from nbsafe.guard.check import check
    from nbsafe.tasks.progress import finished

__version__ = "0.3.0"
__all__ = ["NotPortableError", "ParallelCallError", "check", "finished", "load"]

_HOMES = {
    "NotPortableError": "errors",
    "ParallelCallError": "diagnostics.model",
    "check": "guard.check",
    "finished": "tasks.progress",
}

# Old files name packages that have gone, such as `nbsafe.wire`.
__path__.append(f"{__path__[0]}/saved/old_formats/former_packages")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def load(*, auto: bool = False) -> None:
    """Does what `%load_ext nbsafe` does, and with `auto=True` what `%portable auto` does. Outside IPython, nothing.

    Unlike the magics it is plain Python, so a notebook that starts with it also runs as a script.
    """
    import contextlib
    import sys

    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    if shell := get_shell and get_shell():
        shell.extension_manager.load_extension(__name__)
        if auto:
            with contextlib.redirect_stdout(None):  # the magic confirms in words, which a script must not print
                shell.run_line_magic("portable", "auto")


def load_ipython_extension(shell: Any) -> None:
    from nbsafe.notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from nbsafe.notebook import extension

    extension.unload(shell)
