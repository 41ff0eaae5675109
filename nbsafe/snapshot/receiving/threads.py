"""In a Dask worker: gives each running task its own globals, though tasks wait, and run side by side on threads.

A worker loads a task as it arrives, perhaps thousands ahead. Its functions are then made in a view (see `holdings`),
which they share with every other task that has the same values. They do not run there. A task that starts takes a
*spare* replica, which catches up with that view's snapshot, and its functions are swapped for the spare's. Afterwards
its writes are undone, and the spare serves another task. So values are held once for each thread, not for each task.

A class exists once in a process, and its methods see the main replica. A task that has classes therefore runs in the
main replica itself, if that is free. If not, it takes a spare for its functions, and the tasks share what the classes
reach, as they do unmarked. One that needs other values for that waits its turn.
"""

from __future__ import annotations

import contextlib
import copy
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from nbsafe.definitions import modules, parts, registry
from nbsafe.definitions.parts import ABSENT, ATOMS
from nbsafe.definitions.registry import OWNER, Definition
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.graphs import reachable
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot import records, swapping
from nbsafe.snapshot.receiving import writes
from nbsafe.snapshot.receiving.holdings import Arrival
from nbsafe.snapshot.receiving.main_module import running_namespace
from nbsafe.snapshot.receiving.process import state
from nbsafe.snapshot.receiving.replica import Replica
from nbsafe.snapshot.receiving.resolving import main_replica
from nbsafe.snapshot.receiving.restoration import raise_if_failed
from nbsafe.snapshot.receiving.shared_objects import PickleAroundShared
from nbsafe.snapshot.records import GLOBAL, GROUP, INPUT, SLOT, Node, Recipe, Snapshot, Value
from nbsafe.snapshot.sending.search import search

# A task waits for one that needs other values, until that has run for this many seconds. The other may be waiting for
# it in turn, so it then goes ahead, and the user is told.
PATIENCE = 5
_WIDTH = 1000  # how many of a result's objects, at each depth, are compared with the globals


class _Claim(NamedTuple):
    """What a running task needs of the main replica."""

    nodes: dict[str, Node]
    since: float


class _Notebook:
    """The replicas of one notebook in this worker."""

    def __init__(self, main: Replica) -> None:
        self.main = main
        self.spares: list[Replica] = []  # that are free, the one last used at the end
        self.claims: list[_Claim] = []
        self.shared: dict[str, Node] = {}  # what classes have reached in overlapping tasks, since the main was free

    def take_spare(self) -> Replica:
        if self.spares:
            return self.spares.pop()
        spare = Replica(self.main.session, in_place=True)
        spare.takes_over_modules, spare.runs_tasks, spare.is_on_cluster = False, True, True
        return spare


class _Threads(ProcessState):
    def __init__(self) -> None:
        self.notebooks: dict[str, _Notebook] = {}  # by session
        self.one_has_ended = threading.Condition(state.lock)


class _Needs:
    """What one task has of one notebook."""

    def __init__(self) -> None:
        self.arrivals: dict[int, Arrival] = {}  # the snapshots of its functions and shared arguments
        self.with_classes: list[Arrival] = []  # those of its call; an instance does not say which it came with
        self.views: list[dict[str, Any]] = []
        self.definitions: list[Definition] = []  # its portable functions
        self.functions: list[FunctionType] = []  # those that came by value
        self.pickles: list[PickleAroundShared] = []

    def add_view(self, view: dict[str, Any], keys: list[str]) -> bool:
        """Add the snapshot with which these keys came. False if there is none."""
        arrival = view[OWNER].arrival_with(keys)
        if arrival is not None:
            self.arrivals[id(arrival)] = arrival
            self.views.append(view)
        return arrival is not None

    def nodes(self) -> dict[str, Node]:
        return {key: node for each in self.arrivals.values() for key, node in each.nodes.items()}

    def reached_by_classes(self) -> dict[str, Node]:
        reached: dict[str, Node] = {}
        for _, nodes in (*self.with_classes, *self.arrivals.values()):
            reached |= records.closure([key for key, node in nodes.items() if _is_class(node)], nodes)
        return reached


