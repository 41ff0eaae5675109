"""Tells the guard of a task or an answer that did not get through, in terms of the user's own objects."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from typing import Any

from nbsafe.senders import pickles
from nbsafe.senders.hooks import Hooks, Stop
from nbsafe.senders.listener import Objects, Returned
from nbsafe.senders.tasks import Task
from nbsafe.wire.route import Route


def unpack(hooks: Hooks, route: Route, sent: Task) -> tuple[Route, list[Task]]:
    """The user's tasks inside what a pool sends, and the route under the name of the user's call."""
    sent = sent._replace(function=_unwrap(sent.function))
    for unpacker in hooks.unpackers:
        if found := unpacker(sent):
            return route._replace(call=found[0]), list(found[1])
    return route, [sent]


def _unwrap(function: Any) -> Any:
    """The task behind a stand-in from `Submission.wrap`."""
    return function.task if type(function).__module__ == "nbsafe.sending.submission" else function


def find_culprit(tasks: Iterable[Task], route: Route) -> Task | None:
    """The first task that cannot be pickled, or else the first that names the notebook's `__main__`."""
    suspect = None
    for task in tasks:
        try:
            data = pickles.trial(tuple(task), route.pickler)
        except Exception:
            return task
        if suspect is None and pickles.main_references(data):
            suspect = task
    return suspect


def report_failure(hooks: Hooks, route: Route, sent: Task, error: BaseException) -> BaseException | None:
    """Tells the guard which of the user's tasks in `sent` could not be pickled, or loaded."""
    route, tasks = unpack(hooks, route, sent)
    culprit = find_culprit(tasks, route) if len(tasks) > 1 else None
    objects = (culprit or tasks[0]).objects()
    if culprit is None and len(tasks) > 1:
        objects["tasks"] = [task.args for task in tasks]
    return hooks.failed(route, objects, error)


def refuse_if_unloadable(hooks: Hooks, route: Route, named: Objects) -> None:
    """Asks the guard about the `named` notebook objects, which the library's own pickle refers to by name."""
    error = pickle.UnpicklingError(f"workers must find {', '.join(named)} in `__main__`")
    if refusal := hooks.failed(route, named, error):
        raise Stop(refusal)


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
