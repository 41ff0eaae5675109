"""In a Dask worker: chooses the replica in which a task runs, and gives it the task's values. See `threads` first.

A task that has only functions takes a *spare* replica. Afterwards its writes are undone and the spare serves another,
so values are held once for each thread.

A class exists once in a process, and its methods see the main replica. A task that has classes therefore runs in the
main replica itself, if that is free. If not, it takes a spare for its functions, and shares with the running tasks what
the classes reach, as it would unmarked. If it needs other values for that, it waits its turn.

    the task has    other running tasks with classes    its functions see    its classes' methods see
    no class        (no matter)                         a spare
    a class         none                                the main replica     the main replica
    a class         need the same values                a spare              the main replica, shared
    a class         need other values                   it waits, and then one of the two rows above applies

The wait is limited; see `threads.PATIENCE`. A task that gives up waiting goes ahead, and the user is told.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbsafe.definitions import modules, parts, registry
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import OWNER, Definition
from nbsafe.graphs import reachable
from nbsafe.snapshot import records
from nbsafe.snapshot.pickling.loading import Members
from nbsafe.snapshot.receiving import writes
from nbsafe.snapshot.receiving.holdings import Arrival
from nbsafe.snapshot.receiving.process import state
from nbsafe.snapshot.receiving.replica import Replica
from nbsafe.snapshot.receiving.restoration import Lender, raise_if_failed
from nbsafe.snapshot.records import GLOBAL, GROUP, INPUT, SLOT, Node, Recipe, Value, definition_key

Nodes = dict[str, Node]
Report = Callable[[list[str]], object]  # is told of the names that a task could not have to itself


class Needs:
    """What one task needs of one notebook. `threads.Turn` fills it in, and `Spares.lend` finds a replica for it."""

    def __init__(self) -> None:
        self.arrivals: dict[int, Arrival] = {}  # by id: the snapshots of its functions and shared arguments
        self.with_classes: list[Arrival] = []  # those of its whole call that hold a class
        self.views: list[dict[str, Any]] = []  # in which its functions were loaded
        self.definitions: list[Definition] = []  # its portable functions
        self.groups: set[str] = set()  # that its arguments are in

    def nodes(self) -> Nodes:
        return {key: node for each in self.arrivals.values() for key, node in each.nodes.items()}

    def reached_by_classes(self) -> Nodes:
        """Return the nodes of the task's classes, and of all that those reach. Empty if it has no class."""
        arrivals = (*self.with_classes, *self.arrivals.values())
        return {key: node for each in arrivals for key, node in _reached_by_classes(each.nodes).items()}


class _Claim(NamedTuple):
    """What a running task needs of the main replica, and since when by `time.monotonic`."""

    nodes: Nodes
    since: float


