"""Results and exceptions that cannot come back from a worker (NB201, NB202)."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from types import FunctionType, MethodType

from nbsafe.diagnostics.wording import with_article
from nbsafe.guard.marking import advice_to_mark, place_of
from nbsafe.guard.objects import class_attribute, is_a, is_notebook_function, module_name, notebook, own_name
from nbsafe.guard.problem import Case, Problem
from nbsafe.guard.trail import Trail
from nbsafe.senders.listener import Returned

_PLAIN_DATA = "return plain data, such as numbers, lists, arrays or tables"
# The worker's error arrives as text, which may hold values. Only these names are taken from it.
_UNPICKLABLE_TYPE = re.compile(r"(?:[cC]annot|[cC]an\\*'t) pickle \\*'([\w.]+)\\*' (?:object|instances)")
_LOCAL_OBJECT = re.compile(r"local object (?:\\*'|<(?:function|class) \\*'?)([\w.<>]+)|pickle <function (<lambda>)")


def certain_to_fail(case: Case) -> Iterator[Problem]:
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


_PAUSES = inspect.CO_GENERATOR | inspect.CO_COROUTINE


def explain(case: Case, task: str | None, error: BaseException, kind: Returned, culprit: type | None) -> Problem:
    code, noun = ("NB202", "exception") if kind == "exception" else ("NB201", "result")
    source = f"`{task}`" if task else "the task"
    path = ["task", *filter(None, [task]), noun]
    if culprit is not None:
        return _not_rebuilt(case, code, noun, source, [*path, culprit.__name__], culprit)
    text = _text_of(error)
    if match := _UNPICKLABLE_TYPE.search(text):
        held = "a generator" if match[1] == "generator" else f"an object of type `{match[1]}`"
    elif match := _LOCAL_OBJECT.search(text):
        name = match[1] or match[2]
        held = "a lambda" if name.endswith("<lambda>") else f"`{name.rpartition('.')[2]}`, from inside a function"
    else:
        held = "something"
    note = f"it holds {held}{',' if held != 'something' else ''} which the worker cannot copy to the kernel"
    advice = (
        _PLAIN_DATA if kind == "result" else "catch it inside the task, and raise `RuntimeError(str(error))` instead"
    )
    return Problem(code, (noun,), f"the {noun} of {source} cannot come back", path, (note,), advice)


def _text_of(error: BaseException) -> str:
    # MaybeEncodingError keeps the reason apart from the result's repr.
    reason = vars(error).get("exc")
    return reason if isinstance(reason, str) else " ".join(part for part in error.args if type(part) is str)


def _not_rebuilt(case: Case, code: str, noun: str, source: str, path: list[str], culprit: type) -> Problem:
    name = own_name(culprit) or culprit.__name__
    initializer = class_attribute(culprit, "__init__")
    verb = "raised" if noun == "exception" else "returned"
    message = f"{source} {verb} {with_article(f'`{name}`')}, which the kernel cannot rebuild"
    note = f"an empty `{name}` is made and then filled in, and that failed"
    advice = f"give `{name}` a `__reduce__` method, or {_PLAIN_DATA}"
    if noun == "exception" and type(initializer) is FunctionType:
        note = f"`{name}.__init__` takes other arguments than it gives to `Exception`"
        is_own = module_name(culprit) == "__main__" and notebook().get(name) is culprit
        if is_own and is_notebook_function(initializer) and (place := place_of(case, culprit)):
            task = case.namer.variable(notebook().get(source.strip("`")))
            places = {name: place}
            if task and (task_place := place_of(case, notebook()[task])):
                places[task] = task_place
            advice = advice_to_mark(case, places.values())
            return Problem(code, (noun,), message, path, (note,), advice, places, marking_fixes=True, when_loading=True)
    if noun == "exception":
        advice = "catch it inside the task, and raise `RuntimeError(str(error))` instead"
    return Problem(code, (noun,), message, path, (note,), advice, when_loading=True)
