"""Finds the objects in a value, and tells later whether any of them has changed in place.

Python says nothing when a list is appended to, so every call must look. To keep that quick for any shape of data,
objects are sorted into flat lists by how they are read, and each list is checked by a few calls to C:

    tuples, numbers, strings, dates      never change, and are not looked at again
    lists, dicts, sets, instances        must hold the very same objects as before
    arrays                               must have the same shape, type and hash
    the rest, such as a DataFrame        their reducers must give the same digest; see `states.py`

The old contents stay referenced, so that no new object can take an old one's address and pass for it.
This runs in the process that sends. A worker uses `signature_of` to compare its objects with the kernel's.

A `Walk` finds the objects. `Contents` records what they hold at that moment, and `is_current` compares. A check may
take an unchanged value for a changed one, which costs one more pickle. It must never do the reverse.
"""

from __future__ import annotations

import contextlib
import gc
import marshal
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, is_not
from types import CodeType
from typing import Any

import xxhash

from nbsafe.definitions import registry
from nbsafe.definitions.parts import own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage
from nbsafe.snapshot.pickling import arrays
from nbsafe.snapshot.pickling.layouts import PRIMITIVES, Layout, is_frozen
from nbsafe.snapshot.pickling.states import EMPTY, LARGE_ARRAY, Reader, Reduction

_ATTEMPTS = 5  # to read a dict or a set that another thread is changing
_TEXT = frozenset({str, bytes})
_FORM = attrgetter("shape", "dtype", "dtype.names", "flags.writeable")  # all of which can be set in place


class References:
    """What some objects refer to directly, kept so that it can be compared by identity with a few calls to C.

    The garbage collector lists what they all refer to in one call: items, values, slots, classes and `__dict__`s. Two
    things are missing from that list, and are kept beside it. It does not say where one container ends, so the lengths
    are needed. And it leaves out the keys of a dict that has only strings for keys.
    """

    def __init__(self) -> None:
        self._objects: list[Any] = []
        self._referents: list[Any] = []
        self._containers: list[Any] = []
        self._lengths: list[int] = []
        self._dicts: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []  # see `_unlisted_values`

    def add(self, objects: list[Any]) -> None:
        """Add objects that have no length, such as instances and functions."""
        self._objects += objects
        self._referents += gc.get_referents(*objects)

    def add_containers(self, containers: list[Any], *, are_dicts: bool) -> None:
        """Add lists, sets or dicts, whose lengths and keys must be kept too."""
        self.add(containers)
        self._containers += containers
        self._lengths += map(len, containers)
        if are_dicts:
            self._dicts += containers
            self._keys += _despite_other_threads(lambda: list(chain.from_iterable(containers)))
            self._values += _despite_other_threads(lambda: _unlisted_values(containers))

    def are_same(self) -> bool:
        """Whether each object still refers to the very same objects, in the same order."""
        try:
            return (
                list(map(len, self._containers)) == self._lengths
                and _are_same(gc.get_referents(*self._objects), self._referents)
                and _are_same(_unlisted_values(self._dicts), self._values)
                and list(chain.from_iterable(self._dicts)) == self._keys
            )
        except RuntimeError:  # another thread is changing a dict
            return False


def _unlisted_values(dicts: list[Any]) -> list[Any]:
    """Return the dicts' values on Python 3.13, and nothing on any other version.

    There the collector lists nothing for `vars(args)`: such a dict's values lie in the instance.
    """
    return list(chain.from_iterable(map(dict.values, dicts))) if sys.version_info[:2] == (3, 13) else []


def _are_same(now: list[Any], before: list[Any]) -> bool:
    """Compare two lists by identity. `==` would run the user's code, and take 1 for 1.0 or True."""
    return len(now) == len(before) and not any(map(is_not, now, before))


