"""NB101: workers cannot load a notebook definition.

## What it does
Finds the functions, classes and numba objects from unmarked cells that the library cannot bring to its workers. It also
finds a global that only a string names, and that therefore does not go with the task: in a pandas query, an entry point
such as `"__main__:Maze"`, or a key for `globals()`.

## Why is this bad?
A worker has not run the notebook's cells. It fails to find the name, and many libraries then wait for ever.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from types import CodeType

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions.source.bytecode import global_use, nested_code, usage_of
from nbsafe.definitions.source.strings import entry_point_in, names_in_query, texts_in
from nbsafe.diagnostics.output import Policy
from nbsafe.diagnostics.wording import quoted, with_article
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import is_a, is_notebook_function, notebook
from nbsafe.guard.rules.advice import cell_name, marking
from nbsafe.guard.rules.culprits import Culprit, culprits_of
from nbsafe.guard.sources import CellLine
from nbsafe.guard.walk.paths import ObjectPath
from nbsafe.guard.workers import files
from nbsafe.snapshot.sending import inspection


def check(call: CheckedCall) -> Iterator[Problem]:
    """Gives one problem for all the definitions, so that one round of marking is enough."""
    culprits = culprits_of(call, "NB101")
    certain = [each.obstacle for each in culprits if not each.obstacle.visit.if_marked]
    if not certain:
        return

    def is_less_pressing(culprit: Culprit) -> tuple[bool, bool]:
        """Sorts first what fails now and has not been shown yet, since the message names the first."""
        has_been_shown = Policy.here().has_shown(("NB101", call.namer.name(culprit.definition)))
        return culprit.obstacle.visit.if_marked, has_been_shown

    by_name: dict[str, Culprit] = {}
    for each in sorted(culprits, key=is_less_pressing):
        by_name.setdefault(call.namer.name(each.definition), each)
    (name, first), *others = by_name.items()
    remedy = marking(call, [(each.definition, _path_to_definition(each)) for each in culprits])
    notes = [note(name, _noun(first.definition), remedy.places.get(name), first.reason)]
    if others:
        notes.append(f"workers cannot load {quoted(name for name, _ in others)} either")
    path = call.namer.parts(_path_to_definition(first))
    if not any(name in part for part in path):
        path.append(name)
    message, when_loading = f"workers cannot load `{name}`", any(each.when_loading for each in certain)
    yield Problem(
        "NB101", tuple(by_name), message, path, tuple(notes), remedy.help, remedy.places, remedy, when_loading
    )


def note(name: str, noun: str, place: CellLine | None, reason: str) -> str:
    return f"`{name}` is {with_article(noun)} from {cell_name(place, 'the notebook')}; {reason}"


def _noun(definition: object) -> str:
    if not callable(definition):
        return f"`{type(definition).__name__}` object"
    return compiled.describe(definition) or ("class" if is_a(definition, type) else "function")


def _path_to_definition(culprit: Culprit) -> ObjectPath:
    """The path to what must be marked. For a global that dill leaves behind, that is the function that reads it."""
    path = culprit.obstacle.path
    return path.parent if culprit.obstacle.cause == "left_behind" and path.parent else path


def named_in_text(call: CheckedCall) -> Iterator[Problem]:
    """Finds the globals that only a string names, and that workers will therefore lack.

        pool.map(run, ["__main__:Maze"])      an entry point
        table.query("x > @limit")             a pandas query
        globals()[name]                       in a portable task, where `name` is an argument

    It looks at the strings among the first task's arguments, and at those in code that makes a pandas query.
    """
    codes = [visit.obj.__code__ for visit in call.found.functions if is_notebook_function(visit.obj)]
    querying = [code for code in codes if usage_of(code).runs_queries] if "pandas" in sys.modules else []
    # pandas looks among the caller's local variables first.
    local_names = {name for outer in querying for code in nested_code(outer) for name in _locals_of(code)}
    uses_globals = call.found.has_portable and any("globals" in global_use(code).names for code in codes)
    given = _given_texts(call)

    for text in [*given, *(text for code in querying for text in usage_of(code).strings)]:
        if name := entry_point_in(text):
            advice = f'pass `{name}` itself, or write `"__main__:{name}"` in a portable task\'s own code'
            yield from _if_left_behind(call, name, f"__main__:{name}", advice, in_main=True)
        for name in sorted(set(names_in_query(text)) - local_names - call.found.names) if querying else ():
            advice = f"pass `{name}` to the task as an argument of that name"
            yield from _if_left_behind(call, name, f"@{name}", advice)
    for name in given if uses_globals else ():
        if not any(name in global_use(code).assigned for code in codes):
            advice = f"pass `{name}` itself, or keep such values in a dict that the task reads"
            yield from _if_left_behind(call, name, f'"{name}"', advice)


def _locals_of(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames + code.co_cellvars + code.co_freevars


def _given_texts(call: CheckedCall) -> list[str]:
    """The strings among the first task's arguments, including those that a `partial` holds."""
    task = call.objects.get("task")
    given = [call.objects.get("args"), call.objects.get("kwargs")]
    if type(task) is functools.partial:
        given += [task.args, task.keywords]
    return [text for each in given for text in texts_in(each)]


def _if_left_behind(
    call: CheckedCall, name: str, spelling: str, advice: str, in_main: bool = False
) -> Iterator[Problem]:
    """A problem, unless workers have this global anyway. An entry point needs it `in_main`, their `__main__`."""
    if name not in notebook() or name in call.pool.initializer.assigns:
        return
    if call.is_forked:
        at_fork = call.pool.at_fork()
        workers_have_it = at_fork is None or at_fork.has_current(name)
    else:
        workers_have_it = files.workers_may_define(call.route, name)
    functions = [visit.obj for visit in call.found.functions]
    if not (workers_have_it or inspection.sends_global(functions, name, in_main=in_main)):
        why = f"only the text `{spelling}` names it, so it does not go with the task"
        yield Problem(
            "NB101", (spelling,), f"workers will not have the kernel's `{name}`", ["task", name], (why,), advice
        )
