"""Makes a task's writes to globals last just as long as they do unmarked, which depends on the library.

    library                                unmarked, a task's writes        so the worker
    multiprocessing, concurrent.futures    stay in the worker               leaves them
    joblib, loky                           go with its copy of the globals  undoes them before the next; see `writes`
    Dask                                   the same, on several threads     gives it a replica to itself; see `threads`

The pickler decides, not the library (`Route.copies_globals`): joblib's "multiprocessing" backend is in the first row.

This is done by a *surrounding*: an object that goes with each task, and has steps that run around it. See
`snapshot/task.py`. The kernel makes it; workers use it.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from nbsafe.on_load import OnLoad
from nbsafe.snapshot import current
from nbsafe.snapshot.receiving.process import state
from nbsafe.snapshot.records import CLUSTER, Snapshot
from nbsafe.snapshot.task import Surrounding, Work


def surrounding_for(call: Any) -> Surrounding:
    """Make the surrounding for a `Call` that holds portable code."""
    if call.delivery != CLUSTER:
        return PoolValues(copies_globals=call.route.copies_globals)
    with_classes = [
        (origin.session, taken.fields())
        for origin, earlier in call.snapshots.items()
        for taken in earlier
        if any(definition.kind == "class" for definition in taken.definitions)
    ]
    return ThreadValues(pickle.dumps(with_classes, 5))


class PoolValues(Surrounding):
    """The surrounding for a worker that runs one task at a time. It clears up after the task before."""

    def __init__(self, *, copies_globals: bool) -> None:
        self._copies_globals = copies_globals

    def prepare(self) -> None:
        begin_task(self._copies_globals)

    def around(self, task: Any) -> contextlib.AbstractContextManager[None] | None:
        context, state.around_task = state.around_task, None
        return context


def begin_task(copies_globals: bool) -> None:
    """Undo what the last task wrote that must not last. Run in a pool's worker, before a task is loaded.

    Only now is the last one over: its result has been pickled, and may have held the objects that it changed. Before
    the first task, this notes what the pool's initializer did, which must last.
    """
    with state.lock:
        is_first, state.has_had_a_task, state.copies_globals = not state.has_had_a_task, True, copies_globals
        state.around_task = None  # in case the last one could not be loaded
        while state.after_task:
            state.after_task.pop()()
        for replica in state.main_replicas():
            if is_first:
                replica.note_initializers_names()
            if replica.writes is not None:
                replica.writes.undo()
            elif copies_globals:
                from nbsafe.snapshot.receiving import writes  # workers of other pools are spared its imports

                writes.of(replica).keep_initializers_work()


def dumps_as_task(dumps: Callable[[object], bytes], obj: object) -> bytes:
    """Pickle one task of Dask's multiprocessing scheduler, so that loading it calls `begin_task` first.

    That scheduler puts several of its tasks in one of the pool's, and each must start from the kernel's values. Its
    workers pickle their results with the same function, and those are pickled as they are.
    """
    is_task = current.purpose().call is not None
    return dumps(OnLoad(operator.getitem, (OnLoad(begin_task, True), obj), 1) if is_task else obj)


class ThreadValues(Surrounding):
    """The surrounding for a Dask worker. It runs each task inside a `threads.Turn`.

    It holds the call's snapshots that have classes, since an instance does not say which one it came with.
    """

    def __init__(self, pickled_snapshots: bytes) -> None:
        self._pickled_snapshots = pickled_snapshots

    @functools.cached_property
    def _snapshots(self) -> list[tuple[str, Snapshot]]:
        return [(session, Snapshot(*fields)) for session, fields in pickle.loads(self._pickled_snapshots)]

    @contextlib.contextmanager
    def around(self, task: Any) -> Iterator[None]:
        from nbsafe.snapshot.receiving.threads import Turn  # only Dask's workers need it

        if not task.number:  # the method of an actor, whose state is meant to last
            yield
            return
        function, args, kwargs = task.work
        # Dask's task object holds the task's own arguments. Beside it are other tasks' results, which may be large.
        own: Work = (function, (), {}) if hasattr(function, "dependencies") else task.work
        turn = Turn(own, self._snapshots, may_wait=task.may_wait, report=functools.partial(task.tell, _show_conflict))
        with contextlib.ExitStack() as exits:
            try:
                swapped = exits.enter_context(turn).work
                task.work = swapped if own is task.work else (swapped[0], args, kwargs)
            except Exception as error:  # run as it is, it would share its globals
                task.error = error
            yield
            task.result = turn.detach(task.result)


def _show_conflict(names: list[str]) -> None:
    """Run in the kernel, when a worker tells of values that overlapping tasks had to share."""
    from nbsafe.diagnostics.model import Diagnostic
    from nbsafe.diagnostics.output import show

    message = f"tasks on one worker's threads need different values of {', '.join(f'`{name}`' for name in names)}"
    note = "threads share a class, so while tasks overlap, its methods see one set of globals and attributes"
    advice = "pass what changes as an argument, wait for the earlier tasks, or start with `threads_per_worker=1`"
    show(Diagnostic("NB309", message, ", ".join(names), advice, (note,)))
