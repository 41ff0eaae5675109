"""What a rule gives."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbsafe.diagnostics.location import cell_label
from nbsafe.guard.sources import Place


class Marking(NamedTuple):
    """How to make some definitions portable."""

    help: str
    places: dict[str, Place]
    add: tuple[str, ...]  # the names to give to `%portable add`
    remake: tuple[str, ...]  # the variables that would hold the old definitions, if their cells were run again instead
    new_pool: bool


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
    marking: Marking | None = None  # if making the definitions of `defined_in` portable is the remedy
    when_loading: bool = False  # it is the worker that fails, which some libraries never notice


def cell_name(place: Place | None, fallback: str = "the cell that defines it") -> str:
    return fallback if place is None or place.cell.count is None else cell_label(place.cell.count)


def line_name(place: Place) -> str:
    return f"{cell_label(place.cell.count)}, line {place.line}"
