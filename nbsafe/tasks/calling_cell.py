"""The cell that made a call, as the place where its tasks' output belongs. This runs in the kernel.

Output arrives on other threads, perhaps while a later cell runs. So a `CallingCell` is made at the call, and remembers
the streams and the request of that moment. `%%capture` and `redirect_stdout` around the call then work as for a loop.

Several workers write at once. Whole lines go straight to the stream. A line that a task keeps redrawing, such as its
own progress bar, is shown in a `StatusLine` until it ends, so that it can overwrite nothing else.
"""

from __future__ import annotations

import contextvars
import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from nbsafe.hooks.state import ProcessState, context_for_output
from nbsafe.tasks import notices

_CELLS_KEPT = 1000  # output for an older one goes to the latest
_PATIENCE = 0.2  # seconds for which the start of a line waits for its end, so that most lines are shown whole

_current: contextvars.ContextVar[CallingCell] = contextvars.ContextVar("nbsafe_calling_cell")


class _CallingCells(ProcessState):
    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.by_number: dict[int, CallingCell] = {}
        self.latest: tuple[object, CallingCell | None] = (None, None)  # and what it was made from
        self.unsettled: dict[CallingCell, None] = {}  # those with unfinished lines


def now(shell: Any) -> CallingCell:
    """Give the calling cell for a call that is being made on this thread. A loop's calls share one."""
    cells = _CallingCells.here()
    place = shell.execution_count, shell.display_pub, getattr(shell, "parent_header", None), sys.stdout, sys.stderr
    latest_place, cell = cells.latest
    if cell is None or place != latest_place:
        cell = CallingCell(next(cells.numbers), shell)
        cells.latest, cells.by_number[cell.number] = (place, cell), cell
        cells.by_number.pop(cell.number - _CELLS_KEPT, None)
    return cell


def numbered(number: int) -> CallingCell:
    """Give the calling cell that a worker's message names, or the latest if that one is no longer kept."""
    cells = _CallingCells.here().by_number
    return cells.get(number) or cells[max(cells.copy())]


def current() -> CallingCell:
    """Give the calling cell of the task whose message is being delivered."""
    return _current.get()


def redraw_all() -> None:
    """Bring every cell's unfinished lines up to date. The mailbox's thread calls this at each tick."""
    for cell in list(_CallingCells.here().unsettled):
        cell.run(cell.show_unfinished_lines)


class CallingCell:
    """Where one call's output goes. Hold `mailbox.OUTPUT_LOCK` to use it."""

    def __init__(self, number: int, shell: Any) -> None:
        self.number, self.count = number, int(shell.execution_count)
        self.limits = Limits()
        self.warnings_shown: dict[str, dict[Any, Any]] = {}  # by module, as `__warningregistry__` is
        self.publisher, self.streams = shell.display_pub, {"stdout": sys.stdout, "stderr": sys.stderr}
        self.request = dict(getattr(shell, "parent_header", None) or {}).get("header")  # None in a terminal
        self._context = context_for_output()
        self._unfinished: dict[tuple[str, object], tuple[str, float]] = {}  # by stream and writer; and since when
        self._open_lines: dict[str, set[object]] = {}  # by stream: the writers of its last line, if that has no end
        self._bars = StatusLine(self)

    def run(self, function: Callable[..., object], *args: Any) -> None:
        """Call a function so that whatever it shows appears under this cell."""

        def as_current() -> None:
            _current.set(self)
            function(*args)

        self._context.copy().run(as_current)

    def write(self, stream: str, text: str, writer: object, *, is_last: bool = False) -> None:
        """Show what one thread of one task has printed. `is_last` means that it will print no more.

        `writer` stands for that thread. Whole lines are written at once. What follows the last newline is held, until
        its line ends or `show_unfinished_lines` shows it.
        """
        earlier, since = self._unfinished.pop((stream, writer), ("", time.monotonic()))
        lines, newline, rest = (earlier + text).rpartition("\n")
        if newline and "\r" in earlier:  # the first line was a bar, of which only the last state is left
            bar, *others = lines.split("\n")
            lines = "\n".join([last_drawn(bar), *others])
        if is_last and "\r" in rest:
            rest = last_drawn(rest) + "\n" if last_drawn(rest).strip() else ""
        if lines + newline or (is_last and rest):
            self._write_now(stream, lines + newline + (rest if is_last else ""), writer)
        if rest and not is_last:
            self._unfinished[stream, writer] = without_overdrawn(rest), time.monotonic() if newline else since
            _CallingCells.here().unsettled[self] = None
        elif "\r" in earlier:
            self.show_unfinished_lines()

    def show_unfinished_lines(self) -> None:
        """Show the held text: redrawn lines in the status line, and any other once it has waited `_PATIENCE`."""
        bars = []
        for (stream, writer), (text, since) in list(self._unfinished.items()):
            if "\r" in text:
                bars.append(last_drawn(text))
            elif time.monotonic() - since > _PATIENCE:
                del self._unfinished[stream, writer]
                self._write_now(stream, text, writer)
        self._bars.show("\n".join(filter(str.strip, bars)))
        if not self._unfinished:
            _CallingCells.here().unsettled.pop(self, None)

    def _write_now(self, name: str, text: str, writer: object) -> None:
        """Write to the cell's stream.

        Dots from several tasks share a line, but a whole line from another task begins on a new one.
        """
        writers = self._open_lines.setdefault(name, set())
        if "\n" in text:
            text = "\n" + text if writers and writer not in writers else text
            writers.clear()
        if not text.endswith("\n"):
            writers.add(writer)
        stream: Any = self.streams[name]
        if getattr(stream, "closed", False):  # the call was inside `redirect_stdout`, which has ended
            stream = getattr(sys, name)
        if stream is not None and not self._send_directly(stream, text):
            StatusLine.clear_terminal()
            stream.write(text)

    def _send_directly(self, stream: Any, text: str) -> bool:
        """Send the text to this cell, if ipykernel's stream would give it to another. False if it was not sent."""
        if not self.request or getattr(stream, "parent_header", self.request) == self.request:
            return False
        content = {"name": stream.name, "text": text}
        stream.session.send(stream.pub_thread, "stream", content, parent=self.request, ident=stream.topic)
        return True

    def publish(self, method: str, arguments: dict[str, Any]) -> None:
        """Call a method of the display publisher. In ipykernel 6 that knows only the latest cell."""
        has_hooks = self.request and hasattr(self.publisher, "register_hook")
        if has_hooks:
            self.publisher.register_hook(self._readdress)
        try:
            getattr(self.publisher, method)(**arguments)
        finally:
            if has_hooks:
                self.publisher.unregister_hook(self._readdress)

    def _readdress(self, message: dict[str, Any]) -> dict[str, Any]:
        return {**message, "parent_header": self.request}


