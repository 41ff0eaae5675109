"""What goes to a worker with a task, and what comes back. None of it is saved, so the format has no version."""

import functools
import pickle
import struct
import zlib
from typing import Any, NamedTuple

UNSET: Any = ...  # the value of a setting that does not exist; it survives pickling
LATE_START = "_nbsafe_late_start"  # an attribute of a worker's `Process` object


class Change(NamedTuple):
    """A setting that a worker may not have at the kernel's value."""

    value: Any
    is_later: bool  # the kernel changed it after the workers' initializer, or a set-up cell, had run
    inherited: tuple[Any, ...]  # what a worker may have begun with: any other value is its own. Empty if unknown.


class Orders(NamedTuple):
    """What goes with all the tasks that one cell sends to one pool, until a setting changes."""

    changes: dict[str, bytes]  # by group: a pickled dict of `Change`, which may need the group's library to load
    is_customised: bool  # the workers had an initializer, or may have had
    address: str  # the mailbox's folder, or a Dask topic
    audience: int
    cell: int
    forwards_output: bool
    figures: dict[str, Any] | None  # how `plt.show()` draws; empty if it draws nothing, None if it opens a window
    shows_notes: bool  # the kernel's IPython shows an exception's `__notes__`
    file: str = ""  # holds more of the `changes`, pickled

    def packed(self) -> bytes:
        """Every task carries this, and a tiny one pays for each byte."""
        rest = pickle.dumps(tuple(self._replace(audience=0, cell=0)))  # the same from cell to cell, as a rule
        return _NUMBERS.pack(self.audience, self.cell) + _compressed(rest)

    @classmethod
    def unpacked(cls, data: bytes) -> "Orders":
        audience, cell = _NUMBERS.unpack_from(data)
        return cls(*pickle.loads(zlib.decompress(data[_NUMBERS.size :])))._replace(audience=audience, cell=cell)


_NUMBERS = struct.Struct("<Ii")
_compressed = functools.lru_cache(maxsize=4)(zlib.compress)


# A message is (audience, kind, details). These are the kinds.
TEXT, RECORD, WARNING, DISPLAY, CLEAR = "text", "record", "warning", "display", "clear"
CUT, FAILURE, REFUSAL, MOVES = "cut", "failure", "refusal", "moves"
CONFLICT, VALUES_CONFLICT, LEFTOVER = "conflict", "values conflict", "leftover"

# In the mailbox's files, each message follows its length. A length of 0 ends the file.
LENGTH = struct.Struct("<Q")
BELL = "bell"  # a file of one byte, which a worker sets after it has written


def file_name(time_ns: int, writer: int, serial: int) -> str:
    return f"{time_ns:016x}-{writer:x}-{serial:012x}"


def writer_of(name: str) -> int:
    return int(name.split("-")[1], 16)


_CHARACTERS, _DISPLAYS = "characters of text", "displays"
_SHOWN = "warnings and log records on the screen"
_RECORDS = "log records from one task"  # counted by the worker alone: a log file takes more than a notebook does
LIMITS = {_CHARACTERS: 1_000_000, _DISPLAYS: 2_000, _SHOWN: 10_000, _RECORDS: 1_000_000}
_UNITS = {TEXT: _CHARACTERS, DISPLAY: _DISPLAYS, CLEAR: _DISPLAYS, WARNING: _SHOWN, RECORD: _RECORDS}


class Allowance:
    """How much more output one audience takes. Each worker counts too, so that a flood stops at its source."""

    def __init__(self) -> None:
        self._left = dict(LIMITS)

    def spend(self, kind: str, details: Any) -> tuple[Any, str | None]:
        """The details that fit, or None; and the name of the limit, if it is these that pass it."""
        unit = _UNITS.get(kind)
        if unit is None:
            return details, None
        left = self._left[unit]
        if left < 0:
            return None, None
        self._left[unit] -= len(details[1]) if kind == TEXT else 1
        if self._left[unit] >= 0:
            return details, None
        if kind == TEXT and left:
            stream, text = details
            return (stream, text[: text.rfind("\n", 0, left) + 1] or text[:left] + "\n"), unit
        return None, unit


def describe_failure(call: str, item: int | None, number: int) -> str:
    which = f"A task of {call}" if item is None else f"Item {item} of {call} (counting from 0)"
    return f"{which} failed. To run it again in the kernel: %portable debug {number}"


FAILURE_NUMBER = r"%portable debug (\d+)"
FAILURE_FILE = "<failed task>"  # of the frame that carries that sentence through a pool