class _Holders:
    """Some objects, sorted by how they are read: through their type's layout, as an array, or through a reducer.

    A walk makes one of these for each level, to find the next. Only the finished walk needs `Contents`, which hashes.
    """

    def __init__(self, objects: Iterable[Any], reader: Reader) -> None:
        self._laid_out: list[tuple[type, Layout, list[Any]]] = []  # the objects of each type that has a layout
        self.arrays: list[Any] = []
        self.reduced: list[tuple[Any, Reduction]] = []
        for kind, alike in by_type(objects).items():
            if not reader.is_frozen(kind):
                self._sort(kind, alike, reader)

    def _sort(self, kind: type, alike: list[Any], reader: Reader) -> None:
        """Put the objects of one type where they belong. Those that fit nowhere else are read through a reducer."""
        layout = reader.layout(kind)
        if arrays.is_array_type(kind):
            plain, alike = _partition(reader.is_plain_array, alike)
            self.arrays += plain
        elif layout is not None and all(_is_set(slot, alike) for slot in layout.slots):
            if layout.has_own_reducer:
                shown, alike = _partition(lambda obj: reader.is_shown_by_layout(obj, layout), alike)
            else:
                shown, alike = alike, []
            self._laid_out.append((kind, layout, shown))
        self.reduced += zip(alike, map(reader.reduction, alike), strict=True)

    def _containers(self) -> Iterator[tuple[type, list[Any]]]:
        """Yield lists of containers, each with their built-in type. An instance's `__dict__` is one too."""
        for _, layout, alike in self._laid_out:
            if layout.container is not None:
                yield layout.container, alike
            if layout.has_variables:
                yield dict, list(map(object.__getattribute__, alike, repeat("__dict__")))

    def _arrays_of_objects(self) -> list[Any]:
        """Return the arrays with `dtype=object`, flat. The collector does not look into arrays."""
        fresh = [array for _, reduction in self.reduced for array in reduction.object_arrays]
        return [arrays.raw_bytes(each) for each in (*self.arrays, *fresh) if each.dtype.hasobject]

    def children(self) -> list[Any]:
        """Return all that the objects hold, with repeats, in an order that is the same for a copy of them."""
        return _despite_other_threads(self._children)

    def _children(self) -> list[Any]:
        found: list[Any] = []
        for kind, layout, alike in self._laid_out:
            if layout.container is not kind:
                found += repeat(kind, len(alike))
            for slot in layout.slots:
                found += map(slot.__get__, alike)
        for kind, alike in self._containers():
            found += chain.from_iterable(alike)
            if issubclass(kind, dict):
                found += chain.from_iterable(map(kind.values, alike))
        for _, reduction in self.reduced:
            found += reduction.lasting
        for array in self._arrays_of_objects():
            found += array.tolist()
        return found


class Contents(_Holders):
    """What some objects hold at one moment: their own items, attributes and state, but not what those hold in turn.

    To watch a whole value, give it all the members of a `Walk`, as `Walk.contents` does:

        contents = Walk([table], reader).contents()
        table["rows"].append(1)
        contents.is_current(new_reader)    # False
    """

    def __init__(self, objects: Iterable[Any], reader: Reader) -> None:
        super().__init__(objects, reader)
        self._references = References()
        for kind, alike in self._containers():
            if kind not in (tuple, frozenset):
                self._references.add_containers(alike, are_dicts=issubclass(kind, dict))
        for kind, layout, alike in self._laid_out:
            if layout.container is not kind:
                self._references.add(alike)

        # Most arrays are hashed by one `map`. Those that are large, have gaps or hold objects take a call each.
        self._small_arrays, self._other_arrays = _partition(_is_hashed_directly, self.arrays)
        self._elements = [array.copy() for array in self._arrays_of_objects()]  # their addresses are hashed
        self._array_digests = self._read_arrays(reader)

        # An object that could not be pickled counts as unchanged for as long as that is so.
        self._reducible = [obj for obj, reduction in self.reduced if not reduction.error]
        self._failing = [obj for obj, reduction in self.reduced if reduction.error]
        # The digest covers only what the reducers make afresh. An object that outlasts them goes into it as a number.
        lasting = _by_id([each for _, reduction in self.reduced for each in reduction.lasting])
        self._memo = {key: (number, obj) for number, (key, obj) in enumerate(lasting.items())}
        self._digest = reader.digest_of_reductions(self._reducible, self._memo) if self._reducible else (b"", None)
        self._addresses = self._addresses_under_reduced()

    def is_current(self, reader: Reader) -> bool:
        """Whether a pickle of the objects would hold the same as it would have then."""
        if not (self.has_same_references() and self.has_same_arrays(reader)):
            return False
        if self._reducible and reader.digest_of_reductions(self._reducible, self._memo) != self._digest:
            return False
        return all(reader.reduction(obj).error for obj in self._failing)

    def has_same_references(self) -> bool:
        """Whether the containers and instances hold the same objects, in the same places."""
        return self._references.are_same()

    def has_same_arrays(self, reader: Reader) -> bool:
        """Whether the plain arrays have the same form and the same bytes. This hashes their memory."""
        try:
            return not self.arrays or self._read_arrays(reader) == self._array_digests
        except (ValueError, BufferError):  # a small one is no longer contiguous
            return False

    def _read_arrays(self, reader: Reader) -> tuple[list[Any], list[bytes], list[bytes]]:
        """Return the form of every array, the digests of the small ones, and those of the others."""
        small = list(map(xxhash.xxh3_128_digest, self._small_arrays))
        return list(map(_FORM, self.arrays)), small, list(map(reader.digest_of_array, self._other_arrays))

    def has_let_go(self, reader: Reader) -> bool:
        """Whether the objects have changed in a way that may leave this the only holder of something.

        It is quicker than `is_current`: it hashes and reduces nothing unless some object refers to another one now.
        """
        if not self.has_same_references():
            return True
        before, self._addresses = self._addresses, self._addresses_under_reduced()
        return before != self._addresses and not self.is_current(reader)

    def _addresses_under_reduced(self) -> list[int]:
        """Return the ids of what the objects with reducers refer to. A difference is only a hint of a change."""
        objects = [each for obj, reduction in self.reduced for each in (obj, *reduction.internals.values())]
        variables = [list(own_variables(obj).values()) for obj in objects]
        return list(map(id, chain(gc.get_referents(*objects), *variables)))

    def signature(self, describe: Callable[[Any], object]) -> bytes:
        """Return a digest of the same contents, for comparing them with those in another process.

        Identity means nothing there, so numbers and strings count by value, and the caller says how any other child is
        known: `describe` returns a tuple for it.
        """
        children = self.children()
        kinds = set(map(type, children))
        if not kinds <= PRIMITIVES:
            frozen = set(filter(is_frozen, kinds))
            children = [
                each if type(each) in PRIMITIVES else [_spelled(each)] if type(each) in frozen else describe(each)
                for each in children
            ]
        forms, small, others = self._array_digests
        # The digest of an array of objects is that of their addresses. Its elements are among the children.
        others = [digest for digest, each in zip(others, self._other_arrays, strict=True) if not each.dtype.hasobject]
        of_arrays = [(shape, dtype.str, names) for shape, dtype, names, _ in forms], small, others
        named = [each.recipe.serial for _, reduction in self.reduced for each in reduction.notes.definitions]
        lengths = [list(map(len, alike)) for _, alike in self._containers()]
        return xxhash.xxh3_128_digest(marshal.dumps((lengths, children, of_arrays, self._digest[0], named), 2))


