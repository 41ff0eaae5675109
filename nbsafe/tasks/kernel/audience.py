"""Where a call's output belongs: the cell that made it, and the streams that were in place there."""

from __future__ import annotations

import contextvars
import os
import sys
from collections.abc import Callable
from typing import Any

from nbsafe.hooks.patches import Patches
from nbsafe.tasks.protocol import Allowance

_IN_THE_NOTEBOOK = ("inline", "ipympl", "widget", "nbagg", "notebook")
_FOR_FILES = ("agg", "cairo", "pdf", "pgf", "ps", "svg", "template")
_listening: contextvars.ContextVar[Audience | None] = contextvars.ContextVar("nbsafe_audience", default=None)


class Audience:
    """Made on the calling thread, and used on others, perhaps while a later cell runs."""

    def __init__(self, number: int, shell: Any) -> None:
        self.number, self.cell = number, int(shell.execution_count)
        self.allowance = Allowance()
        self.warnings_shown: dict[str, dict[Any, Any]] = {}  # by module, as `__warningregistry__` is
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._publisher = shell.display_pub
        self._request = dict(getattr(shell, "parent_header", None) or {}).get("header")
        self._context = contextvars.copy_context()  # where ipykernel keeps the request that output answers
        self._open_lines: dict[str, object] = {}  # by stream: the task whose progress bar is on the last line

    def run(self, action: Callable[..., object], *args: Any) -> None:
        self._context.copy().run(action, *args)

    def take_streams(self) -> None:
        """For the rest of this `run`, what the user's handlers write to ipykernel's streams is for this cell."""
        _listening.set(self)

    def write(self, name: str, text: str, author: object) -> None:
        if self._open_lines.pop(name, author) != author and not text.startswith("\r"):
            text = "\n" + text
        if not text.endswith("\n"):
            self._open_lines[name] = author
        stream: Any = self._streams[name]
        if getattr(stream, "closed", False):  # the call was inside `redirect_stdout`, which has ended
            stream = getattr(sys, name)
        if stream is not None and not self.send_directly(stream, text):
            stream.write(text)

    def send_directly(self, stream: Any, text: str) -> bool:
        """Sends the text to this cell, if ipykernel's stream would give it to another."""
        if not self._request or getattr(stream, "parent_header", self._request) == self._request:
            return False
        content = {"name": stream.name, "text": text}
        stream.session.send(stream.pub_thread, "stream", content, parent=self._request, ident=stream.topic)
        return True

    def publish(self, method: str, arguments: dict[str, Any]) -> None:
        """Calls a method of the display publisher. In ipykernel 6 that knows only the latest cell."""
        has_hooks = self._request and hasattr(self._publisher, "register_hook")
        if has_hooks:
            self._publisher.register_hook(self._readdress)
        try:
            getattr(self._publisher, method)(**arguments)
        finally:
            if has_hooks:
                self._publisher.unregister_hook(self._readdress)

    def _readdress(self, message: dict[str, Any]) -> dict[str, Any]:
        return {**message, "parent_header": self._request}


def hook_streams(patches: Patches, iostream: Any) -> None:
    """Changes nothing but inside `Audience.take_streams`."""
    stream_class = iostream.OutStream
    original_flush, original_write = stream_class.flush, stream_class.write

    def flush(stream: Any) -> None:
        """A handler flushes each record, which takes a message and a wait. The stream's own timer sends them all."""
        if _listening.get() is None:
            original_flush(stream)

    def write(stream: Any, text: str) -> Any:
        audience = _listening.get()
        is_sent = audience is not None and audience.send_directly(stream, text)
        return len(text) if is_sent else original_write(stream, text)

    patches.set_attribute(stream_class, "flush", flush)
    # Before ipykernel 6.29 a stream knows only the latest cell.
    if not isinstance(getattr(stream_class, "parent_header", None), property):
        patches.set_attribute(stream_class, "write", write)


def figure_options() -> dict[str, Any] | None:
    """What `plt.show()` would do in the kernel; see `Orders.figures`. Asking matplotlib would choose a backend."""
    params = getattr(sys.modules.get("matplotlib"), "rcParams", None)
    backend = str(os.environ.get("MPLBACKEND") if params is None else dict.get(params, "backend")).lower()
    if not any(word in backend for word in _IN_THE_NOTEBOOK):
        return {} if backend in _FOR_FILES else None
    inline = getattr(sys.modules.get("matplotlib_inline.config"), "InlineBackend", None)
    if inline is None or not inline.initialized():
        return {"formats": {"png"}, "bbox_inches": "tight"}
    return {"formats": set(inline.instance().figure_formats), **inline.instance().print_figure_kwargs}
