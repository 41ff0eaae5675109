"""Tells the guard of a task or a result that did not get through a pool, in terms of the user's own objects.

This runs in the kernel, on the pool's threads. A pool knows only its chunk, so the item to blame is looked for here.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from nbsafe.libraries import calls, pickles, trials
from nbsafe.libraries.hooks import Hooks
from nbsafe.libraries.listener import Objects, Returned
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.task import Work
from nbsafe.tasks.chunks import chunk_in


def _find_culprit(items: Iterable[Work], route: Route) -> Work | None:
    """Give the first item that cannot be pickled, or else the first that names the notebook's `__main__`."""
    suspect = None
    for item in items if route.trial else ():
        if (data := trials.pickled(route, item)) is None:
            return item
        if suspect is None and pickles.main_references(data):
            suspect = item
    return suspect


def _suspects(route: Route, sent: Sequence[Work]) -> tuple[Route, Objects]:
    """Give the route under the name of the user's call, and the objects that the guard should look at."""
    chunks = [chunk_in(calls.unwrap(work)) for work in sent]
    items = [chunk.item(index) for chunk in chunks for index in range(len(chunk))]
    if not items:
        return route, {}
    culprit = _find_culprit(items, route) if len(items) > 1 else items[0]
    objects = calls.objects_of(culprit or items[0])
    if culprit is None:
        objects["tasks"] = [args for _, args, _ in items]
        objects["functions"] = [(function, kwargs) for function, _, kwargs in items]
    return route._replace(call=chunks[0].call or route.call), objects


def unpicklable_task(hooks: Hooks, route: Route, sent: Work, error: BaseException) -> None:
    """The library could not pickle `sent`. Tell the guard, and name the item to blame if one is found."""
    hooks.cannot_pickle(*_suspects(route, [sent]), error)


def unloadable_task(hooks: Hooks, route: Route, sent: Sequence[Work], traceback: str) -> BaseException | None:
    """A worker could not load one of `sent`. Only the text of its traceback has come back.

    Give the guard's exception for the task to fail with, or None if it has none.
    """
    raised = re.findall(r"(?m)^ .*\n([\w.]+)", traceback)  # the name that follows each list of frames
    if raised[-1:] == ["KeyboardInterrupt"]:  # the stop button, which loky's idle workers die of
        return None
    return hooks.cannot_load(*_suspects(route, sent), raised[-1].rpartition(".")[2] if raised else "Exception")


def unloadable_result(hooks: Hooks, route: Route, data: pickles.Data, error: Exception) -> BaseException | None:
    """The kernel could not load `data`, a worker's answer."""
    culprit = pickles.class_that_fails(data)
    kind: Returned = "exception" if culprit is not None and issubclass(culprit, BaseException) else "result"
    return hooks.cannot_return(route, error, kind, culprit)


def unpicklable_result(hooks: Hooks, route: Route, error: BaseException, kind: Returned) -> None:
    """A worker could not pickle its answer, and sent `error` instead."""
    hooks.cannot_return(route._replace(hangs=False), error, kind)


def remote_traceback(error: BaseException) -> str:
    """Give the text that a pool attaches to an exception from a worker."""
    text = getattr(getattr(error, "__cause__", None), "tb", None)
    return text if isinstance(text, str) else ""
