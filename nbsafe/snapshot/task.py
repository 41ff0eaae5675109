"""The task: what a library is handed in place of the user's function and arguments. It exists in both processes.

    kernel                                          worker
    Task(work, call)
      pickled by the library, in three steps:         loaded, in the same three:
      1. the call becomes the current one             1. each surrounding prepares
      2. the work; tags add the call's snapshots      2. tags bring the replica up to date
      3. the surroundings, as they then stand         3. Task(work), with its surroundings
                                                    task(): enters each surrounding, and runs the work

Settings, output, failures and progress are all surroundings. They live in `nbsafe.tasks`, and this module knows none
of them. Every worker imports it, so it imports little.
"""

from __future__ import annotations

import functools
import operator
import pickle
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from nbsafe.hooks.faults import log_fault
from nbsafe.snapshot import current

Work = tuple[Any, Any, Any]  # a function, its arguments and its keywords


class Surrounding:
    """Something that is done around each task of a call. A subclass overrides the steps that it needs.

    It is pickled once for the call, and a worker uses one copy for all those tasks.
    """

    def sent(self, task: Task) -> None:
        """In the kernel, as the task goes."""

    def answered(self, task: Task, succeeded: bool, outcome: object, size: int) -> None:
        """In the kernel, when a pool has the task's result or exception. `size` is that of its pickle."""

    def prepare(self) -> None:
        """In a pool's worker, before the task's code is loaded."""

    def around(self, task: Task) -> AbstractContextManager[None] | None:
        """In the worker, while the task runs. It may replace `task.work`, or set `task.error` to keep it from running.

        The task's exception is not raised through it: look at `task.error` on the way out. That spares exceptions
        such as frozen dataclasses, whose `__traceback__` `contextlib` would try to set.
        """
        return None


