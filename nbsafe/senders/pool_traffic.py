"""What goes through one `Pool`'s pipes. The pool would wait for ever for any task or result that cannot be loaded."""

from __future__ import annotations

import pickle
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from nbsafe.definitions.parts import ATOMS
from nbsafe.definitions.registry import is_portable
from nbsafe.pickling.by_value import goes_by_value
from nbsafe.senders import calls, pickles
from nbsafe.senders.calls import Route, Task, unpack
from nbsafe.senders.departure import Returned
from nbsafe.senders.hooks import Hooks
from nbsafe.senders.pool_crew import Crew
from nbsafe.senders.pool_worker import could_not_load

_NO_JOB = -1  # the pool passes over an answer for a job that it does not have


class Traffic:
    """Runs on the pool's own threads. It must not refer to the pool, which would never close."""

    def __init__(self, hooks: Hooks, module: Any, route: Route, pool: Any) -> None:
        self._hooks, self._module, self._route, self._jobs = hooks, module, route, pool._cache
        writer, reader = pool._inqueue._writer, pool._outqueue._reader
        self._send, self._send_bytes, self._receive_bytes = pool._quick_put, writer._send_bytes, reader.recv_bytes
        self._loads = sys.modules[type(reader).__module__]._ForkingPickler.loads
        self._sending: Any = None
        self._cleared: dict[str, object] = {}  # notebook objects that these workers hold
        self._cleared_task: object = None  # a function that needs no others
        self._unanswered: dict[tuple[int, int], Any] = {}
        self.crew = Crew(module.__package__, pool._processes, self._unanswered)
        writer._send_bytes, pool._quick_put, pool._quick_get = self._write, self._put, self._get

    def _put(self, message: Any) -> None:
        if message is None:
            self._send(None)
            return
        job, index, function, args, kwargs = message
        self._unanswered[job, index] = message
        try:
            if (
                function is self._cleared_task
                and not kwargs
                and type(args) is tuple
                and ATOMS.issuperset(map(type, args))
            ):
                self._send_bytes(pickle.dumps(message))  # the same bytes; the time saved pays for the watching
            else:
                self._sending = message
                self._send(message)
        except Exception as error:
            self._hooks.attempt(self._explain, self._unanswered.pop(message[:2]), error)
            raise
        finally:
            self._sending = None

    def _explain(self, message: Any, error: Exception) -> BaseException | None:
        return calls.report_failure(self._hooks, self._route, self._name(message[0]), Task(*message[2:]), error)

    def _write(self, data: pickles.Data) -> None:
        """An error raised here becomes the task's result, where sending it would have killed a worker."""
        if (message := self._sending) is not None:
            if pickles.mentions_main(data):
                self._check(message, data)
            if message[2] is not self._cleared_task and self._goes_by_name_alone(message[2]):
                self._cleared_task = message[2]
        self._send_bytes(data)

    def _goes_by_name_alone(self, task: object) -> bool:
        is_plain = type(task) is FunctionType and not is_portable(task) and not goes_by_value(task)
        is_builtin = type(task) is BuiltinFunctionType and type(task.__self__) is ModuleType
        return self._route.pickler == "pickle" and (is_plain or is_builtin)

    def _check(self, message: Any, data: pickles.Data) -> None:
        try:
            self._hooks.attempt(self._refuse_if_unloadable, message, data)
        except Exception:
            if isinstance(data, memoryview):
                data.release()  # the traceback holds it, and Python 3.14 complains when it collects that
            raise

    def _refuse_if_unloadable(self, message: Any, data: pickles.Data) -> None:
        named = pickles.notebook_objects(data)
        if named := {name: obj for name, obj in named.items() if self._cleared.get(name) is not obj}:
            name, tasks = unpack(self._name(message[0]), Task(*message[2:]))
            calls.refuse_if_unloadable(self._hooks, self._route, name, named, tasks)
            self._cleared.update(named)

    def _name(self, job: int) -> str:
        lazy = isinstance(self._jobs.get(job), self._module.IMapIterator)
        return "Pool.imap" if lazy else "Pool.apply_async"

    def _get(self) -> Any:
        data = self._receive_bytes()
        try:
            message = self._loads(data)
        except Exception as error:
            if (message := self._hooks.attempt(self._as_failure, data, error)) is None:
                raise
        if message is None:
            return None
        job, index, (succeeded, outcome) = message
        sent = self._unanswered.pop((job, index), None)
        if sent is None:
            return _NO_JOB, index, None  # the worker died just after it had answered
        if not succeeded and (explained := self._hooks.attempt(self._explain_answer, sent, outcome)):
            return job, index, (False, explained)
        return message

    def _as_failure(self, data: pickles.Data, error: Exception) -> Any:
        job, index = pickles.leading_integers(data, 2)
        return job, index, (False, calls.report_unloadable_result(self._hooks, self._route, data, error) or error)

    def _explain_answer(self, sent: Any, error: Any) -> BaseException | None:
        if type(error) is self._module.MaybeEncodingError:
            kind: Returned = "exception" if "ExceptionWithTraceback" in error.value else "result"
            calls.report_unsent_result(self._hooks, self._route, error, kind)
        elif f", in {could_not_load.__name__}\n" in calls.remote_traceback(error):
            return self._explain(sent, error)
        return None
