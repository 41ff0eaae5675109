"""Remembers what each pool's workers started with, so that the rules can tell when the kernel has moved on.

    PoolState               one for each pool
      InitializerEffects    what its initializer does in each worker
      WorkerGroup           workers that started together, with their `sys.path` and environment
        ModuleVersion       each of the user's modules, as they imported it
        KernelAtFork        if they were forked: fingerprints of the notebook's variables

A pool has several groups if it starts or replaces workers later. Most rules compare the kernel with the oldest group
that is still running, since any worker may get the task.
"""

from __future__ import annotations

import multiprocessing.process
import os
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from nbsafe.definitions.source.bytecode import global_use, mentioned_names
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
    notebook,
    user_modules,
    variables,
)
from nbsafe.guard.sources import Sources
from nbsafe.guard.walk.findings import INITIALIZERS, WalkFindings
from nbsafe.guard.workers.assignments import changes_in
from nbsafe.guard.workers.files import modified
from nbsafe.guard.workers.fingerprints import fingerprint, of_attributes, of_code
from nbsafe.guard.workers.threads import KernelThreads

_TOGETHER = 1.0  # seconds; workers that start closer to each other than this are taken to hold the same
_DATA = ATOMS | CONTAINERS


def path_of_new_worker() -> list[str]:
    """The `sys.path` that a worker would have if it were spawned now.

    multiprocessing and loky take "" for the folder where the kernel started, not the present one.
    """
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
        self.code: dict[tuple[str, str], CodeType] = {}  # by the names of the class, or function, and of the method
        for name, value in contents.items():
            is_own_class = is_a(value, type) and module_name(value) == module.__name__
            for member, function in (attributes(value) if is_own_class else {"": value}).items():
                function = attributes(function).get("__wrapped__", function)
                if type(function) is FunctionType and function.__globals__ is vars(module):
                    self.code[name, member] = function.__code__

    def was_edited_since(self, earlier: ModuleVersion) -> bool:
        """Whether the kernel has loaded other code or constants for the module than it had in `earlier`.

        False for a module that was reloaded unchanged, or whose own functions have changed its variables.
        """
        if self.spec is not earlier.spec and (self.data != earlier.data or self.code.keys() != earlier.code.keys()):
            return True
        # IPython's autoreload may replace a function's code without reloading its module.
        pairs = ((code, earlier.code.get(name, code)) for name, code in self.code.items())
        return any(new is not old and of_code(new) != of_code(old) for new, old in pairs)


class KernelAtFork:
    """What a worker that is forked at this moment inherits. It keeps none of the notebook's objects alive.

    For each variable it has the object's id, its fingerprint (in `variables`), and that of each of its attributes. It
    also has the fingerprint of each module's attribute that some cell's source changes.
    """

    def __init__(self, sources: Sources) -> None:
        values = variables()
        self.ids = {name: id(value) for name, value in values.items()}
        self.variables = {name: fingerprint(value) for name, value in values.items()}
        self.attributes = {name: of_attributes(value) for name, value in values.items()}
        changed = {change.target for change in changes_in(sources, user_modules())}
        self.module_attributes = {target: fingerprint(target.value()) for target in changed}
        self.threads = KernelThreads.now()

    def has_current(self, name: str) -> bool:
        """Whether the worker's variable is as the kernel's is."""
        return self.variables.get(name) == fingerprint(notebook().get(name))


@dataclass
class WorkerGroup:
    """Workers that started together."""

    modules: dict[str, ModuleVersion]  # the user's own, as these workers imported them
    at_fork: KernelAtFork | None = None
    started: float = field(default_factory=time.monotonic)
    has_ended: list[Callable[[], bool]] = field(default_factory=list)  # for each worker whose adapter can tell
    path: dict[str, None] = field(default_factory=lambda: dict.fromkeys(path_of_new_worker()))
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))

    @property
    def is_running(self) -> bool:
        """Whether any of these workers is alive. If no adapter can tell, they are taken to be."""
        return not self.has_ended or not all(has_ended() for has_ended in self.has_ended)


