"""NB101: workers cannot load something that only a string names.

## What it does
Finds a pandas query, an entry point such as `"__main__:Maze"`, or a key for `globals()`, in the first task or its
arguments, that names a global which does not go with the task.

## Why is this bad?
The task fails in the worker, or reads the value that an earlier task left there.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator

from nbsafe.definitions import registry
from nbsafe.definitions.source.bytecode import (
    global_use,
    names_in_query,
    names_in_text,
    nested_code,
    points_into_main,
    texts_in,
)
from nbsafe.guard.case import Case
from nbsafe.guard.objects import is_notebook_function, notebook
from nbsafe.guard.rules.problem import Problem
from nbsafe.guard.workers import main_file
from nbsafe.guard.workers.fingerprints import fingerprint
from nbsafe.snapshot.records import CONTEXT, GLOBAL
from nbsafe.snapshot.sending import snapshots
from nbsafe.snapshot.sending.origin import kernels


def check(case: Case) -> Iterator[Problem]:
    codes = [
        part for each, _ in case.survey.functions if is_notebook_function(each) for part in nested_code(each.__code__)
    ]
    asking = [code for code in codes if {"query", "eval"} & {*code.co_names}] if "pandas" in sys.modules else []
    variables = {name for code in asking for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)}
    for text in [*_given_texts(case), *(text for code in asking for text in texts_in(code.co_consts))]:
        is_entry_point = points_into_main(text)
        for name in names_in_text(text, ()) if is_entry_point or not asking else names_in_query(text):
            is_own = name in case.pool.initializer_assigns or (
                not is_entry_point and name in variables | case.survey.names
            )
            if name in notebook() and not is_own and not _workers_have(case, name, in_main=is_entry_point):
                yield _problem(case, name, is_entry_point)
    if any("globals" in global_use(code).names for code in codes) and case.survey.has_portable:
        for name in _given_texts(case):
            is_own = name in case.pool.initializer_assigns or any(name in global_use(code).assigned for code in codes)
            if name in notebook() and not is_own and not _workers_have(case, name, in_main=False):
                advice = f"pass `{name}` itself, or keep such values in a dict that the task reads"
                yield _left_behind(name, f'"{name}"', advice)


def _given_texts(case: Case) -> list[str]:
    task = case.objects.get("task")
    given = [case.objects.get("args"), case.objects.get("kwargs")]
    given += [task.args, task.keywords] if isinstance(task, functools.partial) else []
    return [text for each in given for text in texts_in(each)]


def _workers_have(case: Case, name: str, *, in_main: bool) -> bool:
    if case.route.start_method == "fork":
        workers = case.pool.oldest()
        if not workers or not workers.inherited or workers.inherited.get(name) == fingerprint(notebook()[name]):
            return True
    elif main_file.is_run_by_workers(case.route) and main_file.may_define(name):
        return True
    definitions = {found[0] for each, _ in case.survey.functions if (found := registry.locate(each))}
    for origin in kernels():
        if own := [each for each in definitions if each.owner is origin]:
            sent = snapshots.versions_of(origin, [*own])
            return (GLOBAL + name in sent or origin.is_own_in_workers(name)) and (
                not in_main or CONTEXT + "main" in sent
            )
    return False


def _problem(case: Case, name: str, is_entry_point: bool) -> Problem:
    if is_entry_point:
        spelling = f"__main__:{name}"
        advice = f'pass `{name}` itself, or write `"{spelling}"` in a portable task\'s own code'
    else:
        spelling = f"@{name}"
        advice = f"pass `{name}` to the task as an argument of that name"
    return _left_behind(name, spelling, advice)


def _left_behind(name: str, spelling: str, advice: str) -> Problem:
    note = f"only the text `{spelling}` names it, so it does not go with the task"
    return Problem(
        "NB101", (spelling,), f"workers will not have the kernel's `{name}`", ["task", name], (note,), advice
    )
