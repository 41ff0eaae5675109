"""Finds settings that an earlier task changed in this worker, and that the kernel does not have.

They stay, as they do without nbsafe: a task may set its worker up once, and later ones rely on that. But nothing that
the kernel does puts them back to their defaults, so the user is told.
"""

from __future__ import annotations

import sys

from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import ProcessState
from nbsafe.tasks.protocol import UNSET, Orders
from nbsafe.tasks.settings import GROUPS, is_being_imported, is_same
from nbsafe.tasks.worker.applying import changes_in, first_found

Leftover = tuple[str, list[str]]  # a group, and some of its keys


class _Looked(ProcessState):
    def __init__(self) -> None:
        self.cell: int | None = None


def find(orders: Orders) -> list[Leftover]:
    """Looks once for each cell after the first. It skips the groups with no fixed keys: imports add to those."""
    looked = _Looked.here()
    earlier, looked.cell = looked.cell, orders.cell
    found = []
    for name, kind in GROUPS.items() if earlier not in (None, orders.cell) else ():
        library = sys.modules.get(kind.module)
        if library is not None and not kind.may_be_unset and not is_being_imported(library):
            with surviving(f"reading {name}"):
                group, sent, own = kind(library), changes_in(orders, name), first_found(orders).get(name, {})
                now, usual = group.read(), group.defaults()
                changed = (key for key in usual if key not in sent and not is_same(now.get(key), usual[key]))
                keys = [key for key in changed if key in now and not is_same(now[key], own.get(key, UNSET))]
                found += [(name, keys)] if keys else []
    return found
