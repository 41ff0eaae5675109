"""In a Dask worker: gives each running task its own globals, though tasks wait, and run side by side on threads.

    def trial(depth):
        params["depth"] = depth    # the task on the next thread must not see this
        return fit(params)

A worker loads a task as it arrives, perhaps thousands ahead, and keeps it after it has run. Loading its values then
would hold them once for each task. So its functions are made in a view (see `holdings`), which they share with every
task that has the same values. They do not run there. When a task starts,

1. it is searched for the notebook's functions, and each leads to the snapshot that it came with;
2. `spares` finds a replica that no other task is using, and has that catch up with those snapshots;
3. the task's functions are swapped for that replica's.
"""

from __future__ import annotations

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS
from nbsafe.definitions.registry import OWNER
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.receiving import writes
from nbsafe.snapshot.receiving.holdings import Arrival
from nbsafe.snapshot.receiving.main_module import running_namespace
from nbsafe.snapshot.receiving.process import state
from nbsafe.snapshot.receiving.replica import Replica
from nbsafe.snapshot.receiving.resolving import main_replica
from nbsafe.snapshot.receiving.shared_objects import PickleAroundShared
from nbsafe.snapshot.receiving.spares import Needs, Report, Spares
from nbsafe.snapshot.records import GLOBAL, Snapshot
from nbsafe.snapshot.sending.search import search
from nbsafe.snapshot.swapping import swapped, with_globals

# A task waits for one whose classes need other values, until that has run for this many seconds. The other may be
# waiting for it in turn, so it then goes ahead, and the user is told.
PATIENCE = 5
_WIDTH = 2000  # how many of a result's objects, at each depth, are compared with the globals


class _AllSpares(ProcessState):
    """This process's `Spares`, one for each notebook that has sent it tasks."""

    def __init__(self) -> None:
        self.by_session: dict[str, Spares] = {}

    def of(self, session: str) -> Spares:
        return self.by_session.get(session) or self.by_session.setdefault(session, Spares(main_replica(session)))


