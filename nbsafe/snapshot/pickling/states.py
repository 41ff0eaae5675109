"""Reads the objects that have no layout: arrays, functions, and whatever has a reducer of its own.

Such an object holds what its reducer returns. Part of that is made afresh by each call, as the dict from
`__getstate__` usually is. The rest outlasts the call, and other values may hold it too:

    def __getstate__(self):
        return {"rows": self.rows, "total": sum(self.rows)}
        #       lasting: ^^^^^^^^^    fresh: the dict and the number

The lasting objects are walked like any others. The fresh part is pickled into a digest, to be compared next time.
All of this runs in the process that sends, and in a worker that compares its objects with the kernel's.

`Reader.reduction` tells the two apart by reference counts: what only the reducer's result refers to is fresh. It then
opens each fresh container and looks again, until only lasting objects are left.

The split matters in both directions. If `rows` went into the digest, a global that is that very list would become a
second list in the worker. If the fresh dict were walked, it would be another object at each check, and the value
would be pickled again for every call.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, SimpleNamespace
from typing import Any

import xxhash

from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_importable, is_instance, is_plain_data
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.snapshot import current
from nbsafe.snapshot.pickling import arrays
from nbsafe.snapshot.pickling.layouts import PRIMITIVES, Layout, is_frozen, is_imported, layout_for
from nbsafe.snapshot.pickling.reducing import Notes, ValuePickler
from nbsafe.snapshot.records import LOCAL

LARGE_ARRAY = 16 * 1024  # bytes; from here on an array is hashed only once, and pickled out of band
_COMPILED_FUNCTIONS = ("ufunc", "_ArrayFunctionDispatcher", "cython_function_or_method")  # names of types
_MANY = 32  # items; a longer list of numbers is passed over in bulk
_SEQUENCES = (tuple, list, set, frozenset)
EMPTY = ()  # there is only one, and it holds nothing


class Reduction:
    """What one object's reducer gave, sorted into what outlasts the call and what was made for it.

    If the reducer raised, `error` is set and the rest is empty.
    """

    def __init__(self, notes: Notes) -> None:
        self.notes = notes
        self.error: BaseException | None = None
        self.lasting: list[Any] = []
        self.internals: dict[int, Any] = {}  # by id: lasting objects that count as fresh
        self.object_arrays: list[Any] = []  # fresh ones; their elements last
        self.constants: list[int] = []  # the ids of numbers, strings and the like, but for the keys of dicts
        self.array_bytes = 0  # in fresh arrays
        self.may_add_data = False  # it has made something other than a container for those


class _ByType(dict[type, Any]):
    """Remembers a function's answer for each type. `functools.cache` takes too long to make at every `submit`."""

    def __init__(self, function: Callable[[type], Any]) -> None:
        self._function = function

    def __missing__(self, kind: type) -> Any:
        return self.setdefault(kind, self._function(kind))


