"""Reads the kernel's settings at each call, and chooses those at which a pool's workers may differ. In the kernel.

Sending every setting would be slow, and would overwrite what a worker's initializer has set. So a setting goes only if
the kernel's value is not the one that the workers began with, or has changed since they began:

    pool = Pool(initializer=lambda: np.seterr(all="ignore"))    # the workers keep this...
    np.seterr(divide="raise")                                   # ...but for `divide`, which has changed since
"""

from __future__ import annotations

import weakref
from collections import deque
from functools import partial
from typing import Any, NamedTuple

from nbsafe.definitions.parts import is_importable
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import ProcessState
from nbsafe.snapshot.route import Route
from nbsafe.tasks import notices
from nbsafe.tasks.settings import GROUPS, UNSET, Change, Environment, SettingsGroup, Values, WarningFilters, is_same
from nbsafe.tasks.settings.applying import Settings, WorkerSettings


class GroupReading(NamedTuple):
    """One group's settings at one time. It is the same object for as long as they do not change."""

    values: Values
    defaults: Values
    glance: object


Reading = dict[str, GroupReading]  # by group
Inherited = dict[str, Values]  # by group: all of them at a fork, and else the environment


class _Compared(NamedTuple):
    """The changes last worked out for one group and one pool. They serve until the reading or the version differs."""

    reading: GroupReading
    version: int  # of `KernelSettings`
    changes: dict[Any, Change]
    pickled: bytes | None  # None if it must be pickled at each call


class _PoolStart:
    """The settings with which one pool's workers began."""

    def __init__(self, first: Reading, *, has_initializer: bool = True, was_seen: bool = False) -> None:
        self.first = first  # when its initializer ran
        self.has_initializer, self.was_seen = has_initializer, was_seen
        self.inherited: list[Inherited] = []  # each different start that a worker has had
        self.compared: dict[str, _Compared] = {}  # by group


