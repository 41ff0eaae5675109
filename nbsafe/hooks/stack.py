"""What no adapter can know about a call, read from the stack. In doubt, each answer is the one that loses nothing."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType

_LOOKING_UP = frozenset({"getattr", "hasattr", "attrgetter", "load", "loads", "find_class", "eval"})
_PICKLERS = ("nbsafe.", "pickle", "cloudpickle", "dill")
_FILE_WRITERS = (
    "joblib.numpy_pickle",
    "torch.serialization",
    "pandas.io.pickle",
    "pandas.core.generic",
    "shelve",
    "numpy.lib.",
    "pandas.util._decorators",
)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def may_be_saving(depth: int) -> bool:
    """Whether the code `depth` frames up, which has asked a module for a name, may be a pickler that will write it."""
    frame = sys._getframe(depth + 1)
    if _module_of(frame) != "pickle":
        return _may_call_a_pickler(frame.f_code, frame.f_lasti)
    while frame.f_back and frame.f_code.co_name in ("_getattribute", "whichmodule"):  # others borrow these
        frame = frame.f_back
    pickler = frame.f_locals.get("self") if frame.f_code.co_name == "save_global" else None
    return getattr(pickler, "proto", 4) < 4 and not _is_hashing(pickler)


def _is_hashing(pickler: object) -> bool:
    return any(cls.__module__ == "joblib.hashing" for cls in type(pickler).__mro__)


@functools.lru_cache(maxsize=256)
def _may_call_a_pickler(code: CodeType, offset: int) -> bool:
    """The C pickler has no frame, so this reads the instruction that its caller is running."""
    from nbsafe.definitions.source import bytecode

    return bytecode.may_be_calling(code, offset, other_than=_LOOKING_UP)


def is_users_save(is_notebook: Callable[[dict[str, object]], object], depth: int) -> bool:
    """Whether notebook code is having this pickle written to a file, as opposed to a library filling its cache.

    The first `depth` frames are known to be nbsafe's.
    """
    frame: FrameType | None = sys._getframe(depth + 1)
    has_writer = False
    while frame is not None and (part := _part_in_saving(frame.f_globals.get("__name__"))):
        frame, has_writer = frame.f_back, has_writer or part == "writer"
    if frame is None or not is_notebook(frame.f_globals):
        return False
    return has_writer or _writes_a_pickle(frame.f_code.co_filename, frame.f_lineno)


@functools.lru_cache(maxsize=256)
def _part_in_saving(module: object) -> str:
    return "writer" if str(module).startswith(_FILE_WRITERS) else "pickler" if str(module).startswith(_PICKLERS) else ""


@functools.lru_cache(maxsize=256)
def _writes_a_pickle(filename: str, line: int) -> bool:
    import linecache
    import re

    return bool(re.search(r"\bdump\(|write\w*\(.*dumps\(", linecache.getline(filename, line)))


def copies_globals() -> bool:
    """Whether the running pickler is cloudpickle, under any package, or dill with `recurse`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (module := str(frame.f_globals.get("__name__"))).startswith("nbsafe."):
        frame = frame.f_back
    if frame is None or "cloudpickle" in module:
        return True
    return module == "pickle" and bool(getattr(frame.f_locals.get("self"), "_recurse", False))


def is_copying() -> bool:
    """Whether a reducer's caller is `copy`, which uses the same table of reducers as pickle."""
    return _module_of(sys._getframe(2)) == "copy"


def is_importing(within: str) -> bool:
    """Whether an import is under way, between the caller's caller and the nearest frame of the package `within`."""
    frame: FrameType | None = sys._getframe(1).f_back
    while frame is not None and not _module_of(frame).startswith(within):
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return True
        frame = frame.f_back
    return False
