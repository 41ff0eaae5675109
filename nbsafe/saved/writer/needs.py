"""What a written module needs for one of the notebook's names or definitions. It runs wherever a module is written.

This is the graph that the writer follows. A *need* is one of these:

    a global's name     it needs the code that its value holds
    a definition        it needs what its statement saw as it ran, its attributes, and the globals that it reads
    a function          a lambda or an unmarked function, which can be written as it was typed
    a code object       that of any other function, such as a closure, which only an export can hold

A module makes a definition as a worker does. It gives the statement its inputs as they were then, runs it, and sets
the attributes that have changed since. Only this file reads the records from which those come.
"""

from __future__ import annotations

import ast
import builtins
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from nbsafe.definitions import parts, registry
from nbsafe.definitions.parts import ABSENT, ATOMS
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source.bytecode import Usage, usage_of
from nbsafe.definitions.source.inputs import names_read_at_once, replace_sites
from nbsafe.definitions.source.statements import parse_statement
from nbsafe.saved.writer import helpers
from nbsafe.saved.writer.expressions import Expression, expression_of
from nbsafe.saved.writer.source_text import edited, indented, text_of
from nbsafe.snapshot.placeholder import Placeholder
from nbsafe.snapshot.records import Path, Step
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.record import usage_of_statement

Code = Definition | FunctionType | CodeType
Need = str | Code


class Attribute(NamedTuple):
    """The present value of a definition's attribute, default or closure variable. It is `ABSENT` if deleted."""

    path: Path  # to the part that has it
    step: Step
    value: Any
    is_original: bool | None  # the notebook has not put another object there; a worker does not know

    @property
    def name(self) -> str:
        """As in `.rate`. The dot keeps it from being taken for a global."""
        return f".{self.step[1]}"


@dataclass
class Statement:
    """One statement of the module, with what it must be given to make what it made in the notebook.

    A *site* is an expression in it, such as the default in `salt=random.random()`, whose value was kept. The module
    has that value in its place, and does not compute it again.
    """

    source: str
    usage: Usage  # what its functions read when they are called
    inputs: dict[str, object] = field(default_factory=dict)  # the globals that it reads as it runs, as they were then
    sites: list[tuple[ast.expr, object]] = field(default_factory=list)
    attributes: list[Attribute] = field(default_factory=list)  # to set once all the code stands
    companions: list[Definition] = field(default_factory=list)  # what was registered on it

    def early_values(self) -> list[tuple[str, object]]:
        """List the values that must exist before it runs, each with its variable if it has one."""
        return [*self.inputs.items(), *(("", value) for _, value in self.sites)]

    def values(self) -> list[tuple[str, object]]:
        """List all the values that the module must hold for it."""
        return [*self.early_values(), *((each.name, each.value) for each in self.attributes)]


