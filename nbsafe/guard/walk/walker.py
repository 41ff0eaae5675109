"""Walks a call's objects as the library's pickler would, and on into what the task reads once it runs.

Trying the pickler is not enough. Its error names only a type, and what pickles may still not load: `__main__.f` is the
common case. So this follows pickle's own protocol one object at a time, and remembers the path to each. It goes
breadth first, which makes that path the shortest.

The walk is a model of the pickler, and may be wrong, so `evidence.py` confirms what it foresees. It does not try to
foresee whether a class can rebuild its instances: a real worker finds that out, and NB105 then explains it.
"""

from __future__ import annotations

import copyreg
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions import registry
from nbsafe.definitions.source.bytecode import global_use, mentioned_names
from nbsafe.definitions.source.effects import only_tested_for
from nbsafe.guard.objects import (
    ATOMS,
    CONTAINERS,
    MISSING,
    attributes,
    is_a,
    is_from_notebook,
    is_notebook_function,
    is_user_module,
    is_users_own,
    look_up,
    module_name,
    notebook,
    own_name,
    variables,
)
from nbsafe.guard.walk import parts, picklers
from nbsafe.guard.walk.findings import BY_NBSAFE, PICKLED, Cause, GlobalRead, Obstacle, Visit, WalkFindings, Way
from nbsafe.guard.walk.parts import WalkLimits
from nbsafe.guard.walk.paths import ObjectPath
from nbsafe.guard.workers import files
from nbsafe.hooks.faults import surviving
from nbsafe.libraries.listener import Objects
from nbsafe.snapshot.pickling.by_value import goes_by_value
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import inspection

BEFORE_A_CALL = WalkLimits(objects=5_000, items=1_000, alike=50, all_items=100_000, depth=60)
AFTER_A_FAILURE = WalkLimits(objects=200_000, items=200_000, alike=200_000, all_items=5_000_000, depth=1_000)

_MAIN = ("__main__", "__mp_main__")
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_NOT_FOR_WORKERS = ("__repr__", "__str__", "__getstate__", "__reduce__", "__reduce_ex__", "__init_subclass__")


def walk(
    route: Route,
    objects: Objects,
    limits: WalkLimits = BEFORE_A_CALL,
    is_inherited: Callable[[str], bool] = lambda name: True,
) -> WalkFindings:
    """Walks a call's objects as they would go by this route, and gives what it finds.

    A fault at one object is logged, and the walk goes on. `is_inherited` says, for forked workers, whether a global is
    the object that it was at the fork.
    """
    return _Walker(route, limits, is_inherited).run(objects)


