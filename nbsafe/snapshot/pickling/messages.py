"""Marks the pickles that a library makes as messages, so that a tag can tell them from files. In any process.

A message goes straight to a related process, and is read there once: a result, or what the user puts on a `Queue`.
"""

from __future__ import annotations

import functools
from typing import Any

from nbsafe.hooks.patches import Patches
from nbsafe.snapshot import current


def announce_messages(patches: Patches, owner: Any, name: str, *, on_cluster: bool = False) -> None:
    """Say that whatever this function pickles is a message."""
    dump = getattr(owner, name)

    @functools.wraps(dump)
    def dump_message(*args: Any, **named: Any) -> Any:
        __tracebackhide__ = True
        with current.pickling(message=args, is_for_cluster=on_cluster):
            return dump(*args, **named)

    patches.set_attribute(owner, name, dump_message)


def announce_other_messages(patches: Patches) -> None:
    """Do that for loky and Dask, which have picklers of their own. by_value.py does it for multiprocessing's."""
    for name in ("distributed.protocol.pickle", "distributed.client"):
        patches.when_imported(name, lambda module: announce_messages(patches, module, "dumps", on_cluster=True))
    for name in ("loky.backend.reduction", "joblib.externals.loky.backend.reduction"):
        patches.when_imported(name, lambda reduction: announce_messages(patches, reduction, "dump"))
