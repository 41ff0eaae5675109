"""What a walk finds: the obstacles among a call's objects, and what the task will use once it runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import CodeType
from typing import Literal, NamedTuple

from nbsafe.definitions.source.bytecode import nested_code
from nbsafe.definitions.source.effects import FunctionChanges, changes
from nbsafe.guard.walk.paths import Visit

# When an obstacle shows: as the kernel pickles the task, as the worker loads it, or only once the task uses it.
Stage = Literal["sending", "loading", "running"]


class Obstacle(NamedTuple):
    """An object that will not reach the worker, if the walk's model of the pickler is right."""

    code: str  # NB101 to NB104; `rules/culprits.py` may find that another remedy is better
    visit: Visit
    stage: Stage
    reason: str = ""  # for the user, where the walk knows more than the object's class shows
    definition: object = None  # what must be made portable, for NB101


@dataclass
class WalkFindings:
    """All that one walk has found, nearest to the call first. A large task is only sampled, so it may lack some."""

    obstacles: list[Obstacle] = field(default_factory=list)
    has_portable: bool = False

    # The code that the task may run.
    functions: list[Visit] = field(default_factory=list)  # from the notebook and from the user's own modules
    names: set[str] = field(default_factory=set)  # every name and attribute that they mention
    compiled: list[Visit] = field(default_factory=list)  # numba's objects

    # The notebook's globals that it uses. A read has the way of the function that reads, and may be of `MISSING`.
    reads: list[Visit] = field(default_factory=list)
    assigned: set[str] = field(default_factory=set)
    assigned_first: set[str] = field(default_factory=set)  # before any read, so their earlier value does not matter
    looked_up: dict[str, Visit] = field(default_factory=dict)  # by pickle, in a forked worker's `__main__`

    # The data that it may use.
    instances: list[Visit] = field(default_factory=list)  # all but code and built-in containers
    sizes: list[tuple[Visit, int]] = field(default_factory=list)  # large blocks that cloudpickle copies, in bytes

    # Modules, by name.
    modules: dict[str, Visit] = field(default_factory=dict)  # that the task uses
    imports: dict[str, Visit] = field(default_factory=dict)  # that a worker needs in order to load the task at all
    module_reads: dict[tuple[str, str], Visit] = field(default_factory=dict)  # globals that their own code reads

    @property
    def codes(self) -> list[CodeType]:
        return [visit.obj.__code__ for visit in self.functions]

    def constants(self) -> list[object]:
        """The literals in the task's functions."""
        return [each for outer in self.codes for code in nested_code(outer) for each in code.co_consts]

    def writes(self) -> FunctionChanges:
        """The globals and the attributes that the source of any of the task's functions changes."""
        each = [changes(code) for code in self.codes]
        changed = frozenset(name for one in each for name in one.changed)
        return FunctionChanges(changed, frozenset(name for one in each for name in one.attributes))
