"""Reads those of the libraries' options that change a result. The table of them is in `nbsafe.tasks.settings`."""

from __future__ import annotations

import re
import sys
from collections.abc import Container, Iterator

from nbsafe.guard.sources import CellLine, Sources
from nbsafe.hooks.faults import surviving
from nbsafe.tasks.settings import GROUPS, is_same


def changed_options(libraries: Container[str] = sys.modules) -> dict[str, dict[object, object]]:
    """By group: the options that are not as a new process has them. A group with none is left out."""
    changed = {}
    for name, group_class in GROUPS.items():
        if group_class.set_by and group_class.module in libraries and group_class.module in sys.modules:
            with surviving(f"reading {name}"):
                group = group_class(sys.modules[group_class.module])
                defaults = group.defaults()
                values = {key: value for key, value in group.read().items() if group.changes_results(key, value)}
                if differing := {key: value for key, value in values.items() if not is_same(value, defaults.get(key))}:
                    changed[name] = differing
    return changed


def lines_that_set(sources: Sources, group: str) -> Iterator[tuple[str, CellLine]]:
    """The lines that may have set an option of this group, in order, each with the word by which it does so."""
    words = "|".join(GROUPS[group].set_by)
    pattern = re.compile(rf"\b({words})(?:\(|[\w.]*\s*=(?!=))")
    for cell in list(sources.cells):
        for number, line in enumerate(cell.lines, 1) if pattern.search(cell.raw) else ():
            if found := pattern.findall(line.partition("#")[0]):
                yield found[-1], CellLine(cell, number)
