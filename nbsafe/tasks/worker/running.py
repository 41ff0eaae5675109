"""One task while it runs: what it says, and which of its items fails."""

from __future__ import annotations

import pickle
import sys
from _thread import RLock, get_ident
from collections.abc import Sequence
from operator import length_hint
from types import FrameType, FunctionType, TracebackType
from typing import Any, Protocol

from nbsafe.hooks.faults import log_fault
from nbsafe.hooks.state import ProcessState
from nbsafe.tasks import chunks, protocol
from nbsafe.tasks.protocol import Allowance, Orders

_LONGEST_LINE = 65536  # characters; a longer one is sent in pieces


class Outbox(Protocol):
    def send(self, message: bytes) -> bool:
        """Never waits for the kernel. False if the kernel cannot be reached."""

    def close(self) -> None: ...


class Voice:
    """A task's way to the kernel. It is made when the task first has something to say."""

    def __init__(self, orders: Orders, outbox: Outbox) -> None:
        self.orders, self._outbox = orders, outbox
        self._allowance = _Allowances.here().of(orders)
        self._records = Allowance()
        self._lock = RLock()
        self._unfinished: dict[tuple[str, int], str] = {}  # lines, by stream and thread
        self._open_bars: set[str] = set()
        self._is_closed = False

    def say(self, kind: str, details: Any) -> bool:
        with self._lock:
            allowance = self._records if kind == protocol.RECORD else self._allowance
            details, passed = allowance.spend(kind, details)
            return (details is None or self._send(kind, details)) and (not passed or self._send(protocol.CUT, passed))

    def _send(self, kind: str, details: Any) -> bool:
        return not self._is_closed and self._outbox.send(pickle.dumps((self.orders.audience, kind, details)))

    def write(self, stream: str, text: str) -> str:
        """Sends whole lines, and holds the rest. Gives back whatever could not be sent."""
        key = stream, get_ident()
        with self._lock:
            text = self._unfinished.pop(key, "") + text
            end = len(text) if len(text) > _LONGEST_LINE or self._is_closed else text.rfind("\n") + 1
            if end < len(text):
                self._unfinished[key] = text[end:]
            return "" if not end or self._say_text(stream, text[:end]) else text[:end]

    def flush(self, stream: str) -> None:
        """A progress bar redraws its line, and does not end it until the work is done."""
        key = stream, get_ident()
        with self._lock:
            if "\r" in self._unfinished.get(key, ""):
                self._say_text(stream, self._unfinished.pop(key))

    def _say_text(self, stream: str, text: str) -> bool:
        (self._open_bars.discard if text.endswith("\n") else self._open_bars.add)(stream)
        return self.say(protocol.TEXT, (stream, text))

    def close(self) -> None:
        with self._lock:
            for (stream, _), text in self._unfinished.items():
                self._say_text(stream, text + "\n")
            for stream in list(self._open_bars):
                self._say_text(stream, "\n")
            self._unfinished.clear()
            self._is_closed = True
            self._outbox.close()


class _Allowances(ProcessState):
    def __init__(self) -> None:
        self._by_audience: dict[tuple[str, int], Allowance] = {}

    def of(self, orders: Orders) -> Allowance:
        if len(self._by_audience) > 1000:
            self._by_audience.clear()
        return self._by_audience.setdefault((orders.address, orders.audience), Allowance())


class Running:
    """A pool's task, or Dask's."""

    __slots__ = ("_items", "_size", "call", "first", "number", "orders", "shape", "voices")
    orders: Orders
    call: str
    number: int
    shape: int
    first: int | None  # the place in the call of the chunk's first item; None unless the call is a `map`
    voices: dict[None, Voice]  # empty, or its one voice

    def open_outbox(self) -> Outbox:
        raise NotImplementedError

    @property
    def voice(self) -> Voice:
        return self.voices.get(None) or self.voices.setdefault(None, Voice(self.orders, self.open_outbox()))

    def count_items(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> chunks.Item:
        """How to call a chunk so that a failure can be traced to its item."""
        try:
            function, args, kwargs = chunks.with_own_arguments(self.shape, function, args, kwargs)
            items = chunks.items_of(self.shape, function, args, kwargs)
            self._items, self._size = iter(items), len(items)
            args = chunks.with_iterator(self._items, self.shape, function, args, kwargs)
        except Exception:
            log_fault("looking into a chunk of tasks")
        return function, args, kwargs

    def report_failure(self, data: bytes | None = None) -> str:
        """Tells the kernel, and gives the sentence for the traceback."""
        position = 0 if self.shape == chunks.SINGLE else None
        if hasattr(self, "_items") and (drawn := self._size - length_hint(self._items)):
            position = drawn - 1
        item = None if self.first is None or position is None else self.first + position
        self.voice.say(protocol.FAILURE, (self.number, self.call, item, position, data))
        return protocol.describe_failure(self.call, item, self.number)

    def report_returned_failure(self, result: Any) -> None:
        """With a `Pool` or Dask, joblib catches a batch's exception, and returns it with its traceback's text."""
        if isinstance(getattr(result, "tb", None), str):
            frame = f'  File "{protocol.FAILURE_FILE}", line 1, in {self.report_failure()}\n'
            result.tb = result.tb.replace("\n", "\n" + frame, 1)


def under_frame_named(sentence: str, error: Exception) -> Exception:
    """Puts the sentence at the top of the traceback, in place of the frame that has caught the error.

    A frame's name is shown on every Python and IPython, and leaves the exception as it was.
    """
    code = _this_frame.__code__.replace(co_name=sentence, co_filename=protocol.FAILURE_FILE)
    frame = FunctionType(code, {"sys": sys})()
    below = error.__traceback__ and error.__traceback__.tb_next
    return BaseException.with_traceback(error, TracebackType(below, frame, frame.f_lasti, 1))


def _this_frame() -> FrameType:
    return sys._getframe()


class Stage(ProcessState):
    """Which task a print, a log record or a display belongs to."""

    def __init__(self) -> None:
        self.only: Running | None = None  # in a pool's worker, which runs one at a time
        self.is_kernel = False  # it takes no orders, even where it runs a Dask worker on its own threads
        self.find: Any = None  # in Dask's: gives this thread's

    def speaker(self) -> Running | None:
        """None if this code is no portable task's, or if the user has turned workers' output off."""
        task: Running | None = self.only or (self.find() if self.find else None)
        return task if task is not None and task.orders.forwards_output and task.orders.address else None
