"""Where a pickle calls in. Saved files name the `restore_` functions, so they keep their names and arguments."""

from __future__ import annotations

import importlib
import os
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nbsafe.definitions import lookups, modules
from nbsafe.definitions.registry import Definition
from nbsafe.runtime.patches import Patches
from nbsafe.wire.errors import NotPortableError
from nbsafe.wire.placeholder import BrokenNamespace, Placeholder, broken_class
from nbsafe.wire.records import (
    CLUSTER,
    EVERY_TASK,
    FORWARDED,
    GLOBAL,
    PLAIN,
    POOL,
    Cargo,
    Recipe,
    Reference,
    definition_key,
    require_known_format,
)

if TYPE_CHECKING:
    from nbsafe.receiving.replica import Replica
    from nbsafe.sending.origin import Origin

origins: dict[str, Origin] = {}
replicas: dict[str, Replica] = {}
on_older_class: list[Callable[[str], None]] = []
_last_task: dict[bytes, object] = {}
_locks: dict[int, threading.RLock] = {}


def lock() -> threading.RLock:
    """One for each process, so that a fork never inherits it held."""
    return _locks.get(os.getpid()) or _locks.setdefault(os.getpid(), threading.RLock())


def restore_name(version: int, reference: tuple[Any, ...], cargo: tuple[Any, ...] | None) -> str:
    """The name of a module in which pickle will find the object."""
    require_known_format(version)
    target = Reference(*reference)
    found = _resolve(target, Cargo(*cargo) if cargo else None)
    if isinstance(found, Definition):
        lookups.expect_lookup_by_unpickler(found)
        return found.module_of(target.path)
    from nbsafe.receiving.stand_ins import hand_over

    return hand_over(found, target)


def restore_object(version: int, reference: tuple[Any, ...], cargo: tuple[Any, ...] | None) -> object:
    require_known_format(version)
    target = Reference(*reference)
    found = _resolve(target, Cargo(*cargo) if cargo else None)
    return found.parts[target.path] if isinstance(found, Definition) else found


def restore_namespace(version: int, session: str, cargo: tuple[Any, ...] | None) -> dict[str, Any]:
    """The globals of a function that goes by value."""
    require_known_format(version)
    if origin := kernel_of(session):
        return origin.namespace
    received = Cargo(*cargo) if cargo else None
    try:
        with lock():
            replica = _replica_of(session, received)
            if received:
                _raise_if_failed(replica.receive(received, keep_newer=replica.in_place and received.route != POOL), "")
            return replica.view
    except Exception as error:
        if received is None or received.route not in (POOL, CLUSTER):
            raise
        return BrokenNamespace(_explain(error))


def restore_global(version: int, session: str, cargo: tuple[Any, ...], name: str, position: int = -1) -> object:
    """An argument that is also a global of its task, or a member of one."""
    value = restore_namespace(version, session, cargo)[name]
    if session in replicas:
        replicas[session].lent.add(GLOBAL + name)
    return value if position < 0 or type(value) is Placeholder else members_of(value)[position]


def members_of(value: Any) -> Sequence[object]:
    return [*value, *value.values()] if type(value) is dict else value if type(value) in (list, tuple) else ()


def load_task(data: bytes) -> object:
    """The task of a `map`, which need not be loaded again unless something else has arrived in between."""
    task = _last_task.get(data)
    if task is None:
        begin_task()
        task = pickle.loads(data)[0]
        _last_task.clear()
        _last_task[data] = task
    return task


def begin_task() -> None:
    for replica in replicas.values():
        if replica.lent:
            replica.take_back_lent()


def _resolve(target: Reference, cargo: Cargo | None) -> object:
    """The definition, or else an object that stands in for it."""
    own = _in_this_kernel(target, cargo)
    if own is None:
        try:
            return replicate(target, cargo)
        except Exception as error:
            if cargo is None or cargo.route not in (POOL, CLUSTER):
                raise
            problem = _explain(error)  # raised while unpickling, it would kill the worker and hang the pool
    elif cargo is None or cargo.route != CLUSTER or target.is_class:
        return own
    from nbsafe.receiving.stand_ins import BrokenFunction, Relay

    if own is not None:
        return Relay(own, target, cargo)
    return broken_class(target.name, problem) if target.is_class else BrokenFunction(problem, target, cargo)