class Turn:
    """A context manager for one task. Inside it, run `turn.work` in place of the task, and `detach` the result.

    `snapshots` are those of the task's call that hold classes, each with its session. `report` is told of the names
    that the task cannot have to itself. A task on the event loop must not wait.
    """

    def __init__(
        self,
        work: Any,
        snapshots: Iterable[tuple[str, Snapshot]],
        *,
        may_wait: bool,
        report: Callable[[list[str]], object],
    ) -> None:
        self.work, self._snapshots, self._report = work, snapshots, report
        self._patience = PATIENCE if may_wait else 0
        self._replicas: list[Replica] = []
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Turn:
        objects = search([self.work], into_globals=False).objects
        pickles = [each for each in objects.values() if isinstance(each, PickleAroundShared)]
        if pickles:
            objects |= search([each.leaves for each in pickles], into_globals=False).objects
        with contextlib.ExitStack() as exits:
            with state.lock:
                needs = _needs_of(objects, self._snapshots)
                self._replicas = [exits.enter_context(self._replica_for(*each)) for each in needs.items()]
            self._swap(objects, needs.values())
            if self._replicas:
                exits.callback(running_namespace.reset, running_namespace.set(self._replicas[0].namespace))
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    @contextlib.contextmanager
    def _replica_for(self, notebook: _Notebook, needs: _Needs) -> Iterator[Replica]:
        """Choose where the task's functions run. It is entered with the lock held, and left without."""
        classes = needs.reached_by_classes()
        if classes:
            self._wait_for(notebook, classes)
        is_in_main = bool(classes) and not notebook.claims
        with contextlib.ExitStack() as exits:
            if classes:
                claim = _Claim(needs.nodes() | classes if is_in_main else classes, time.monotonic())
                notebook.claims.append(claim)
                notebook.main.is_busy = True
                exits.callback(self._leave_main, notebook, claim)
                _catch_up(notebook.main, notebook, needs, classes_only=not is_in_main)
            if is_in_main:
                yield notebook.main
                return
            spare, borrowed = notebook.take_spare(), _groups_to_share(notebook.main, classes)
            notebook.shared |= classes
            exits.callback(self._leave_spare, notebook, spare, borrowed, classes)
            spare.unload(borrowed)
            spare.groups.update({key: notebook.main.groups[key] for key in borrowed})
            _catch_up(spare, notebook, needs, borrowed=borrowed)
            yield spare

    def _wait_for(self, notebook: _Notebook, classes: dict[str, Node]) -> None:
        """Wait until no running task needs other values for what these classes reach."""
        while conflicts := [
            (claim.since, name) for claim in notebook.claims for name in _differing(classes, claim.nodes)
        ]:
            left = min(since for since, _ in conflicts) + self._patience - time.monotonic()
            if left <= 0:
                self._report(sorted({name for _, name in conflicts}))
                return
            _Threads.here().one_has_ended.wait(left)

    def _leave_spare(self, notebook: _Notebook, spare: Replica, borrowed: list[str], classes: dict[str, Node]) -> None:
        self._report_writes(writes.of(spare).undo(), classes, spare)  # methods did not see them
        spare.unload(borrowed)
        notebook.spares.append(spare)

    def _leave_main(self, notebook: _Notebook, claim: _Claim) -> None:
        main = notebook.main
        with state.lock:
            notebook.claims = [each for each in notebook.claims if each is not claim]
            _Threads.here().one_has_ended.notify_all()
            if notebook.claims:
                return
            main.is_busy = False
            shared, notebook.shared = notebook.shared, {}
            self._report_writes(writes.of(main).undo(), shared, main)  # other tasks' methods did
            _return_to_newest(main)

    def _report_writes(self, written: set[str], classes: dict[str, Node], replica: Replica) -> None:
        if not (written := written & classes.keys()):
            return
        holders = reachable(written, lambda key: replica.table.holders_of(key) if key.startswith(GROUP) else ())
        if names := {_name_of(key, classes) for key in holders if key in classes and key.startswith((GLOBAL, SLOT))}:
            self._report(sorted(names))

    def _swap(self, objects: dict[int, Any], needs: Iterable[_Needs]) -> None:
        """Put the chosen replicas' functions and shared objects in the task."""
        replacements: dict[int, Any] = {}
        new_globals: dict[int, dict[str, Any]] = {}
        pickles: list[tuple[PickleAroundShared, Replica]] = []
        for replica, each in zip(self._replicas, needs, strict=True):
            for definition in each.definitions:
                own = replica.definitions.get(definition.recipe.serial) or definition
                replacements |= {id(part): own.parts.get(path, part) for path, part in definition.parts.items()}
            new_globals |= dict.fromkeys(map(id, each.functions), replica.namespace)
            pickles += [(pickled, replica) for pickled in each.pickles]
            replacements |= _methods_in(replica, objects)
        for pickled, replica in pickles:
            leaves = swapping.swapped(pickled.leaves, objects, replacements, new_globals)
            replacements[id(pickled)] = pickled.load(pickled.objects_in(replica), leaves)
        self.work = swapping.swapped(self.work, objects, replacements, new_globals)

    def detach(self, result: Any) -> Any:
        """Return the result, with copies of what it shares with the globals.

        Dask keeps a result as it is. After `return params`, a later task's `params["depth"] = 3` would change it.
        """
        if type(result) in ATOMS or not self._replicas:
            return result
        objects = search([result], width=_WIDTH, into_globals=False).objects
        for replica in self._replicas:
            in_use = writes.of(replica)
            functions = [key for key, obj in objects.items() if _is_made_in(replica.namespace, obj)]
            if functions:  # a closure goes on reading the globals as its task left them
                in_use.give_up_groups()
                frozen = dict(replica.namespace)
                return swapping.swapped(result, objects, {}, dict.fromkeys(functions, frozen))
            try:
                memo: dict[int, Any] = {}
                copies = {id(obj): copy.deepcopy(obj, memo) for obj in in_use.sharing_memory_among(objects)}
                result = swapping.swapped(result, objects, copies, {}) if copies else result
            except Exception:  # the user's reducers may raise anything
                in_use.give_up_groups()
        return result


