"""Gives a worker the kernel's settings, and takes them back. This runs in the worker.

Settings stay in force after a task, since the next nearly always has the same, and applying them takes longer than a
tiny task does. They are taken back before an unmarked task, which must run as it does without nbsafe.

Dask runs several tasks at once, on threads. Settings that belong to a thread are then applied for each task. Those that
belong to the process are the latest task's, and the user is told if an earlier one needs others.
"""

from __future__ import annotations

import contextlib
import importlib
import pickle
import sys
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.task import Surrounding, Task
from nbsafe.tasks import notices
from nbsafe.tasks.settings import (
    GROUPS,
    UNSET,
    Change,
    Environment,
    LogLevels,
    OwnLogger,
    SettingsGroup,
    Values,
    WarningFilters,
    is_being_imported,
    is_same,
)
from nbsafe.tasks.settings.filters import Filters

LATE_START = "_nbsafe_late_start"  # an attribute of a worker's `Process` object; see `KernelSettings.late_start`


class Settings(Surrounding):
    """The kernel's settings for one call."""

    def __init__(self, changes: dict[str, bytes], has_initializer: bool, cell: int, on_threads: bool) -> None:
        self.changes = changes  # by group: a pickled dict of `Change`, which may need the group's library to load
        self.has_initializer = has_initializer  # or may have had one
        self.cell = cell  # what a task sets lasts for its cell, as in a serial loop
        self.on_threads = on_threads

    def __eq__(self, other: object) -> bool:
        """A sampler makes thousands of calls with the same settings, and a worker should apply them once."""
        return type(other) is Settings and vars(self) == vars(other)

    def changes_in(self, group: str) -> dict[Any, Change]:
        """The call may be older than this worker, and then says nothing of what it has inherited."""
        changes = _loaded(self.changes.get(group))
        for key, late in _loaded(_late_start().get(group)).items():
            change = changes.get(key, late)
            changes[key] = change._replace(inherited=change.inherited and change.inherited + late.inherited)
        return changes

    def of_process(self) -> dict[str, bytes]:
        """Give the changes that stay in force between tasks."""
        return {name: data for name, data in self.changes.items() if not (self.on_threads and GROUPS[name].per_thread)}

    def prepare(self) -> None:
        """Apply them before the task is loaded, since its imports may read the environment."""
        worker = WorkerSettings.here()
        if worker.settings != self and not worker.is_kernel:  # `Pool.terminate` loads the tasks that it discards
            worker.follow(self)

    @contextlib.contextmanager
    def around(self, task: Task) -> Iterator[None]:
        worker, of_thread = WorkerSettings.here(), None
        try:
            if self.on_threads:
                self._import_libraries()
            worker.enter(task, self)
            if self.on_threads:
                of_thread = Applied(self, self.changes.keys() - self.of_process().keys())
            yield
        finally:
            if of_thread is not None:
                of_thread.undo()
            worker.leave(task)
            while worker.refusals:
                task.tell(notices.setting_stays, *worker.refusals.pop())

    def _import_libraries(self) -> None:
        """Wait for any that another thread is importing. A thread's own settings cannot wait for another to begin."""
        for name, group in GROUPS.items():
            if is_being_imported(sys.modules.get(group.module, sys)) or (group.per_thread and name in self.changes):
                with contextlib.suppress(ImportError):
                    importlib.import_module(group.module)


class OwnSettings(Surrounding):
    """Gives a worker its own settings back. It is for an unmarked task, in a pool that has run portable ones."""

    def prepare(self) -> None:
        WorkerSettings.here().release()


