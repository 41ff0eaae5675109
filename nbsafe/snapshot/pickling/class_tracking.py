"""Keeps an unmarked class one class when it reaches a worker both in a global and in an argument.

cloudpickle knows a class again by an id that it keeps in a private table. joblib before 1.6 has its own copy of
cloudpickle, with another table, so `isinstance(argument, Global)` would be false.
"""

from __future__ import annotations

from typing import Any

from nbsafe.hooks.patches import Patches

TABLES = ("_DYNAMIC_CLASS_TRACKER_BY_CLASS", "_DYNAMIC_CLASS_TRACKER_BY_ID")


def share_with_joblib(patches: Patches) -> None:
    """Have cloudpickle use the tables of joblib's copy, once that is imported. Kernel and workers both do so."""

    def share(copy: Any) -> None:
        from cloudpickle import cloudpickle

        for name in TABLES:
            theirs = getattr(copy, name)
            theirs.update({**getattr(cloudpickle, name), **theirs})
            patches.set_attribute(cloudpickle, name, theirs)

    patches.when_imported("joblib.externals.cloudpickle.cloudpickle", share)
