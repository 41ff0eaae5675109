"""NB313: forked workers share an open file or connection.

## What it does
Finds, at any depth in what a forked task inherits, a file that is open for reading, a buffered file that it may write,
or a connected socket. It leaves alone the standard streams, log handlers and multiprocessing's own channels.

## Why is this bad?
Nothing is pickled, so nothing fails. But a fork does not copy an open file: all the workers move one position in it,
and read each other's records. On one connection they get each other's answers. And a worker ends without flushing its
buffers, so the rows that it wrote are lost.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import CodeType, FunctionType

from nbsafe.definitions.source.bytecode import mentioned_names
from nbsafe.definitions.source.effects import attributes_used, source_of
from nbsafe.diagnostics.output import Policy
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import (
    PROCESS_WIDE,
    has_class,
    is_cached_function,
    is_notebook_function,
    is_users_own,
    variables,
)
from nbsafe.guard.rules.handles import open_handles_in
from nbsafe.guard.rules.kinds import Kind
from nbsafe.guard.rules.reopening import advice_for
from nbsafe.guard.walk.paths import PICKLED, Visit

_HARM = {
    Kind.FILE: "they all move one position in the file, so each may read what another asked for",
    Kind.OUTPUT_FILE: "each keeps what it writes in a buffer of its own, and ends without flushing that",
    Kind.NETWORK: "they all talk over one connection, so each may get the answer to another's request",
}
_ABOUT_A_FILE = frozenset({"name", "filename", "files", "namelist", "infolist"})


def check(call: CheckedCall) -> Iterator[Problem]:
    """Searches each library's object that the task inherits, and reports at most one handle in each.

    The walk does not enter such objects, so the garbage collector is asked what they hold. The user's own objects are
    skipped, because the walk has listed their attributes; but it has not listed what a cached function has kept.
    """
    seen: dict[int, object] = {}
    for visit in call.found.instances:
        is_listed = is_users_own(visit.obj) and not is_cached_function(visit.obj)
        if visit.way in PICKLED or is_listed or visit.root == "initializer" or is_only_named(call, visit):
            continue
        for each, kind in open_handles_in(visit.obj, seen):
            if _is_inherited(call, visit) and _goes_wrong(call, each, kind):
                path, (advice, cautions) = visit.words(), advice_for(call, visit, kind)
                message = f"forked workers share {kind.noun}, through `{path[-1]}`"
                yield Problem("NB313", message, path, [_HARM[kind], *cautions], advice)
                break


def is_only_named(call: CheckedCall, visit: Visit) -> bool:
    """Whether the code asks of a global, or of one of `initargs`, only what leaves a file alone, such as its `name`."""
    users = [(read.holder, read.key) for read in call.found.reads if read.obj is visit.obj]
    initializer = call.objects.get("initializer")
    if visit.depth == 1 and visit.root == "initargs" and type(initializer) is FunctionType:
        users = [(initializer, name) for name in initializer.__code__.co_varnames[visit.key :][:1]]
    used = [attributes_used(function.__code__, name) for function, name in users]
    return bool(used) and all(each is not None and each <= _ABOUT_A_FILE for each in used)


def _is_inherited(call: CheckedCall, visit: Visit) -> bool:
    """Whether workers use the kernel's own, rather than one that they open for themselves."""
    initializer, variable = call.pool.initializer, visit.nearest_global()
    is_reopened = visit.step == "attribute" and visit.key in initializer.mentions
    if is_reopened or any(has_class(each.obj, PROCESS_WIDE) for each in visit.upwards() if each.parent):
        return False
    return variable is None or (variable.key not in initializer.assigns and call.pool.is_inherited(variable.key))


def _code_of_tasks(call: CheckedCall) -> list[CodeType]:
    """As a pool starts, any function may become its task."""
    if "initargs" in call.objects:
        return [each.__code__ for each in variables().values() if is_notebook_function(each)]
    return call.found.codes


def _flushes_a_file(code: CodeType) -> bool:
    """Whether it has `out.flush()` or `print(..., file=out, flush=True)`, for something other than the screen."""
    for node in ast.walk(source_of(code)):
        keywords = {each.arg: each.value for each in node.keywords} if isinstance(node, ast.Call) else {}
        file = keywords.get("file") if "flush" in keywords else None
        if isinstance(node, ast.Attribute) and node.attr == "flush":
            file = node.value
        if file is not None and not ast.unparse(file).endswith(("stdout", "stderr")):
            return True
    return False


def _goes_wrong(call: CheckedCall, handle: object, kind: Kind) -> bool:
    """Whether sharing the handle does harm: not if the task sees to the matter itself, or only one worker uses it.

    A `Process` may have a socket, or a file to read, to itself. So this records the handle, and is true only when a
    second process of the same cell gets it.
    """
    is_one_process, codes = call.route.call == "Process.start", _code_of_tasks(call)
    names = call.found.names.union(*map(mentioned_names, codes))
    if kind is Kind.OUTPUT_FILE:
        return not any(map(_flushes_a_file, codes)) and not (is_one_process and "close" in names)
    has_company = not Policy.here().is_new(("NB313", id(handle))) if is_one_process else call.route.workers != 1
    return has_company and "pread" not in names  # that gives the position with each read