def _despite_other_threads(read: Callable[[], list[Any]]) -> list[Any]:
    """Call `read`, and again a few times if another thread changes a dict or set under it. The last error is raised."""
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(RuntimeError):  # "dictionary changed size during iteration"
            return read()
    return read()


def _is_hashed_directly(array: Any) -> bool:
    """Whether xxhash can take the array as it is, and it is too small for its digest to be worth sharing."""
    return bool(array.nbytes < LARGE_ARRAY and array.flags.c_contiguous and not array.dtype.hasobject)


def _is_set(slot: Any, objects: list[Any]) -> bool:
    """Whether this member of `__slots__` has a value in every one of the objects. If not, their reducers are used.

    The collector skips an empty slot, so a value that moved from one slot to the next would not show.
    """
    try:
        list(map(slot.__get__, objects))
    except AttributeError:
        return False
    return True


def _spelled(frozen: object) -> object:
    """Return something that marshal can write for a date, a NumPy scalar or the like."""
    if type(frozen) is CodeType:
        return frozen.co_code
    return repr(frozen) if type(frozen).__module__ == "builtins" else pickle.dumps(frozen)


def _partition(test: Callable[[Any], bool], objects: list[Any]) -> tuple[list[Any], list[Any]]:
    """Return the objects that pass the test, and those that do not."""
    passed: list[Any] = []
    failed: list[Any] = []
    for obj in objects:
        (passed if test(obj) else failed).append(obj)
    return passed, failed


def by_type(objects: Iterable[Any]) -> dict[type, list[Any]]:
    sorted_objects = defaultdict(list)
    for obj in objects:
        sorted_objects[type(obj)].append(obj)
    return sorted_objects


def _by_id(objects: list[Any]) -> dict[int, Any]:
    return dict(zip(map(id, objects), objects, strict=True))


def _of_kinds(objects: list[Any], kinds: Container[type]) -> dict[int, Any]:
    """Return, by id, the objects whose exact type is one of these. No Python code runs for each object."""
    return _by_id(list(compress(objects, map(kinds.__contains__, map(type, objects))))) if kinds else {}