class Spares:
    """The replicas in which this worker runs one notebook's tasks."""

    def __init__(self, main: Replica) -> None:
        self._main = main
        self._free: list[Replica] = []  # the one last used is at the end, and is likeliest to be up to date
        self._claims: list[_Claim] = []
        self._claim_ended = threading.Condition(state.lock)
        self._overlapped: Nodes = {}  # what classes have reached in overlapping tasks, since the main one was free

    @contextlib.contextmanager
    def lend(self, needs: Needs, patience: float, report: Report) -> Iterator[Replica]:
        """Give the replica for a task's functions, up to date with its snapshots. Leaving undoes the task's writes.

        Enter this with `state.lock` held, and leave it without. The lock is released while the task waits its turn.
        """
        classes = needs.reached_by_classes()
        self._wait_for(classes, patience, report)
        is_in_main = bool(classes) and not self._claims
        with contextlib.ExitStack() as exits:
            if classes:
                claim = _Claim(needs.nodes() | classes if is_in_main else classes, time.monotonic())
                self._claims.append(claim)
                self._main.is_busy = True
                exits.callback(self._leave_main, claim, report)
            if is_in_main:
                self._catch_up(self._main, needs, classes, {})
                yield self._main
                return
            if classes:
                # Other tasks are using the main replica, so it gets only this task's classes and what those reach.
                self._overlapped |= classes
                for snapshot, _ in (*needs.with_classes, *needs.arrivals.values()):
                    raise_if_failed(self._main.receive(snapshot, classes_only=True))
                writes.of(self._main).watch(classes, but=self._changed_by_run(classes))
            spare, shared = self._take_spare(), self._groups_to_share(classes)
            exits.callback(self._leave_spare, spare, list(shared), classes, report)
            self._catch_up(spare, needs, classes, shared)
            yield spare

    def _wait_for(self, classes: Nodes, patience: float, report: Report) -> None:
        """Wait until no running task needs other values for what these classes reach.

        Once such a task has run for `patience` seconds, report the names in dispute and wait no longer.
        """
        while found := [(claim.since, name) for claim in self._claims for name in _differing(classes, claim.nodes)]:
            left = min(since for since, _ in found) + patience - time.monotonic()
            if left <= 0:
                report(sorted({name for _, name in found}))
                return
            self._claim_ended.wait(left)

    def _take_spare(self) -> Replica:
        if self._free:
            return self._free.pop()
        spare = Replica(self._main.session, in_place=True)
        spare.takes_over_modules, spare.runs_tasks, spare.is_on_cluster = False, True, True
        return spare

    def _groups_to_share(self, classes: Nodes) -> dict[str, Members]:
        """Return the main replica's groups that a spare must use too, in place of copies of its own.

        They are those that a function and a method may compare with `is`: attributes, strings and hashable instances.
        A mutable dataclass of settings is not among them, so each task can write to its own.
        """
        groups = self._main.groups
        keys = [need for key, node in classes.items() if key.startswith((SLOT, INPUT)) for need in node.needs]
        for key in classes.keys() & groups.keys():
            kinds: set[Any] = set(map(type, groups[key].objects))
            if str in kinds or any(registry.is_portable(kind) and kind.__hash__ is not None for kind in kinds):
                keys.append(key)
        return _with_linked(keys, groups, classes)

    def _catch_up(self, replica: Replica, needs: Needs, classes: Nodes, shared: dict[str, Members]) -> None:
        """Give a replica the task's values, and note them so that its writes can be undone."""
        nodes = classes | needs.nodes()
        # cloudpickle keeps one copy of an unmarked class, whose methods are those of the pickle that it loaded last.
        replica.unload([key for key, node in nodes.items() if _holds_unmarked_class(replica, key, node)])
        shared = shared | self._changed_by_run(nodes)
        replica.unload([key for key, members in shared.items() if replica.groups.get(key) is not members])
        replica.groups.update(shared)
        lender, was_current = self._lender(replica, needs, nodes), set(replica.current)
        for snapshot, _ in needs.with_classes:
            raise_if_failed(replica.receive(snapshot, classes_only=True, lender=lender))
        for snapshot, its_nodes in needs.arrivals.values():
            failures = replica.receive(snapshot, lender=lender, wanted=needs.groups.intersection(its_nodes))
            for key in ["", *(each.key for each in needs.definitions)]:
                raise_if_failed(failures, key)
        writes.of(replica).watch(nodes, but=shared)
        if (branch := state.branches.get(replica.session)) is None:
            return
        writes.of(replica).bind_for_task(_bound_by_run(branch))
        if replica is not self._main and was_current != replica.current.keys():
            # Replaying has pointed the generated modules at the spare, which has only this task's names.
            for module in {node.body.module for node in nodes.values() if isinstance(node.body, Recipe)}:
                modules.module_named(module, branch.namespace, take_over=False)

    def _lender(self, replica: Replica, needs: Needs, nodes: Nodes) -> Lender:
        """Make the function that says which definitions a replica borrows, in place of replaying them.

        Threads share what must exist once, and machine code, which cannot write to the globals. So classes and set-up
        cells come from the main replica, and numba's functions from the view in which the task was loaded.
        """
        branch = state.branches.get(replica.session)

        def lend(recipe: Recipe) -> Definition | None:
            if recipe.kind in ("class", "setup"):
                return self._main.definitions.get(recipe.serial)
            is_called = GLOBAL + recipe.name in nodes or any(each.name == recipe.name for each in needs.definitions)
            if branch is not None and definition_key(recipe.serial) in replica.always and not is_called:
                return branch.definitions.get(recipe.serial)  # it is registered with a library
            for view in needs.views:
                found = registry.definition_of(view.get(recipe.name))
                if found and found.recipe.serial == recipe.serial and _is_compiled(found):
                    return found
            return None

        return lend

    def _changed_by_run(self, nodes: Nodes) -> dict[str, Members]:
        """Return the groups that `client.run` has changed in place. Tasks share them, as a set-up cell's objects."""
        branch = state.branches.get(self._main.session)
        if branch is None or branch.writes is None:
            return {}
        changed = writes.of(branch).changed_groups()
        keys = [key for key in nodes if any(branch.groups.get(key) is members for members in changed)]
        return _with_linked(keys, branch.groups, nodes)

    def _leave_spare(self, spare: Replica, shared: list[str], classes: Nodes, report: Report) -> None:
        """Undo a task's writes in its spare, let go of the groups that it shared, and free the spare."""
        _report_writes(writes.of(spare).undo(), classes, spare, report)  # its methods did not see them
        spare.unload(shared)
        self._free.append(spare)

    def _leave_main(self, claim: _Claim, report: Report) -> None:
        """End a task's claim, and wake the tasks that wait. The last to leave undoes the writes of them all."""
        main = self._main
        with state.lock:
            self._claims = [each for each in self._claims if each is not claim]
            self._claim_ended.notify_all()
            if self._claims:
                return
            main.is_busy = False
            overlapped, self._overlapped = self._overlapped, {}
            _report_writes(writes.of(main).undo(), overlapped, main, report)  # other tasks' methods saw them
            self._return_to_newest()

    def _return_to_newest(self) -> None:
        """Bring the main replica back to the newest values that have arrived, after a task that had older ones.

        Some code uses classes without taking a turn: an actor, or an unmarked task that is handed a scattered instance.
        """
        main = self._main
        view = main.namespace.get(OWNER)  # a forked worker's namespace is the kernel's, and has none
        for snapshot, nodes in list(view.arrivals.values()) if view else ():
            if any(main.lacks(key, node) for key, node in _reached_by_classes(nodes).items()):
                main.receive(snapshot, keep_newer=True, classes_only=True)


