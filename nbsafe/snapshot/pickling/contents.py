"""Finds the objects in a value, and tells later whether any of them has changed in place.

Python says nothing when a list is appended to, so every call must look. To keep that quick for any shape of data,
objects are sorted into flat lists by how they are read, and each list is checked by a few calls to C:

    tuples, numbers, strings, dates      never change, and are not looked at again
    lists, dicts, sets, instances        must hold the very same objects as before
    arrays                               must have the same shape, type and hash
    the rest, such as a DataFrame        their reducers must give the same digest; see `states.py`

The old contents stay referenced, so that no new object can take an old one's address and pass for it.
This runs in the process that sends. A worker uses `signature_of` to compare its objects with the kernel's.
"""

from __future__ import annotations

import gc
import marshal
import pickle
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not
from types import CodeType
from typing import Any

import xxhash

from nbsafe.definitions import registry
from nbsafe.definitions.parts import own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage
from nbsafe.snapshot.pickling import arrays
from nbsafe.snapshot.pickling.layouts import PRIMITIVES, Layout, is_frozen
from nbsafe.snapshot.pickling.states import LARGE_ARRAY, Reader, Reduction

_ATTEMPTS = 5  # to read a dict or a set that another thread is changing
_EMPTY = ()
_TEXT = frozenset({str, bytes})
_FORM = attrgetter("shape", "dtype", "dtype.names", "flags.writeable")  # all of which can be set in place


class _Holders:
    """Some objects, sorted by how they are read, and what they hold directly."""

    def __init__(self, objects: Iterable[Any], reader: Reader) -> None:
        # Containers are listed by the built-in type through which they are read.
        self._fixed: dict[Any, list[Any]] = defaultdict(list)  # tuples and frozen sets
        self._containers: dict[Any, list[Any]] = defaultdict(list)
        self._instances: list[Any] = []  # whose class can be assigned
        self._with_variables: list[Any] = []
        self._slots: list[tuple[Any, list[Any]]] = []  # a descriptor, and the objects that have it
        self.arrays: list[Any] = []
        self.reduced: list[tuple[Any, Reduction]] = []
        by_kind = defaultdict(list)
        for obj in objects:
            by_kind[type(obj)].append(obj)
        for kind, alike in by_kind.items():
            if not reader.is_frozen(kind):
                self._sort(kind, alike, reader)

        of_objects = [each for each in self.arrays if each.dtype.hasobject]
        of_objects += [array for _, reduction in self.reduced for array in reduction.object_arrays]
        self._elements = [arrays.raw_bytes(array).copy() for array in of_objects]
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self._lengths, held = self._read()
                self._held = list(held)
                break
            except RuntimeError:
                if not attempts_left:
                    raise

    def _sort(self, kind: type, alike: list[Any], reader: Reader) -> None:
        layout = reader.layout(kind)
        if arrays.is_array_type(kind):
            plain, alike = _partition(reader.is_plain_array, alike)
            self.arrays += plain
        elif layout is not None and all(_is_set(slot, alike) for slot in layout.slots):
            if not layout.has_own_reducer:
                return self._add(kind, layout, alike)
            shown, alike = _partition(lambda obj: reader.is_shown_by_layout(obj, layout), alike)
            self._add(kind, layout, shown)
        self.reduced += zip(alike, map(reader.reduction, alike), strict=True)

    def _add(self, kind: type, layout: Layout, alike: list[Any]) -> None:
        if layout.container is not None:
            table = self._fixed if layout.container in (tuple, frozenset) else self._containers
            table[layout.container] += alike
        if layout.container is not kind:
            self._instances += alike
        if layout.has_variables:
            self._with_variables += alike
        self._slots += [(slot, alike) for slot in layout.slots]

    def _read(self) -> tuple[list[int], Iterator[Any]]:
        """Return the length of each container that can change, and all that those and the instances hold now."""
        containers = list(self._containers.items())
        if self._with_variables:
            containers.append((dict, list(map(object.__getattribute__, self._with_variables, repeat("__dict__")))))
        lengths, items = _read_containers(containers)
        slots = [map(slot.__get__, alike) for slot, alike in self._slots]
        return lengths, chain(map(type, self._instances), *items, *slots)

    def children(self) -> list[Any]:
        """Return all that the objects held when they were sorted, with repeats."""
        lasting = (reduction.lasting for _, reduction in self.reduced)
        in_fixed = _read_containers(self._fixed.items())[1]
        return list(chain(self._held, *in_fixed, *lasting, *(each.tolist() for each in self._elements)))


class Contents(_Holders):
    """What some objects hold at one moment: their own items, attributes and state, but not what those hold in turn."""

    def __init__(self, objects: Iterable[Any], reader: Reader) -> None:
        super().__init__(objects, reader)
        self._small_arrays, self._other_arrays = _partition(_is_hashed_directly, self.arrays)
        self._array_digests = self._read_arrays(reader)

        self._reducible = [obj for obj, reduction in self.reduced if not reduction.error]
        self._failing = [obj for obj, reduction in self.reduced if reduction.error]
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
        try:
            lengths, held = self._read()
            return lengths == self._lengths and (all(map(is_, held, self._held)) or self._has_equal_primitives())
        except (AttributeError, RuntimeError):  # a slot was emptied, or another thread is changing something
            return False

    def _has_equal_primitives(self) -> bool:
        """Whether numbers and strings alone were replaced, each by its equal, as after `counts["a"] += 0.0`.

        A worker then keeps its copy, and whatever it has put there. marshal tells 0.0 from -0.0, where `==` does not.
        """
        now = list(self._read()[1])
        for new, old in compress(zip(now, self._held, strict=False), map(is_not, now, self._held)):
            is_alike = type(old) in PRIMITIVES and type(new) is type(old)
            if not is_alike or marshal.dumps(old, 2) != marshal.dumps(new, 2):
                return False
        return len(now) == len(self._held)

    def has_same_arrays(self, reader: Reader) -> bool:
        try:
            return not self.arrays or self._read_arrays(reader) == self._array_digests
        except (ValueError, BufferError):  # a small one is no longer contiguous
            return False

    def _read_arrays(self, reader: Reader) -> tuple[list[Any], list[bytes], list[bytes]]:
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
        variables = [list(own_variables(obj).values()) for obj in self._reducible]
        return list(map(id, chain(gc.get_referents(*self._reducible), *variables)))

    def signature(self, describe: Callable[[Any], object]) -> bytes:
        """Return a digest that another process can make too. `describe` gives a tuple for an object that can change."""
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
        lengths = self._lengths + _read_containers(self._fixed.items())[0]
        return xxhash.xxh3_128_digest(marshal.dumps((lengths, children, of_arrays, self._digest[0], named), 2))


