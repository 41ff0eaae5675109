"""Libraries whose pickles are for workers, but whose calls nbsafe does not see. This runs in the kernel.

Left alone, such a pickle would be treated as a file: it would hold only names, or with cloudpickle only the set-up
cells that its code uses. One `for_workers()` around the library's pickling gives it everything.
"""

from __future__ import annotations

from typing import Any

from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.snapshot.pickling.references import for_workers


def _pickle_for_workers(proceed: Proceed, /, *args: Any, **named: Any) -> Any:
    with for_workers():
        return proceed(*args, **named)


def hook_spark(hooks: Hooks, serializers: Any) -> None:
    hooks.around(serializers.CloudPickleSerializer, "dumps")(_pickle_for_workers)


def hook_dask_tokens(hooks: Hooks, tokenize: Any) -> None:
    """Dask names a task by a digest of its pickle, which it also loads. That must not make a frozen copy each time."""
    hooks.around(tokenize, "_normalize_pickle")(_pickle_for_workers)
