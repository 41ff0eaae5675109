"""An input: a value that a statement saw as it ran, kept in the kernel so that a worker can run it the same way.

A worker makes a definition by running its statement again, perhaps much later. Its decorators, bases and defaults must
then see what they saw in the kernel:

    SIZES = [3, 4]

    @times(sum(SIZES))
    def scaled(x): ...

    SIZES.append(1)  # a worker must still decorate with 7

So a value that can change is pickled as the statement runs, unless it is large. A definition's inputs are kept in its
record (`record.py`), and `builder.py` puts them into snapshots.
"""

from __future__ import annotations

import sys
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
_MOST_INNER = 32


class Input:
    """One value, with the pickle that was made of it at the start.

    While the value is unchanged it travels as itself, and so is one object with any global that holds it. After a
    change, the pickle travels instead. A value that is too large to copy, or that holds an unmarked class, has no such
    pickle: it `follows` its changes.
    """

    def __init__(self, value: object, owner: Owner, depth: int = 0) -> None:
        self.get: Callable[[], object] = lambda: value
        self.dump: Dump | None = None
        self.contents: Contents | None = None  # by which a change is seen
        self.error: BaseException | None = None  # why it cannot be pickled
        self.definitions: list[Definition] = []  # that it holds
        self.usages: list[Usage] = []  # of the unmarked functions that it holds
        self.inner: list[Input] = []  # the objects inside it that are globals too
        self.is_large = _bytes_in(value) > LARGEST_COPY
        self.holds_classes = self.has_changed = self.is_weak = False
        reader = Reader(owner.session, PLAIN)
        if found := registry.locate(value):
            definition, _ = found
            self.definitions = [definition] if definition.owner.session == owner.session else []
        elif not self.is_large and type(value) is not OnLoad and is_walked(value, reader):
            self._copy(value, owner, reader, depth)

    @property
    def follows(self) -> bool:
        """Whether it is too large to copy, or holds an unmarked class, so that workers get it as it is at each call.

        A worker then runs the statement again whenever the value has changed.
        """
        return self.is_large or self.holds_classes

    def _copy(self, value: object, owner: Owner, reader: Reader, depth: int) -> None:
        """Pickles the value, unless a walk over it shows that it is too large, or cannot be pickled."""
        walk = Walk([value], reader, limit=_MOST_OBJECTS)
        self.definitions, self.usages = list(walk.definitions), walk.usages
        self.error = next((error for _, error in walk.errors), None)
        classes = (each for each in walk.members.values() if is_instance(each, type))
        self.holds_classes = any(cls.__module__ == "__main__" for cls in classes)
        self.is_large = not walk.is_complete or walk.array_bytes > LARGEST_COPY
        if self.error or self.follows:
            return
        contents, notes = walk.contents(), reader.notes()
        shared = _globals_inside(value, walk, contents, owner) if depth < _DEEPEST else []
        self.inner = [Input(each, owner, depth + 1) for each in shared]
        stand_ins = [OnLoad(loading.find_input, notes.position_of(each)) for each in self.inner]
        dump = Dump(value, notes, [(shared, stand_ins)] if shared else [], len(walk.members))
        self.error, self.is_large = dump.error, dump.size > LARGEST_COPY
        if not (self.error or self.is_large):
            self.contents, self.dump = contents, dump
            dump.pickled("")  # this copies its arrays, before they can change

    def hold_weakly(self) -> None:
        """Stop keeping the value alive, if its type allows weak references. `get` gives None once it has gone."""
        value = self.get()
        if type(value).__weakrefoffset__:
            self.get, self.is_weak = weakref.ref(value), True

    def check(self, reader: Reader) -> None:
        """Switches to the pickle if the value has changed."""
        if self.contents is not None and not self.contents.is_current(reader):
            self.let_go()

    def let_go(self) -> None:
        """From now on it travels as its pickle, if it has one, and a worker gets a new copy each time."""
        if self.dump is not None:
            self.has_changed, self.contents, self.get = True, None, lambda: None

    def value_then(self, owner: Owner) -> object:
        """The value as the statement saw it, in the kernel: itself if it is unchanged, or else a copy."""
        self.check(Reader(owner.session, PLAIN))
        if self.dump is not None and self.has_changed:
            needs = {str(position): need for need, position in self.dump.notes.needs.items()}
            return loading.load(self.dump.pickled(""), tuple(needs), _InTheKernel(owner, needs))
        value = self.get()
        if type(value) is OnLoad:
            function, arguments = value.__reduce__()
            return function(*arguments)
        return value


def _bytes_in(value: Any) -> int:
    """The size of a string, an array or a table, without reading it; 0 for anything else."""
    if type(value) in (str, bytes, bytearray):
        return len(value)
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return int(value.nbytes)
    pandas = sys.modules.get("pandas")
    if type(value) in (getattr(pandas, "DataFrame", None), getattr(pandas, "Series", None)):
        return int(value.size) * 8  # near enough, and a table of Python strings would be slow to measure
    return 0


class _InTheKernel:
    """The `loading.Provider` through which an input's pickle finds the kernel's own objects."""

    def __init__(self, owner: Owner, needs: dict[str, Any]) -> None:
        self.namespace, self._owner, self._needs = owner.namespace, owner, needs

    def definition(self, key: str) -> Any:
        return self._needs[key]

    def needed(self, key: str) -> object:
        return self._needs[key].value_then(self._owner)

    def leaf(self, address: int, kind: str) -> None:
        return None


def _globals_inside(value: object, walk: Walk, contents: Contents, owner: Owner) -> list[Any]:
    """The objects in the value that are globals too.

    Each becomes an input of its own, so that a marker such as `UNSET = object()` is still one object with its global
    after the list that holds it has changed.
    """
    children = {id(each): each for each in contents.children() if id(each) in walk.members or may_be_a_marker(each)}
    children.pop(id(value), None)
    of_globals = set(map(id, list(owner.namespace.values()))) if children else set()
    return [each for identity, each in children.items() if identity in of_globals][:_MOST_INNER]


def may_be_a_marker(value: Any) -> bool:
    """Whether code may compare it with `is`, though it cannot change: a string such as `ALL = "all"`, or a NaN."""
    return len(value) > 1 if type(value) in (str, bytes) else type(value) is float and value != value
