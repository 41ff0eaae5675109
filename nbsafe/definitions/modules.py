"""The generated modules, through which pickle, `inspect` and `typing` find portable definitions, in any process.

Pickle saves a function or class only if `sys.modules[obj.__module__]` has that very object under its name. So each
definition is *published* in a module for its cell, and its `__module__` becomes a tag that names that module. When a
cell runs again, the older object moves to an alias of the module, and can still be sent.

    def f(): ...    f.__module__ is    nbsafe.cells.f_0123456789ab
    old = f
    (run it again)  f.__module__ is    nbsafe.cells.f_0123456789ab
                    old.__module__ is  nbsafe.cells.f_0123456789ab__5f3e9c01

These modules are objects in `sys.modules`, and no file is run to make them. The file that `inspect` reads is written by
`notebook/recording/module_files.py`.
"""

from __future__ import annotations

import binascii
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.exceptions import make_round_trip
from nbsafe.definitions.module_names import PACKAGE, notebook_behind
from nbsafe.definitions.parts import ATTRIBUTE, VARIABLE, force_attribute, own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.tag import ModuleTag, is_redirected
from nbsafe.hooks import upcalls
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import InheritedState
from nbsafe.hooks.weak import WeakValues
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import current
from nbsafe.snapshot.records import Path


class Modules(InheritedState):
    """This process's generated modules."""

    def __init__(self) -> None:
        self.untagged: list[Definition] = []  # their objects cannot keep them alive
        self.generated: dict[str, GeneratedModule] = {}
        self.next_purge = 16
        self.file_writers: list[Callable[[], None]] = []  # a module's file is written only when something may read it


class _Unpickling(threading.local):
    definition = 0  # the id of one that this thread's unpickler is about to look up


_unpickling = _Unpickling()


class GeneratedModule(ModuleType):
    """Its attributes are definitions, held weakly. Behind them are the notebook's names, to read and to write.

    Code reaches those through `sys.modules[cls.__module__]`, as `typing` and `mock.patch` do.
    """

    __slots__ = ("_entries", "_is_imported", "_is_new", "_names", "_path")

    def __init__(self, name: str, *, is_imported: bool = False) -> None:
        super().__init__(name)
        self.__package__ = PACKAGE
        self.__spec__ = ModuleSpec(name, None)
        self._entries: WeakValues[str, Definition] = WeakValues()
        self._names: Callable[[], dict[str, Any]] = dict
        self._path: Path = ()  # the part of its definitions that it shows
        self._is_imported = is_imported  # from the store, rather than made for a definition
        self._is_new = is_imported  # and nothing has been asked of it yet

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """The notebook's globals, in which `typing.get_type_hints` evaluates a class's annotations."""
        return self._names()

    def __dir__(self) -> list[str]:
        return [name for name, _ in self._entries.items()]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the module as a plain namespace that holds references to its definitions.

        A module cannot usually be pickled. This one must be, as cloudpickle saves a TypeVar as an attribute of its
        module's object.
        """
        parts = {name: definition.parts[self._path] for name, definition in self._entries.items()}
        reduced = {name: upcalls.reduce_reference(part) for name, part in parts.items()}
        return SimpleNamespace, (), {name: OnLoad(each[0], *each[1]) for name, each in reduced.items() if each}

    def __getattr__(self, name: str) -> Any:
        """Look among its definitions, then in the notebook, then in the store."""
        definition = self._entries.get(name)
        if definition is not None:
            # Pickle looks a name up both to load it and to save it. Only a save that may be for a file is noted.
            if _unpickling.definition == id(definition):
                _unpickling.definition = 0
            elif not (current.is_announced() or is_redirected()):
                upcalls.saving.note_lookup(self.__name__, name, definition, self._path)  # a file may name it
            return definition.parts[self._path]
        if name == "__file__":
            from nbsafe.definitions import store  # most workers never need it

            write_files()
            return str(store.folder_path(store.MODULES) / module_filename(self.__name__))
        value = self._names().get(name)
        if type(value).__module__ == self.__name__:
            return value  # a singleton whose `__reduce__` gives its name
        if name.startswith("__"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        if name in self._names() and not self._would_be_pickled_as_mine(value):
            return value  # from Python 3.15, `dataclasses` asks in this way for `ClassVar`
        return self._find_in_store(name)

    def _find_in_store(self, name: str) -> object:
        """Find a name that a saved file asks for, and that no definition in this module has. See `saved/opening.py`."""
        find = upcalls.saved_modules.find
        try:
            found = find(self.__name__, name, is_imported=self._is_imported, is_first=self._is_new)
        except ImportError:
            sys.modules.pop(self.__name__, None)  # it is not in the store, so code that probes modules must not meet it
            raise
        self._is_new = False
        return found

    def _would_be_pickled_as_mine(self, value: object) -> bool:
        """Whether pickle, if it found this global here, would save it under this module's name.

        Such a global is hidden, as no other process would find it here. For an object with no `__module__`, such as a
        ufunc, `pickle.whichmodule` asks every module, and names the first that has it.
        """
        home = getattr(value, "__module__", None)
        return callable(value) if home is None else str(home) == self.__name__

    def __setattr__(self, name: str, value: object) -> None:
        """Write to the notebook, as `mock.patch(f"{f.__module__}.RATE", 2)` expects."""
        if self._is_the_notebooks(name):
            self._names()[name] = value
            # A class made at run time is put in its module so that pickle can find it.
            if name in self._entries or str(getattr(value, "__module__", "")) != self.__name__:
                return
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_the_notebooks(name) and name in self._names():
            del self._names()[name]
            with contextlib.suppress(AttributeError):
                super().__delattr__(name)
        else:
            super().__delattr__(name)

    def _is_the_notebooks(self, name: str) -> bool:
        """Whether setting or deleting this attribute should act on the notebook's global of that name."""
        return not name.startswith("__") and name not in self.__slots__ and notebook_behind(self.__name__) is not None


