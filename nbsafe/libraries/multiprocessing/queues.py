"""The adapter for `Queue.put`, in multiprocessing and multiprocess. It runs in the kernel.

The queue pickles later, on its own thread. So a message with portable code is pickled here, with the values of now.
"""

from __future__ import annotations

from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS
from nbsafe.definitions.registry import any_portable
from nbsafe.libraries.hooks import STALE_VALUES, Hooks, Proceed
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import current
from nbsafe.snapshot.sending.search import search


def _holds_portable_code(obj: object) -> bool:
    return registry.is_portable(type(obj)) or bool((found := search([obj])).definitions or found.functions)


def _pickled_now(pickler: Any, obj: object) -> object:
    try:
        with current.pickling(never_blocks=True):
            return OnLoad(pickler.loads, bytes(pickler.dumps(obj)))
    except Exception:  # the queue will fail too, and report that in its own way
        return obj


def hook_queue(hooks: Hooks, module: Any) -> None:
    kinds = (module.Queue, module.JoinableQueue)  # not their subclasses, which belong to executors

    def put(proceed: Proceed, queue: Any, /, obj: object, *rest: Any, **named: Any) -> Any:
        if any_portable() and type(obj) not in ATOMS and type(queue) in kinds and _holds_portable_code(obj):
            obj = _pickled_now(module._ForkingPickler, obj)
        return proceed(queue, obj, *rest, **named)

    for kind in kinds:
        hooks.around(kind, "put", risk=STALE_VALUES)(put)
