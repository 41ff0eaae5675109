"""The adapter for Spark, whose pickles are for workers though nbsafe does not see its calls. It runs in the kernel.

Left alone, such a pickle would count as a file of cloudpickle's, and hold only the set-up cells that its code uses.
"""

from __future__ import annotations

from typing import Any

from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.snapshot.pickling.references import for_workers


def hook_serializers(hooks: Hooks, serializers: Any) -> None:
    @hooks.around(serializers.CloudPickleSerializer, "dumps")
    def dumps(proceed: Proceed, /, *args: Any, **named: Any) -> Any:
        with for_workers():
            return proceed(*args, **named)
