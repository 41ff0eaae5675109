"""The portable definitions that are alive in this process, and the notebooks that they belong to.

Everything else asks here whether an object is portable. Definitions are found by the identity of their objects and
held weakly, so one goes when its object does.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import CodeType
from typing import Any

from nbsafe.hooks.state import PROCESS, InheritedState
from nbsafe.hooks.weak import WeakValues
from nbsafe.snapshot.records import Node, Path, Recipe, Reference, Snapshot, definition_key

OWNER = "__nbsafe_view__"  # in a replica's namespace: an object with the `owner` and the namespace's `identity`


class Owner:
    """A notebook's definitions and namespace in one process: the origin in its kernel, or a replica of it elsewhere."""

    def __init__(self, session: str, namespace: dict[str, Any]) -> None:
        self.session = session  # a random name for the notebook's kernel
        self.namespace = namespace
        self.notebook = ""  # names the notebook in a way that outlasts its kernel
        self.fallback: dict[str, Any] = {}  # for code that plain dill has opened: where it finds what `namespace` lacks
        self.compared_copies: dict[object, set[str]] = {}  # in a worker; see `receiving/opening.py`
        self.pid = PROCESS.pid
        self.portable_names: set[str] = set()  # last bound by a portable cell
        self.definitions: WeakValues[int, Definition] = WeakValues()  # by serial
        self.latest_runs: dict[int, tuple[int, int]] = {}  # by a recipe's digest: an order and a serial

    def add(self, definition: Definition, known_as: Recipe | None = None) -> None:
        """Enters a definition by its serial, and notes whether it is the latest run of its statement.

        `known_as` is another recipe that the definition is to stand for, such as one from a saved file.
        """
        recipe = known_as or definition.recipe
        self.definitions[recipe.serial] = definition
        earlier = self.latest_runs.get(recipe.digest, (0, 0))
        self.latest_runs[recipe.digest] = max(earlier, (recipe.order, recipe.serial))

    def latest_run(self, digest: int) -> Definition | None:
        """What the last run of a statement made, if that is still alive."""
        _, serial = self.latest_runs.get(digest, (0, None))
        return None if serial is None else self.definitions.get(serial)


class Receiver(Owner, ABC):
    """What sending must know of a replica: the copy of a notebook that a process has built from snapshots.

    A worker may send portable code onward, to workers of its own or back in a result. The real class is in
    `snapshot/receiving/`. This one lets the sending code use it without importing it.
    """

    is_on_cluster = False
    always: tuple[str, ...] = ()  # the keys of the nodes that came with every task
    origin: Any = None  # the `sending.origin.Origin` of what this process sends onward

    @abstractmethod
    def has_received(self, key: str) -> bool: ...

    @abstractmethod
    def input_value(self, key: str) -> object: ...

    @abstractmethod
    def forward(self, roots: tuple[str, ...], namespace: dict[str, Any]) -> Snapshot | None:
        """What these keys reach, as it was received."""


class Definition:
    """The object that one run of a statement made, with the recipe from which another process can make it.

    The kernel has one for each run of a portable statement, and a worker makes its own from the recipe. A set-up cell
    and a bare call such as `Base.register(Mine)` are definitions too, though they have no object and no parts.
    """

    def __init__(
        self, recipe: Recipe, owner: Owner, namespace: dict[str, Any], obj: Any, parts: dict[Path, Any]
    ) -> None:
        self.recipe = recipe
        self.owner = owner
        self.namespace = namespace
        self.obj = obj
        self.parts = parts  # the object itself, its methods, nested classes and wrapped functions
        self.key = definition_key(recipe.serial)
        self.name, self.kind, self.cell, self.source = recipe.name, recipe.kind, recipe.cell, recipe.source
        self.module = recipe.module  # changes to an alias when a newer object takes its name
        self.homes: dict[Path, str] = {}  # parts that have a module to themselves
        self.record: Any = None  # a `sending.record.Record`, in the kernel alone
        self.received: dict[str, Node] = {}  # elsewhere: its node, and those of its inputs and slots
        self.seen: dict[str, object] = {}  # and the small inputs that are members of groups
        self.keeps: list[object] = []  # lives as long as this does

    @property
    def is_current(self) -> bool:
        """Whether its name still means it."""
        return self.namespace.get(self.name) is self.obj

    def reference(self, path: Path = ()) -> Reference:
        """Names one of its parts, for someone else's pickle."""
        part, recipe = self.parts[path], self.recipe
        depth = getattr(part, "__qualname__", "").count(".") if path else 0
        is_class, is_current = isinstance(part, type), self.is_current
        return Reference(self.owner.session, recipe.serial, path, recipe.module, self.name, is_class, depth, is_current)

    def module_of(self, path: Path) -> str:
        """The name of the generated module in which pickle finds this part."""
        return self.homes.get(path, self.module)


