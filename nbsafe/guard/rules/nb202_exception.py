"""NB202: an exception cannot come back.

## What it does
Explains an exception from a task that the worker could not pickle, or the kernel could not rebuild.

## Why is this bad?
The real error is hidden behind one from pickle. A `Pool` that cannot load an exception waits for ever.
"""

from __future__ import annotations

from types import FunctionType

from nbsafe.diagnostics.wording import with_article
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import class_attribute, is_notebook_function, module_name, notebook, own_name
from nbsafe.guard.rules.advice import marking
from nbsafe.guard.rules.nb201_result import why_not_rebuilt, why_unsent

_WRAP = "catch it inside the task, and raise `RuntimeError(str(error))` instead"


def explain(call: CheckedCall, task: str | None, error: BaseException, culprit: type | None) -> Problem:
    """`culprit` is the class that the kernel could not rebuild. Without one, the worker could not pickle it."""
    source, path = f"`{task}`" if task else "the task", ["task", *filter(None, [task]), "exception"]
    if culprit is None:
        message = f"the exception of {source} cannot come back"
        return Problem("NB202", ("exception",), message, path, (why_unsent(error),), _WRAP)
    name = own_name(culprit) or culprit.__name__
    message = f"{source} raised {with_article(f'`{name}`')}, which the kernel cannot rebuild"
    note, remedy = why_not_rebuilt(name), None
    if type(constructor := class_attribute(culprit, "__init__")) is FunctionType:
        note = f"`{name}.__init__` takes other arguments than it gives to `Exception`"
        is_unmarked = module_name(culprit) == "__main__" and notebook().get(name) is culprit
        if is_unmarked and is_notebook_function(constructor) and call.place_of(culprit):
            # nbsafe rebuilds a portable exception without calling its `__init__`.
            definitions = [culprit, *([notebook()[task]] if task in notebook() else [])]
            remedy = marking(call, [(each, None) for each in definitions])
    advice, places = (remedy.help, remedy.places) if remedy else (_WRAP, {})
    path.append(culprit.__name__)
    return Problem("NB202", ("exception",), message, path, (note,), advice, places, remedy, when_loading=True)
