"""The portable definitions that are alive in this process, found by the identity of their objects."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from types import CodeType
from typing import TYPE_CHECKING, Any, Protocol

from nbsafe.wire.records import Path, Recipe, Reference, definition_key

if TYPE_CHECKING:
    from nbsafe.sending.record import Record


class Owner(Protocol):
    """The notebook in its kernel, or its replica in another process."""

    session: str

    def cargo_for(self, roots: tuple[str, ...], namespace: dict[str, Any]) -> tuple[Any, ...] | None: ...


class Definition:
    """The object that one run of a statement made."""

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
        self.record: Record | None = None  # in the kernel alone
        self.keeps: list[object] = []  # lives as long as this does

    @property
    def is_current(self) -> bool:
        """Whether its name still means it."""
        return self.namespace.get(self.name) is self.obj

    def reference(self, path: Path = ()) -> Reference:
        part, recipe = self.parts[path], self.recipe
        depth = getattr(part, "__qualname__", "").count(".") if path else 0
        is_class, is_current = isinstance(part, type), self.is_current
        return Reference(self.owner.session, recipe.serial, path, recipe.module, self.name, is_class, depth, is_current)

    def module_of(self, path: Path) -> str:
        return self.homes.get(path, self.module)

    def module_tag(self, path: Path = ()) -> str:
        from nbsafe.definitions.tag import ModuleTag

        return ModuleTag(self, path)


observers: list[Callable[[Definition], None]] = []
first_portable_hooks: list[Callable[[], None]] = []
# Each namespace that notebook functions run in, by id. A replica adds and removes its own.
namespace_owners: dict[int, Owner] = {}

_parts: dict[int, tuple[weakref.ref[Definition], Path]] = {}
_filenames: set[str] = set()


def register(definition: Definition) -> None:
    reference = weakref.ref(definition)
    for path, part in definition.parts.items():
        _parts[id(part)] = (reference, path)
    weakref.finalize(definition, _forget, [id(part) for part in definition.parts.values()], reference).atexit = False


def _forget(identities: Iterable[int], reference: weakref.ref[Definition]) -> None:
    for identity in identities:
        if identity in _parts and _parts[identity][0] is reference:
            del _parts[identity]


def locate(obj: object) -> tuple[Definition, Path] | None:
    entry = _parts.get(id(obj))
    if entry is None or (definition := entry[0]()) is None:
        return None
    return definition, entry[1]


def definition_of(obj: object) -> Definition | None:
    found = locate(obj)
    return found[0] if found and not found[1] else None


def is_portable(obj: object) -> bool:
    return locate(obj) is not None


def add_portable_file(filename: str) -> None:
    _filenames.add(filename)
    while first_portable_hooks:
        first_portable_hooks.pop()()


def is_portable_code(code: CodeType) -> bool:
    return code.co_filename in _filenames


def any_portable() -> bool:
    return bool(_filenames)
