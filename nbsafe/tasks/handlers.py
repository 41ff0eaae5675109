"""Tells whether a log handler or filter in a worker does the work of one in the kernel."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from nbsafe.tasks.settings import name_of


def chain(logger: Any) -> Iterator[Any]:
    """The loggers whose handlers get a record from this one."""
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def destination(logger: Any, handler: Any) -> tuple[str, str, str]:
    """Equal for the handlers that a set-up cell, or a library's import, makes in both processes."""
    if filename := getattr(handler, "baseFilename", None):
        return "", "", str(filename)
    stream = getattr(handler, "stream", None)  # one with no name is in memory, and is its process's own
    place = "" if stream is None else str(getattr(stream, "name", os.getpid()))
    return logger.name, type(handler).__qualname__, place


def filter_name(each: Any) -> tuple[object, ...]:
    """Equal for the filters that a set-up cell, or a library's import, makes in both processes."""
    code = getattr(each, "__code__", None)
    return *name_of(each if hasattr(each, "__qualname__") else type(each)), code and code.co_firstlineno
