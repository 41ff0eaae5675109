"""The hooks through which a worker catches a portable task's output."""

from __future__ import annotations

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.tasks.protocol import Orders
from nbsafe.tasks.worker import displays, logs, streams


def install(patches: Patches) -> None:
    with surviving("catching a task's output"):
        streams.install(patches)
        logs.install(patches)
        displays.install(patches)


def begin_cell(orders: Orders) -> None:
    with surviving("closing the figures of earlier tasks"):
        displays.begin_cell(orders)
