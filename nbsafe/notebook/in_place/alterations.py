"""What has been done to a function or class since its statement ran, which running that again would not repeat."""

from __future__ import annotations

import ast
import enum
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple

from nbsafe.definitions import parts
from nbsafe.definitions.parts import ABSENT, is_notebook_function, own_variables
from nbsafe.definitions.source import statements
from nbsafe.notebook.in_place.contents import look_up
from nbsafe.notebook.in_place.expressions import ClassBody
from nbsafe.notebook.in_place.timeline import Step, Timeline
from nbsafe.snapshot.records import Step as SlotName

_ANY = "*"
_BOOKKEEPING = frozenset({"_abc_impl", "_is_protocol", "_is_runtime_protocol"})


class Assignment(NamedTuple):
    """As in `target.attribute = ...`, `del target.attribute` or `setattr(target, ...)`."""

    attribute: str
    target: object  # ABSENT if it may be any object
    step: Step
    is_in_function: bool

    def may_alter(self, part: object, made_by: Step) -> bool:
        is_later = self.is_in_function or self.step.index > made_by.earliest
        return is_later and (self.target is ABSENT or self.target is part)


def assignments_in(timeline: Timeline, namespace: Mapping[str, object]) -> list[Assignment]:
    found = []
    for step in timeline.steps:
        for attribute, target, is_in_function in _assignments(step.parts, False, None):
            name = statements.dotted_name(target)
            is_spelled = all(isinstance(node, ast.Name | ast.Attribute | ast.Load) for node in ast.walk(target))
            is_settled = name and all(each.index < step.earliest for each in timeline.binders_of(name[0]))
            holder = look_up(name, namespace) if name and is_spelled and is_settled and not is_in_function else ABSENT
            holder = holder.__func__ if isinstance(holder, staticmethod | classmethod) else holder
            found.append(Assignment(attribute, holder, step, is_in_function))
    return found


def _assignments(nodes: Any, is_in_function: bool, instance: str | None) -> Iterator[tuple[str, ast.expr, bool]]:
    """Leaves out what methods do to their own instance."""
    for node in nodes:
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            if getattr(node.value, "id", "") != instance:
                yield node.attr, node.value, is_in_function
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("setattr", "delattr") and node.args[1:]:
            target, name = node.args[:2]
            if getattr(target, "id", "") != instance:
                yield str(name.value) if isinstance(name, ast.Constant) else _ANY, target, is_in_function
        for child in ast.iter_child_nodes(node):
            is_function = isinstance(child, (*statements.FUNCTIONS, ast.Lambda))
            own = _instance_parameter(child) if is_function and isinstance(node, ast.ClassDef) else instance
            is_inside = is_in_function or isinstance(node, (*statements.FUNCTIONS, ast.Lambda))
            yield from _assignments([child], is_inside, own)


def _instance_parameter(method: Any) -> str | None:
    parameters = [*method.args.posonlyargs, *method.args.args]
    is_for_the_class = any(getattr(each, "id", "") in ("classmethod", "staticmethod") for each in method.decorator_list)
    if not parameters or is_for_the_class or method.name in ("__new__", "__init_subclass__"):
        return None
    return str(parameters[0].arg)


class Alterations:
    def __init__(
        self, step: Step, made: object, bodies: list[ClassBody], codes: Collection[CodeType], log: list[Assignment]
    ) -> None:
        """`codes` are those of the notebook's functions that the statement called, and so may have made."""
        self._step, self._codes, self._log = step, codes, log
        self._bodies = {id(body.cls): body for body in bodies}
        self.foreign: set[int] = set()  # the ids of what the object holds and a worker must not make for itself
        self.steps: dict[int, set[SlotName]] = {}  # by the id of the part: the slots that always travel
        while True:  # what is foreign is no part, and so neither is anything inside it
            known = len(self.foreign)
            for part in parts.find_parts(made, self.foreign).values():
                self.steps[id(part)] = set(self._altered(part))
            self.foreign.discard(id(made))
            if len(self.foreign) == known:
                break

    def _altered(self, part: Any) -> Iterator[SlotName]:
        assigned = [each for each in self._log if each.may_alter(part, self._step)]
        names = {each.attribute for each in assigned}
        certain = {each.attribute for each in assigned if each.target is part}
        body = self._bodies.get(id(part))
        written = {body.mangled(name) for each in body.members for name in statements.bound_names(each)} if body else ()
        for step, value in parts.slots_of(part):
            how, name = step
            function = _function_in(value)
            if function is not None:
                is_altered = not self._is_own(function) or (how == parts.VARIABLE and name in certain)
                is_altered &= how in (parts.VARIABLE, parts.DISPATCH) and name != "__wrapped__"
                is_altered &= not _is_generated(function) or self._is_plain(body)
            elif how == parts.VARIABLE:
                is_new = body is not None and body.is_faithful and name not in written
                is_altered = name in names or (_is_data(name, value) and (is_new or _ANY in names))
                if name in written and _is_data(name, value):
                    self.foreign.add(id(value))
            else:
                is_altered = how in (parts.DISPATCH, parts.VIRTUAL) or (how == parts.ATTRIBUTE and name in names)
                is_altered |= how == parts.KEYWORD and type(value) in parts.ATOMS
                if how in (parts.DEFAULT, parts.KEYWORD):
                    self.foreign.add(id(value))
            if is_altered and not (how == parts.DISPATCH and function and self._is_own(function)):
                self.foreign.add(id(value))
                yield step
        missing = {name for name in written if name in names or _ANY in names} - own_variables(part).keys()
        yield from ((parts.VARIABLE, name) for name in missing if body and (body.is_faithful or name in certain))

    def _is_own(self, function: FunctionType) -> bool:
        return self._step.holds(function.__code__) or function.__code__ in self._codes

    def _is_plain(self, body: ClassBody | None) -> bool:
        """Whether nothing but Python made the class, so that a library's methods in it came later."""
        return body is not None and not body.node.decorator_list and "__dataclass_fields__" in vars(body.cls)


def _function_in(value: Any) -> FunctionType | None:
    """The notebook's function that a method, a property or a library's wrapper consists of."""
    for _ in range(8):
        if is_notebook_function(value):
            return value  # type: ignore[no-any-return]
        if isinstance(value, staticmethod | classmethod):
            value = value.__func__
        else:
            value = value.fget if isinstance(value, property) else own_variables(value).get("__wrapped__")
    return None


def _is_generated(function: FunctionType) -> bool:
    """A dataclass's methods run in the notebook's namespace, but no cell holds their source."""
    return function.__code__.co_filename == "<string>"


def _is_data(name: str, value: object) -> bool:
    if isinstance(value, enum.Enum) and name in type(value).__members__:
        return False
    if name in _BOOKKEEPING or (name.startswith("__") and name.endswith("__")):
        return False
    is_made_by_the_class = isinstance(value, MemberDescriptorType | GetSetDescriptorType | type)
    return not is_made_by_the_class and not hasattr(type(value), "__get__")
