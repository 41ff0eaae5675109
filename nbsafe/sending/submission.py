"""One call to `submit`, `map` or `Parallel`: its values are taken then, though the library pickles later."""

from __future__ import annotations

import operator
import os
import pickle
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS, is_notebook_function
from nbsafe.definitions.registry import Definition
from nbsafe.pickling import by_value, entry_points
from nbsafe.pickling.by_value import extend as extend_pickler
from nbsafe.runtime.faults import log_fault
from nbsafe.sending.search import Findings, search
from nbsafe.wire.payload import Payload
from nbsafe.wire.records import CLUSTER, POOL
from nbsafe.wire.route import Route

if TYPE_CHECKING:
    from nbsafe.sending.origin import Origin
    from nbsafe.sending.snapshot import Capture

__all__ = ["Submission", "current", "extend_pickler", "keep_current", "prepare_fork"]

_local = threading.local()


class Submission:
    def __init__(self, route: Route) -> None:
        self.route = POOL if route.is_local else CLUSTER
        self._pid = os.getpid()
        self._captures: dict[str, Capture] = {}
        self._conditions: list[Callable[[], bool]] = []
        self._searched: dict[int, object] = {}  # tasks known to be portable
        self.shared: Any = None  # arguments that are globals too

    def capture(self, *objects: object) -> bool:
        """Takes now the values that these objects can reach. False if they hold nothing portable."""
        if not registry.any_portable():
            return False
        news = [obj for obj in objects if type(obj) not in ATOMS and id(obj) not in self._searched]
        is_portable = any(id(obj) in self._searched for obj in objects)
        try:
            return self._take(search(news), news) or is_portable if news else is_portable
        except Exception:
            log_fault("taking a task's values")
            return True

    def _take(self, findings: Findings, objects: list[object]) -> bool:
        self._searched.update({id(obj): obj for obj in objects if registry.is_portable(obj)})
        for definition in findings.definitions:
            if origin := entry_points.kernel_of(definition.owner.session):
                self.cargo_for(origin, (definition.key,))
        for function in findings.functions if self.route == POOL else ():
            if origin := entry_points.kernel_of(registry.namespace_owners[id(function.__globals__)].session):
                self.cargo_for(origin, by_value.globals_read_by(function))
        if findings.instances and self.route == POOL:
            from nbsafe.sending.shared_arguments import SharedArguments

            self.shared = self.shared or SharedArguments()
            for capture in list(self._captures.values()):
                self.shared.match(findings.instances, capture)
        return bool(findings.definitions or findings.functions) or not findings.is_complete

    def cargo_for(self, origin: Origin, roots: tuple[str, ...]) -> tuple[Any, ...]:
        capture = self._captures.get(origin.session)
        if capture is None:
            capture = self._captures.setdefault(origin.session, origin.capture(self.route))
        cargo = capture.cargo(roots)
        if self._conditions and cargo[2]:
            self._keep_files()
        return cargo

    def wrap(self, task: Any) -> Any:
        return Envelope(task, self)

    def wrap_once(self, task: Any) -> Any:
        """For a task that goes many times, with nothing portable in its arguments: it is pickled and loaded once."""
        try:
            with self:
                data = pickle.dumps((task, os.urandom(8)))
            if not any(capture.has_leaves for capture in self._captures.values()):
                return Sealed(task, self, data)
        except Exception:
            log_fault("pickling a task ahead")
        return self.wrap(task)

    def keep_until(self, done: Callable[[], bool]) -> None:
        """A worker opens a temporary file some time after the library has pickled, and dropped, the task."""
        self._conditions.append(done)
        if any(isinstance(kept, Payload) for capture in self._captures.values() for kept in capture.keeps[-1:]):
            self._keep_files()

    def _keep_files(self) -> None:
        from nbsafe.storage import spool

        conditions, self._conditions = self._conditions, []
        for done in conditions:
            spool.keep_until(done, [capture.keeps for capture in self._captures.values()])

    def __enter__(self) -> Submission:
        vars(_local).setdefault("entered", []).append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _local.entered.pop()


class Envelope:
    """Unpickles to the task. The pickler that meets it uses its submission for the rest of that pickle."""

    __slots__ = ("submission", "task")

    def __init__(self, task: Any, submission: Submission) -> None:
        self.task, self.submission = task, submission

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self.task(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_Pin(self.submission), self.task), 1)

    def __repr__(self) -> str:
        return repr(self.task)


class Sealed(Envelope):
    __slots__ = ("_reduced",)

    def __init__(self, task: Any, submission: Submission, data: bytes) -> None:
        super().__init__(task, submission)
        self._reduced = entry_points.load_task, (data,)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Pin:
    """Only the pickler's memo holds it, so it is gone when the pickler is."""

    __slots__ = ("__weakref__", "submission")

    def __init__(self, submission: Submission) -> None:
        self.submission = submission

    def __reduce__(self) -> tuple[Any, ...]:
        _local.pin = weakref.ref(self)
        return entry_points.begin_task, ()


def current() -> Submission | None:
    state = vars(_local)
    pin = state["pin"]() if "pin" in state else None
    found: Submission | None = state["entered"][-1] if state.get("entered") else pin and pin.submission
    return found if found is not None and found._pid == os.getpid() else None


def prepare_fork(*objects: object) -> None:
    """Records the versions of what an initializer reaches, which the worker cannot do once the initializer has run."""
    if not registry.any_portable():
        return
    try:
        findings = search(objects)
        for origin in filter(None, map(entry_points.kernel_of, entry_points.origins)):
            roots = [definition.key for definition in findings.definitions if definition.owner is origin]
            for function in filter(is_notebook_function, [*objects, *findings.functions]):
                roots += by_value.globals_read_by(function)  # type: ignore[arg-type]
            origin.at_fork = origin.capture(POOL).reach(roots) if roots else {}
    except Exception:
        log_fault("preparing a fork")


def keep_current(owner: object, *objects: object, initializer: object = None, local: bool = True) -> None:
    """These objects, and those that the initializer makes, stay in `owner`'s workers, though no task may name them.

    So for as long as `owner` lives, what they read goes with every task.
    """
    try:
        staying = search(objects).definitions
        for origin in filter(None, map(entry_points.kernel_of, entry_points.origins)):
            classes = [each for each in _reached_by(initializer) if each.kind == "class"]
            found = origin.residents.setdefault(owner, (POOL if local else CLUSTER, weakref.WeakSet()))[1]
            found.update(each for each in [*staying, *classes] if each.owner is origin)
    except Exception:
        log_fault("noting what stays in workers")


def _reached_by(function: object) -> list[Definition]:
    from nbsafe.sending.inspection import reads_of

    found = search([function]).definitions
    for definition in found:
        found += [
            each for each in dict.fromkeys(search(reads_of(definition).values()).definitions) if each not in found
        ]
    return found