def module_for_unpickler(definition: Definition, path: Path) -> str:
    """Name the module in which this thread's unpickler is about to look for the part.

    It also notes the definition, so that the module does not take that look-up for one by a pickler.
    """
    _unpickling.definition = id(definition)
    return definition.module_of(path)


def received_object(name: str) -> object | None:
    """Find the newest definition of that name among those that tasks have brought to this process.

    It gives the definition's object, or None if there is none. One that still has its name comes before any other.
    """
    replicas = list(registry.replicas.values())
    found = [each for replica in replicas for each in replica.definitions.values() if each.name == name and each.parts]
    return max(found, key=lambda each: (each.is_current, each.recipe.order)).obj if found else None


def write_files() -> None:
    """Write the files of the cells that have run since this was last called."""
    with surviving("writing a generated module"):
        for write in Modules.here().file_writers:
            write()


def module_filename(module: str) -> str:
    """Name a module's file in the store. An alias shares that of the module that it stands in for."""
    return module.rpartition(".")[2].partition("__")[0] + ".py"


def module_named(name: str, namespace: dict[str, Any], *, take_over: bool = True) -> GeneratedModule:
    """Find or make a generated module, and put it in front of this namespace.

    Without `take_over`, a module that holds the notebook's own definitions stays the notebook's.
    """
    module = sys.modules.get(name)
    if not isinstance(module, GeneratedModule):
        module = sys.modules[name] = Modules.here().generated[name] = GeneratedModule(name)
    if take_over or not any(each.owner.session in registry.origins for each in module._entries.values()):
        module._names = _without_keeping(namespace)
    return module


