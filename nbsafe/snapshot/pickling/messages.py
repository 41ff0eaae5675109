"""Marks the pickles that a library makes as messages, for the tag to tell them from saved files."""

from __future__ import annotations

import functools
from typing import Any

from nbsafe.hooks.patches import Patches
from nbsafe.snapshot import current


def announce_messages(patches: Patches, owner: Any, name: str, *, on_cluster: bool = False) -> None:
    """Says that what this function pickles goes straight to a related process, and is read there once."""
    dump = getattr(owner, name)

    @functools.wraps(dump)
    def dump_message(*args: Any, **named: Any) -> Any:
        __tracebackhide__ = True
        thread = current.state.thread
        outer = thread.message, thread.is_for_cluster, thread.submission, thread.outer_submissions
        thread.message, thread.is_for_cluster = args, on_cluster
        try:
            return dump(*args, **named)
        finally:
            thread.message, thread.is_for_cluster, thread.submission, thread.outer_submissions = outer

    patches.set_attribute(owner, name, dump_message)


def announce_other_messages(patches: Patches) -> None:
    """loky and Dask have picklers of their own."""
    for name in ("distributed.protocol.pickle", "distributed.client"):
        patches.when_imported(name, lambda module: announce_messages(patches, module, "dumps", on_cluster=True))
    for name in ("loky.backend.reduction", "joblib.externals.loky.backend.reduction"):
        patches.when_imported(name, lambda reduction: announce_messages(patches, reduction, "dump"))
