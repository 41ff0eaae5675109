"""The kernel's settings at one moment, read again only where something has changed."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.patches import Patches
from nbsafe.tasks.settings import GROUPS, NEVER, Check, Group, Values


class Part(NamedTuple):
    """One group's share of a reading."""

    values: Values
    defaults: Values
    is_current: Check


Reading = dict[str, Part]  # by group; never changed, so the same object means the same settings


class Reader:
    def __init__(self) -> None:
        self._groups: dict[str, Group] = {}
        self._added: list[str] = []  # it only grows
        self._latest: tuple[Reading, Check] = {}, NEVER

    def install(self, patches: Patches) -> None:
        for group in GROUPS.values():
            patches.when_imported(group.module, partial(self._add, group))

    def _add(self, group: Callable[[Any], Group], library: Any) -> None:
        made = group(library)
        self._groups[made.name] = made
        self._added.append(made.name)

    def read(self) -> Reading:
        """As this thread has them."""
        return self.watch()[0]

    def watch(self) -> tuple[Reading, Check]:
        """The same, and a check that it is still so."""
        latest = self._latest
        return latest if latest[1].holds() else self._read_again(latest[0])

    def _read_again(self, earlier: Reading) -> tuple[Reading, Check]:
        same_groups = Check.of_result(self._added.__len__)
        reading, groups = {}, self._groups.copy()
        quick, covered = _quick_checks(groups)  # first, so that a change from here on is seen next time
        for name, group in groups.items():
            if name in earlier and earlier[name].is_current.holds():
                reading[name] = earlier[name]
                continue
            with surviving(f"reading {name}"):
                check = group.watch()  # first, so that a change between the two is seen next time
                reading[name] = Part(group.read(), group.defaults(), check)
        if reading.keys() == earlier.keys() and all(reading[name] is earlier[name] for name in reading):
            reading = earlier  # something was changed and put back
        others = [part.is_current for name, part in reading.items() if name not in covered]
        latest = self._latest = reading, Check.of_all([same_groups, *quick, *others])
        return latest

    def unreadable(self) -> list[str]:
        """The groups whose library has changed so that they cannot be read."""
        return [name for name in list(self._groups) if name not in self._latest[0]]


def _quick_checks(groups: dict[str, Group]) -> tuple[list[Check], set[str]]:
    """One check in place of several groups' own, where that is possible; and the names of those groups."""
    from nbsafe.tasks.kernel import dict_versions

    with contextlib.suppress(Exception):  # a library has changed, and reading it will say so
        found = {name: containers for name, group in groups.items() if (containers := group.containers())}
        if dict_versions.are_readable():
            return [dict_versions.untouched_since_now([*itertools.chain(*found.values())])], set(found)
    return [], set()
