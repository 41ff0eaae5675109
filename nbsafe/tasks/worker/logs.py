"""Sends a portable task's log records and warnings to the kernel, whose handlers and filters then deal with them."""

from __future__ import annotations

import pickle
import sys
import warnings
from functools import partial
from types import FrameType
from typing import Any

from nbsafe.hooks.patches import Patches
from nbsafe.tasks import handlers, protocol
from nbsafe.tasks.settings import name_of
from nbsafe.tasks.worker.inheritance import Inheritance
from nbsafe.tasks.worker.running import Stage, Voice
from nbsafe.tasks.worker.streams import console_name

_PLAIN = (str, int, float, bool, type(None))


def install(patches: Patches) -> None:
    patches.when_imported("logging", partial(_hook_logging, patches))
    show = warnings.showwarning

    def showwarning(
        message: Any, category: type, filename: str, lineno: int, file: Any = None, line: Any = None
    ) -> None:
        task = Stage.here().speaker() if file is None else None
        details = str(message), tuple(map(name_of, category.__mro__)), filename, lineno, _module_of(filename)
        if task is None or not task.voice.say(protocol.WARNING, details):
            show(message, category, filename, lineno, file, line)

    patches.set_attribute(warnings, "showwarning", showwarning)


def _module_of(filename: str) -> str:
    """Filters match on it, but `showwarning` is not told."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename != filename:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else filename.removesuffix(".py")


def _hook_logging(patches: Patches, logging: Any) -> None:
    call_handlers = logging.Logger.callHandlers

    def callHandlers(logger: Any, record: Any) -> None:
        task = Stage.here().speaker()
        if task is None or record.name == "nbsafe":
            call_handlers(logger, record)
        else:
            _route(logging, task.voice, logger, record)

    patches.set_attribute(logging.Logger, "callHandlers", callHandlers)


def _route(logging: Any, voice: Voice, logger: Any, record: Any) -> None:
    """Calls the handlers that were made in this worker, and tells the kernel, so that no place gets it twice."""
    try:
        fields, extras = _contents(logging, record)
    except Exception:  # its arguments do not fit its format, which logging reports and never raises
        logging.Handler().handleError(record)
        return
    chain, inherited = list(handlers.chain(logger)), Inheritance.here()
    own = [(each, handler) for each in chain for handler in each.handlers if handler not in inherited]
    written, console = [], []
    for each, handler in own:
        stream = None if isinstance(handler, logging.FileHandler) else getattr(handler, "stream", None)
        if stream is None or (name := console_name(stream)) is None:
            written.append(handlers.destination(each, handler))
            if record.levelno >= handler.level:
                handler.handle(record)
        elif record.levelno >= handler.level and handler.filter(record):
            try:
                console.append((each.name, name, handler.format(record) + getattr(handler, "terminator", "\n")))
            except Exception:
                handler.handleError(record)
    if any(_passes_records_on(handler) for _, handler in own):
        return
    passed = [id(each) if each in inherited else handlers.filter_name(each) for each in logger.filters]
    if not voice.say(protocol.RECORD, (fields, extras, passed, chain[-1].name, written, console)):
        for _, name, text in console:
            getattr(sys, name).write(text)


def _passes_records_on(handler: Any) -> bool:
    """The user has made a way of their own to the kernel's handlers, as the logging cookbook shows."""
    module = sys.modules.get("logging.handlers")
    return module is not None and isinstance(handler, module.QueueHandler | module.SocketHandler)


def _contents(logging: Any, record: Any) -> tuple[dict[str, Any], dict[str, tuple[bytes, str]]]:
    """The plain fields; and for the others, a pickle and the text to use if the kernel cannot load that."""
    every = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None}
    if record.exc_info and not record.exc_text:
        every["exc_text"] = logging.Formatter().formatException(record.exc_info)
    fields = {name: value for name, value in every.items() if type(value) in _PLAIN}
    return fields, {name: (_pickled(value), str(value)) for name, value in every.items() if name not in fields}


def _pickled(value: object) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception:
        return b""