class GlobalSetter(NamedTuple):
    """A function that sets a global as each worker starts."""

    function: FunctionType
    has_own_copy: bool  # of the notebook's globals, which tasks do not share


@dataclass
class InitializerEffects:
    """What a pool's initializer, and the functions that it calls, may do in each worker.

    Rules consult it so as not to warn of something that each worker sees to itself:

        def start():
            global DB
            DB = sqlite3.connect(PATH)      # so the kernel's `DB` need not travel
    """

    exists: bool = False
    setters: dict[str, GlobalSetter] = field(default_factory=dict)  # by the globals that it assigns or changes in place
    assigns: set[str] = field(default_factory=set)
    reads: set[str] = field(default_factory=set)
    mentions: set[str] = field(default_factory=set)  # every name and attribute in its code

    def learn(self, found: WalkFindings, objects: Mapping[str, object]) -> None:
        """Takes note of the initializer among a call's objects, if there is one."""
        for visit in found.functions:
            if visit.path.root in INITIALIZERS and is_notebook_function(visit.obj):
                code, setter = visit.obj.__code__, GlobalSetter(visit.obj, visit.way == "cloudpickle")
                self.setters.update(dict.fromkeys(changes(code).changed, setter))
                self.assigns.update(global_use(code).assigned)
                self.reads.update(global_use(code).names)
                self.mentions.update(mentioned_names(code))
        # If the call has no task, all the code that was found is the initializer's, even that in the user's modules.
        if INITIALIZERS.issuperset(objects):
            self.mentions |= found.names
        for label in INITIALIZERS & objects.keys():
            if not is_users_own(objects[label]):  # as in `initializer=np.random.seed`
                self.mentions.add(str(getattr(objects[label], "__name__", "")))


@dataclass
class PoolState:
    """What the guard remembers of one pool, from one call to the next."""

    groups: list[WorkerGroup] = field(default_factory=list)  # oldest first
    latest_modules: dict[str, ModuleVersion] = field(default_factory=dict)  # for workers that are about to start
    initializer: InitializerEffects = field(default_factory=InitializerEffects)
    has_had_tasks: bool = False

    def oldest(self) -> WorkerGroup | None:
        """The running workers that are furthest behind the kernel. None if none has started yet."""
        self.groups = [group for group in self.groups if group.is_running]
        return self.groups[0] if self.groups else None

    def at_fork(self) -> KernelAtFork | None:
        """What the oldest running workers inherited. None if they were spawned, or will be forked only now."""
        workers = self.oldest()
        return workers.at_fork if workers else None

    def is_inherited(self, name: str) -> bool:
        """For a forked pool: whether the variable holds the object that it held at the fork."""
        at_fork = self.at_fork()
        return at_fork is None or at_fork.ids.get(name) == id(notebook().get(name))

    def add_worker(self, has_ended: Callable[[], bool] | None = None, forked_from: Sources | None = None) -> None:
        """Notes what a worker that starts now will hold. A pool's workers start together, so that is done once.

        `forked_from` is None unless the worker is forked. A spawned one imports a module only when a task needs it, so
        NB302's rule adds to its group's modules later.
        """
        if not self.oldest() or time.monotonic() - self.groups[-1].started > _TOGETHER:
            if forked_from is None:
                self.groups.append(WorkerGroup(dict(self.latest_modules)))
            else:
                own = {name: ModuleVersion(each) for name, each in user_modules().items()}
                self.groups.append(WorkerGroup(own, KernelAtFork(forked_from)))
        if has_ended:
            self.groups[-1].has_ended.append(has_ended)

    def forget_workers_if_outdated(self) -> bool:
        """Whether a module that the workers imported has been edited and reloaded. They are then forgotten."""
        theirs = workers.modules if (workers := self.oldest()) else {}
        ours = {name: module for name in theirs if is_user_module(module := sys.modules.get(name))}
        is_outdated = any(ModuleVersion(module).was_edited_since(theirs[name]) for name, module in ours.items())
        if is_outdated:
            self.groups, self.latest_modules = [], {}
        return is_outdated
