"""Hears from a spawned process whether it could load its target. This runs in the kernel.

`start` returns before that is known, and a process that cannot load its target just dies. So its pickle begins with one
end of a pipe (see process_worker.py), and a thread here waits at the other.
"""

from __future__ import annotations

import contextlib
import importlib
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from nbsafe.libraries.hooks import Hooks
from nbsafe.libraries.listener import Objects
from nbsafe.libraries.multiprocessing.process_worker import Loading
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.route import Route

# Set by the adapter of a library that would wait for ever for the process that it is starting.
when_unloadable: ContextVar[Callable[[BaseException], None] | None] = ContextVar("nbsafe_unloadable", default=None)


class LoadWatch:
    """For one process. Use it as a context manager around `start`."""

    def __init__(self, hooks: Hooks, route: Route, objects: Objects) -> None:
        self._hooks, self._route, self._objects = hooks, route, objects
        self._fail = when_unloadable.get()
        self._started = threading.Event()
        self._theirs: Any = None
        self.is_loading = False
        self.refusal: BaseException | None = None  # for whoever waits for the process, if it could not load

    def wrap(self, process: object, package: str) -> object:
        """Give what to pickle in place of the process. Arguments are loaded in order, so `Loading` is there first."""
        ours, self._theirs = importlib.import_module(f"{package}.connection").Pipe()
        threading.Thread(target=self._listen, args=(ours,), name="nbsafe-process-start", daemon=True).start()
        self.is_loading = True
        return OnLoad(Loading.finish, OnLoad(Loading, self._theirs), process)

    def _listen(self, ours: Any) -> None:
        with ours:
            raised = None
            with contextlib.suppress(EOFError, OSError):  # it never started, or was ended
                raised = ours.recv()
            if raised is not None:
                self._explain(raised)
            self._objects, self._fail = {}, None
            self._started.wait()
            self.is_loading = False

    def _explain(self, raised: str) -> None:
        """`raised` is the name of the exception's class."""
        route = self._route._replace(hangs=self._route.hangs or self._fail is not None)
        self.refusal = self._hooks.cannot_load(route, self._objects, raised) or RuntimeError(
            f"a new process could not load its task: that raised {raised}"
        )
        if self._fail is not None:
            self._hooks.attempt(self._fail, self.refusal)

    def __enter__(self) -> LoadWatch:
        return self

    def __exit__(self, *error: object) -> None:
        if self._theirs is None:
            self._objects = {}
        else:
            self._theirs.close()
        self._started.set()
