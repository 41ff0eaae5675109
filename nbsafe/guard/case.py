"""One call, and all that the rules may ask about it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from nbsafe.guard.locating import Site, top_level_line
from nbsafe.guard.objects import own_name
from nbsafe.guard.sources import Place, Sources
from nbsafe.guard.walk.survey import Survey
from nbsafe.guard.walk.trail import Namer, Trail
from nbsafe.guard.workers.pools import PoolMemory
from nbsafe.libraries.listener import Objects
from nbsafe.snapshot.route import Route


@dataclass
class Case:
    route: Route
    objects: Objects
    survey: Survey
    sources: Sources
    sites: Sequence[Site]
    pool: PoolMemory

    @functools.cached_property
    def namer(self) -> Namer:
        return Namer()

    @property
    def settings_follow(self) -> bool:
        """Whether the task runs under the kernel's settings, as far as docs/tasks.md lists them."""
        return self.route.takes_settings and self.survey.has_portable and not self.route.starts_process

    def has_run(self, place: Place) -> bool:
        if place.cell is self.sources.current:
            reached = top_level_line(self.sites, place.cell)
            return reached is not None and place.line < reached
        return place.cell.stopped_at is None or place.line < place.cell.stopped_at

    def place_of(self, definition: object) -> Place | None:
        """The cell whose statement made `definition`; for a method or nested class, that of the outer class."""
        name = self.namer.variable(definition) or (own_name(definition) or "").partition(".")[0]
        return self.sources.definition_of(definition, name or None)

    def path_to_module(self, trail: Trail, module: str) -> list[str]:
        path = self.namer.parts(trail)
        return path if path[-1] == module else [*path, module]
