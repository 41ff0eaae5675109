"""The half of the walk that follows code: functions, classes, modules and numba's objects, and what they read."""

from __future__ import annotations

import copyreg
import sys
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions import registry
from nbsafe.definitions.source.bytecode import global_use, mentioned_names
from nbsafe.definitions.source.effects import only_tested_for
from nbsafe.guard.objects import (
    MISSING,
    attributes,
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
from nbsafe.guard.walk import parts, picklers
from nbsafe.guard.walk.frontier import Frontier
from nbsafe.guard.walk.survey import PICKLED, Read, Visit
from nbsafe.guard.walk.trail import Trail
from nbsafe.guard.workers import main_file
from nbsafe.snapshot.sending import inspection

_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_NOT_FOR_WORKERS = ("__repr__", "__str__", "__getstate__", "__reduce__", "__reduce_ex__", "__init_subclass__")


def _home_of(function: FunctionType) -> object:
    return sys.modules.get(str(function.__globals__.get("__name__")))


def _is_imported(obj: object) -> bool:
    return is_a(obj, ModuleType) or (own_name(obj) is not None and not is_from_notebook(obj))


def _is_constructed(trail: Trail) -> bool:
    """Whether the task may call this class, or a subclass, rather than only receive instances of it."""
    while trail.step == "hidden" and trail.parent and is_a(trail.parent.obj, type):
        trail = trail.parent
    reader = trail.parent and trail.parent.obj
    if trail.step == "name" and type(reader) is FunctionType:
        return trail.key not in only_tested_for(reader.__code__)
    return trail.key == "task" or (trail.step != "hidden" and is_a(reader, ModuleType))


class CodeWalk(Frontier):
    def goes_by_name(self, visit: Visit, obj: FunctionType | type) -> bool:
        if visit.means == "pickle" or (
            visit.means in PICKLED and picklers.cloudpickle_sends_by_name(obj, module_name(obj))
        ):
            self.visit_by_name(visit, module_name(obj) or "__main__", obj.__qualname__)
            return True
        return False

    def visit_by_name(self, visit: Visit, module: str, name: str) -> None:
        trail, obj = visit.trail, visit.trail.obj
        if module not in ("__main__", "__mp_main__") and type(obj) is BuiltinFunctionType:
            return self.use_module(visit, module)
        found = look_up(module, name)
        if found is not obj:
            if visit.means == "dill" and not picklers.refuses(obj, "dill"):
                return None
            self.obstruct("nameless" if found is MISSING else "superseded", visit, detail=name)
        elif module not in ("__main__", "__mp_main__"):
            self.needs_import(visit, module)
            return self.add(visit.to(trail, "imported"))
        elif self.route.start_method == "fork":
            self.found.reads.append(Read(name.partition(".")[0], trail, "inherited", None))
            return self.add(visit.to(trail, "inherited"))
        elif main_file.is_run_by_workers(self.route) and main_file.may_define(name):
            return self.found.from_main_file.append(trail)
        elif self.sends_wrapper_by_value(visit):
            return self.follow(visit, parts.wrapped_functions(trail))
        else:
            self.obstruct("notebook", visit, when_loading=True)
        return self.add(visit._replace(means="replayed", if_marked=True))

    def sends_wrapper_by_value(self, visit: Visit) -> bool:
        return visit.means == "dill" and type(visit.trail.obj).__name__ == "_lru_cache_wrapper"

    def visit_by_value(self, visit: Visit) -> None:
        """nbsafe sends its code and globals. What a notebook function holds is still left to the library's pickler."""
        self.found.has_portable = True
        trail, function = visit.trail, visit.trail.obj
        if not is_notebook_function(function):
            return self.add(visit.to(trail, "carried"))
        self.visit_code(visit.to(trail, "carried"), function)
        for part in parts.of_function(trail, function):
            if part.key not in function.__code__.co_freevars or part.step != "name":
                self.add(visit.to(part))
            elif is_notebook_function(part.obj) and not registry.is_portable(part.obj):
                if self.is_new(visit.to(part, "carried")):
                    self.visit_by_value(visit.to(part))
            else:
                self.add(visit.to(part, "carried" if is_a(part.obj, ModuleType) else visit.means))
        return None

    def visit_module(self, visit: Visit, module: ModuleType) -> None:
        name = attributes(module).get("__name__", "")
        if visit.means == "pickle":
            self.obstruct("unpicklable", visit)
            return
        if visit.means in PICKLED and name in sys.modules:  # cloudpickle sends any other by value
            self.needs_import(visit, name)
        self.use_module(visit, name)
        if is_user_module(module):
            self.add_when_named(visit, parts.of_attributes(visit.trail, attributes(module)), "imported")

    def visit_class(self, visit: Visit, cls: type) -> None:
        if picklers.is_singleton(cls) or (visit.means in PICKLED and type(cls) in copyreg.dispatch_table):
            return  # a reducer for its metaclass decides how it goes
        if self.goes_by_name(visit, cls):
            return
        trail, module = visit.trail, module_name(cls)
        self.use_module(visit, module)
        if not is_users_own(cls):
            return
        means = visit.means if visit.means in PICKLED or is_from_notebook(cls) else "imported"
        # A base from a library calls the methods that a subclass overrides, such as `forward`.
        libraries = [base for base in cls.__mro__[1:-1] if not is_from_notebook(base)]
        for member in parts.members(trail, cls):
            name = str(member.key)
            if name.startswith("__") and name.endswith("__"):  # Python calls these without the code naming them
                is_called = _is_constructed(trail) if name in _CONSTRUCTORS else name not in _NOT_FOR_WORKERS
            else:
                is_called = any(name in vars(base) for base in libraries)
            if is_called:
                self.add(visit.to(member, means))
            else:
                self.add_when_named(visit, [member], means)
        for base in (*cls.__bases__, type(cls)):
            self.add(visit.to(trail.to(base, "hidden"), "carried" if means == "replayed" else means))

    def visit_method(self, visit: Visit, method: MethodType) -> None:
        function = method.__func__
        name = function.__name__ if type(function) is FunctionType else (own_name(function) or "").rpartition(".")[2]
        self.call([name])
        self.follow(visit, [visit.trail.to(method.__self__, "hidden")])
        goes_by_name = name and picklers.sends_method_by_name(self.route, visit.means)
        if goes_by_name and not picklers.has_method(method, name) and not inspection.method_goes_by_function(method):
            self.obstruct("method", visit, when_loading=True, detail=name)

    def visit_function(self, visit: Visit, function: FunctionType) -> None:
        if self.goes_by_name(visit, function):
            return
        trail = visit.trail
        if visit.means in PICKLED or is_from_notebook(function) or is_user_module(_home_of(function)):
            self.follow(visit, parts.of_function(trail, function))
        else:
            self.follow(visit, parts.wrapped_functions(trail))
        if visit.means in ("cloudpickle", "dill"):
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
            self.follow(visit, (trail.to(sys.modules[name], "name", name) for name in imported), "imported")
        if in_notebook:
            self.visit_notebook_globals(visit, function)
        elif in_user_module or visit.means in ("cloudpickle", "carried"):
            for name in filter(home.__contains__, global_use(code).names):
                step = trail.to(home[name], "name", name)
                self.add(visit.to(step, visit.means if visit.means in PICKLED else "imported"))
                if visit.used and visit.means not in PICKLED:
                    self.found.module_reads.setdefault((module, name), step)

    def visit_notebook_globals(self, visit: Visit, function: FunctionType) -> None:
        use, means, home = global_use(function.__code__), visit.means, function.__globals__
        if means == "dill" and self.route.start_method == "fork" and not picklers.dill_sends_globals():
            means = "inherited"
        carried = means in ("replayed", "carried")
        is_compiled = self.has_numba and visit.trail.parent is not None and compiled.describe(visit.trail.parent.obj)
        sent = inspection.reads_of(function) if carried else home
        for name in use.names:
            step = visit.trail.to(home.get(name, MISSING), "name", name)
            is_read = visit.used and name not in use.assigned_first
            if is_read and not visit.if_marked:
                self.found.reads.append(Read(name, step, means, function))
            if carried and is_read and name not in sent and _is_imported(step.obj):
                self.add(visit.to(step, "imported"))  # by a set-up cell, in each worker
            if name not in sent or means == "imported":
                continue
            if is_compiled and means != "inherited" and not compiled.describe(step.obj):
                self.check_overloads(visit.to(step, means))
            if carried:
                if is_read:
                    self.add(visit.to(step, "carried")._replace(carried_as=name))
            elif means == "dill" and home is notebook() and not picklers.dill_sends_globals():
                if is_read and not main_is_importable():
                    self.obstruct("left_behind", visit.to(step))
            else:
                self.add(visit.to(step, means)._replace(used=is_read))

    def check_overloads(self, visit: Visit) -> None:
        """A plain function that compiled code calls needs what was registered for it with `@overload`."""
        if self.route.start_method != "fork" and compiled.unmarked_problem(visit.trail.obj):
            for overload in filter(is_notebook_function, compiled.python_functions(visit.trail.obj)):
                self.obstruct("overload", visit.to(visit.trail.to(overload, "hidden")))

    def visit_compiled(self, visit: Visit) -> None:
        trail = visit.trail
        obj: Any = trail.obj
        definition = compiled.defining_object(obj)
        means = visit.means
        if means in PICKLED and self.any_portable and registry.is_portable(definition):
            self.found.has_portable, means = True, "replayed"
        elif means in PICKLED and (problem := compiled.unmarked_problem(obj)):
            refused = picklers.refuses(obj, "pickle" if means == "pickle" else "cloudpickle")
            if refused or self.route.start_method != "fork":
                self.obstruct("numba", visit, when_loading=not refused, detail=problem)
                visit, means = visit._replace(if_marked=True), "replayed"
            else:
                self.found.reads.append(Read(obj.__name__, trail, "inherited", None))
                means = "inherited"
        elif means in ("pickle", "dill"):
            means = "cloudpickle"  # numba pickles its functions with cloudpickle, whichever pickler asks
        if visit.used and not visit.if_marked and means != "imported":
            self.found.compiled.append(visit.to(trail, means))
        for function in compiled.python_functions(obj):
            is_library = not is_notebook_function(function)
            self.add(visit.to(trail.to(function, "hidden"), "imported" if is_library else means))
