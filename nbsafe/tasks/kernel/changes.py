"""Which settings to send to a pool: those at which its workers may differ from the kernel."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

from nbsafe.snapshot.route import Route
from nbsafe.tasks.kernel import notices
from nbsafe.tasks.kernel.readings import Part, Reading
from nbsafe.tasks.protocol import UNSET, Change
from nbsafe.tasks.settings import GROUPS, Environment, Values, WarningFilters, is_same


class _Compared:
    def __init__(self, part: Part, version: int, changes: dict[Any, Change]) -> None:
        self.part, self.version, self.changes = part, version, changes  # the version is the ledger's
        self.data = b""


class Beginnings:
    """The settings with which one pool's workers began."""

    def __init__(self, first: Reading, *, is_customised: bool = True, saw_start: bool = False) -> None:
        self.first = first  # when its initializer ran
        self.is_customised, self.saw_start = is_customised, saw_start
        self.inherited: list[dict[str, Values]] = []  # by group: all of them at a fork, and else the environment
        self.compared: dict[str, _Compared] = {}  # by group


class Ledger:
    """What workers have inherited from the kernel, and what set-up cells set in them."""

    def __init__(self) -> None:
        self.version = 0
        self._pools: weakref.WeakKeyDictionary[Any, Beginnings] = weakref.WeakKeyDictionary()
        self._fork_server: dict[str, Values] | None = None  # its workers get the environment that it began with
        self._poolless: deque[dict[str, Values]] = deque(maxlen=16)  # that of other processes, such as Dask's
        self._set_up: dict[str, Values] = {}
        self._mentioned: set[tuple[str, str]] = set()

    def note_start(self, reading: Reading, route: Route, *, has_initializer: bool) -> dict[str, Values]:
        """Gives what the process inherits."""
        names = reading if route.start_method == "fork" else reading.keys() & {Environment.name}
        inherited = {name: reading[name].values for name in names}
        if route.start_method == "forkserver":
            inherited = self._fork_server = self._fork_server or inherited
        known: list[dict[str, Values]] | deque[dict[str, Values]] = self._poolless
        if route.pool is not None:
            pool = self._pools.get(route.pool)
            if pool is None or not pool.saw_start:
                pool = self._pools[route.pool] = Beginnings(reading, is_customised=has_initializer, saw_start=True)
            known = pool.inherited
        if not any(is_same(inherited, each) for each in known):
            known.append(inherited)
            self.version += 1
        return inherited

    def late_start(self, reading: Reading, pool: object, inherited: dict[str, Values]) -> dict[str, bytes]:
        """The changes that take a new worker back to what its pool's first inherited, as waiting tasks assume."""
        found = {}
        for name, values in inherited.items():
            first = self._pools[pool].inherited[0].get(name, reading[name].defaults)
            keys = {*first, *values} if GROUPS[name].may_be_unset else first.keys() & values.keys()
            pairs = (
                (key, first.get(key, UNSET), values.get(key, UNSET)) for key in keys - {*self._set_up.get(name, ())}
            )
            if changes := {key: Change(old, False, (new,)) for key, old, new in pairs if not is_same(old, new)}:
                found[name] = _pickled(name, changes)
        return found

    def note_set_up(self, before: Reading, after: Reading) -> None:
        for name, part in after.items():
            earlier = _values(before, name, part)
            keys = {*earlier, *part.values} if name != WarningFilters.name else ()  # filters must keep their order
            for key in keys:
                if not is_same(value := part.values.get(key, UNSET), earlier.get(key, UNSET)):
                    self._set_up.setdefault(name, {})[key] = value
        self.version += 1

    def unmentioned(self, group: str, keys: list[str]) -> list[str]:
        """Of these settings that differ in a worker, those that are no set-up cell's. Each is given once."""
        new = [key for key in keys if key not in self._set_up.get(group, ()) and (group, key) not in self._mentioned]
        self._mentioned.update((group, key) for key in new)
        return new

    def beginnings(self, pool: object, reading: Reading) -> Beginnings:
        """For a cluster, or a pool that has not started a worker since nbsafe was loaded, they are taken now."""
        return self._pools.get(pool) or self._pools.setdefault(pool, Beginnings(reading))

    def changes(self, reading: Reading, pool: Beginnings, *, is_local: bool) -> dict[str, bytes]:
        names = (name for name in reading if is_local or name != Environment.name)  # it holds passwords
        return {name: data for name in names if (data := self._changes_in(name, reading[name], pool))}

    def _changes_in(self, name: str, part: Part, pool: Beginnings) -> bytes:
        known = pool.compared.get(name)
        if known is None or known.part is not part or known.version != self.version:
            known = pool.compared[name] = _Compared(part, self.version, self._compare(name, part, pool))
        if known.changes and not (known.data and GROUPS[name].is_plain):
            known.data = _pickled(name, known.changes)
        return known.data

    def _compare(self, name: str, part: Part, pool: Beginnings) -> dict[Any, Change]:
        inheritances = pool.inherited if pool.saw_start else [{}, *self._poolless]
        starts = [each.get(name, part.defaults) for each in inheritances]
        if name == Environment.name and self._fork_server:
            starts.append(part.defaults)  # the server may be older than nbsafe
        first, set_up = _values(pool.first, name, part), self._set_up.get(name, {})
        may_be_unset = GROUPS[name].may_be_unset
        keys = dict.fromkeys(part.values)
        for values in (part.defaults, first, set_up, *starts) if may_be_unset else ():
            keys.update(dict.fromkeys(values))
        changes = {}
        for key in keys:
            value = part.values.get(key, UNSET)
            is_later = not is_same(value, set_up.get(key, first.get(key, UNSET)))
            inherited = [values.get(key, UNSET) for values in starts]
            if key in set_up and not is_later:
                continue  # the set-up cell gives each worker its own value
            if is_later or not all(is_same(value, each) for each in (*inherited, part.defaults.get(key, UNSET))):
                is_known = may_be_unset or all(each is not UNSET for each in inherited)
                changes[key] = Change(value, is_later, tuple(inherited) if is_known else ())
        return changes


def _values(reading: Reading, name: str, part: Part) -> Values:
    """A library that had not been imported by then was at its defaults."""
    return reading[name].values if name in reading else part.defaults


def _pickled(name: str, changes: dict[Any, Change]) -> bytes:
    import cloudpickle  # an option may be a lambda

    plain = {key: tuple(change) for key, change in changes.items()}
    try:
        return bytes(cloudpickle.dumps(plain))
    except Exception:
        for key, change in changes.items():
            plain[key] = (change.value, change.is_later, ())
            try:
                cloudpickle.dumps(plain[key])
            except Exception as error:
                del plain[key]
                notices.setting_stays(name, str(key), f"it cannot be pickled: {type(error).__name__}: {error}")
    return bytes(cloudpickle.dumps(plain))