def _in_this_kernel(target: Reference, cargo: Cargo | None) -> Definition | None:
    if not origins:
        return None
    origin = kernel_of(target.session)
    own = origin.definitions.get(target.serial) if origin else None
    is_saved = cargo is not None and cargo.route == PLAIN and target.is_current
    if own is not None and (not is_saved or own.is_current):
        return own
    if own is None and target.session in replicas and target.serial in replicas[target.session].definitions:
        return None  # another part of the file has needed its own copy, and the parts must agree
    # The same cell has run again since, perhaps after a restart: it is the notebook's class, as it would be unmarked.
    found = modules.published(target.module, target.name)
    if found and target.path in found[0].parts and found[0].is_current and kernel_of(found[0].owner.session):
        return found[0]
    if cargo is not None and is_saved and target.is_class:
        from nbsafe.sending.same_class import twin_of

        for kernel in filter(None, map(kernel_of, origins)):
            if twin := twin_of(target, cargo, kernel):
                return twin
            for report in on_older_class if isinstance(kernel.namespace.get(target.name), type) else ():
                report(target.name)
    return own


def replicate(target: Reference, cargo: Cargo | None) -> Definition:
    with lock():
        replica = _replica_of(target.session, cargo)
        if cargo is not None:
            # A result or a file may be older than the last task, and must not take the worker back in time.
            keep_newer = cargo.route != POOL and (replica.in_place or (cargo.route == FORWARDED and target.is_class))
            _raise_if_failed(replica.receive(cargo, keep_newer=keep_newer), definition_key(target.serial))
        definition = replica.definitions.get(target.serial)
    if definition is None and target.session in origins:
        definition = origins[target.session].definitions.get(target.serial)
    if definition is None:
        raise NotPortableError(
            f"this process does not have that `{target.name}`: it has been redefined since, or no task here has used it"
        )
    return definition


def _raise_if_failed(failures: dict[str, str], key: str) -> None:
    if problem := failures.get(EVERY_TASK) or failures.get(key):
        raise NotPortableError(problem)


def _explain(error: Exception) -> str:
    if isinstance(error, NotPortableError):
        return str(error)
    import traceback

    return "the notebook's code could not be loaded in this process:\n" + "".join(traceback.format_exception(error))


def kernel_of(session: str) -> Origin | None:
    origin = origins.get(session)
    return origin if origin is not None and origin.pid == os.getpid() else None


def kernels_own(replica: Replica, recipe: Recipe) -> Definition | None:
    """A replica inside the kernel shares the notebook's classes, and does not run its set-up cells again."""
    origin = kernel_of(replica.session)
    return origin.definitions.get(recipe.serial) if origin and recipe.kind in ("class", "setup") else None


def _replica_of(session: str, cargo: Cargo | None) -> Replica:
    _last_task.clear()
    if session not in replicas:
        from nbsafe.receiving.forked import Inheritance
        from nbsafe.receiving.replica import Replica

        if not replicas and not origins:
            _prepare_process()
        is_fork = session in origins and kernel_of(session) is None
        in_place = is_fork or (cargo is not None and cargo.route == POOL and session not in origins)
        inheritance = Inheritance(origins[session]) if is_fork else None
        replicas[session] = Replica(session, in_place=in_place, inheritance=inheritance)
    return replicas[session]


def _prepare_process() -> None:
    """Lets this process send portable things onward or back. These hooks stay for as long as it lives."""
    from nbsafe.pickling import by_value, class_tracking
    from nbsafe.sending import saving

    patches = Patches()
    patches.when_imported("numba", lambda _: importlib.import_module("nbsafe.compiled").install(patches))
    for name in ("multiprocessing.reduction", "multiprocess.reduction"):
        patches.when_imported(name, lambda found: by_value.extend(patches, found.ForkingPickler))
    class_tracking.share_with_joblib(patches)
    saving.flush_at_exit()
