"""`Queue.put`, in multiprocessing and multiprocess. The queue pickles later, on its own thread."""

from __future__ import annotations

from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS
from nbsafe.definitions.registry import any_portable
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import current
from nbsafe.snapshot.sending.search import search


def _pickled_now(pickler: Any, obj: object) -> object:
    thread = current.state.thread
    thread.never_blocks = True  # the queue's own thread waits for room in the pipe
    try:
        return OnLoad(pickler.loads, bytes(pickler.dumps(obj)))
    except Exception:  # the queue will fail too, and report that in its own way
        return obj
    finally:
        thread.never_blocks = False


def hook_queue(hooks: Hooks, module: Any) -> None:
    kinds = (module.Queue, module.JoinableQueue)  # not their subclasses, which belong to executors

    def takes_no_values(given: tuple[Any, ...]) -> bool:
        return not any_portable() or len(given) < 2 or type(given[1]) in ATOMS or type(given[0]) not in kinds

    def put(proceed: Proceed, queue: Any, obj: object, *rest: Any, **named: Any) -> Any:
        if registry.is_portable(type(obj)) or (found := search([obj])).definitions or found.functions:
            obj = _pickled_now(module._ForkingPickler, obj)
        return proceed(queue, obj, *rest, **named)

    for kind in kinds:
        hooks.around(kind, "put", unless=takes_no_values, risk=STALE_VALUES)(put)