def last_drawn(line: str) -> str:
    """Give what is left on the screen of a line that was redrawn with carriage returns."""
    return line.rstrip("\r").rpartition("\r")[2].replace("\x1b[A", "")  # tqdm's "cursor up" has nowhere to go


def without_overdrawn(line: str) -> str:
    """Drop all but the last state of a redrawn line. Its carriage return stays, so it is still known for a bar."""
    return line[max(line.rstrip("\r").rfind("\r"), 0) :]


CHARACTERS, DISPLAYS, ON_SCREEN = "characters of text", "displays", "warnings and log records on the screen"
LIMITS = {CHARACTERS: 1_000_000, DISPLAYS: 2_000, ON_SCREEN: 10_000}


class Limits:
    """How much output one cell takes from its tasks. More would freeze the browser, and bloat the saved notebook.

    Each worker counts too, so that a flood stops at its source.
    """

    def __init__(self) -> None:
        self._used = dict.fromkeys(LIMITS, 0)

    def send(self, unit: str, amount: int = 1) -> bool:
        """In a worker: count some output, and say whether to send it. The kernel must see the piece that overflows."""
        self._used[unit] += amount
        return self._used[unit] - amount <= LIMITS[unit]

    def show(self, unit: str, amount: int = 1) -> int:
        """In the kernel: count some output, and give how much of it to show. The user is told of the first cut."""
        left = LIMITS[unit] - self._used[unit]
        self._used[unit] += amount
        if 0 <= left < amount:
            notices.output_cut(LIMITS[unit], unit)
        return max(0, min(left, amount))


class StatusLine:
    """Text under a cell that is replaced as work goes on: an updated display, or in a terminal its last line."""

    _width_in_terminal = 0

    def __init__(self, cell: CallingCell) -> None:
        self._cell, self._text = cell, ""
        self._display_id = ""

    def show(self, text: str) -> None:
        """Replace the text. With none, the display is left empty, since Jupyter has no message that removes one."""
        cell = self._cell
        if text == self._text or type(cell.publisher).__name__ == "CapturingDisplayPublisher":
            return
        self._text = text
        if cell.request:
            is_update, self._display_id = bool(self._display_id), self._display_id or f"nbsafe-{os.urandom(8).hex()}"
            data, transient = {"text/plain": text} if text else {}, {"display_id": self._display_id}
            cell.run(
                cell.publish, "publish", {"data": data, "metadata": {}, "transient": transient, "update": is_update}
            )
        elif (terminal := sys.stderr) is not None and terminal.isatty():
            import shutil

            self.clear_terminal()
            line, encoding = text.replace("\n", "  ")[: shutil.get_terminal_size().columns - 1], terminal.encoding
            print(line.encode(encoding, "replace").decode(encoding), end="", file=terminal, flush=True)
            StatusLine._width_in_terminal = len(line)

    @staticmethod
    def clear_terminal() -> None:
        """Rub out the status line in a terminal, if one is showing, so that other text can take its place."""
        if width := StatusLine._width_in_terminal:
            StatusLine._width_in_terminal = 0
            print("\r" + " " * width + "\r", end="", file=sys.stderr, flush=True)