class Turn:
    """A context manager that gives one Dask task its own globals while it runs.

    Inside it, run `turn.work` in place of the task, and `detach` the result. Entering may wait for another task to
    end, if `may_wait` is true. Leaving undoes the task's writes, and frees its replica for the next.

    `snapshots` are those of the task's call that hold classes, each with its session.
    """

    def __init__(self, work: Any, snapshots: Iterable[tuple[str, Snapshot]], *, may_wait: bool, report: Report) -> None:
        self.work, self._snapshots, self._report = work, snapshots, report
        self._patience = PATIENCE if may_wait else 0
        self._needs: defaultdict[str, Needs] = defaultdict(Needs)  # by session, as are the replicas
        self._replicas: dict[str, Replica] = {}
        self._by_value: list[tuple[str, FunctionType]] = []  # lambdas and unmarked functions, with their sessions
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Turn:
        objects = search([self.work], into_globals=False).objects
        pickles = [each for each in objects.values() if isinstance(each, PickleAroundShared)]
        if pickles:
            objects |= search([each.leaves for each in pickles], into_globals=False).objects
        with contextlib.ExitStack() as exits:
            with state.lock:
                self._find_functions(objects)
                self._find_other_snapshots(pickles)
                for session, needs in self._needs.items():
                    loan = _AllSpares.here().of(session).lend(needs, self._patience, self._report)
                    self._replicas[session] = replica = exits.enter_context(loan)
                    exits.callback(running_namespace.reset, running_namespace.set(replica.namespace))
            self._swap(objects, pickles)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    def _find_functions(self, objects: dict[int, Any]) -> None:
        """Note the notebook's functions among the task's objects, and the snapshot with which each one came."""
        for definition in set(registry.portable_among(objects).values()):
            if definition.kind != "class" and (branch := _branch_with(definition.namespace)):
                # A cached or compiled function outlasts its view, if it reads nothing that has changed.
                is_current = branch.definitions.get(definition.recipe.serial) is definition
                views = [branch.view, definition.namespace] if is_current else [definition.namespace]
                if any(self._add_view(branch.session, view, [definition.key]) for view in views):
                    self._needs[branch.session].definitions.append(definition)
        for function in [each for each in objects.values() if _is_by_value(each)]:
            keys = [GLOBAL + name for name in usage_of(function.__code__).reads]
            branch = _branch_with(function.__globals__)
            if branch is not None and self._add_view(branch.session, function.__globals__, keys):
                self._by_value.append((branch.session, function))

    def _add_view(self, session: str, view: dict[str, Any], keys: list[str]) -> bool:
        """Add to the task's needs the snapshot with which these keys came to a view. False if there is none."""
        arrival = view[OWNER].arrival_with(keys)
        if arrival is not None:
            self._needs[session].arrivals[id(arrival)] = arrival
            self._needs[session].views.append(view)
        return arrival is not None

    def _find_other_snapshots(self, pickles: list[PickleAroundShared]) -> None:
        """Note the snapshots to which no function leads: those of shared arguments, and those that hold classes."""
        for pickled in pickles:
            arrivals = [_arrival(pickled.session, Snapshot(*fields)) for fields in pickled.snapshots]
            self._needs[pickled.session].arrivals |= {id(each): each for each in arrivals}
            self._needs[pickled.session].groups |= pickled.groups
        for session, snapshot in self._snapshots:
            if session in registry.replicas:  # else no task here has had one of its objects
                self._needs[session].with_classes.append(_arrival(session, snapshot))

    def _swap(self, objects: dict[int, Any], pickles: list[PickleAroundShared]) -> None:
        """Put the chosen replicas' functions and shared objects in the task."""
        replacements: dict[int, Any] = {}
        for session, replica in self._replicas.items():
            for definition in self._needs[session].definitions:
                own = replica.definitions.get(definition.recipe.serial) or definition
                replacements |= {id(part): own.parts.get(path, part) for path, part in definition.parts.items()}
            replacements |= _methods_for(replica, objects)
        new_globals = {id(function): self._replicas[session].namespace for session, function in self._by_value}
        for pickled in pickles:
            leaves = swapped(pickled.leaves, objects, replacements, new_globals)
            replacements[id(pickled)] = pickled.load(pickled.objects_in(self._replicas[pickled.session]), leaves)
        self.work = swapped(self.work, objects, replacements, new_globals)

    def detach(self, result: Any) -> Any:
        """Return the result, with copies of what it shares with the globals.

        Dask keeps a result as it is. After `return params`, a later task's `params["depth"] = 3` would change it.
        """
        if type(result) in ATOMS or not self._replicas:
            return result
        found = search([result], width=_WIDTH, into_globals=False)
        objects = found.objects
        for session, replica in self._replicas.items():
            names, in_use = replica.namespace, writes.of(replica)
            functions = [obj for obj in objects.values() if type(obj) is FunctionType and obj.__globals__ is names]
            frozen = dict(names) if functions else {}
            has_written = bool(functions) and in_use.has_changed(self._needs[session].nodes())
            copies = _copies_of_functions(names, frozen) if has_written else {}
            if copies or any(map(_is_by_value, functions)):  # they go on reading the globals as their task left them
                in_use.give_up_groups()
                return swapped(result, objects, copies, {id(each): frozen for each in filter(_is_by_value, functions)})
            if found.is_partial:  # too large to compare, so it may keep whatever it holds
                in_use.give_up_groups()
                continue
            try:
                memo = {key: obj for key, obj in objects.items() if type(obj) is object}  # a marker is its identity
                copies = {id(obj): copy.deepcopy(obj, memo) for obj in in_use.sharing_memory_among(objects)}
                result = swapped(result, objects, copies, {})
            except Exception:  # it cannot be copied, so the result keeps these and the replica loads others
                in_use.give_up_groups()
        return result


def _copies_of_functions(names: dict[str, Any], frozen: dict[str, Any]) -> dict[int, Any]:
    """Put in `frozen` an unmarked copy of each portable function in `names`. Return the copies, by the original's id.

    A portable one would come back as the kernel's own, and read the kernel's globals.
    """
    copies = {}
    for name, each in names.items():
        if type(each) is FunctionType and each.__globals__ is names and registry.is_portable(each):
            frozen[name] = copies[id(each)] = with_globals(each, frozen, each.__closure__)
            frozen[name].__module__ = "__main__"
    return copies


def _is_by_value(obj: object) -> bool:
    """Whether it is a lambda or an unmarked function whose globals are a replica's."""
    return type(obj) is FunctionType and OWNER in obj.__globals__ and not registry.is_portable(obj)


def _branch_with(namespace: dict[str, Any]) -> Replica | None:
    """Return the branch of which this dict is a view. None for any other dict, such as the main replica's."""
    owner = registry.owner_of(namespace)
    branch = state.branches.get(owner.session) if owner else None
    return branch if branch is owner else None


def _arrival(session: str, snapshot: Snapshot) -> Arrival:
    return Arrival(snapshot, (state.branches.get(session) or main_replica(session)).nodes_of(snapshot))


def _methods_for(replica: Replica, objects: dict[int, Any]) -> dict[int, MethodType]:
    """Return, by id, a copy of each bound method in a task that reads a spare's globals. Empty for the main replica.

    A class's methods read the main replica, which other tasks may be using. But after `client.submit(model.fit)`,
    cloudpickle would have given an unmarked `fit` its own copy of the globals, as it does a function.
    """
    main = main_replica(replica.session)
    methods = {}
    for key, method in objects.items() if replica is not main else ():
        function = method.__func__ if type(method) is MethodType else None
        if type(function) is FunctionType and function.__globals__ is main.namespace:
            methods[key] = MethodType(with_globals(function, replica.namespace, function.__closure__), method.__self__)
    return methods
