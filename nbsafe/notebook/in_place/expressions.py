"""The values that a statement's defaults, class attributes and decorators' arguments had.

A portable cell keeps each as it is computed. Afterwards, it is taken from the object where that still holds it. If not,
a worker may compute it again, provided that this must give the same.
"""

from __future__ import annotations

import ast
import dataclasses
import enum
from collections.abc import Iterator, Mapping
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions.parts import ABSENT, is_plain_data, own_variables
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.inputs import ATTRIBUTE, DEFAULT, names_read_at_once, replace_sites
from nbsafe.notebook.in_place.contents import (
    contents,
    functions_in,
    is_notebook_class,
    is_unchangeable,
    look_up,
    package_of,
)
from nbsafe.notebook.in_place.hindsight import Unknown
from nbsafe.notebook.in_place.timeline import Step, code_place
from nbsafe.snapshot.sending.inspection import why_not_sendable

# The same arguments always give these the same result.
_PURE_PACKAGES = frozenset({"collections", "decimal", "fractions", "functools", "math", "operator", "re", "typing"})
_PURE_NAMES = {
    "builtins": "abs bool bytes classmethod complex dict enumerate float frozenset int len list max min object "
    "property range round set slice sorted staticmethod str sum tuple type zip",
    "numpy": "arange array dtype eye float32 float64 full int32 int64 linspace ones zeros",
    "pathlib": "Path",
}
_PURE_METHODS = frozenset({"format", "get", "items", "join", "keys", "lower", "split", "strip", "upper", "values"})
# These build a class without changing the values that its body gave to its attributes.
_FAITHFUL_PACKAGES = frozenset({"abc", "builtins", "dataclasses", "functools", "typing"})
_LONGEST_QUOTE = 60


class Site(NamedTuple):
    number: int
    role: str
    expression: ast.expr


class ClassBody(NamedTuple):
    """A `class` statement and the class that it made."""

    node: ast.ClassDef
    cls: type
    is_faithful: bool

    def mangled(self, name: str) -> str:
        is_private = name.startswith("__") and not name.endswith("__")
        return f"_{self.node.name.lstrip('_')}{name}" if is_private else name

    @property
    def members(self) -> list[ast.stmt]:
        return [member for block in statements.blocks(self.node.body) for member in block]


