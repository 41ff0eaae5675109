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

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions.source.bytecode import nested_code, usage_of
from nbsafe.definitions.source.strings import entry_point_in, names_in_query, texts_in
from nbsafe.diagnostics.output import Policy
from nbsafe.diagnostics.wording import quoted, with_article
from nbsafe.guard.checked_call import CheckedCall, Marking, Problem
from nbsafe.guard.objects import is_a, is_notebook_function, name_of, notebook
from nbsafe.guard.rules.advice import advice_to_mark, cell_name, marking
from nbsafe.guard.rules.culprits import culprits_of
from nbsafe.guard.sources import CellLine
from nbsafe.guard.walk.walker import BY_NAME_ONLY
from nbsafe.guard.workers import files
from nbsafe.snapshot.sending import inspection


def check(call: CheckedCall) -> Iterator[Problem]:
    """Gives one problem for all the definitions, so that one round of marking is enough.

    Its message names the first that the cell has not reported yet.
    """
    culprits = culprits_of(call, "NB101")
    if not culprits:
        return
    first = min(culprits, key=lambda each: Policy.here().has_shown(("NB101", name_of(each.definition))))
    definition, name = first.definition, name_of(first.definition)
    names = [name_of(each.definition) for each in culprits]
    advice = marking(call, [each.visit.to(each.definition) for each in culprits])
    noun = "class" if is_a(definition, type) else "function" if callable(definition) else "object"
    noun = with_article(compiled.describe(definition) or noun)
    notes = [f"`{name}` is {noun} from {cell_name(advice.places.get(name))}; {first.reason}"]
    if others := quoted(each for each in names if each != name):
        notes.append(f"workers cannot load {others} either")
    path = first.visit.words()
    path += [] if any(name in part for part in path) else [name]
    when_loading = any(each.stage == "loading" for each in culprits)
    yield Problem("NB101", f"workers cannot load `{name}`", path, notes, advice, {}, when_loading, names)


def not_yet_defined(call: CheckedCall, name: str, place: CellLine) -> Problem:
    """For a task that a cell is about to define. It cannot be walked yet, but pickle will surely send only its name."""
    note = f"`{name}` is a function from {cell_name(place)}; {BY_NAME_ONLY.format(call.route.call)}"
    advice = Marking(advice_to_mark(call, [(name, place)]), {name: place}, (name,))
    return Problem("NB101", f"workers cannot load `{name}`", ["task", name], [note], advice, {}, True, [name])


def named_in_text(call: CheckedCall) -> Iterator[Problem]:
    """Finds the globals that only a string names, and that workers will therefore lack.

        pool.map(run, ["__main__:Maze"])      an entry point
        table.query("x > @limit")             a pandas query
        globals()[name]                       in a portable task, where `name` is an argument

    It looks at the strings among the first task's arguments, and at those in code that makes a pandas query.
    """
    task, found = call.objects.get("task"), call.found
    held = [task.args, task.keywords] if type(task) is functools.partial else []
    given = [text for each in (call.objects.get("args"), call.objects.get("kwargs"), *held) for text in texts_in(each)]
    codes = [
        visit.obj.__code__ for visit in found.functions if "pandas" in sys.modules and is_notebook_function(visit.obj)
    ]
    querying = [code for code in codes if usage_of(code).runs_queries]
    # pandas looks among the caller's local variables first.
    inner = [code for outer in querying for code in nested_code(outer)]
    known = found.names.union(*(code.co_varnames + code.co_cellvars + code.co_freevars for code in inner))

    for text in [*given, *(text for code in querying for text in usage_of(code).strings)]:
        if name := entry_point_in(text):
            advice = f'pass `{name}` itself, or write `"__main__:{name}"` in a portable task\'s own code'
            yield from _if_left_behind(call, name, advice, in_main=True)
        for name in sorted(set(names_in_query(text)) - known) if querying else ():
            yield from _if_left_behind(call, name, f"pass `{name}` to the task as an argument of that name")
    for name in given if found.has_portable and "globals" in found.names else ():
        yield from _if_left_behind(
            call, name, f"pass `{name}` itself, or keep such values in a dict that the task reads"
        )


def _if_left_behind(call: CheckedCall, name: str, advice: str, in_main: bool = False) -> Iterator[Problem]:
    """A problem, unless workers have this global anyway. An entry point needs it `in_main`, their `__main__`."""
    if name not in notebook() or name in call.pool.initializer.assigns | call.found.assigned:
        return
    at_fork, functions = call.pool.at_fork(), [visit.obj for visit in call.found.functions]
    is_inherited = call.is_forked and (at_fork is None or at_fork.has_current(name))
    is_in_file = not call.is_forked and files.workers_may_define(call.route, name)
    if not (is_inherited or is_in_file or inspection.sends_global(functions, name, in_main=in_main)):
        note = "only a string names it, so it does not go with the task"
        yield Problem("NB101", f"workers will not have the kernel's `{name}`", ["task", name], [note], advice)
