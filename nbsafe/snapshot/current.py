"""What the pickle that this thread is writing is for. Adapters say so here, since a reducer is told nothing."""

from __future__ import annotations

import sys
import threading
from typing import Any

from nbsafe.hooks.state import ProcessState


class _Thread(threading.local):
    submission: Any = None  # a `sending.submission.Submission`, while an adapter has entered it
    outer_submissions: Any = None
    message: tuple[object, ...] | None = None  # while a library pickles for a related process: its arguments
    is_for_cluster = False  # and that process may be on another machine
    is_on_network = False  # the same, for a connection that the user made
    never_blocks = False  # nor need the message be small
    is_filling_a_pipe = False  # its latest message was a portable one that may block
    notes: Any = None  # a `pickling.values.Notes`, while nbsafe pickles a value itself


class _Current(ProcessState):
    def __init__(self) -> None:
        self.thread = _Thread()


state = _Current.here()


def submission() -> Any:
    return state.thread.submission


def is_announced() -> bool:
    return state.thread.message is not None or state.thread.notes is not None or submission() is not None


def is_starting_a_process() -> bool:
    contexts = (sys.modules.get(f"{package}.context") for package in ("multiprocessing", "multiprocess"))
    return any(context is not None and context.get_spawning_popen() is not None for context in contexts)


def is_for_own_workers(message: tuple[object, ...]) -> bool:
    """Workers have no adapters, so this tells their own pools' tasks from results and from the user's messages."""
    feeder = getattr(threading.current_thread(), "_target", None)
    is_task = any(type(each).__name__ == "_CallItem" for each in message)
    return is_task or getattr(feeder, "__qualname__", "") == "Pool._handle_tasks" or is_starting_a_process()
