"""Walks a call's objects as the library's pickler would, and on into what the task reads once it runs.

What pickles may still not load: `__main__.f` is the common case. So this follows pickle's own protocol one object
at a time, breadth first, which also gives the shortest path to each obstacle.
"""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from nbsafe.compiled import inspection as compiled
from nbsafe.guard import parts, picklers, rebuilding
from nbsafe.guard.code import global_use, mentioned_names
from nbsafe.guard.objects import (
    ATOMS,
    CONTAINERS,
    MISSING,
    attributes,
    class_attribute,
    is_a,
    is_from_notebook,
    is_notebook_function,
    is_user_module,
    is_users_own,
    look_up,
    main_is_importable,
    module_name,
    notebook,
    own_name,
)
from nbsafe.guard.survey import Cause, Obstacle, Read, Survey, Visit, Way
from nbsafe.guard.trail import Trail
from nbsafe.senders.departure import Departure
from nbsafe.transport import inspection, registry
from nbsafe.transport.patches import log_fault


class Limits(NamedTuple):
    objects: int
    items: int  # of any one container
    depth: int = 60


BEFORE_A_CALL = Limits(objects=5_000, items=1_000)
AFTER_A_FAILURE = Limits(objects=200_000, items=200_000, depth=1_000)

_WAYS = {"pickle": Way.PICKLE, "dill": Way.DILL, "none": Way.INHERITED}
# Python calls these without the code naming them.
_CALLED_IMPLICITLY = ("__call__", "__iter__", "__next__", "__getitem__", "__getitems__", "__len__", "__setstate__")
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_PICKLED_SPECIALLY = (type(None), type(...), type(NotImplemented), NotImplemented)


def survey(departure: Departure, limits: Limits = BEFORE_A_CALL) -> Survey:
    return _Walk(departure, limits).run()


def _home_of(function: FunctionType) -> object:
    return sys.modules.get(str(function.__globals__.get("__name__")))


