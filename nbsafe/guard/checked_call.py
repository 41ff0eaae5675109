"""What a rule is given, a `CheckedCall`, and what it gives back, a `Problem`. Both exist only in the kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbsafe.guard.sources import CellLine, Sources
from nbsafe.guard.walk.findings import WalkFindings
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
    sites: Sequence[CellLine]  # the notebook's lines that lead to the call, innermost first
    objects: Objects = field(default_factory=dict)  # of its first task, or of the one that failed
    found: WalkFindings = field(default_factory=WalkFindings)  # by the walk through those
    pool: PoolState = field(default_factory=PoolState)

    def __post_init__(self) -> None:
        self.is_forked = self.route.start_method == "fork"
        self.uses_joblibs_workers = self.route.call.startswith("joblib") and self.route.pickler != "dask"
        # Whether a portable task would run under the kernel's settings, as far as docs/tasks.md lists them.
        self.can_take_settings = self.route.surrounds_tasks and not self.route.starts_process
        self.settings_follow = self.can_take_settings and self.found.has_portable
        # The text of all the set-up cells that workers run for this call. Only a portable task brings them.
        self.setup_source = "\n".join(inspection.setup_sources()) if self.found.has_portable else ""

    def has_run(self, place: CellLine) -> bool:
        """Whether its cell got past this line. It cannot tell whether a line in a branch or a function really ran.

        For the running cell, that is a line above the call. For an earlier one, it is any line above the error that
        ended the cell, if there was one.
        """
        if place.cell is self.sources.current:
            return any(site.cell is place.cell and place.line < site.line for site in self.sites)
        return place.cell.stopped_at is None or place.line < place.cell.stopped_at


class Marking(NamedTuple):
    """Help that says to make some definitions portable. It also gives the diagnostic its `Fix`."""

    text: str
    places: dict[str, CellLine]  # of those definitions, by name
    add: tuple[str, ...]  # the names to give to `%portable add`
    new_pool: bool = False  # the pool's workers must be replaced as well


class Problem(NamedTuple):
    """What a rule has found, in words: a diagnostic that has no location yet. `reporting.py` gives it one.

    `when_loading` is more than wording. If the library would wait for ever on such a failure, the call is stopped.
    """

    code: str
    message: str
    path: Sequence[str]
    notes: Sequence[str]
    help: str | Marking
    defined_in: Mapping[str, CellLine | None] = {}  # other lines that the user should look at
    when_loading: bool = False  # the kernel can send the task and the worker fails, which some libraries never notice
    # A cell reports each subject once. Without any, the message is the subject.
    subjects: Sequence[str] = ()
