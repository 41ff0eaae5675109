"""Walks a call's objects as the library's pickler would, and on into what the task reads once it runs.

What pickles may still not load: `__main__.f` is the common case. So this follows pickle's own protocol one object
at a time, breadth first, which also gives the shortest path to each obstacle.
"""

from __future__ import annotations

import functools
import sys
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions import registry
from nbsafe.guard.objects import (
    ATOMS,
    CONTAINERS,
    attributes,
    class_attribute,
    is_a,
    is_users_own,
)
from nbsafe.guard.walk import parts, picklers, rebuilding
from nbsafe.guard.walk.code import CodeWalk
from nbsafe.guard.walk.frontier import Limits
from nbsafe.guard.walk.survey import PICKLED, Means, Survey, Visit
from nbsafe.guard.walk.trail import Trail
from nbsafe.hooks.faults import surviving
from nbsafe.libraries.listener import Objects
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import inspection

BEFORE_A_CALL = Limits(objects=5_000, items=1_000, all_items=100_000, depth=60)
AFTER_A_FAILURE = Limits(objects=200_000, items=200_000, all_items=5_000_000, depth=1_000)


_WALKING = surviving("walking a task")


def survey(route: Route, objects: Objects, limits: Limits = BEFORE_A_CALL) -> Survey:
    return _Walk(route, objects, limits).run()


class _Walk(CodeWalk):
    def run(self) -> Survey:
        means: Means = (
            "inherited"
            if self.route.inherited
            else "cloudpickle"
            if self.route.pickler == "dask"
            else self.route.pickler
        )
        for label, obj in self.objects.items():
            self.add(Visit(Trail(obj, "root", label), means))
        while self.queue or self.add_unused_members():
            visit, self.depth = self.queue.popleft()
            with _WALKING:
                self.visit(visit)
        if means == "cloudpickle":  # workers do not import a module that cloudpickle was told to send whole
            for name in picklers.sent_by_value([*self.found.modules, *self.found.imports]):
                self.found.modules.pop(name, None)
                self.found.imports.pop(name, None)
        return self.found

    def visit(self, visit: Visit) -> None:
        trail = visit.trail
        obj: Any = trail.obj
        cls = type(obj)
        if cls in ATOMS or cls in CONTAINERS:
            if cls in CONTAINERS and self.items_left > 0:
                self.items_left -= min(len(obj), self.limits.items)
                self.follow(visit, parts.of_container(trail, self.limits.items))
            self.weigh(visit, sys.getsizeof(obj))
            return
        if visit.means == "carried" and inspection.is_made_by_setup(obj):
            return  # the worker has its own
        if self.any_portable and visit.means in PICKLED and cls is not MethodType and registry.is_portable(obj):
            self.found.has_portable = True
            self.add(visit.to(trail, "replayed"))
        elif self.any_portable and visit.means in ("pickle", "dill") and self.goes_by_value(trail):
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
        elif visit.means in PICKLED:
            self.visit_pickled(visit)
        else:
            self.visit_present(visit)

    def goes_by_value(self, trail: Trail) -> bool:
        return not (self.route.by_name and trail.step == "root") and picklers.portable_code_carries(trail.obj)

    def weigh(self, visit: Visit, size: int) -> None:
        if size > parts.LARGE_BYTES and visit.means in PICKLED:
            self.found.sizes.append((visit, size))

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
            if not self.route.starts_process:
                self.obstruct("unpicklable", visit)
            elif picklers.was_made_for_fork(obj):
                self.obstruct("fork_lock", visit)
        elif picklers.is_shared_library(obj):
            self.obstruct("handle", visit, when_loading=visit.means != "pickle")
        elif not self.is_left_to_library(visit):
            self.visit_reduced(visit)

    @functools.cached_property
    def forking_reducers(self) -> set[type]:
        return picklers.forking_reducers()

    def is_left_to_library(self, visit: Visit) -> bool:
        obj = visit.trail.obj
        if picklers.is_singleton(obj) or picklers.is_proxy(obj):
            return True
        if visit.means != "pickle" and (type(obj) is CodeType or picklers.is_readable_text_file(obj)):
            return True
        if self.route.pickler == "dask":
            return picklers.has_dask_serializer(obj)
        if visit.means == "carried" and picklers.is_handed_over(obj):
            return self.route.starts_process
        return picklers.is_handed_over(obj) or (visit.means == "pickle" and type(obj) in self.forking_reducers)

    def visit_reduced(self, visit: Visit) -> None:
        trail, obj = visit.trail, visit.trail.obj
        try:
            reduction = picklers.reduce(obj, by_value=visit.means != "pickle")
        except Exception as error:
            if visit.means != "dill" or picklers.refuses(obj, "dill"):
                self.obstruct("unpicklable", visit, detail=type(error).__name__)
            return
        if isinstance(reduction, str):
            self.visit_by_name(visit, picklers.named_module(obj, reduction), reduction)
            return
        if type(class_attribute(type(obj), "__hash__")) is FunctionType:
            self.hashed_by_user[id(obj)] = reduction
        if is_users_own(obj) and (loader := rebuilding.own_loader(type(obj))):
            self.found.own_loading.append((trail, loader))
        if method := rebuilding.refusing_constructor(obj, reduction):
            self.obstruct("constructor", visit, when_loading=True, detail=method)
        elif rebuilding.getattr_breaks_loading(obj, reduction):
            self.obstruct("getattr", visit, when_loading=True)
        self.follow(visit, parts.of_reduction(trail, reduction, self.limits.items))
