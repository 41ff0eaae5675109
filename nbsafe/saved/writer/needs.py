"""What a written module needs for one of the notebook's names or definitions.

This is the graph that the writer follows. A *need* is a global's name, a portable definition, or the source of some
other function. Only this file reads the records of how definitions were made.

A value is written as an expression or not at all. A save narrows that to constants; an export widens it with a pickle.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from nbsafe.definitions import parts, registry
from nbsafe.definitions.parts import ABSENT, ATOMS
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.bytecode import Usage, usage_of
from nbsafe.definitions.source.inputs import names_read_at_once, replace_sites
from nbsafe.saved.writer import helpers
from nbsafe.saved.writer.expressions import Expression, Import, expression_of
from nbsafe.saved.writer.functions import FunctionSource, source_of
from nbsafe.saved.writer.imports import import_lines
from nbsafe.saved.writer.source_text import edited, indented
from nbsafe.snapshot.placeholder import Placeholder
from nbsafe.snapshot.records import Path, Step
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.record import usage_of_statement

Need = str | Definition | FunctionSource
_REPLACED_BY_IPYTHON = ("exit", "open", "quit")  # Python has its own


class Attribute(NamedTuple):
    """The present value of a definition's attribute, default or closure variable."""

    definition: Definition
    path: Path  # to the part that has it
    step: Step
    value: Any
    is_original: bool | None  # the notebook has not put another object there; a worker does not know

    @property
    def name(self) -> str:
        return str(self.step[1])

    @property
    def label(self) -> str:
        return self.definition.name + parts.label_of(self.path, self.step)


@dataclass
class Statement:
    """One statement of the module, with what it must be given to make what it made in the notebook."""

    source: str
    usage: Usage  # what its functions read when they are called
    inputs: dict[str, object] = field(default_factory=dict)  # the globals that it reads as it runs, as they were then
    sites: list[tuple[ast.expr, object]] = field(default_factory=list)  # defaults and the like, not to compute again
    attributes: list[Attribute] = field(default_factory=list)  # to set once all the code stands
    companions: list[Definition] = field(default_factory=list)  # what was registered on it


class ValueSource(NamedTuple):
    """How a value can be written. With no `expression`, a save leaves it out, and an export pickles it if it can."""

    expression: Expression | None
    code: list[Any]  # the notebook's functions and classes in it, which must be written first
    mutables: dict[int, object]
    problem: str = ""  # why an export cannot hold it


