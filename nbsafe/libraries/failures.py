"""Tells the guard of a task or an answer that did not get through, in terms of the user's own objects."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from nbsafe.libraries import pickles, trials
from nbsafe.libraries.hooks import Hooks
from nbsafe.libraries.listener import Objects, Returned
from nbsafe.libraries.tasks import Task
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending.submission import unwrap
from nbsafe.tasks import watched
from nbsafe.tasks.kernel import pools


def _unpack(hooks: Hooks, route: Route, sent: Task) -> tuple[Route, list[Task]]:
    """The user's tasks inside what a pool sends, and the route under the name of the user's call."""
    sent = Task(*unwrap(pools.unwrap((watched.unwrap(sent.function), sent.args, sent.kwargs))))
    for unpacker in hooks.unpackers:
        if found := unpacker(sent):
            return route._replace(call=found[0]), list(found[1])
    return route, [sent]


def _find_culprit(tasks: Iterable[Task], route: Route) -> Task | None:
    """The first task that cannot be pickled, or else the first that names the notebook's `__main__`."""
    suspect = None
    for task in tasks if route.trial else ():
        with trials.pickled(route, tuple(task)) as data:
            if data is None:
                return task
            if suspect is None and pickles.main_references(data):
                suspect = task
    return suspect


def _suspects(hooks: Hooks, route: Route, sent: Sequence[Task]) -> tuple[Route, Objects]:
    unpacked = [_unpack(hooks, route, each) for each in sent]
    tasks = [task for _, tasks in unpacked for task in tasks]
    if not tasks:
        return route, {}
    culprit = _find_culprit(tasks, route) if len(tasks) > 1 else tasks[0]
    objects = (culprit or tasks[0]).objects()
    if culprit is None:
        objects["tasks"] = [task.args for task in tasks]
        objects["functions"] = [(task.function, task.kwargs) for task in tasks]
    return unpacked[0][0], objects


def report_unpicklable(hooks: Hooks, route: Route, sent: Task, error: BaseException) -> None:
    hooks.cannot_pickle(*_suspects(hooks, route, [sent]), error)


def report_unloadable(hooks: Hooks, route: Route, sent: Sequence[Task], traceback: str) -> BaseException | None:
    """A worker could not load one of `sent`."""
    raised = re.findall(r'(?m)^ +(?:File ".*\n)(?: .*\n)*([\w.]+)', traceback)
    if raised[-1:] == ["KeyboardInterrupt"]:  # the stop button, which loky's idle workers die of
        return None
    return hooks.cannot_load(*_suspects(hooks, route, sent), raised[-1].rpartition(".")[2] if raised else "Exception")


def report_unloadable_result(hooks: Hooks, route: Route, data: pickles.Data, error: Exception) -> BaseException | None:
    """The kernel could not load `data`, a worker's answer."""
    culprit = pickles.class_that_fails(data)
    kind: Returned = "exception" if culprit is not None and issubclass(culprit, BaseException) else "result"
    return hooks.cannot_return(route, error, kind, culprit)


def report_unsent_result(hooks: Hooks, route: Route, error: BaseException, kind: Returned) -> None:
    """A worker could not pickle its answer, and sent `error` instead."""
    hooks.cannot_return(route._replace(hangs=False), error, kind)


def remote_traceback(error: BaseException) -> str:
    """The text that a pool attaches to an exception from a worker."""
    text = getattr(getattr(error, "__cause__", None), "tb", None)
    return text if isinstance(text, str) else ""
