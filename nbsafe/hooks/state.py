"""Holds what nbsafe remembers in this process, and renews it in the child after a fork.

A module keeps nothing mutable at its top level, where a forked worker would inherit it unnoticed: a lock that another
thread held, say, or the kernel's temporary files. It declares a `ProcessState` subclass, and asks for
`Subclass.here()`. Such a part is reset in the child, unless its class says otherwise.
"""

import os
from _thread import get_ident
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

S = TypeVar("S", bound="ProcessState")
Action = Callable[[], object]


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
    """What to do around a fork.

    An interrupt can cut any of the three short. `in_parent` and `in_child` are then called again, and they are called
    even if `before` did not finish. So they must look at what is left to do, such as whether a lock is held.
    """

    before: Action | None
    in_parent: Action | None
    in_child: Action | None


class _Process:
    """The parts of this process's state, and its fork hooks."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.parts: dict[type, Any] = {}
        self.fork_hooks: list[ForkHook] = []  # Python's own cannot be removed, and these can
        # By the thread that is forking: what is still to be done on each side.
        self._left_in_parent: dict[int, list[Action]] = {}
        self._left_in_child: dict[int, list[Action]] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before, after_in_parent=self._in_parent, after_in_child=self._in_child)
            # An interrupt that arrives during the fork is raised in the first Python code after it. Python drops it,
            # and goes on to the next hook, so these second calls finish what the first ones could not.
            os.register_at_fork(after_in_parent=self._in_parent, after_in_child=self._in_child)

    def _before(self) -> None:
        hooks = list(self.fork_hooks)
        self._left_in_parent[get_ident()] = [hook.in_parent for hook in hooks if hook.in_parent]
        self._left_in_child[get_ident()] = [hook.in_child for hook in hooks if hook.in_child]
        for hook in reversed(hooks):
            if hook.before:
                hook.before()

    def _in_parent(self) -> None:
        _work_off(self._left_in_parent.get(get_ident(), []))
        self._left_in_parent.pop(get_ident(), None)
        self._left_in_child.pop(get_ident(), None)

    def _in_child(self) -> None:
        left = self._left_in_child.setdefault(get_ident(), [])
        if self.pid != os.getpid():
            left[:0] = [part.after_fork for part in self.parts.values()]
            self.pid = os.getpid()
        _work_off(left)
        self._left_in_parent.clear()
        self._left_in_child.clear()


def _work_off(actions: list[Action]) -> None:
    """Calls each action, and only then takes it off the list, so that an interrupted one is still there."""
    while actions:
        try:
            actions[0]()
        except Exception:  # Python reports it, and the second call goes on with the others
            del actions[0]
            raise
        del actions[0]


PROCESS = _Process()
