"""Reads the state of an object that has no layout: an array, a function, or whatever has a reducer of its own."""

from __future__ import annotations

import itertools
import marshal
import pickle
import sys
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import xxhash

from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_importable, is_instance
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage, usage_of
from nbsafe.snapshot.pickling import arrays, buffers
from nbsafe.snapshot.pickling.layouts import PRIMITIVES, Layout, is_frozen, is_imported, layout_of
from nbsafe.snapshot.pickling.reducing import Notes, ValuePickler
from nbsafe.snapshot.records import LOCAL, PLAIN

_FEW = 32
_SEQUENCES = (tuple, list, set, frozenset)


class State(NamedTuple):
    digest: bytes  # of all that the reducer made afresh
    held: list[Any]  # the objects that outlast the reducer's call
    object_arrays: list[Any]
    pointers: bytes  # a digest of those arrays
    definitions: list[Definition]  # that the reducer named
    usages: list[Usage]
    error: BaseException | None


class _Discard:
    def write(self, piece: object) -> None:
        pass


class Reader:
    """Looks at objects at one moment, and so reads each only once."""

    def __init__(self, session: str, delivery: str) -> None:
        self.session, self.delivery = session, delivery
        self.digests: dict[tuple[int, int], tuple[bytes, object]] = {}  # by an array's place; it is held, to stay there
        self._states: dict[int, tuple[State, object]] = {}
        self._layouts: dict[type, Layout | None] = {}
        self._pickler: Any = None

    def notes(self) -> Notes:
        return Notes(self.session, self.delivery)

    def layout(self, kind: type) -> Layout | None:
        if kind not in self._layouts:
            is_sorted = self.delivery == PLAIN and kind in (set, frozenset)
            is_channel = str(kind.__module__).partition(".")[0] in ("multiprocessing", "multiprocess")
            self._layouts[kind] = None if is_sorted or is_channel else layout_of(kind)
        return self._layouts[kind]

    def is_leaf(self, obj: object) -> bool:
        """Whether a worker has it by name, so that what it holds does not travel."""
        if is_instance(obj, FunctionType | type) or type(obj).__name__ in ("ufunc", "_ArrayFunctionDispatcher"):
            return is_importable(obj) or (type(obj) is type and obj.__module__ == "builtins")
        return is_imported(obj)

    def state(self, obj: object) -> State:
        if id(obj) not in self._states:
            self._states[id(obj)] = (self._read(obj), obj)
        return self._states[id(obj)][0]

    def _read(self, obj: object) -> State:
        if self._pickler is None:
            self._pickler = ValuePickler(_Discard(), protocol=5)
        notes = self._pickler.notes = self.notes()
        reading = _Reading(self, self._pickler)
        try:
            with notes.taken():
                reading.read(obj)
        except Exception as error:  # the user's reducers may raise anything
            return State(b"", [], [], b"", [], [], error.with_traceback(None))
        pointers = b"".join(xxhash.xxh3_128_digest(arrays.raw_bytes(array)) for array in reading.object_arrays)
        digest = reading.digest.digest()
        return State(digest, reading.held, reading.object_arrays, pointers, notes.definitions, notes.usages, None)

    def digest_of(self, array: Any) -> bytes:
        flat = arrays.raw_bytes(array)
        if flat.nbytes < 16384 or not (array.flags.c_contiguous or array.flags.f_contiguous):
            return xxhash.xxh3_128_digest(flat)
        if (place := arrays.place_of(flat)) not in self.digests:
            self.digests[place] = (buffers.digest(flat), flat)
        return self.digests[place][0]


def in_repeatable_order(items: Any) -> list[Any]:
    """The order of a set of strings differs from one process to the next."""
    pending, has_text = list(items), False
    for each in pending:
        has_text |= type(each) in (str, bytes)
        if type(each) is tuple:
            pending += each
        elif type(each) not in PRIMITIVES:
            return list(items)
    return sorted(items, key=repr) if has_text else list(items)


def _references_to_a_sole_value() -> int:
    table = {0: object()}
    return sys.getrefcount(table[0])


_SOLE = _references_to_a_sole_value()


def _is_helper(kind: type) -> bool:
    """Some of nbsafe's own reducers work only inside a real pickler, so their helpers say what they hold instead."""
    return str(kind.__module__).startswith("nbsafe.compiled.") and hasattr(kind, "parts")


