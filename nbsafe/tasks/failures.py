"""Says which item of a call failed, and keeps it so that `%portable debug` can run it again in the kernel.

In the worker, `Failures` sees the task's exception. It tells the kernel the item's position, and adds one sentence to
the traceback. The exception itself is left as the task raised it. If the worker dies instead, the kernel finds the item
in the worker's file of positions.
"""

from __future__ import annotations

import contextlib
import math
import pickle
import re
import signal
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType, FunctionType, TracebackType
from typing import NamedTuple

from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.task import Surrounding, Task, Work
from nbsafe.tasks import chunks
from nbsafe.tasks.chunks import ITEM, TASK, Chunk, Stopped, chunk_in

SENTENCE_FILE = "<failed task>"  # the file name of the frame that carries the sentence through a pool
_KEPT = 20  # of one cell's first failures, and as many of its last; each holds an item's arguments


class Failures(Surrounding):
    """Runs a task's items one by one, so that it is known which one is running."""

    def __init__(self, call: str, cell: int, folder: str) -> None:
        self.call, self.cell = call, cell
        self._folder = folder  # for the file of positions

    def sent(self, task: Task) -> None:
        FailedItems.here().sent[task.number] = task

    @contextlib.contextmanager
    def around(self, task: Task) -> Iterator[None]:
        """Make the task's work a `Chunk` that shows its position to the kernel, and report the item that fails."""
        chunk = chunk_in(task.work)
        task.work = chunk, (), {}
        if self._folder and (shared := chunks.position_of_this_worker(self._folder)) is not None:
            chunk.position = shared
        chunk.position[ITEM], chunk.position[TASK] = 0, task.number
        yield
        if not isinstance(task.error, SystemExit):  # of which a `Pool`'s worker is about to die
            chunk.position[TASK] = -1
        if isinstance(task.error, Exception | SystemExit) and not isinstance(task.error, Stopped):
            task.error = under_frame_named(self.report(task, chunk), task.take_error())
        else:
            self.report_if_returned(task, chunk)

    def report(self, task: Task, chunk: Chunk, pickled_item: bytes = b"") -> str:
        """Tell the kernel of the failure, and give the sentence for the traceback.

        The item that failed is the first with no result. `pickled_item` is for one that the kernel does not have.
        """
        index = min(len(chunk.results), len(chunk) - 1)
        item = None if task.first is None else task.first + index
        task.tell(_hear_of_failure, self.cell, task.number, self.call, item, index, pickled_item)
        which = _describe(self.call, item)
        return f"{which[0].upper()}{which[1:]} failed. To run it again in the kernel: %portable debug {task.number}"

    def report_if_returned(self, task: Task, chunk: Chunk) -> None:
        """With a `Pool` or Dask, joblib catches a batch's exception, and returns it with its traceback's text."""
        if task.error is None and len(chunk.results) < len(chunk):
            frame = as_frame(self.report(task, chunk))
            task.result.tb = task.result.tb.replace("\n", "\n" + frame, 1)


def _describe(call: str, item: int | None) -> str:
    return f"a task of {call}" if item is None else f"item {item} of {call} (counting from 0)"


def as_frame(sentence: str) -> str:
    """Write the sentence as a frame in a traceback's text, where tracebacks.py will find it."""
    return f'  File "{SENTENCE_FILE}", line 1, in {sentence}\n'


def under_frame_named(sentence: str, error: BaseException) -> BaseException:
    """Put a frame with the sentence for its name at the top of the traceback.

    Every Python and IPython shows a frame's name, and unlike a note it adds nothing to the exception.
    """
    code = _this_frame.__code__.replace(co_name=sentence, co_filename=SENTENCE_FILE)
    frame = FunctionType(code, {"sys": sys})()
    return BaseException.with_traceback(error, TracebackType(error.__traceback__, frame, frame.f_lasti, 1))


def _this_frame() -> FrameType:
    return sys._getframe()


# The rest runs in the kernel.


class FailedItem(NamedTuple):
    """One failure that `%portable debug` may be asked to run again."""

    call: str
    item: int | None  # its position in a `map`
    recall: Callable[[], Work] | None  # None if the kernel does not have its arguments
    killed_its_worker: bool = False


