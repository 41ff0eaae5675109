"""Loads a pickle in a real new process, to learn whether a worker could. The process does nothing else, and is ended.

This is the kernel's side; `new_process_worker.py` is the other.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from typing import Any, BinaryIO, Literal, NamedTuple

from nbsafe.guard import new_process_worker
from nbsafe.libraries.hooks import unwatched


class LoadOutcome(NamedTuple):
    kind: Literal["loaded", "unsent", "raised", "died", "slow"]
    detail: str = ""  # the class of the exception, the note on it, or the exit code


class _PickleFile:
    """A file that is written when this object is pickled, and that arrives as its path.

    That is while a spawned process starts, the only time when locks and queues may travel. The bytes go through a file
    because `start` would block for good if the child died with a large pickle left to read.
    """

    def __init__(self, write: Callable[[BinaryIO], object], path: str) -> None:
        self._write, self.path = write, path

    def write(self) -> str:
        with open(self.path, "wb") as file:
            self._write(file)
        return self.path

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.write(),)


def load(
    write: Callable[[BinaryIO], object], timeout: float, *, fork: bool = False, unpickler: str = "pickle"
) -> LoadOutcome:
    """`write` puts the pickle in the file that it is given. `unpickler` names the module whose `load` reads it."""
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="nbsafe-check-") as folder, ours, theirs:
        file = _PickleFile(write, os.path.join(folder, "object.pickle"))
        arguments = (file.write() if fork else file, unpickler, theirs)
        process = context.Process(target=new_process_worker.load, args=arguments, daemon=True)
        try:
            with unwatched(), _without_debugger(), _leaving_the_default_method():
                process.start()
        except Exception as error:
            if not os.path.exists(file.path):
                raise  # no process can be started here, whatever the object
            return LoadOutcome("unsent", type(error).__name__)
        try:
            if not wait([ours, process.sentinel], timeout):
                return LoadOutcome("slow")
            if not ours.poll():
                process.join()
                return LoadOutcome("died", str(process.exitcode))
            note = ours.recv()
            return LoadOutcome("loaded") if note is None else LoadOutcome("raised", note)
        finally:
            process.kill()
            process.join()
            process.close()


@contextlib.contextmanager
def _leaving_the_default_method() -> Iterator[None]:
    """Spawning fixes the default start method, and the user's later `set_start_method` would fail."""
    was_unset = multiprocessing.get_start_method(allow_none=True) is None
    try:
        yield
    finally:
        if was_unset:
            multiprocessing.set_start_method(None, force=True)


def _without_debugger() -> Any:
    """JupyterLab's debugger would rewrite the child's command line, and the child would wait for it to attach."""
    return getattr(sys.modules.get("pydevd"), "skip_subprocess_arg_patch", contextlib.nullcontext)()