def _without_keeping(namespace: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    """Refer weakly to a namespace: `sys.modules` must not keep a replica alive, with all its classes and values."""
    if (owner := registry.owner_of(namespace)) is None:
        return lambda: namespace
    reference = weakref.ref(owner)
    return lambda: getattr(reference(), "namespace", {})


def published(module: str, name: str) -> tuple[Definition, Path] | None:
    """Find the definition, and the part of it, that a generated module has under this name."""
    found = sys.modules.get(module)
    if isinstance(found, GeneratedModule) and (definition := found._entries.get(name)) is not None:
        return definition, found._path
    return None


def publish(definition: Definition, *, take_over: bool) -> None:
    """Make a new definition portable: enter it in the registry and in its cell's module, and tag its parts.

    Two objects cannot share a name in one module, so one of them gets an alias. With `take_over` that is the older
    one, as when a cell runs again in the kernel. Without it the older one keeps its place.
    """
    registry.register(definition)
    if not definition.parts:
        return
    module = module_named(definition.recipe.module, definition.namespace, take_over=take_over)
    names = {definition.name, name_in_pickles(definition)}
    # Move the older definition of this name out to an alias, unless it lives in one already.
    if take_over and (rival := module._entries.pop(definition.name)) and rival.module == module.__name__:
        _settle(rival, _new_alias(rival))
    # One of its names is still taken, so the new definition gets the alias.
    if any(name in module._entries for name in names):
        module._entries[definition.name] = module._entries.get(definition.name) or definition
        module = _new_alias(definition)
    _name_wrapped_functions(definition, take_over=take_over)
    _settle(definition, module)
    for part in definition.parts.values():
        make_round_trip(part)
    if len(Modules.here().generated) > Modules.here().next_purge:
        _remove_empty_modules()


def name_in_pickles(definition: Definition) -> str:
    """Give the name that pickle looks up first. After `Point = namedtuple("P", ...)`, that is `P`."""
    return _qualified_name(definition.obj).partition(".")[0] or definition.name


def _qualified_name(obj: Any) -> str:
    """Give the name under which pickle would look for it, or "" if it has none that could be found."""
    with contextlib.suppress(Exception):
        name = getattr(obj, "__qualname__", None) or obj.__name__
        if isinstance(name, str) and "<" not in name:
            return name
    return ""


def _new_alias(definition: Definition) -> GeneratedModule:
    """Make an empty module that is named after the definition's own, with a random ending."""
    return module_named(f"{definition.recipe.module}__{os.urandom(4).hex()}", definition.namespace)


def _settle(definition: Definition, module: GeneratedModule) -> None:
    """Enter the definition in this module, and tag with that module each part that pickle saves by name.

    The tags are what keep a definition alive, since the registry and the module hold it weakly. One whose parts take
    no tag is kept for the life of the process instead.
    """
    definition.module = module.__name__
    for name in {definition.name, name_in_pickles(definition)}:
        module._entries[name] = definition
    tagged = [_tag(definition, path) for path in definition.parts if _is_named_by_path(definition, path)]
    if not any(tagged) and not definition.homes:
        Modules.here().untagged.append(definition)
    for observer in registry.observers:
        with surviving(f"announcing {definition.name}"):
            observer(definition)


def _name_wrapped_functions(definition: Definition, *, take_over: bool) -> None:
    """Publish the functions inside a wrapper that pickle copies, such as `joblib.Memory`'s.

    After `@memory.cache def f`, the name `f` is the wrapper's, and pickle would refuse the function that it holds.
    """
    if _goes_by_name(definition.obj):
        return
    for path, part in definition.parts.items():
        if path and type(part) is FunctionType and _qualified_name(part).isidentifier():
            # The same name in every process and after every run of the cell, to keep pickles repeatable.
            name = f"{definition.recipe.module}__in{binascii.crc32(repr(path).encode()):x}"
            module = module_named(name, definition.namespace)
            if (rival := module._entries.get(part.__qualname__)) and take_over:
                _house(rival, path, _new_alias(rival))
            _house(definition, path, module if take_over or not rival else _new_alias(definition))


def _house(definition: Definition, path: Path, module: GeneratedModule) -> None:
    """Give one wrapped function a module to itself, since the wrapper has its name in the cell's module."""
    module._path = path
    definition.homes[path] = module.__name__
    module._entries[definition.parts[path].__qualname__] = definition
    _tag(definition, path)


def _goes_by_name(obj: object) -> bool:
    """Whether pickle would save the object as its module and name, and not as a copy.

    True for a function or class, and for a wrapper with a reducer of its own, such as `functools.cache`'s.
    """
    is_plain_instance = type(obj).__reduce__ is object.__reduce__ and not isinstance(obj, FunctionType | type)
    return bool(_qualified_name(obj)) and not is_plain_instance


def _is_named_by_path(definition: Definition, path: Path) -> bool:
    """Whether pickle, following the part's `__qualname__`, arrives at the part.

    It does for a method, `Model.fit`. It does not for a function that is held in a closure or a property.
    """
    if not _goes_by_name(definition.obj) or isinstance(definition.parts[path], staticmethod | classmethod):
        return False
    if any(step[0] != VARIABLE and step != (ATTRIBUTE, "__func__") for step in path):
        return False
    names = [name_in_pickles(definition), *(which for how, which in path if how == VARIABLE)]
    return _qualified_name(definition.parts[path]) == ".".join(names)


def _tag(definition: Definition, path: Path) -> bool:
    """Make one part's `__module__` a tag. False if the part does not allow that."""
    part, tag = definition.parts[path], ModuleTag(definition, path)
    first_line = own_variables(part).get("__firstlineno__")
    is_tagged = force_attribute(part, "__module__", tag)
    if first_line is not None and definition.record is not None:
        force_attribute(part, "__firstlineno__", first_line)  # Python drops it when the module changes
    return is_tagged


def _remove_empty_modules() -> None:
    """Take the modules whose definitions have all died out of `sys.modules`.

    The garbage collector must not do it, as it may run while someone is looping over that dict.
    """
    state = Modules.here()
    for name, module in list(state.generated.items()):
        if not module._entries.values():
            state.generated.pop(name, None)
            if sys.modules.get(name) is module:
                sys.modules.pop(name, None)
    state.next_purge = 16 + len(state.generated) * 5 // 4
