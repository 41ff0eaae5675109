"""Follows a map from its first item to its last: shows how far it is, keeps what has finished, and stops it.

An adapter makes a `Sweep` for each map, and uses it as a context manager wherever the user waits for the results:

    with sweep:
        return pool.map(function, items)

The sweep is also one of the call's surroundings, and so hears of each answer. In a worker it becomes `_InWorker`, which
does not start a stopped call's items, and sends back the results of a chunk that failed half way.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot import current
from nbsafe.snapshot.task import Surrounding, Task
from nbsafe.tasks import chunks
from nbsafe.tasks.chunks import STOPPED_TASK, Stopped, chunk_in
from nbsafe.tasks.failures import FailedItems

if TYPE_CHECKING:
    from nbsafe.tasks.calling_cell import StatusLine

_QUIET = 2.0  # seconds before a call shows its progress
_BAR_WIDTH = 20
_GRACE = 1.0  # seconds that a stopped map waits for the first results of its running chunks
_STREAMED_BYTES = 1 << 26  # of results that a lazy map keeps, though the notebook has dropped them


class _Sweeps(ProcessState):
    def __init__(self) -> None:
        self.running: dict[Sweep, None] = {}
        self.failed: Sweep | None = None  # the latest to fail or be stopped
        self.is_unmentioned = False  # it has failed since the last cell ended
        # The latest map whose loop this cell left early, with its results. Only the cell's end tells why it did.
        self.left: tuple[Sweep, dict[int, Sequence[object]]] | None = None


def finished() -> dict[int, Any]:
    """Give the results that had come back when the latest parallel call failed or was stopped, by position.

    That is a `map` of a `Pool` or an executor, or `joblib.Parallel`, with a portable task. They are held until another
    such call fails. To run only the missing items:

        done = nbsafe.finished()
        missing = [i for i in range(len(items)) if i not in done]
    """
    from nbsafe.tasks import mailbox

    stop_if_interrupted(sys.exc_info()[1])
    mailbox.catch_up()
    sweep = _Sweeps.here().failed
    return {} if sweep is None else sweep.results()


class Sweep(Surrounding):
    """One map, in the kernel. It does nothing until a portable task is sent.

        running     from its first portable task. It holds the results that come back, and may show its progress
        failed      an item has failed, or it was stopped. `finished` gives its results, even after it has ended
        ended       its line is cleared. Unless it has failed, its results are dropped

    It ends when its `with` block does, when every item has been answered, or when it is abandoned or stopped.
    """

    def __init__(self, *, is_lazy: bool = False, is_awaited: bool = True) -> None:
        self.total: Callable[[], int | None] = lambda: None  # the number of items, as far as that is known
        self._sent_in_all: int | None = None  # once the last has gone
        self.is_abandoned: Callable[[], bool] = lambda: False  # its pool has ended, and no more answers will come
        self.pool: object = None  # whatever its adapter passes to `stop_maps_of` and `stop_if_interrupted`
        self.is_stopped = False
        self._status: StatusLine | None = None
        self.is_lazy = is_lazy  # the notebook gets the results one by one, and may not keep them
        self.is_awaited = is_awaited  # False if it is meant to go on while other cells run
        self.made_while_handling = id(sys.exc_info()[1])  # a map in an `except` block outlasts that block's interrupt
        self._began, self._name, self._folder = time.monotonic(), "", ""
        self._key = os.urandom(8).hex()
        self._answered = self._shown_done = self._bytes = self._first_task = 0
        self._chunks: dict[int, Sequence[object]] = {}  # results, by the position of the first
        self._chunks_at_failure: dict[int, Sequence[object]] | None = None
        self._has_ended = False

    def begin(self, folder: str, status: StatusLine | None) -> Sweep:
        """Give the sweep the mailbox's folder, and a place to show its progress if that is wanted."""
        self._folder, self._status = folder, status
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _InWorker, (self._stop_file() if self._folder else "",)

    def sent(self, task: Task) -> None:
        """Start to follow the map at its first task, whose function gives the line its name."""
        if not self._name and not self._has_ended:
            self._name, self._first_task = _name_of(chunk_in(task.work).function), task.number
            _Sweeps.here().running[self] = None

    def answered(self, task: Task, succeeded: bool, outcome: object, size: int) -> None:
        """Keep a task's results, or note that the map has failed. A pool's own thread calls this."""
        chunk = chunk_in(task.work)
        results = chunk.results_in(outcome) if succeeded else ()
        if results:
            self.keep(task, results, size)
        else:
            self._fail()
        self._answered += len(chunk)
        self.end_if_over()

    def keep(self, task: Task, results: Sequence[object], size: int) -> None:
        """Hold a task's results until the map ends, or for good if it fails."""
        if task.first is not None and (self._chunks_at_failure is not None or not self._has_ended):
            self._chunks[task.first] = results
            self._bytes += size + 8 * len(results) + 200
        if self.is_lazy and self._bytes > _STREAMED_BYTES:
            self._forget_dropped_results()

    def _forget_dropped_results(self) -> None:
        """Let go of the results that nothing else holds: a loop over `imap` may stream more than fit in memory.

        Each task's results are judged by the reference count of the last one.
        """
        kept = {**self._chunks, -1: [object()]}  # the last shows how many references are this method's own
        references = {first: sys.getrefcount(results[-1]) for first, results in kept.items()}
        self._bytes, own = 0, references[-1]
        for first, results in kept.items():
            if references[first] <= own or results[-1] is None or isinstance(results[-1], int):  # Python shares those
                self._chunks.pop(first, None)

    def results(self) -> dict[int, Any]:
        """Give the results that are held, by their position in the map."""
        kept = sorted({**(self._chunks_at_failure or {}), **self._chunks}.items())
        return {position: result for first, results in kept for position, result in enumerate(results, first)}

    # Ending

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with surviving("ending a map"):
            if isinstance(error, KeyboardInterrupt):
                self.stop()
            elif isinstance(error, Exception):
                self._fail()
                if self._first_task:
                    FailedItems.here().outdated_below = self._first_task
            elif isinstance(error, GeneratorExit):  # by `break`, or by the stop button in the loop's body
                _Sweeps.here().left = self, self._chunks
            self._end()

    def follow(self, results: Iterator[Any]) -> Iterator[Any]:
        """Give the same results, for a library whose map gives a generator."""
        __tracebackhide__ = True
        with self:
            yield from results

    def all_sent(self, count: int | None) -> None:
        """Note that the map has no more items. It ends once these are answered, even if nobody is waiting."""
        self._sent_in_all, self.total = count, lambda: count
        self.end_if_over()

    def end_if_over(self) -> None:
        """End the map if its last item has been answered, or if no more answers can come."""
        if self._answered == self._sent_in_all or self.is_abandoned():
            self._end()

    def _fail(self) -> None:
        """Become the map that `finished` speaks of. The results so far are never dropped, and later ones are added."""
        if self._name and self._chunks_at_failure is None and not self._has_ended:
            self.fail_with(self._chunks)

    def fail_with(self, chunks: dict[int, Sequence[object]]) -> None:
        self._chunks_at_failure, self._chunks = chunks, {}
        sweeps = _Sweeps.here()
        sweeps.failed, sweeps.is_unmentioned = self, True

    def _end(self) -> None:
        from nbsafe.tasks import mailbox

        self._has_ended = True
        _Sweeps.here().running.pop(self, None)
        if self._chunks_at_failure is None:
            self._chunks = {}
        if self._shown_done and self._status is not None:
            with mailbox.OUTPUT_LOCK:
                self._status.show("")

    def stop(self) -> None:
        """Keep every waiting item from starting. Most are in the pool's pipe already, so the workers must be told."""
        self._fail()
        if self._folder:
            with contextlib.suppress(OSError):
                open(self._stop_file(), "wb").close()  # for tasks that have yet to begin
            for pid, position in self._positions().items():
                chunks.ask_to_stop(self._folder, pid, position.task)
        self.is_stopped = True
        self._end()
        self._wait_for_chunks()

    def _wait_for_chunks(self) -> None:
        """Give workers a moment to send the results that they hold. Leaving `with Pool()` is about to kill them."""
        from nbsafe.tasks import mailbox

        deadline = time.monotonic() + _GRACE
        while any(position.item for position in self._positions().values()) and time.monotonic() < deadline:
            time.sleep(0.01)
        mailbox.catch_up()

    def _stop_file(self) -> str:
        return os.path.join(self._folder, f"{self._key}.stop")

    def _positions(self) -> dict[int, chunks.Position]:
        """Give the positions of the workers that are running one of this map's tasks."""
        sent, everyone = FailedItems.here().sent, chunks.read_positions(self._folder).items()
        return {pid: each for pid, each in everyone if self in getattr(sent.get(each.task), "surroundings", ())}

    # Showing progress

    def show(self) -> None:
        """Draw the line. Items in a chunk that is still running count too."""
        elapsed = time.monotonic() - self._began
        if elapsed > _QUIET and self._status is not None:
            done = self._answered + sum(position.item for position in self._positions().values())
            self._shown_done = max(self._shown_done, done + 1)  # it dips while a chunk's results are on their way
            if not self._has_ended:
                self._status.show(_describe(self._name, self._shown_done - 1, self.total(), elapsed))