class KernelSettings(ProcessState):
    """The kernel's settings, what its workers have inherited of them, and what set-up cells set."""

    def __init__(self) -> None:
        self._groups: dict[str, SettingsGroup] = {}  # those whose library has been imported
        self._latest: Reading = {}
        self._version = 0  # counts the changes to what follows
        self._pools: weakref.WeakKeyDictionary[Any, _PoolStart] = weakref.WeakKeyDictionary()
        self._fork_server: Inherited | None = None  # its workers get the environment that it began with
        self._without_pool: deque[Inherited] = deque(maxlen=16)  # of other processes, such as Dask's
        self._set_up: dict[str, Values] = {}

    def install(self, patches: Patches) -> None:
        for group in GROUPS.values():
            patches.when_imported(group.module, partial(self._add, group))

    def _add(self, group: type[SettingsGroup], library: Any) -> None:
        self._groups[group.name] = group(library)
        self._latest = {name: each for name, each in self._latest.items() if name != group.name}

    def read(self) -> Reading:
        """Read the settings, as this thread has them."""
        reading = {}
        for name, group in self._groups.copy().items():
            with surviving(f"reading {name}"):
                glance, earlier = group.glance(), self._latest.get(name)
                is_unchanged = earlier is not None and is_same(glance, earlier.glance)
                reading[name] = (
                    earlier if earlier and is_unchanged else GroupReading(group.read(), group.defaults(), glance)
                )
        self._latest = reading
        return reading

    def changed_variables(self) -> set[str]:
        """Name the environment variables that the notebook has set or removed."""
        values, first, _ = self.read()[Environment.name]
        return {name for name in {*values, *first} if values.get(name) != first.get(name)}

    # What workers begin with

    def note_start(self, reading: Reading, route: Route, *, has_initializer: bool) -> Inherited:
        """Note that a process is about to start, and give what it inherits."""
        names = reading if route.start_method == "fork" else reading.keys() & {Environment.name}
        inherited = {name: reading[name].values for name in names}
        if route.start_method == "forkserver":
            inherited = self._fork_server = self._fork_server or inherited
        known: list[Inherited] | deque[Inherited] = self._without_pool
        if route.pool is not None:
            pool = self._pools.get(route.pool)
            if pool is None or not pool.was_seen:
                pool = self._pools[route.pool] = _PoolStart(reading, has_initializer=has_initializer, was_seen=True)
            known = pool.inherited
        if not any(is_same(inherited, each) for each in list(known)):  # Dask starts workers on several threads
            known.append(inherited)
            self._version += 1
        return inherited

    def late_start(self, reading: Reading, pool: object, inherited: Inherited) -> dict[str, bytes]:
        """Give the changes that take a new worker back to what its pool's first inherited, as waiting tasks assume."""
        found = {}
        for name, values in inherited.items():
            first = self._pools[pool].inherited[0].get(name, reading[name].defaults)
            keys = {*first, *values} if GROUPS[name].may_be_unset else first.keys() & values.keys()
            changes = {
                key: Change(first.get(key, UNSET), False, (values.get(key, UNSET),))
                for key in keys.difference(self._set_up.get(name, ()))
                if not is_same(first.get(key, UNSET), values.get(key, UNSET))
            }
            if changes:
                found[name] = _pickled(name, changes)
        return found

    def note_set_up(self, before: Reading, after: Reading) -> None:
        """Note what a set-up cell has set. Each worker runs the cell, and gets its own value that way."""
        for name, now in after.items():
            earlier = _values(before, name, now)
            for key in {*earlier, *now.values} if name != WarningFilters.name else ():  # filters must keep their order
                if not is_same(value := now.values.get(key, UNSET), earlier.get(key, UNSET)):
                    self._set_up.setdefault(name, {})[key] = value
        self._version += 1

    # What a call sends

    def for_pool(self, pool: object, reading: Reading, cell: int, on_threads: bool, is_local: bool) -> Settings:
        """Give the surrounding for one call. The environment stays on this machine, since it holds passwords."""
        WorkerSettings.here().is_kernel = True
        for name in self._groups.keys() - self._latest.keys():
            notices.setting_stays(name, "", "nbsafe cannot read them from this version of the library")
        # A cluster, or a pool that has not started a worker since nbsafe was loaded, is taken to begin now.
        start = self._pools.get(pool) or self._pools.setdefault(pool, _PoolStart(reading))
        names = (name for name in reading if is_local or name != Environment.name)
        changes = {name: data for name in names if (data := self._pickled_changes(name, reading[name], start))}
        return Settings(changes, start.has_initializer, cell, on_threads)

    def _pickled_changes(self, name: str, now: GroupReading, start: _PoolStart) -> bytes:
        """Give one group's changes for a pool, as a pickle. It is empty if there are none."""
        known = start.compared.get(name)
        if known is None or known.reading is not now or known.version != self._version:
            version, changes = self._version, self._compare(name, now, start)
            can_change = any(_can_change_unseen(change.value) for change in changes.values())
            known = start.compared[name] = _Compared(
                now, version, changes, None if can_change else _pickled(name, changes)
            )
        return _pickled(name, known.changes) if known.pickled is None else known.pickled

    def _compare(self, name: str, now: GroupReading, start: _PoolStart) -> dict[Any, Change]:
        """Choose the settings of one group that must go to a pool's workers.

        One goes if the kernel has changed it since the workers' initializer or a set-up cell ran. It also goes if it
        differs from the default, or from what any worker inherited. One that is still as a set-up cell left it does
        not go, since each worker runs that cell.
        """
        # What each worker may have begun with. If the pool's start was not seen, that is the defaults, or whatever a
        # recent process without a pool inherited.
        starts = [
            each.get(name, now.defaults) for each in (start.inherited if start.was_seen else [{}, *self._without_pool])
        ]
        if name == Environment.name and self._fork_server:
            starts.append(now.defaults)  # the server may be older than nbsafe
        first, set_up = _values(start.first, name, now), self._set_up.get(name, {})
        may_be_unset = GROUPS[name].may_be_unset
        keys = dict.fromkeys(now.values)
        for values in (now.defaults, first, set_up, *starts) if may_be_unset else ():
            keys.update(dict.fromkeys(values))
        changes = {}
        for key in keys:
            value = now.values.get(key, UNSET)
            is_later = not is_same(value, set_up.get(key, first.get(key, UNSET)))
            inherited = [values.get(key, UNSET) for values in starts]
            if key in set_up and not is_later:
                continue
            if is_later or not all(is_same(value, each) for each in (*inherited, now.defaults.get(key, UNSET))):
                is_known = may_be_unset or all(each is not UNSET for each in inherited)
                changes[key] = Change(value, is_later, tuple(inherited) if is_known else ())
        return changes


def _can_change_unseen(value: object) -> bool:
    """Whether a value may act differently while it stays the same object, as this does when `DIGITS` changes:

    pd.options.display.float_format = lambda x: f"{x:.{DIGITS}f}"
    """
    is_a_librarys_object = is_importable(type(value)) and not isinstance(value, partial)
    return type(value) is dict or not (is_a_librarys_object or value is None or value is UNSET or is_importable(value))


def _values(reading: Reading, name: str, now: GroupReading) -> Values:
    """Give a group's values at an earlier reading. A library that had not been imported by then was at its defaults."""
    return reading[name].values if name in reading else now.defaults


def _pickled(name: str, changes: dict[Any, Change]) -> bytes:
    """Pickle one group's changes. The user is told of any that cannot go."""
    if not changes:
        return b""
    import cloudpickle  # an option may be a lambda

    plain = {key: tuple(change) for key, change in changes.items()}
    try:
        return bytes(cloudpickle.dumps(plain))
    except Exception:
        # Find the ones to blame. Each is tried without its inherited values, and left out if it still fails.
        for key, change in changes.items():
            plain[key] = (change.value, change.is_later, ())
            try:
                cloudpickle.dumps(plain[key])
            except Exception as error:
                del plain[key]
                notices.setting_stays(name, str(key), f"it cannot be pickled: {type(error).__name__}: {error}")
    return bytes(cloudpickle.dumps(plain))
