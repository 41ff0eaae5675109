"""What some objects hold, kept so that a change to any of them can be seen without pickling them.

Each is compared by identity with what it holds now. The old contents are held, so no address is used twice.
"""

from __future__ import annotations

import marshal
import pickle
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import chain, compress, repeat
from operator import is_, is_not
from types import CodeType
from typing import Any

import xxhash

from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage
from nbsafe.snapshot.pickling import arrays
from nbsafe.snapshot.pickling.layouts import PRIMITIVES, is_frozen
from nbsafe.snapshot.pickling.states import Reader, State

_variables = object.__getattribute__
_ATTEMPTS = 5
_EMPTY = ()
_TEXT = frozenset({str, bytes})


class Contents:
    """One level: the objects' own items, attributes and state, but not what those hold in turn."""

    def __init__(self, objects: Iterable[Any], reader: Reader) -> None:
        self._containers: dict[Any, list[Any]] = {}  # by the built-in type through which they are read
        self._instances: list[Any] = []
        self._with_variables: list[Any] = []
        self._slots: list[tuple[Any, list[Any]]] = []
        self.states: list[tuple[Any, State]] = []  # of those that have no layout
        self._elements: list[Any] = []  # copies of arrays of objects
        by_kind: dict[type, list[Any]] = {}
        for obj in objects:
            by_kind.setdefault(type(obj), []).append(obj)
        for kind, alike in by_kind.items():
            if not is_frozen(kind):
                self._add(kind, alike, reader)
        self._take()

    def _add(self, kind: type, alike: list[Any], reader: Reader) -> None:
        layout = reader.layout(kind)
        if layout is None or not all(_is_set(slot, alike) for slot in layout.slots):
            states = list(map(reader.state, alike))
            self.states += zip(alike, states, strict=True)
            self._elements += [arrays.raw_bytes(array).copy() for state in states for array in state.object_arrays]
            return
        if layout.container is not None:
            self._containers.setdefault(layout.container, []).extend(alike)
        if layout.container is not kind:
            self._instances += alike
        if layout.has_variables:
            self._with_variables += alike
        self._slots += [(slot, alike) for slot in layout.slots]

    def _take(self) -> None:
        for attempt in range(_ATTEMPTS, 0, -1):
            try:
                self._lengths, held = self._read()
                self._held = list(held)
                return
            except RuntimeError:  # another thread changed a dict or a set meanwhile
                if attempt == 1:
                    raise

    def _read(self) -> tuple[list[int], Iterator[Any]]:
        lengths: list[int] = []
        held: list[Iterable[Any]] = [map(type, self._instances)]
        containers = list(self._containers.items())
        if self._with_variables:
            containers.append((dict, list(map(_variables, self._with_variables, repeat("__dict__")))))
        for kind, alike in containers:
            lengths += map(kind.__len__, alike)
            held += _items(kind.__iter__, alike)
            if issubclass(kind, dict):
                held += _items(kind.values, alike)
        held += [map(slot.__get__, alike) for slot, alike in self._slots]
        return lengths, chain(*held)

    def is_current(self, reader: Reader) -> bool:
        try:
            lengths, held = self._read()
            if lengths != self._lengths or not (all(map(is_, held, self._held)) or self._has_equal_primitives()):
                return False
        except (AttributeError, RuntimeError):  # a slot was emptied, or another thread is changing something
            return False
        return all(_is_same(then, reader.state(obj)) for obj, then in self.states)

    def _has_equal_primitives(self) -> bool:
        """Such as after `counts["a"] += 0.0`. A worker then keeps its copy, and whatever it has put there."""
        held = self._read()[1]
        now = list(held)
        for new, old in compress(zip(now, self._held, strict=False), map(is_not, now, self._held)):
            if (
                type(old) not in PRIMITIVES
                or type(new) is not type(old)
                or marshal.dumps(old, 2) != marshal.dumps(new, 2)
            ):
                return False
        return len(now) == len(self._held)

    def children(self) -> list[Any]:
        """All that the objects hold, with repeats."""
        if not self.states:
            return self._held
        return [*self._held, *chain(*(state.held for _, state in self.states), *map(list, self._elements))]

    def signature(self, describe: Callable[[Any], object]) -> bytes:
        """A digest that another process can make too. `describe` gives a tuple for an object that is not frozen."""
        children = self.children()
        if not PRIMITIVES.issuperset(map(type, children)):
            kinds = {kind for kind in set(map(type, children)) if is_frozen(kind)}
            children = [
                each if type(each) in PRIMITIVES else [_frozen(each)] if type(each) in kinds else describe(each)
                for each in children
            ]
        states = [(state.digest, [each.recipe.serial for each in state.definitions]) for _, state in self.states]
        return xxhash.xxh3_128_digest(marshal.dumps((self._lengths, states, children), 2))


