"""The one object that holds this process's state, and renews it at a fork.

A module keeps nothing mutable at its top level. It declares a `ProcessState` subclass, and asks for `Subclass.here()`.
"""

import os
from _thread import get_ident
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

S = TypeVar("S", bound="ProcessState")


class ProcessState:
    """One part of the process's state, made at its first use."""

    @classmethod
    def here(cls: type[S]) -> S:
        part: S = PROCESS.parts.get(cls) or PROCESS.parts.setdefault(cls, cls())
        return part

    def after_fork(self) -> None:
        """Runs in the child. A part starts afresh unless it overrides this, so no lock is inherited held."""
        self.__init__()  # type: ignore[misc]


class InheritedState(ProcessState):
    """A part that is as true of a forked child as of its parent."""

    def after_fork(self) -> None:
        pass


class ForkHook(NamedTuple):
    before: Callable[[], object] | None
    in_parent: Callable[[], object] | None
    in_child: Callable[[], object] | None


class _Process:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.parts: dict[type, Any] = {}
        self.fork_hooks: list[ForkHook] = []  # Python's own cannot be removed, and these can
        self._forking: dict[int, list[ForkHook]] = {}  # by thread: those that must see this fork through
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before, after_in_parent=self._in_parent, after_in_child=self._in_child)

    def _before(self) -> None:
        started = self._forking[get_ident()] = []
        for hook in self.fork_hooks[::-1]:
            if hook.before:
                hook.before()
            started.insert(0, hook)

    def _in_parent(self) -> None:
        for hook in self._forking.pop(get_ident(), ()):
            if hook.in_parent:
                hook.in_parent()

    def _in_child(self) -> None:
        self.pid = os.getpid()
        hooks, self._forking = self._forking.get(get_ident(), []), {}
        for part in list(self.parts.values()):
            part.after_fork()
        for hook in hooks:
            if hook.in_child:
                hook.in_child()


PROCESS = _Process()