def _needs_of(objects: dict[int, Any], snapshots: Iterable[tuple[str, Snapshot]]) -> dict[_Notebook, _Needs]:
    """Sort what a task holds by notebook, and find the snapshots that it came with."""
    needs: dict[str, _Needs] = {}

    def of(session: str) -> _Needs:
        return needs.get(session) or needs.setdefault(session, _Needs())

    def is_view(namespace: dict[str, Any]) -> bool:
        owner = registry.owner_of(namespace)
        return owner is not None and owner is state.branches.get(owner.session)

    def arrival_of(session: str, snapshot: Snapshot) -> Arrival:
        return Arrival(snapshot, (state.branches.get(session) or main_replica(session)).nodes_of(snapshot))

    for definition in set(registry.portable_among(objects).values()):
        if definition.kind != "class" and is_view(definition.namespace):
            branch = state.branches[definition.owner.session]
            # A cached or compiled function outlasts its view, if it reads nothing that has changed.
            is_current = branch.definitions.get(definition.recipe.serial) is definition
            views = [branch.view, definition.namespace] if is_current else [definition.namespace]
            if any(of(branch.session).add_view(view, [definition.key]) for view in views):
                of(branch.session).definitions.append(definition)
    for obj in objects.values():
        if type(obj) is FunctionType and is_view(obj.__globals__) and not registry.is_portable(obj):
            its = of(obj.__globals__[OWNER].owner.session)
            if its.add_view(obj.__globals__, [GLOBAL + name for name in usage_of(obj.__code__).reads]):
                its.functions.append(obj)
        elif isinstance(obj, PickleAroundShared):
            arrivals = [arrival_of(obj.session, Snapshot(*fields)) for fields in obj.snapshots]
            of(obj.session).arrivals |= {id(each): each for each in arrivals}
            of(obj.session).pickles.append(obj)
    for session, snapshot in snapshots:
        if session in registry.replicas:
            of(session).with_classes.append(arrival_of(session, snapshot))
    notebooks = _Threads.here().notebooks
    for session in needs.keys() - notebooks.keys():
        notebooks[session] = _Notebook(main_replica(session))
    return {notebooks[session]: each for session, each in needs.items()}


def _catch_up(
    replica: Replica, notebook: _Notebook, needs: _Needs, *, classes_only: bool = False, borrowed: Iterable[str] = ()
) -> None:
    """Give a replica the task's values, and note them so that the task's writes can be undone."""
    main, branch = notebook.main, state.branches.get(notebook.main.session)

    def lend(recipe: Recipe) -> Definition | None:
        if recipe.kind in ("class", "setup"):
            return main.definitions.get(recipe.serial)
        if branch is not None and records.definition_key(recipe.serial) in replica.always and not recipe.name:
            return branch.definitions.get(recipe.serial)  # a library has the registration, once for all threads
        named = (registry.definition_of(view.get(recipe.name)) for view in needs.views)
        return next(
            (each for each in named if each and each.recipe.serial == recipe.serial and _is_compiled(each)), None
        )

    nodes = needs.reached_by_classes() | ({} if classes_only else needs.nodes())
    if not replica.is_busy or len(notebook.claims) == 1:
        # cloudpickle keeps one copy of an unmarked class, whose methods are those of the pickle that it loaded last.
        replica.unload([key for key, node in nodes.items() if _holds_unmarked_class(replica, key, node)])
    wanted = {group for pickled in needs.pickles for group in pickled.groups}
    was_current = set(replica.current)
    for snapshot, _ in needs.with_classes:
        raise_if_failed(replica.receive(snapshot, classes_only=True, lender=lend))
    for snapshot, its_nodes in needs.arrivals.values():
        groups = () if classes_only else wanted.intersection(its_nodes)
        failures = replica.receive(snapshot, classes_only=classes_only, lender=lend, wanted=groups)
        for key in ["", *(each.key for each in needs.definitions)]:
            raise_if_failed(failures, key)
    writes.of(replica).watch(nodes, but=set(borrowed))
    if branch is None or classes_only:
        return
    if replica is not main and was_current != replica.current.keys():
        # Replaying has pointed the generated modules at the spare, which has only this task's names.
        for module in {node.body.module for node in nodes.values() if isinstance(node.body, Recipe)}:
            modules.module_named(module, branch.namespace, take_over=False)
    writes.of(replica).bind_for_task(_bound_outside_tasks(branch))