def _is_lasting(obj: Any) -> bool:
    return _is_helper(type(obj)) and obj.is_lasting


class _Reading:
    """Digests what a reducer makes afresh, down to the objects that something else refers to as well.

    Taking a fresh object for a lasting one only makes the value look changed the next time; the reverse does no harm.
    """

    def __init__(self, reader: Reader, pickler: ValuePickler) -> None:
        self._reader, self._pickler = reader, pickler
        self.digest = xxhash.xxh3_128()
        self.held: list[Any] = []
        self.object_arrays: list[Any] = []
        self._met: dict[int, Any] = {}  # not known to be fresh
        self._numbers: dict[int, int] = {}
        self._counter = itertools.count()

    def read(self, obj: object) -> None:
        self._open(obj)
        while fresh := [
            key for key in self._met if sys.getrefcount(self._met[key]) <= _SOLE and not _is_lasting(self._met[key])
        ]:
            for key in fresh:
                self.digest.update(b"%d" % self._numbers.pop(key))
                self._open(self._met.pop(key))
        self.held += self._met.values()

    def _open(self, obj: Any) -> None:
        kind = type(obj)
        if kind in _SEQUENCES or kind is dict:
            items = [*obj, *obj.values()] if kind is dict else obj
            is_sorted = kind in (set, frozenset) and self._reader.delivery == PLAIN
            self._add(kind.__name__, in_repeatable_order(items) if is_sorted else items)
        elif kind is bytearray or kind is pickle.PickleBuffer or kind is memoryview:
            self.digest.update(
                obj.raw() if kind is pickle.PickleBuffer else obj if kind is bytearray else obj.tobytes()
            )
        elif arrays.is_array(obj) and self._is_plain(obj):
            self._add("array", [kind, obj.shape, obj.strides, obj.flags.writeable, obj.dtype.str, obj.dtype.names])
            if obj.dtype.hasobject:
                self.object_arrays.append(obj)
            else:
                self.digest.update(self._reader.digest_of(obj))
        elif _is_helper(kind):
            self._add("parts", obj.parts())
        elif kind is FunctionType and not registry.is_portable(obj):
            self._open_function(obj)
        else:
            reduced = self._pickler.reduce(obj)
            items = list(reduced) if type(reduced) is tuple else [reduced]
            items[3:5] = [each and list(each) for each in items[3:5]]  # iterators over a list's and a dict's items
            self._add("reduced", items)

    def _is_plain(self, array: Any) -> bool:
        plain = sys.modules["numpy"].ndarray
        if self._reader.delivery in LOCAL and arrays.shares_memory(array) and arrays.reduce_mapped_file(array):
            return False
        has_own_reducer = (type(array).__reduce__, type(array).__reduce_ex__) != (plain.__reduce__, plain.__reduce_ex__)
        return not has_own_reducer and (not array.dtype.hasobject or array.dtype.kind == "O")

    def _open_function(self, function: FunctionType) -> None:
        usage, owner = usage_of(function.__code__), registry.owner_of(function.__globals__)
        own = [function.__code__, function.__closure__, function.__defaults__, function.__name__, function.__doc__]
        self._add("function", [*own, dict(function.__kwdefaults__ or {}), dict(vars(function))])
        if owner is not None and owner.session == self._reader.session:
            self._pickler.notes.usages.append(usage)
        else:  # cloudpickle copies its globals
            self._add("globals", [function.__globals__.get(name) for name in usage.reads])

    def _add(self, what: str, items: Any) -> None:
        if len(items) > _FEW and PRIMITIVES.issuperset(map(type, items)):
            self.digest.update(marshal.dumps((what, list(items)), 2))
            return
        outline: list[object] = [what]
        for item in items:
            if type(item) in PRIMITIVES:
                outline.append(item)
            elif type(item) is tuple and len(item) <= _FEW and PRIMITIVES.issuperset(map(type, item)):
                outline.append([item])
            elif is_frozen(type(item)) and type(item) is not CodeType:
                outline.append([pickle.dumps(item, 5)] if type(item).__module__ != "builtins" else [repr(item)])
            else:
                if id(item) not in self._met:
                    self._met[id(item)] = item
                    self._numbers[id(item)] = next(self._counter)
                outline.append((self._numbers[id(item)],))
        self.digest.update(marshal.dumps(outline, 2))
