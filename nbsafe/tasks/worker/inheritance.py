"""The kernel's streams, log handlers and figures, as a forked worker got them. To use them would show things twice."""

from __future__ import annotations

import sys
from typing import Any

from nbsafe.hooks.state import InheritedState


class Inheritance(InheritedState):
    def __init__(self) -> None:
        self._objects: dict[int, object] = {}

    def __contains__(self, obj: object) -> bool:
        return id(obj) in self._objects

    def add(self, *objects: object) -> None:
        self._objects.update({id(obj): obj for obj in objects})


def note() -> None:
    """Runs in a child of the kernel, just after the fork."""
    inheritance = Inheritance.here()
    inheritance.add(sys.stdout, sys.stderr, *open_figures())
    inheritance.add(*of_loggers("handlers"), *of_loggers("filters"))


def of_loggers(attribute: str) -> list[object]:
    logging: Any = sys.modules.get("logging")
    loggers = (logging.root, *logging.root.manager.loggerDict.copy().values()) if hasattr(logging, "root") else ()
    return [each for logger in loggers for each in getattr(logger, attribute, ())]


def open_figures() -> list[Any]:
    """Private: pyplot's own way to a figure also makes it the current one."""
    registry = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
    return [manager.canvas.figure for manager in registry.get_all_fig_managers()] if registry else []
