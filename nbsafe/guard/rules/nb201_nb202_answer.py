"""NB201: a result cannot come back. NB202: an exception cannot come back.

## What it does
Explains a task's answer that the worker could not pickle, or the kernel could not rebuild.

## Why is this bad?
The work is done and then lost, or the real error is hidden behind one from pickle. A `Pool` that cannot load an answer
waits for ever.
"""

from __future__ import annotations

import re

from nbsafe.diagnostics.wording import with_article
from nbsafe.guard.checked_call import CheckedCall, Marking, Problem
from nbsafe.guard.objects import class_attribute, is_notebook_function, module_name, notebook
from nbsafe.guard.rules.advice import marking
from nbsafe.guard.walk.paths import Visit
from nbsafe.libraries.listener import Returned

# By what could not come back, or by the type inside it that could not be pickled.
_ADVICE = {
    "result": "return plain data, such as numbers, lists, arrays or tables",
    "exception": "catch it inside the task, and raise `RuntimeError(str(error))` instead",
    "generator": "turn the generator into a `list` inside the task; a function that uses `yield` gives one",
    "coroutine": "send a plain function that runs the `async` one with `asyncio.run(...)`",
}
# The libraries pass on the worker's error only as text, which may hold values. Only this name is taken from it.
_UNPICKLABLE_TYPE = re.compile(r"(?:[cC]annot|[cC]an\\*'t) pickle \\*'([\w.]+)\\*' (?:object|instances)")


def explain(call: CheckedCall, kind: Returned, error: BaseException, culprit: type | None) -> Problem:
    """Words the problem for a result or an exception that did not come back.

    `culprit` is the class that the kernel could not rebuild. Without one, the worker could not pickle the answer. An
    exception is rebuilt by calling its class with its `args`, so this one cannot be:

        class Failed(Exception):
            def __init__(self, item, reason):
                super().__init__(f"{item}: {reason}")
    """
    code, task = "NB201" if kind == "result" else "NB202", call.pool.latest_task
    source, path = f"`{task}`" if task else "the task", ["task", *filter(None, [task]), kind]
    if culprit is None:
        # `MaybeEncodingError` keeps the reason apart from the result's repr.
        held = next(iter(_UNPICKLABLE_TYPE.findall(str(vars(error).get("exc", error)))), "")
        note = f"it holds {f'an object of type `{held}`,' if held else 'something'} which the worker cannot copy"
        return Problem(code, f"the {kind} of {source} cannot come back", path, [note], _ADVICE.get(held, _ADVICE[kind]))

    name, verb = culprit.__name__, "returned" if kind == "result" else "raised"
    message = f"{source} {verb} {with_article(f'`{name}`')}, which the kernel cannot rebuild"
    note = f"an empty `{name}` is made and then filled in, and that failed"
    advice: str | Marking = _ADVICE[kind]
    if kind == "exception":
        note = f"it is made again by calling `{name}` with the arguments that it gave to `Exception`, and that failed"
        if module_name(culprit) == "__main__" and is_notebook_function(class_attribute(culprit, "__init__")):
            # nbsafe rebuilds a portable exception without calling its `__init__`.
            advice = marking(call, [Visit(each) for each in (culprit, notebook().get(task)) if each is not None])
    return Problem(code, message, [*path, name], [note], advice, when_loading=True)