class WorkerSettings(ProcessState):
    """The settings that are in force in this process."""

    def __init__(self) -> None:
        self.is_kernel = False  # it takes no settings, even where it runs a Dask worker on its own threads
        self.settings: Settings | None = None
        self.refusals: list[tuple[str, str, str]] = []  # to tell the kernel: a group, a key, and why it was not taken
        self._own: dict[str, Values] | None = None
        self._lock = threading.RLock()
        self._running: dict[Task, Settings] = {}  # the latest last
        self._applied: Applied | None = None
        self._filters: Filters | None = None
        self._module_count = 0  # when the settings were last checked

    def own(self, settings: Settings) -> dict[str, Values]:
        """Give what the worker had before its first portable task. Its initializer may have set those."""
        if self._own is None:
            values = {}
            # A pool can give its workers an environment without any initializer.
            for group in GROUPS.values() if settings.has_initializer else [Environment]:
                if (library := sys.modules.get(group.module)) is not None and group is not WarningFilters:
                    with surviving(f"reading {group.name}"):
                        values[group.name] = group(library).read()
            self._own = values
        return self._own

    def follow(self, settings: Settings) -> None:
        """Make the process's settings these. Warning filters wait for the task itself."""
        self.settings, self._module_count = settings, 0
        self._undo()
        self._applied = Applied(settings, {**settings.of_process(), **_late_start()})

    def release(self) -> None:
        """Put the worker's own settings back, unless a portable task is running."""
        with self._lock:
            if self.settings is not None and not self._running:
                self._undo()
                self._retire_filters()
                self.settings = None

    def enter(self, task: Task, settings: Settings) -> None:
        """Put a task's settings in force as it starts. Tell the kernel if a running task needs different ones."""
        with self._lock:
            if groups := sorted({name for other in self._running.values() for name in _conflicts(settings, other)}):
                task.tell(notices.settings_conflict, groups)
            is_alone, self._running[task] = not self._running, settings
            self._settle(settings, is_alone=is_alone)

    def leave(self, task: Task) -> None:
        """Note that a task has ended. The latest of those still running gets its settings back.

        With none running, only the warning filters are taken back.
        """
        with self._lock:
            self._running.pop(task, None)
            if self._running:
                self._settle(next(reversed(self._running.values())), is_alone=False)
            elif self._filters is not None:
                self._filters.leave()

    def _settle(self, settings: Settings, *, is_alone: bool) -> None:
        """Put these settings and their warning filters in force, unless they are already.

        They are checked again after any import, or a set-up cell, since it may have set what the kernel changed later.
        """
        if is_alone:
            is_settled = settings == self.settings and self._module_count == len(sys.modules)
        else:  # a running task is not disturbed without need
            is_settled = self.settings is not None and settings.of_process() == self.settings.of_process()
        if not is_settled:
            self._retire_filters()
            self.follow(settings)
            self._filters = Filters(settings.changes_in(WarningFilters.name))
            self._module_count = len(sys.modules)
        if self._filters is not None:
            self._filters.enter()

    def _undo(self) -> None:
        self.refusals.clear()
        if self._applied is not None:
            self._applied.undo()
        self._applied = None  # last, in case of an interrupt

    def _retire_filters(self) -> None:
        if self._filters is not None:
            self._filters.retire()
        self._filters = None


