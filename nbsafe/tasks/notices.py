"""The diagnostics about a task's settings and output. They are shown in the kernel; a worker asks with `task.tell`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence


def setting_stays(group: str, key: str, why: str) -> None:
    what = f"`{key}` in {group}" if key else group
    advice = "set it in a cell that starts with `%%portable --setup`, which also runs in each worker"
    _show("NB306", f"workers will not have the kernel's {'value of ' if key else ''}{what}", key, advice, why)


def settings_conflict(groups: Sequence[str]) -> None:
    message = f"tasks on one worker's threads need different settings: {', '.join(groups)}"
    note = "these belong to the whole process, so for as long as the tasks overlap, all have those of the latest"
    advice = "wait for the earlier tasks before you submit with other settings, or start with `threads_per_worker=1`"
    _show("NB309", message, ", ".join(groups), advice, note)


def output_cut(limit: int, unit: str) -> None:
    note = "the tasks go on, and their results are whole"
    advice = "show less, or have each task write to a file of its own"
    _show("NB408", f"the output of this cell's tasks was cut at {limit:,} {unit}", "", advice, note)


def _show(code: str, message: str, path: str, advice: str, note: str) -> None:
    from nbsafe.diagnostics.model import Diagnostic  # workers import this module only to name its functions
    from nbsafe.diagnostics.output import show

    with contextlib.suppress(OSError, ValueError):  # a closed stream
        show(Diagnostic(code, message, path, advice, (note,)))
