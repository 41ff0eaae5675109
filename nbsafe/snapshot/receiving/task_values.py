"""What the replica does around each task: the one surrounding that belongs to the core."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from nbsafe.hooks import upcalls
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.records import CLUSTER
from nbsafe.snapshot.task import Surrounding, Task, Work

Call = Any  # snapshot/call.py imports this module


class TaskValues(Surrounding):
    def __init__(self, snapshots_with_classes: bytes) -> None:
        self._snapshots = snapshots_with_classes

    def prepare(self) -> None:
        upcalls.begin_task()

    @contextlib.contextmanager
    def around(self, task: Task) -> Iterator[None]:
        if not self._snapshots:
            yield
            return
        from nbsafe.snapshot.receiving.overlapping_tasks import values_of_call

        with values_of_call(self._snapshots, may_wait=getattr(task, "may_wait", True)) as conflicts:
            if conflicts:
                task.tell(_show_conflict, conflicts)
            yield


def _show_conflict(names: list[str]) -> None:
    from nbsafe.diagnostics.model import Diagnostic
    from nbsafe.diagnostics.output import show

    message = f"tasks on one worker's threads need different values of {', '.join(f'`{name}`' for name in names)}"
    note = "threads share a class, so for as long as the tasks overlap, its methods see the values of the latest"
    advice = "pass what changes as an argument, wait for the earlier tasks, or start with `threads_per_worker=1`"
    show(Diagnostic("NB309", message, ", ".join(names), advice, (note,)))


def surrounding_for(call: Call) -> Surrounding:
    """In the kernel, once for each portable call."""
    found = [
        (origin.session, taken.fields())
        for origin, earlier in call.snapshots.items()
        for taken in earlier
        if call.delivery == CLUSTER and any(definition.kind == "class" for definition in taken.definitions)
    ]
    if not found:
        return TaskValues(b"")
    import cloudpickle

    with call:
        return TaskValues(cloudpickle.dumps(found))


def with_residents(call: Call, work: Work) -> object:
    """Give what unpickles to `work`. A library's task may call what the pool's initializer has stored."""
    from nbsafe.snapshot.sending import residents

    code = residents.of(call.route.pool)
    return OnLoad(operator.getitem, (code, work), 1) if code and call.take_values(*code) else work
