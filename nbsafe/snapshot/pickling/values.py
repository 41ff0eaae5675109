"""Pickles one value, or one group's objects, in the process that sends. `loading.py` is the other end.

The bytes are in sections, which lie one after another in memory or in a temporary file:

    the pickle | its links, if any | each large array's memory

A link takes the place of an object that travels elsewhere, such as a member of another group. The linked objects are
put into the pickler's memo beforehand, so the pickle refers to them by number, and no Python code runs for the rest.

`np.nan` and `math.nan` stay the objects that they are. A NaN equals nothing, so a dict, `in` and `is` find one only by
identity, and pickle makes each float anew:

    pickle.loads(pickle.dumps({np.nan: "missing"}))[np.nan]  # KeyError

Only a persistent id is asked about a float. That is slow, so a value is pickled again with one if it shows such a NaN.
"""

from __future__ import annotations

import functools
import io
import pickle
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import xxhash

from nbsafe.snapshot.files import spool
from nbsafe.snapshot.files.large import LARGE, LargeBytes, padded, split
from nbsafe.snapshot.pickling import arrays
from nbsafe.snapshot.pickling.reducing import Notes, ValuePickler
from nbsafe.snapshot.pickling.states import LARGE_ARRAY
from nbsafe.snapshot.placeholder import describe_error
from nbsafe.snapshot.records import Pickled

# Objects to leave out, and something that unpickles to a list of what stands for them.
Link = tuple[Sequence[object], object]

# An unpickler's memo cannot be set, so the pickle fills it: it takes each linked object as if it were a buffer.
_TAKE_LINK = pickle.NEXT_BUFFER + pickle.MEMOIZE + pickle.POP
_LONGEST_FRAME = 256 * 1024  # bytes; a longer piece of a pickle is one string or buffer
_SAFE_DEPTH = 5000  # levels of recursion that any thread's stack has room for
_LARGEST_STACK = 255 if sys.platform == "win32" else 1024  # megabytes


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
        """Pickle the value into `_sections`, or set `error`."""
        nans = {name: sys.modules[name].nan for name in ("math", "numpy") if hasattr(sys.modules.get(name), "nan")}
        patterns = {pickle.BINFLOAT + struct.pack(">d", nan) for nan in nans.values()}
        try:
            with self.notes.taken():
                sections = _sections_of(value, links, {})
                if any(each in piece for piece in sections[0] if len(piece) <= _LONGEST_FRAME for each in patterns):
                    self._names_nans = True
                    sections = _sections_of(value, links, {id(nan): name for name, nan in nans.items()})
        except Exception as error:  # the user's reducers may raise anything
            self.error = error.with_traceback(None)
            return
        self._sections = sections
        for number, (first, *_) in enumerate(sections):
            if type(first) is memoryview and arrays.is_array(array := memoryview(first.obj).obj):
                self._places[number] = arrays.place_of(array)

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
                data = spool.fill(lambda file: file.writelines(padded(self._sections)), self.size)
            if data is None:
                content = b"".join(padded(self._sections))
                data = LargeBytes(content) if self.size >= LARGE else content
            self._pickled = Pickled(data, self._sizes, has_links=self._has_links, names_nans=self._names_nans)
            self._sections = []
        return self._pickled

    def has_lost_its_file(self) -> bool:
        """Whether its temporary file has been deleted, as macOS and systemd do to old ones."""
        return self._pickled is not None and spool.is_lost(self._pickled.data)

    def digests_of_arrays(self) -> dict[tuple[int, int], bytes]:
        """Hash the copy of each large array, by the address and length of the original.

        `groups.py` compares these with the earlier hashes of the originals, in case a thread wrote to one in between.
        """
        sections = split(self._read(), self._sizes) if self._places else []
        return {place: xxhash.xxh3_128_digest(sections[number]) for number, place in self._places.items()}


def _sections_of(value: object, links: Sequence[Link], persistent_ids: dict[int, str]) -> list[list[Any]]:
    """Pickle a value, and return each section as a list of pieces. A large array's one piece is its own memory."""
    stream: list[bytes] = []
    sections: list[list[Any]] = [stream]

    def write(piece: Any) -> None:
        stream.append(piece if type(piece) is bytes else memoryview(piece).tobytes("A"))

    def goes_in_stream(buffer: pickle.PickleBuffer) -> bool:
        """Pickle asks this of each array's buffer. A large one is kept apart, and is not copied."""
        if buffer.raw().nbytes >= LARGE_ARRAY:
            sections.append([buffer.raw()])
        return buffer.raw().nbytes < LARGE_ARRAY

    pickler = ValuePickler(SimpleNamespace(write=write), goes_in_stream)
    if persistent_ids:
        pickler.persistent_id = lambda obj: persistent_ids.get(id(obj))
    if links:
        # The stand-ins get a pickle of their own, which a worker loads first. The main pickle opens by taking each
        # result into the unpickler's memo, under the number that the original has here.
        ValuePickler(file := io.BytesIO()).dump([stand_ins for _, stand_ins in links])
        sections.append([file.getvalue()])
        linked = [obj for objects, _ in links for obj in objects]
        pickler.memo = {id(obj): (number, obj) for number, obj in enumerate(linked)}
        write(_TAKE_LINK * len(linked))
    pickler.dump(value)
    return sections


def not_sent(what: str, error: BaseException) -> str:
    """Word the problem that a placeholder reports when a task uses it."""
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
    usual = threading.stack_size(min(_LARGEST_STACK, depth // 1024 + 8) * 2**20)  # a kilobyte for each level
    try:
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join()
