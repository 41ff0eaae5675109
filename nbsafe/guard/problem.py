"""What the checks take, and what they give."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from nbsafe.diagnostics.model import cell_label
from nbsafe.guard.locating import Site, top_level_line
from nbsafe.guard.pools import PoolMemory
from nbsafe.guard.sources import CellLog, Place
from nbsafe.guard.survey import Survey
from nbsafe.guard.trail import Namer
from nbsafe.senders.listener import Objects
from nbsafe.wire.route import Route


@dataclass(frozen=True)
class Problem:
    """A diagnostic that has no location yet."""

    code: str
    subjects: tuple[Hashable, ...]  # a problem is shown when the running cell has not yet reported one of these
    message: str
    path: Sequence[str]
    notes: tuple[str, ...]
    help: str
    defined_in: dict[str, Place] = field(default_factory=dict)
    marking_fixes: bool = False  # making the cells of `defined_in` portable is the remedy
    remake: tuple[str, ...] = ()
    when_loading: bool = False  # it is the worker that fails, which some libraries never notice


@dataclass
class Case:
    """One call, and all that is known about it."""

    route: Route
    objects: Objects
    survey: Survey
    log: CellLog
    sites: Sequence[Site]
    pool: PoolMemory

    @functools.cached_property
    def namer(self) -> Namer:
        return Namer()

    def has_run(self, place: Place) -> bool:
        if place.cell is self.log.current:
            reached = top_level_line(self.sites, place.cell)
            return reached is not None and place.line < reached
        return place.cell.stopped_at is None or place.line < place.cell.stopped_at


def cell_name(place: Place | None, fallback: str = "the cell that defines it") -> str:
    return fallback if place is None or place.cell.count is None else cell_label(place.cell.count)


def line_name(place: Place) -> str:
    return f"{cell_label(place.cell.count)}, line {place.line}"
