"""What goes through one `Pool`'s pipes. The pool would wait for ever for any task or result that cannot be loaded."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from nbsafe.libraries import failures, pickles
from nbsafe.libraries.hooks import Hooks
from nbsafe.libraries.listener import Returned
from nbsafe.libraries.multiprocessing import picklers
from nbsafe.libraries.multiprocessing.pool_crew import Crew
from nbsafe.libraries.multiprocessing.pool_worker import could_not_load
from nbsafe.libraries.tasks import Task
from nbsafe.snapshot.route import Route
from nbsafe.tasks.kernel import host

_NO_JOB = -1  # the pool passes over an answer for a job that it does not have


class Traffic:
    """Runs on the pool's own threads.

    Only the pool refers to it, and it does not refer to the pool. A cycle would keep the pipes open until a collection.
    """

    def __init__(self, hooks: Hooks, module: Any, route: Route, pool: Any) -> None:
        self._hooks, self._module, self._route, self._jobs = hooks, module, route, pool._cache
        reader = pool._outqueue._reader
        self._send, self._receive_bytes = pool._quick_put, reader.recv_bytes
        self._writer, self._job, self._send_in_job = pool._inqueue._writer, _NO_JOB, self._send
        self._connection = sys.modules[type(reader).__module__]
        self._host = host.Host.here()
        self._unanswered: dict[tuple[int, int], Any] = {}
        self._explained: tuple[object, BaseException | None] = (None, None)
        self.crew = Crew(module.__package__, pool._processes, self._unanswered)
        pool._quick_put, pool._quick_get = self._put, self._get

    def _put(self, message: Any) -> None:
        if message is None:  # the pool is ending
            self.crew.disband()
            self._send(None)
            return
        job, index = message[0], message[1]
        self._unanswered[job, index] = message
        if job != self._job and index:  # the second task of a map
            self._job, self._send_in_job = job, self._hooks.attempt(self._sender_for_a_map) or self._send
        try:
            (self._send_in_job if job == self._job else self._send)(message)
        except Exception as error:
            del self._unanswered[job, index]
            self._hooks.attempt(self._explain_unpicklable, message, error)
            raise

    def _sender_for_a_map(self) -> Callable[[object], None] | None:
        """Pays for the watching: `Connection.send` spends most of a tiny task's time on making a new pickler.

        This makes one of the same class for the whole map, unless the user has replaced any part of the way.
        """
        pickler, trial = picklers.of_messages(self._connection)
        if not picklers.is_written_in(self._send, self._connection.__name__) or pickler != "pickle" or trial is None:
            return None
        pieces: list[bytes] = []
        shared = self._connection._ForkingPickler(SimpleNamespace(write=pieces.append))
        write = self._writer._send_bytes

        def send(message: object) -> None:
            try:
                shared.dump(message)
                data = b"".join(pieces)
            finally:
                shared.clear_memo()
                pieces.clear()
            write(data)

        return send

    def _explain_unpicklable(self, message: Any, error: Exception) -> None:
        failures.report_unpicklable(self._hooks, self._route_of(message[0]), Task(*message[2:]), error)

    def _explain_unloadable(self, message: Any, error: Exception, traceback: str) -> BaseException | None:
        likeness = message[0], type(error), str(error)
        if self._explained[0] != likeness:  # every task of a long `imap` may fail in the same way
            route, sent = self._route_of(message[0]), [Task(*message[2:])]
            self._explained = likeness, failures.report_unloadable(self._hooks, route, sent, traceback)
        return copy.copy(self._explained[1])  # the one that is raised will refer to the pool, through its traceback

    def _route_of(self, job: int) -> Route:
        is_lazy = isinstance(self._jobs.get(job), self._module.IMapIterator)
        return self._route._replace(call="Pool.imap" if is_lazy else "Pool.apply_async")

    def _get(self) -> Any:
        data = self._receive_bytes()
        if self._host.mailbox is not None:  # else there has been no portable task
            host.catch_up()
        try:
            message = self._connection._ForkingPickler.loads(data)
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
        return job, index, (False, failures.report_unloadable_result(self._hooks, self._route, data, error) or error)

    def _explain_answer(self, sent: Any, error: Any) -> BaseException | None:
        if type(error) is self._module.MaybeEncodingError:
            kind: Returned = "exception" if "ExceptionWithTraceback" in error.value else "result"
            failures.report_unsent_result(self._hooks, self._route, error, kind)
        elif f", in {could_not_load.__name__}\n" in (traceback := failures.remote_traceback(error)):
            return self._explain_unloadable(sent, error, traceback)
        return None
