"""NB201: a result cannot come back.

## What it does
Finds a task that is a generator or `async` function, and explains any other result that fails on its way back.

## Why is this bad?
The work is done and then lost. A `Pool` that cannot load a result waits for ever.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from types import FunctionType

from nbsafe.diagnostics.wording import with_article
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import function_behind, own_name
from nbsafe.guard.walk.paths import ObjectPath

_PLAIN_DATA = "return plain data, such as numbers, lists, arrays or tables"
# The libraries pass on the worker's error only as text, which may hold values. Only these names are taken from it.
_UNPICKLABLE_TYPE = re.compile(r"(?:[cC]annot|[cC]an\\*'t) pickle \\*'([\w.]+)\\*' (?:object|instances)")
_LOCAL_OBJECT = re.compile(r"local object (?:\\*'|<(?:function|class) \\*'?)([\w.<>]+)|pickle <function (<lambda>)")


def check(call: CheckedCall) -> Iterator[Problem]:
    if call.route.starts_process or call.route.inherited or call.route.pickler == "dask" or "task" not in call.objects:
        return  # a process has no result, and Dask keeps results on its workers
    function = function_behind(call.objects["task"])
    if type(function) is not FunctionType:
        return
    if inspect.isgeneratorfunction(function):
        name = call.namer.name(function)
        what, note = "a generator", f"`{name}` uses `yield`, so calling it gives a generator, which cannot be copied"
        advice = f"collect the items in a list and return that, or send a function that returns `list({name}(...))`"
    elif inspect.iscoroutinefunction(function):
        name = call.namer.name(function)
        what, note = "an unfinished `async` call", f"`{name}` is an `async` function, and the worker does not await it"
        advice = f"send a plain function that returns `asyncio.run({name}(...))`"
    else:
        return
    path = [*call.namer.parts(ObjectPath(call.objects["task"], "root", "task")), "result"]
    yield Problem("NB201", ("result",), f"`{name}` returns {what}, which cannot come back", path, (note,), advice)


def explain(call: CheckedCall, task: str | None, error: BaseException, culprit: type | None) -> Problem:
    """`culprit` is the class that the kernel could not rebuild. Without one, the worker could not pickle the result."""
    source, path = f"`{task}`" if task else "the task", ["task", *filter(None, [task]), "result"]
    if culprit is None:
        message = f"the result of {source} cannot come back"
        return Problem("NB201", ("result",), message, path, (why_unsent(error),), _PLAIN_DATA)
    name = own_name(culprit) or culprit.__name__
    message = f"{source} returned {with_article(f'`{name}`')}, which the kernel cannot rebuild"
    note, advice = why_not_rebuilt(name), f"give `{name}` a `__reduce__` method, or {_PLAIN_DATA}"
    return Problem("NB201", ("result",), message, [*path, culprit.__name__], (note,), advice, when_loading=True)


def why_unsent(error: BaseException) -> str:
    """A note on what the worker could not pickle, from the error that it sent instead."""
    reason = vars(error).get("exc")  # `MaybeEncodingError` keeps it apart from the result's repr
    text = reason if isinstance(reason, str) else " ".join(part for part in error.args if type(part) is str)
    if match := _UNPICKLABLE_TYPE.search(text):
        held = "a generator," if match[1] == "generator" else f"an object of type `{match[1]}`,"
    elif match := _LOCAL_OBJECT.search(text):
        name = match[1] or match[2]
        held = "a lambda," if name.endswith("<lambda>") else f"`{name.rpartition('.')[2]}`, from inside a function,"
    else:
        held = "something"
    return f"it holds {held} which the worker cannot copy to the kernel"


def why_not_rebuilt(name: str) -> str:
    return f"an empty `{name}` is made and then filled in, and that failed"
