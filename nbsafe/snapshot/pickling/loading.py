"""Loads one value. The public functions here are called from inside its pickle, so saved files name them."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import pickle
import sys
import threading
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from nbsafe.definitions import lookups
from nbsafe.definitions.registry import Definition
from nbsafe.entry_points import entry_point
from nbsafe.errors import NotPortableError
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.files.large import LargeBytes, split
from nbsafe.snapshot.placeholder import Placeholder
from nbsafe.snapshot.receiving import main_module
from nbsafe.snapshot.records import Path, Pickled, definition_key


class Members(NamedTuple):
    """The objects of a group, by their labels, which ascend."""

    labels: Sequence[int]
    objects: Sequence[Any]

    def find(self, label: int) -> Any:
        return self.objects[bisect_left(self.labels, label)]

    def joined_with(self, part: Members) -> Members:
        """Return these objects with those of a group that was split off from theirs."""
        if part is self:
            return self
        by_label = dict(zip(part.labels, part.objects, strict=True)) | dict(zip(self.labels, self.objects, strict=True))
        if len(by_label) == len(self.labels):
            return self
        labels = sorted(by_label)
        return Members(labels, [by_label[label] for label in labels])


class Surroundings(Protocol):
    """Where a value is being loaded."""

    namespace: dict[str, Any]

    def definition(self, key: str) -> Definition: ...

    def needed(self, key: str) -> Any:
        """The members of a group, or the value of an input."""

    def leaf(self, address: int, kind: str) -> object | None: ...


class _Thread(threading.local):
    surroundings: Surroundings
    needs: tuple[str, ...]


class _Loading(ProcessState):
    def __init__(self) -> None:
        self.thread = _Thread()


_state = _Loading.here()


def load(pickled: Pickled, needs: tuple[str, ...], surroundings: Surroundings) -> Any:
    if pickled.problem:
        raise NotPortableError(pickled.problem)
    data = pickled.data.writable_copy() if isinstance(pickled.data, LargeBytes) else memoryview(bytearray(pickled.data))
    stream, *buffers = split(data, pickled.sizes)
    thread = _state.thread
    outer = dict(vars(thread))
    thread.surroundings, thread.needs = surroundings, needs
    try:
        linked = itertools.chain.from_iterable(pickle.loads(buffers.pop(0))) if pickled.has_links else ()
        if pickled.names_nans:
            from nbsafe.snapshot.pickling import nans

            return nans.loads(stream, buffers=itertools.chain(linked, buffers))
        return pickle.loads(stream, buffers=itertools.chain(linked, buffers))
    finally:
        vars(thread).clear()
        vars(thread).update(outer)


@entry_point
def members(labels: bytes | None, objects: Sequence[Any], fillings: Sequence[tuple[Any, Any]]) -> Members:
    for container, content in fillings:
        (container.update if hasattr(container, "update") else container.extend)(content)
    return Members(range(len(objects)) if labels is None else memoryview(labels).cast("I"), objects)


@entry_point
def find_members(position: int, labels: Sequence[int]) -> list[object]:
    return list(map(find_input(position).find, labels))


@entry_point
def find_input(position: int) -> Any:
    return _state.thread.surroundings.needed(_state.thread.needs[position])


@entry_point
def find_needed_part(position: int, path: Path) -> object:
    return _part(_state.thread.needs[position], path)


@entry_point
def find_needed_module(position: int, path: Path) -> str:
    """For a pickle inside the value's own, in which a tag was reduced."""
    definition = _state.thread.surroundings.definition(_state.thread.needs[position])
    lookups.expect_lookup_by_unpickler(definition)
    return definition.module_of(path)


@entry_point
def find_bound_by_needed(position: int, name: str) -> object:
    """What a set-up cell bound in this process."""
    find_needed_part(position, ())
    return _state.thread.surroundings.namespace[name]


def find_part(serial: int, path: Path) -> object:
    """Format 1 named a definition by its serial."""
    return _part(definition_key(serial), path)


def find_made_by_setup(serial: int, name: str) -> object:
    """Format 1's `find_bound_by_needed`."""
    find_part(serial, ())
    return _state.thread.surroundings.namespace[name]


def _part(key: str, path: Path) -> object:
    definition = _state.thread.surroundings.definition(key)
    return definition.parts[path] if path else definition.obj


@entry_point
def find_namespace() -> object:
    return _state.thread.surroundings.namespace


@entry_point
def find_leaf(address: int, kind: str, problem: str = "") -> object:
    """An object that the library's pickler has brought, or that this process inherited, or else a placeholder."""
    found = _state.thread.surroundings.leaf(address, kind)
    problem = problem or (
        f"a multiprocessing {kind} from the notebook can reach a worker only while that worker starts. "
        "Pass it through the pool's `initializer` and `initargs`, or get it from a `multiprocessing.Manager`."
    )
    return Placeholder(problem) if found is None else found


@entry_point
def inherited_or(address: int, copy: Any) -> object:
    """An array on shared memory is shared only with a forked process, and only as the very same array."""
    found: Any = _state.thread.surroundings.leaf(address, type(copy).__name__)
    return found if found is not None and (found.shape, found.dtype) == (copy.shape, copy.dtype) else copy


@entry_point
def import_name(module: str, name: str) -> object:
    found = importlib.import_module(module)
    return getattr(found, name) if hasattr(found, name) else importlib.import_module(f"{module}.{name}")


@entry_point
def import_container(module: str, path: str, kind: type) -> object:
    """The module's own. If the module makes it only later, as the kernel's has, this makes it now."""
    owner: Any = importlib.import_module(module)
    *steps, name = path.split(".")
    for step in steps:
        owner = getattr(owner, step)
    if type(getattr(owner, name, None)) is not kind:
        setattr(owner, name, kind() if kind.__module__ in ("builtins", "collections") else object.__new__(kind))
    return getattr(owner, name)


@entry_point
def import_table(module: str, name: str, entries: dict[object, object]) -> object:
    table: Any = import_name(module, name)
    (dict.update if isinstance(table, dict) else type(table).update)(table, entries)  # the kernel has validated them
    return table


@entry_point
def global_generator(module: str) -> object:
    return importlib.import_module(module).shuffle.__self__


@entry_point
def import_if_possible(module: str) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module(module)


@entry_point
def show_as_main() -> None:
    main_module.show(_state.thread.surroundings.namespace, as_attributes=True)


@entry_point
def follow_directory(directory: str, earlier: tuple[str, ...]) -> None:
    """A worker that went somewhere by itself, in an initializer say, stays there."""
    with contextlib.suppress(FileNotFoundError):
        if os.getcwd() not in earlier:
            return
    os.chdir(directory)


@entry_point
def follow_import_path(path: tuple[str, ...]) -> None:
    sys.path[:] = [*path, *(entry for entry in sys.path if entry not in path)]
    importlib.invalidate_caches()
