"""`%portable debug`: runs a failed task again in the kernel, where `%debug` and JupyterLab's debugger can reach it."""

from __future__ import annotations

import asyncio
import contextvars
import sys
from concurrent.futures import ThreadPoolExecutor

from IPython.core.error import UsageError

from nbsafe.definitions import registry
from nbsafe.tasks.kernel import dispatch, host


def run_again(words: list[str]) -> object:
    """Gives the task's result, or raises what it raises."""
    __tracebackhide__ = True
    if len(words) > 1 or not all(word.isdecimal() for word in words):
        raise UsageError("%portable debug takes nothing, or the number that a worker's traceback gives.")
    host.catch_up()
    failures = dispatch.Dispatcher.here().failures
    number = int(words[0]) if words else failures.latest(getattr(sys, "last_value", None))
    if number is None:
        raise UsageError("No portable task has failed in a worker yet.")
    if (failure := failures.find(number)) is None:
        raise UsageError(f"Task {number} is not among the latest failures. Make its call again, then %portable debug.")
    which = f"the task of {failure.call}" if failure.item is None else f"item {failure.item} of {failure.call}"
    if failure.recall is None:
        advice = "For a Dask graph, use `client.recreate_error_locally(future)`."
        raise UsageError(f"The kernel does not have the arguments of {which}. {advice}")
    try:
        function, args, kwargs = failure.recall()
    except Exception as error:
        raise UsageError(f"The arguments of {which} are gone: {type(error).__name__}: {error}") from None
    print(f"Running {which} in the kernel.")
    if (definition := registry.definition_of(function)) is not None and not definition.is_current:
        print(f"This is `{definition.name}` as it was when it failed. It has been redefined since.")
    result = function(*args, **kwargs)
    if asyncio.iscoroutine(result):  # the kernel's own loop is busy with this cell
        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(contextvars.copy_context().run, asyncio.run, result).result()
    print("It did not fail here. It may depend on something that has changed since, or that only workers lack.")
    return result