def show_all() -> None:
    """End each running map that is over, and redraw the others. The mailbox's thread calls this at each tick."""
    for sweep in list(_Sweeps.here().running):
        sweep.end_if_over()
        sweep.show()


def stop_maps_of(pool: object) -> None:
    """Stop the maps of a pool that an exception is ending, as in `with Pool() as pool: pool.map_async(...).get(60)`."""
    for sweep in list(_Sweeps.here().running):
        if sweep.pool is pool:
            sweep.stop()


def stop_if_interrupted(error: BaseException | None, pool: object = None) -> None:
    """Stop the maps that this cell was reading, or those of one pool, if `error` is from the stop button.

    An interrupt in a loop over `imap` passes through no code of nbsafe's. So it is looked for where the notebook deals
    with it: at `pool.join()`, at the end of an executor's `with`, in `finished`, and at the end of the cell.
    """
    for sweep in list(_Sweeps.here().running) if isinstance(error, KeyboardInterrupt) else ():
        if sweep.is_awaited and sweep.made_while_handling != id(error) and (pool is None or pool is sweep.pool):
            sweep.stop()


def end_cell(error: BaseException | None) -> None:
    """Stop the maps that an interrupted cell was reading, and say under a traceback what has been kept."""
    sweeps = _Sweeps.here()
    stop_if_interrupted(error)
    for sweep in list(sweeps.running):
        sweep.end_if_over()
        sweep.is_awaited = False
    left, sweeps.left = sweeps.left, None
    if left is not None and isinstance(error, KeyboardInterrupt) and not sweeps.is_unmentioned:
        sweep, results = left
        sweep.fail_with(results)
        sweep.stop()
    is_news, sweeps.is_unmentioned = sweeps.is_unmentioned, False
    if is_news and error is not None and (count := len(finished())):
        items, them = ("1 item", "its result") if count == 1 else (f"{count:,} items", "their results")
        print(f"{items} had finished. `import nbsafe; nbsafe.finished()` gives {them}, by position.")


