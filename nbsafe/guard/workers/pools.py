"""What a pool's running workers hold, so that the guard can tell when the kernel has moved on."""

from __future__ import annotations

import multiprocessing.process
import os
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from nbsafe.definitions.source.bytecode import global_use
from nbsafe.definitions.source.effects import changes
from nbsafe.guard.objects import (
    ATOMS,
    CONTAINERS,
    attributes,
    is_a,
    is_notebook_function,
    is_one_of,
    is_user_module,
    is_users_own,
    module_name,
)
from nbsafe.guard.walk.survey import INITIALIZERS, Survey
from nbsafe.guard.workers.fingerprints import fingerprint, of_code
from nbsafe.guard.workers.module_files import modified
from nbsafe.guard.workers.threads import Threads
from nbsafe.tasks.watched import Address, Move

# Workers that start within this many seconds of each other share one snapshot.
_TOGETHER = 1.0
_DATA = ATOMS | CONTAINERS


def path_of_new_worker() -> list[str]:
    """multiprocessing and loky take "" in `sys.path` for the folder where the kernel started, not the present one."""
    path = list(map(str, sys.path))
    if "" in path:
        path[path.index("")] = multiprocessing.process.ORIGINAL_DIR or ""  # type: ignore[attr-defined]
    return list(map(os.path.abspath, path))


class ModuleVersion:
    """A module's code and constants at one moment."""

    def __init__(self, module: ModuleType) -> None:
        contents = {name: value for name, value in attributes(module).items() if not name.startswith("__")}
        self.spec = attributes(module).get("__spec__")  # `importlib.reload` makes a new one
        self.file_time = modified(module)
        self.data = {name: fingerprint(value) for name, value in contents.items() if is_one_of(value, _DATA)}
        self.code: dict[tuple[str, str], CodeType] = {}
        for name, value in contents.items():
            is_own_class = is_a(value, type) and module_name(value) == module.__name__
            for member, function in (attributes(value) if is_own_class else {"": value}).items():
                function = attributes(function).get("__wrapped__", function)
                if type(function) is FunctionType and function.__globals__ is vars(module):
                    self.code[name, member] = function.__code__

    def was_edited_since(self, earlier: ModuleVersion) -> bool:
        if self.spec is not earlier.spec and (self.data != earlier.data or self.code.keys() != earlier.code.keys()):
            return True
        # IPython's autoreload may replace a function's code without reloading its module.
        pairs = ((code, earlier.code.get(name, code)) for name, code in self.code.items())
        return any(new is not old and of_code(new) != of_code(old) for new, old in pairs)


@dataclass
class Workers:
    """Workers that started together."""

    started: float = field(default_factory=time.monotonic)
    ended: list[Callable[[], bool]] = field(default_factory=list)
    modules: dict[str, ModuleVersion] = field(default_factory=dict)  # the user's own, as these workers imported them
    path: dict[str, None] = field(default_factory=lambda: dict.fromkeys(path_of_new_worker()))
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    inherited: dict[object, int] | None = None  # if forked: fingerprints of the kernel's state
    imported: frozenset[str] = frozenset()  # if forked: the modules that the kernel had
    threads: Threads | None = None  # if forked: those that were left behind

    @property
    def are_running(self) -> bool:
        return not self.ended or not all(has_ended() for has_ended in self.ended)


class Initialized(NamedTuple):
    """The function that sets a global as each worker starts."""

    function: FunctionType
    has_own_copy: bool  # of the notebook's globals, which tasks do not share


@dataclass
class PoolMemory:
    groups: list[Workers] = field(default_factory=list)
    latest_modules: dict[str, ModuleVersion] = field(default_factory=dict)  # for workers that are about to start
    has_had_tasks: bool = False
    has_initializer: bool = False
    moves: dict[tuple[Address, int], Move] = field(default_factory=dict)  # by a generator and the state that it left
    # What the initializer does:
    initialized: dict[str, Initialized] = field(default_factory=dict)  # globals that it assigns or changes in place
    initializer_assigns: set[str] = field(default_factory=set)
    initializer_reads: set[str] = field(default_factory=set)
    initializer_mentions: set[str] = field(default_factory=set)

    def note_initializer(self, survey: Survey, objects: Mapping[str, object]) -> None:
        for function, visit in survey.functions:
            if visit.trail.root in INITIALIZERS and is_notebook_function(function):
                for changed in changes(function.__code__).changed:
                    self.initialized[changed] = Initialized(function, visit.means == "cloudpickle")
                self.initializer_assigns |= global_use(function.__code__).assigned
                self.initializer_reads |= set(global_use(function.__code__).names)
        if INITIALIZERS.issuperset(objects):
            self.initializer_mentions |= survey.names
        for given in (objects[label] for label in INITIALIZERS & objects.keys()):  # as in `initializer=np.random.seed`
            name = None if is_users_own(given) else getattr(given, "__name__", None)
            self.initializer_mentions.update(filter(None, [name]))

    @property
    def was_forked(self) -> bool:
        return any(group.inherited is not None for group in self.groups)

    def oldest(self) -> Workers | None:
        self.groups = [group for group in self.groups if group.are_running]
        return self.groups[0] if self.groups else None

    def newest(self) -> Workers | None:
        return self.oldest() and self.groups[-1]

    def forget_workers_if_outdated(self) -> bool:
        theirs = workers.modules if (workers := self.oldest()) else {}
        ours = {name: module for name in theirs if is_user_module(module := sys.modules.get(name))}
        is_outdated = any(ModuleVersion(module).was_edited_since(theirs[name]) for name, module in ours.items())
        if is_outdated:
            self.groups, self.latest_modules = [], {}
        return is_outdated

    def add_worker(
        self, has_ended: Callable[[], bool] | None, inherits: Callable[[], dict[object, int]] | None
    ) -> None:
        if not self.oldest() or time.monotonic() - self.groups[-1].started > _TOGETHER:
            group = Workers(modules=dict(self.latest_modules))
            if inherits:
                group.inherited, group.imported, group.threads = inherits(), frozenset(sys.modules), Threads.now()
                modules = list(sys.modules.items())
                group.modules = {name: ModuleVersion(module) for name, module in modules if is_user_module(module)}
            self.groups.append(group)
        if has_ended:
            self.groups[-1].ended.append(has_ended)


class Pools:
    def __init__(self) -> None:
        self._memories: weakref.WeakKeyDictionary[object, PoolMemory] = weakref.WeakKeyDictionary()

    def of(self, pool: object | None) -> PoolMemory:
        return PoolMemory() if pool is None else self._memories.setdefault(pool, PoolMemory())

    def forget(self, pool: object) -> None:
        self._memories.pop(pool, None)
