"""Remembers the kernel's streams, log handlers and figures, as a forked worker got them.

The kernel shows a task's output itself. If the worker used its copies of these too, things would be shown twice.
"""

from __future__ import annotations

import sys
from typing import Any

from nbsafe.hooks.state import InheritedState


class Inheritance(InheritedState):
    """A set of objects, by identity."""

    def __init__(self) -> None:
        self._objects: dict[int, object] = {}

    def __contains__(self, obj: object) -> bool:
        return id(obj) in self._objects

    def add(self, *objects: object) -> None:
        self._objects.update({id(obj): obj for obj in objects})


def hold_filters() -> None:
    """In the kernel, before a fork. A worker names inherited log filters by address, which no other may then take."""
    Inheritance.here().add(*_of_loggers("filters"))


def note() -> None:
    """In a child of the kernel, just after the fork."""
    Inheritance.here().add(sys.stdout, sys.stderr, *open_figures(), *_of_loggers("handlers"))


def _of_loggers(attribute: str) -> list[object]:
    logging: Any = sys.modules.get("logging")
    loggers = (logging.root, *logging.root.manager.loggerDict.copy().values()) if hasattr(logging, "root") else ()
    return [each for logger in loggers for each in getattr(logger, attribute, ())]


def open_figures() -> list[Any]:
    """Private: pyplot's own way to a figure also makes it the current one."""
    registry = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
    return [manager.canvas.figure for manager in registry.get_all_fig_managers()] if registry else []