class Registry(InheritedState):
    """This process's tables. The functions below are the way to them."""

    def __init__(self) -> None:
        self.origins: dict[str, Owner] = {}  # by session; a forked process has its parent's
        self.replicas: dict[str, Receiver] = {}  # by session, for tasks and messages
        self.parts: dict[int, tuple[weakref.ref[Definition], Path]] = {}  # by the id of the part
        self.next_purge = 256
        self.files: dict[str, list[range] | None] = {}  # that hold portable code, and on which lines if not on all
        self.observers: list[Callable[[Definition], None]] = []  # told of each definition that is published
        self.first_portable_hooks: list[Callable[[], None]] = []  # called when the first code becomes portable


_state = Registry.here()
origins, replicas, observers = _state.origins, _state.replicas, _state.observers


def register(definition: Definition) -> None:
    """Makes the definition's parts known as portable. Dead entries are dropped whenever the table has doubled."""
    reference, parts = weakref.ref(definition), _state.parts
    for path, part in definition.parts.items():
        parts[id(part)] = (reference, path)
    if len(parts) > _state.next_purge:
        for identity, entry in list(parts.items()):
            its_definition, _ = entry
            if its_definition() is None and parts.get(identity) is entry:  # another thread may have replaced it
                parts.pop(identity, None)
        _state.next_purge = 256 + 2 * len(parts)


def locate(obj: object) -> tuple[Definition, Path] | None:
    """The definition that the object is a part of, and the path to it. None if the object is not portable.

    The id is enough. A live definition holds its parts, so no other object can have taken the id of one.
    """
    entry = _state.parts.get(id(obj))
    if entry is None:
        return None
    reference, path = entry
    definition = reference()
    return None if definition is None else (definition, path)


def portable_among(objects: dict[int, Any]) -> dict[int, Definition]:
    """The definitions of those among many objects that are portable. Both tables are by the object's id."""
    return {key: found[0] for key in objects.keys() & _state.parts.keys() if (found := locate(objects[key]))}


def definition_of(obj: object) -> Definition | None:
    """The definition whose own object this is. None for a method or any other part."""
    definition, path = locate(obj) or (None, ())
    return None if path else definition


def is_portable(obj: object) -> bool:
    """Whether it is a part of a live definition. An instance of a portable class is not, and nor is a bare lambda."""
    return locate(obj) is not None


def kernel_of(session: str) -> Owner | None:
    """That notebook, if this process is its kernel."""
    origin = origins.get(session)
    return origin if origin is not None and origin.pid == PROCESS.pid else None


def kernels() -> list[Owner]:
    """The notebooks of which this process is the kernel: one, or none in a worker."""
    return [origin for origin in origins.values() if origin.pid == PROCESS.pid]


def owner_of(namespace: dict[str, Any]) -> Owner | None:
    """The notebook whose functions run in this namespace. None for any other, such as an imported module's."""
    for origin in origins.values():
        if origin.namespace is namespace:
            return origin
    view = dict.get(namespace, OWNER)
    # A copy of a replica's namespace has the same entry, so the id is checked too.
    return view.owner if view is not None and view.identity == id(namespace) else None


def add_portable_file(filename: str, lines: range | None = None) -> None:
    """Notes that the code on these lines, or in the whole file, is portable."""
    known = _state.files.get(filename, [])
    _state.files[filename] = None if lines is None or known is None else [*known, lines]
    while _state.first_portable_hooks:
        _state.first_portable_hooks.pop()()


def is_portable_code(code: CodeType) -> bool:
    """Whether it was compiled from portable lines. A lambda or local function with such code goes by value."""
    spans = _state.files.get(code.co_filename, [])
    return spans is None or any(code.co_firstlineno in lines for lines in spans)


def any_portable() -> bool:
    """Until this is true, nbsafe only watches, and every call goes as it would without it."""
    return bool(_state.files)