class Needs:
    """The needs of one notebook at one moment. `namespace` is the notebook's, or in a task that of its replica."""

    def __init__(self, origin: Origin, namespace: dict[str, Any]) -> None:
        self.origin, self.namespace = origin, namespace
        self._statements: dict[Code, Statement] = {}
        self._expressions: dict[tuple[str, int], tuple[object, Expression]] = {}  # the value keeps its id unique
        # By id: objects that go by their name, since a copy is no use. One is `MISSING`, imported from `dataclasses`.
        self.global_names: dict[int, str] = {}
        for name in origin.imports.names:
            value = origin.namespace.get(name)
            if not parts.is_code(value) and type(value) not in (tuple, *ATOMS) and origin.import_source(name, value):
                self.global_names[id(value)] = name

    def of(self, need: Need) -> list[Need]:
        """List what this needs directly."""
        if isinstance(need, str):
            return self.of_value(need, self.value_of(need))
        statement = self.statement(need)
        found = [each for name, value in statement.values() for each in self.of_value(name, value)]
        if "__subclasses__" in statement.usage.attributes:  # it may give any class, although no code names that
            classes = [each for each in self.origin.definitions.values() if each.kind == "class" and each.is_current]
            found += [each for each in classes if any(map(registry.is_portable, each.obj.__bases__))]
        return [*found, *statement.usage.reads, *statement.companions]

    def of_value(self, name: str, value: object) -> list[Need]:
        """List what must be written before an expression or a pickle of this value can be. `name` holds it."""
        return list(filter(None, map(self.need_for, self.expression(name, value).named)))

    def value_of(self, name: str, then: object = ABSENT) -> object:
        """Give a global's present value, or `then`, the one that a statement saw, if that was kept.

        `ABSENT` means that the module need not bind the name: the notebook has not, or Python has its own.
        """
        value = self.namespace.get(name, ABSENT) if then is ABSENT else then
        return ABSENT if name in ("exit", "open", "quit") and value is self.origin.shell_values.get(name) else value

    def expression(self, name: str, value: object) -> Expression:
        """Say how a value can be written. That is worked out once, by `find_expression`, which subclasses override."""
        if (name, id(value)) not in self._expressions:
            found = Expression() if value is ABSENT else self.find_expression(name, value)
            self._expressions[name, id(value)] = value, found
        return self._expressions[name, id(value)][1]

    def find_expression(self, name: str, value: object) -> Expression:
        return expression_of(value, self.is_code)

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
        if type(obj) is Definition or (type(obj) is CodeType and text_of(obj)):
            return obj
        if self.is_own_function(obj) and _statement_of_function(obj):
            return obj  # type: ignore[no-any-return]
        return self.global_names.get(id(obj))

    def is_own_function(self, obj: object) -> bool:
        """Whether it is a function whose globals are this notebook's, marked or not."""
        owner = registry.owner_of(obj.__globals__) if type(obj) is FunctionType else None
        return owner is not None and owner.session == self.origin.session

    def statement(self, need: Code) -> Statement:
        """Give the statement that makes this code. It is put together once."""
        if need not in self._statements:
            if isinstance(need, Definition):
                self._statements[need] = self.read_definition(need)
            elif isinstance(need, CodeType):
                self._statements[need] = Statement(text_of(need) or "", usage_of(need))
            else:
                self._statements[need] = _statement_of_function(need)  # type: ignore[assignment]
        return self._statements[need]

    def read_definition(self, definition: Definition) -> Statement:
        """Put together a definition's source, what it saw when it ran, and what has changed in it since.

        A task has the values that the statement was given, but few of the notebook's variables. It must come to the
        same text as the kernel, or a script that opens the files of both would get two classes.
        """
        given = inputs_of(definition)
        statement = Statement(indented(definition.source), usage_of_definition(definition))
        statement.attributes += attributes_of(definition)
        statement.companions += definition.record.registrants.values() if definition.record else ()

        # Take the kept sites out of the tree, so that the names which only they read are not taken for inputs.
        tree = parse_statement(statement.source)
        sites: dict[ast.AST, tuple[ast.expr, object]] = {}  # by the node that stands in for each

        def take_out(number: int, role: str, node: ast.expr) -> ast.expr:
            if number not in given:
                return node
            stand_in = ast.Constant(None)
            sites[stand_in] = node, None if given[number] is ABSENT else given[number]
            return stand_in

        replace_sites(tree, take_out)

        # No record holds the names that a set-up cell bound, nor values that could not travel. Those are read now.
        for name in [*names_read_at_once([tree]), *given]:
            if isinstance(name, str) and (name in given or not name.startswith("__")):
                statement.inputs[name] = self.value_of(name, given.get(name, ABSENT))
        for node, value in (sites[each] for each in ast.walk(tree) if each in sites):
            # `def f(gain=GAIN)` can stay as it was typed, with that variable as one more input.
            name = node.id if isinstance(node, ast.Name) and not hasattr(builtins, node.id) else ""
            if not (name and is_same(statement.inputs.setdefault(name, value), value)):
                statement.sites.append((node, value))

        return statement


def is_helper(obj: object) -> bool:
    """Whether it is one of the functions whose source is copied into the module."""
    return type(obj) is FunctionType and obj.__globals__ is vars(helpers)


def is_same(first: object, second: object) -> bool:
    """Whether the two are one object, or are strings or numbers that nothing could tell apart."""
    return first is second or (type(first) is type(second) and type(first) in ATOMS and repr(first) == repr(second))


def usage_of_definition(definition: Definition) -> Usage:
    """Say what a definition's functions read. A worker has no record, and works that out from the source."""
    return definition.record.usage if definition.record else usage_of_statement(definition.recipe)


def inputs_of(definition: Definition) -> dict[str | int, object]:
    """Give what a statement saw as it ran, by global name or site number. What was not kept is `ABSENT`."""
    if definition.record is None:  # in a worker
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
            found.append(
                Attribute(path, step, value if value is ABSENT else parts.value_to_send(part, step, value), None)
            )
    else:
        for (path, step), value, is_original in record.state():
            if not (is_original and record.cannot_travel((path, step), value)):  # a lock, say: the statement makes it
                found.append(Attribute(path, step, value, is_original))
    return [each for each in found if not str(type(each.value).__module__).startswith("nbsafe.compiled.")]


def _statement_of_function(function: FunctionType) -> Statement | None:
    """Give the statement of a lambda or unmarked function, if that text at the top of a module would make it again.

    Nothing recorded what it saw, so its present defaults stand for that.
    """
    code = function.__code__
    has_own_name = code.co_name == function.__name__ and code.co_name in ("<lambda>", function.__qualname__)
    if function.__closure__ or vars(function) or not has_own_name or not (text := text_of(code)):
        return None
    node: Any = parse_statement(text)
    if not isinstance(node, ast.Expr):  # annotations are quoted, so that the module need not have what they name
        found = [node.returns, *(each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg))]
        quoted = [(each, repr(ast.unparse(each))) for each in found if each and not isinstance(each, ast.Constant)]
        node = parse_statement(text := edited(text, quoted))
    arguments, named = getattr(node, "value", node).args, function.__kwdefaults__ or {}
    typed = [*arguments.defaults, *filter(None, arguments.kw_defaults)]
    values = [*(function.__defaults__ or ()), *(named[each.arg] for each in arguments.kwonlyargs if each.arg in named)]
    sites = list(zip(typed, values, strict=False))
    return Statement(text, usage_of(code), sites=sites) if len(typed) == len(values) else None
