"""Everything that must be added for some objects to work in workers, or else why that cannot be. Changes nothing."""

from __future__ import annotations
import __future__

import ast
import functools
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT, is_importable, is_notebook_function, own_variables
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.definitions.source.inputs import names_in_annotations
from nbsafe.notebook.in_place.alterations import Alterations, assignments_in
from nbsafe.notebook.in_place.contents import (
    contents,
    functions_in,
    is_function_or_class,
    is_notebook_class,
    look_up,
    package_of,
)
from nbsafe.notebook.in_place.expressions import Expressions
from nbsafe.notebook.in_place.hindsight import Hindsight, Unknown
from nbsafe.notebook.in_place.locating import Locator
from nbsafe.notebook.in_place.reads import Reads
from nbsafe.notebook.in_place.timeline import Step, Timeline
from nbsafe.notebook.recording import registrars
from nbsafe.snapshot.sending.inspection import why_not_sendable
from nbsafe.snapshot.sending.origin import Origin

_LATE_ANNOTATIONS = __future__.annotations.compiler_flag
_LITERALS = (int, float, str, bytes, tuple, list, dict)


class Addition(NamedTuple):
    """A statement, the object that it made, and what it saw."""

    step: Step
    made: object
    names: dict[str, object]
    sites: dict[int, object]
    alterations: Alterations
    flags: int

    @property
    def name(self) -> str:
        return statements.name_of(self.step.node)


class Refusal(Exception):
    def __init__(self, step: Step, made: object, reason: str) -> None:
        super().__init__(reason)
        self.step, self.made, self.reason = step, made, reason


class NoStatement(Exception):
    def __init__(self, made: object) -> None:
        super().__init__()
        self.made = made


