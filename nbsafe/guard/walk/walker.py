"""Walks a call's objects as the library's pickler would, and on into what the task reads once it runs.

Trying the pickler is not enough. Its error names only a type, and what pickles may still not load: `__main__.f` is the
common case. So this follows pickle's own protocol one object at a time, and remembers the path to each. It goes
breadth first, which makes that path the shortest. It runs in the kernel.

The walk knows only pickle's and cloudpickle's general rules. Libraries add many of their own, so before it blames an
object, it gives that one object to the real pickler. It does not try to foresee whether a class can rebuild its
instances: a real worker finds that out, and NB105 then explains it.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import itertools
import pickle
import sys
from collections import deque
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS, own_variables
from nbsafe.definitions.source.bytecode import global_use, mentioned_names
from nbsafe.definitions.source.effects import only_tested_for
from nbsafe.guard import objects as about
from nbsafe.guard.objects import CONTAINERS, MISSING, has_class, is_a, is_from_notebook, is_notebook_function
from nbsafe.guard.walk import parts
from nbsafe.guard.walk.findings import Obstacle, Stage, WalkFindings
from nbsafe.guard.walk.paths import BY_NBSAFE, PICKLED, Visit, Way
from nbsafe.guard.workers import files
from nbsafe.guard.workers.pools import PoolState
from nbsafe.hooks.faults import surviving
from nbsafe.libraries import pickles, trials
from nbsafe.libraries.listener import Objects
from nbsafe.snapshot.pickling.by_value import goes_by_value
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import inspection

BY_NAME_ONLY = "{} sends only its name, and workers do not have that cell"
MADE_FOR_FORK = "it was made for forked workers, and these workers are spawned"

_BEFORE_A_CALL = parts.WalkLimits(objects=5_000, items=1_000, alike=50)
_AFTER_A_FAILURE = parts.WalkLimits(objects=200_000, items=200_000, alike=200_000)
_MOST_OBSTACLES = 50
_DEEPEST = 1_000  # about where pickle itself gives up

_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_NOT_FOR_WORKERS = ("__repr__", "__str__", "__getstate__", "__reduce__", "__reduce_ex__", "__init_subclass__")
_CLASS_MACHINERY = ("__dict__", "__weakref__", "_abc_impl", "__annotate_func__", "__module__")
# Arrays, tables and tensors, which always travel and would be slow to reduce.
_BULK = (
    r"(array\.array|builtins\.bytearray|numpy\.(generic|dtype)|pickle\.PickleBuffer|polars\..*\.(DataFrame|Series)"
    r"|pyarrow\..*_PandasConvertible|torch\.(.*\.)?(Tensor|TypedStorage|UntypedStorage)|jax\.(.*\.)?Array)$"
)


def walk(route: Route, objects: Objects, pool: PoolState | None = None, *, thorough: bool = False) -> WalkFindings:
    """Walks a call's objects as they would go by this route, and gives what it finds.

    Before a call it samples large objects. After a failure it can afford to be `thorough`. A fault at one object is
    logged, and the walk goes on.
    """
    walker = _Walker(route, pool or PoolState(), _AFTER_A_FAILURE if thorough else _BEFORE_A_CALL)
    way: Way = "inherited" if route.inherited else "cloudpickle" if route.pickler == "dask" else route.pickler
    walker.add(Visit(obj, label, way=way) for label, obj in objects.items())
    while (walker.queue or walker.add_unused_members()) and len(walker.found.obstacles) < _MOST_OBSTACLES:
        with surviving("walking a task"):
            walker.visit(walker.queue.popleft())
    return walker.found


class _Walker:
    """One walk. Each `visit_…` method records what is wrong with one kind of object, and queues its parts.

    An object is visited once for each way by which it may reach the worker, since the way decides what can go wrong and
    what comes along. For `def task(): return helper(TABLE)`:

        "pickle"        sends the name `task`, which a spawned worker lacks
        "cloudpickle"   sends its code, and copies of `helper` and `TABLE`
        "replayed"      makes it again from its source; `helper` and `TABLE` then go by "snapshot"
        "inherited"     sends nothing, so `TABLE` is as it was at the fork
    """

    def __init__(self, route: Route, pool: PoolState, limits: parts.WalkLimits) -> None:
        self.route, self.pool, self.limits = route, pool, limits
        self.is_forked = route.start_method == "fork"
        self.found = WalkFindings()
        self.queue: deque[Visit] = deque()
        self.items_left = 20 * limits.objects  # of all containers together, which may hold the same few objects
        self.seen: dict[tuple[int, Way], object] = {}  # it holds each object, so that no id is used twice
        # A member of a class or module counts as used only once some of the task's code mentions its name.
        self.mentioned: set[str] = set()
        self.waiting: dict[str, list[Visit]] = {}

    def visit(self, visit: Visit) -> None:
        """Hands one object to the method for its kind.

        The order matters: a portable definition is replayed, whatever kind of object it is.
        """
        obj, cls = visit.obj, type(visit.obj)
        if cls in ATOMS or cls in CONTAINERS:
            items = parts.of_container(visit, self.limits) if cls in CONTAINERS and self.items_left > 0 else []
            self.items_left -= len(items)
            self.add(items)
            self.weigh(visit, sys.getsizeof(obj))
        elif visit.way in ("snapshot", "kept") and inspection.is_made_by_setup(obj):
            pass  # the worker has its own
        elif cls is MethodType:  # it leads to its object, whose class has the function
            self.mention([about.own_name(obj.__func__).rpartition(".")[2]])
            self.add([visit.to(obj.__self__)])
        elif (visit.way in PICKLED or visit.way == "kept") and registry.is_portable(obj):
            self.found.has_portable = True
            self.add([visit.by("replayed")])
        elif "numba" in sys.modules and cls is not FunctionType and compiled.describe(obj):  # a jitclass too
            self.visit_compiled(visit)
        elif cls is FunctionType or is_a(obj, type):
            self.visit_definition(visit)
        elif is_a(obj, ModuleType):
            self.visit_module(visit)
        elif cls is functools.partial:
            held = {"args": obj.args, "keywords": obj.keywords, **vars(obj)}
            self.add([visit.to(obj.func), *parts.of_attributes(visit, held)])
        else:
            self.visit_instance(visit)

    # The queue.

    def add(self, visits: Iterable[Visit]) -> None:
        """Queues those whose object has not come by that way before, as far as the limits allow."""
        for visit in visits:
            is_in_reach = len(self.seen) < self.limits.objects and visit.depth < _DEEPEST
            if is_in_reach and (id(visit.obj), visit.way) not in self.seen:
                self.seen[id(visit.obj), visit.way] = visit.obj
                self.queue.append(visit)

    def add_when_mentioned(self, visit: Visit) -> None:
        """Queues a member of a class or module, or holds it back until some of the task's code mentions its name.

        So a `save` method that reads a connection does not fail a task that calls only `fit`.
        """
        if visit.key in self.mentioned:
            self.add([visit])
        else:
            self.waiting.setdefault(visit.key, []).append(visit)

    def mention(self, names: Iterable[str]) -> None:
        """Notes that the task's code uses these names, and queues the members that were held back for them."""
        self.mentioned.update(names)
        for name in sorted(self.waiting.keys() & names):
            self.add(self.waiting.pop(name))

    def add_unused_members(self) -> bool:
        """Queues, as unused, the members that no code has mentioned. Says whether there is now more to walk.

        It comes last. cloudpickle and dill send every member of a class, whether the task uses it or not.
        """
        waiting, self.waiting = itertools.chain(*self.waiting.values()), {}
        self.add(visit._replace(used=False) for visit in waiting if visit.way in ("cloudpickle", "dill"))
        return bool(self.queue)

    # The findings.

    def obstruct(self, code: str, visit: Visit, stage: Stage, reason: str = "", definition: object = None) -> None:
        """Records an obstacle. A global of portable code that cannot be sent fails only the task that uses it."""
        stage = "running" if visit.in_global and stage == "sending" else stage
        self.found.obstacles.append(Obstacle(code, visit, stage, reason, definition))

    def is_refused(self, visit: Visit) -> bool:
        """Whether the real pickler raises on this suspect object. One that cannot be tried is taken to."""
        if self.route.by_name:  # it has been pickled already
            return False
        if visit.way == "snapshot":
            return inspection.why_not_sendable(visit.obj) is not None
        return self.route.trial is None or trials.pickled(self.route, visit.obj) is None

    def uses_module(self, visit: Visit, module: str) -> None:
        """Notes that the task runs this module's code. That is no matter if the module is sent along with the task."""
        is_sent = module == "__main__" or (self.route.copies_globals and _is_registered_by_value(module))
        if visit.used and not is_sent:
            self.found.modules.setdefault(module, visit)

    def weigh(self, visit: Visit, size: int) -> None:
        if size > parts.LARGE_BYTES and visit.way == "cloudpickle":
            self.found.sizes.append((visit, size))

    # Data.

    def visit_instance(self, visit: Visit) -> None:
        """Any object but code and the built-in containers. Those that are slow or harmful to reduce come first."""
        obj, numpy = visit.obj, sys.modules.get("numpy")
        if visit.used:
            self.found.instances.append(visit)
        if visit.way not in PICKLED:  # the worker has it without pickling, so only the code that it leads to matters
            self.add([*parts.wrapped_functions(visit), visit.to(type(obj))])
            self.add(parts.of_attributes(visit, own_variables(obj)) if about.is_users_own(obj) else ())
        elif numpy is not None and is_a(obj, numpy.ndarray):
            array = numpy.ndarray.view(obj, numpy.ndarray)  # a subclass may have overridden anything
            self.weigh(visit, array.nbytes)
            items = array.flat if array.dtype == object else ()
            self.add([visit.to(type(obj)), *parts.of_items(visit, items, itertools.count(), self.limits)])
        elif has_class(obj, _BULK):
            self.add([visit.to(type(obj))])
        elif travels_only_at_start(obj):
            if not self.route.starts_process:
                self.obstruct("NB103", visit, "sending")
            elif _was_made_for_fork(obj):
                self.obstruct("NB103", visit, "sending", MADE_FOR_FORK)
        elif has_class(obj, r"ctypes\.CDLL$") and type(obj).__module__ == "ctypes":
            # cloudpickle writes one without complaint, and it then fails to load.
            self.obstruct("NB103", visit, "loading" if visit.way in ("cloudpickle", "dill") else "sending")
        else:
            self.visit_reduced(visit)

    def visit_reduced(self, visit: Visit) -> None:
        """Follows an ordinary instance, which goes as its reducer or `__reduce_ex__` says."""
        obj = visit.obj
        table: Any = copyreg.dispatch_table if visit.way == "pickle" else cloudpickle.Pickler.dispatch_table
        try:
            # Protocol 5 lets arrays hand over their memory without a copy.
            reduction = table[type(obj)](obj) if type(obj) in table else obj.__reduce_ex__(5)
        except Exception:
            if self.is_refused(visit):
                self.obstruct("NB103", visit, "sending")
            return
        if isinstance(reduction, str):
            self.visit_by_name(visit, str.__str__(pickle.whichmodule(obj, reduction)), reduction)  # type: ignore[attr-defined]
        else:
            self.add(parts.of_reduction(visit, reduction, self.limits))

    # How a function or class is sent.

    def visit_definition(self, visit: Visit) -> None:
        """Decides who sends a function or class that is not portable, and whether as a name or by value.

        nbsafe takes some over from multiprocessing, such as the lambdas of portable code.
        """
        obj, way, module = visit.obj, visit.way, about.module_name(visit.obj) or "__main__"
        is_known_name = self.route.by_name and visit.step == "root"
        if way in ("pickle", "dill") and registry.any_portable() and not is_known_name and goes_by_value(obj):
            self.found.has_portable = True
            if is_notebook_function(obj):
                self.visit_by_value(visit)
            else:
                self.add([visit.by("snapshot")])
        elif is_known_name or way == "pickle" or (way in PICKLED and _is_importable(obj, module)):
            self.visit_by_name(visit, module, obj.__qualname__)
        elif type(obj) is FunctionType:
            self.visit_function(visit)
        else:
            self.visit_class(visit)

    def visit_by_value(self, visit: Visit) -> None:
        """For a function that nbsafe has taken over. It sends the code and globals, and the modules that it holds.

        It takes over the notebook's functions that this one holds too, and leaves the rest to the library's pickler.
        """
        pending, met = [visit], {id(visit.obj)}
        for function in pending:  # the list grows as it is read
            self.visit_code(function.by("snapshot"))
            for part in parts.of_function(function):
                if not is_notebook_function(part.obj) or registry.is_portable(part.obj):
                    self.add([part.by("snapshot") if is_a(part.obj, ModuleType) else part])
                elif id(part.obj) not in met:
                    met.add(id(part.obj))
                    pending.append(part)

    def visit_by_name(self, visit: Visit, module: str, name: str) -> None:
        """For what is pickled as `module.name`. Pickle checks that name in the kernel, and the worker looks it up.

        the name leads nowhere, or to another object     pickle raises: NB102 or NB104
        it is in a module that can be imported           the worker imports that
        it is in `__main__`, and the worker is forked    the worker uses what it inherited
        it is in `__main__`, and the worker is spawned   the worker cannot load it: NB101
        """
        obj, route, in_main = visit.obj, self.route, module in ("__main__", "__mp_main__")
        if not in_main and type(obj) is BuiltinFunctionType:
            self.uses_module(visit, module)
        elif (named := about.look_up(module, name)) is not obj:
            if self.is_refused(visit):
                self.obstruct("NB102" if named is MISSING else "NB104", visit, "sending", definition=obj)
        elif not in_main:
            self.found.imports.setdefault(module, visit)
            self.add([visit.by("imported")])
        elif self.is_forked:
            self.found.looked_up.setdefault(name.partition(".")[0], visit)
            self.add([visit.by("inherited")])
        elif not files.workers_may_define(route, name):  # in a script, a spawned worker runs the file that defines it
            data = trials.pickled(route, obj) if route.trial and visit.way != "snapshot" else None
            if data is None or name in pickles.main_references(data):
                self.obstruct("NB101", visit, "loading", BY_NAME_ONLY.format(route.call), obj)
            else:  # the pickler has its own way, as dill has for `functools.cache`
                self.add(parts.wrapped_functions(visit))

    def as_held(self, visit: Visit) -> Visit:
        """The visit to make to a default or a class attribute. It differs only for those of a portable definition.

        Replaying the definition makes its own afresh, as for `lock=threading.Lock()`. But `lock=LOCK` names an object
        of the kernel's, which has to travel; and a lock from multiprocessing is of no use unless it is the same one.
        Those two are visited as if they were globals.
        """
        if visit.way != "replayed" or self.is_forked or about.own_name(visit.obj):
            return visit
        name = about.variable_of(visit.obj) or (visit.key if travels_only_at_start(visit.obj) else "")
        return visit._replace(way="snapshot", in_global=name) if name else visit

    # Code, and what it reads.

    def visit_module(self, visit: Visit) -> None:
        """Records that the task uses a module. Plain pickle cannot send one, and the other picklers send its name.

        Only the user's own are entered: a library's code is the same in every process.
        """
        name = about.own_name(visit.obj)
        if visit.way == "pickle":
            return self.obstruct("NB103", visit, "sending")
        if visit.way in PICKLED and name in sys.modules and not _is_registered_by_value(name):
            self.found.imports.setdefault(name, visit)
        self.uses_module(visit, name)
        for member in parts.of_attributes(visit, vars(visit.obj)) if about.is_user_module(name) else ():
            self.add_when_mentioned(member.by("imported"))

    def visit_class(self, visit: Visit) -> None:
        """Queues its bases, and those of its members that the task may use."""
        cls = visit.obj
        self.uses_module(visit, about.module_name(cls))
        if not about.is_users_own(cls):
            return
        way = visit.way if visit.way in PICKLED or is_from_notebook(cls) else "imported"
        # A base from a library calls the methods that a subclass overrides, such as `forward`.
        inherited = {name for base in cls.__mro__[1:-1] if not is_from_notebook(base) for name in vars(base)}
        members = {name: value for name, value in vars(cls).items() if name not in _CLASS_MACHINERY}
        for member in map(self.as_held, parts.of_attributes(visit.by(way), members)):
            if member.key in _CONSTRUCTORS:
                is_called = _may_be_constructed(visit)
            else:  # Python calls special methods without the code naming them
                is_called = (
                    member.key in inherited or member.key.startswith("__")
                ) and member.key not in _NOT_FOR_WORKERS
            if is_called:
                self.add([member])
            else:
                self.add_when_mentioned(member)
        self.add(visit.to(base).by("snapshot" if way == "replayed" else way) for base in (*cls.__bases__, type(cls)))

    def visit_function(self, visit: Visit) -> None:
        """Follows what a function holds, and then the names in its body.

        Of a library's function that is not copied, only what it wraps is followed, since that may be the user's.
        """
        is_entered = visit.way in PICKLED or is_from_notebook(visit.obj) or about.is_user_module(_home_of(visit.obj))
        self.add(map(self.as_held, parts.of_function(visit)) if is_entered else parts.wrapped_functions(visit))
        if visit.way in ("cloudpickle", "dill"):
            # Annotations go too, but are walked last: in `def task(x: Model)`, the argument must reach `Model` first.
            with contextlib.suppress(Exception):  # from Python 3.14 they are evaluated only when asked for
                self.add_when_mentioned(visit.to(visit.obj.__annotations__))
        self.visit_code(visit)

    def visit_code(self, visit: Visit) -> None:
        """Follows the names in a function's body, and records it as part of the task if it is the user's own.

        The globals of a library's function are followed only if they are pickled with it.
        """
        namespace, code, module = visit.obj.__globals__, visit.obj.__code__, _home_of(visit.obj)
        is_own, use = module == "__main__" or about.is_user_module(module), global_use(code)
        self.uses_module(visit, module)
        self.mention(mentioned_names(code) if visit.used else ())
        if is_own and visit.used:
            self.found.functions.append(visit)
            self.found.names |= mentioned_names(code)
            imported = filter(sys.modules.get, use.imports)
            self.add(visit.to(sys.modules[name], "name", name).by("imported") for name in imported)
        if module == "__main__":
            self.found.assigned.update(use.assigned if visit.used else ())
            self.found.assigned_first.update(use.assigned_first if visit.used else ())
            sent = inspection.reads_of(visit.obj) if visit.way in BY_NBSAFE else namespace
            for name in use.names:
                read = visit.to(namespace.get(name, MISSING), "name", name)
                self.visit_global(read._replace(used=visit.used and name not in use.assigned_first), name in sent)
        elif is_own or visit.way in ("cloudpickle", "snapshot"):
            for read in (visit.to(namespace[name], "name", name) for name in use.names if name in namespace):
                self.add([read if visit.way in PICKLED else read.by("imported")])
                if visit.used and visit.way not in PICKLED:
                    self.found.module_reads.setdefault((module, read.key), read)

    def visit_global(self, read: Visit, is_sent: bool) -> None:
        """Records a global that a function of the notebook names, and follows it by the way that it will go.

        Unless told to recurse, dill sends no globals: a forked worker uses its own, and a spawned one has none. nbsafe
        sends only those that are read, and not those that a set-up cell binds in each worker; `is_sent` says which.
        """
        obj, name = read.obj, read.key
        is_left_behind = read.way == "dill" and not getattr(sys.modules.get("dill"), "settings", {}).get("recurse")
        if is_left_behind and self.is_forked:
            read, is_left_behind = read.by("inherited"), False
        if read.used:
            self.found.reads.append(read)
        if obj is MISSING or read.way == "imported":
            return
        if is_sent and "numba" in sys.modules and not self.is_forked:
            self.check_overloads(read)
        if is_left_behind and read.holder.__globals__ is about.notebook():
            if read.used and not files.has_main_file() and name not in self.pool.initializer.assigns:
                reason = f"{self.route.call} sends it without `{name}`, which it reads from the notebook"
                self.obstruct("NB101", read, "running", reason, read.holder)
        elif read.way not in BY_NBSAFE:  # cloudpickle sends it even if the code assigns it before reading
            self.add([read])
        elif read.used and is_sent:  # what a forked worker has inherited need not be picklable
            way: Way = "kept" if self.is_forked and self.pool.is_inherited(name) else "snapshot"
            self.add([read._replace(way=way, in_global=name)])
        elif read.used and (is_a(obj, ModuleType) or (about.own_name(obj) and not is_from_notebook(obj))):
            self.add([read.by("imported")])

    # numba.

    def check_overloads(self, read: Visit) -> None:
        """A plain function that compiled code calls needs what was registered for it with `@overload`."""
        is_in_compiled = read.parent is not None and compiled.describe(read.parent.holder)
        if is_in_compiled and not compiled.describe(read.obj) and compiled.unmarked_problem(read.obj):
            reason = f"compiled code needs it to call `{read.key}`, and it is not sent"
            for overload in filter(is_notebook_function, compiled.python_functions(read.obj)):
                self.obstruct("NB101", read.to(overload), "running", reason, overload)

    def visit_compiled(self, visit: Visit) -> None:
        """For one of numba's objects. It leads on to the Python functions that it was compiled from.

        A portable one is replayed. An unmarked one that does not pickle well is an obstacle, unless it goes by its name
        to a forked worker, which has it already.
        """
        obj, way = visit.obj, visit.way
        definition, functions = compiled.defining_object(obj), compiled.python_functions(obj)
        if (way in PICKLED or way == "kept") and registry.is_portable(definition):
            self.found.has_portable, way = True, "replayed"
        elif way in PICKLED and (reason := compiled.unmarked_problem(obj)):
            if (is_refused := self.is_refused(visit)) or not self.is_forked:
                code = "NB101" if any(map(is_from_notebook, [definition, *functions])) else "NB103"
                return self.obstruct(code, visit, "sending" if is_refused else "loading", reason, definition)
            self.found.looked_up.setdefault(obj.__name__, visit)
            way = "inherited"
        elif way in ("pickle", "dill"):
            way = "cloudpickle"  # numba pickles its functions with cloudpickle, whichever pickler asks
        if visit.used:
            self.found.compiled.append(visit.by(way))
        self.add(visit.to(each).by(way if is_notebook_function(each) else "imported") for each in functions)


