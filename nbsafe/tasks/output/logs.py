"""Sends a portable task's log records and warnings to the kernel, whose own handlers and filters then deal with them.

A worker may have handlers too: copies of the kernel's after a fork, twins that an import or a set-up cell made in both
processes, and its own. A record must reach each destination once. So the worker runs all but the inherited handlers,
and tells the kernel, which skips their twins. An inherited handler filters and formats the record in the worker, as it
does without nbsafe, since the task may have changed it or what it reads. Only the writing is left to the kernel.

On each side the real `logging` code does the work, on a stand-in logger that has just the right handlers.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from nbsafe.hooks.patches import Patches
from nbsafe.tasks import calling_cell
from nbsafe.tasks.calling_cell import ON_SCREEN
from nbsafe.tasks.output import running
from nbsafe.tasks.output.running import KernelsOutput
from nbsafe.tasks.output.streams import console_name
from nbsafe.tasks.settings import name_of

if TYPE_CHECKING:
    from logging import Handler, Logger, LogRecord


_PLAIN = (str, int, float, bool, type(None))
# With one of these, the user has made a way of their own to the kernel's handlers.
_FORWARDING_HANDLERS = {"QueueHandler", "SocketHandler", "_ForwardingLogHandler"}  # the last is Dask's


def install(patches: Patches) -> None:
    patches.when_imported("logging", functools.partial(_hook_logging, patches))
    _hook_warnings(patches)


class _Printed(NamedTuple):
    """What a worker's handler wrote to the console."""

    logger: str
    stream: str
    text: str
    is_plain: bool  # the handler is an ordinary `StreamHandler`, such as `logging.warning()` makes by itself


class _Record(NamedTuple):
    """A log record on its way to the kernel, and what has become of it so far."""

    fields: dict[str, Any]
    extras: dict[str, tuple[bytes, str]]  # the other fields: a pickle, and the text to use if that cannot be loaded
    passed_filters: list[object]
    last_logger: str  # where it stopped propagating
    reached: list[tuple[str, str, str]]  # destinations
    printed: list[_Printed]
    formatted: dict[tuple[str, int], str | None]  # by inherited handler: its text, or None if it did not want it
    is_forwarded: bool  # so only the inherited handlers are left to write it


# In the worker


def _hook_logging(patches: Patches, logging: Any) -> None:
    """Replace `Logger.callHandlers`, so that a task's record goes to the worker's own handlers and then the kernel.

    A handler on the root logger would miss loggers that do not propagate, and would disable `basicConfig`.
    """
    call_handlers = logging.Logger.callHandlers

    def callHandlers(logger: Logger, record: LogRecord) -> None:
        task = running.current()
        if task is None or record.name == "nbsafe":
            call_handlers(logger, record)
            return
        chain, inherited = list(_chain(logger)), KernelsOutput.here()
        own = [(each, handler) for each in chain for handler in each.handlers if handler not in inherited]
        if _is_stderr_redirected() and logging.lastResort and not logger.hasHandlers():
            own = [(logger, logging.lastResort)]
        # Run the worker's own handlers one at a time, and note where each one put the record.
        reached, printed = [], []
        for each, handler in own:
            with _catching_console(logging, handler) as (console, caught):
                call_handlers(_stand_in(logging, each.name, [handler]), record)
            is_plain = bool(console) and type(handler).emit is logging.StreamHandler.emit
            if not is_plain:
                reached.append(_destination(each, handler))
            if console and caught.getvalue():
                printed.append(_Printed(each.name, console, caught.getvalue(), is_plain))
        try:
            fields, extras = _contents(logging, record)
        except Exception:  # its arguments do not fit its format, which logging reports and never raises
            logging.Handler().handleError(record)
            return
        passed: list[object] = [id(each) if each in inherited else _filter_name(each) for each in logger.filters]
        is_forwarded = any(base.__name__ in _FORWARDING_HANDLERS for _, each in own for base in type(each).__mro__)
        formatted = _format_inherited(record, chain)
        sent = _Record(fields, extras, passed, chain[-1].name, reached, printed, formatted, is_forwarded)
        is_settled = is_forwarded and not (formatted or printed)
        if not is_settled and not task.tell(_handle_record, sent):
            for each_printed in printed:
                getattr(sys, each_printed.stream).write(each_printed.text)

    patches.set_attribute(logging.Logger, "callHandlers", callHandlers)


def _is_stderr_redirected() -> bool:
    """Whether the task or an initializer has sent it elsewhere, and so expects its warnings there."""
    return sys.stderr is not None and console_name(sys.stderr) is None


