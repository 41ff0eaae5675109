"""Stands in for a worker's `sys.stdout` and `sys.stderr`, and sends what a portable task prints to the kernel."""

from __future__ import annotations

import codecs
import io
import os
import sys
import threading
import time
from functools import partial
from typing import Any

from nbsafe.hooks.patches import Patches
from nbsafe.tasks import calling_cell
from nbsafe.tasks.calling_cell import CHARACTERS
from nbsafe.tasks.output import running
from nbsafe.tasks.output.running import KernelsOutput

_LONGEST_LINE = 65536  # characters; a longer one is sent in pieces
_REDRAW_INTERVAL = 0.05  # seconds


def install(patches: Patches) -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None or console_name(stream):  # else the initializer has sent it elsewhere
            patches.set_attribute(sys, name, Stream(name, stream.original if type(stream) is Stream else stream))
    patches.when_imported("tqdm.notebook", partial(_hook_tqdm, patches))
    # `position=1` and nested bars move the cursor by lines, and a notebook would keep each of those.
    patches.when_imported("tqdm.std", lambda module: patches.set_attribute(module.tqdm, "moveto", lambda bar, n: None))


def console_name(stream: Any) -> str | None:
    """Say which of the process's standard streams this is, or wraps: "stdout" or "stderr". None for any other."""
    if type(stream) is Stream:
        return stream.console
    if type(stream).__module__ == "ipykernel.iostream":
        return str(stream.name)
    try:
        name = {1: "stdout", 2: "stderr"}.get(stream.fileno())
    except Exception:
        name = None
    return name or ("stdout" if stream is not None and stream in KernelsOutput.here() else None)


class Stream(io.TextIOBase):
    """A worker's `sys.stdout` or `sys.stderr`. What a portable task writes to it goes to the kernel.

    What other code writes goes to the original stream, so whatever keeps one of these goes on working.
    """

    encoding, errors = "utf-8", "replace"

    def __init__(self, console: str, original: Any) -> None:
        self.console, self.original = console, original
        self.buffer = _Buffer(self)

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if (line := self._line()) is not None:
            line.add(text)
        elif self.original is not None:
            self.original.write(text)
        return len(text)

    def flush(self) -> None:
        if (line := self._line()) is not None:
            line.send()
        elif self.original is not None:
            self.original.flush()

    def _line(self) -> _Line | None:
        """Give this thread's unfinished line. None outside a portable task."""
        if (task := running.current()) is None:
            return None
        key = self.console, threading.get_ident()
        line: _Line = task.unfinished_lines.get(key) or task.unfinished_lines.setdefault(key, _Line(task, self))
        return line

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return super().fileno() if self.original is None else int(self.original.fileno())

    def detach(self) -> Any:
        """Stay usable, after `sys.stdout = io.TextIOWrapper(sys.stdout.detach(), encoding="utf-8")`."""
        return self.buffer

    def close(self) -> None:
        """Stay open for later tasks, as after `with open(path, "w") if path else sys.stdout as file:`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)


class _Buffer(io.BufferedIOBase):
    """The stream's `buffer`."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.name = stream, f"<{stream.console}>"
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def write(self, data: Any) -> int:
        self._stream.write(self._decode(bytes(data)))
        return len(data)

    def flush(self) -> None:
        self._stream.flush()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._stream.fileno()

    def close(self) -> None:
        """Stay open: a `TextIOWrapper` that a task puts around this closes it when it is collected."""


class _Line:
    """What one thread of a task has written to one stream, and not yet sent."""

    def __init__(self, task: running.TaskOutput, stream: Stream) -> None:
        self._tell, self._limits, self._stream = task.tell, task.limits, stream
        self._writer = os.urandom(8)
        self._text, self._redrawn_at = "", 0.0
        self._is_open = False  # the kernel has been sent the start of this line

    def add(self, text: str) -> None:
        """Take more text. Send it as far as its last newline, and the rest too if that is a redraw or is very long."""
        self._text += text
        if "\n" in text:
            lines, _, rest = self._text.rpartition("\n")
            self._text = lines + "\n"
            self.send()
            self._text = rest
        if "\r" in text or len(self._text) > _LONGEST_LINE:
            self.send()

    def send(self, *, is_last: bool = False) -> None:
        """Send the text that is held. A redraw that comes too soon after the last is held a while longer.

        `is_last` means that the task has ended. If the kernel cannot be reached, the original stream gets the text.
        """
        text = self._text
        is_redrawn = "\r" in text and "\n" not in text and not is_last
        if is_redrawn and time.monotonic() - self._redrawn_at < _REDRAW_INTERVAL and len(text) <= _LONGEST_LINE:
            return
        if not text and not (is_last and self._is_open):
            return
        self._text, self._is_open = "", not text.endswith("\n")
        if is_redrawn:  # it takes no more room in the notebook, so it does not count
            self._redrawn_at = time.monotonic()
        elif not self._limits.send(CHARACTERS, len(text)):
            return
        is_sent = self._tell(_show_text, self._stream.console, text, self._writer, is_redrawn, is_last)
        if not is_sent and self._stream.original is not None:
            self._stream.original.write(text)


def _show_text(stream: str, text: str, writer: bytes, is_redrawn: bool, is_last: bool) -> None:
    """In the kernel: write a task's text under its cell. At the limit it is cut, at the end of a line if possible."""
    cell = calling_cell.current()
    if not is_redrawn and (room := cell.limits.show(CHARACTERS, len(text))) < len(text):
        text = text[: text.rfind("\n", 0, room) + 1] or text[:room]
    cell.write(stream, text, writer, is_last=is_last)


def _hook_tqdm(patches: Patches, module: Any) -> None:
    """Make tqdm's notebook bar a text bar. Its widget would stay at 0%, since no front end can reach a worker."""
    notebook_bar = module.tqdm_notebook
    text_bar = notebook_bar.__base__
    for name, member in vars(text_bar).items():
        if name in vars(notebook_bar) and name not in ("__doc__", "__module__", "__init__"):
            patches.set_attribute(notebook_bar, name, member)

    def __init__(bar: Any, *args: Any, display: bool = True, **named: Any) -> None:
        if isinstance(named.get("ncols"), str):  # a widget's width, such as "400px"
            del named["ncols"]
        if len(args) < 5 and named.get("file") in (None, sys.stderr):  # the fifth is `file`
            named["file"] = sys.stdout  # stderr is shown in red
        text_bar.__init__(bar, *args, **named)

    patches.set_attribute(notebook_bar, "__init__", __init__)
    patches.set_attribute(notebook_bar, "colour", None)