def _read_containers(containers: Iterable[tuple[Any, list[Any]]]) -> tuple[list[int], list[Iterable[Any]]]:
    """Return their lengths and their items. The built-in type's own methods run nothing that a subclass defines."""
    lengths: list[int] = []
    items: list[Iterable[Any]] = []
    for kind, alike in containers:
        lengths += map(kind.__len__, alike)
        for read in (kind.__iter__, kind.values) if issubclass(kind, dict) else (kind.__iter__,):
            items.append(chain.from_iterable(map(read, alike)))
    return lengths, items


def _is_hashed_directly(array: Any) -> bool:
    return bool(array.nbytes < LARGE_ARRAY and array.flags.c_contiguous and not array.dtype.hasobject)


def _is_set(slot: Any, objects: list[Any]) -> bool:
    try:
        list(map(slot.__get__, objects))
    except AttributeError:
        return False
    return True


def _spelled(frozen: object) -> object:
    if type(frozen) is CodeType:
        return frozen.co_code
    return repr(frozen) if type(frozen).__module__ == "builtins" else pickle.dumps(frozen)


def _partition(test: Callable[[Any], bool], objects: list[Any]) -> tuple[list[Any], list[Any]]:
    passed: list[Any] = []
    failed: list[Any] = []
    for obj in objects:
        (passed if test(obj) else failed).append(obj)
    return passed, failed


def _by_id(objects: list[Any]) -> dict[int, Any]:
    return dict(zip(map(id, objects), objects, strict=True))


def _of_kinds(objects: list[Any], kinds: Container[type]) -> dict[int, Any]:
    return _by_id(list(compress(objects, map(kinds.__contains__, map(type, objects))))) if kinds else {}


class Walk:
    """All the objects that pickle would meet under some roots, found a whole level at a time and without recursion.

    It does not enter an object whose id is in one of the `fences`, and it gives up after `limit` references.
    """

    def __init__(
        self, roots: Sequence[Any], reader: Reader, fences: Sequence[Container[int]] = (), limit: float = float("inf")
    ) -> None:
        self.members: dict[int, Any] = {}  # by id, nearest first; without numbers, strings and other frozen objects
        self.fenced: dict[int, Any] = {}  # by id: where it stopped
        self.definitions: dict[Definition, None] = {}  # that the members refer to
        self.usages: list[Usage] = []  # of the notebook's functions among the members
        self.errors: list[tuple[Any, BaseException]] = []  # the members that cannot be pickled
        self.array_bytes = 0
        self.is_complete = True
        self._reader, self._fences = reader, fences
        self._leaves = {id(_EMPTY)}
        level = _by_id(list(roots))
        while level and self.is_complete:
            self.members.update(level)
            children = self._children_of(level.values())
            limit -= len(children)
            self.is_complete = limit >= 0
            level = self._new_among(children) if self.is_complete else {}

    def contents(self) -> Contents:
        return Contents(self.members.values(), self._reader)

    def _children_of(self, objects: Iterable[Any]) -> list[Any]:
        holders = _Holders(objects, self._reader)
        self.array_bytes += sum(each.nbytes for each in holders.arrays)
        for obj, reduction in holders.reduced:
            self.definitions.update(dict.fromkeys(reduction.notes.definitions))
            self.usages += reduction.notes.usages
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

        may_be_named = {kind for kind in changing if reader.layout(kind) is None and not arrays.is_array_type(kind)}
        for key, obj in _of_kinds(list(level.values()), may_be_named).items():
            if reader.is_leaf(obj):
                self._leaves.add(key)
                del level[key]
        return level


def is_walked(obj: object, reader: Reader) -> bool:
    """Whether a walk would enter it, as opposed to a plain number or something that a worker has by name."""
    return not (is_frozen(type(obj)) or obj is _EMPTY or registry.is_portable(obj) or reader.is_leaf(obj))


def signature_of(obj: object, session: str, delivery: str) -> bytes:
    """Return a digest that an object shares with its copy in another process, unless one of them has changed.

    A set of instances, whose order depends on their addresses, may make them differ all the same.
    """
    reader = Reader(session, delivery)
    walk = Walk([obj if is_walked(obj, reader) else [obj]], reader)
    numbers = {key: number for number, key in enumerate(walk.members)}

    def describe(each: Any) -> object:
        if id(each) in numbers:
            return (numbers[id(each)],)
        if found := registry.locate(each):
            definition, path = found
            return definition.recipe.serial, path
        return str(getattr(each, "__module__", "")), str(getattr(each, "__name__", ""))

    return walk.contents().signature(describe)
