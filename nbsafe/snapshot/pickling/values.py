"""Pickles one value, or one group's objects, in the process that sends. `loading.py` is the other end.

The bytes are in sections, which lie one after another in memory or in a temporary file:

    the pickle | its links, if any | each large array's memory

A link takes the place of an object that travels elsewhere, such as a member of another group. The linked objects are
put into the pickler's memo beforehand, so the pickle refers to them by number, and no Python code runs for the rest.
"""

from __future__ import annotations

import functools
import io
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import xxhash

from nbsafe.snapshot.files import spool
from nbsafe.snapshot.files.large import LARGE, LargeBytes, padded, split
from nbsafe.snapshot.pickling import arrays, nans
from nbsafe.snapshot.pickling.reducing import Notes, ValuePickler
from nbsafe.snapshot.pickling.states import LARGE_ARRAY
from nbsafe.snapshot.placeholder import describe_error
from nbsafe.snapshot.records import Pickled

# Objects to leave out, and something that unpickles to a list of what stands for them.
Link = tuple[Sequence[object], object]

# An unpickler's memo cannot be set, so the pickle fills it: it takes each linked object as if it were a buffer.
_TAKE_LINK = pickle.NEXT_BUFFER + pickle.MEMOIZE + pickle.POP
_SAFE_DEPTH = 5000  # levels of recursion that any thread's stack has room for
_STACK_PER_LEVEL = 1024  # bytes
_LARGEST_STACK = (255 if sys.platform == "win32" else 1024) * 2**20


class _MetNan(Exception):
    """The value must be pickled again, in the slower way that `nans.py` describes."""


class _Sections:
    """A file for a pickler, which keeps the pieces that it is given, and keeps large arrays apart, uncopied."""

    def __init__(self, *, stops_at_nan: bool = False) -> None:
        self._stops_at_nan = stops_at_nan
        self.stream: list[Any] = []
        self.buffers: list[memoryview] = []

    def write(self, piece: Any) -> None:
        self.stream.append(piece if type(piece) is bytes else bytes(memoryview(piece).cast("B")))
        if self._stops_at_nan and nans.may_be_in(self.stream[-1]):
            raise _MetNan

    def take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """A pickler's `buffer_callback`. It returns whether the buffer is to go in the stream."""
        view = buffer.raw()
        if len(view) >= LARGE_ARRAY:
            self.buffers.append(view)
        return len(view) < LARGE_ARRAY


class Dump:
    """One value's pickle, or the `error` that stopped it.

    Large arrays are not copied until `pickled` is called, so `size` is cheap to learn. `levels` is an upper bound on
    how deeply the value is nested.
    """

    def __init__(self, value: object, notes: Notes, links: Sequence[Link] = (), levels: int = 0) -> None:
        self.notes = notes
        self.error: BaseException | None = None
        self._places: dict[int, tuple[int, int]] = {}  # by section: the address and length of the array that it holds
        self._sections: list[list[Any]] = []
        self._has_links, self._names_nans = bool(links), False
        self._pickled: Pickled | None = None
        _with_room_for(levels, lambda: self._dump(value, links))
        self._sizes = tuple(sum(map(len, section)) for section in self._sections)
        self.size = sum(self._sizes)

    def _dump(self, value: object, links: Sequence[Link]) -> None:
        """Pickle the value into `_sections`, or set `error`. If a NaN turns up, start again in the slower way."""
        main, of_links = _Sections(stops_at_nan=not self._names_nans), _Sections()
        pickler = ValuePickler(main, main.take_buffer)
        if self._names_nans:
            pickler.persistent_id = nans.naming()
        try:
            with self.notes.taken():
                if links:
                    # The stand-ins get a pickle of their own, which a worker loads first. The main pickle opens by
                    # taking each result into the unpickler's memo, under the number that the original has here.
                    ValuePickler(of_links).dump([stand_ins for _, stand_ins in links])
                    linked = [obj for objects, _ in links for obj in objects]
                    pickler.memo = {id(obj): (number, obj) for number, obj in enumerate(linked)}
                    main.write(_TAKE_LINK * len(linked))
                pickler.dump(value)
        except _MetNan:
            self._names_nans = True
            self._dump(value, links)
        except Exception as error:  # the user's reducers may raise anything
            self.error = error.with_traceback(None)
        else:
            self._sections = [main.stream, of_links.stream] if links else [main.stream]
            for view in main.buffers:
                if arrays.is_array(array := _exporter(view)):
                    self._places[len(self._sections)] = arrays.place_of(array)
                self._sections.append([view])

    @functools.cached_property
    def digest(self) -> str:
        """A digest of all its bytes, or of none if it has an error."""
        return xxhash.xxh3_128_hexdigest(self._read())

    def _read(self) -> memoryview:
        data = self.pickled("").data
        return memoryview(data.read() if isinstance(data, LargeBytes) else data)

    def pickled(self, what: str, *, in_file: bool = False) -> Pickled:
        """Copy the bytes, once, and let go of the arrays. `what` describes the value, in case it could not be pickled.

        With `in_file`, large bytes go into a temporary file if there is room for one.
        """
        if self.error is not None:
            return Pickled(problem=not_sent(what, self.error))
        if self._pickled is None:
            data: bytes | LargeBytes | None = None
            if in_file and self.size >= LARGE:
                data = spool.fill(self._copy_to, self.size)
            if data is None:
                self._copy_to(content := io.BytesIO())
                data = LargeBytes(content.getvalue()) if self.size >= LARGE else content.getvalue()
            self._pickled = Pickled(data, self._sizes, has_links=self._has_links, names_nans=self._names_nans)
            self._sections = []
        return self._pickled

    def has_lost_its_file(self) -> bool:
        return self._pickled is not None and spool.is_lost(self._pickled.data)

    def digests_of_arrays(self) -> dict[tuple[int, int], bytes]:
        """Hash the copy of each large array, by the address and length of the original.

        `groups.py` compares these with the earlier hashes of the originals, in case a thread wrote to one in between.
        """
        sections = split(self._read(), self._sizes) if self._places else []
        return {place: xxhash.xxh3_128_digest(sections[number]) for number, place in self._places.items()}

    def _copy_to(self, file: BinaryIO) -> None:
        file.writelines(padded(self._sections))


def _exporter(view: memoryview) -> object:
    """Return the object whose memory a view shows, such as an array, looking through a `PickleBuffer`."""
    return memoryview(view.obj).obj if type(view.obj) is pickle.PickleBuffer else view.obj


def not_sent(what: str, error: BaseException) -> str:
    return f"{what} could not be sent from the notebook ({describe_error(error)})"


def _with_room_for(levels: int, action: Callable[[], None]) -> None:
    """Run `action`, on a thread with a larger stack if it may recurse deeply.

    Before Python 3.12 pickle recurses as far as the user's limit allows. After `sys.setrecursionlimit(10**6)`, a
    linked list of 30,000 nodes would overflow the stack and kill the kernel.
    """
    depth = min(sys.getrecursionlimit(), 6 * levels)
    if sys.version_info >= (3, 12) or depth < _SAFE_DEPTH:
        return action()
    thread = threading.Thread(target=action, name="nbsafe pickling", daemon=True)
    usual = threading.stack_size(min(_LARGEST_STACK, (depth * _STACK_PER_LEVEL // 2**20 + 8) * 2**20))
    try:
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join()
