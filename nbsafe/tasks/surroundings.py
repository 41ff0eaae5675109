"""Puts together what surrounds a call's tasks. This runs in the kernel, and is all that adapters need of this package.

surround(call)      at the call: reads the settings and notes the calling cell
note_start(...)     before a worker starts: notes the settings that it inherits
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.task import Surrounding
from nbsafe.tasks import calling_cell, mailbox
from nbsafe.tasks.failures import Failures
from nbsafe.tasks.messages import Messages
from nbsafe.tasks.output import NoOutput, Output, displays, running
from nbsafe.tasks.settings.applying import LATE_START, OwnSettings
from nbsafe.tasks.settings.comparing import KernelSettings

if TYPE_CHECKING:
    from nbsafe.snapshot.call import Call

STALE_SETTINGS = "workers may not have the settings that the notebook has changed"


class _Kernel(ProcessState):
    """It outlives `%reload_ext`, as warm workers do."""

    def __init__(self) -> None:
        self.shell: Any = None  # None while nbsafe is not loaded
        self.config: Any = None  # what `%config NBSafe` sets
        self.used_pools: weakref.WeakSet[object] = weakref.WeakSet()  # they have had a portable task


def install(patches: Patches, shell: Any, config: Any) -> None:
    """Let calls be surrounded, for as long as nbsafe is loaded."""
    kernel = _Kernel.here()
    kernel.shell, kernel.config = shell, config
    patches.on_undo(mailbox.close)
    patches.on_undo(lambda: setattr(kernel, "shell", None))
    KernelSettings.here().install(patches)
    patches.at_fork(before=running.before_fork, in_child=running.note_inheritance)


def calling_cell_now() -> calling_cell.CallingCell:
    return calling_cell.now(_Kernel.here().shell)


def messages_for(cell: calling_cell.CallingCell) -> Messages:
    return Messages(mailbox.folder(), cell.number)


def surround(
    call: Call,
    messages: Callable[[calling_cell.CallingCell], Messages] = messages_for,
    failures: Callable[[calling_cell.CallingCell, str], Surrounding] | None = None,
    is_on_this_machine: bool = True,
) -> None:
    """Give the call its surroundings. Call this on the thread that makes the call, since some settings are a thread's.

    Only the reading is done now. The rest waits until the call turns out to be portable. Dask has its own `messages`
    and `failures`.
    """
    kernel, settings, route = _Kernel.here(), KernelSettings.here(), call.route
    reading, cell, shows_output = settings.read(), calling_cell_now(), kernel.config.worker_output
    figures = displays.figure_options()
    sweep = call.sweep if route.is_local else None  # Dask has its own bar and futures
    status = calling_cell.StatusLine(cell) if sweep and kernel.config.progress else None

    def surroundings(values: Surrounding | None) -> list[Surrounding]:
        """Give the list, outermost first. `values` is the replica's surrounding, or None for an unmarked call.

        `Messages` is first, since the others need `task.tell`. The sweep is last, since it needs the `Chunk` that
        `Failures` makes.
        """
        if values is None:  # a worker keeps the last portable task's settings and hooks until it is told otherwise
            return [OwnSettings(), NoOutput()] if route.pool in kernel.used_pools else []
        with surviving("sending the kernel's settings", STALE_SETTINGS):
            on_threads, to_kernel = route.start_method == "cluster", messages(cell)
            kernel.used_pools.add(route.pool)
            return [
                to_kernel,
                settings.for_pool(route.pool, reading, cell.count, on_threads, is_on_this_machine),
                Output(cell.count, figures, on_threads) if shows_output and to_kernel.address else NoOutput(),
                values,
                failures(cell, to_kernel.address) if failures else Failures(route.call, cell.count, to_kernel.address),
                *([sweep.begin(to_kernel.address, status)] if sweep else []),
            ]
        return [values]

    call.surround = surroundings


def note_start(process: object, route: Route, *, has_initializer: bool) -> None:
    """Note the settings that a process is about to inherit, as the kernel may undo them later."""
    kernel, settings = _Kernel.here(), KernelSettings.here()
    with surviving("noting the settings that a worker inherits"):
        reading = settings.read()
        inherited = settings.note_start(reading, route, has_initializer=has_initializer)
        if route.pool in kernel.used_pools and (changes := settings.late_start(reading, route.pool, inherited)):
            setattr(process, LATE_START, changes)