class Applied:
    """Some groups of one call's settings, in force until `undo`. A library gets its own when it is imported.

    A worker outlives the stop button, which may come at any line here, so each change is noted before it is made.
    """

    def __init__(self, settings: Settings, groups: Iterable[str]) -> None:
        self._settings, self._own = settings, WorkerSettings.here().own(settings)
        self._waiting = Patches()
        self._written: list[tuple[SettingsGroup, Values, Values]] = []  # with the values before, and those written
        try:
            for name in groups:
                self._await_library(name)
        except BaseException:
            self.undo()
            raise

    def undo(self) -> None:
        """Put back each setting, but for any that a task has changed since. If this is interrupted, call it again."""
        self._waiting.undo()
        while self._written:
            group, before, written = self._written[-1]
            with surviving(f"putting back {group.name}"):
                now = group.read() if written else {}
                for key, value in written.items():
                    if is_same(now.get(key, UNSET), value) and (key in before or group.may_be_unset):
                        group.write(key, before.get(key, UNSET))
            self._written.pop()

    def _await_library(self, name: str) -> None:
        """Have a group applied once its library is imported, which may be at once. Warning filters are left out."""
        is_needed = name == LogLevels.name and "logging" not in sys.modules
        if is_needed and OwnLogger in map(type, self._settings.changes_in(name)):
            importlib.import_module("logging")  # else the logger's package does, and it is too late to wait for that
        if name != WarningFilters.name:
            self._waiting.when_imported(GROUPS[name].module, partial(self._apply, GROUPS[name]))

    def _apply(self, kind: type[SettingsGroup], library: Any) -> None:
        """Write one group's changes. A setting that `waits_for` another module is written when that is imported."""
        try:
            group, changes = kind(library), self._settings.changes_in(kind.name)
            before = group.read()
        except Exception as error:
            self._refuse(kind.name, "", error)
            return
        waiting = {key: module for key in changes if (module := group.waits_for(key))}
        self._write(group, before, {key: change for key, change in changes.items() if key not in waiting})
        for key, module in waiting.items():
            self._waiting.when_imported(module, partial(self._write_late, group, key, changes[key]))

    def _write_late(self, group: SettingsGroup, key: Any, change: Change, module: object) -> None:
        if not group.waits_for(key):
            self._write(group, group.read(), {key: change})

    def _write(self, group: SettingsGroup, before: Values, changes: dict[Any, Change]) -> None:
        """Write each change that the worker lacks, unless its initializer chose the value, and note it for `undo`."""
        written: Values = {}
        self._written.append((group, before, written))
        for key, change in changes.items():
            if not is_same(before.get(key, UNSET), change.value) and not self._is_own(group.name, key, change):
                try:
                    written[key] = change.value
                    group.write(key, change.value)
                except Exception as error:
                    self._refuse(group.name, str(key), error)

    def _is_own(self, group: str, key: Any, change: Change) -> bool:
        """Whether the worker's initializer set this, and the kernel has not changed it since."""
        if change.is_later or not change.inherited or group not in self._own:
            return False
        return not any(is_same(self._own[group].get(key, UNSET), each) for each in change.inherited)

    def _refuse(self, group: str, key: str, error: Exception) -> None:
        """Note a setting that could not be applied. The kernel is told as the task ends."""
        why = f"a worker could not take it: {type(error).__name__}: {error}"
        WorkerSettings.here().refusals.append((group, key, why))


def _late_start() -> dict[str, bytes]:
    """Give, by group, how to take back what this worker inherited and its pool's first did not."""
    modules = filter(None, map(sys.modules.get, ("multiprocessing.process", "multiprocess.process")))
    return next(filter(None, (getattr(each.current_process(), LATE_START, None) for each in modules)), {})


def _loaded(data: bytes | None) -> dict[Any, Change]:
    return {key: Change(*change) for key, change in pickle.loads(data).items()} if data else {}


def _conflicts(one: Settings, other: Settings) -> Iterator[str]:
    """Name the process's groups that two tasks need at different values.

    What merely importing a library adds in the kernel, between the two calls, does not count.
    """
    for name in {*one.of_process(), *other.of_process()}:
        if one.changes.get(name) == other.changes.get(name):
            continue
        ours, theirs = ({key: change.value for key, change in each.changes_in(name).items()} for each in (one, other))
        keys = {*ours, *theirs} - {"display.max_columns"}
        if name == LogLevels.name:
            keys = {key for key in keys if key in LogLevels.first or (key in ours and key in theirs)}
        if name == WarningFilters.name:
            if _raising_filters(ours) != _raising_filters(theirs):
                yield name
        elif not all(is_same(ours.get(key, UNSET), theirs.get(key, UNSET)) for key in keys):
            yield name


def _raising_filters(filters: Values) -> list[Any]:
    """Give those that decide whether one of Python's own categories is an error. The kernel applies the rest itself."""
    keys = [key for key, value in filters.items() if value is not UNSET]
    builtin = [(action, *rest) for action, *rest in keys if _is_builtin(*rest)]
    while builtin and builtin[-1][0] != "error":
        builtin.pop()
    return builtin


def _is_builtin(message: object, categories: tuple[tuple[str, str], ...], module: object, line: int) -> bool:
    return categories[0][0] == "builtins"
