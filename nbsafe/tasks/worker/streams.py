"""Stands in for `sys.stdout` and `sys.stderr`, and sends what a portable task prints to the kernel."""

from __future__ import annotations

import codecs
import io
import sys
from collections.abc import Iterable
from typing import Any

from nbsafe.hooks.patches import Patches
from nbsafe.tasks.worker.inheritance import Inheritance
from nbsafe.tasks.worker.running import Stage

NAMES = ("stdout", "stderr")


def install(patches: Patches) -> None:
    for name in NAMES:
        stream = getattr(sys, name)
        if stream is None or console_name(stream):  # else the initializer has sent it elsewhere
            patches.set_attribute(sys, name, Stream(name, stream.original if type(stream) is Stream else stream))


def console_name(stream: Any) -> str | None:
    """Which of the process's standard streams this is, or wraps."""
    if type(stream) is Stream:
        return stream.console
    if type(stream).__module__ == "ipykernel.iostream":
        return str(stream.name)
    try:
        name = {1: "stdout", 2: "stderr"}.get(stream.fileno())
    except Exception:
        name = None
    return name or ("stdout" if stream in Inheritance.here() else None)


@io.TextIOBase.register
class Stream:
    """Any other code's writes go to the original, so whatever keeps one of these goes on working."""

    encoding, errors, closed = "utf-8", "replace", False

    def __init__(self, console: str, original: Any) -> None:
        self.console, self.original = console, original
        self.buffer = _Bytes(self)

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        task = Stage.here().speaker()
        unsent = text if task is None else task.voice.write(self.console, text)
        if unsent and self.original is not None:
            self.original.write(unsent)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        task = Stage.here().speaker()
        if task is not None and task.voices:
            task.voice.flush(self.console)
        elif task is None and self.original is not None:
            self.original.flush()

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)


class _Bytes:
    """The stream's `buffer`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def write(self, data: bytes) -> int:
        self._stream.write(self._decode(bytes(data)))
        return len(data)

    def flush(self) -> None:
        self._stream.flush()

    def close(self) -> None:
        """A `TextIOWrapper` that a task puts around this closes it when it is collected."""

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream").original.buffer, name)
