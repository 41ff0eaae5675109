"""In any process that loads a pickle: finds or makes the definition that a task, a message or a result names.

A portable object's `__module__` is a *tag*, which pickles as a call; see `pickling/entry_points.py`. That call ends up
here, with a reference to the definition and usually a snapshot. The question is which namespace they belong to.

    the pickle is                            it goes to
    a result, back in its own kernel         the notebook's own definition; the snapshot is ignored
    a pool's task                            the main replica, which is changed in place
    a class, however it came                 the main replica, as a class exists once in a process
    a function that may be called later      a view of the branch, which keeps its values and borrows classes
    cloudpickle's, and not a task            see `opening`

The *main replica* is this process's copy of the notebook. The *branch* is a second one, which starts a new dict of
globals, a *view*, whenever a value changes; see `holdings`.
"""

from __future__ import annotations

import sys
import threading
from types import ModuleType
from typing import Any, NoReturn

from nbsafe.definitions import modules, registry
from nbsafe.definitions.registry import Definition
from nbsafe.errors import NotPortableError
from nbsafe.snapshot import records
from nbsafe.snapshot.files.large import LargeBytes, instances_of
from nbsafe.snapshot.pickling import entry_points
from nbsafe.snapshot.pickling.shared_globals import RelayedNamespace
from nbsafe.snapshot.placeholder import BrokenNamespace, broken_class
from nbsafe.snapshot.receiving import main_module, opening
from nbsafe.snapshot.receiving.process import state
from nbsafe.snapshot.receiving.replica import Replica
from nbsafe.snapshot.receiving.restoration import Lender, raise_if_failed
from nbsafe.snapshot.records import CLUSTER, FORWARDED, MESSAGE, TASKS, Recipe, Reference, Snapshot


def find_definition(target: Reference, snapshot: Snapshot | None, load: set[int] | None) -> object:
    """Return the `Definition` that a reference names, or else an object that stands in for the function or class.

    There are two kinds of stand-in. A Dask task's function that is loaded in its own kernel is a `RelayedFunction`.
    What a task needs and cannot be made is a broken function or class, which raises when it is used. Outside a task,
    the error is raised at once.
    """
    if snapshot is None:
        return _in_this_kernel(target) or _already_here(target)
    if snapshot.delivery == records.PLAIN:
        return opening.open_definition(target, snapshot, load)
    try:
        own = _in_this_kernel(target)
        if own is None:
            return _replicate(target, snapshot)
        if snapshot.delivery == CLUSTER and not target.is_class:
            return RelayedFunction(target, snapshot, own.parts[target.path])
        return own
    except Exception as error:
        if snapshot.delivery not in TASKS:
            raise
        problem = _explain(error)  # raised while unpickling, it would kill the worker and hang the pool
        return broken_class(target.name, problem) if target.is_class else BrokenFunction(target, snapshot, problem)
    finally:
        _release_files(snapshot)


def find_namespace(session: str, snapshot: Snapshot | None) -> dict[str, Any]:
    """Return the globals for a function that came by value: a lambda, or one from an unmarked cell.

    They are the notebook's own in its kernel, and a replica's elsewhere. On the way to a Dask worker they are a
    `RelayedNamespace`, which keeps the snapshot. If a task's cannot be made, they are a `BrokenNamespace`.
    """
    kernel = registry.kernel_of(session)
    if snapshot is None:
        with state.lock:
            return kernel.namespace if kernel else main_replica(session).view
    try:
        if snapshot.delivery == CLUSTER and (kernel or not instances_of("Worker")):
            state.prepare()
            return RelayedNamespace(session, snapshot, lambda: _namespace_for(session, snapshot))
        return kernel.namespace if kernel else _namespace_for(session, snapshot)
    except Exception as error:
        if snapshot.delivery not in TASKS:
            raise
        return BrokenNamespace(_explain(error))
    finally:
        _release_files(snapshot)


def _namespace_for(session: str, snapshot: Snapshot) -> dict[str, Any]:
    with state.lock:
        return _receive(session, snapshot, "", is_class=False).view


