"""What a walk finds: the obstacles in a call's objects, and what the task will use once it runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import FunctionType
from typing import Literal, NamedTuple

from nbsafe.guard.walk.trail import Trail
from nbsafe.snapshot.route import Pickler

# The first steps of a path that run once in each worker, before its tasks.
INITIALIZERS = frozenset({"initializer", "initargs", "worker_init_fn"})


# How one object comes to be in the worker: by the route's pickler (numba's objects bring their own), or else
#   "carried"    by nbsafe, as a global of portable code
#   "replayed"   made again in the worker, as part of a portable definition
#   "inherited"  already in the worker, which was forked
#   "imported"   part of a module that the worker imports
Means = Pickler | Literal["carried", "replayed", "inherited", "imported"]
PICKLED = frozenset({"pickle", "cloudpickle", "dill", "carried"})


class Visit(NamedTuple):
    trail: Trail
    means: Means
    used: bool = True  # False for what is sent only because its class is: a method that the task never calls
    carried_as: str | None = None  # the global of portable code that this is part of
    if_marked: bool = False  # behind a definition that cannot be loaded; reached only once that one is portable

    def to(self, trail: Trail, means: Means | None = None) -> Visit:
        return Visit(trail, means or self.means, self.used, self.carried_as, self.if_marked)


Cause = Literal[
    "notebook",  # sent by a name that only the notebook has
    "left_behind",  # a global that dill does not send
    "numba",
    "overload",  # registered with numba for the function before it on the trail
    "nameless",
    "method",  # bound under another name than its own
    "superseded",
    "unpicklable",
    "fork_lock",
    "handle",  # pickles, but is useless in another process
    "constructor",  # does not take what pickle will give it
    "hash",  # a set or dict inside the object hashes it while it is still empty
    "getattr",  # a `__getattr__` that fails on the empty object that pickle starts from
]


class Obstacle(NamedTuple):
    cause: Cause
    visit: Visit
    when_loading: bool = False  # the kernel can send it, and it is the worker that fails
    detail: str = ""


class Read(NamedTuple):
    """A notebook global that the task reads. `reader` is None for a name that pickle itself looks up."""

    name: str
    trail: Trail
    means: Means  # how the code that reads it got to the worker
    reader: FunctionType | None


@dataclass
class Survey:
    obstacles: list[Obstacle] = field(default_factory=list)
    functions: list[tuple[FunctionType, Visit]] = field(default_factory=list)  # the user's own that may run
    reads: list[Read] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # every name and attribute that those functions mention
    modules: dict[str, Trail] = field(default_factory=dict)  # that the task uses
    imports: dict[str, Visit] = field(default_factory=dict)  # modules that a worker needs to load the task at all
    module_reads: dict[tuple[str, str], Trail] = field(default_factory=dict)  # globals that a module's own code reads
    compiled: list[Visit] = field(default_factory=list)  # numba objects
    sizes: list[tuple[Visit, int]] = field(default_factory=list)  # large blocks of data, in bytes
    from_main_file: list[Trail] = field(default_factory=list)  # definitions that workers take from the saved script
    own_loading: list[tuple[Trail, str]] = field(default_factory=list)  # objects, and the method that loads each
    has_portable: bool = False
