"""Describes what a new process is for, in terms of the user's own objects. This is used in the kernel.

A library starts its workers with a function of its own, and the user's objects are somewhere among the arguments. So
its adapter puts a `Launcher` for that function in `hooks.launchers`, and the adapter for `Process.start` calls it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from nbsafe.libraries.listener import Objects


class Launch(NamedTuple):
    """What a process is started for."""

    call: str
    objects: Objects
    pool: object | None = None
    hangs: bool = False
    first: bool = True  # False when these objects have already gone to a sibling
    reported: bool = False  # the guard has heard of them from another hook
    replaces_workers: bool = False  # each worker retires after some tasks
    is_sent_code: bool = True  # False if it only ever runs what it was started with
    equip: Callable[[Any], object] | None = None  # given the process before it starts


# Takes the arguments of the function that a library's workers run.
Launcher = Callable[..., Launch]
