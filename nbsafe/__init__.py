"""Code written in a notebook, made to work in worker processes. Start with `%load_ext nbsafe`."""

# Every worker imports this file, so it imports nothing until asked.
from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from nbsafe.diagnostics.model import ParallelCallError
    from nbsafe.guard.check import check
    from nbsafe.wire.errors import NotPortableError

__version__ = "0.1.0"
__all__ = ["NotPortableError", "ParallelCallError", "check"]

_HOMES = {"NotPortableError": "wire.errors", "ParallelCallError": "diagnostics.model", "check": "guard.check"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def load_ipython_extension(shell: Any) -> None:
    from nbsafe.notebook.extension import load

    load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from nbsafe.notebook.extension import unload

    unload(shell)
