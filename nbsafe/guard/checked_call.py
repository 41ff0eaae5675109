"""What a rule is given, a `CheckedCall`, and what it gives back, a `Problem`."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbsafe.guard.locating import CallSite, top_level_line
from nbsafe.guard.objects import own_name
from nbsafe.guard.sources import CellLine, Sources
from nbsafe.guard.walk.findings import WalkFindings
from nbsafe.guard.walk.paths import Namer, ObjectPath
from nbsafe.guard.workers.pools import PoolState
from nbsafe.libraries.listener import Objects
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import inspection


@dataclass
class CheckedCall:
    """All that the guard knows of one parallel call: its route, its lines, its objects and its pool.

    It holds the user's objects, so it must not be kept once the check has ended.
    """

    route: Route
    sources: Sources
    sites: Sequence[CallSite]  # the notebook's lines that lead to the call, innermost first
    objects: Objects = field(default_factory=dict)  # of its first task, or of the one that failed
    found: WalkFindings = field(default_factory=WalkFindings)  # by the walk through those
    pool: PoolState = field(default_factory=PoolState)

    @functools.cached_property
    def namer(self) -> Namer:
        return Namer()

    @property
    def is_forked(self) -> bool:
        return self.route.start_method == "fork"

    @property
    def settings_follow(self) -> bool:
        """Whether the task runs under the kernel's settings, as far as docs/tasks.md lists them."""
        return self.route.surrounds_tasks and self.found.has_portable and not self.route.starts_process

    @property
    def setup_source(self) -> str:
        """The text of all the set-up cells that workers run for this call. Only a portable task brings them."""
        return "\n".join(inspection.setup_sources()) if self.found.has_portable else ""

    def has_run(self, place: CellLine) -> bool:
        """Whether its cell got past this line. It cannot tell whether a line in a branch or a function really ran.

        For the running cell, that is a line above the call. For an earlier one, it is any line above the error that
        ended the cell, if there was one.
        """
        if place.cell is self.sources.current:
            reached = top_level_line(self.sites, place.cell)
            return reached is not None and place.line < reached
        return place.cell.stopped_at is None or place.line < place.cell.stopped_at

    def place_of(self, definition: object) -> CellLine | None:
        """The statement that made `definition`; for a method or nested class, that of the outer class."""
        name = self.namer.variable(definition) or (own_name(definition) or "").partition(".")[0]
        return self.sources.definition_of(definition, name or None)

    def path_to_module(self, path: ObjectPath, module: str) -> list[str]:
        """The words for a path, ending in the name of the module that it leads into."""
        parts = self.namer.parts(path)
        return parts if parts[-1] == module else [*parts, module]


class Marking(NamedTuple):
    """How to make some definitions portable. It becomes a diagnostic's `Fix`."""

    help: str
    places: dict[str, CellLine]
    add: tuple[str, ...]  # the names to give to `%portable add`
    new_pool: bool = False  # the pool's workers must be replaced as well


@dataclass(frozen=True)
class Problem:
    """What a rule has found, in words: a diagnostic that has no location yet. `reporting.py` gives it one.

    `when_loading` is more than wording. If the library would wait for ever on such a failure, the call is stopped.
    """

    code: str
    subjects: tuple[Hashable, ...]  # it is shown only if the running cell has not yet reported one of these
    message: str
    path: Sequence[str]
    notes: tuple[str, ...]
    help: str
    defined_in: dict[str, CellLine] = field(default_factory=dict)  # other lines that the user should look at
    marking: Marking | None = None  # if making some definitions portable is the remedy
    when_loading: bool = False  # the kernel can send the task and the worker fails, which some libraries never notice
