"""Hands what workers say to the kernel's own streams, log handlers, warning filters and display."""

from __future__ import annotations

import contextlib
import functools
import logging
import pickle
import sys
import warnings
from typing import Any

from nbsafe.hooks.faults import surviving
from nbsafe.tasks import handlers, protocol, watched
from nbsafe.tasks.kernel import notices
from nbsafe.tasks.kernel.audience import Audience
from nbsafe.tasks.kernel.changes import Ledger
from nbsafe.tasks.kernel.failures import Failures
from nbsafe.tasks.kernel.host import Host

_AUDIENCES_KEPT = 1000  # output for an older one goes to the latest


class Delivery:
    def __init__(self, failures: Failures, ledger: Ledger) -> None:
        self._failures, self._ledger = failures, ledger
        self._audiences: dict[int, Audience] = {}

    def expect(self, audience: Audience) -> None:
        self._audiences[audience.number] = audience
        self._audiences.pop(audience.number - _AUDIENCES_KEPT, None)

    def deliver(self, message: bytes, author: object) -> None:
        with Host.here().output_lock, surviving("showing what a worker said"):
            number, kind, details = pickle.loads(message)
            audience = self._audiences.get(number) or self._audiences[max(self._audiences.copy())]
            details, passed = (details, None) if kind == protocol.RECORD else audience.allowance.spend(kind, details)
            if details is not None:
                audience.run(self._act, audience, kind, details, author)
            if passed:
                audience.run(notices.output_cut, passed)

    def _act(self, audience: Audience, kind: str, details: Any, author: object) -> None:
        match kind:
            case protocol.TEXT:
                audience.write(details[0], details[1], author)
            case protocol.RECORD:
                audience.take_streams()
                _log(audience, *details)
            case protocol.WARNING:
                audience.take_streams()
                _warn(audience, *details)
            case protocol.DISPLAY:
                audience.publish("publish", details)
            case protocol.CLEAR:
                audience.publish("clear_output", details)
            case protocol.CUT:
                notices.output_cut(details)
            case protocol.FAILURE:
                self._failures.note(audience.cell, *details)
            case protocol.CONFLICT:
                notices.settings_conflict(details)
            case protocol.VALUES_CONFLICT:
                notices.values_conflict(details)
            case protocol.REFUSAL:
                notices.setting_stays(*details)
            case protocol.LEFTOVER if keys := self._ledger.unmentioned(*details):
                notices.setting_left_over(details[0], keys)
            case protocol.MOVES:
                watched.hear(*details)


def _log(
    audience: Audience,
    fields: dict[str, Any],
    extras: dict[str, tuple[bytes, str]],
    passed: list[object],
    last: str,
    written: list[tuple[str, str, str]],
    console: list[tuple[str, str, str]],
) -> None:
    """As `Logger.handle`, up to the `last` logger that the record reached in the worker.

    It has `passed` the filters that its logger has there. The worker's own handlers have `written` it to some places.
    What they would print is shown if their logger has no handler here: else that is the same handler, or is the reason
    why `basicConfig` would not have made one.
    """
    for name, (data, text) in extras.items():
        fields[name] = text
        with contextlib.suppress(Exception):
            fields[name] = pickle.loads(data)
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if logger.disabled or not (kept := _filters_besides(passed, logger).filter(record)):
        return
    record = kept if isinstance(kept, logging.LogRecord) else record
    chain = list(handlers.chain(logger))
    if last in (names := [each.name for each in chain]):
        del chain[names.index(last) + 1 :]
    found = [(each, handler) for each in chain for handler in list(each.handlers)]
    if not (found or written or console) and logging.lastResort:
        found = [(logging.root, logging.lastResort)]
    for each, handler in found:
        is_wanted = record.levelno >= handler.level and handlers.destination(each, handler) not in written
        is_on_screen = isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler)
        if is_wanted and (not is_on_screen or _has_room(audience)):
            handler.handle(record)
    for name, stream, text in console:
        if not logging.getLogger(name).handlers and _has_room(audience):
            audience.write(stream, text, None)


def _filters_besides(passed: list[object], logger: logging.Logger) -> logging.Filterer:
    """A filter may change a record, so none runs twice."""
    others = logging.Filterer()
    for each in list(logger.filters):
        if (name := id(each) if id(each) in passed else handlers.filter_name(each)) in passed:
            passed.remove(name)
        else:
            others.filters.append(each)
    return others


def _has_room(audience: Audience) -> bool:
    fits, passed = audience.allowance.spend(protocol.WARNING, True)
    if passed:
        notices.output_cut(passed)
    return bool(fits)


def _warn(
    audience: Audience, text: str, ancestry: tuple[tuple[str, str], ...], filename: str, line: int, module: str
) -> None:
    warning = _rebuild_warning(text, ancestry)
    try:
        warnings.warn_explicit(
            warning, type(warning), filename, line, module, audience.warnings_shown.setdefault(module, {})
        )
    except Warning:  # a filter has made it an error since the call, and the task is past that line
        warnings.showwarning(warning, type(warning), filename, line)


def _rebuild_warning(text: str, ancestry: tuple[tuple[str, str], ...]) -> Warning:
    category: Any = next(filter(None, map(_imported_category, ancestry)), Warning)
    if category.__qualname__ == ancestry[0][1]:
        with contextlib.suppress(Exception):
            warning: Warning = category(text)
            if str(warning) == text:
                return warning
    return _stand_in(ancestry[0], category)(text)


def _imported_category(name: tuple[str, str]) -> type[Warning] | None:
    with contextlib.suppress(Exception):
        found: Any = functools.reduce(getattr, name[1].split("."), sys.modules[name[0]])
        return found if issubclass(found, Warning) else None
    return None


@functools.lru_cache(maxsize=256)
def _stand_in(name: tuple[str, str], base: Any) -> type[Warning]:
    """For a class that the kernel has not imported, or that takes more than a message."""
    members = {"__module__": name[0], "__new__": Warning.__new__, "__init__": Warning.__init__}
    return type(name[1].rpartition(".")[2], (base,), {**members, "__str__": Warning.__str__})
