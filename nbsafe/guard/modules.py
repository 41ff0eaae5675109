"""Modules that workers will see differently from the kernel (NB302, NB303)."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from nbsafe.guard.code import MUTATORS
from nbsafe.guard.fingerprints import fingerprint
from nbsafe.guard.marking import advice_for_setup
from nbsafe.guard.objects import MISSING, attributes, is_a, is_user_module, notebook
from nbsafe.guard.pools import ModuleVersion
from nbsafe.guard.problem import Case, Problem, line_name
from nbsafe.guard.sources import Cell, CellLog, Place, outside_functions
from nbsafe.guard.trail import Trail
from nbsafe.transport import inspection

# Workers are given the kernel's `sys.path` and `os.environ`.
_PASSED_ON = frozenset({"sys", "os", "builtins", "__main__"})
_MAY_ASSIGN = re.compile(rf"\.\w+(?:\[.*\])?\s*(?::.*|[-+*/|]*)=(?!=)|\.(?:{'|'.join(MUTATORS)})\(|setattr\(")


def reloaded(case: Case) -> Iterator[Problem]:
    if case.departure.pool is None:
        return
    workers = case.pool.oldest()
    if workers is None and case.departure.start_method == "cluster":  # its workers were there before the first call
        case.pool.add_worker(None, None)
        workers = case.pool.oldest()
    for name, trail in case.survey.modules.items():
        if not is_user_module(module := sys.modules.get(name)):
            continue
        version = case.pool.latest_modules[name] = ModuleVersion(module)
        for group in case.pool.groups:
            group.modules.setdefault(name, version)
        if workers and version.was_edited_since(workers.modules[name]):
            note = "the kernel has its new code, but the workers that this call uses again still have the old"
            message = f"workers have an older version of the module `{name}`"
            yield Problem("NB302", (name,), message, _path_to(case, trail, name), (note,), _restart_advice(case))


def _path_to(case: Case, trail: Trail, module: str) -> list[str]:
    path = case.namer.parts(trail)
    return path if path[-1] == module else [*path, module]


def _restart_advice(case: Case) -> str:
    if case.departure.start_method == "cluster":
        return "restart the workers with `client.restart()`"
    if case.departure.call.startswith(("joblib", "loky")) and case.departure.start_method == "spawn":
        return "stop the old workers with `from joblib.externals import loky; loky.get_reusable_executor().shutdown()`"
    return "make a new pool"


class Assignment(NamedTuple):
    """A statement that may change something in a module: `settings.RATE = 2`, `settings.PATHS["raw"] = ...`."""

    names: tuple[str, ...]  # ("settings", "RATE")
    in_place: bool
    line: int
    is_certain: bool  # not under an `if`, in a loop or in a function


class Target(NamedTuple):
    module: str
    attribute: str

    def value(self) -> object:
        return attributes(sys.modules.get(self.module)).get(self.attribute, MISSING)


def _dotted(node: ast.expr) -> tuple[tuple[str, ...], bool]:
    """The names in `a.b.c[...]`, and whether there was a subscript."""
    match node:
        case ast.Name(id=name):
            return (name,), False
        case ast.Attribute(value=inner, attr=name):
            names, subscripted = _dotted(inner)
            return (names if subscripted or not names else (*names, name)), subscripted
        case ast.Subscript(value=inner):
            return _dotted(inner)[0], True
    return (), False


def _assignments_in(tree: ast.Module) -> list[Assignment]:
    found = []
    for statement in tree.body:
        is_certain = not hasattr(statement, "body") or isinstance(statement, ast.With)
        for node in ast.walk(statement):
            match node:
                case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                    names, in_place = _dotted(node)
                case ast.Expr(value=ast.Call(func=ast.Attribute(value=receiver, attr=method))) if method in MUTATORS:
                    names, in_place = _dotted(receiver)[0], True
                case ast.Call(func=ast.Name(id="setattr"), args=[owner, ast.Constant(value=str(name)), _]):
                    names, in_place = (*_dotted(owner)[0], name), False
                case _:
                    continue
            if len(names) > 1:
                found.append(Assignment(names, in_place, node.lineno, is_certain))
    return found


@functools.lru_cache(maxsize=10_000)
def _assignments(cell: Cell) -> list[Assignment]:
    return _assignments_in(cell.tree) if _MAY_ASSIGN.search(cell.raw) else []


def _target(assignment: Assignment) -> Target | None:
    first, *rest = assignment.names
    module = notebook().get(first)
    while len(rest) > 1 and is_a(attributes(module).get(rest[0]), ModuleType):
        module = attributes(module)[rest.pop(0)]
    if not is_a(module, ModuleType) or module.__name__ in _PASSED_ON:
        return None
    is_deep = assignment.in_place or len(rest) > 1  # in a library, that is how options are set
    return Target(module.__name__, rest[0]) if is_user_module(module) or not is_deep else None


def _targets(log: CellLog) -> Iterator[tuple[Target, Assignment, Place]]:
    for cell in list(log.cells):
        for assignment in _assignments(cell):
            if target := _target(assignment):
                yield target, assignment, Place(cell, assignment.line)


def assigned_state(log: CellLog) -> dict[object, int]:
    return {target: fingerprint(target.value()) for target in {target for target, _, _ in _targets(log)}}


def assigned(case: Case) -> Iterator[Problem]:
    if not any(name not in _PASSED_ON for name in case.survey.modules):
        return
    latest = {
        target: (assignment, place)
        for target, assignment, place in _targets(case.log)
        if case.has_run(place) and _trail_to(case, target)
    }
    for target, (assignment, place) in latest.items():
        trail = _trail_to(case, target)
        if trail and _workers_differ(case, target, assignment) and not _workers_assign(case, target):
            name = f"{target.module}.{target.attribute}"
            forked = case.departure.start_method == "fork"
            why = "after this pool started" if forked else f"but each worker imports `{target.module}` for itself"
            path = _path_to(case, trail, target.module)
            yield Problem(
                "NB303",
                (name,),
                f"workers will not see the change to `{name}`",
                [*(part for part in path[:-1] if part != target.attribute), name],
                (f"it was changed in {line_name(place)}, {why}",),
                "make a new pool" if forked else advice_for_setup(case),
                {name: place},
            )


def _trail_to(case: Case, target: Target) -> Trail | None:
    if target in case.survey.module_reads:
        return case.survey.module_reads[target]
    if target.attribute not in case.survey.names:
        return None
    reached = (trail for name, trail in case.survey.modules.items() if f"{target.module}.".startswith(f"{name}."))
    return next(reached, None)


def _workers_differ(case: Case, target: Target, assignment: Assignment) -> bool:
    if (value := target.value()) is MISSING:
        return False
    if case.departure.start_method == "fork":
        workers = case.pool.oldest()
        return bool(workers and workers.inherited and workers.inherited.get(target) != fingerprint(value))
    original = _literal_in_source(target)
    return assignment.is_certain if original is MISSING else fingerprint(original) != fingerprint(value)


def _literal_in_source(target: Target) -> object:
    """What a fresh import would give, where the module's source says so plainly."""
    file = attributes(sys.modules.get(target.module)).get("__file__") or ""
    linecache.checkcache(file)
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
        stores = [
            node for node in outside_functions(tree) if isinstance(node, ast.Name) and node.id == target.attribute
        ]
        for statement in tree.body:
            match statement:
                case ast.Assign(targets=[name], value=value) | ast.AnnAssign(target=name, value=ast.expr() as value):
                    if [name] == stores:
                        return ast.literal_eval(value)
    except (SyntaxError, ValueError, TypeError):
        pass
    return MISSING


def _workers_assign(case: Case, target: Target) -> bool:
    """Whether a set-up cell, the initializer or the task itself makes the change too."""
    if target.attribute in case.pool.initializer_mentions:
        return True
    for function, _ in case.survey.functions:
        place = case.log.place_of_code(function.__code__)
        lines = {line for _, _, line in function.__code__.co_lines() if line}
        span = range(place.line, place.line + max(lines) - function.__code__.co_firstlineno + 1) if place else ()
        if place and any(each.line in span and _target(each) == target for each in _assignments(place.cell)):
            return True
    setups = inspection.setup_sources() if case.survey.has_portable else []
    return any(re.search(rf"[.'\"]{re.escape(target.attribute)}\b", source) for source in setups)
