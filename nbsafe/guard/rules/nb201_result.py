"""NB201: a result cannot come back.

## What it does
Finds a task that is a generator or `async` function, and explains any other result that fails on its way back.

## Why is this bad?
The work is done and then lost. A `Pool` that cannot load a result waits for ever.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from types import FunctionType, MethodType

from nbsafe.diagnostics.wording import with_article
from nbsafe.guard.case import Case
from nbsafe.guard.objects import (
    is_a,
    own_name,
)
from nbsafe.guard.rules import answers
from nbsafe.guard.rules.problem import Problem
from nbsafe.guard.walk.trail import Trail

_PLAIN_DATA = "return plain data, such as numbers, lists, arrays or tables"
_PAUSES = inspect.CO_GENERATOR | inspect.CO_COROUTINE


def check(case: Case) -> Iterator[Problem]:
    """A task that is a generator function, or an `async` one, can only give a result that cannot be pickled."""
    if case.route.starts_process or case.route.inherited or case.route.pickler == "dask" or "task" not in case.objects:
        return  # a process has no result, and Dask keeps results on its workers
    task = function = case.objects["task"]
    while type(function) is functools.partial or type(function) is MethodType:
        function = function.func if is_a(function, functools.partial) else function.__func__  # type: ignore[union-attr]
    if type(function) is not FunctionType:
        return
    name = case.namer.name(function) if function.__code__.co_flags & _PAUSES else ""
    if inspect.isgeneratorfunction(function):
        what, note = "a generator", f"`{name}` uses `yield`, so calling it gives a generator, which cannot be copied"
        advice = f"collect the items in a list and return that, or send a function that returns `list({name}(...))`"
    elif inspect.iscoroutinefunction(function):
        what, note = "an unfinished `async` call", f"`{name}` is an `async` function, and the worker does not await it"
        advice = f"send a plain function that returns `asyncio.run({name}(...))`"
    else:
        return
    path = [*case.namer.parts(Trail(task, "root", "task")), "result"]
    yield Problem("NB201", ("result",), f"`{name}` returns {what}, which cannot come back", path, (note,), advice)


def explain(case: Case, task: str | None, error: BaseException, culprit: type | None) -> Problem:
    """`culprit` is the class that the kernel could not rebuild; without one, the worker could not pickle it."""
    source, path = answers.source_of(task), ["task", *filter(None, [task]), "result"]
    if culprit is None:
        message = f"the result of {source} cannot come back"
        return Problem("NB201", ("result",), message, path, (answers.why_unsent(error),), _PLAIN_DATA)
    name = own_name(culprit) or culprit.__name__
    message = f"{source} returned {with_article(f'`{name}`')}, which the kernel cannot rebuild"
    note, advice = answers.why_not_rebuilt(name), f"give `{name}` a `__reduce__` method, or {_PLAIN_DATA}"
    return Problem("NB201", ("result",), message, [*path, culprit.__name__], (note,), advice, when_loading=True)