class Expressions:
    def __init__(self, step: Step, made: object, namespace: Mapping[str, object], assigned: set[str]) -> None:
        """`assigned` names the attributes that may have been given new values since."""
        self._step, self._made, self._namespace, self._assigned = step, made, namespace, assigned
        self.statement = statements.parse_statement(step.text, statements.source_of(step.node, step.source.lines)[0])
        self.sites: list[Site] = []
        replace_sites(self.statement, self._note)
        self.bodies = list(self._bodies(self.statement, _original_class(made)))
        attributes = (site.expression for site in self.sites if site.role == ATTRIBUTE)
        self._in_attributes = {node for each in attributes for node in ast.walk(each)}
        self.held: dict[int, object] = {}  # by the site's number
        self._covered: set[ast.AST] = set()
        for site in reversed(self.sites):  # outer ones first
            if site.expression not in self._covered:
                self._settle(site)

    def _note(self, number: int, role: str, value: ast.expr) -> ast.expr:
        self.sites.append(Site(number, role, value))
        return value

    def _settle(self, site: Site) -> None:
        expression = site.expression
        is_repeatable = self._is_repeatable(expression)
        if is_repeatable and (not names_read_at_once([expression]) or self._is_declaration(expression)):
            return
        value, is_exact = self._held_for(site)
        if value is not ABSENT and (is_exact or not is_repeatable) and _can_be_kept(value):
            self.held[site.number] = value
            self._covered.update(ast.walk(expression))
        elif is_exact and value is ABSENT:  # it has been replaced, so what it was does not matter
            self._covered.update(ast.walk(expression))
        elif not is_repeatable and value is ABSENT and not self._is_declaration(expression):
            text = ast.unparse(expression)
            text = text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."
            raise Unknown(f"computed `{text}`, and nothing has kept the result")

    def _held_for(self, site: Site) -> tuple[object, bool]:
        """The value that the object holds in the site's stead, and whether nothing can have converted it."""
        if site.role == DEFAULT:
            value = self._default(site.expression)
            return value, value is not ABSENT
        for body in self.bodies:
            for member in body.members:
                value, name = getattr(member, "value", None), statements.name_of(member)
                if site.role == ATTRIBUTE and value is site.expression:
                    return self._attribute(body, name)
                keywords = value.keywords if isinstance(value, ast.Call) else []
                if any(each.arg == "default" and each.value is site.expression for each in keywords):
                    default = getattr(_field(body.cls, name), "default", ABSENT)
                    return (default, True) if is_plain_data(default) else (ABSENT, False)
        return ABSENT, False

    def _default(self, expression: ast.expr) -> object:
        for node in ast.walk(self.statement):
            if isinstance(node, statements.FUNCTIONS):
                function = self._function(node)
                positional, keywords = node.args.defaults, node.args.kw_defaults
                if function and expression in positional and len(function.__defaults__ or ()) == len(positional):
                    return (function.__defaults__ or ())[positional.index(expression)]
                if function and expression in keywords:
                    name = node.args.kwonlyargs[keywords.index(expression)].arg
                    return (function.__kwdefaults__ or {}).get(name, ABSENT)
        return ABSENT

    def _function(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> FunctionType | None:
        for function in functions_in(self._made):
            code = function.__code__
            if self._step.holds(code) and code_place(node) == (code.co_name, code.co_firstlineno):
                return function
        return None

    def _attribute(self, body: ClassBody, name: str) -> tuple[object, bool]:
        cls, variables = body.cls, own_variables(body.cls)
        value = variables.get(body.mangled(name), ABSENT)
        if (field := _field(cls, name)) is not None:
            is_kept = _is_bare(field) and (field.default is value or is_plain_data(field.default))
            return (field.default, True) if is_kept else (ABSENT, False)
        if isinstance(cls, enum.EnumMeta) and name in cls.__members__:
            has_own_values = any(is_notebook_class(each) and "__new_member__" in vars(each) for each in cls.__mro__)
            return (ABSENT, False) if has_own_values else (cls.__members__[name]._value_, True)
        if name in variables.get("_field_defaults", ()):
            default = variables["_field_defaults"][name]
            return (default, True) if is_plain_data(default) else (ABSENT, False)
        if name in self._assigned and (not body.is_faithful or name in _read_in(body.node)):
            return ABSENT, False
        if isinstance(value, MemberDescriptorType):
            return ABSENT, False
        return value, body.is_faithful

    def _bodies(self, node: ast.stmt, cls: object) -> Iterator[ClassBody]:
        if isinstance(node, ast.ClassDef) and isinstance(cls, type):
            body = ClassBody(node, cls, self._builders(node, cls) <= _FAITHFUL_PACKAGES)
            yield body
            for member in body.members:
                if isinstance(member, ast.ClassDef):
                    yield from self._bodies(member, own_variables(cls).get(body.mangled(member.name)))

    def _builders(self, node: ast.stmt, cls: object = None) -> set[str]:
        """The packages whose code took part in making the object."""
        names = map(statements.dotted_name, statements.appliers_of(node))
        packages = {package_of(look_up(name, self._namespace)) if name else "" for name in names}
        if isinstance(cls, type):
            hooked = [base for base in cls.__mro__[1:] if "__init_subclass__" in own_variables(base)]
            packages.update(map(package_of, [type(cls), *hooked]))
            packages.update(["dataclasses"] if "__dataclass_fields__" in own_variables(cls) else [])
        return packages

    def _is_declaration(self, expression: ast.expr) -> bool:
        """A call into the library that builds the object, such as `field(...)`, `auto()` or `float64(float64)`."""
        name = statements.dotted_name(expression) if isinstance(expression, ast.Call) else None
        builders = self._builders(self.statement).union(*(self._builders(b.node, b.cls) for b in self.bodies))
        for node in ast.walk(self.statement):
            builders |= self._builders(node) if isinstance(node, statements.FUNCTIONS) else set()
        callee = look_up(name, self._namespace) if name else None
        if not isinstance(callee, type) and expression not in self._in_attributes:
            builders.clear()  # among a decorator's arguments, a function of its library may well draw numbers
        return package_of(callee) in builders - {"", "__main__", "builtins", "nbsafe"} or package_of(callee) == "numba"

    def _is_repeatable(self, expression: ast.AST) -> bool:
        if isinstance(expression, ast.Lambda):
            return self._is_repeatable(expression.args)
        if isinstance(expression, ast.Await) or (isinstance(expression, ast.Call) and not self._is_pure(expression)):
            return False
        return all(map(self._is_repeatable, ast.iter_child_nodes(expression)))

    def _is_pure(self, call: ast.Call) -> bool:
        function = call.func
        while isinstance(function, ast.Subscript):  # as in `float64[:](float64)`
            function = function.value
        name = statements.dotted_name(function)
        if isinstance(function, ast.Attribute) and function.attr in _PURE_METHODS:
            return not name or type(look_up(name[:-1], self._namespace)) in (str, dict)
        if name is None or look_up(name, self._namespace) is ABSENT:
            return False
        package = package_of(look_up(name, self._namespace))
        is_listed = package in _PURE_PACKAGES or package == "numba" or name[-1] in _PURE_NAMES.get(package, "").split()
        return is_listed or self._is_declaration(call)


def _original_class(made: Any) -> object:
    """A jitclass is a subclass of the class that its statement's body made."""
    return made.__bases__[0] if isinstance(made, type) and compiled.describe(made) else made


def _field(cls: type, name: str) -> Any:
    return own_variables(cls).get("__dataclass_fields__", {}).get(name)


def _is_bare(field: Any) -> bool:
    """Whether its default is all that there is to a dataclass's field."""
    has_options = not (field.init and field.repr and field.compare) or field.hash is not None or field.metadata
    return field.default is not dataclasses.MISSING and not has_options


def _read_in(body: ast.ClassDef) -> set[str]:
    return {name for member in body.body for name in names_read_at_once([member])}


def _can_be_kept(value: object) -> bool:
    """A descriptor must be made in its class. A lock cannot travel; an instance can, once its class has been added."""
    if hasattr(type(value), "__get__") or hasattr(type(value), "__set_name__"):
        return type(value) is FunctionType
    if is_unchangeable(value) or why_not_sendable(value) is None:
        return True
    return any(is_notebook_class(each) or compiled.describe(each) for each in contents(value))
