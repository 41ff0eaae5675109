"""The user's own objects, as an adapter reads them out of what a library hands to its workers."""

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