class Reader:
    """Looks at objects at one moment, and so reduces or hashes each only once. Make a new one to look again."""

    def __init__(self, session: str, delivery: str) -> None:
        self.session, self.delivery = session, delivery
        # By the address and length of a large array: its digest, and the array, so that no other takes that address.
        self.digests: dict[tuple[int, int], tuple[bytes, object]] = {}
        self._reductions: dict[int, tuple[Reduction, object]] = {}  # by id, with the object for the same reason
        self._pickler: ValuePickler | None = None  # made at the first use, and only asked to reduce
        # A value may hold a million objects of a few types.
        self.is_frozen: Callable[[type], bool] = _ByType(is_frozen).__getitem__
        self.layout: Callable[[type], Layout | None] = _ByType(lambda kind: layout_for(kind, delivery)).__getitem__

    def notes(self) -> Notes:
        """Start the notes for one reduction or pickle."""
        return Notes(self.session, self.delivery)

    def is_leaf(self, obj: object) -> bool:
        """Whether a worker has it by name, so that what it holds does not travel."""
        if is_instance(obj, FunctionType | type) or type(obj).__name__ in _COMPILED_FUNCTIONS:
            return is_importable(obj) or (type(obj) is type and obj.__module__ == "builtins")
        return is_imported(obj)

    def is_plain_array(self, obj: Any) -> bool:
        """Whether it is an array whose pickle holds just its type, shape and elements."""
        kind = type(obj)
        if not arrays.is_array_type(kind) or (obj.dtype.hasobject and obj.dtype.kind != "O"):
            return False
        plain = sys.modules["numpy"].ndarray
        if kind.__reduce__ is not plain.__reduce__ or kind.__reduce_ex__ is not plain.__reduce_ex__:
            return False
        return obj.base is None or self.delivery not in LOCAL or not arrays.reduce_mapped_file(obj)

    def digest_of_array(self, array: Any) -> bytes:
        """Hash an array's memory. A large one is known by its address, as reducers give new views of the same."""
        flat = arrays.raw_bytes(array)
        if flat.nbytes < LARGE_ARRAY or not (array.flags.c_contiguous or array.flags.f_contiguous):
            return xxhash.xxh3_128_digest(flat)
        if (place := arrays.place_of(flat)) not in self.digests:
            self.digests[place] = (xxhash.xxh3_128_digest(flat), flat)
        return self.digests[place][0]

    def reduction(self, obj: object) -> Reduction:
        """Run an object's reducer, and sort what it gives into the fresh and the lasting."""
        if id(obj) not in self._reductions:
            reduction = Reduction(self.notes())
            try:
                with reduction.notes.taken():
                    self._open_while_fresh(obj, reduction)
            except Exception as error:  # the user's reducers may raise anything
                reduction = Reduction(self.notes())
                reduction.error = error.with_traceback(None)
            self._reductions[id(obj)] = reduction, obj
        return self._reductions[id(obj)][0]

    def _open_while_fresh(self, obj: object, reduction: Reduction) -> None:
        """Open the reducer's result, down to the objects that something else refers to as well.

        Opening a fresh container drops it, so that what only it held is seen to be fresh in the next round. To take a
        fresh object for a lasting one only makes the value look changed the next time; the reverse does no harm.
        """
        met: dict[int, Any] = {}
        has_internals = _package_of(obj) == "pandas"

        def is_to_open(key: int) -> bool:
            # Nothing but `met` refers to it, so the reducer has just made it. But some of numba's helpers stand for an
            # object in numba's memory, and are found again for as long as anything holds them.
            if sys.getrefcount(met[key]) <= _SOLE:
                return not (_is_numba_helper(type(met[key])) and met[key].is_lasting)
            if has_internals and _is_internal_to_pandas(met[key]):
                reduction.internals[key] = met[key]
            return key in reduction.internals

        self._meet(self._parts_of(obj), met, reduction)
        while keys := list(filter(is_to_open, met)):
            for key in keys:
                self._meet(self._open(met.pop(key), reduction), met, reduction)
        reduction.lasting += met.values()

    def _open(self, fresh: Any, reduction: Reduction) -> Iterable[object]:
        """Return what a fresh object holds."""
        kind = type(fresh)
        if kind in _SEQUENCES and len(fresh) > _MANY and PRIMITIVES.issuperset(map(type, fresh)):
            reduction.may_add_data = True  # such as the result of `tolist`
            return ()
        if kind in _SEQUENCES or kind is dict:
            reduction.may_add_data |= not fresh  # it may be the copy of something that is empty for now
            return [*(key for key in fresh if type(key) is not str), *fresh.values()] if kind is dict else fresh
        if self.is_plain_array(fresh):
            reduction.may_add_data |= fresh.size > 0
            reduction.array_bytes += fresh.nbytes
            reduction.object_arrays += [fresh] if fresh.dtype.hasobject else []
            return ()
        reduction.may_add_data = True
        return () if kind is pickle.PickleBuffer else self._parts_of(fresh)

    def _parts_of(self, obj: object) -> list[Any]:
        self._pickler = self._pickler or ValuePickler(SimpleNamespace(write=len))
        return _parts_of(obj, self._pickler)

    def _meet(self, items: Iterable[object], met: dict[int, Any], reduction: Reduction) -> None:
        """Put the items that can change into `met`. This is a function so that no loop variable still holds one."""
        for item in items:
            if self.is_frozen(type(item)):
                reduction.constants.append(id(item))
            elif item is not EMPTY and id(item) not in reduction.internals:
                met[id(item)] = item

    def is_shown_by_layout(self, obj: object, layout: Layout) -> bool:
        """Whether an instance's reducer passes on exactly what the instance holds, and adds nothing.

        Most do, as those of SciPy's splines, pydantic, attrs and torch's modules. Such an instance is read in bulk from
        then on, and its reducer is not run again until it changes. One that reads a file or asks a C library for its
        state returns something that the instance does not hold, and is run at every check.
        """
        reduction = self.reduction(obj)
        if reduction.error or reduction.may_add_data or reduction.notes.needs:
            return False
        # Compare, by identity, what the instance holds with what its reducer gave.
        variables = object.__getattribute__(obj, "__dict__") if layout.has_variables else {}
        held = [*variables.values(), *(slot.__get__(obj) for slot in layout.slots)]
        given = [each for each in reduction.lasting if each is not variables]
        if len(given) < len(reduction.lasting):  # it gave the `__dict__` itself
            given += variables.values()

        def identities(objects: list[Any]) -> tuple[list[int], set[int]]:
            """Return the ids of the constants, with repeats, and of the other objects that travel by value."""
            constants = [id(each) for each in objects if self.is_frozen(type(each))]
            others = [each for each in objects if not (self.is_frozen(type(each)) or each is EMPTY)]
            return constants, {id(each) for each in others if each is not type(obj) and not self.is_leaf(each)}

        (held_constants, held_others), (given_constants, given_others) = identities(held), identities(given)
        return held_others == given_others and sorted(held_constants) == sorted(given_constants + reduction.constants)

    def digest_of_reductions(self, objects: list[Any], lasting: dict[int, tuple[int, Any]]) -> tuple[bytes, object]:
        """Pickle what the reducers of these objects make afresh, into one digest.

        `lasting` is a pickler's memo, so each object in it goes as its number, and any other goes whole. Returns the
        digest, and what else must be equal but means nothing in another process.
        """
        pickler, notes = _DigestPickler(self), self.notes()
        pickler.memo = lasting
        try:
            with notes.taken():
                pickler.dump([_parts_of(obj, pickler) for obj in objects])
        except Exception:
            return b"", object()  # equal to nothing
        return pickler.hashed.digest(), (pickler.addresses, notes.definitions)