def _bound_by_run(branch: Replica) -> dict[str, Any]:
    """Return the globals that `client.run` or a worker's callback has bound. Those run in a view."""
    expected, names = branch.expected or {}, list(branch.view.items())
    return {name: value for name, value in names if expected.get(name, ABSENT) is not value and name[:2] != "__"}


def _reached_by_classes(nodes: Nodes) -> Nodes:
    classes = [key for key, node in nodes.items() if isinstance(node.body, Recipe) and node.body.kind == "class"]
    return records.closure(classes, nodes)


def _with_linked(keys: list[str], groups: dict[str, Members], nodes: Nodes) -> dict[str, Members]:
    """Return those of these keys that are loaded groups, with the groups that they link to."""

    def loaded(keys: Any) -> list[str]:
        return [key for key in keys if key in groups and key in nodes]

    return {key: groups[key] for key in reachable(loaded(keys), lambda key: loaded(nodes[key].needs))}


def _is_compiled(definition: Definition) -> bool:
    return str(type(definition.obj).__module__).startswith("numba.")


def _holds_unmarked_class(replica: Replica, key: str, node: Node) -> bool:
    """Whether this is a loaded group that has functions pickled by value, and a class among its objects."""
    if key not in replica.groups or not isinstance(node.body, Value) or not node.body.holds_functions:
        return False
    return any(parts.is_instance(obj, type) for obj in replica.groups[key].objects)


def _differing(ours: Nodes, theirs: Nodes) -> list[str]:
    """Return the names that two tasks need at different values."""
    common = [key for key in ours.keys() & theirs.keys() if key.startswith((GLOBAL, SLOT))]
    keys = [key for key in common if ours[key].version != theirs[key].version]
    for one, other in ((ours, theirs), (theirs, ours)):  # an attribute that the kernel set between the two calls
        for key in one.keys() - other.keys():
            body = one[key].body
            if isinstance(body, Value) and body.slot and definition_key(body.slot.serial) in other:
                keys.append(key)
    return [_name_of(key, theirs | ours) for key in keys]


def _report_writes(written: set[str], classes: Nodes, replica: Replica, report: Report) -> None:
    """Report the globals and attributes that were written to while other tasks ran, if classes reach them."""

    def holders(key: str) -> list[str]:
        return replica.table.holders_of(key) if key.startswith(GROUP) else []

    keys = [key for key in reachable(written & classes.keys(), holders) if key.startswith((GLOBAL, SLOT))]
    if names := {_name_of(key, classes) for key in keys if key in classes}:
        report(sorted(names))


def _name_of(key: str, nodes: Nodes) -> str:
    """Return a global or an attribute as the user would spell it."""
    body = nodes[key].body
    if not isinstance(body, Value) or body.slot is None:
        return key.removeprefix(GLOBAL)
    owner = nodes[definition_key(body.slot.serial)].body
    assert isinstance(owner, Recipe)
    return owner.name + parts.label_of(body.slot.path, body.slot.step)