class Plan:
    def __init__(self, roots: list[object], timeline: Timeline, origin: Origin) -> None:
        self.additions: list[Addition] = []
        self.by_value: list[FunctionType] = []  # lambdas, and functions that other functions made
        self.classes_by_value: list[type] = []
        self.unmarked: list[Step] = []  # the statements whose cells need the marker
        self._timeline, self._origin, self._namespace = timeline, origin, origin.namespace
        self._locator = Locator(timeline, origin)
        self._hindsight = Hindsight(timeline, self._locator, origin)
        self._assignments = assignments_in(timeline, origin.namespace)
        self._met: dict[int, object] = {}
        self._attributes: set[str] = set()  # that the code met so far uses
        self._packages: set[str] = set()
        self._pending: list[object] = []
        self._follow(roots)
        self._required = set(map(id, self._pending))  # what the library's own pickler will meet
        self._considered: set[Step] = set()
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop(0))
            self._add_registrations()
        self.additions.sort(key=lambda each: (each.step.index, self._namespace.get(each.name) is each.made))

    def holds_code(self, value: object) -> bool:
        """Whether it is, or holds, something of the notebook's that pickle cannot send as plain data."""
        return any(map(self._is_code, contents(value, self._is_code)))

    def _follow(self, values: Iterable[object]) -> None:
        """Queues the definitions among the values, and those that the others hold."""
        for value in values:
            if id(value) not in self._met:
                self._packages.add(package_of(value))
                self._met[id(value)] = value
                if self._is_code(value):
                    self._pending.append(value)
                else:
                    self._look_inside(value)

    def _look_inside(self, holder: object) -> None:
        for each in contents(holder, self._is_code):
            if self._is_code(each) and id(each) not in self._met:
                self._met[id(each)] = each
                self._pending.append(each)

    def _is_code(self, obj: object) -> bool:
        if self._locator.has_its_name(obj) or registry.is_portable(obj):
            return True
        if not callable(obj):  # a jitclass's instance leads to its class in any case
            return False
        return self._locator.may_be_definition(obj) or bool(compiled.describe(obj)) or _is_wrapper(obj)

    def _visit(self, obj: Any) -> None:
        self._look_inside(obj)
        if is_notebook_function(obj):
            usage = usage_of(obj.__code__)
            self._attributes |= usage.attributes
            self._follow_names(usage.reads)
        if (found := registry.locate(obj)) is not None:  # perhaps by an earlier `%portable add`
            steps = self._timeline.binders_of(found[0].name)
            self._note_cell(
                [step for step in steps if step.first_line == found[0].recipe.line and step.text == found[0].source]
            )
        elif id(obj) in self._copied_classes:
            self.classes_by_value.append(obj)
            self._note_cell(self._locator.runs_that_made(obj))
        elif runs := self._locator.runs_that_made(obj):
            self._add_if_it_matters(runs, obj)
        elif (owner := self._locator.owner_of(obj)) is not None:
            self._required.update([id(owner)] if id(obj) in self._required else [])
            self._follow([owner])
        elif id(obj) in self._required and _needs_a_statement(obj):
            raise NoStatement(obj)
        elif is_notebook_function(obj):
            self.by_value.append(obj)
            self._note_cell(self._timeline.steps_holding(obj.__code__))

    @functools.cached_property
    def _copied_classes(self) -> set[int]:
        """Unmarked classes that portable ones were built on. Workers have built on a copy, so they must keep to it."""
        records = filter(None, (each.record for each in self._origin.definitions.values()))
        held = [each.get() for record in records for each in record.inputs.values() if each.holds_classes]
        found = contents(held, registry.is_portable)
        return {id(each) for each in found if is_notebook_class(each) and not compiled.describe(each)}

    def _note_cell(self, runs: list[Step]) -> None:
        if runs and not runs[-1].source.cell.portable and runs[-1] not in self.unmarked:
            self.unmarked.append(runs[-1])

    def _follow_names(self, names: Iterable[str]) -> None:
        wanted = [name for name in names if name in self._namespace and not self._origin.is_own_in_workers(name)]
        self._follow([self._namespace[name] for name in wanted if name not in self._origin.shell_values])

    def _add_if_it_matters(self, runs: list[Step], obj: object) -> None:
        """What only another definition needs can still go by value, unless numba would compile it anew."""
        try:
            self._add(runs, obj)
        except Refusal:
            if id(obj) in self._required or compiled.describe(obj) or why_not_sendable(obj) is not None:
                raise

    def _add(self, runs: list[Step], made: object) -> None:
        """If the cell ran several times and any run may have made the object, they must all have seen the same."""
        try:
            readings = [self._addition(step, made) for step in runs]
            for other in readings[:-1]:
                for name, value in other.names.items():
                    if not _is_same(value, readings[-1].names.get(name, ABSENT)):
                        raise Unknown(f"ran more than once, and `{name}` was not the same each time")
        except Unknown as unknown:
            raise Refusal(runs[-1], made, str(unknown)) from None
        addition = readings[-1]
        self.additions.append(addition)
        self._note_cell(runs)
        self._follow(addition.names.values())
        self._follow_names(names_in_annotations(addition.step.node))

    def _addition(self, step: Step, made: object) -> Addition:
        assigned = {each.attribute for each in self._assignments if each.may_alter(made, step)}
        expressions = Expressions(step, made, self._namespace, assigned)
        flags = _flags_of(step, made)
        reads = Reads(step, made, expressions, self._timeline, self._hindsight, late_annotations=bool(flags))
        self._check_compiled_code(step, made)
        is_older = self._locator.redecorates(step, made)  # its own statement accounts for it
        alterations = Alterations(step, None if is_older else made, expressions.bodies, reads.codes, self._assignments)
        return Addition(step, made, reads.values, expressions.held, alterations, flags)

    def _check_compiled_code(self, step: Step, made: object) -> None:
        """numba freezes the globals that it compiles in. Once nbsafe is loaded, it sees which values those were."""
        if not compiled.describe(made):
            if type(made).__name__ == "ufunc":
                raise Unknown("was compiled before nbsafe was loaded, and numba has kept no source for it")
            return
        for name in compiled.frozen_changes(made):
            raise Unknown(f"was compiled with a value of `{name}` that has changed since")
        if step.source.is_watched or getattr(made, "signatures", None) == []:
            return
        for function in compiled.python_functions(made):
            usage = usage_of(function.__code__)
            for name in set(usage.reads) - step.binds:
                binders = self._timeline.binders_of(name)
                is_late = binders and binders[0].index > step.index  # it cannot have been compiled before that
                since = (
                    self._timeline.steps[min(binders[0].index + 1, len(self._timeline.steps) - 1)] if is_late else step
                )
                if not self._hindsight.is_unchanged(name, since, usage.attributes):
                    raise Unknown(f"may have been compiled with a value of `{name}` that has changed since")

    def _add_registrations(self) -> None:
        """Nothing names a statement such as `@overload(f)` or `Shape.register(Square)`, but workers need it."""
        for step in self._registrations:
            if step not in self._considered and self._concerns_the_plan(step):
                self._considered.add(step)
                made = self._made_by_registration(step)
                if made is not ABSENT and not any(each.step is step for each in self.additions):
                    self._add([step], made)
                    self._met[id(made)] = made
                    self._look_inside(made)
                    self._follow_names(usage_of(made.__code__).reads if isinstance(made, FunctionType) else ())

    @functools.cached_property
    def _registrations(self) -> list[Step]:
        """The last run of each, from cells that did not record them."""
        found = {}
        for step in self._timeline.steps:
            if statements.kind_of(step.node) and not step.source.cell.portable and self._registers(step):
                found[step.text] = step
        recorded = {each.source for each in self._origin.definitions.values()}
        return [step for text, step in found.items() if text not in recorded]

    def _registers(self, step: Step) -> bool:
        node, is_call = step.node, statements.callee_of(step.node) is not None
        if is_call and any(self._locator.redecorates(step, self._namespace.get(name)) for name in _named_in(node)):
            return True
        for name in filter(None, map(statements.dotted_name, statements.appliers_of(node))):
            is_dispatch = "dispatch" in own_variables(self._namespace.get(name[0]))  # its table travels as it is
            if not is_dispatch and registrars.is_registering(name, self._origin, is_call=is_call):
                return True
        return False

    def _concerns_the_plan(self, step: Step) -> bool:
        planned = {id(each.made): each.step for each in self.additions}
        for name in _named_in(step.node):
            value = self._namespace.get(name)
            is_rebound = any(each.index > step.index for each in self._timeline.binders_of(name))
            if not is_rebound and (id(value) in planned or (id(value) in self._met and registry.is_portable(value))):
                return True
        if statements.callee_of(step.node) is not None:
            return False
        if any(self._is_code(self._namespace.get(name)) for name in _named_in(step.node)):
            return False
        appliers = statements.appliers_of(step.node)
        texts = {node.value for each in appliers for node in ast.walk(each) if isinstance(node, ast.Constant)}
        names = filter(None, map(statements.dotted_name, appliers))
        packages = {package_of(look_up(name[:1], self._namespace)) for name in names}
        return not self._attributes.isdisjoint(texts) or not self._packages.isdisjoint(packages)

    def _made_by_registration(self, step: Step) -> object:
        name = statements.name_of(step.node)
        if not name:
            return None
        value = self._namespace.get(name, ABSENT)
        if step in self._locator.runs_that_made(value) or self._locator.redecorates(step, value):
            return value
        return self._locator.function_made_by(step) or ABSENT


