"""What a name meant when a statement ran."""

from __future__ import annotations

import ast
import sys
from collections.abc import Collection
from typing import Any

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions.parts import ABSENT, is_code, own_variables
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.inputs import names_read_at_once
from nbsafe.notebook.in_place.changes import Changes
from nbsafe.notebook.in_place.contents import contents, is_notebook_class, is_unchangeable, look_up
from nbsafe.notebook.in_place.locating import Locator
from nbsafe.notebook.in_place.timeline import Step, Timeline
from nbsafe.snapshot.sending.origin import Origin

# Evaluating these again runs none of the notebook's code, and draws nothing.
_PLAIN_EXPRESSIONS = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.Set, ast.Dict),
    *(ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Load),
)


class Unknown(Exception):
    """What a statement saw is no longer known. The message goes on from "Its statement"."""


class Hindsight:
    def __init__(self, timeline: Timeline, locator: Locator, origin: Origin) -> None:
        self._timeline, self._locator, self.namespace = timeline, locator, origin.namespace
        self._changes = Changes(timeline, origin.namespace)

    def object_at(self, name: str, step: Step, made: object) -> Any:
        """What the name was bound to, whatever has happened inside that object since. ABSENT for a builtin."""
        if (function := self._changes.function_that_binds(name)) is not None:
            raise Unknown(f"read `{name}`, which the function in {function.place} assigns")
        present = self.namespace.get(name, ABSENT)
        binders = self._timeline.binders_of(name)
        before = [each for each in binders if each.index < step.earliest]
        after = [each for each in binders[len(before) :] if not self._repeats(each, before, name, step)]
        hidden = None if is_code(present) or present is ABSENT else self._timeline.hiding_code(step.earliest)
        if not after and not hidden:
            return present
        in_loop = [each for each in after if step.earliest < step.index and each.earliest <= step.index]
        found = ABSENT if in_loop else self._recover(name, before, step, made)
        if found is ABSENT and (before or in_loop or hidden or look_up([name], {}) is ABSENT):
            culprit = after[-1] if after else hidden
            assert culprit is not None
            raise Unknown(f"read `{name}`, which {culprit.place} {'has' if after else 'may have'} rebound since")
        return found

    def value_at(self, name: str, step: Step, made: object, attributes: Collection[str] = ()) -> Any:
        """The same, with the contents that it had. Of a module or class, only these attributes matter."""
        value = self.object_at(name, step, made)
        if value is ABSENT or is_unchangeable(value) or (callable(value) and compiled.describe(value)):
            return value
        if is_code(value):
            self._check_attributes(name, value, step, attributes)
        elif value is self.namespace.get(name, ABSENT) and (culprit := self._changer((name,), value, step)):
            before = [each for each in self._timeline.binders_of(name) if each.index < step.earliest]
            if (value := self._evaluate(name, before, step)) is ABSENT:
                raise Unknown(f"read `{name}`, which {culprit.place} may have changed since")
        return value

    def is_unchanged(self, name: str, since: Step, attributes: Collection[str]) -> bool:
        try:
            return self.value_at(name, since, None, attributes) is self.namespace.get(name, ABSENT)
        except Unknown:
            return False

    def _check_attributes(self, name: str, holder: object, step: Step, attributes: Collection[str]) -> None:
        for attribute in attributes:
            value = own_variables(holder).get(attribute, ABSENT)
            is_fixed = is_code(value) or is_unchangeable(value) or hasattr(type(value), "__get__")
            since = self._timeline.steps[step.earliest :]
            culprit = (
                self._changes.step_that_assigns((name, attribute), since)
                if is_fixed or not is_notebook_class(holder)
                else self._changer((name, attribute), value, step)
            )
            if culprit:
                raise Unknown(f"read `{name}.{attribute}`, which {culprit.place} may have changed since")

    def _changer(self, name: tuple[str, ...], value: object, step: Step) -> Step | None:
        if hasattr(type(value), "__next__"):  # merely reading an iterator uses it up
            return step
        return self._changes.step_that_changes(name, value, self._timeline.steps[step.earliest :], as_now=True)

    def _repeats(self, binder: Step, before: list[Step], name: str, step: Step) -> bool:
        """Running an import again, or a plain `def`, changes nothing that a statement could have seen."""
        if self._locator.redecorates(binder, self.namespace.get(name)):
            return True
        if not before or binder is step:
            return False
        if (source := _import_of(name, binder)) is not None:
            return source == _import_of(name, before[-1])
        is_plain = isinstance(binder.node, statements.FUNCTIONS) and not names_read_at_once([binder.node])
        return is_plain and before[-1].has_run_before(step) and ast.dump(binder.node) == ast.dump(before[-1].node)

    def _recover(self, name: str, before: list[Step], step: Step, made: object) -> Any:
        """The old object, if the definition still holds it, as a class holds its bases; or else an equal one."""
        if not before:
            return ABSENT
        if self._locator.is_definition(before[-1]):
            held = [each for each in contents(made) if each is not made and self._locator.may_be_definition(each)]
            old = [each for each in held if before[-1] in self._locator.runs_among(before, each)]
            old = [each for each in old if self._locator.is_own_work(before[-1], each)]
            return old[0] if len(old) == 1 else ABSENT
        if (source := _import_of(name, before[-1])) is not None and before[-1].has_run_before(step):
            module, attribute = source
            found = sys.modules.get(module, ABSENT)
            return own_variables(found).get(attribute, ABSENT) if attribute else found
        return self._evaluate(name, before, step)

    def _evaluate(self, name: str, before: list[Step], step: Step) -> Any:
        """The value of `name = [1, 2]` or `name = 2 * SIZE`, if nothing came between that and the step."""
        if (
            not before
            or not before[-1].has_run_before(step)
            or self._timeline.hiding_code(before[-1].index, step.index)
        ):
            return ABSENT
        binder = before[-1]
        expression = _assigned_to(name, binder.node)
        if expression is None or not all(isinstance(node, _PLAIN_EXPRESSIONS) for node in ast.walk(expression)):
            return ABSENT
        attributes = [node.attr for node in ast.walk(expression) if isinstance(node, ast.Attribute)]
        try:
            names = {each: self.value_at(each, binder, None, attributes) for each in names_read_at_once([expression])}
        except Unknown:
            return ABSENT
        names = {each: value for each, value in names.items() if value is not ABSENT}
        if not all(map(_is_inert, names.values())):
            return ABSENT
        try:
            value = eval(compile(ast.Expression(expression), binder.source.filename, "eval"), names)
        except Exception:
            return ABSENT
        if is_unchangeable(value):
            return value
        between = self._timeline.steps[binder.index + 1 : step.index]
        is_touched = self._changes.step_that_changes((name,), value, between, as_now=False)
        return ABSENT if is_touched or type(value) not in (list, tuple, set, dict) else value


def _is_inert(value: object) -> bool:
    """Whether operators on it run only a library's code."""
    if is_code(value):
        return not is_notebook_class(value)
    return is_unchangeable(value) and not any(map(is_notebook_class, contents(value)))


def _assigned_to(name: str, node: ast.stmt) -> ast.expr | None:
    if not isinstance(node, ast.Assign | ast.AnnAssign) or len(getattr(node, "targets", [None])) != 1:
        return None
    target = node.targets[0] if isinstance(node, ast.Assign) else node.target
    pairs = [(target, node.value)]
    if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple) and len(target.elts) == len(node.value.elts):
        pairs = list(zip(target.elts, node.value.elts, strict=True))
    return next((value for each, value in reversed(pairs) if getattr(each, "id", None) == name), None)


def _import_of(name: str, step: Step) -> tuple[str, str] | None:
    """The module, and the attribute of it if any, to which the statement binds the name."""
    node = step.node
    for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
        if (alias.asname or alias.name.partition(".")[0]) == name:
            if isinstance(node, ast.ImportFrom):
                return node.module or "", alias.name
            return alias.name if alias.asname else name, ""
    return None
