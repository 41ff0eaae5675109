"""Tasks that workers can import."""

import multiprocessing
import os
import sys
import threading

METHODS = [method for method in ("spawn", "forkserver", "fork") if method in multiprocessing.get_all_start_methods()]


class Picky(Exception):
    """Pickles, but cannot be unpickled."""

    def __init__(self, value, limit):
        super().__init__(f"{value} is over {limit}")


class Brittle:
    """Pickles, but raises as it is unpickled."""

    def __reduce__(self):
        return open, ("no such file",)


def raise_holding_a_lock():
    raise ValueError(threading.Lock())


def fail_at_first(folder):
    """An initializer that works once the pool has replaced its worker."""
    if not (folder / "tried").exists():
        (folder / "tried").touch()
        raise OSError("busy")


def exit_if_negative(value):
    if value < 0:
        os._exit(-value)
    return value


def answer_then_exit(value):
    """The worker ends while it waits for its next task, and leaves the queue's lock free."""
    inbox = sys._getframe(1).f_locals["inqueue"]
    inbox._receive = lambda: os._exit(1)
    return value


def raise_picky(value):
    if value > 1:
        raise Picky(value, 1)
    return value


def count_to(limit):
    yield from range(limit)


def type_name(value):
    return type(value).__name__


def remember(*values):
    pass


class Reporter(multiprocessing.get_context("spawn").Process):
    def __init__(self, pipe):
        super().__init__()
        self.pipe = pipe

    def run(self):
        self.pipe.send("ran")
