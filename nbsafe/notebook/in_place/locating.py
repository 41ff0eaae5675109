"""Which statement made an object."""

from __future__ import annotations

import ast
import gc
from types import FunctionType
from typing import Any

from nbsafe.definitions.parts import is_importable, is_notebook_function, own_variables
from nbsafe.definitions.source import statements
from nbsafe.notebook.in_place.contents import functions_in, is_function_or_class, is_notebook_class
from nbsafe.notebook.in_place.timeline import Step, Timeline, code_place
from nbsafe.notebook.recording import makers
from nbsafe.snapshot.sending.origin import Origin


class Locator:
    def __init__(self, timeline: Timeline, origin: Origin) -> None:
        self._timeline, self._origin = timeline, origin
        self._names: dict[int, list[str]] = {}  # by the id of their value: those that a definition has ever bound
        for name, value in list(origin.namespace.items()):
            binders = timeline.binders_of(name)
            if any(map(self.is_definition, binders if callable(value) else binders[-1:])):
                self._names.setdefault(id(value), []).append(name)

    def is_definition(self, step: Step) -> bool:
        kind = statements.kind_of(step.node)
        if kind == "assignment":
            return makers.may_make(step.node, self._origin) and makers.is_maker_call(step.node, self._origin)
        return kind in ("function", "class", "alias")

    def has_its_name(self, obj: object) -> bool:
        """Whether a name that some definition has bound means it now."""
        return id(obj) in self._names

    def may_be_definition(self, obj: object) -> bool:
        return self.has_its_name(obj) or is_notebook_function(obj) or is_notebook_class(obj)

    def runs_that_made(self, obj: object) -> list[Step]:
        """The runs of one statement, of which one made `obj`. Empty if no statement can be shown to have made it."""
        if is_function_or_class(obj) and is_importable(obj):
            return []
        for name in self._names.get(id(obj), ()):
            if runs := self.runs_among(self._timeline.binders_of(name), obj):
                return runs
        return self._by_code(obj)

    def runs_among(self, binders: list[Step], obj: object) -> list[Step]:
        """The same, for the object that a name held after these steps had bound it."""
        possible: list[Step] = []
        for step in reversed(binders):
            if self.redecorates(step, obj):
                continue
            possible.insert(0, step)
            if step.has_surely_run and not step.is_heading:
                break
        codes = [function.__code__ for function in functions_in(obj)]
        fitting = [step for step in possible if self.is_definition(step) and _may_have_made(step, obj)]
        if proven := [step for step in fitting if any(map(step.holds, codes))]:
            has_rival = any(not self.is_definition(step) for step in possible[possible.index(proven[0]) :])
            return [] if has_rival and not _is_plainly(proven[0], obj) else _of_one_statement(proven)
        others = [step for step in possible if step not in fitting and not isinstance(step.node, ast.ImportFrom)]
        if not fitting or self._timeline.hiding_code(fitting[0].index) or not all(map(self.is_definition, others)):
            return []
        return _of_one_statement(fitting)

    def is_own_work(self, step: Step, obj: object) -> bool:
        """Whether the object itself shows that this statement made it."""
        if isinstance(step.node, statements.FUNCTIONS) and step.node.decorator_list:
            return any(_is_function_of(step, each) for each in functions_in(obj))
        return _is_plainly(step, obj)

    def redecorates(self, step: Step, obj: object) -> bool:
        """As `Point = dataclass(Point)` does: the class stays the object that its own statement made."""
        call = getattr(step.node, "value", None)
        if not (is_notebook_class(obj) and isinstance(call, ast.Call) and len(call.args) == 1):
            return False
        name = getattr(call.args[0], "id", None)
        if name != obj.__name__ or step.binds - {name} or not makers.is_maker_call(step.node, self._origin):  # type: ignore[attr-defined]
            return False
        return not makers.uses_numba(step.node, self._origin)

    def owner_of(self, part: Any) -> object | None:
        """The definition that a method, a nested class or a decorated function belongs to."""
        if is_notebook_class(part):
            outer = self._origin.namespace.get(part.__qualname__.partition(".")[0])
            return outer if outer is not part and is_notebook_class(outer) else None
        for step in self._timeline.steps_holding(part.__code__) if is_notebook_function(part) else ():
            outer = self._origin.namespace.get(statements.name_of(step.node))
            if outer is not part and id(outer) in self._names and any(part is each for each in functions_in(outer)):
                return outer
        return None

    def function_made_by(self, step: Step) -> FunctionType | None:
        """For a statement whose name has since been taken, as `_` usually is. None unless exactly one is alive."""
        if not isinstance(step.node, statements.FUNCTIONS):
            return None
        found = [each for each in gc.get_referrers(self._origin.namespace) if _is_function_of(step, each)]
        return found[0] if len(found) == 1 else None

    def _by_code(self, obj: Any) -> list[Step]:
        """For an object that has lost its name. A decorated function cannot be told from a later wrapper around it."""
        codes = [function.__code__ for function in functions_in(obj)] if self.may_be_definition(obj) else []
        steps = {step for code in codes for step in self._timeline.steps_holding(code)}
        return _of_one_statement(sorted((step for step in steps if _is_plainly(step, obj)), key=lambda s: s.index))


def _is_function_of(step: Step, obj: object) -> bool:
    if type(obj) is not FunctionType or not isinstance(step.node, statements.FUNCTIONS):
        return False
    return step.holds(obj.__code__) and code_place(step.node) == (obj.__code__.co_name, obj.__code__.co_firstlineno)


def _is_plainly(step: Step, obj: Any) -> bool:
    """Whether `obj` is the very function or class that the statement's body compiled to."""
    if isinstance(step.node, ast.ClassDef):
        first_line = own_variables(obj).get("__firstlineno__", step.first_line)
        return is_notebook_class(obj) and obj.__qualname__ == step.node.name and first_line == step.first_line
    return not statements.appliers_of(step.node) and _is_function_of(step, obj)


def _may_have_made(step: Step, obj: object) -> bool:
    if isinstance(step.node, statements.SCOPES) and not step.node.decorator_list:
        return _is_plainly(step, obj) or (isinstance(step.node, ast.ClassDef) and bool(step.node.keywords))
    return statements.kind_of(step.node) in ("alias", "assignment") or callable(obj) or hasattr(type(obj), "__get__")


def _of_one_statement(steps: list[Step]) -> list[Step]:
    return steps if len({step.text for step in steps}) == 1 else []