class _Walker:
    """One walk. Each `visit_…` method records what is wrong with one kind of object, and queues its parts.

    An object is visited once for each way by which it may reach the worker, since the way decides what can go wrong and
    what comes along. For `def task(): return helper(TABLE)`:

        "pickle"        sends the name `task`, which a spawned worker lacks
        "cloudpickle"   sends its code, and copies of `helper` and `TABLE`
        "replayed"      makes it again from its source; `helper` and `TABLE` then go by "snapshot"
        "inherited"     sends nothing, so `TABLE` is as it was at the fork
    """

    def __init__(self, route: Route, limits: WalkLimits, is_inherited: Callable[[str], bool]) -> None:
        self.route, self.limits, self.is_inherited = route, limits, is_inherited
        self.is_forked = route.start_method == "fork"
        self.any_portable = registry.any_portable()
        self.has_numba = "numba" in sys.modules
        self.found = WalkFindings()
        self.queue: deque[tuple[Visit, int]] = deque()  # each with its depth
        self.depth = 0  # of the object that is being visited
        self.items_left = limits.all_items
        self.seen: dict[tuple[int, Way, bool], object] = {}  # it holds each object, so that no id is used twice
        # A member of a class or module counts as used only once some of the task's code mentions its name.
        self.mentioned: set[str] = set()
        self.waiting: dict[str, list[Visit]] = {}

    def run(self, objects: Objects) -> WalkFindings:
        pickler = self.route.pickler
        way: Way = "cloudpickle" if pickler == "dask" else pickler
        for label, obj in objects.items():
            self.add(Visit(ObjectPath(obj, "root", label), "inherited" if self.route.inherited else way))
        net = surviving("walking a task")
        while self.queue or self.add_unused_members():
            visit, self.depth = self.queue.popleft()
            with net:
                self.visit(visit)
        if way == "cloudpickle" and not self.route.inherited:
            # Workers do not import a module that cloudpickle was told to send whole.
            for name in picklers.sent_by_value([*self.found.modules, *self.found.imports]):
                self.found.modules.pop(name, None)
                self.found.imports.pop(name, None)
        return self.found

    def visit(self, visit: Visit) -> None:
        """Hands one object to the method for its kind.

        The order matters: a portable definition is replayed, whatever kind of object it is.
        """
        obj = visit.obj
        cls = type(obj)
        if cls in ATOMS or cls in CONTAINERS:
            self.visit_builtin(visit)
        elif visit.way in ("snapshot", "kept") and inspection.is_made_by_setup(obj):
            pass  # the worker has its own
        elif self.is_replayed(visit):
            self.found.has_portable = True
            self.add(visit.by("replayed"))
        elif self.is_sent_by_value(visit):
            self.visit_by_value(visit)
        elif cls is FunctionType:
            self.visit_function(visit)
        elif self.has_numba and compiled.describe(obj):
            self.visit_compiled(visit)
        elif is_a(obj, type):
            self.visit_class(visit)
        elif is_a(obj, ModuleType):
            self.visit_module(visit)
        elif cls is MethodType:
            self.visit_method(visit)
        elif cls is functools.partial:
            self.follow(visit, parts.of_partial(visit.path))
        else:
            self.visit_instance(visit)

    # The queue.

    def add(self, visit: Visit) -> None:
        if self.is_new(visit):
            self.queue.append((visit, self.depth + 1))

    def is_new(self, visit: Visit) -> bool:
        """True once for each object and each way, and never past the limits."""
        key = (id(visit.obj), visit.way, visit.if_marked)
        if key in self.seen or len(self.seen) >= self.limits.objects or self.depth >= self.limits.depth:
            return False
        self.seen[key] = visit.obj
        return True

    def follow(self, visit: Visit, paths: Iterable[ObjectPath], way: Way | None = None) -> None:
        for path in paths:
            self.add(visit.to(path, way))

    def add_when_mentioned(self, visit: Visit) -> None:
        """Queues a member of a class or module, or holds it back until some of the task's code mentions its name.

        So a `save` method that reads a connection does not fail a task that calls only `fit`.
        """
        name = str(visit.path.key)
        if name in self.mentioned:
            self.add(visit)
        else:
            self.waiting.setdefault(name, []).append(visit)

    def mention(self, names: Iterable[str]) -> None:
        """Notes that the task's code uses these names, and queues the members that were held back for them."""
        new = set(names) - self.mentioned
        self.mentioned |= new
        for name in sorted(new & self.waiting.keys()):
            for visit in self.waiting.pop(name):
                self.add(visit)

    def add_unused_members(self) -> bool:
        """Queues, as unused, the members that no code has mentioned. Says whether there is now more to walk.

        It comes last. cloudpickle and dill send every member of a class, whether the task uses it or not.
        """
        waiting, self.waiting, self.depth = self.waiting, {}, 0
        for visits in waiting.values():
            for visit in visits:
                if visit.way in ("cloudpickle", "dill"):
                    self.add(visit._replace(used=False))
        return bool(self.queue)

    # The findings.

    def obstruct(self, cause: Cause, visit: Visit, when_loading: bool = False, detail: str = "") -> None:
        self.found.obstacles.append(Obstacle(cause, visit, when_loading, detail))

    def needs_import(self, visit: Visit, module: str) -> None:
        if not visit.if_marked:
            self.found.imports.setdefault(module, visit)

    def uses_module(self, visit: Visit, module: str) -> None:
        if visit.used and not visit.if_marked:
            self.found.modules.setdefault(module, visit.path)

    def weigh(self, visit: Visit, size: int) -> None:
        if size > parts.LARGE_BYTES and visit.way in PICKLED:
            self.found.sizes.append((visit, size))

    # Data.

    def visit_builtin(self, visit: Visit) -> None:
        if type(visit.obj) in CONTAINERS and self.items_left > 0:
            self.items_left -= min(len(visit.obj), self.limits.items)
            self.follow(visit, parts.of_container(visit.path, self.limits))
        self.weigh(visit, sys.getsizeof(visit.obj))

    def visit_instance(self, visit: Visit) -> None:
        """Any object but code and the built-in containers. Those that are slow or harmful to reduce come first."""
        path, obj = visit.path, visit.obj
        its_class = path.to(type(obj), "hidden")
        numpy = sys.modules.get("numpy")
        if visit.used and not visit.if_marked:
            self.found.instances.append(visit)
        if visit.way not in PICKLED:  # the worker has it without pickling, so only the code that it leads to matters
            self.follow(visit, [*parts.wrapped_functions(path), its_class])
            if is_users_own(obj):
                self.follow(visit, parts.of_attributes(path, attributes(obj)))
        elif numpy is not None and is_a(obj, numpy.ndarray):
            array = numpy.ndarray.view(obj, numpy.ndarray)  # a subclass may have overridden anything
            self.weigh(visit, array.nbytes)
            self.add(visit.to(its_class))
            if array.dtype == object:
                self.follow(visit, parts.items(path, array.flat, self.limits))
        elif picklers.is_bulk(type(obj)):
            self.add(visit.to(its_class))
        elif picklers.travels_only_at_start(obj):
            if not self.route.starts_process:
                self.obstruct("unpicklable", visit)
            elif picklers.was_made_for_fork(obj):
                self.obstruct("fork_lock", visit)
        elif picklers.is_shared_library(obj):
            self.obstruct("handle", visit, when_loading=visit.way in ("cloudpickle", "dill"))
        elif not self.is_left_to_library(visit):
            self.visit_reduced(visit)

    @functools.cached_property
    def forking_reducers(self) -> set[type]:
        return picklers.forking_reducers()

    def is_left_to_library(self, visit: Visit) -> bool:
        """Whether the pickler has a way of its own to send it, which the walk must not try."""
        obj = visit.obj
        if picklers.is_singleton(obj) or picklers.is_proxy(obj):
            return True
        if visit.way != "pickle" and (type(obj) is CodeType or picklers.is_readable_text_file(obj)):
            return True
        if self.route.pickler == "dask":
            return picklers.has_dask_serializer(obj)
        if picklers.is_handed_over(obj):
            return visit.way != "snapshot" or self.route.starts_process
        return visit.way == "pickle" and type(obj) in self.forking_reducers

    def visit_reduced(self, visit: Visit) -> None:
        """Follows an ordinary instance, which goes as its `__reduce_ex__` says. If that raises, it is an obstacle.

        dill can send much that has no reduction, so it is tried on the object before that is believed.
        """
        obj = visit.obj
        try:
            reduction = picklers.reduce(obj, by_value=visit.way != "pickle")
        except Exception:
            if visit.way != "dill" or picklers.refuses(obj, "dill"):
                self.obstruct("unpicklable", visit)
            return
        if isinstance(reduction, str):
            self.visit_by_name(visit, picklers.named_module(obj, reduction), reduction)
        else:
            self.follow(visit, parts.of_reduction(visit.path, reduction, self.limits))

    # How a function or class is sent.

    def is_replayed(self, visit: Visit) -> bool:
        """Whether it is a portable definition that is being sent, so that a worker makes it from its statement."""
        is_sent = visit.way in PICKLED or visit.way == "kept"
        return self.any_portable and is_sent and type(visit.obj) is not MethodType and registry.is_portable(visit.obj)

    def is_sent_by_value(self, visit: Visit) -> bool:
        """Whether nbsafe takes it over from multiprocessing, as it does the lambdas of portable code."""
        if not self.any_portable or visit.way not in ("pickle", "dill"):
            return False
        if self.route.by_name and visit.path.step == "root":
            return False
        return (type(visit.obj) is FunctionType or is_a(visit.obj, type)) and goes_by_value(visit.obj)

    def visit_by_value(self, visit: Visit) -> None:
        """nbsafe sends its code and globals. What a notebook function holds is still left to the library's pickler."""
        self.found.has_portable = True
        if not is_notebook_function(visit.obj):
            self.add(visit.by("snapshot"))
            return
        self.visit_code(visit.by("snapshot"))
        for part in parts.of_function(visit.path):
            is_code = is_notebook_function(part.obj) or is_a(part.obj, ModuleType)
            self.add(visit.to(part, "snapshot" if is_code else None))

    def goes_by_name(self, visit: Visit) -> bool:
        """Whether a function or class is pickled as a name. If it is, this visits it too, and the caller is done."""
        module = module_name(visit.obj)
        if visit.way == "pickle" or (visit.way in PICKLED and picklers.cloudpickle_sends_by_name(visit.obj, module)):
            self.visit_by_name(visit, module or "__main__", visit.obj.__qualname__)
            return True
        return False

    def visit_by_name(self, visit: Visit, module: str, name: str) -> None:
        """For what is pickled as `module.name`. Pickle checks that name in the kernel, and the worker looks it up.

        the name leads nowhere, or to another object     pickle raises: "nameless" or "superseded"
        it is in a module that can be imported           the worker imports that
        it is in `__main__`, and the worker is forked    the worker uses what it inherited
        it is in `__main__`, and the worker is spawned   the worker cannot load it: "notebook"
        """
        obj = visit.obj
        if module not in _MAIN and type(obj) is BuiltinFunctionType:
            self.uses_module(visit, module)
        elif (named := look_up(module, name)) is not obj:
            if visit.way != "dill" or picklers.refuses(obj, "dill"):
                self.obstruct("nameless" if named is MISSING else "superseded", visit, detail=name)
                self.add_if_marked(visit)
        elif module not in _MAIN:
            self.needs_import(visit, module)
            self.add(visit.by("imported"))
        elif self.is_forked:
            self.found.reads.append(GlobalRead(name.partition(".")[0], visit.path, "inherited", None))
            self.add(visit.by("inherited"))
        elif files.workers_may_define(self.route, name):
            pass  # in a script, a spawned worker runs the file that defines it
        elif visit.way == "dill" and type(obj).__name__ == "_lru_cache_wrapper":  # dill sends it by value after all
            self.follow(visit, parts.wrapped_functions(visit.path))
        else:
            self.obstruct("notebook", visit, when_loading=True)
            self.add_if_marked(visit)

    def add_if_marked(self, visit: Visit) -> None:
        """Goes on as if the definition were portable, so that one warning can name all that must be marked."""
        self.add(visit._replace(way="replayed", if_marked=True))

    def as_held(self, visit: Visit) -> Visit:
        """The visit to make to a default or a class attribute. It differs only for those of a portable definition.

        Replaying the definition makes its own afresh, as for `lock=threading.Lock()`. But `lock=LOCK` names an object
        of the kernel's, which has to travel; and a lock from multiprocessing is of no use unless it is the same one.
        Those two are visited as if they were globals.
        """
        if visit.way != "replayed" or self.is_forked or own_name(visit.obj) or is_a(visit.obj, ModuleType):
            return visit
        name = self.variable_names.get(id(visit.obj))
        if name is None and not picklers.travels_only_at_start(visit.obj):
            return visit
        return visit._replace(way="snapshot", in_global=name or str(visit.path.key))

    @functools.cached_property
    def variable_names(self) -> dict[int, str]:
        return {id(value): name for name, value in variables().items()}

    # Code, and what it reads.

    def visit_module(self, visit: Visit) -> None:
        """Records that the task uses a module. Plain pickle cannot send one, and the other picklers send its name.

        Only the user's own are entered: a library's code is the same in every process.
        """
        name = attributes(visit.obj).get("__name__", "")
        if visit.way == "pickle":
            self.obstruct("unpicklable", visit)
            return
        if visit.way in PICKLED and name in sys.modules:  # cloudpickle sends any other by value
            self.needs_import(visit, name)
        self.uses_module(visit, name)
        if is_user_module(visit.obj):
            for member in parts.of_attributes(visit.path, attributes(visit.obj)):
                self.add_when_mentioned(visit.to(member, "imported"))

    def visit_class(self, visit: Visit) -> None:
        """Queues its bases, and those of its members that the task may use."""
        path, cls = visit.path, visit.obj
        has_own_reducer = visit.way in PICKLED and type(cls) in copyreg.dispatch_table  # for its metaclass
        if picklers.is_singleton(cls) or has_own_reducer or self.goes_by_name(visit):
            return
        self.uses_module(visit, module_name(cls))
        if not is_users_own(cls):
            return
        way = visit.way if visit.way in PICKLED or is_from_notebook(cls) else "imported"
        # A base from a library calls the methods that a subclass overrides, such as `forward`.
        library_bases = [base for base in cls.__mro__[1:-1] if not is_from_notebook(base)]
        for member in parts.of_class(path):
            name = str(member.key)
            if name in _CONSTRUCTORS:
                is_called = _may_be_constructed(path)
            elif name.startswith("__") and name.endswith("__"):  # Python calls these without the code naming them
                is_called = name not in _NOT_FOR_WORKERS
            else:
                is_called = any(name in vars(base) for base in library_bases)
            (self.add if is_called else self.add_when_mentioned)(self.as_held(visit.to(member, way)))
        for base in (*cls.__bases__, type(cls)):
            self.add(visit.to(path.to(base, "hidden"), "snapshot" if way == "replayed" else way))

    def visit_method(self, visit: Visit) -> None:
        """A bound method leads to its object, whose class has the function."""
        self.mention([(own_name(visit.obj.__func__) or "").rpartition(".")[2]])
        self.add(visit.to(visit.path.to(visit.obj.__self__, "hidden")))

    def visit_function(self, visit: Visit) -> None:
        """Follows what a function holds, and then the names in its body.

        Of a library's function that is not copied, only what it wraps is followed, since that may be the user's.
        """
        if self.goes_by_name(visit):
            return
        if visit.way in PICKLED or is_from_notebook(visit.obj) or _is_in_user_module(visit.obj):
            for part in parts.of_function(visit.path):
                self.add(self.as_held(visit.to(part)))
        else:
            self.follow(visit, parts.wrapped_functions(visit.path))
        if visit.way in ("cloudpickle", "dill"):
            # They go too, but are walked last: in `def task(x: Model)`, the argument must reach `Model` first.
            self.waiting.setdefault("<annotations>", []).extend(map(visit.to, parts.of_annotations(visit.path)))
        self.visit_code(visit)

    def visit_code(self, visit: Visit) -> None:
        """Follows the names in a function's body, and records it as part of the task if it is the user's own.

        The globals of a library's function are followed only if they are pickled with it.
        """
        path, function = visit.path, visit.obj
        namespace, code = function.__globals__, function.__code__
        module = str(namespace.get("__name__"))
        in_notebook, in_user_module = is_notebook_function(function), _is_in_user_module(function)
        self.uses_module(visit, module)
        if visit.used:
            self.mention(mentioned_names(code))
        if in_notebook or in_user_module:
            if visit.used and not visit.if_marked:
                self.found.functions.append(visit)
                self.found.names |= mentioned_names(code)
            for name in filter(sys.modules.get, global_use(code).imports):
                self.add(visit.to(path.to(sys.modules[name], "name", name), "imported"))
        if in_notebook:
            self.visit_notebook_globals(visit)
        elif in_user_module or visit.way in ("cloudpickle", "snapshot"):
            for name in filter(namespace.__contains__, global_use(code).names):
                step = path.to(namespace[name], "name", name)
                self.add(visit.to(step, visit.way if visit.way in PICKLED else "imported"))
                if visit.used and visit.way not in PICKLED:
                    self.found.module_reads.setdefault((module, name), step)

    def visit_notebook_globals(self, visit: Visit) -> None:
        """Records each global that a function of the notebook names, and follows it by the way that it will go.

        Unless told to recurse, dill sends no globals: a forked worker uses its own, and a spawned one has none.
        """
        function, way = visit.obj, visit.way
        use, namespace = global_use(function.__code__), function.__globals__
        dill_leaves_globals = way == "dill" and not picklers.dill_sends_globals()
        if dill_leaves_globals and self.is_forked:
            way = "inherited"
        # nbsafe sends only some of the names: not those that a set-up cell binds in each worker.
        sent = inspection.reads_of(function) if way in BY_NBSAFE else namespace
        wrapper = visit.path.parent
        is_compiled = self.has_numba and wrapper is not None and compiled.describe(wrapper.obj)
        for name in use.names:
            step = visit.path.to(namespace.get(name, MISSING), "name", name)
            is_read = visit.used and name not in use.assigned_first
            if is_read and not visit.if_marked:
                self.found.reads.append(GlobalRead(name, step, way, function))
            if way == "imported" or name not in namespace:
                continue
            if is_compiled and name in sent and not compiled.describe(step.obj):
                self.check_overloads(visit.to(step, way))
            if way in BY_NBSAFE:
                if is_read:
                    self.add_portable_global(visit.to(step), is_sent=name in sent)
            elif way == "dill" and dill_leaves_globals and namespace is notebook():
                if is_read and not files.has_main_file():
                    self.obstruct("left_behind", visit.to(step))
            else:
                # cloudpickle sends every global that the code names, even one that it assigns before reading.
                self.add(visit.to(step, way)._replace(used=is_read))

    def add_portable_global(self, visit: Visit, is_sent: bool) -> None:
        """For a global that portable code reads. What a forked worker has inherited need not be picklable."""
        name, obj = str(visit.path.key), visit.obj
        if not is_sent:  # a set-up cell binds it in each worker
            if is_a(obj, ModuleType) or (own_name(obj) and not is_from_notebook(obj)):
                self.add(visit.by("imported"))
        elif self.is_forked and self.is_inherited(name):
            self.add(visit._replace(way="kept", in_global=name))
        else:
            self.add(visit._replace(way="snapshot", in_global=name))

    # numba.

    def check_overloads(self, visit: Visit) -> None:
        """A plain function that compiled code calls needs what was registered for it with `@overload`."""
        if not self.is_forked and compiled.unmarked_problem(visit.obj):
            for overload in filter(is_notebook_function, compiled.python_functions(visit.obj)):
                self.obstruct("overload", visit.to(visit.path.to(overload, "hidden")))

    def visit_compiled(self, visit: Visit) -> None:
        """For one of numba's objects. It leads on to the Python functions that it was compiled from.

        A portable one is replayed. An unmarked one that does not pickle well is an obstacle, unless it goes by its name
        to a forked worker, which has it already.
        """
        path, obj, way = visit.path, visit.obj, visit.way
        is_sent = way in PICKLED or way == "kept"
        if is_sent and self.any_portable and registry.is_portable(compiled.defining_object(obj)):
            self.found.has_portable, way = True, "replayed"
        elif way in PICKLED and (problem := compiled.unmarked_problem(obj)):
            is_refused = picklers.refuses(obj, "pickle" if way == "pickle" else "cloudpickle")
            if is_refused or not self.is_forked:
                self.obstruct("numba", visit, when_loading=not is_refused, detail=problem)
                visit, way = visit._replace(if_marked=True), "replayed"
            else:  # it goes by its name
                self.found.reads.append(GlobalRead(obj.__name__, path, "inherited", None))
                way = "inherited"
        elif way in ("pickle", "dill"):
            way = "cloudpickle"  # numba pickles its functions with cloudpickle, whichever pickler asks
        if visit.used and not visit.if_marked:
            self.found.compiled.append(visit.by(way))
        for function in compiled.python_functions(obj):
            self.add(visit.to(path.to(function, "hidden"), way if is_notebook_function(function) else "imported"))


def _is_in_user_module(function: FunctionType) -> bool:
    return is_user_module(sys.modules.get(str(function.__globals__.get("__name__"))))


def _may_be_constructed(path: ObjectPath) -> bool:
    """Whether the task may call this class, or a subclass, rather than only receive instances of it."""
    while path.step == "hidden" and path.parent and is_a(path.parent.obj, type):  # from a base to its subclass
        path = path.parent
    holder = path.parent and path.parent.obj
    if path.step == "name" and type(holder) is FunctionType:
        return path.key not in only_tested_for(holder.__code__)
    return path.key == "task" or (path.step != "hidden" and is_a(holder, ModuleType))
