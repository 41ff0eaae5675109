"""`Queue.put`, in multiprocessing and multiprocess. The queue pickles later, on its own thread."""

from __future__ import annotations

import contextlib
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS
from nbsafe.definitions.registry import any_portable
from nbsafe.senders.hooks import STALE_VALUES, Hooks, Proceed
from nbsafe.sending.search import search
from nbsafe.wire import current


class _Pickled:
    def __init__(self, pickler: Any, obj: object) -> None:
        thread = current.state.thread
        thread.never_blocks = True  # the queue's own thread waits for room in the pipe
        try:
            self._reduced = pickler.loads, (bytes(pickler.dumps(obj)),)
        finally:
            thread.never_blocks = False

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def hook_queue(hooks: Hooks, module: Any) -> None:
    kinds = (module.Queue, module.JoinableQueue)  # not their subclasses, which belong to executors

    def takes_no_values(given: tuple[Any, ...]) -> bool:
        return not any_portable() or len(given) < 2 or type(given[1]) in ATOMS or type(given[0]) not in kinds

    def put(proceed: Proceed, queue: Any, obj: object, *rest: Any, **named: Any) -> Any:
        if registry.is_portable(type(obj)) or (found := search([obj])).definitions or found.functions:
            with contextlib.suppress(Exception):  # the queue will fail too, and report that in its own way
                obj = _Pickled(module._ForkingPickler, obj)
        return proceed(queue, obj, *rest, **named)

    for kind in kinds:
        hooks.around(kind, "put", unless=takes_no_values, risk=STALE_VALUES)(put)
