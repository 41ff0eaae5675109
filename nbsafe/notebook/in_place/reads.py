"""The globals that a statement read as it ran, itself or through the notebook's decorators, and their values then."""

from __future__ import annotations

import ast
import copy
import itertools
import sys
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType
from typing import Any

from nbsafe.definitions.parts import ABSENT, is_code, is_instance, is_notebook_function, own_variables
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.bytecode import nested_code, usage_of
from nbsafe.definitions.source.inputs import names_called_at_once, names_read_at_once, replace_sites
from nbsafe.notebook.in_place.changes import only_adds_to
from nbsafe.notebook.in_place.contents import functions_in, is_notebook_class, look_up
from nbsafe.notebook.in_place.expressions import Expressions
from nbsafe.notebook.in_place.hindsight import Hindsight, Unknown
from nbsafe.notebook.in_place.timeline import Step, Timeline

_WHILE_MAKING = ("__new__", "__init__", "__init_subclass__", "__class_getitem__", "__prepare__", "__set_name__")
_REGISTRIES = (dict, list, set)


class Reads:
    def __init__(
        self,
        step: Step,
        made: object,
        expressions: Expressions,
        timeline: Timeline,
        hindsight: Hindsight,
        *,
        late_annotations: bool,
    ) -> None:
        self._step, self._made, self._timeline, self._hindsight = step, made, timeline, hindsight
        self.values: dict[str, object] = {}
        self.codes: set[CodeType] = set()  # of the functions that it called, and of those inside them
        self._own = {id(each): each for each in (made, *functions_in(made))}
        statement = _as_it_runs(expressions, hindsight.namespace, late_annotations)
        self._attributes = {node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute)}
        called = names_called_at_once(statement)
        self._callees: list[FunctionType] = []
        nodes = list(ast.walk(statement))
        for name in names_read_at_once([statement]):
            self._read(name, nodes, set(self._attributes), is_called=name in called)
        for body in expressions.bodies:
            for cls in (*body.cls.__mro__[1:], type(body.cls)):
                self._callees += self._methods(cls, is_called=False)
        for callee in self._callees:  # the list grows as it is read
            if callee.__code__ not in self.codes:
                self._follow(callee)

    def _follow(self, callee: FunctionType) -> None:
        self.codes.update(nested_code(callee.__code__))
        later = {each.__code__ for each in self._own.values() if type(each) is FunctionType}
        usage = usage_of(_without(callee.__code__, later))
        self._attributes |= usage.attributes
        nodes = [node for step in self._timeline.steps_holding(callee.__code__)[-1:] for node in step.nodes]
        self._callees += [each for each in functions_in(callee)[1:] if id(each) not in self._own]
        for name in usage.reads:
            self._read(name, nodes, usage.attributes, is_called=True)
            if name in self.values and name not in self._hindsight.namespace:
                raise Unknown(f"called `{callee.__name__}`, which read `{name}`, and that has been deleted since")

    def _read(self, name: str, nodes: list[ast.AST], attributes: Iterable[str], *, is_called: bool) -> None:
        value = self._hindsight.object_at(name, self._step, self._made)
        if type(value) in _REGISTRIES and only_adds_to(nodes, (name,)):
            self.values.setdefault(name, type(value)())
            return
        if not is_code(value) and (earlier := self._before_registration(value)) is not None:
            value = earlier
        else:
            variables = own_variables(value)
            matter = [
                each
                for each in attributes
                if not only_adds_to(nodes, (name, each)) and self._before_registration(variables.get(each)) is None
            ]
            value = self._hindsight.value_at(name, self._step, self._made, matter)
        if value is not ABSENT:
            self.values[name] = value
        if is_called and is_notebook_function(value):
            self._callees.append(value)
        elif is_called:
            self._callees += self._methods(value if is_instance(value, type) else type(value), is_called=True)
            self._callees += filter(is_notebook_function, [own_variables(value).get("__wrapped__")])  # type: ignore[arg-type]

    def _methods(self, cls: type, *, is_called: bool) -> list[FunctionType]:
        """Those that may run while the statement does. If it made an instance, `__call__` is for later."""
        names = {
            *_WHILE_MAKING,
            *self._attributes,
            *(["__call__"] if is_called and type(self._made) is not cls else []),
        }
        if not is_called and not issubclass(cls, type):
            names -= {"__new__", "__init__"}  # a base's are for its instances
        members = [own_variables(each).get(name) for each in cls.__mro__ if is_notebook_class(each) for name in names]
        functions = [each.__func__ if isinstance(each, staticmethod | classmethod) else each for each in members]
        return [each for each in functions if is_notebook_function(each)]  # type: ignore[misc]

    def _before_registration(self, value: Any, depth: int = 0) -> object | None:
        """A registry that the statement put its object in, with only the earlier entries. The rest follow it."""
        kind = type(value)
        if kind in _REGISTRIES:
            entries = list(value.items() if kind is dict else value)
            earlier = list(itertools.takewhile(lambda entry: not self._is_own(entry), entries))
            return None if len(earlier) == len(entries) else kind([] if kind is set else earlier)
        if depth or is_code(value) or not is_notebook_class(kind) or kind.__base__ is not object:
            return None
        tables = {name: self._before_registration(each, 1) for name, each in own_variables(value).items()}
        if all(table is None for table in tables.values()):
            return None
        before = object.__new__(kind)
        vars(before).update({name: vars(value)[name] if each is None else each for name, each in tables.items()})
        return before  # type: ignore[no-any-return]

    def _is_own(self, entry: Any, depth: int = 0) -> bool:
        if type(entry) in (tuple, list, dict) and depth < 3:
            items = entry.values() if type(entry) is dict else entry
            return any(self._is_own(item, depth + 1) for item in items)
        return self._made is not None and (id(entry) in self._own or type(entry) is self._made)


def _as_it_runs(expressions: Expressions, namespace: Mapping[str, object], late_annotations: bool) -> ast.stmt:
    """The statement without what a worker is given, and without the bodies of its functions."""
    statement = copy.deepcopy(expressions.statement)
    replace_sites(statement, lambda number, role, value: ast.Constant(None) if number in expressions.held else value)
    for node in ast.walk(statement):
        if isinstance(node, ast.AnnAssign) and late_annotations:
            node.annotation = ast.Constant(None)
        elif isinstance(node, statements.FUNCTIONS):
            node.body = [ast.Pass()]
            for holder, field in [(node, "returns"), *((each, "annotation") for each in ast.walk(node.args))]:
                names = names_read_at_once(filter(None, [getattr(holder, field, None)]))
                if names and (late_annotations or (not node.decorator_list and _are_mere_hints(names, namespace))):
                    setattr(holder, field, None)
        elif isinstance(node, ast.Lambda):
            node.body = ast.Constant(None)
    return statement


def _are_mere_hints(names: list[str], namespace: Mapping[str, object]) -> bool:
    """With no decorator to read an annotation, any value will do, but for a class that a worker may make later."""
    values = [look_up([name], namespace) for name in names]
    return sys.version_info >= (3, 14) or not any(value is ABSENT or is_notebook_class(value) for value in values)


def _without(code: CodeType, later: set[CodeType]) -> CodeType:
    """A wrapper that the definition still holds runs when it is called, and not while it is made."""
    constants = [
        each if not isinstance(each, CodeType) else None if each in later else _without(each, later)
        for each in code.co_consts
    ]
    return code.replace(co_consts=tuple(constants))