def _in_this_kernel(target: Reference) -> Definition | None:
    """Return the notebook's own definition, if this is its kernel. A result never alters the notebook.

    None means that a replica must supply it: this is another process, or the notebook has no such definition any more.
    """
    kernel = registry.kernel_of(target.session)
    if kernel is None:
        return None
    if own := kernel.definitions.get(target.serial):
        return own
    replica = registry.replicas.get(target.session)
    if replica is not None and target.serial in replica.definitions:
        return None
    # The same cell has run again since: it is the notebook's class, as it would be unmarked.
    present, _ = modules.published(target.module, target.name) or (None, None)
    if present is not None and present.owner is kernel and present.is_current and target.path in present.parts:
        return present
    return None


def _already_here(target: Reference) -> Definition:
    """Return a definition that came with no snapshot, since its reader was expected to have it."""
    session = target.session
    owners = (
        opening.replica_named(session),
        registry.replicas.get(session),
        state.branches.get(session),
        registry.origins.get(session),  # inherited by fork
    )
    for owner in filter(None, owners):
        if definition := owner.definitions.get(target.serial):
            return definition
    raise NotPortableError(
        f"this process does not have that `{target.name}`: it has been redefined since, or no task here has used it"
    )


def _replicate(target: Reference, snapshot: Snapshot) -> Definition:
    """Have the right replica catch up with the snapshot, and return its definition for this reference."""
    with state.lock:
        opened = opening.replica_named(target.session)
        if opened is not None and (own := opened.definitions.get(target.serial)):
            return own  # this process opened it from a file, and it is back from a worker
        replica = _receive(target.session, snapshot, records.definition_key(target.serial), is_class=target.is_class)
        return replica.definitions.get(target.serial) or _already_here(target)


def _receive(session: str, snapshot: Snapshot, key: str, *, is_class: bool) -> Replica:
    """Give a snapshot to the replica that it belongs in, and return that. Raise if the node `key` cannot be made."""
    replica, delivery = main_replica(session), snapshot.delivery
    replica.is_on_cluster |= delivery == CLUSTER
    if not replica.in_place:  # in a kernel
        failures = replica.receive(snapshot, keep_newer=is_class, lender=_classes_of(registry.kernel_of(session)))
    elif delivery in records.IN_PLACE:
        failures = receive_task(replica, snapshot)
    elif is_class or _may_run_in_place(replica, snapshot):
        failures = replica.receive(snapshot, keep_newer=True, keep_all=replica.is_busy)
    else:
        # It may be called much later. Its classes go to the main replica, and the rest to a view of the branch.
        main, replica = replica, state.branches.get(session) or state.branches.setdefault(session, replica.branch())
        replica.is_on_cluster = main.is_on_cluster
        must_stay = main.is_busy or (main.runs_tasks and not main.is_on_cluster)
        raise_if_failed(main.receive(snapshot, keep_newer=True, keep_all=must_stay, classes_only=True), key)
        failures = replica.receive(snapshot, lender=_classes_of(main))
        if delivery == FORWARDED and instances_of("Worker"):  # no task brings it, so it is for `client.run`
            _writes_of(replica).watch(replica.nodes_of(snapshot))
    if delivery in TASKS:
        main_module.show(replica.namespace, as_attributes=False)
    raise_if_failed(failures, key)
    return replica


def receive_task(replica: Replica, snapshot: Snapshot, wanted: frozenset[str] = frozenset()) -> dict[str, str]:
    """Catch up with a pool's task, and note the state from which it starts if its writes are not to last."""
    replica.runs_tasks = True
    failures = replica.receive(snapshot, wanted=wanted)
    if state.copies_globals:
        _writes_of(replica).watch(replica.nodes_of(snapshot))
    return failures


def _writes_of(replica: Replica) -> Any:
    from nbsafe.snapshot.receiving import writes  # most pools' workers are spared its imports

    return writes.of(replica)


def _may_run_in_place(main: Replica, snapshot: Snapshot) -> bool:
    """Whether a function that is not a task may share the namespace of this worker's tasks.

    Messages may be read in any order, and called much later. One with other values must not change the others'.
    """
    if not main.runs_tasks or main.is_on_cluster:
        return False
    return snapshot.delivery != MESSAGE or main.agrees_with(main.nodes_of(snapshot))