class ModuleNeeds:
    """The needs of one notebook at one moment. `namespace` is the notebook's, or in a task that of its replica."""

    def __init__(self, origin: Origin, namespace: dict[str, Any]) -> None:
        self.origin, self.namespace = origin, namespace
        self.statements: dict[Need, Statement] = {}
        self.global_names = _imported_objects(origin)  # by id: objects that go by their name, as a copy is no use
        self._functions: dict[FunctionType, FunctionSource | None] = {}
        self._sources: dict[tuple[int, str], tuple[object, ValueSource]] = {}  # holding the value keeps its id unique

    def of(self, need: Need) -> list[Need]:
        """List what this needs directly."""
        if isinstance(need, str):
            return self.of_global(need, self.value_of(need))
        statement = self.statement(need)
        found = [each for name, value in statement.inputs.items() for each in self.of_global(name, value)]
        for name, value in self.values_in(statement):
            found += self.of_value(value, name)
        found += [*statement.usage.reads, *statement.companions]
        if "__subclasses__" in statement.usage.attributes:
            found += self._subclasses()
        return found

    def of_global(self, name: str, value: object) -> list[Need]:
        """List the code that must be written before `name` can be bound to this value."""
        return [] if value is ABSENT or import_lines(name, value, self.origin) else self.of_value(value, name)

    def of_value(self, value: object, name: str) -> list[Need]:
        """List the code that must be written before an expression or a pickle of this value can be."""
        return [need for code in self.source_of(value, name).code if (need := self.need_for(code)) is not None]

    @staticmethod
    def values_in(statement: Statement) -> list[tuple[str, object]]:
        """List the values of its sites and attributes, each with the name that a cell may have assigned it to."""
        attributes = [(each.name, each.value) for each in statement.attributes if each.value is not ABSENT]
        return [*(("", value) for _, value in statement.sites), *attributes]

    def value_of(self, name: str, then: object = ABSENT) -> object:
        """Give a global's present value, or `then`, the one that a statement saw, if that was kept.

        `ABSENT` means that the module need not bind the name: the notebook has not, or it is IPython's own `exit`,
        `open` or `quit`.
        """
        value = self.namespace.get(name, ABSENT) if then is ABSENT else then
        return ABSENT if name in _REPLACED_BY_IPYTHON and value is self.origin.shell_values.get(name) else value

    def _subclasses(self) -> list[Definition]:
        """List the classes that `__subclasses__()` might give, although no code names them."""
        classes = [each for each in self.origin.definitions.values() if each.kind == "class" and each.is_current]
        return [each for each in classes if any(map(registry.is_portable, each.obj.__bases__))]

    # Values

    def source_of(self, value: object, name: str) -> ValueSource:
        """Say how a value can be written. It is worked out once, by `find_source`, which subclasses override."""
        key = (id(value), name)
        if key not in self._sources:
            self._sources[key] = value, self.find_source(value, name)
        return self._sources[key][1]

    def find_source(self, value: object, name: str) -> ValueSource:
        expression = expression_of(value, self.is_code)
        if expression is None:
            return ValueSource(None, [], {})
        code = [each for each in expression.named if type(each) is not Import]
        return ValueSource(expression, code, expression.mutables)

    def is_code(self, obj: object) -> bool:
        """Whether the module has this object under a name, rather than making it again inside a value."""
        return type(obj) not in ATOMS and (is_helper(obj) or self.need_for(obj) is not None)

    def need_for(self, obj: Any) -> Need | None:
        """Give the need that makes this very object, if it is the notebook's code or something imported.

        None means that it must be written as a value, if at all. That goes for a closure, and for another notebook's
        definition.
        """
        if found := registry.locate(obj):
            return found[0] if found[0].owner.session == self.origin.session else None
        if type(obj) is FunctionSource:
            return obj
        source = self.function_source(obj)
        return source if source is not None and source.is_plain else self.global_names.get(id(obj))

    def function_source(self, obj: Any) -> FunctionSource | None:
        """Find the source of one of this notebook's functions that is no definition."""
        owner = registry.owner_of(obj.__globals__) if type(obj) is FunctionType else None
        if owner is None or owner.session != self.origin.session:
            return None
        if obj not in self._functions:
            self._functions[obj] = source_of(obj)
        return self._functions[obj]

    # Statements

    def statement(self, need: Definition | FunctionSource) -> Statement:
        if need not in self.statements:
            found = self.read_definition(need) if isinstance(need, Definition) else self._read_function(need)
            self.statements[need] = found
        return self.statements[need]

    def read_definition(self, definition: Definition) -> Statement:
        """Put together a definition's source, what it saw when it ran, and what has changed in it since."""
        given = inputs_of(definition)
        parsed = _parse(definition.source, frozenset(key for key in given if isinstance(key, int)))
        statement = Statement(parsed.source, usage_of_definition(definition))
        # No record holds the names that a set-up cell bound, nor values that could not travel.
        for name in dict.fromkeys([*parsed.names, *(key for key in given if isinstance(key, str))]):
            statement.inputs[name] = self.value_of(name, given.get(name, ABSENT))
        for number, node in parsed.sites.items():
            self.add_site(statement, node, None if given[number] is ABSENT else given[number])
        if definition.record is not None:
            statement.companions = list(definition.record.registrants.values())
        for attribute in attributes_of(definition):
            owner = getattr(definition.parts[attribute.path], "__qualname__", "")
            if not _is_made_again(attribute, statement, parsed.typed.get((owner, attribute.step))):
                statement.attributes.append(attribute)
        return statement

    def _read_function(self, source: FunctionSource) -> Statement:
        """Put together the statement of a function that has no record. Its present defaults stand for what it saw."""
        usage = usage_of(source.function.__code__)
        if not source.is_plain:
            return Statement("", usage)  # it is written as a maker, and its variables and defaults are values
        source = FunctionSource(source.function, edited(source.text, source.quoted_annotations()))
        statement = Statement(source.text, usage)
        for node, value in source.defaults():
            self.add_site(statement, node, value)
        return statement

    def add_site(self, statement: Statement, node: ast.expr, value: object) -> None:
        """Note that an expression in a statement, such as a default, must give this value when the module runs.

        `def f(gain=GAIN)` stays as it was typed while the variable still holds that object. Otherwise the writer puts
        the value in the expression's place.
        """
        present = self.value_of(node.id) if isinstance(node, ast.Name) else ABSENT
        if (
            isinstance(node, ast.Name)
            and is_same(present, value)
            and is_same(statement.inputs.get(node.id, value), value)
        ):
            statement.inputs[node.id] = present
        else:
            statement.sites.append((node, value))


def is_helper(obj: object) -> bool:
    return type(obj) is FunctionType and obj.__globals__ is vars(helpers)


def usage_of_definition(definition: Definition) -> Usage:
    return definition.record.usage if definition.record else usage_of_statement(definition.recipe)


def inputs_of(definition: Definition) -> dict[str | int, object]:
    """Give what a statement saw as it ran, by global name or site number. What was not kept is `ABSENT`."""
    if definition.record is None:
        given = definition.owner.inputs_of(definition)  # type: ignore[attr-defined]
    else:
        given = {key: each.value_then(definition.owner) for key, each in definition.record.inputs.items()}
    return {key: ABSENT if type(value) is Placeholder else value for key, value in given.items()}


