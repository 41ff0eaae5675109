"""Notices when a pickler writes a definition's name and nothing else.

Pickle always looks an object up in its module before it saves it. From protocol 4 it then reduces the module's tag;
below that it does not, and the values that the definition reads have to go to the store instead.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType

from nbsafe.definitions.registry import Definition

Entry = tuple[str, str]  # a module and a name in it

# These ask whether an object is importable, or hash it; none of them writes a name that will be read back.
_PROBING_FUNCTIONS = frozenset({"_lookup_module_and_qualname", "_locate_function", "_import_module", "_findclass"})
_PROBING_MODULES = ("nbsafe.", "joblib.hashing", "inspect", "IPython.", "jedi.", "numba.", "dill.detect")

_last = threading.local()
_unanswered: dict[Entry, tuple[Definition, int]] = {}
on_named_alone: list[Callable[[], None]] = []


def note(definition: Definition, module: str, name: str) -> None:
    if getattr(_last, "restored", None) == id(definition):
        _last.restored = None
        return
    from nbsafe.sending.submission import current

    if current() is not None:
        return  # a task, which goes whole
    caller: FrameType | None = sys._getframe(2)
    while caller and (caller.f_globals.get("__name__") == "pickle" or caller.f_code.co_name == "_getattribute"):
        caller = caller.f_back
    source = str(caller.f_globals.get("__name__")) if caller else ""
    if caller is not None and (source.startswith(_PROBING_MODULES) or caller.f_code.co_name in _PROBING_FUNCTIONS):
        return
    entry = _last.entry = (module, name)
    _unanswered[entry] = (definition, _unanswered.get(entry, (definition, 0))[1] + 1)
    if caller is not None and source == "torch.serialization" and "save" in caller.f_code.co_name:
        for action in on_named_alone:  # at once: a checkpoint must outlive a kernel that dies in this cell
            action()


def answered(definition: Definition) -> None:
    """The pickler went on to reduce the tag, so the pickle holds everything."""
    entry: Entry = getattr(_last, "entry", ("", ""))
    _last.entry = ("", "")
    looked_up, count = _unanswered.get(entry, (None, 0))
    if looked_up is definition and count > 1:
        _unanswered[entry] = (definition, count - 1)
    elif looked_up is definition:
        _unanswered.pop(entry, None)


def expect_lookup_by_unpickler(definition: Definition) -> None:
    _last.restored = id(definition)


def take_unanswered() -> dict[Entry, Definition]:
    taken = {entry: _unanswered.pop(entry, None) for entry in list(_unanswered)}
    return {entry: found[0] for entry, found in taken.items() if found}
