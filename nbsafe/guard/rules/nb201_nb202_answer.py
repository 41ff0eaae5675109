"""NB201: a result cannot come back. NB202: an exception cannot come back.

## What it does
Explains a task's answer that the worker could not pickle, or the kernel could not rebuild.

## Why is this bad?
The work is done and then lost, or the real error is hidden behind one from pickle. A `Pool` that cannot load an answer
waits for ever.
"""

from __future__ import annotations

import re
from types import FunctionType

from nbsafe.diagnostics.wording import with_article
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import class_attribute, is_notebook_function, module_name, notebook
from nbsafe.guard.rules.advice import marking
from nbsafe.libraries.listener import Returned

_CODE_AND_ADVICE = {
    "result": ("NB201", "return plain data, such as numbers, lists, arrays or tables"),
    "exception": ("NB202", "catch it inside the task, and raise `RuntimeError(str(error))` instead"),
}
_ADVICE_BY_TYPE = {
    "generator": "turn the generator into a `list` inside the task; a function that uses `yield` gives one",
    "coroutine": "send a plain function that runs the `async` one with `asyncio.run(...)`",
}
# The libraries pass on the worker's error only as text, which may hold values. Only this name is taken from it.
_UNPICKLABLE_TYPE = re.compile(r"(?:[cC]annot|[cC]an\\*'t) pickle \\*'([\w.]+)\\*' (?:object|instances)")


def explain(call: CheckedCall, kind: Returned, task: str | None, error: BaseException, culprit: type | None) -> Problem:
    """Words the problem for a result or an exception that did not come back. `task` is the function's name.

    `culprit` is the class that the kernel could not rebuild. Without one, the worker could not pickle the answer. An
    exception is rebuilt by calling its class with its `args`, so this one cannot be:

        class Failed(Exception):
            def __init__(self, item, reason):
                super().__init__(f"{item}: {reason}")
    """
    code, advice = _CODE_AND_ADVICE[kind]
    source, path = f"`{task}`" if task else "the task", ["task", *filter(None, [task]), kind]
    if culprit is None:
        held = _type_that_failed(error)
        note = f"it holds {f'an object of type `{held}`,' if held else 'something'} which the worker cannot copy"
        advice = _ADVICE_BY_TYPE.get(held, advice)
        return Problem(code, (kind,), f"the {kind} of {source} cannot come back", path, (note,), advice)

    name, verb = culprit.__name__, "returned" if kind == "result" else "raised"
    message = f"{source} {verb} {with_article(f'`{name}`')}, which the kernel cannot rebuild"
    note, remedy = f"an empty `{name}` is made and then filled in, and that failed", None
    constructor = class_attribute(culprit, "__init__")
    if kind == "exception" and type(constructor) is FunctionType:
        note = f"`{name}.__init__` takes other arguments than it gives to `Exception`"
        is_unmarked = module_name(culprit) == "__main__" and notebook().get(name) is culprit
        if is_unmarked and is_notebook_function(constructor) and call.place_of(culprit):
            # nbsafe rebuilds a portable exception without calling its `__init__`.
            definitions = [culprit, *([notebook()[task]] if task in notebook() else [])]
            remedy = marking(call, [(each, None) for each in definitions])
    advice, places = (remedy.help, remedy.places) if remedy else (advice, {})
    return Problem(code, (kind,), message, [*path, name], (note,), advice, places, remedy, when_loading=True)


def _type_that_failed(error: BaseException) -> str:
    """The name of the type that the worker could not pickle, from the error's text. It is "" if that names none."""
    reason = vars(error).get("exc")  # `MaybeEncodingError` keeps it apart from the result's repr
    text = reason if isinstance(reason, str) else " ".join(part for part in error.args if type(part) is str)
    match = _UNPICKLABLE_TYPE.search(text)
    return match[1] if match else ""
