"""Words the obstacles that a walk found (NB101 to NB105)."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from types import FunctionType

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions import registry
from nbsafe.diagnostics.wording import listed, quoted, with_article
from nbsafe.guard import kinds, parts, picklers
from nbsafe.guard.code import global_use
from nbsafe.guard.fingerprints import fingerprint
from nbsafe.guard.marking import Unloadable, advice_to_mark, made_from, unloadable_problem
from nbsafe.guard.objects import (
    CONTAINERS,
    is_a,
    is_from_notebook,
    is_users_own,
    look_up,
    module_name,
    notebook,
    own_name,
)
from nbsafe.guard.problem import Case, Problem, cell_name
from nbsafe.guard.survey import Obstacle, Way
from nbsafe.guard.trail import Trail
from nbsafe.sending import inspection
from nbsafe.wire.route import Route

MOST_WORDED = 50


def problems(case: Case) -> Iterator[Problem]:
    unloadable: list[Unloadable] = []
    others: list[Problem] = []
    for obstacle in case.survey.obstacles[:MOST_WORDED]:
        if _is_harmless(case, obstacle):
            continue
        verdict = _judge(case, obstacle)
        if isinstance(verdict, Unloadable):
            unloadable.append(verdict)
        elif not obstacle.visit.if_marked:
            others.append(verdict)
    if any(not each.if_marked for each in unloadable):
        yield unloadable_problem(case, unloadable)
    yield from others


def by_name_only(route: Route) -> str:
    return f"{route.call} sends only its name, and workers do not have that cell"


def _is_harmless(case: Case, obstacle: Obstacle) -> bool:
    """A global of portable code that cannot travel does no harm if the worker has one of its own."""
    name, culprit = obstacle.visit.carried_as, obstacle.visit.trail.obj
    if obstacle.cause == "left_behind":
        return obstacle.visit.trail.key in case.pool.initializer_assigns
    if name is None:
        return False
    if any(name in global_use(function.__code__).assigned_first for function, _ in case.survey.functions):
        return True
    if name in case.pool.initializer_assigns or (
        name in case.pool.initializer_reads and picklers.travels_only_at_start(culprit)
    ):
        return obstacle.cause != "fork_lock"
    if case.route.start_method == "fork":
        workers = case.pool.oldest()
        if not workers or not workers.inherited or workers.inherited.get(name) == fingerprint(notebook().get(name)):
            return True
    is_beyond_cloudpickle = obstacle.cause == "unpicklable" and not picklers.travels_only_at_start(culprit)
    return is_beyond_cloudpickle and not picklers.is_handed_over(culprit) and not inspection.why_not_sendable(culprit)


def _judge(case: Case, obstacle: Obstacle) -> Unloadable | Problem:
    trail, obj = obstacle.visit.trail, obstacle.visit.trail.obj
    call = case.route.call
    if obstacle.cause != "notebook" and (known := _outermost_known(trail)) and known is not trail:
        return _unsendable(case, obstacle)
    match obstacle.cause:
        case "notebook":
            return _unloadable(case, obstacle, obj, by_name_only(case.route))
        case "left_behind":
            reader = trail.parent or trail
            reason = f"{call} sends it without `{trail.key}`, which it reads from the notebook"
            return _unloadable(case, obstacle._replace(visit=obstacle.visit.to(reader)), reader.obj, reason)
        case "overload":
            extended = case.namer.name(trail.parent.obj if trail.parent else obj)
            return _unloadable(case, obstacle, obj, f"compiled code needs it to call `{extended}`, and it is not sent")
        case "numba":
            definition = compiled.defining_object(obj)
            if is_from_notebook(definition) or any(map(is_from_notebook, compiled.python_functions(definition))):
                return _unloadable(case, obstacle, definition, obstacle.detail)
            return _numba_data(case, obstacle)
        case "superseded" if _can_mark_instead(case, obstacle):
            return _unloadable(case, obstacle, obj, by_name_only(case.route))
        case "superseded":
            return _superseded(case, trail, obj)
        case "method":
            return _misnamed_method(case, obstacle)
        case "nameless":
            return _nameless(case, obstacle)
        case "constructor" | "getattr" | "hash" if not _outermost_known(trail):
            return _not_rebuilt(case, obstacle)
    if owner := _owner_that_marking_frees(obstacle):
        held = (kinds.kind_of(obj) or kinds.unknown_kind(obj)).noun
        return _unloadable(case, obstacle, owner, f"{call} tries to copy all of it, and that includes {held}")
    return _unsendable(case, obstacle)


def _unloadable(case: Case, obstacle: Obstacle, definition: object, reason: str) -> Unloadable | Problem:
    newer = notebook().get(own_name(definition) or "")
    if newer is not definition and registry.is_portable(newer):
        return _superseded(case, obstacle.visit.trail, definition, obstacle.when_loading)
    return Unloadable(definition, obstacle.visit.trail, reason, obstacle.when_loading, obstacle.visit.if_marked)


def _can_mark_instead(case: Case, obstacle: Obstacle) -> bool:
    """Making the object again would only lead to NB101."""
    return module_name(obstacle.visit.trail.obj) == "__main__" and case.route.start_method != "fork"


def _owner_that_marking_frees(obstacle: Obstacle) -> object | None:
    """The definition that cloudpickle cannot copy only because of a part that a worker would make anew or never use."""
    visit = obstacle.visit
    if visit.way not in (Way.CLOUDPICKLE, Way.CARRIED):
        return None
    for part in visit.trail.upwards():
        holder = part.parent.obj if part.parent else None
        name = own_name(holder)
        if name and module_name(holder) == "__main__" and name.isidentifier() and look_up("__main__", name) is holder:
            is_global = part.step == "name" and notebook().get(str(part.key)) is part.obj
            is_machinery = (
                part is not visit.trail and type(part.obj) not in CONTAINERS and not is_from_notebook(part.obj)
            )
            return holder if not visit.used or (is_machinery and not is_global) else None
    return None


def _unsendable(case: Case, obstacle: Obstacle) -> Problem:
    culprit = obstacle.visit.trail
    known = _outermost_known(culprit)
    library_object = _library_object_around(known or culprit)
    blamed = library_object or known or culprit
    kind = kinds.kind_of(blamed.obj) or kinds.unknown_kind(blamed.obj)
    note, advice = kind.reason, kind.advice
    owner = next((step for step in blamed.upwards() if step.step not in ("item", "key", "hidden")), blamed)
    if owner.step == "attribute" and owner.parent and is_users_own(owner.parent.obj):
        advice = kind.advice_for_attribute or advice
    elif owner.step == "name" and kind.advice_for_global and notebook().get(str(owner.key)) is owner.obj:
        advice = kind.advice_for_global
        if obstacle.visit.way is not Way.CARRIED:
            advice += "; with a set-up cell, the task's cell needs `%%portable` too"
    if obstacle.cause == "fork_lock":
        note = "it was made for forked workers, and these workers are spawned"
        advice = 'make it from the same context as the workers, as in `multiprocessing.get_context("spawn").Lock()`'
    elif library_object:
        held = kinds.kind_of((known or culprit).obj) or kinds.unknown_kind(culprit.obj)
        note = f"it holds {held.noun}; {held.reason}"
    name = case.namer.parts(blamed)[-1]
    message = f"`{name}` is {kind.noun}, which cannot be sent to workers"
    subject = (kind.noun, re.sub(r"\[[\d…]+\]", "", name))
    path = case.namer.parts(known or culprit)
    return Problem("NB103", (subject,), message, path, (note,), advice, when_loading=obstacle.when_loading)


def _outermost_known(culprit: Trail) -> Trail | None:
    """The outermost known kind explains best: a queue, rather than the lock inside it."""
    for step in culprit.downwards():
        kind = kinds.kind_of(step.obj)
        if kind and (step is culprit or (kind is not kinds.MODULE and not is_users_own(step.obj))):
            return step
    return None


def _library_object_around(culprit: Trail) -> Trail | None:
    """Users cannot change a library's private attributes, so blame the object that has them."""
    found = None
    for step in culprit.upwards():
        if step.parent is None or step.step == "name" or is_users_own(step.parent.obj):
            break
        if step.step == "attribute" and str(step.key).startswith("_"):
            found = step.parent
    return found


