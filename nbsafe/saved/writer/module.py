"""Puts a module's statements in order, and writes them.

    import math                         the imports
    GAIN = 2.5                          variables that hold no code, and that no statement saw with another value
    STEP = 2                            for each definition, in the order in which the notebook ran them: its inputs
    def show(step=STEP, salt=0.134):    as they were then, and its statement, with its defaults not computed again
        ...
    STEP = 10                           the present values of all other variables,
    Settings.scale = 3                  and of the attributes that the statements do not restore

The writer tracks what each name means at the end of the text so far, and writes a line whenever that is not what the
next statement needs.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from nbsafe.definitions import parts, registry
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.saved.writer.expressions import Import
from nbsafe.saved.writer.functions import FunctionSource
from nbsafe.saved.writer.imports import import_lines, in_order
from nbsafe.saved.writer.needs import Attribute, ModuleNeeds, Need, Statement, is_helper, is_same
from nbsafe.saved.writer.source_text import Edit, edited, is_name
from nbsafe.snapshot.records import Path


class NotWritable(Exception):
    """Something cannot be in the module. The message says why, for the user."""


class Section:
    """Imports, and then blocks of code. A set-up cell ends one, since later imports may depend on what it did."""

    def __init__(self) -> None:
        self.imports: list[str] = []
        self.blocks: list[list[str]] = []
        self._assignments: list[str] | None = None  # the last block, if it is a run of single lines

    def add_block(self, text: str) -> list[str]:
        """Add a statement that has blank lines around it. Text that is appended to the returned list follows it."""
        self.blocks.append([text])
        self._assignments = None
        return self.blocks[-1]

    def add_line(self, text: str) -> None:
        if self._assignments is None:
            self._assignments = []
            self.blocks.append(self._assignments)
        self._assignments.append(text + "\n")


class ModuleWriter(ABC):
    """Writes one module: call `write`, and then `text`.

    `reached` is all that the module must hold, each after what it needs. What cannot be written is left out, with all
    that is made from it, and `missing` says why. A save and an export each have a subclass, which decides what becomes
    of a value that has no expression.
    """

    def __init__(self, needs: ModuleNeeds, reached: Sequence[Need]) -> None:
        self.needs, self.reached = needs, reached
        self.statements = {each: needs.statement(each) for each in reached if not isinstance(each, str)}
        self.sections = [Section()]
        self.bound: dict[str, object] = {}  # what each name means at the end of the text so far
        self.missing: dict[str, str] = {}  # what could not be written, and why
        self.helpers: set[FunctionType] = set()
        self.written: dict[object, tuple[str, list[str]]] = {}  # by a need: its name, and its block
        self._failures: dict[Need, str] = {}
        self._attributes = {name for each in self.statements.values() for name in each.usage.attributes}

    @abstractmethod
    def write_other_value(self, value: object, label: str, problem: str) -> str:
        """Give the text for a value that is not written as an expression, or raise `NotWritable`."""

    @abstractmethod
    def is_shared(self, mutable: object) -> bool:
        """Whether two values hold this object, and it matters that source would make two of it."""

    def values(self) -> Iterator[tuple[str, object]]:
        """Yield each value that the module holds, with the name of a variable that holds it."""
        variables = [(name, self.needs.value_of(name)) for name in self.reached if isinstance(name, str)]
        variables += [pair for statement in self.statements.values() for pair in statement.inputs.items()]
        for name, value in {(name, id(value)): (name, value) for name, value in variables}.values():
            if value is not ABSENT and not import_lines(name, value, self.needs.origin):
                yield name, value
        for statement in self.statements.values():
            yield from self.needs.values_in(statement)

    def write(self) -> None:
        """Write all that was reached, in the order that this file's docstring shows."""
        definitions = [each for each in self.statements if isinstance(each, Definition)]
        if any(each.recipe.flags for each in definitions):
            self.sections[0].imports.append("from __future__ import annotations")
        # A generator, so it is used up before the first definition that is no set-up cell.
        early = self._plain_variables()
        for definition in sorted(definitions, key=lambda each: (each.recipe.order, each.recipe.serial)):
            for name in early if definition.kind != "setup" else ():
                self._finish_variable(name)
            with contextlib.suppress(NotWritable):  # it is among the missing
                self.write_need(definition)
        for need in self.reached:
            if isinstance(need, str):
                self._finish_variable(need)
            elif need not in self._failures:
                for attribute in self.statements[need].attributes:
                    self._finish_attribute(attribute)

    def text(self, preamble: Sequence[str] = ()) -> str:
        """Join what has been written. The helpers, and then `preamble`, go below the first imports."""
        pieces = []
        for section in self.sections:
            pieces.append("".join(line + "\n" for line in in_order(section.imports)))
            if section is self.sections[0]:
                pieces += [*sorted(map(inspect.getsource, self.helpers)), *preamble]
            pieces += map("".join, section.blocks)
        return "\n\n".join(filter(None, pieces))

    # Variables and attributes

    def _plain_variables(self) -> Iterator[str]:
        """Yield, once, the variables that can stand at the top. A decorator may read one that is no input."""
        needs = self.needs
        inputs = [pair for statement in self.statements.values() for pair in statement.inputs.items()]
        changed = {name for name, then in inputs if not is_same(then, needs.value_of(name))}
        for name in self.reached:
            if isinstance(name, str) and name not in changed and not needs.of_global(name, needs.value_of(name)):
                yield name

    def _finish_variable(self, name: str) -> None:
        """Give a variable its present value in the module, or note it as missing."""
        try:
            self.bind(name, self.needs.value_of(name))
        except NotWritable as error:
            self.missing.setdefault(name, str(error))

    def _finish_attribute(self, attribute: Attribute) -> None:
        """Write the line that gives an attribute its present value, or note it as missing."""
        try:
            text = "" if attribute.value is ABSENT else self._text_of(attribute.value, attribute.name, attribute.label)
        except NotWritable as error:
            self.missing.setdefault(attribute.label, str(error))
        else:
            part = self.name_of(attribute.definition.parts[attribute.path])
            self.sections[-1].add_line(_assignment(part, attribute, text))

    def bind(self, name: str, value: object) -> None:
        """Make `name` mean `value` from here on, by an import, a definition or an assignment if it needs one."""
        if value is ABSENT and name == "display":  # IPython puts it among the builtins
            self.sections[-1].imports.append("from IPython.display import display")
        if value is ABSENT or self._is_bound(name, value):
            return
        if lines := import_lines(name, value, self.needs.origin, self._attributes):
            self.write_import(name, lines)
        else:
            for need in self.needs.of_global(name, value):
                self.write_need(need)
            if not self._is_bound(name, value):
                text = self._text_of(value, name, name)
                self.sections[-1].add_line(f"{name} = {text}")
        self.bound[name] = value

    def write_import(self, name: str, lines: list[str]) -> None:
        """Put it at the top, unless the name has meant something else earlier in the text."""
        if name in self.bound:
            self.sections[-1].add_line("\n".join(lines))
        else:
            self.sections[-1].imports += lines

    def _is_bound(self, name: str, value: object) -> bool:
        return is_same(self.bound.get(name, ABSENT), value)

    def _text_of(self, value: object, name: str, label: str) -> str:
        """Write the code that a value holds, and give an expression for the value. `label` names it to the user."""
        source = self.needs.source_of(value, name)
        for need in self.needs.of_value(value, name):
            self.write_need(need)
        # After `b = a`, both names must hold one list in the module too.
        if id(value) in source.mutables:
            for other, bound in self.bound.items():
                if bound is value:
                    return other
        if source.expression is None or any(map(self.is_shared, source.mutables.values())):
            return self.write_other_value(value, label, source.problem)
        return source.expression.text(self.name_of)

    # Code

    def name_of(self, code: Any) -> str:
        """Give an expression for something imported, or for code that has been written."""
        if type(code) is Import:
            return self._imported(code)
        if is_helper(code):
            self.helpers.add(code)
            return str(code.__name__)
        need = self.needs.need_for(code)
        if isinstance(need, str):
            return need
        name, block = self.written[need]
        if self.bound[name] is not _made_by(need):  # a later statement has taken its name, so it gets a second one
            alias = self.new_name(name)
            block.append(f"{alias} = {name}\n")
            self.note_written(need, alias, block)
            name = alias
        found = registry.locate(code)
        return name if found is None else _way_to_part(name, *found)

    def _imported(self, item: Import) -> str:
        """Give `math.sin`, and add `import math`."""
        package = item.module.partition(".")[0]
        name, value = package, sys.modules[package]
        if package == "builtins" and item.name:
            name = item.name.partition(".")[0]
            value = getattr(value, name)
        if self.needs.namespace.get(name, value) is not value or self.bound.get(name, value) is not value:
            module = f"__import__({item.module!r}, fromlist=['_'])"  # the notebook uses the name for something else
        elif package == "builtins" and item.name:
            return item.name
        else:
            module = item.module
            self.sections[-1].imports.append(f"import {module}")
        return f"{module}.{item.name}" if item.name else module

    def new_name(self, stem: str) -> str:
        """Make up a private name that neither the module nor the notebook uses."""
        stem = "_" + stem.lstrip("_")  # two underscores would be mangled inside a class
        names = (f"{stem}_{number}" for number in itertools.count(1))
        return next(name for name in names if name not in self.bound and name not in self.needs.namespace)

    def note_written(self, need: Any, name: str, block: list[str]) -> None:
        self.bound[name] = _made_by(need)
        self.written[need] = name, block

    def write_need(self, need: Need) -> None:
        """Write a variable or a statement, after what it needs, unless that has been done.

        Raises `NotWritable` if it cannot be written, and so nor can whatever needs it.
        """
        if isinstance(need, str):
            return self.bind(need, self.needs.value_of(need))
        if need in self.written:
            return
        if need in self._failures:
            raise NotWritable(self._failures[need])
        name = need.name if isinstance(need, Definition) else self._name_for(need)
        label = need.cell if isinstance(need, Definition) and not name else name
        # It counts as failed while it is being written, so a circle of needs ends in this message.
        self._failures[need] = f"it holds `{label}`, which was made from it"
        try:
            block = self.write_statement(need, name)
        except NotWritable as error:
            self.missing.setdefault(label, str(error))
            self._failures[need] = f"it needs `{label}`"
            raise NotWritable(self._failures[need]) from None
        del self._failures[need]
        self.note_written(need, name, block)

    def _name_for(self, source: FunctionSource) -> str:
        """Choose the name for a function's statement. A lambda takes that of a variable which holds it."""
        function = source.function
        if not source.is_plain:
            return self.new_name(f"make_{function.__code__.co_name.strip('<>_')}")
        if function.__name__ != "<lambda>":
            return function.__name__
        variables = (name for name in self.reached if isinstance(name, str))
        return next((name for name in variables if self.needs.value_of(name) is function), None) or self.new_name(
            "lambda"
        )

    def write_statement(self, need: Definition | FunctionSource, name: str) -> list[str]:
        """Write its inputs, and then its block."""
        if isinstance(need, FunctionSource) and not need.is_plain:
            return self.sections[-1].add_block(need.as_maker(name))
        text = self._with_inputs(self.needs.statement(need), name)
        is_lambda = isinstance(need, FunctionSource) and isinstance(need.node, ast.Lambda)
        return self.sections[-1].add_block(f"{name} = {text}" if is_lambda else text)

    def _with_inputs(self, statement: Statement, owner: str) -> str:
        """Write what must come before a statement, and give its text."""
        # All code comes first, since writing it may take a name that is bound below.
        code = [need for name, value in statement.inputs.items() for need in self.needs.of_global(name, value)]
        for need in [*code, *(need for _, value in statement.sites for need in self.needs.of_value(value, ""))]:
            self.write_need(need)
        for name, value in statement.inputs.items():
            try:
                self.bind(name, value)
            except NotWritable as error:
                raise NotWritable(f"it is made from `{name}`: {error}") from None
        return edited(statement.source, [edit for site in statement.sites for edit in self._site(*site, owner)])

    def _site(self, node: ast.expr, value: object, owner: str) -> list[Edit]:
        """Give the edit that turns `salt=random.random()` into `salt=0.134`, or none if the text is right already.

        A *site* is an expression in a statement, such as a default, whose value was kept and is not computed again.
        """
        typed = " ".join(ast.unparse(node).split())
        text = self._text_of(value, "", f"{owner}: {typed[:40]}")
        tree = ast.parse(text, mode="eval").body
        if ast.dump(tree) == ast.dump(node):
            return []
        if any(isinstance(each, ast.Name) for each in ast.walk(tree)):  # inside a class, its own names could hide these
            name = self.new_name(owner or "argument")
            self.sections[-1].add_line(f"{name} = {text}")
            self.bound[name] = value
            text = name
        return [(node, text)]


