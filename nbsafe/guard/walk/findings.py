"""What a walk finds: the obstacles among a call's objects, and what the task will use once it runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, Literal, NamedTuple

from nbsafe.guard.walk.paths import ObjectPath

# The roots of paths that run once in each worker, before its tasks.
INITIALIZERS = frozenset({"initializer", "initargs", "worker_init_fn"})

# The way by which an object comes to be in the worker.
Way = Literal[
    "pickle",  # these three: by the library's pickler
    "cloudpickle",
    "dill",
    "snapshot",  # pickled by nbsafe, as a global of portable code
    "replayed",  # made again in the worker, as part of a portable definition
    "kept",  # a global of portable code that a forked worker has already, and that nbsafe keeps up to date
    "inherited",  # a forked worker has it as it was at the fork
    "imported",  # part of a module that the worker imports
]
PICKLED = frozenset({"pickle", "cloudpickle", "dill", "snapshot"})
BY_NBSAFE = frozenset({"snapshot", "replayed", "kept"})


class Visit(NamedTuple):
    """One object as the walk meets it: the path that led to it, and the way by which it gets to the worker."""

    path: ObjectPath
    way: Way
    used: bool = True  # False for what is sent only because its class is, such as a method that the task never calls
    in_global: str | None = None  # the global of portable code that it is part of
    if_marked: bool = False  # it lies behind a definition that cannot be loaded, and matters once that is portable

    @property
    def obj(self) -> Any:
        return self.path.obj

    def to(self, path: ObjectPath, way: Way | None = None) -> Visit:
        """The visit to a part of this object. It keeps this visit's flags, and its way unless another is given."""
        return Visit(path, way or self.way, self.used, self.in_global, self.if_marked)

    def by(self, way: Way) -> Visit:
        return self.to(self.path, way)


Cause = Literal[
    "notebook",  # sent by a name that only the notebook has
    "left_behind",  # a global that dill does not send
    "numba",  # one of numba's objects that does not pickle well
    "overload",  # registered with numba for the function before it on the path
    "nameless",  # sent by a name that leads nowhere
    "superseded",  # sent by a name that leads to another object
    "unpicklable",
    "fork_lock",  # made for forked workers, and sent to spawned ones
    "handle",  # pickles, but is useless in another process
]


class Obstacle(NamedTuple):
    """An object that will not reach the worker, if the walk's model of the pickler is right."""

    cause: Cause
    visit: Visit
    when_loading: bool = False  # the kernel can send it, and it is the worker that fails
    detail: str = ""  # the name that it goes by, or numba's reason

    @property
    def path(self) -> ObjectPath:
        return self.visit.path


class GlobalRead(NamedTuple):
    """A variable of the notebook that the task reads."""

    name: str
    path: ObjectPath
    way: Way  # of the code that reads it
    reader: FunctionType | None  # None for a name that pickle itself looks up


@dataclass
class WalkFindings:
    """All that one walk has found, nearest to the call first. A large task is only sampled, so it may lack some."""

    obstacles: list[Obstacle] = field(default_factory=list)
    has_portable: bool = False

    # The code that the task may run.
    functions: list[Visit] = field(default_factory=list)  # from the notebook and from the user's own modules
    names: set[str] = field(default_factory=set)  # every name and attribute that those functions mention
    compiled: list[Visit] = field(default_factory=list)  # numba's objects

    # The data that it may use.
    reads: list[GlobalRead] = field(default_factory=list)
    instances: list[Visit] = field(default_factory=list)  # all but code and built-in containers
    sizes: list[tuple[Visit, int]] = field(default_factory=list)  # large blocks of data, in bytes

    # Modules, by name.
    modules: dict[str, ObjectPath] = field(default_factory=dict)  # that the task uses
    imports: dict[str, Visit] = field(default_factory=dict)  # that a worker needs in order to load the task at all
    module_reads: dict[tuple[str, str], ObjectPath] = field(default_factory=dict)  # globals that their own code reads

    @property
    def codes(self) -> list[CodeType]:
        return [visit.obj.__code__ for visit in self.functions]
