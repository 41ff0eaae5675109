"""The bookkeeping of a walk: what has been seen, what comes next, and where to stop."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbsafe.definitions import registry
from nbsafe.guard.walk import rebuilding
from nbsafe.guard.walk.survey import PICKLED, Cause, Means, Obstacle, Survey, Visit
from nbsafe.guard.walk.trail import Trail
from nbsafe.libraries.listener import Objects
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import inspection


class Limits(NamedTuple):
    objects: int
    items: int  # of any one container
    all_items: int
    depth: int


class Frontier:
    def __init__(self, route: Route, objects: Objects, limits: Limits) -> None:
        self.route, self.objects = route, objects
        self.limits = limits
        self.found = Survey()
        self.queue: deque[tuple[Visit, int]] = deque()
        self.depth = 0
        self.items_left = limits.all_items
        self.seen: dict[tuple[int, Means, bool], object] = {}  # holds each object, so that no id is used twice
        self.waiting: dict[str, list[Visit]] = {}  # members of classes and modules, until some code names them
        self.hashed_by_user: dict[int, tuple[Any, ...]] = {}  # the reductions of objects with their own `__hash__`
        self.called = set[str]()
        self.any_portable = registry.any_portable()
        self.has_numba = "numba" in sys.modules

    def add(self, visit: Visit) -> None:
        if self.is_new(visit):
            self.queue.append((visit, self.depth + 1))
        elif visit.trail.step == "key":
            self.check_hash(visit)

    def is_new(self, visit: Visit) -> bool:
        """True once for each object and each means of travel, and never past the limits."""
        key = (id(visit.trail.obj), visit.means, visit.if_marked)
        if key in self.seen or len(self.seen) >= self.limits.objects or self.depth >= self.limits.depth:
            return False
        self.seen[key] = visit.trail.obj
        return True

    def check_hash(self, visit: Visit) -> None:
        reduction = self.hashed_by_user.get(id(visit.trail.obj))
        if reduction and visit.means in PICKLED and rebuilding.hash_breaks_loading(visit.trail, reduction):
            del self.hashed_by_user[id(visit.trail.obj)]
            self.obstruct("hash", visit, when_loading=True)

    def follow(self, visit: Visit, trails: Iterable[Trail], means: Means | None = None) -> None:
        for trail in trails:
            self.add(visit.to(trail, means))

    def add_when_named(self, visit: Visit, trails: Iterable[Trail], means: Means) -> None:
        for trail in trails:
            if trail.key in self.called:
                self.add(visit.to(trail, means))
            else:
                self.waiting.setdefault(str(trail.key), []).append(visit.to(trail, means))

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
            if visit.means in ("cloudpickle", "dill"):
                self.add(visit._replace(used=False))
        return bool(self.queue)

    def obstruct(self, cause: Cause, visit: Visit, when_loading: bool = False, detail: str = "") -> None:
        # Not one level deeper: the whole entry is left out, with whatever else the kernel has changed in it.
        holder = visit.trail.parent if cause == "unpicklable" and visit.means == "carried" else None
        if holder is None or not inspection.is_made_by_import(holder.obj, visit.trail.obj):
            self.found.obstacles.append(Obstacle(cause, visit, when_loading, detail))

    def needs_import(self, visit: Visit, module: str) -> None:
        if not visit.if_marked:
            self.found.imports.setdefault(module, visit)

    def use_module(self, visit: Visit, module: str) -> None:
        if visit.used and not visit.if_marked:
            self.found.modules.setdefault(module, visit.trail)