def _made_by(need: Any) -> object:
    """Give the object to which a need's statement binds its name."""
    if isinstance(need, Definition):
        return need.obj
    return need.function if need.is_plain else need


def _way_to_part(name: str, definition: Definition, path: Path) -> str:
    """Give an expression for one part of the definition that has this name, such as `Model.fit` or `f.__wrapped__`."""
    text = name
    for depth, (how, which) in enumerate(path):
        owner, part = definition.parts.get(path[:depth]), definition.parts.get(path[: depth + 1])
        if how == parts.DISPATCH:
            text = f"[*{text}.registry.values()][{[*owner.registry.values()].index(part)}]"  # type: ignore[union-attr]
        elif how == parts.VARIABLE and not isinstance(part, FunctionType | type):
            text += f".__dict__[{which!r}]"  # a descriptor, such as a property
        else:
            text = _step(text, how, which)
    return text


def _step(text: str, how: str, which: Any) -> str:
    if how == parts.CELL:
        return f"{text}.__closure__[{which}].cell_contents"
    if how == parts.DEFAULT:
        return f"{text}.__defaults__[{which}]"
    if how == parts.KEYWORD:
        return f"{text}.__kwdefaults__[{which!r}]"
    return f"{text}.{which}" if is_name(which) else f"getattr({text}, {which!r})"


def _assignment(part: str, attribute: Attribute, value: str) -> str:
    """Give the statement that sets or deletes the attribute. `part` and `value` are expressions."""
    (how, which), is_deleted = attribute.step, attribute.value is ABSENT
    if how == parts.DISPATCH:
        return f"(lambda generic, case, kinds: [generic.register(kind, case) for kind in kinds])({part}, *{value})"
    if how == parts.VIRTUAL:
        return f"{part}.register({value})"
    if how == parts.DEFAULT:
        defaults = f"{part}.__defaults__"
        return f"{defaults} = (*{defaults}[:{which}], {value}, *{defaults}[{which + 1}:])"
    if how in (parts.VARIABLE, parts.ATTRIBUTE) and not is_name(which):
        return f"delattr({part}, {which!r})" if is_deleted else f"setattr({part}, {which!r}, {value})"
    return f"del {_step(part, how, which)}" if is_deleted else f"{_step(part, how, which)} = {value}"
