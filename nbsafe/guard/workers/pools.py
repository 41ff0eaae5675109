"""Remembers, in the kernel, what each pool's workers started with. So the rules can tell when the kernel has moved on.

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
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType

from nbsafe.definitions.parts import ATOMS, own_variables
from nbsafe.definitions.source.bytecode import global_use, mentioned_names
from nbsafe.definitions.source.effects import changes
from nbsafe.guard.objects import (
    CONTAINERS,
    is_a,
    is_user_module,
    is_users_own,
    module_name,
    notebook,
    user_modules,
    variables,
)
from nbsafe.guard.sources import CellLine, Sources
from nbsafe.guard.walk.findings import WalkFindings
from nbsafe.guard.walk.paths import INITIALIZERS, Visit
from nbsafe.guard.workers.assignments import module_changes
from nbsafe.guard.workers.files import modified
from nbsafe.guard.workers.fingerprints import BRIEF, THOROUGH, fingerprint, of_code, state_of
from nbsafe.guard.workers.threads import KernelThreads
from nbsafe.snapshot.sending import inspection

_TOGETHER = 1.0  # seconds; workers that start closer to each other than this are taken to hold the same
_DATA = frozenset(map(id, ATOMS | CONTAINERS))  # by id, since `in` could run a metaclass's `__hash__`


def path_of_new_worker() -> list[str]:
    """The `sys.path` that a worker would have if it were spawned now.

    multiprocessing and loky take "" for the folder where the kernel started, not the present one.
    """
    started_in: str = multiprocessing.process.ORIGINAL_DIR or ""  # type: ignore[attr-defined]
    return [os.path.abspath(str(entry) or started_in) for entry in sys.path]


class ModuleVersion:
    """A module's code and constants at one moment."""

    def __init__(self, module: str) -> None:
        namespace = vars(sys.modules[module])
        contents = {name: value for name, value in list(namespace.items()) if not name.startswith("__")}
        self.spec = namespace.get("__spec__")  # `importlib.reload` makes a new one
        self.file_time = modified(module)
        self.data = {name: fingerprint(value) for name, value in contents.items() if id(type(value)) in _DATA}
        self.code: dict[tuple[str, str], CodeType] = {}  # by the names of the class, or function, and of the method
        for name, value in contents.items():
            is_own_class = is_a(value, type) and module_name(value) == module
            for member, function in (vars(value) if is_own_class else {"": value}).items():
                function = own_variables(function).get("__wrapped__", function)
                if type(function) is FunctionType and function.__globals__ is namespace:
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

    A notebook may hold dozens of large tables, and reading them all would take longer than the fork. So data that no
    function mentions yet gets only a brief look.
    """

    def __init__(self, sources: Sources, own_modules: list[str]) -> None:
        values = variables()
        self._thorough = {name for name, value in values.items() if callable(value)}
        self._thorough.update(*(cell.names_in_functions for cell in list(sources.cells)))
        self.ids = {name: id(value) for name, value in values.items()}
        self.variables = {name: self._fingerprint(name, value) for name, value in values.items()}
        self._attributes = {name: self._of_attributes(name, value) for name, value in values.items()}
        self.module_attributes = {each: fingerprint(each.value()) for each, _ in module_changes(sources, own_modules)}
        self.threads, self.resets = KernelThreads(), inspection.resets()

    def has_current(self, name: str) -> bool:
        """Whether the worker's variable is as the kernel's is."""
        return self.variables.get(name) == self._fingerprint(name, notebook().get(name))

    def changed_attributes(self, name: str) -> set[str]:
        """The public attributes that differ from the worker's, if the variable is of one of the user's classes."""
        now = self._of_attributes(name, notebook()[name])
        return {attribute for attribute in now if now[attribute] != self._attributes[name].get(attribute)}

    def _of_attributes(self, name: str, value: object) -> dict[str, int]:
        state = state_of(value) if is_users_own(value) else {}
        return {attribute: self._fingerprint(name, each) for attribute, each in state.items()}

    def _fingerprint(self, name: str, value: object) -> int:
        return fingerprint(value, THOROUGH if name in self._thorough else BRIEF)


class WorkerGroup:
    """Workers that started together. `modules` has the user's own, as these workers imported them."""

    def __init__(self, modules: dict[str, ModuleVersion], at_fork: KernelAtFork | None = None) -> None:
        self.modules, self.at_fork, self.started = modules, at_fork, time.monotonic()
        self.path, self.environment = set(path_of_new_worker()), dict(os.environ)
        self.has_ended: list[Callable[[], bool]] = []  # for each worker whose adapter can tell


