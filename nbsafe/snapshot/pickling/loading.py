"""In a worker: loads the pickle of one value or group from a snapshot.

Such a pickle holds only its own objects. For a definition, another group's object or something imported, it calls one
of the entry points here. Saved files name those, so their arguments must keep their meaning.

The entry points are of three kinds:

    find_...      ask the provider for something else in the snapshot, by its position among this pickle's needs
    import_...    give what the worker has for itself, such as a module's own table
    the rest      are the whole of a node that prepares the worker, such as the one that follows the kernel's directory
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import itertools
import os
import pickle
import sys
from bisect import bisect_left
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from nbsafe.definitions import modules
from nbsafe.definitions.registry import Definition
from nbsafe.entry_points import entry_point
from nbsafe.errors import NotPortableError
from nbsafe.snapshot.files.large import LargeBytes, MappedPickle, split
from nbsafe.snapshot.placeholder import Placeholder
from nbsafe.snapshot.receiving import main_module
from nbsafe.snapshot.records import Path, Pickled


class Members(NamedTuple):
    """The objects of a group, by their labels, which ascend."""

    labels: Sequence[int]
    objects: Sequence[Any]
    is_mapped: bool = False  # its large arrays lie in a private mapping of a file

    def find(self, label: int) -> Any:
        """Return the member that has this label. After a split the labels have gaps, so a label is not a position."""
        position = bisect_left(self.labels, label)
        if self.labels[position] != label:
            raise IndexError(f"the group has no member {label}")
        return self.objects[position]

    def joined_with(self, part: Members) -> Members:
        """Return these objects with those of a group that was split off from theirs."""
        if part is self:
            return self
        by_label = dict(zip(part.labels, part.objects, strict=True)) | dict(zip(self.labels, self.objects, strict=True))
        if len(by_label) == len(self.labels):
            return self
        labels = sorted(by_label)
        return Members(labels, [by_label[label] for label in labels])


class Provider(Protocol):
    """Gives a value's pickle the objects that are not in it. In a worker this is the `Restoration`."""

    @property
    def namespace(self) -> dict[str, Any]: ...

    def definition(self, key: str) -> Definition: ...

    def needed(self, key: str) -> Any:
        """Return the members of a group, or the value of an input."""

    def leaf(self, address: int, kind: str) -> object | None: ...


class _NanUnpickler(pickle.Unpickler):
    """Loads a pickle in which `np.nan` or `math.nan` is a persistent id: the name of its module."""

    def persistent_load(self, module: Any) -> object:
        return (sys.modules.get(module) or importlib.import_module(module)).nan


# An unpickler passes the entry points nothing of its own, so they look here for the load that is under way. It is the
# provider, and the keys of the nodes that the pickle refers to by position.
_loading: ContextVar[tuple[Provider, tuple[str, ...]]] = ContextVar("nbsafe_loading")


def load(pickled: Pickled, needs: tuple[str, ...], its_provider: Provider) -> Any:
    """Load one value or group. Its large arrays lie in a private copy, or a private mapping, of `pickled`."""
    if pickled.problem:
        raise NotPortableError(pickled.problem)
    data = pickled.data.writable_copy() if isinstance(pickled.data, LargeBytes) else memoryview(bytearray(pickled.data))
    stream, *buffers = split(data, pickled.sizes)
    token = _loading.set((its_provider, needs))
    try:
        # The objects of other groups go in as if they were buffers: an unpickler's memo cannot be set.
        linked = itertools.chain.from_iterable(pickle.loads(buffers.pop(0))) if pickled.has_links else ()
        if pickled.names_nans:
            loaded = _NanUnpickler(io.BytesIO(stream), buffers=itertools.chain(linked, buffers)).load()
        else:
            loaded = pickle.loads(stream, buffers=itertools.chain(linked, buffers))
    finally:
        _loading.reset(token)
    return loaded._replace(is_mapped=True) if type(loaded) is Members and type(data.obj) is MappedPickle else loaded


def provider() -> Provider:
    """Return the provider of the value that this thread is loading."""
    return _loading.get()[0]


def _need(position: int) -> str:
    """Return the key of the node that the pickle refers to by this position."""
    return _loading.get()[1][position]


