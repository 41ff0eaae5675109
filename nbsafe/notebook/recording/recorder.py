"""The functions that a rewritten cell calls as it runs, around each statement that may be a definition.

They hand the statement to an observer, which publishes it if the cell is portable, and otherwise only remembers it.
For `def f(x=draw())`, the calls come in this order:

    define(code, index)          makes the observer, before any decorator or default is evaluated
    keep(code, site, draw())     shows it the default
    Recorder.finish(f)           shows it the finished object; `define` returned this, as the top decorator

`code` is a number, since a tree can hold only literals. `running` gives the `Recorder` for it.

Whatever happens in here, the cell gets back its own objects and goes on.
"""

from __future__ import annotations
import __future__

import itertools
import sys
from collections.abc import Callable
from inspect import CO_OPTIMIZED
from threading import get_ident
from types import FrameType
from typing import TYPE_CHECKING, Protocol, TypeVar

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import InheritedState
from nbsafe.notebook.recording.candidates import CellCode
from nbsafe.notebook.recording.unmarked import Recordings

if TYPE_CHECKING:
    from nbsafe.notebook.recording.publishing import Publisher

T = TypeVar("T")
_RISK = "this definition may not be portable"


class Observer(Protocol):
    """Watches one run of one statement. It is made before the statement's decorators are evaluated."""

    def see_site(self, number: int, value: object) -> None: ...

    def finish(self, made: object) -> None: ...


class Recorder:
    """Follows one piece of code for as long as it runs."""

    def __init__(self, code: CellCode, recordings: Recordings) -> None:
        self.code, self._recordings = code, recordings
        self.publisher: Publisher | None = None  # once the code is portable
        self.observer: Observer | None = None  # of the statement that is running
        self.thread = get_ident()
        self._ordinary_calls: set[int] = set()  # in unmarked code; a loop need not ask about them again
        self.number = next(_Running.here().numbers)  # by which the rewritten code names it
        running[self.number] = self

    @property
    def risk(self) -> str:
        """What a fault would mean to the user. In unmarked code it can only make `%portable add` refuse."""
        return _RISK if self.publisher else ""

    def is_at_top_level(self, frame: FrameType) -> bool:
        """Whether the frame binds its names as the notebook's globals. False where `%time` is used in a function."""
        return not frame.f_code.co_flags & CO_OPTIMIZED and frame.f_locals is self._recordings.origin.namespace

    def begin(self, index: int, frame: FrameType) -> None:
        """Makes the observer for a statement that is about to run. An ordinary call in unmarked code gets none."""
        if self.publisher is not None:
            self.observer = self.publisher.observe(index, _future_flags(frame))
        elif index not in self._ordinary_calls:
            self.observer = self._recordings.observe(self.code, index, _future_flags(frame))
            if self.observer is None:
                self._ordinary_calls.add(index)

    def finish(self, made: T) -> T:
        """Shows the observer what the statement made, and returns that unchanged."""
        observer, self.observer = self.observer, None
        if observer is not None:
            with surviving("recording a definition", self.risk):
                observer.finish(made)
        return made


class _Running(InheritedState):
    def __init__(self) -> None:
        self.recorders: dict[int, Recorder] = {}
        self.numbers = itertools.count()


running = _Running.here().recorders


def forget_finished() -> None:
    """Drops this thread's recorders, once it is running no cell. Another subshell's, on its own thread, are kept."""
    for number, recorder in list(running.items()):
        if recorder.thread == get_ident():
            del running[number]


def define(code: int, index: int) -> Callable[[T], T]:
    """Called as a statement begins. What it returns is called with the finished object."""
    recorder, frame = running.get(code), sys._getframe(1)
    if recorder is None or not recorder.is_at_top_level(frame):
        return lambda made: made
    recorder.observer = None  # an earlier statement may have failed half way
    with surviving("starting to record a definition", recorder.risk):
        recorder.begin(index, frame)
    return recorder.finish


def keep(code: int, site: int, value: T) -> T:
    """Called with the value of each default, class attribute and computed argument of that statement."""
    recorder = running.get(code)
    if recorder is not None and recorder.observer is not None:
        with surviving("keeping a default or class attribute", recorder.risk):
            recorder.observer.see_site(site, value)
    return value


def finish_setup(code: int, last_value: object = None) -> object:
    """Called at the end of a set-up cell, and so only if all of it has run."""
    recorder, frame = running.get(code), sys._getframe(1)
    if recorder is not None and recorder.publisher is not None and recorder.is_at_top_level(frame):
        with surviving("recording a set-up cell", "workers may not run it"):
            recorder.publisher.finish_setup(_future_flags(frame))
    return last_value


def _future_flags(frame: FrameType) -> int:
    """Whether `from __future__ import annotations` is in force. IPython carries it over from earlier cells."""
    return frame.f_code.co_flags & __future__.annotations.compiler_flag