class _DigestPickler(ValuePickler):
    """Hashes its pickle, and keeps none of it. An array goes as its digest, in place of its elements."""

    def __init__(self, reader: Reader) -> None:
        hashed = self.hashed = xxhash.xxh3_128()
        super().__init__(SimpleNamespace(write=hashed.update), lambda buffer: hashed.update(buffer.raw()))
        self._reader = reader
        self.addresses: list[bytes] = []  # a digest of each array of objects

    def reducer_override(self, obj: Any) -> Any:
        """Stand an array's digest, or a function's parts, in its place. The pickle is never loaded."""
        if self._reader.is_plain_array(obj):
            digest = self._reader.digest_of_array(obj)
            if obj.dtype.hasobject:
                self.addresses.append(digest)
            return list, (obj.shape, obj.strides, obj.dtype.str, obj.dtype.names, obj.dtype.hasobject or digest)
        goes_by_value = type(obj) is FunctionType and not (is_importable(obj) or registry.is_portable(obj))
        if goes_by_value or _is_numba_helper(type(obj)):
            return list, (), _parts_of(obj, self)  # as its state, which may refer back to it
        return super().reducer_override(obj)


def _parts_of(obj: Any, pickler: ValuePickler) -> list[Any]:
    """Return all that an object's pickle is made from."""
    kind = type(obj)
    if kind is bytearray:
        return [pickle.PickleBuffer(obj)]
    if kind in (set, frozenset):
        return in_repeatable_order(obj)
    if _is_numba_helper(kind):
        return list(obj.parts())
    if kind is FunctionType and not registry.is_portable(obj):
        return _parts_of_function(obj, current.purpose().notes)
    reduced = pickler.reduce(obj)
    if type(reduced) is not tuple:
        return [reduced]
    # A function, its arguments and the state; then iterators over the items of a list and of a dict.
    parts = [each for each in reduced[:3] if each is not None]
    return parts + [list(items) for items in reduced[3:5] if items is not None]


def _parts_of_function(function: FunctionType, notes: Notes) -> list[Any]:
    """Return all that a function which goes by value is made from.

    Its reducer cannot tell: cloudpickle's keeps a dict for the globals in its pickler, where that would seem to last.
    """
    usage, owner = usage_of(function.__code__), registry.owner_of(function.__globals__)
    parts: list[Any] = [function.__code__, function.__closure__, function.__defaults__, function.__name__]
    parts += [function.__doc__, dict(function.__kwdefaults__ or {}), dict(vars(function))]
    if owner is not None and owner.session == notes.session:
        notes.usages.append(usage)  # the globals that it reads travel by themselves
        return parts
    return [*parts, *map(function.__globals__.get, usage.reads)]


def _package_of(obj: object) -> str:
    return str(type(obj).__module__).partition(".")[0]


def _is_internal_to_pandas(part: object) -> bool:
    """Whether this part of a DataFrame or Series is to be digested with it, rather than walked as an object.

    Each slice of a frame shares its columns' labels and dtypes, which no task can tell from copies. As objects of a
    global, they would make every such slice an argument that needs the care of `sending/shared_arguments.py`.
    """
    return type(part) in (list, tuple, slice) or arrays.is_array(part) or _package_of(part) in ("pandas", "pyarrow")


def _is_numba_helper(kind: type) -> bool:
    """Whether it is one of the classes through which `nbsafe.compiled` pickles numba's objects.

    The reducers there work only inside a real pickler, so their helpers list their `parts`.
    """
    return hasattr(kind, "is_lasting") and str(kind.__module__).startswith("nbsafe.compiled.")


def in_repeatable_order(items: Any) -> list[Any]:
    """List a set's items, sorted if they are plain data. The order of a set of strings differs between processes."""
    may_have_text = not {str, bytes, tuple}.isdisjoint(map(type, items))
    return sorted(items, key=repr) if may_have_text and all(map(is_plain_data, items)) else list(items)


def _references_to_a_sole_value() -> int:
    """What `sys.getrefcount` says of an object that only a dict holds. That depends on the version of Python."""
    table = {0: object()}
    return sys.getrefcount(table[0])


_SOLE = _references_to_a_sole_value()