class InitializerEffects:
    """What a pool's initializer, and the functions that it calls, may do in each worker.

    Rules consult it so as not to warn of something that each worker sees to itself:

        def start():
            global DB
            DB = sqlite3.connect(PATH)      # so the kernel's `DB` need not travel
    """

    def __init__(self) -> None:
        self.exists = False
        self.setters: dict[str, Visit] = {}  # its functions, by the globals that they assign or change in place
        self.assigns: set[str] = set()
        self.mentions: set[str] = set()  # every name and attribute in its code

    def learn(self, found: WalkFindings, objects: Mapping[str, object]) -> None:
        """Takes note of the initializer among a call's objects, if there is one. It keeps none of its arguments."""
        for label in INITIALIZERS & objects.keys():
            if not is_users_own(objects[label]):  # as in `initializer=np.random.seed`
                self.mentions.add(str(getattr(objects[label], "__name__", "")))
            for visit in (visit for visit in found.functions if visit.root == label):
                code = visit.obj.__code__
                self.mentions |= mentioned_names(code)
                if visit.obj.__globals__ is notebook():
                    self.setters.update(dict.fromkeys(changes(code).changed, Visit(visit.obj, label, way=visit.way)))
                    self.assigns |= global_use(code).assigned


class PoolState:
    """What the guard remembers of one pool, from one call to the next."""

    def __init__(self) -> None:
        self._groups: list[WorkerGroup] = []  # some may have ended
        self.latest_modules: dict[str, ModuleVersion] = {}  # for workers that are about to start
        self.initializer = InitializerEffects()
        self.has_had_tasks = False
        # The lines that made its latest checked call, and the name of that task. They are for a failure that a pool's
        # own thread reports, when the notebook's stack no longer shows the call.
        self.latest_sites: Sequence[CellLine] = ()
        self.latest_task = ""

    @property
    def groups(self) -> list[WorkerGroup]:
        """The running workers, oldest first. They are taken to be running if no adapter can tell.

        Asking changes nothing, since the pool's own thread may be adding a worker meanwhile.
        """
        return [each for each in self._groups if not (each.has_ended and all(ask() for ask in each.has_ended))]

    def oldest(self) -> WorkerGroup | None:
        """The running workers that are furthest behind the kernel. None if none has started yet."""
        return next(iter(self.groups), None)

    def at_fork(self) -> KernelAtFork | None:
        """What the oldest running workers inherited. None if they were spawned, or will be forked only now."""
        return workers.at_fork if (workers := self.oldest()) else None

    def is_inherited(self, name: str) -> bool:
        """For a forked pool: whether the variable holds the object that it held at the fork."""
        at_fork = self.at_fork()
        return at_fork is None or at_fork.ids.get(name) == id(notebook().get(name))

    def add_worker(self, has_ended: Callable[[], bool] | None = None, forked_from: Sources | None = None) -> None:
        """Notes what a worker that starts now will hold. A pool's workers start together, so that is done once.

        `forked_from` is None unless the worker is forked. A spawned one imports a module only when a task needs it, so
        NB302's rule adds to its group's modules later.
        """
        groups = self.groups
        if not groups or time.monotonic() - groups[-1].started > _TOGETHER:
            if forked_from is None:
                groups.append(WorkerGroup(dict(self.latest_modules)))
            else:
                own = user_modules()
                groups.append(WorkerGroup({name: ModuleVersion(name) for name in own}, KernelAtFork(forked_from, own)))
        if has_ended:
            groups[-1].has_ended.append(has_ended)
        self._groups = groups

    def forget_workers_if_outdated(self) -> bool:
        """Whether a module that the workers imported has been edited and reloaded. They are then forgotten."""
        theirs = workers.modules if (workers := self.oldest()) else {}
        is_outdated = any(ModuleVersion(name).was_edited_since(theirs[name]) for name in filter(is_user_module, theirs))
        if is_outdated:
            self._groups, self.latest_modules = [], {}
        return is_outdated