def _numba_data(case: Case, obstacle: Obstacle) -> Problem:
    trail = obstacle.visit.trail
    path, noun = case.namer.parts(trail), with_article(compiled.describe(trail.obj) or "numba object")
    advice = "send its contents as a plain list, dict or array, and make it again inside the task"
    message = f"`{path[-1]}` is {noun}, which cannot be sent to workers"
    return Problem(
        "NB103", ((noun, path[-1]),), message, path, (obstacle.detail,), advice, when_loading=obstacle.when_loading
    )


def _nameless(case: Case, obstacle: Obstacle) -> Problem:
    trail, obj = obstacle.visit.trail, obstacle.visit.trail.obj
    path, name, variable = case.namer.parts(trail), obstacle.detail, case.namer.variable(obj)
    kind = "class" if is_a(obj, type) else "function"
    outer = name.partition(".<locals>")[0]
    if name.endswith("<lambda>"):
        what, why = f"the lambda `{variable}`" if variable else "a lambda", "a lambda has none"
    elif "<locals>" in name:
        what, why = f"the local {kind} `{case.namer.name(obj)}`", f"this one exists only inside `{outer}`"
    else:
        what, why = f"`{case.namer.name(obj)}`", f"this one's own name, `{name}`, does not lead to it"
    note = f"{case.route.call} sends a {kind} by its name, and {why}"
    place = case.log.place_of_code(obj.__code__) if type(obj) is FunctionType else None
    if "<locals>" in name and module_name(obj) == "__main__":
        place = place or case.log.binding_of(outer.partition(".")[0])
    place = place or (case.log.binding_of(variable) if variable else None)
    if place is None or place.cell.is_portable or not (kind == "class" or type(obj) is FunctionType):
        advice = f"define it with `{'class' if kind == 'class' else 'def'}` at the top level of a `%%portable` cell"
        if kind != "class" and type(obj) is not FunctionType:  # such as what `np.frompyfunc` gives
            advice = "make it inside the task"
        return Problem("NB102", (name,), f"{case.route.call} cannot send {what}", path, (note,), advice)
    places = {case.namer.name(obj): place}
    remake = made_from(case, [trail], [obj], places.values())
    advice = advice_to_mark(case, places.values(), remake)
    message = f"{case.route.call} cannot send {what}"
    return Problem("NB102", (name,), message, path, (note,), advice, places, marking_fixes=True, remake=remake)