def travels_only_at_start(obj: object) -> bool:
    """Whether it is a lock, queue or shared value of multiprocessing, which a worker can get only as it starts.

    A `RawArray` is a plain ctypes array, with the shared memory in its private `_wrapper`.
    """
    pattern = rf"{trials.PROCESS_PACKAGES}(synchronize|queues|sharedctypes|heap|process\.AuthenticationString)"
    return has_class(obj, pattern) or has_class(own_variables(obj).get("_wrapper"), pattern)


def _was_made_for_fork(obj: object, depth: int = 2) -> bool:
    """Whether it is a lock from a fork context, or is built on one. A spawned process has no name to open that by."""
    held = own_variables(obj)
    inner = held.values() if depth else ()
    return held.get("_is_fork_ctx") is True or any(_was_made_for_fork(each, depth - 1) for each in inner)


def _home_of(function: FunctionType) -> str:
    """The module whose globals it reads. `__module__` may differ, as after `functools.wraps`."""
    return str(function.__globals__.get("__name__"))


def _is_importable(obj: Any, module: str) -> bool:
    """Whether cloudpickle writes only a name for this function or class. It sends the rest by value."""
    return (
        module != "__main__" and about.look_up(module, obj.__qualname__) is obj and not _is_registered_by_value(module)
    )


def _is_registered_by_value(module: str) -> bool:
    """Whether the user has given this module, or its package, to `cloudpickle.register_pickle_by_value`.

    joblib may have a copy of cloudpickle, with a registry of its own, so both are asked.
    """
    copies = (cloudpickle, sys.modules.get("joblib.externals.cloudpickle", cloudpickle))
    registered = (name for copy in copies for name in copy.cloudpickle.list_registry_pickle_by_value())
    return any(f"{module}.".startswith(f"{name}.") for name in registered)


def _may_be_constructed(visit: Visit) -> bool:
    """Whether the task may call this class, or a subclass, rather than only receive instances of it."""
    while visit.step == "hidden" and visit.parent and is_a(visit.holder, type):  # from a base to its subclass
        visit = visit.parent
    if visit.step == "name" and type(visit.holder) is FunctionType:
        return visit.key not in only_tested_for(visit.holder.__code__)
    return visit.key == "task" or (visit.step != "hidden" and is_a(visit.holder, ModuleType))