def _bound_outside_tasks(branch: Replica) -> dict[str, Any]:
    """Return what `client.run` or a worker's callback has bound. They are Dask's initializers, and run in a view."""
    expected = branch.expected or {}
    names = list(branch.view.items())
    return {name: value for name, value in names if expected.get(name, ABSENT) is not value and name[:2] != "__"}


def _return_to_newest(main: Replica) -> None:
    """Have classes see the newest values, for an actor, or an unmarked task that is handed a scattered instance."""
    view = main.namespace.get(OWNER)  # a forked worker's namespace is the kernel's, and has none
    for snapshot, nodes in list(view.arrivals.values()) if view else ():
        classes = records.closure([key for key, node in nodes.items() if _is_class(node)], nodes)
        if any(main.lacks(key, node) for key, node in classes.items()):
            main.receive(snapshot, keep_newer=True, classes_only=True)


def _groups_to_share(main: Replica, classes: dict[str, Node]) -> list[str]:
    """Return the groups that a function and a method may compare with `is`: attributes, instances and strings."""
    held = [need for key, node in classes.items() if key.startswith((SLOT, INPUT)) for need in node.needs]
    for key in classes.keys() & main.groups.keys():
        kinds = set(map(type, main.groups[key].objects))
        if str in kinds or any(map(registry.is_portable, kinds)):
            held.append(key)
    loaded = [key for key in held if key in main.groups]
    return reachable(loaded, lambda key: [need for need in classes[key].needs if need in main.groups])


def _methods_in(replica: Replica, objects: dict[int, Any]) -> dict[int, MethodType]:
    """Return, for each bound method in a task, one that reads a spare's globals. cloudpickle copies those too."""
    main = registry.replicas[replica.session]
    methods = {}
    for key, method in objects.items() if replica is not main else ():
        function = method.__func__ if type(method) is MethodType else None
        if type(function) is FunctionType and function.__globals__ is main.namespace:
            own = swapping.with_globals(function, replica.namespace, function.__closure__)
            methods[key] = MethodType(own, method.__self__)
    return methods


def _differing(ours: dict[str, Node], theirs: dict[str, Node]) -> list[str]:
    """Return the names that two tasks need at different values."""
    common = [key for key in ours.keys() & theirs.keys() if key.startswith((GLOBAL, SLOT))]
    keys = [key for key in common if ours[key].version != theirs[key].version]
    for one, other in ((ours, theirs), (theirs, ours)):  # an attribute that the kernel set between the two calls
        for key in one.keys() - other.keys():
            body = one[key].body
            if isinstance(body, Value) and body.slot and records.definition_key(body.slot.serial) in other:
                keys.append(key)
    return [_name_of(key, theirs | ours) for key in keys]


def _name_of(key: str, nodes: dict[str, Node]) -> str:
    """Return a global or an attribute as the user would spell it."""
    body = nodes[key].body
    if not isinstance(body, Value) or body.slot is None:
        return key.removeprefix(GLOBAL)
    owner = nodes[records.definition_key(body.slot.serial)].body
    assert isinstance(owner, Recipe)
    return owner.name + parts.label_of(body.slot.path, body.slot.step)


def _is_class(node: Node) -> bool:
    return isinstance(node.body, Recipe) and node.body.kind == "class"


def _is_compiled(definition: Definition) -> bool:
    """Machine code cannot write to the globals, so threads share it, and it is compiled once."""
    return str(type(definition.obj).__module__).startswith("numba.")


def _is_made_in(namespace: dict[str, Any], obj: object) -> bool:
    return type(obj) is FunctionType and obj.__globals__ is namespace and not registry.is_portable(obj)


def _holds_unmarked_class(replica: Replica, key: str, node: Node) -> bool:
    if key not in replica.groups or not isinstance(node.body, Value) or not node.body.holds_functions:
        return False
    return any(parts.is_instance(obj, type) for obj in replica.groups[key].objects)
