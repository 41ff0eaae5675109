"""Pickles one value, or one group's objects, with links in place of the objects that travel elsewhere."""

from __future__ import annotations

import io
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import xxhash

from nbsafe.snapshot.files import spool
from nbsafe.snapshot.files.large import LARGE, LargeBytes, padded
from nbsafe.snapshot.pickling import arrays, buffers, nans
from nbsafe.snapshot.pickling.reducing import Notes, ValuePickler
from nbsafe.snapshot.placeholder import describe_error
from nbsafe.snapshot.records import Pickled

# Objects to leave out, and something that unpickles to a list of what stands for them.
Link = tuple[Sequence[object], object]

_OUT_OF_BAND = 16 * 1024
# An unpickler's memo cannot be set, so the pickle fills it: it takes each linked object as if it were a buffer.
_TAKE_LINK = pickle.NEXT_BUFFER + pickle.MEMOIZE + pickle.POP
_SAFE_DEPTH = 5000
_STACK_PER_LEVEL = 1024
_LARGEST_STACK = (255 if sys.platform == "win32" else 1024) * 2**20


class _MetNan(Exception):
    pass


class _Sections:
    def __init__(self, *, stops_at_nan: bool = False) -> None:
        self._stops_at_nan = stops_at_nan
        self.stream: list[Any] = []
        self.buffers: list[memoryview] = []

    def write(self, piece: Any) -> None:
        self.stream.append(piece if type(piece) is bytes else bytes(memoryview(piece).cast("B")))
        if self._stops_at_nan and nans.may_be_in(self.stream[-1]):
            raise _MetNan

    def take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) >= _OUT_OF_BAND:
            self.buffers.append(view)
        return len(view) < _OUT_OF_BAND


class Dump:
    """Large arrays are not copied until `pickled` is called. `levels` bounds how deep the value is."""

    def __init__(self, value: object, notes: Notes, links: Sequence[Link] = (), levels: int = 0) -> None:
        self.notes = notes
        self.error: BaseException | None = None
        self.written: dict[tuple[int, int], bytes] = {}  # by an array's place: the digest of the bytes that were copied
        self._sections: list[list[Any]] = []
        self._has_links, self._names_nans = bool(links), False
        self._pickled: Pickled | None = None
        _with_room_for(levels, lambda: self._dump(value, links))
        self._sizes = tuple(sum(map(len, section)) for section in self._sections)
        self.size = sum(self._sizes)

    def _dump(self, value: object, links: Sequence[Link]) -> None:
        linked = [obj for objects, _ in links for obj in objects]
        main, side = _Sections(stops_at_nan=not self._names_nans), _Sections()
        try:
            with self.notes.taken():
                pickler = ValuePickler(main, protocol=5, buffer_callback=main.take_buffer)
                pickler.notes = self.notes
                if self._names_nans:
                    pickler.persistent_id = nans.naming()
                if links:
                    linker = ValuePickler(side, protocol=5)
                    linker.notes = self.notes
                    linker.dump([stand_in for _, stand_in in links])
                    pickler.memo = {id(obj): (index, obj) for index, obj in enumerate(linked)}
                    main.write(_TAKE_LINK * len(linked))
                pickler.dump(value)
        except _MetNan:
            self._names_nans = True
            return self._dump(value, links)
        except Exception as error:  # the user's reducers may raise anything
            self.error = error.with_traceback(None)
            return
        self._sections = [main.stream, *([side.stream] if links else []), *([view] for view in main.buffers)]

    @property
    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        data = self._pickled and self._pickled.data
        for piece in (
            padded(self._sections) if data is None else [data.read() if isinstance(data, LargeBytes) else data]
        ):
            digest.update(piece)
        return digest.hexdigest()

    def pickled(self, what: str, *, in_file: bool = False) -> Pickled:
        """Fixes the bytes, and lets go of the objects."""
        if self.error is not None:
            return Pickled(problem=not_sent(what, self.error))
        if self._pickled is None:
            is_for_file = in_file and self.size >= LARGE
            data: bytes | LargeBytes | None = spool.fill(self._copy_to, self.size) if is_for_file else None
            if data is None:
                self._copy_to(content := io.BytesIO())
                data = LargeBytes(content.getvalue()) if self.size >= LARGE else content.getvalue()
            self._pickled, self._sections = Pickled(data, self._sizes, "", self._has_links, self._names_nans), []
        return self._pickled

    def _copy_to(self, file: BinaryIO) -> None:
        for piece in padded(self._sections):
            if type(piece) is memoryview and arrays.is_array(array := _exporter(piece)):
                self.written[arrays.place_of(array)] = buffers.copy(piece, file)
            else:
                file.write(piece)


def _exporter(view: memoryview) -> object:
    return memoryview(view.obj).obj if type(view.obj) is pickle.PickleBuffer else view.obj


def not_sent(what: str, error: BaseException) -> str:
    return f"{what} could not be sent from the notebook ({describe_error(error)})"


def _with_room_for(levels: int, action: Callable[[], None]) -> None:
    """Before Python 3.12 pickle recurses as far as the user's recursion limit allows, and overflows the stack."""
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