def _needs_a_statement(obj: object) -> bool:
    """Most objects that no statement made can go by value, but not a wrapper that pickles as its name."""
    if compiled.describe(obj) or is_function_or_class(obj):
        return False
    return _is_wrapper(obj) and why_not_sendable(obj) is not None


def _is_wrapper(obj: object) -> bool:
    return "__wrapped__" in own_variables(obj) and not is_importable(obj)


def _named_in(statement: ast.stmt) -> Iterator[str]:
    """The names in its decorators, or in the call that it makes."""
    nodes = (node for applier in statements.appliers_of(statement) for node in ast.walk(applier))
    return (node.id for node in nodes if isinstance(node, ast.Name))


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in _LITERALS and repr(first) == repr(second))


def _flags_of(step: Step, made: object) -> int:
    """Whether `from __future__ import annotations` was in force, as the object shows."""
    for function in functions_in(made):
        if step.holds(function.__code__):
            return function.__code__.co_flags & _LATE_ANNOTATIONS
    kept = own_variables(made).get("__annotations__", {}) if is_notebook_class(made) else {}
    for member in getattr(step.node, "body", ()):
        if isinstance(member, ast.AnnAssign) and not isinstance(member.annotation, ast.Constant):
            annotation = kept.get(statements.name_of(member))
            return _LATE_ANNOTATIONS * (type(annotation).__name__ in ("str", "ForwardRef"))
    return 0
