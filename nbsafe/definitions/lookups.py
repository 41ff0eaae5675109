"""Notices when a pickler writes a definition's name and nothing else.

Pickle always looks an object up in its module before it saves it. From protocol 4 it then reduces the module's tag;
below that it does not, and the values that the definition reads have to go to the store instead.
"""

from __future__ import annotations

import threading
from _thread import get_ident

from nbsafe.definitions.registry import Definition
from nbsafe.hooks import stack
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot import current

Entry = tuple[str, str]  # a module and a name in it


class _Thread(threading.local):
    restored = 0  # the id of a definition that an unpickler is about to look up


class _Lookups(ProcessState):
    def __init__(self) -> None:
        self.thread = _Thread()
        self.latest: dict[int, tuple[Entry, Definition]] = {}  # by thread: its tag may yet be reduced
        self.unanswered: dict[Entry, Definition] = {}


_state = _Lookups.here()


def note(definition: Definition, module: str, name: str) -> None:
    """Called by a generated module's `__getattr__`."""
    thread = _state.thread
    if thread.restored == id(definition):
        thread.restored = 0
    elif not current.is_announced() and stack.may_be_saving(2):
        if earlier := _state.latest.pop(get_ident(), None):
            _state.unanswered[earlier[0]] = earlier[1]
        _state.latest[get_ident()] = (module, name), definition


def answered(definition: Definition) -> None:
    """The pickler went on to reduce the tag, so the pickle holds everything."""
    if _state.latest.get(get_ident(), (None, None))[1] is definition:
        _state.latest.pop(get_ident(), None)


def forget(module: str, name: str) -> None:
    """An adapter has given the pickle another name in place of this one."""
    _state.unanswered.pop((module, name), None)
    if _state.latest.get(get_ident(), (None, None))[0] == (module, name):
        _state.latest.pop(get_ident(), None)


def expect_lookup_by_unpickler(definition: Definition) -> None:
    _state.thread.restored = id(definition)


def has_unanswered() -> bool:
    return bool(_state.unanswered or _state.latest)


def take_unanswered() -> dict[Entry, Definition]:
    taken, _state.unanswered = _state.unanswered, {}
    taken.update(filter(None, (_state.latest.pop(thread, None) for thread in list(_state.latest))))
    return taken