class Walk:
    """All the objects that pickle would meet under some roots, found a whole level at a time and without recursion.

    It does not enter an object whose id is in one of the `fences`, and it gives up after `limit` references. Nor does
    it enter what a worker has by name: a module, an importable class or function, or a portable definition.
    """

    def __init__(
        self, roots: Sequence[Any], reader: Reader, fences: Sequence[Container[int]] = (), limit: float = float("inf")
    ) -> None:
        self.members: dict[int, Any] = {}  # by id, nearest first; without numbers, strings and other frozen objects
        self.internals: dict[int, Any] = {}  # by id: the blocks, arrays and indexes inside its DataFrames
        self.fenced: dict[int, Any] = {}  # by id: where it stopped
        self.definitions: dict[Definition, None] = {}  # that the members refer to
        self.usages: list[Usage] = []  # of the notebook's functions among the members
        self.errors: list[tuple[Any, BaseException]] = []  # the members that cannot be pickled
        self.array_bytes = 0  # in all the arrays that it met
        self.is_complete = True
        self._reader, self._fences = reader, fences
        self._leaves = {id(EMPTY)}
        level = _by_id(list(roots))
        while level and self.is_complete:
            self.members.update(level)
            children = self._children_of(level.values())
            limit -= len(children)
            self.is_complete = limit >= 0
            level = self._new_among(children) if self.is_complete else {}

    def contents(self) -> Contents:
        """Record what the members hold now, for a later check."""
        return Contents(self.members.values(), self._reader)

    def _children_of(self, objects: Iterable[Any]) -> list[Any]:
        """Return what one level's objects hold, and gather what their reducers have shown on the way."""
        holders = _Holders(objects, self._reader)
        self.array_bytes += sum(each.nbytes for each in holders.arrays)
        for obj, reduction in holders.reduced:
            self.definitions.update(dict.fromkeys(reduction.notes.definitions))
            self.usages += reduction.notes.usages
            self.internals.update(reduction.internals)
            self.errors += [(obj, reduction.error)] if reduction.error else []
            self.array_bytes += reduction.array_bytes
        return holders.children()

    def _new_among(self, children: list[Any]) -> dict[int, Any]:
        """Return the next level, by id: the children that can change, that travel by value, and that are new."""
        reader, kinds = self._reader, set(map(type, children))
        changing = {kind for kind in kinds if not reader.is_frozen(kind)}
        level = _of_kinds(children, changing)
        for key in [*filter(self.members.__contains__, level), *self._leaves.intersection(level)]:
            level.pop(key, None)
        for key, definition in registry.portable_among(level).items():
            if definition.owner.session == reader.session:
                self.definitions[definition] = None
            self._leaves.add(key)
            del level[key]

        # A string that is the value of a global may serve as a marker, so it can be behind a fence too.
        texts = _of_kinds(children, kinds & _TEXT) if self._fences else {}
        for fence in self._fences:
            for table in (level, texts):
                self.fenced.update({key: table.pop(key) for key in list(filter(fence.__contains__, table))})

        # Modules, classes and functions have no layout. So only objects of such types are asked, one by one, whether a
        # worker has them by name.
        may_be_named = {kind for kind in changing if reader.layout(kind) is None and not arrays.is_array_type(kind)}
        for key, obj in _of_kinds(list(level.values()), may_be_named).items():
            if reader.is_leaf(obj):
                self._leaves.add(key)
                del level[key]
        return level


def is_walked(obj: object, reader: Reader) -> bool:
    """Whether a walk would enter it, as opposed to a plain number or something that a worker has by name."""
    return not (is_frozen(type(obj)) or obj is EMPTY or registry.is_portable(obj) or reader.is_leaf(obj))


def signature_of(obj: object, session: str, delivery: str) -> bytes:
    """Return a digest that an object shares with its copy in another process, unless one of them has changed.

    A set of instances, whose order depends on their addresses, may make them differ all the same.
    """
    reader = Reader(session, delivery)
    walk = Walk([obj if is_walked(obj, reader) else [obj]], reader)
    numbers = {key: number for number, key in enumerate(walk.members)}

    def describe(each: Any) -> object:
        """Name a child in a way that its copy shares: by its place in the walk, its definition, or its own name."""
        if id(each) in numbers:
            return (numbers[id(each)],)
        if found := registry.locate(each):
            definition, path = found
            return definition.recipe.serial, path
        return str(getattr(each, "__module__", "")), str(getattr(each, "__name__", ""))

    return walk.contents().signature(describe)