def _format_inherited(record: LogRecord, chain: list[Logger]) -> dict[tuple[str, int], str | None]:
    """Give `_Record.formatted`. A handler that raises is left out, so that the kernel's own reports the error."""
    loggers, formatted = {each.name: each for each in chain}, {}
    for (name, number), handler in KernelsOutput.here().handlers.items():
        if name not in loggers or handler.lock is None:  # a `NullHandler` has none, and does nothing
            continue
        with contextlib.suppress(Exception):
            wanted = handler in loggers[name].handlers and record.levelno >= handler.level and handler.filter(record)
            filtered = wanted if isinstance(wanted, type(record)) else record  # a filter may give another
            formatted[name, number] = handler.format(filtered) if wanted else None
    return formatted


@contextlib.contextmanager
def _catching_console(logging: Any, handler: Any) -> Iterator[tuple[str | None, io.StringIO]]:
    """Catch what a handler writes to a standard stream, which the kernel may or may not want to show."""
    stream, caught = vars(handler).get("stream"), io.StringIO()
    if not isinstance(handler, logging.StreamHandler) or not (console := console_name(stream)):
        yield None, caught
        return
    with handler.lock or contextlib.nullcontext():
        try:
            handler.stream = caught
            yield console, caught
        finally:
            handler.stream = stream


def _contents(logging: Any, record: LogRecord) -> tuple[dict[str, Any], dict[str, tuple[bytes, str]]]:
    """Give a record's `fields` and `extras`, as `_Record` has them. Its traceback becomes text.

    So does its message, unless that and its arguments are plain data, which a formatter may want as they are.
    """
    every, text = {**vars(record), "exc_info": None}, record.getMessage()
    if not all(map(_is_plain, (record.msg, record.args))):
        every.update(msg=text, args=None)
    if record.exc_info and not record.exc_text:
        every["exc_text"] = logging.Formatter().formatException(record.exc_info)
    if record.levelname == f"Level {record.levelno}":  # only the kernel has been told its name
        del every["levelname"]
    fields = {name: value for name, value in every.items() if type(value) in _PLAIN}
    return fields, {name: (_pickled(value), str(value)) for name, value in every.items() if name not in fields}


def _is_plain(value: Any) -> bool:
    parts = [*value, *value.values()] if type(value) is dict else value if type(value) is tuple else [value]
    return all(type(each) in _PLAIN for each in parts)


def _pickled(value: object) -> bytes:
    with contextlib.suppress(Exception):
        return pickle.dumps(value)
    return b""


def _hook_warnings(patches: Patches) -> None:
    """Replace `warnings.showwarning`. A task's warning that has passed the worker's filters is sent to the kernel."""
    show = warnings.showwarning

    def showwarning(
        message: Any, category: type, filename: str, lineno: int, file: Any = None, line: Any = None
    ) -> None:
        task = running.current() if file is None and not _is_stderr_redirected() else None
        details = str(message), tuple(map(name_of, category.__mro__)), filename, lineno, _module_of(filename)
        if task is None or (task.limits.send(ON_SCREEN) and not task.tell(_show_warning, *details)):
            show(message, category, filename, lineno, file, line)

    patches.set_attribute(warnings, "showwarning", showwarning)