def _classes_of(owner: registry.Owner | None) -> Lender:
    """Make a lender that offers the classes and set-up cells of `owner`, and nothing else.

    A second namespace in one process shares the classes of the first, and does not run its set-up cells again.
    """

    def lend(recipe: Recipe) -> Definition | None:
        return owner.definitions.get(recipe.serial) if owner and recipe.kind in ("class", "setup") else None

    return lend


def main_replica(session: str) -> Replica:
    """Return this process's main replica of a notebook, making it if need be.

    In a forked worker it takes over the namespace that was inherited. In a spawned one it starts empty.
    """
    replica = registry.replicas.get(session)
    if isinstance(replica, Replica):
        return replica
    state.prepare()
    parent = None if registry.kernel_of(session) else registry.origins.get(session) or opening.replica_named(session)
    if parent is None:
        # In a kernel the generated modules belong to the notebook, and the notebook's own classes stay as they are.
        replica = Replica(session, in_place=not registry.kernels())
    else:
        replica = Replica(session, in_place=True, namespace=parent.namespace)
        replica.notebook = parent.notebook
        replica.adopt_from(parent)
    registry.replicas[session] = replica
    return replica


def _release_files(snapshot: Snapshot) -> None:
    """Let go of the temporary files that hold a message's large pickles, once it has been read."""
    if snapshot.delivery in (MESSAGE, FORWARDED):
        for each in (snapshot.table, *snapshot.large):
            if isinstance(each, LargeBytes):
                each.release()


def _explain(error: Exception) -> str:
    if isinstance(error, NotPortableError):
        return str(error)
    import traceback  # it would slow every worker's start

    return "the notebook's code could not be loaded in this process:\n" + "".join(traceback.format_exception(error))


class _StandIn:
    """Stands in for a portable function, and is pickled again just as it came.

    Dask's scheduler unpickles each task, and pickles it again for a worker, perhaps much later.
    """

    def __init__(self, target: Reference, snapshot: Snapshot) -> None:
        self._target, self._snapshot = target, snapshot
        self.__name__ = self.__qualname__ = target.name

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return entry_points.restore_object, (records.FORMAT, tuple(self._target), tuple(self._snapshot))


class BrokenFunction(_StandIn):
    """A function that could not be made here. It may yet work on a worker, if this is only the scheduler."""

    def __init__(self, target: Reference, snapshot: Snapshot, problem: str) -> None:
        super().__init__(target, snapshot)
        self._problem = problem

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotPortableError(self._problem)


class RelayedFunction(_StandIn):
    """A task's function on a local cluster's scheduler. That runs in the kernel, whose values will have moved on."""

    def __init__(self, target: Reference, snapshot: Snapshot, own: object) -> None:
        super().__init__(target, snapshot)
        self.__wrapped__ = own  # for its signature and attributes

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """The scheduler may try a function, to learn what it returns."""
        return _replicate(self._target, self._snapshot).parts[self._target.path](*args, **kwargs)


# Pickle wants a module's name from the tag, and then looks the object up in that module. A stand-in is in none.


class _Steps:
    """Answers each step of a qualified name such as `Outer.method`, and gives the object at the last."""

    def __init__(self, obj: object, remaining: int) -> None:
        self._next = _Steps(obj, remaining - 1) if remaining else obj

    def __getattribute__(self, name: str) -> object:
        return object.__getattribute__(self, "_next")


class _Handover(ModuleType):
    """A module that gives the next name asked of it the object that `hand_over` left for this thread."""

    local = threading.local()

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or "steps" not in vars(self.local):
            raise AttributeError(name)
        return getattr(vars(self.local).pop("steps"), name)


_HANDOVER = sys.modules[f"{__name__}_handover"] = _Handover(f"{__name__}_handover")


def hand_over(obj: object, target: Reference) -> str:
    """Return the name of a module in which this thread's unpickler will find `obj`, once.

    Pickle imports the module that the tag's call names, and gets the qualified name from it, a step at a time. That
    follows at once on the same thread, so one object for each thread is enough.
    """
    _HANDOVER.local.steps = _Steps(obj, target.depth)
    return _HANDOVER.__name__
