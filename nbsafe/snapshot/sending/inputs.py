"""What a statement saw as it ran, kept so that a worker can run it the same way."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import is_instance
from nbsafe.definitions.registry import Definition, Owner
from nbsafe.definitions.source.bytecode import Usage
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.pickling.contents import Contents, Walk, is_walked
from nbsafe.snapshot.pickling.states import Reader
from nbsafe.snapshot.pickling.values import Dump
from nbsafe.snapshot.records import PLAIN

LARGEST_COPY = 1024 * 1024
_MOST_OBJECTS = 200_000
_DEEPEST = 3


class Input:
    """While its value is unchanged it travels as that value, and so is one object with any global that holds it.

    After a change it travels as the pickle that was made at the start. One that is too large to copy, or that holds an
    unmarked class, has no such pickle: it `follows` its value.
    """

    def __init__(self, value: object, owner: Owner, depth: int = 0) -> None:
        self.get: Callable[[], object] = lambda: value
        self.contents: Contents | None = None
        self.dump: Dump | None = None
        self.error: BaseException | None = None
        self.definitions: list[Definition] = []
        self.usages: list[Usage] = []
        self.inner: list[Input] = []
        self.is_large = self.holds_classes = self.has_changed = self.is_weak = False
        reader = Reader(owner.session, PLAIN)
        if found := registry.locate(value):
            self.definitions = [found[0]] if found[0].owner.session == owner.session else []
        elif type(value) in (str, bytes):
            self.is_large = len(value) > LARGEST_COPY  # type: ignore[arg-type]
        elif type(value) is not OnLoad and is_walked(value, reader):
            self._copy(value, owner, reader, depth)

    @property
    def follows(self) -> bool:
        return self.is_large or self.holds_classes

    def _copy(self, value: object, owner: Owner, reader: Reader, depth: int) -> None:
        walk = Walk([value], reader, limit=_MOST_OBJECTS)
        self.definitions, self.usages = list(walk.definitions), walk.usages
        self.error = next((error for _, error in walk.errors), None)
        self.holds_classes = any(
            is_instance(each, type) and each.__module__ == "__main__" for each in walk.members.values()
        )
        self.is_large = not walk.is_complete or sum(size for _, size in reader.digests) > LARGEST_COPY
        if self.error or self.follows:
            return
        notes = reader.notes()
        named = _named_inside(value, walk, owner) if depth < _DEEPEST else []
        self.inner = [Input(each, owner, depth + 1) for each in named]
        inner = [OnLoad(loading.find_input, notes.position_of(each)) for each in self.inner]
        dump = Dump(value, notes, [(named, inner)] if named else [], len(walk.members))
        self.error, self.is_large = dump.error, dump.size > LARGEST_COPY
        if not (self.error or self.is_large):
            self.contents, self.dump = walk.contents(), dump
            dump.pickled("")

    def hold_weakly(self) -> None:
        value = self.get()
        if type(value).__weakrefoffset__:
            self.get, self.is_weak = weakref.ref(value), True

    def check(self, reader: Reader) -> None:
        if self.contents is not None and not self.contents.is_current(reader):
            self.let_go()

    def let_go(self) -> None:
        """From now on it travels as its pickle, if it has one, and a worker gets a new copy each time."""
        if self.dump is not None:
            self.has_changed, self.contents, self.get = True, None, lambda: None

    def value_then(self, owner: Owner) -> object:
        """The value itself if it is unchanged, or else a copy of it as it was."""
        self.check(Reader(owner.session, PLAIN))
        if self.dump is not None and self.has_changed:
            needs = {str(position): need for need, position in self.dump.notes.needs.items()}
            return loading.load(self.dump.pickled(""), tuple(needs), _InTheKernel(owner, needs))
        function, arguments = value.__reduce__() if type(value := self.get()) is OnLoad else (None, ())
        return value if function is None else function(*arguments)


class _InTheKernel:
    """Surroundings in which a pickle finds the kernel's own objects."""

    def __init__(self, owner: Owner, needs: dict[str, Any]) -> None:
        self.namespace, self._owner, self._needs = owner.namespace, owner, needs

    def definition(self, key: str) -> Any:
        return self._needs[key]

    def needed(self, key: str) -> object:
        return self._needs[key].value_then(self._owner)

    def leaf(self, address: int, kind: str) -> None:
        return None


def _named_inside(value: object, walk: Walk, owner: Owner) -> list[Any]:
    """The objects in it that a global names too. They may be markers, which outlast a change to what holds them."""
    children = {id(each): each for each in walk.contents().children() if id(each) in walk.members or type(each) is str}
    if not children:
        return []
    named = {id(each): each for each in list(owner.namespace.values()) if id(each) in children}
    ordered = [each for identity, each in children.items() if identity in named and each is not value]
    return [each for each in ordered if type(each) is not str or len(each) > 1][:32]