class FailedItems(ProcessState):
    """The failures of the latest cell to have had any."""

    def __init__(self) -> None:
        # By number. A pool, or a future, keeps a task alive until its result is in.
        self.sent: weakref.WeakValueDictionary[int, Task] = weakref.WeakValueDictionary()
        self.by_number: dict[int, FailedItem] = {}
        # Tasks with a lower number failed before the latest call that did. Infinite after an unmarked task's failure.
        self.outdated_below: float = 0
        self._cell: int | None = None

    def add(self, cell: int, number: int, failure: FailedItem) -> None:
        """Keep a failure under its task's number. One from another cell drops all that were kept before."""
        if cell != self._cell:
            self._cell, self.by_number = cell, {}
        self.outdated_below = min(self.outdated_below, number)
        self.by_number.setdefault(number, failure)
        if len(self.by_number) > 2 * _KEPT:
            del self.by_number[list(self.by_number)[_KEPT]]

    def note_latest(self, *, is_portable: bool) -> None:
        """Note whether the failure that the user has just been shown is one that a portable task raised."""
        self.outdated_below = 0 if is_portable else math.inf

    def latest(self, shown: BaseException | None) -> int | None:
        """Give the number of the failure that `%portable debug` runs when it is given none. None if none is kept.

        That is the newest, if it killed its worker. Otherwise it is the one that the traceback of `shown` named, or
        else the lowest number. Outdated ones count only if there is no other.
        """
        kept = self.by_number.copy()
        kept = {number: each for number, each in kept.items() if number >= self.outdated_below} or kept
        newest = next(reversed(kept.values()), None)
        if newest is not None and newest.killed_its_worker:
            return next(reversed(kept))
        return next((number for number in numbers_in(shown) if number in kept), min(kept, default=None))


def numbers_in(error: BaseException | None) -> list[int]:
    """Give the task numbers that an exception's traceback shows the user."""
    chain: dict[int, BaseException] = {}
    while error is not None and id(error) not in chain:
        chain[id(error)] = error
        error = error.__cause__ or error.__context__
    texts = (text for each in chain.values() for text in (*getattr(each, "__notes__", ()), vars(each).get("tb")))
    return [int(n) for text in texts if isinstance(text, str) for n in re.findall(r"%portable debug (\d+)", text)]


def _hear_of_failure(cell: int, number: int, call: str, item: int | None, index: int, pickled_item: bytes) -> None:
    """Keep the item that a worker has reported. `item` is its position in the map, and `index` that in its task."""
    failed = FailedItems.here()
    recall = partial(pickle.loads, pickled_item) if pickled_item else _recaller(failed.sent.get(number), index)
    failed.add(cell, number, FailedItem(call, item, recall))


def _recaller(task: Task | None, index: int) -> Callable[[], Work] | None:
    """Give a function that gives one item of a task. It keeps that item alive, and not the others.

    None if the kernel no longer has the task.
    """
    if task is None:
        return None
    return partial(task.for_kernel, chunk_in(task.work).item(index))


def explain_death(pid: int, exit_code: int) -> str | None:
    """Say which item a dead worker was running, and keep it for `%portable debug`. None if it was no portable one."""
    from nbsafe.tasks import mailbox

    failed, position = FailedItems.here(), chunks.read_position(mailbox.open_folder(), pid)
    task = failed.sent.get(position.task) if position else None
    if task is None or position is None:
        failed.note_latest(is_portable=False)
        return None
    failures = next(each for each in task.surroundings if isinstance(each, Failures))
    item = None if task.first is None else task.first + position.item
    mailbox.catch_up()
    failure = FailedItem(failures.call, item, _recaller(task, position.item), killed_its_worker=True)
    failed.add(failures.cell, task.number, failure)
    return f"The worker that ran {_describe(failures.call, item)} {describe_exit(exit_code)}"


def describe_exit(exit_code: int) -> str:
    """Give the end of a sentence about a process."""
    if exit_code >= 0:
        return f"ended with exit code {exit_code}."
    name = next((each.name for each in signal.Signals if each == -exit_code), f"signal {-exit_code}")
    hint = " The system does that when memory runs out: try fewer workers, or less data in each."
    return f"was killed by {name}.{hint if name == 'SIGKILL' else ''}"