def _describe(name: str, done: int, total: int | None, elapsed: float) -> str:
    """Write the line of progress. It has a bar only if the number of items is known."""
    if not total or done > total:
        return f"{name}  {done:,} done  {_clock(elapsed)} so far"
    filled = _BAR_WIDTH * done // total
    left = f", about {_clock(elapsed * (total - done) / done)} left" if done else ""
    return f"{name}  {'█' * filled}{'░' * (_BAR_WIDTH - filled)}  {done:,} of {total:,}  {_clock(elapsed)} so far{left}"


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}:{seconds:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _name_of(function: Any) -> str:
    while type(function) is functools.partial:
        function = function.func
    with contextlib.suppress(Exception):
        return str(function.__name__)
    return type(function).__name__


class _InWorker(Surrounding):
    """A sweep, as a worker has it. It refuses a stopped map's task, and sends back a failed chunk's first results.

    It comes after `Failures` in the list, which has made the task's work a `Chunk`.
    """

    def __init__(self, stop_file: str) -> None:
        self._stop_file = stop_file

    @contextlib.contextmanager
    def around(self, task: Task) -> Iterator[None]:
        chunk = chunk_in(task.work)
        if os.path.exists(self._stop_file):
            chunk.position[STOPPED_TASK], task.error = task.number, Stopped()
        yield
        if 0 < len(chunk.results) < len(chunk):
            import cloudpickle

            # If they cannot be pickled, they could not have come back in any case.
            with contextlib.suppress(Exception), current.pickling(message=()):
                task.tell(_hear_of_results, task.number, cloudpickle.dumps(chunk.results))


def _hear_of_results(number: int, data: bytes) -> None:
    """In the kernel: give a sweep the results that a chunk had before it failed. The pool brings only the exception."""
    task = FailedItems.here().sent.get(number)
    for sweep in task.surroundings if task else ():
        if isinstance(sweep, Sweep) and task is not None:
            with contextlib.suppress(Exception):
                sweep.keep(task, pickle.loads(data), len(data))