class Task:
    """A function with its arguments, and what surrounds it. Call it with no arguments.

    The kernel's copy refers to its call, and is what the library pickles. The worker's copy has no call. While that
    runs, `result` and `error` hold its outcome, where the surroundings can read or replace it.
    """

    result: Any = None
    error: BaseException | None = None
    may_wait = False  # for another task, in a worker that runs several at once
    _entered: list[AbstractContextManager[None]]

    def __init__(
        self, work: Work, surroundings: Sequence[Surrounding] = (), number: int = 0, first: int | None = None
    ) -> None:
        self.work, self.surroundings = work, surroundings
        self.number = number  # no other task of the kernel's has it
        self.first = first  # in a `map`, the position of this task's first item

    # In the worker

    def __call__(self) -> Any:
        __tracebackhide__ = True
        with self:
            function, args, kwargs = self.work
            try:
                self.result = None if self.error is not None else function(*args, **kwargs)
            except BaseException as error:
                self.error = error
        if self.error is not None:
            raise self.take_error()
        return self.result

    def __enter__(self) -> None:
        """Enter every surrounding. A fault in one does not fail the task."""
        self._entered = []
        for surrounding in self.surroundings:
            try:
                if (context := surrounding.around(self)) is not None:
                    context.__enter__()
                    self._entered.append(context)
            except Exception:
                log_fault("preparing for a task")
            except BaseException as interrupt:
                self.error = interrupt
                return

    def __exit__(self, *error: object) -> None:
        """Leave the surroundings, last first. An interrupt in one becomes the task's error, and this goes on."""
        while self._entered:
            try:
                self._entered.pop().__exit__(None, None, None)
            except Exception:
                log_fault("tidying up after a task")
            except BaseException as interrupt:
                self.error = interrupt

    def take_error(self) -> BaseException:
        """Give the task's exception, with no frame of nbsafe's at the top of its traceback, and forget it."""
        error, self.error = self.error, None
        assert error is not None
        traceback = error.__traceback__
        while traceback is not None and str(traceback.tb_frame.f_globals.get("__name__")).startswith("nbsafe."):
            traceback = traceback.tb_next
        return BaseException.with_traceback(error, traceback)

    def tell(self, function: Callable[..., object], *args: object) -> bool:
        """Have the kernel call an importable function, ahead of the task's result. False if it cannot be reached.

        The surrounding in `tasks/messages.py` replaces this method with one that can reach it.
        """
        return False

    # In the kernel

    def of_call(self, call: Any, pickled_work: object, own_surroundings: Sequence[Surrounding]) -> Task:
        """Make the task ready to be pickled, and return it. `pickled_work` unpickles to the work."""
        self.call, self.pickled_work, self._own_surroundings = call, pickled_work, own_surroundings
        self._take_surroundings()
        return self

    def _take_surroundings(self) -> None:
        """Get the call's surroundings, and tell each that this task is going."""
        self._was_portable = self.call.is_portable
        self.surroundings, self.pickled_surroundings = self.call.surroundings()
        for surrounding in self.surroundings:
            surrounding.sent(self)

    @staticmethod
    def for_kernel(work: Work) -> Work:
        """Give one of the task's items in a form that the kernel can run.

        This one changes nothing. An adapter whose library wraps its items has its own.
        """
        return work

    def answered(self, succeeded: bool, outcome: object, size: int) -> None:
        """Tell each surrounding that the pool has this task's result or exception. A pool's adapter calls this."""
        for surrounding in self.surroundings:
            surrounding.answered(self, succeeded, outcome, size)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as `(first, work, last)[2]`.

        Pickle writes and loads a tuple's members in order, so that gives a step before the work and one after it.
        """
        first = _WithinCall(self)
        return operator.getitem, ((first, self.pickled_work, _Last(self, first)), 2)

    def reduce_last(self) -> tuple[Any, ...]:
        """Give the step that builds the worker's `Task`. The work is in the pickler's memo, so it is written once."""
        if self.call.is_portable != self._was_portable:  # the pickler has met portable code that the search passed over
            self._take_surroundings()
        return _load, (self.pickled_work, self.pickled_surroundings, self._own_surroundings, self.number, self.first)

    def __repr__(self) -> str:
        return repr(self.work[0])


class _WithinCall:
    """The first step of a task's pickle, which makes its call the current one.

    No adapter could do that with a `with` block: a pool pickles on its own thread, long after the adapter has returned.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self._block: current.pickling | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        self._block = current.pickling(call=self._task.call)
        self._block.__enter__()
        return _prepare, (self._task.pickled_surroundings,)

    def end(self) -> None:
        """Stop the call being the current one. A second call does nothing."""
        block, self._block = self._block, None  # a message's purpose refers to the pickler, whose memo refers to this
        if block and current.purpose() is block.purpose:  # else a block further out has ended, and this one with it
            block.__exit__()

    # If the work cannot be pickled, the last step is never reached. The thread's next pickle may be the user's file.
    # A traceback can keep a pickler alive, so an adapter whose library pickles on the user's thread adds `with call:`.
    __del__ = end


class _Last:
    """The last step of a task's pickle."""

    def __init__(self, task: Task, block: _WithinCall) -> None:
        self._task, self._block = task, block

    def __reduce__(self) -> tuple[Any, ...]:
        self._block.end()
        return self._task.reduce_last()


@functools.lru_cache(maxsize=2)
def load_surroundings(data: bytes) -> Sequence[Surrounding]:
    """Load a call's surroundings. All its tasks get the same objects."""
    surroundings: Sequence[Surrounding] = pickle.loads(data)
    return surroundings


def _prepare(pickled_surroundings: bytes) -> None:
    """In a worker: the first step of loading a task. It comes before the work, and so before the work's imports."""
    for surrounding in load_surroundings(pickled_surroundings):
        try:
            surrounding.prepare()
        except Exception:
            log_fault("preparing for a task")


def _load(work: Work, pickled_surroundings: bytes, own: Sequence[Surrounding], number: int, first: int | None) -> Task:
    """In a worker: the last step of loading a task. The call's surroundings come before the task's own."""
    return Task(work, [*load_surroundings(pickled_surroundings), *own], number, first)