def _module_of(filename: str) -> str:
    """Give the module that warned. Filters match on it, but `showwarning` is not told."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename != filename:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else filename.removesuffix(".py")


# In both


def _chain(logger: Any) -> Iterator[Logger]:
    """Give the loggers whose handlers get a record from this one."""
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def _stand_in(logging: Any, name: str, handlers: list[Handler]) -> Any:
    """Make a logger that is in no hierarchy, and has just these handlers."""
    logger = logging.Logger(name)
    logger.handlers = handlers
    return logger


def _destination(logger: Logger, handler: Handler) -> tuple[str, str, str]:
    """Give something that is equal for twin handlers."""
    if filename := getattr(handler, "baseFilename", None):
        return "", "", str(filename)
    stream = getattr(handler, "stream", None)  # one with no name is in memory, and is its process's own
    place = "" if stream is None else console_name(stream) or str(getattr(stream, "name", os.getpid()))
    return logger.name, type(handler).__qualname__, place


def _filter_name(each: Any) -> tuple[object, ...]:
    """Give something that is equal for twin filters."""
    code = getattr(each, "__code__", None)
    return *name_of(each if hasattr(each, "__qualname__") else type(each)), code and code.co_firstlineno


# In the kernel


def _handle_record(sent: _Record) -> None:
    """Give a worker's record to the kernel's filters and handlers, but for those whose twins have had it already."""
    import logging

    logger = logging.getLogger(sent.fields["name"])
    chain = list(_chain(logger))
    if sent.last_logger in (names := [each.name for each in chain]):
        del chain[names.index(sent.last_logger) + 1 :]
    everyone = [(each, handler) for each in chain for handler in list(each.handlers)]
    cell = calling_cell.current()

    def has_room(handler: Handler) -> bool:
        """False if the record would go on the screen, and the cell has had its fill. Asking counts it."""
        is_on_screen = isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler)
        return not is_on_screen or sent.fields["levelno"] < handler.level or bool(cell.limits.show(ON_SCREEN))

    if not (everyone or sent.reached or sent.printed) and logging.lastResort:
        everyone = [(logging.root, logging.lastResort)]
    handlers: list[Handler] = [logging.NullHandler()]
    # On these loggers a worker's plain handler would show the record twice: it is a twin of the kernel's, or the one
    # that `logging.warning()` gives a root logger that has none.
    covered = set()
    for owner, handler in everyone:
        known_as = owner.name, KernelsOutput.here().number_of(handler) or 0
        text = sent.formatted.get(known_as, None if sent.is_forwarded else ...)
        is_elsewhere = isinstance(handler, logging.FileHandler | logging.NullHandler)
        if text is not None and (owner is logging.root or not is_elsewhere):
            covered.add(owner.name)
        if text is not None and _destination(owner, handler) not in sent.reached and has_room(handler):
            handlers.append(_writing(logging, handler, text) if isinstance(text, str) else handler)
    stand_in = _stand_in(logging, logger.name, handlers)
    stand_in.disabled, stand_in.filters = logger.disabled, _filters_besides(sent.passed_filters, logger)
    stand_in.handle(_rebuild_record(logger, sent))
    for printed in sent.printed:
        if not (printed.is_plain and printed.logger in covered) and cell.limits.show(ON_SCREEN):
            cell.write(printed.stream, printed.text, None, is_last=True)


def _writing(logging: Any, handler: Any, text: str) -> Any:
    """Make a handler that has this one emit a record as this text, with no second turn for its filters or formatter."""

    def emit(record: LogRecord) -> None:
        with handler.lock or contextlib.nullcontext():
            patches = Patches()
            patches.set_attribute(handler, "format", lambda record: text)
            try:
                handler.emit(record)
            finally:
                patches.undo()

    writer = logging.Handler()
    writer.emit = emit
    return writer


def _rebuild_record(logger: Logger, sent: _Record) -> LogRecord:
    """Make it through the kernel's record factory, which may add fields that its formatters need."""
    fields = sent.fields
    record = logger.makeRecord(fields["name"], fields["levelno"], fields["pathname"], fields["lineno"], "", (), None)
    vars(record).update(fields)
    for name, (data, text) in sent.extras.items():
        try:
            setattr(record, name, pickle.loads(data))
        except Exception:
            setattr(record, name, text)
    return record


def _filters_besides(passed: list[object], logger: Logger) -> list[Any]:
    """Give the logger's filters that have not run in the worker. A filter may change a record, so none runs twice."""
    others = []
    for each in list(logger.filters):
        if (name := id(each) if id(each) in passed else _filter_name(each)) in passed:
            passed.remove(name)
        else:
            others.append(each)
    return others


def _show_warning(text: str, ancestry: tuple[tuple[str, str], ...], filename: str, line: int, module: str) -> None:
    """Issue a worker's warning again, under the kernel's filters. `ancestry` names its class and that class's bases."""
    warning = _rebuild_warning(text, ancestry)
    cell = calling_cell.current()
    if not cell.limits.show(ON_SCREEN):
        return
    try:
        shown = cell.warnings_shown.setdefault(module, {})
        warnings.warn_explicit(warning, type(warning), filename, line, module, shown)
    except Warning:  # a filter has made it an error since the call, and the task is past that line
        warnings.showwarning(warning, type(warning), filename, line)


def _rebuild_warning(text: str, ancestry: tuple[tuple[str, str], ...]) -> Warning:
    """Make a warning with this text: of its own class if possible, or else of a stand-in with the same name."""
    category: Any = next(filter(None, map(_imported_category, ancestry)), Warning)
    if category.__qualname__ == ancestry[0][1]:
        with contextlib.suppress(Exception):
            warning: Warning = category(text)
            if str(warning) == text:
                return warning
    return _stand_in_category(ancestry[0], category)(text)


def _imported_category(name: tuple[str, str]) -> type[Warning] | None:
    with contextlib.suppress(Exception):
        found: Any = functools.reduce(getattr, name[1].split("."), sys.modules[name[0]])
        return found if issubclass(found, Warning) else None
    return None


@functools.lru_cache(maxsize=256)
def _stand_in_category(name: tuple[str, str], base: Any) -> type[Warning]:
    """For a class that the kernel has not imported, or that takes more than a message."""
    members = {"__module__": name[0], "__new__": Warning.__new__, "__init__": Warning.__init__}
    return type(name[1].rpartition(".")[2], (base,), {**members, "__str__": Warning.__str__})