@entry_point
def members(labels: bytes | None, objects: Sequence[Any], fillings: Sequence[tuple[Any, Any]]) -> Members:
    """Make a group. `fillings` are for containers that went empty, as a thread of the kernel was changing them."""
    for container, content in fillings:
        (container.update if hasattr(container, "update") else container.extend)(content)
    return Members(range(len(objects)) if labels is None else memoryview(labels).cast("I"), objects)


@entry_point
def find_members(position: int, labels: Sequence[int]) -> list[object]:
    """Return some objects of another group."""
    return list(map(find_input(position).find, labels))


@entry_point
def find_input(position: int) -> Any:
    """Return what the pickle needs at this position: the value of an input, or the `Members` of a group."""
    return provider().needed(_need(position))


@entry_point
def find_needed_part(position: int, path: Path) -> object:
    """Return a definition's object, or one of its methods or nested classes."""
    definition = provider().definition(_need(position))
    return definition.parts[path] if path else definition.obj


@entry_point
def find_needed_module(position: int, path: Path) -> str:
    """Return a definition's module, for a pickle that a reducer has nested in the value's own."""
    return modules.module_for_unpickler(provider().definition(_need(position)), path)


@entry_point
def find_bound_by_needed(position: int, name: str) -> object:
    """Return what a set-up cell bound in this process, such as its own connection."""
    find_needed_part(position, ())
    return provider().namespace[name]


@entry_point
def find_namespace() -> object:
    """Return the globals for a function of the notebook's that is pickled by value."""
    return provider().namespace


@entry_point
def find_leaf(address: int, kind: str, problem: str = "") -> object:
    """Return an object that the library's pickler brought, or that this process inherited, or else a placeholder."""
    found = provider().leaf(address, kind)
    problem = problem or (
        f"a multiprocessing {kind} from the notebook can reach a worker only while that worker starts. "
        "Pass it through the pool's `initializer` and `initargs`, or get it from a `multiprocessing.Manager`."
    )
    return Placeholder(problem) if found is None else found


@entry_point
def inherited_or(address: int, copy: Any) -> object:
    """Return an array on shared memory if this process was forked with it, and otherwise its copy."""
    found: Any = provider().leaf(address, type(copy).__name__)
    return found if found is not None and (found.shape, found.dtype) == (copy.shape, copy.dtype) else copy


@entry_point
def import_name(module: str, name: str) -> object:
    """Do `from module import name`."""
    found = importlib.import_module(module)
    return getattr(found, name) if hasattr(found, name) else importlib.import_module(f"{module}.{name}")


@entry_point
def import_container(module: str, path: str, kind: type) -> object:
    """Return a module's own container. If the module would make it only later, as the kernel's has, make it now."""
    *steps, name = path.split(".")
    owner: Any = functools.reduce(getattr, steps, importlib.import_module(module))
    if type(getattr(owner, name, None)) is not kind:
        setattr(owner, name, kind() if kind.__module__ in ("builtins", "collections") else object.__new__(kind))
    return getattr(owner, name)


@entry_point
def import_table(module: str, name: str, entries: dict[object, object]) -> object:
    """Return a library's own table, such as `rcParams`, with the kernel's entries in it."""
    table: Any = import_name(module, name)
    (dict.update if isinstance(table, dict) else type(table).update)(table, entries)  # the kernel has validated them
    return table


@entry_point
def global_generator(module: str) -> object:
    """Return the generator behind the functions of `random` or `numpy.random`."""
    return importlib.import_module(module).shuffle.__self__


@entry_point
def import_if_possible(module: str) -> None:
    """Import a submodule that the code may use. Importing its package does not."""
    with contextlib.suppress(ImportError):
        importlib.import_module(module)


@entry_point
def show_as_main() -> None:
    """For code that looks its globals up in `sys.modules[__name__]`."""
    main_module.show(provider().namespace, as_attributes=True)


def follow_directory(directory: str, earlier: tuple[str, ...]) -> None:
    """Go to the kernel's directory. A worker that went elsewhere by itself, in an initializer say, stays there."""
    with contextlib.suppress(FileNotFoundError):
        if os.getcwd() not in earlier:
            return
    os.chdir(directory)


def follow_import_path(path: tuple[str, ...]) -> None:
    """Put the kernel's import path before whatever the worker has added to its own."""
    sys.path[:] = [*path, *(entry for entry in sys.path if entry not in path)]
    importlib.invalidate_caches()