def _misnamed_method(case: Case, obstacle: Obstacle) -> Problem:
    trail, name = obstacle.visit.trail, obstacle.detail
    message = f"{case.route.call} cannot send the method `{name}`"
    note = f"a method is sent by its name, and the object has nothing called `{name}`"
    advice = "give it a name with one leading underscore instead of two"
    if not name.startswith("__"):
        advice = "define it with `def` in the class, and put `@functools.wraps` on the wrapper in any decorator it has"
    return Problem("NB102", (name,), message, [*case.namer.parts(trail), name], (note,), advice, when_loading=True)


def _superseded(case: Case, trail: Trail, definition: object, when_loading: bool = False) -> Problem:
    name = own_name(definition) or case.namer.name(definition)
    in_notebook = module_name(definition) == "__main__" or name in notebook()
    place = case.log.binding_of(name.partition(".")[0]) if in_notebook else None
    holders = [variable for step in trail.upwards() if (variable := case.namer.variable(step.obj))]
    note = f"`{name}` was defined again{f' in {cell_name(place)}' if place else ''}, and its name now means the new one"
    if holders:
        message = f"`{holders[0]}` comes from an older definition of `{name}`"
        advice = f"make {quoted(holders)} again{_by_running(case, holders)}"
    else:
        message = f"an object comes from an older definition of `{name}`"
        advice = "run the code that makes the object again"
    path = case.namer.parts(trail)
    return Problem(
        "NB104", (name,), message, path, (note,), advice, {name: place} if place else {}, when_loading=when_loading
    )


def _by_running(case: Case, names: Iterable[str]) -> str:
    cells = [cell_name(place, "") for name in names if (place := case.log.binding_of(name))]
    return f", by running {listed(cells)}" if cells and all(cells) else ""


def _not_rebuilt(case: Case, obstacle: Obstacle) -> Problem:
    trail, method = obstacle.visit.trail, obstacle.detail
    name = type(trail.obj).__name__
    if obstacle.cause == "hash":
        note = f"it is inside a set or dict of its own, so a worker calls `{name}.__hash__` before it is filled in"
        advice = "hold those objects in a list instead, or hold their names in place of the objects"
    elif obstacle.cause == "getattr":
        note = f"a worker starts from an empty `{name}`, and `{name}.__getattr__` fails on that"
        advice = 'begin `__getattr__` with `if name.startswith("__"): raise AttributeError(name)`'
    elif method == "__new__":
        note = f"`{name}.__new__` needs arguments that are not sent with the object"
        advice = f"give `{name}` a `__getnewargs__` method that returns a tuple of the arguments of `__new__`"
    elif not is_a(trail.obj, BaseException):
        note = f"`{name}.__init__` takes other arguments than those that are sent with the object"
        advice = "give each argument of `__init__` a default, and add `*args` after them"
    else:
        note = f"`{name}.__init__` takes other arguments than it gives to `Exception`"
        advice = (
            f"give `{name}` a `__reduce__` method that returns `type(self)` and a tuple of the arguments of `__init__`"
        )
    if not is_users_own(trail.obj):
        advice = kinds.unknown_kind(trail.obj).advice
    message = f"workers cannot rebuild {with_article(f'`{name}`')} object"
    when_loading = obstacle.visit.way is not Way.CARRIED  # there it becomes a stand-in, which fails only the task
    return Problem("NB105", (name,), message, case.namer.parts(trail), (note,), advice, when_loading=when_loading)


def too_deep(case: Case) -> Problem:
    """For a library whose pickler ran out of stack."""
    roots = [Trail(obj, "root", label) for label, obj in case.objects.items()]
    arguments = [part for root in roots if type(root.obj) in CONTAINERS for part in parts.of_container(root, 20)]
    culprit = next((each for each in [*arguments, *roots] if picklers.refuses(each.obj, "cloudpickle")), roots[0])
    path = case.namer.parts(culprit)
    return Problem(
        "NB103",
        ("too deep",),
        f"`{path[-1]}` is nested too deeply to be sent to workers",
        path,
        ("pickle follows each link in a chain of objects, and gives up after a few hundred",),
        "keep the items in a list, and link them by their positions in it",
    )
