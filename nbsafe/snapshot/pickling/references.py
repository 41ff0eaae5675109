"""Decides what a portable object takes into a pickle, in whichever process writes it.

| The pickle is written                        | It holds                                 | See                   |
| -------------------------------------------- | ---------------------------------------- | --------------------- |
| for a value inside a snapshot                | a position among that value's needs      | `pickling/loading.py` |
| for a call or a message that was announced   | that call's snapshot                     | `sending/dispatch.py` |
| by cloudpickle or dill, or `for_workers()`   | a copy: a snapshot that stands alone     | `sending/copies.py`   |
| by anything else, perhaps to a file          | a name                                   | `saved/saving.py`     |
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import Any, Literal

from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition
from nbsafe.hooks import upcalls
from nbsafe.hooks.state import PROCESS
from nbsafe.snapshot import current
from nbsafe.snapshot.pickling import entry_points, loading
from nbsafe.snapshot.records import PLAIN, Path

Reduced = tuple[Any, ...]
# A "frozen" function loads with its own copy of its globals. A "live" one loads as the reader's own, if it has that.
# "workers" is live, and brings every set-up cell. "code" is live, and leaves out the data in the globals.
Copying = Literal["frozen", "live", "workers", "code"]

# The process that is inside `for_workers`. A worker that is forked in that block is not.
_for_workers_in: ContextVar[int] = ContextVar("nbsafe_for_workers", default=0)


def reduce_name(definition: Definition, path: Path) -> Reduced:
    """Reduce a tag: the `__module__` of a portable function or class. The table above gives the cases.

    The result unpickles to the name of a module, in which the unpickler then looks the object up.
    """
    if current.is_announced():
        return _reduce_announced(definition, path, entry_points.restore_name, loading.find_needed_module)
    if copying := copying_pickler():
        return entry_points.restore_name, upcalls.copies.refer_to_part(definition, path, copying)
    return tuple(upcalls.saving.reduce_module(definition, path))


def reduce_reference(obj: object) -> Reduced | None:
    """Reduce a portable object that pickle does not save by name, such as one of numba's. None for any other."""
    if (found := registry.locate(obj)) is None:
        return None
    definition, path = found
    if current.is_announced():
        return _reduce_announced(definition, path, entry_points.restore_object, loading.find_needed_part)
    if is_for_copy_module():
        return (lambda: obj), ()
    copying = copying_pickler()
    if type(type(obj).__reduce__) is FunctionType and copying != "workers":
        copying = "live"  # unmarked, a numba function copies itself into any pickle, and loads as itself where it lives
    if copying or path:
        return entry_points.restore_object, upcalls.copies.refer_to_part(definition, path, copying or "live")
    return tuple(upcalls.saving.reduce_object(definition))


def _reduce_announced(definition: Definition, path: Path, with_snapshot: object, inside_value: object) -> Reduced:
    """Reduce a portable object for a pickle that is known to be for workers.

    The last two arguments are the functions that may load it. `inside_value` serves within a value of the same
    notebook, whose snapshot holds the definition anyway. Anywhere else `with_snapshot` does, and brings one along.
    """
    notes = current.purpose().notes
    if notes is not None and notes.session == definition.owner.session:
        return inside_value, (notes.position_of(definition), path)
    if notes is not None and notes.delivery == PLAIN:  # a copy of a value that holds something from another notebook
        return with_snapshot, upcalls.copies.refer_to_part(definition, path, "live")
    return with_snapshot, upcalls.refer_to_part(definition, path)


@contextlib.contextmanager
def for_workers() -> Iterator[None]:
    """Say that what is pickled in this block goes to workers. It is for a library that uses a bare `pickle.dumps`."""
    token = _for_workers_in.set(PROCESS.pid)
    try:
        yield
    finally:
        _for_workers_in.reset(token)


def copying_pickler() -> Copying | None:
    """Say how the pickler that is running would copy an unmarked function, or None if it would only name it.

    A reducer is not told who calls it, and many libraries have a private copy of cloudpickle. So this looks at the
    pickler's own frame: `dump` for cloudpickle, which is built on the C pickler, and `pickle`'s `save` for dill.
    """
    if _for_workers_in.get() == PROCESS.pid:
        return "workers"
    frame = _calling_frame()
    module = str(frame.f_globals.get("__name__"))
    if "cloudpickle" in module:
        return "live" if module.startswith("numba.") else "frozen"  # machine code must raise the notebook's own class
    pickler = frame.f_locals.get("self") if module == "pickle" else None
    if any("dill" in cls.__module__.split(".") for cls in type(pickler).__mro__):
        return "frozen" if getattr(pickler, "_recurse", False) else "code"  # only `recurse` copies globals unmarked
    return None


def _calling_frame() -> Any:
    """Find the nearest frame that is not nbsafe's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith("nbsafe."):
        frame = frame.f_back
    return frame


def is_for_copy_module() -> bool:
    """Whether the reducer's caller is `copy.copy` or `copy.deepcopy`. They call the same reducers as pickle."""
    return bool(_calling_frame().f_globals.get("__name__") == "copy")


def is_for_file() -> bool:
    """Whether a reducer is being called for a pickle that must open without nbsafe."""
    return not carries_code() and not is_for_copy_module()


def carries_code() -> bool:
    """Whether the pickle that is being written holds the notebook's code, rather than its names."""
    return current.is_announced() or copying_pickler() is not None


def is_packing() -> bool:
    """Whether nbsafe is pickling, or looking through, a value of the notebook's on this thread."""
    return current.purpose().notes is not None