def _items(read: Callable[[Any], Iterable[Any]], alike: list[Any]) -> list[Iterable[Any]]:
    return [read(alike[0]) if len(alike) == 1 else chain.from_iterable(map(read, alike))]


def _frozen(obj: object) -> object:
    return (
        obj.co_code if type(obj) is CodeType else repr(obj) if type(obj).__module__ == "builtins" else pickle.dumps(obj)
    )


def _is_set(slot: Any, objects: list[Any]) -> bool:
    try:
        list(map(slot.__get__, objects))
    except AttributeError:
        return False
    return True


def _is_same(then: State, now: State) -> bool:
    if (then.digest, then.pointers, len(then.held), then.definitions) != (
        now.digest,
        now.pointers,
        len(now.held),
        now.definitions,
    ):
        return False
    return all(map(is_, then.held, now.held))


class Walk:
    """All the objects that pickle would meet under some roots, a whole level at a time and without recursion.

    It does not enter an object whose id is in one of the `fences`, and it gives up after `limit` objects.
    """

    def __init__(
        self, roots: Sequence[Any], reader: Reader, fences: Sequence[Container[int]] = (), limit: float = float("inf")
    ) -> None:
        self.members: dict[int, Any] = {}  # by id, nearest first
        self.fenced: dict[int, Any] = {}
        self.definitions: dict[Definition, None] = {}
        self.usages: list[Usage] = []
        self.errors: list[tuple[Any, BaseException]] = []
        self.is_complete = True
        self._reader, self._fences = reader, fences
        self._leaves: set[int] = set()
        self._levels = 0
        self._contents: Contents | None = None
        level = {id(root): root for root in roots}
        while level and self.is_complete:
            self.members.update(level)
            self._contents, self._levels = Contents(level.values(), reader), self._levels + 1
            for obj, state in self._contents.states:
                self.definitions.update(dict.fromkeys(state.definitions))
                self.usages += state.usages
                self.errors += [(obj, state.error)] if state.error else []
            children = self._contents.children()
            limit -= len(children)
            self.is_complete = limit >= 0
            level = self._new_among(children) if self.is_complete else {}

    def contents(self) -> Contents:
        if self._contents is None or self._levels > 1:
            self._contents, self._levels = Contents(self.members.values(), self._reader), 1
        return self._contents

    def _new_among(self, children: list[Any]) -> dict[int, Any]:
        kinds = set(map(type, children))
        if self._fences and not kinds.isdisjoint(_TEXT):  # a string may be a marker too
            texts = list(compress(children, map(_TEXT.__contains__, map(type, children))))
            for fence in self._fences:
                self.fenced.update(
                    {id(text): text for text in compress(texts, map(fence.__contains__, map(id, texts)))}
                )
        changing = {kind for kind in kinds if not is_frozen(kind)}
        found = list(compress(children, map(changing.__contains__, map(type, children)))) if changing else []
        level = dict(zip(map(id, found), found, strict=True))
        known = [*filter(self.members.__contains__, level), *self._leaves.intersection(level)]
        for key in known:
            del level[key]
        level.pop(id(_EMPTY), None)
        for key, definition in registry.portable_among(level).items():
            if definition.owner.session == self._reader.session:
                self.definitions[definition] = None
            self._leaves.add(key)
            del level[key]
        for fence in self._fences:
            self.fenced.update({key: level.pop(key) for key in list(filter(fence.__contains__, level))})
        if any(self._reader.layout(kind) is None for kind in changing):
            layout = self._reader.layout
            for key in [key for key, obj in level.items() if layout(type(obj)) is None and self._reader.is_leaf(obj)]:
                self._leaves.add(key)
                del level[key]
        return level


def is_walked(obj: object, reader: Reader) -> bool:
    """Whether it is an object of a value, rather than a plain number or something that a worker has by name."""
    return not (is_frozen(type(obj)) or obj is _EMPTY or registry.is_portable(obj) or reader.is_leaf(obj))


def signature_of(obj: object, session: str, delivery: str) -> bytes:
    """The same for an object and for its copy in another process, unless they differ or hold a set of instances."""
    reader = Reader(session, delivery)
    if not is_walked(obj, reader):
        obj = [obj]
    walk = Walk([obj], reader)
    numbers = {key: number for number, key in enumerate(walk.members)}

    def describe(each: Any) -> object:
        if id(each) in numbers:
            return (numbers[id(each)],)
        if found := registry.locate(each):
            return found[0].recipe.serial, found[1]
        return str(getattr(each, "__module__", "")), str(getattr(each, "__name__", ""))

    return walk.contents().signature(describe)