def attributes_of(definition: Definition) -> list[Attribute]:
    """List the attributes whose values are data, or have changed since the statement ran."""
    record, found = definition.record, []
    if record is None:  # in a worker
        for path, step in definition.owner.slots_of(definition):  # type: ignore[attr-defined]
            part = definition.parts[path]
            value = dict(parts.slots_of(part)).get(step, ABSENT)
            value = value if value is ABSENT else parts.value_to_send(part, step, value)
            found.append(Attribute(definition, path, step, value, is_original=None))
    else:
        for (path, step), value, is_original in record.state():
            if not (is_original and record.cannot_travel((path, step), value)):  # a lock, say: the statement makes it
                found.append(Attribute(definition, path, step, value, is_original))
    return [each for each in found if not str(type(each.value).__module__).startswith("nbsafe.compiled.")]


def _is_made_again(attribute: Attribute, statement: Statement, typed: ast.expr | None) -> bool:
    """Whether running the statement, and those of its companions, leaves this value in the attribute.

    `typed` is the expression that the source gives for it, if any. A task should come to the same answer as the kernel,
    so that the files of both name the same saved module.
    """
    value = attribute.value
    if attribute.step[0] == parts.DISPATCH:
        implementation = None if value is ABSENT else registry.locate(value[0])
        return value is ABSENT or (implementation is not None and implementation[0] in statement.companions)
    sites = dict(statement.sites)
    if typed is None:  # a decorator or a metaclass put it there
        is_given = any(value is each for each in [*statement.inputs.values(), *sites.values()])
        return attribute.is_original is not False and is_given and type(value) not in ATOMS
    if attribute.is_original and (type(value) in ATOMS or parts.is_code(value)):
        return True
    match typed:
        case ast.Constant(made):
            return is_same(made, value)
        case ast.Name(name) if typed not in sites:
            return is_same(statement.inputs.get(name, ABSENT), value)
    return typed in sites and is_same(sites[typed], value)


def is_same(first: object, second: object) -> bool:
    """Whether the two are one object, or are strings or numbers that nothing could tell apart."""
    return first is second or (type(first) is type(second) and type(first) in ATOMS and repr(first) == repr(second))


class _ParsedStatement(NamedTuple):
    source: str  # without its indent
    sites: dict[int, ast.expr]  # those that were kept, and are not inside another such
    names: list[str]  # that the rest of it reads as it runs
    typed: dict[tuple[str, Step], ast.expr]  # its defaults and class attributes, by their owner's qualified name


@functools.lru_cache(maxsize=256)
def _parse(source: str, kept_sites: frozenset[int]) -> _ParsedStatement:
    """Parse a definition's statement, and find its kept sites: the expressions whose values were recorded.

    Each is swapped for a constant in the tree, so that the names which only a site reads are not taken for inputs.
    """
    source = indented(source)
    tree = statements.parse_quietly(source).body[0]
    sites: dict[ast.AST, tuple[int, ast.expr]] = {}  # by the node that stands in for each

    def take_out(number: int, role: str, node: ast.expr) -> ast.expr:
        if number not in kept_sites:
            return node
        stand_in = ast.Constant(None)
        sites[stand_in] = number, node
        return stand_in

    replace_sites(tree, take_out)
    outermost = dict(sites[node] for node in ast.walk(tree) if node in sites)
    names = [name for name in names_read_at_once([tree]) if not name.startswith("__")]
    typed = {(owner, step): sites[node][1] if node in sites else node for owner, step, node in _typed_values(tree, "")}
    return _ParsedStatement(source, outermost, names, typed)


def _typed_values(node: ast.stmt, outer: str) -> Iterator[tuple[str, Step, ast.expr]]:
    """Yield the defaults and class attributes in a statement. `outer` is the qualified name of the class around it."""
    match node:
        case ast.FunctionDef(name, arguments) | ast.AsyncFunctionDef(name, arguments):
            owner = f"{outer}.{name}".lstrip(".")
            yield from ((owner, (parts.DEFAULT, index), each) for index, each in enumerate(arguments.defaults))
            keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
            yield from ((owner, (parts.KEYWORD, keyword.arg), each) for keyword, each in keywords if each)
        case ast.ClassDef(name):
            for member in node.body:
                yield from _typed_values(member, f"{outer}.{name}".lstrip("."))
        case ast.Assign([ast.Name(name)], ast.expr() as value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
            yield outer, (parts.VARIABLE, name), value


def _imported_objects(origin: Origin) -> dict[int, str]:
    """Find a library's registries and markers, as in `from dataclasses import MISSING`. Give their names, by id.

    A copy of such an object is no use, so a value that holds one must refer to it by its imported name.
    """
    values = {name: origin.namespace.get(name) for name in origin.imports.names}
    return {
        id(value): name
        for name, value in values.items()
        if not parts.is_code(value) and type(value) not in (tuple, *ATOMS) and origin.import_source(name, value)
    }