class _Walk:
    def __init__(self, departure: Departure, limits: Limits) -> None:
        self.departure = departure
        self.limits = limits
        self.found = Survey()
        self.queue: deque[tuple[Visit, int]] = deque()
        self.depth = 0
        self.seen: dict[tuple[int, Way, bool], object] = {}  # holds each object, so that no id is used twice
        self.waiting: dict[str, list[Visit]] = {}  # members of classes and modules, until some code names them
        self.hashed_by_user: dict[int, tuple[Any, ...]] = {}  # the reductions of objects with their own `__hash__`
        self.called = set(_CALLED_IMPLICITLY)
        self.any_portable = registry.any_portable()
        self.has_numba = "numba" in sys.modules

    def run(self) -> Survey:
        way = _WAYS.get(self.departure.pickler, Way.CLOUDPICKLE)
        for label, obj in self.departure.objects.items():
            self.add(Visit(Trail(obj, "root", label), way))
        while self.queue or self.add_unused_members():
            visit, self.depth = self.queue.popleft()
            try:
                self.visit(visit)
            except Exception:
                log_fault("walking a task")
        if way is Way.CLOUDPICKLE:  # workers do not import a module that cloudpickle was told to send whole
            for name in picklers.sent_by_value([*self.found.modules, *self.found.imports]):
                self.found.modules.pop(name, None)
                self.found.imports.pop(name, None)
        return self.found

    def add(self, visit: Visit) -> None:
        obj = visit.trail.obj
        key = (id(obj), visit.way, visit.if_marked)
        if key in self.seen:
            if visit.trail.step == "key" and id(obj) in self.hashed_by_user:
                self.check_hash(visit, self.hashed_by_user[id(obj)])
        elif len(self.seen) < self.limits.objects and self.depth < self.limits.depth:
            self.seen[key] = obj
            self.queue.append((visit, self.depth + 1))

    def check_hash(self, visit: Visit, reduction: tuple[Any, ...]) -> None:
        if visit.way.is_pickled and rebuilding.hash_breaks_loading(visit.trail, reduction):
            del self.hashed_by_user[id(visit.trail.obj)]
            self.obstruct("hash", visit, when_loading=True)

    def follow(self, visit: Visit, trails: Iterable[Trail], way: Way | None = None) -> None:
        for trail in trails:
            self.add(visit.to(trail, way))

    def add_when_named(self, visit: Visit, trails: Iterable[Trail], way: Way) -> None:
        for trail in trails:
            if trail.key in self.called:
                self.add(visit.to(trail, way))
            else:
                self.waiting.setdefault(str(trail.key), []).append(visit.to(trail, way))

    def call(self, names: Iterable[str]) -> None:
        new = set(names) - self.called
        self.called |= new
        for name in sorted(new & self.waiting.keys()):
            for visit in self.waiting.pop(name):
                self.add(visit)

    def add_unused_members(self) -> bool:
        """cloudpickle sends every member of a class, whether the task uses it or not."""
        waiting, self.waiting, self.depth = self.waiting, {}, 0
        for visit in (visit for visits in waiting.values() for visit in visits):
            if visit.way in (Way.CLOUDPICKLE, Way.DILL):
                self.add(visit._replace(used=False))
        return bool(self.queue)

    def obstruct(self, cause: Cause, visit: Visit, when_loading: bool = False, detail: str = "") -> None:
        self.found.obstacles.append(Obstacle(cause, visit, when_loading, detail))

    def visit(self, visit: Visit) -> None:
        trail = visit.trail
        obj: Any = trail.obj
        cls = type(obj)
        if cls in ATOMS or cls in CONTAINERS:
            if cls in CONTAINERS:
                self.follow(visit, parts.of_container(trail, self.limits.items))
            self.weigh(visit, sys.getsizeof(obj))
            return
        if self.any_portable and visit.way.is_pickled and cls is not MethodType and registry.is_portable(obj):
            self.found.has_portable = True
            self.add(visit.to(trail, Way.REPLAYED))
        elif self.any_portable and visit.way in (Way.PICKLE, Way.DILL) and picklers.portable_code_carries(obj):
            self.visit_by_value(visit)
        elif cls is FunctionType:
            self.visit_function(visit, obj)
        elif self.has_numba and compiled.describe(obj):
            self.visit_compiled(visit)
        elif is_a(obj, type):
            self.visit_class(visit, obj)
        elif is_a(obj, ModuleType):
            self.visit_module(visit, obj)
        elif cls is MethodType:
            self.visit_method(visit, obj)
        elif cls is functools.partial:
            self.follow(visit, parts.of_partial(trail, obj))
        elif visit.way.is_pickled:
            self.visit_pickled(visit)
        else:
            self.visit_present(visit)

    def weigh(self, visit: Visit, size: int) -> None:
        if size > parts.LARGE_BYTES and visit.way.is_pickled:
            self.found.sizes.append((visit, size))

    def visit_by_value(self, visit: Visit) -> None:
        """nbsafe sends its code and globals. What a notebook function holds is still left to the library's pickler."""
        self.found.has_portable = True
        trail, function = visit.trail, visit.trail.obj
        if not is_notebook_function(function):
            return self.add(visit.to(trail, Way.CARRIED))
        self.visit_code(visit.to(trail, Way.CARRIED), function)
        for part in parts.of_function(trail, function):
            if part.key not in function.__code__.co_freevars or part.step != "name":
                self.add(visit.to(part))
            elif is_notebook_function(part.obj) and not registry.is_portable(part.obj):
                if not any(step.obj is part.obj for step in trail.upwards()):
                    self.visit_by_value(visit.to(part))
            else:
                self.add(visit.to(part, Way.CARRIED if is_a(part.obj, ModuleType) else visit.way))
        return None

    def visit_method(self, visit: Visit, method: MethodType) -> None:
        function = method.__func__
        name = function.__name__ if type(function) is FunctionType else (own_name(function) or "").rpartition(".")[2]
        self.call([name])
        self.follow(visit, [visit.trail.to(method.__self__, "hidden")])
        goes_by_name = name and picklers.sends_method_by_name(self.departure, visit.way)
        if goes_by_name and not picklers.has_method(method, name) and not inspection.method_goes_by_function(method):
            self.obstruct("method", visit, when_loading=True, detail=name)

    def visit_present(self, visit: Visit) -> None:
        """An object that the worker has without pickling. Only the code that it leads to matters."""
        trail, obj = visit.trail, visit.trail.obj
        self.follow(visit, [*parts.wrapped_functions(trail), trail.to(type(obj), "hidden")])
        if is_users_own(obj):
            self.follow(visit, parts.of_attributes(trail, attributes(obj)))

    def visit_pickled(self, visit: Visit) -> None:
        trail, obj = visit.trail, visit.trail.obj
        numpy = sys.modules.get("numpy")
        if numpy is not None and is_a(obj, numpy.ndarray):
            array = numpy.ndarray.view(obj, numpy.ndarray)
            self.weigh(visit, array.nbytes)
            self.follow(visit, [trail.to(type(obj), "hidden")])
            if array.dtype == object:
                self.follow(visit, parts.items(trail, array.flat, self.limits.items))
        elif picklers.is_bulk(type(obj)):
            self.follow(visit, [trail.to(type(obj), "hidden")])
        elif picklers.travels_only_at_start(obj):
            if not self.departure.starts_process:
                self.obstruct("unpicklable", visit)
            elif picklers.was_made_for_fork(obj):
                self.obstruct("fork_lock", visit)
        elif picklers.is_shared_library(obj):
            self.obstruct("handle", visit, when_loading=visit.way is not Way.PICKLE)
        elif not self.is_left_to_library(visit):
            self.visit_reduced(visit)

    @functools.cached_property
    def forking_reducers(self) -> set[type]:
        return picklers.forking_reducers()

    def is_left_to_library(self, visit: Visit) -> bool:
        obj = visit.trail.obj
        if any(obj is special for special in _PICKLED_SPECIALLY) or picklers.is_proxy(obj):
            return True
        if visit.way is not Way.PICKLE and (type(obj) is CodeType or picklers.is_readable_text_file(obj)):
            return True
        if self.departure.pickler == "dask":
            return picklers.has_dask_serializer(obj)
        if visit.way is Way.CARRIED and picklers.is_handed_over(obj):
            return self.departure.starts_process
        return picklers.is_handed_over(obj) or (visit.way is Way.PICKLE and type(obj) in self.forking_reducers)

    def visit_reduced(self, visit: Visit) -> None:
        trail, obj = visit.trail, visit.trail.obj
        try:
            reduction = picklers.reduce(obj, by_value=visit.way is not Way.PICKLE)
        except Exception as error:
            if visit.way is not Way.DILL or picklers.refuses(obj, "dill"):
                self.obstruct("unpicklable", visit, detail=type(error).__name__)
            return
        if isinstance(reduction, str):
            self.visit_by_name(visit, picklers.named_module(obj, reduction), reduction)
            return
        if type(class_attribute(type(obj), "__hash__")) is FunctionType:
            self.hashed_by_user[id(obj)] = reduction
        if method := rebuilding.refusing_constructor(obj, reduction):
            self.obstruct("constructor", visit, when_loading=True, detail=method)
        elif rebuilding.getattr_breaks_loading(obj, reduction):
            self.obstruct("getattr", visit, when_loading=True)
        self.follow(visit, parts.of_reduction(trail, reduction, self.limits.items))

    def visit_by_name(self, visit: Visit, module: str, name: str) -> None:
        trail, obj = visit.trail, visit.trail.obj
        if module not in ("__main__", "__mp_main__") and type(obj) is BuiltinFunctionType:
            return self.use_module(visit, module)
        found = look_up(module, name)
        if found is not obj:
            if visit.way is Way.DILL and not picklers.refuses(obj, "dill"):
                return None
            self.obstruct("nameless" if found is MISSING else "superseded", visit, detail=name)
        elif module not in ("__main__", "__mp_main__"):
            self.needs_import(visit, module)
            return self.add(visit.to(trail, Way.IMPORTED))
        elif self.departure.start_method == "fork":
            self.found.reads.append(Read(name.partition(".")[0], trail, Way.INHERITED, None))
            return self.add(visit.to(trail, Way.INHERITED))
        elif main_is_importable() and (self.departure.pickler == "pickle" or self.departure.starts_process):
            return None
        elif self.sends_wrapper_by_value(visit):
            return self.follow(visit, parts.wrapped_functions(trail))
        else:
            self.obstruct("notebook", visit, when_loading=True)
        return self.add(visit._replace(way=Way.REPLAYED, if_marked=True))

    def sends_wrapper_by_value(self, visit: Visit) -> bool:
        return visit.way is Way.DILL and type(visit.trail.obj).__name__ == "_lru_cache_wrapper"

    def needs_import(self, visit: Visit, module: str) -> None:
        if not visit.if_marked:
            self.found.imports.setdefault(module, visit)

    def use_module(self, visit: Visit, module: str) -> None:
        if visit.used and not visit.if_marked:
            self.found.modules.setdefault(module, visit.trail)

    def visit_module(self, visit: Visit, module: ModuleType) -> None:
        name = attributes(module).get("__name__", "")
        if visit.way is Way.PICKLE:
            self.obstruct("unpicklable", visit)
            return
        if visit.way.is_pickled and name in sys.modules:  # cloudpickle sends any other by value
            self.needs_import(visit, name)
        self.use_module(visit, name)
        if is_user_module(module):
            self.add_when_named(visit, parts.of_attributes(visit.trail, attributes(module)), Way.IMPORTED)

    def goes_by_name(self, visit: Visit, obj: FunctionType | type) -> bool:
        if visit.way is Way.PICKLE or (
            visit.way.is_pickled and picklers.cloudpickle_sends_by_name(obj, module_name(obj))
        ):
            self.visit_by_name(visit, module_name(obj) or "__main__", obj.__qualname__)
            return True
        return False

    def visit_class(self, visit: Visit, cls: type) -> None:
        if any(cls is special for special in _PICKLED_SPECIALLY) or self.goes_by_name(visit, cls):
            return
        trail, module = visit.trail, module_name(cls)
        self.use_module(visit, module)
        if not is_users_own(cls):
            return
        way = visit.way if visit.way.is_pickled or is_from_notebook(cls) else Way.IMPORTED
        # A base from a library calls the methods that a subclass overrides, such as `forward`.
        libraries = [base for base in cls.__mro__[1:-1] if not is_from_notebook(base)]
        for member in parts.members(trail, cls):
            name = str(member.key)
            is_constructed = name in _CONSTRUCTORS and (trail.step == "name" or trail.key == "task")
            if is_constructed or (not name.startswith("__") and any(name in vars(base) for base in libraries)):
                self.add(visit.to(member, way))
            else:
                self.add_when_named(visit, [member], way)
        for base in (*cls.__bases__, type(cls)):
            self.add(visit.to(trail.to(base, "hidden"), Way.CARRIED if way is Way.REPLAYED else way))

    def visit_function(self, visit: Visit, function: FunctionType) -> None:
        if self.goes_by_name(visit, function):
            return
        trail = visit.trail
        if visit.way.is_pickled or is_from_notebook(function) or is_user_module(_home_of(function)):
            self.follow(visit, parts.of_function(trail, function))
        else:
            self.follow(visit, parts.wrapped_functions(trail))
        if visit.way in (Way.CLOUDPICKLE, Way.DILL):
            self.follow(visit._replace(used=False), parts.of_annotations(trail, function))
        self.visit_code(visit, function)

    def visit_code(self, visit: Visit, function: FunctionType) -> None:
        trail, home, code = visit.trail, function.__globals__, function.__code__
        module = str(home.get("__name__"))
        in_notebook, in_user_module = is_notebook_function(function), is_user_module(_home_of(function))
        self.use_module(visit, module)
        if visit.used:
            self.call(mentioned_names(code))
        if in_notebook or in_user_module:
            if visit.used and not visit.if_marked:
                self.found.functions.append((function, visit))
                self.found.names |= mentioned_names(code)
            imported = filter(sys.modules.get, global_use(code).imports)
            self.follow(visit, (trail.to(sys.modules[name], "name", name) for name in imported), Way.IMPORTED)
        if in_notebook:
            self.visit_notebook_globals(visit, function)
        elif in_user_module or visit.way in (Way.CLOUDPICKLE, Way.CARRIED):
            for name in filter(home.__contains__, global_use(code).names):
                step = trail.to(home[name], "name", name)
                self.add(visit.to(step, visit.way if visit.way.is_pickled else Way.IMPORTED))
                if visit.used and not visit.way.is_pickled:
                    self.found.module_reads.setdefault((module, name), step)

    def visit_notebook_globals(self, visit: Visit, function: FunctionType) -> None:
        use, way, home = global_use(function.__code__), visit.way, function.__globals__
        if way is Way.DILL and self.departure.start_method == "fork" and not picklers.dill_sends_globals():
            way = Way.INHERITED
        carried = way in (Way.REPLAYED, Way.CARRIED)
        is_compiled = self.has_numba and visit.trail.parent is not None and compiled.describe(visit.trail.parent.obj)
        sent = inspection.reads_of(function) if carried else home
        for name in use.names:
            step = visit.trail.to(home.get(name, MISSING), "name", name)
            is_read = visit.used and name not in use.assigned_first
            if is_read and not visit.if_marked:
                self.found.reads.append(Read(name, step, way, function))
            if name not in sent or way is Way.IMPORTED:
                continue
            if is_compiled and way is not Way.INHERITED and not compiled.describe(step.obj):
                self.check_overloads(visit.to(step, way))
            if carried:
                if is_read:
                    self.add(visit.to(step, Way.CARRIED)._replace(carried_as=name))
            elif way is Way.DILL and home is notebook() and not picklers.dill_sends_globals():
                if is_read and not main_is_importable():
                    self.obstruct("left_behind", visit.to(step))
            else:
                self.add(visit.to(step, way)._replace(used=is_read))

    def check_overloads(self, visit: Visit) -> None:
        """A plain function that compiled code calls needs what was registered for it with `@overload`."""
        if self.departure.start_method != "fork" and compiled.unmarked_problem(visit.trail.obj):
            for overload in filter(is_notebook_function, compiled.python_functions(visit.trail.obj)):
                self.obstruct("overload", visit.to(visit.trail.to(overload, "hidden")))

    def visit_compiled(self, visit: Visit) -> None:
        trail = visit.trail
        obj: Any = trail.obj
        definition = compiled.defining_object(obj)
        way = visit.way
        if way.is_pickled and self.any_portable and registry.is_portable(definition):
            self.found.has_portable, way = True, Way.REPLAYED
        elif way.is_pickled and (problem := compiled.unmarked_problem(obj)):
            refused = picklers.refuses(obj, "pickle" if way is Way.PICKLE else "cloudpickle")
            if refused or self.departure.start_method != "fork":
                self.obstruct("numba", visit, when_loading=not refused, detail=problem)
                visit, way = visit._replace(if_marked=True), Way.REPLAYED
            else:
                self.found.reads.append(Read(obj.__name__, trail, Way.INHERITED, None))
                way = Way.INHERITED
        elif way in (Way.PICKLE, Way.DILL):
            way = Way.CLOUDPICKLE  # numba pickles its functions with cloudpickle, whichever pickler asks
        if visit.used and not visit.if_marked and way is not Way.IMPORTED:
            self.found.compiled.append(visit.to(trail, way))
        for function in compiled.python_functions(obj):
            is_library = not is_notebook_function(function)
            self.add(visit.to(trail.to(function, "hidden"), Way.IMPORTED if is_library else way))
