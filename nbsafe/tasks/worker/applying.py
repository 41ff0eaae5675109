"""Gives a worker the kernel's settings, and takes them back."""

from __future__ import annotations

import importlib
import pickle
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import ProcessState
from nbsafe.tasks.protocol import LATE_START, UNSET, Change, Orders
from nbsafe.tasks.settings import (
    GROUPS,
    NEVER,
    Check,
    Environment,
    Group,
    LogLevels,
    OwnLogger,
    Values,
    WarningFilters,
    is_same,
)

Refusal = tuple[str, str, str]  # a group, a key, and why the worker could not take it


class _Found(ProcessState):
    """The settings that the worker had before its first portable task. Its initializer may have made them."""

    def __init__(self) -> None:
        self.values: dict[str, Values] | None = None


def first_found(orders: Orders) -> dict[str, Values]:
    state = _Found.here()
    if state.values is None:
        values = {}
        # A pool can give its workers an environment without any initializer.
        for group in GROUPS.values() if orders.is_customised else [Environment]:
            if (library := sys.modules.get(group.module)) is not None and group is not WarningFilters:
                with surviving(f"reading {group.name}"):
                    values[group.name] = group(library).read()
        state.values = values
    return state.values


def _late_start() -> dict[str, bytes]:
    """By group: how to take back what this worker inherited and its pool's first did not. See `Ledger.late_start`."""
    modules = filter(None, map(sys.modules.get, ("multiprocessing.process", "multiprocess.process")))
    return next(filter(None, (getattr(each.current_process(), LATE_START, None) for each in modules)), {})


def _loaded(data: bytes | None) -> dict[Any, Change]:
    return {key: Change(*change) for key, change in pickle.loads(data).items()} if data else {}


def groups_in(orders: Orders) -> list[str]:
    return [*{**orders.changes, **_late_start()}]


def changes_in(orders: Orders, group: str) -> dict[Any, Change]:
    """Orders may be older than this worker, and then say nothing of what it has inherited."""
    changes = _loaded(orders.changes.get(group))
    for key, late in _loaded(_late_start().get(group)).items():
        change = changes.get(key, late)
        changes[key] = change._replace(inherited=change.inherited and change.inherited + late.inherited)
    return changes


class Applied:
    """Some groups of one set of orders, in force until `undo`. A library gets its own when it is imported.

    A worker outlives the stop button, which may come at any line here, so each change is noted before it is made.
    """

    def __init__(self, orders: Orders, groups: Iterable[str], refuse: Callable[[Refusal], object]) -> None:
        self._orders, self._tell_refusal, self._found = orders, refuse, first_found(orders)
        self._checks: list[Check] = []  # that each group is as it was left here
        self._waiting = Patches()
        self._written: list[tuple[Group, Values, Values]] = []  # with the values before, and those written
        try:
            for name in groups:
                self._await_library(name)
        except BaseException:
            self.undo()
            raise

    def fulfils(self, orders: Orders) -> bool:
        """Whether applying these orders instead would change nothing."""
        return orders.changes == self._orders.changes and all(map(Check.holds, self._checks))

    def _refuse(self, refusal: Refusal) -> None:
        self._checks.append(NEVER)  # it fails, so that the next cell is told too
        self._tell_refusal(refusal)

    def undo(self) -> None:
        """If it is interrupted, call it again."""
        self._checks = [NEVER]
        self._waiting.undo()
        while self._written:
            _restore(*self._written[-1])
            self._written.pop()

    def _await_library(self, name: str) -> None:
        is_needed = name == LogLevels.name and "logging" not in sys.modules
        if is_needed and OwnLogger in map(type, changes_in(self._orders, name)):
            importlib.import_module("logging")  # else the logger's package does, and it is too late to wait for that
        if name != WarningFilters.name:
            self._waiting.when_imported(GROUPS[name].module, partial(self._apply, GROUPS[name]))

    def _apply(self, kind: type[Group], library: Any) -> None:
        try:
            group, changes = kind(library), changes_in(self._orders, kind.name)
            before = group.read()
        except Exception as error:
            self._refuse((kind.name, "", _why(error)))
            return
        waiting = {key: module for key in changes if (module := group.waits_for(key))}
        self._write(group, before, {key: change for key, change in changes.items() if key not in waiting})
        for key, module in waiting.items():
            self._waiting.when_imported(module, partial(self._write_late, group, key, changes[key]))
        self._checks.append(NEVER if waiting else group.watch())

    def _write_late(self, group: Group, key: Any, change: Change, module: object) -> None:
        if not group.waits_for(key):
            self._write(group, group.read(), {key: change})

    def _write(self, group: Group, before: Values, changes: dict[Any, Change]) -> None:
        written: Values = {}
        self._written.append((group, before, written))
        for key, change in changes.items():
            if not is_same(before.get(key, UNSET), change.value) and not self._is_own(group.name, key, change):
                try:
                    written[key] = change.value
                    group.write(key, change.value)
                except Exception as error:
                    self._refuse((group.name, str(key), _why(error)))

    def _is_own(self, group: str, key: Any, change: Change) -> bool:
        if change.is_later or not change.inherited or group not in self._found:
            return False
        found = self._found[group].get(key, UNSET)
        return not any(is_same(found, each) for each in change.inherited)


def _why(error: Exception) -> str:
    return f"a worker could not take it: {type(error).__name__}: {error}"


def _restore(group: Group, before: Values, written: Values) -> None:
    """Leaves whatever a set-up cell or a task has changed since."""
    if not written:
        return
    with surviving(f"putting back {group.name}"):
        now = group.read()
        for key, value in written.items():
            if is_same(now.get(key, UNSET), value) and (key in before or group.may_be_unset):
                group.write(key, before.get(key, UNSET))
