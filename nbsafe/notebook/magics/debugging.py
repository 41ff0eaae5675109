"""`%portable debug`: runs a failed task again in the kernel, where `%debug` and JupyterLab's debugger can reach it."""

from __future__ import annotations

import asyncio
import contextvars
import copy
import inspect
import sys
from concurrent.futures import ThreadPoolExecutor

from IPython.core.error import UsageError

from nbsafe.definitions import registry
from nbsafe.snapshot.pickling.reducers import is_bare_marker
from nbsafe.snapshot.task import Work
from nbsafe.tasks import mailbox
from nbsafe.tasks.failures import FailedItems


def run_again(words: list[str]) -> object:
    """Run a failed task in the kernel. Give its result, or raise what it raises.

    `words` are the command's arguments: the task's number, if any, and `--yes` to run one that killed its worker.
    """
    __tracebackhide__ = True
    numbers = [word for word in words if word != "--yes"]
    if len(numbers) > 1 or not all(map(str.isdecimal, numbers)):
        raise UsageError("%portable debug takes nothing, or the number that a worker's traceback gives.")
    mailbox.catch_up()
    failed = FailedItems.here()
    if (number := int(numbers[0]) if numbers else failed.latest(getattr(sys, "last_value", None))) is None:
        raise UsageError("No portable task has failed in a worker yet.")
    if number < failed.outdated_below and not numbers:
        advice = f"For the one before it, type: %portable debug {number}"
        raise UsageError(f"The latest failure was not raised by a portable task, so it cannot be run again. {advice}")
    if (failure := failed.by_number.get(number)) is None:
        raise UsageError(f"Task {number} is not among the latest failures. Make its call again, then %portable debug.")
    which = f"the task of {failure.call}" if failure.item is None else f"item {failure.item} of {failure.call}"
    if failure.recall is None:
        advice = "For a Dask graph, use `client.recreate_error_locally(future)`."
        raise UsageError(f"The kernel does not have the arguments of {which}. {advice}")
    if failure.killed_its_worker and "--yes" not in words:
        raise UsageError(
            f"The latest failure is {which}, which killed its worker. It may kill the kernel too, and all its "
            f"variables with it. Run it anyway? Then type: %portable debug {number} --yes"
        )
    try:
        function, args, kwargs = failure.recall()
    except Exception as error:
        raise UsageError(f"The arguments of {which} are gone: {type(error).__name__}: {error}") from None
    print(f"Running {which} in the kernel.")
    if (definition := registry.definition_of(function)) is not None and not definition.is_current:
        print(f"This is `{definition.name}` as it was when it failed. It has been redefined since.")
    function, args, kwargs = _copy_of((function, args, kwargs))
    result = function(*args, **kwargs)
    if inspect.iscoroutine(result):  # the kernel's own loop is busy with this cell
        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(contextvars.copy_context().run, asyncio.run, result).result()
    print("It did not fail here. It may depend on something that has changed since, or that only workers lack.")
    return result


def _copy_of(work: Work) -> Work:
    """Copy the arguments, as sending them did: a task that does `row -= row.mean()` must not change the user's data.

    A sentinel stays itself. What cannot be copied, such as a lock, was shared with the worker too.
    """
    variables = [each for kernel in registry.kernels() for each in list(kernel.namespace.values())]
    memo = {id(each): each for each in variables if is_bare_marker(each)}

    def copied(obj: object) -> object:
        try:
            return copy.deepcopy(obj, memo)
        except Exception:
            return obj

    function, args, kwargs = work
    return copied(function), tuple(map(copied, args)), {name: copied(each) for name, each in kwargs.items()}
