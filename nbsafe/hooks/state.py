"""Holds what nbsafe remembers in this process, and renews it in the child after a fork.

A module keeps nothing mutable at its top level, where a forked worker would inherit it unnoticed: a lock that another
thread held, say, or the kernel's temporary files. It declares a `ProcessState` subclass, and asks for
`Subclass.here()`. Such a part is reset in the child, unless its class says otherwise.
"""

import contextvars
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

S = TypeVar("S", bound="ProcessState")
Action = Callable[[], object]


class ProcessState:
    """One part of the process's state, made at its first use. A subclass's `__init__` takes no arguments.

    class _Held(ProcessState):
        def __init__(self):
            self.descriptors = {}

    _Held.here().descriptors
    """

    @classmethod
    def here(cls: type[S]) -> S:
        """This process's one instance of the class. Two threads that both ask first get the same one."""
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

    Neither action may take or release a lock. Python drops an interrupt that lands in a fork hook, and the lock would
    stay held. For that, give the lock's own methods to `os.register_at_fork`: they are written in C.
    """

    before: Action | None
    in_child: Action | None


class _Process:
    """The parts of this process's state, and its fork hooks."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.parts: dict[type, Any] = {}
        self.fork_hooks: list[ForkHook] = []  # Python's own cannot be removed, and these can
        self._left_in_child: list[Action] = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before, after_in_child=self._in_child)
            # The stop button interrupts new workers too. This second call finishes what the first could not.
            os.register_at_fork(after_in_child=self._in_child)

    def _before(self) -> None:
        for hook in self.fork_hooks[::-1]:
            if hook.before:
                hook.before()

    def _in_child(self) -> None:
        """Renews each part in a forked child, and then runs the fork hooks.

        It is called twice for each fork. The first call lists the work, and the second does whatever is left of it.
        """
        if self.pid != os.getpid():
            self._left_in_child = [part.after_fork for part in self.parts.values()]
            self._left_in_child += [hook.in_child for hook in self.fork_hooks if hook.in_child]
            self.pid = os.getpid()
        while self._left_in_child:
            self._left_in_child[0]()
            del self._left_in_child[0]  # only now, so that one that is interrupted is called again


PROCESS = _Process()


def context_for_output() -> contextvars.Context:
    """Copies this thread's context, in which ipykernel keeps the request that output answers.

    The copy may be kept for hours. So it leaves out nbsafe's own variables, which would keep a call and its files.
    """
    context = contextvars.Context()
    for variable, value in contextvars.copy_context().items():
        if not variable.name.startswith("nbsafe_"):
            context.run(variable.set, value)
    return context
