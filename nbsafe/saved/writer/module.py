"""Puts a module's statements in order, and writes them. It runs in the kernel, or in a task that saves a file.

    import math                         the imports
    GAIN = 2.5                          variables that hold no code, and that no statement saw with another value
    STEP = 2                            for each definition, in the order in which the notebook ran them: its inputs
    def show(step=STEP, salt=0.134):    as they were then, and its statement, with its defaults not computed again
        ...
    STEP = 10                           the present values of all other variables,
    Settings.scale = 3                  and of the attributes that the statements do not restore

The writer tracks what each name means at the end of the text so far, and writes a line whenever that is not what the
next statement needs.

An object may lose its name on the way, as the first `Model` does in `class Model(Model)`. If a later line needs it, a
line such as `_Model_1 = Model` is put in just below its statement.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from nbsafe.definitions import parts, registry
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.saved.writer import helpers
from nbsafe.saved.writer.expressions import Import
from nbsafe.saved.writer.imports import import_lines, in_order
from nbsafe.saved.writer.needs import Attribute, Code, Need, Needs, is_helper, is_same
from nbsafe.saved.writer.source_text import edited, enclosed, is_name
from nbsafe.snapshot.records import Path

_SPELLINGS = {
    parts.CELL: "{}.__closure__[{}].cell_contents",
    parts.DEFAULT: "{}.__defaults__[{}]",
    parts.KEYWORD: "{}.__kwdefaults__[{!r}]",
}


class NotWritable(Exception):
    """Something cannot be in the module. The message says why, for the user."""


class ModuleWriter:
    """Writes one module: call `write`, and then `text`.

    `reached` is all that the module must hold, each after what it needs. What cannot be written is left out, with all
    that is made from it, and `missing` says why.
    """

    def __init__(self, needs: Needs, reached: Sequence[Need]) -> None:
        self.needs, self.reached = needs, reached
        self.variables = {name: needs.value_of(name) for name in reached if isinstance(name, str)}
        self.statements = {each: needs.statement(each) for each in reached if not isinstance(each, str)}
        self.shared: set[int] = set()  # the ids of objects that source must not make two of
        self.imports: list[str] = []
        self.helpers: set[Any] = set()
        self.bound: dict[str, object] = {}  # what each name means at the end of the text so far
        self.written: dict[Code, tuple[str, int]] = {}  # its name, and the position of its statement in `_pieces`
        self.missing: dict[str, str] = {}  # what could not be written, and why
        self._failures: dict[Code, str] = {}
        self._pieces: list[str] = []
        self._is_after_block = self._is_after_setup = False

    def write_other_value(self, value: object, label: str, problem: str) -> str:
        """Give the text for a value that has no expression: a placeholder, which names the value when it is used.

        That is what a save wants. An export overrides this, and pickles the value or raises `NotWritable`.
        """
        self.imports.append("from nbsafe.entry_points import left_out as _left_out")
        is_unmarked_class = parts.is_instance(value, type) and value.__module__ == "__main__"
        return f"_left_out({label!r}, is_class=True)" if is_unmarked_class else f"_left_out({label!r})"

    def held_twice(self) -> set[int]:
        """Give the ids of the objects that several values hold, as `ROW` and `GRID = {"row": ROW}` both do."""
        values = [*self.variables.items(), *(pair for each in self.statements.values() for pair in each.values())]
        expressions = {id(value): self.needs.expression(name, value) for name, value in values}
        holders = Counter(key for expression in expressions.values() for key in expression.mutables)
        return {key for key, count in holders.items() if count > 1}

    def write(self) -> None:
        """Write all that was reached, in the order that this file's docstring shows."""
        definitions = sorted((each for each in self.statements if isinstance(each, Definition)), key=order_of)
        if any(each.recipe.flags for each in definitions):
            self.imports.append("from __future__ import annotations")
        # Plain variables come early, since a decorator may read one that is no input. Only set-up cells go before.
        inputs = [pair for statement in self.statements.values() for pair in statement.inputs.items()]
        changed = {name for name, then in inputs if not is_same(then, self.variables.get(name))}
        plain = [name for name in self.variables if name not in changed and set(self.needs.of(name)) <= {name}]
        setups = itertools.takewhile(lambda each: each.kind == "setup", definitions)
        first: list[Need] = [*setups, *plain, *definitions, *self.statements]
        for need in first:
            with self._or_missing(need):
                self.write_need(need)
        for need in self.reached:
            with self._or_missing(need):
                self.write_need(need)
                if isinstance(need, Definition):
                    self._write_attributes(need)

    def text(self, *preamble: str) -> str:
        """Join what has been written. The helpers, and then `preamble`, go below the imports."""
        imports = "".join(line + "\n" for line in in_order(self.imports))
        pieces = [imports, *sorted(map(inspect.getsource, self.helpers)), *preamble, "".join(self._pieces).lstrip("\n")]
        return "\n\n".join(filter(None, pieces))

    def add(self, text: str, *, is_block: bool = False) -> None:
        """Add a line, or a statement with blank lines around it."""
        self._pieces.append(("\n\n" if is_block or self._is_after_block else "") + text.removesuffix("\n") + "\n")
        self._is_after_block = is_block

    @contextlib.contextmanager
    def _or_missing(self, need: Need) -> Iterator[None]:
        """Note why the block could not write this, and go on."""
        try:
            yield
        except NotWritable as error:
            self.missing.setdefault(_label_of(need), str(error))

    # Values

    def bind(self, name: str, value: object) -> None:
        """Make `name` mean `value` from here on, by an import, a definition or an assignment if it needs one."""
        if value is ABSENT and name == "display":  # IPython puts it among the builtins
            self.imports.append("from IPython.display import display")
        if value is ABSENT or is_same(self.bound.get(name, ABSENT), value):
            return
        attributes = (attribute for each in self.statements.values() for attribute in each.usage.attributes)
        if lines := import_lines(name, value, self.needs.origin, attributes):
            self.write_import(lines, is_rebinding=name in self.bound)
        else:
            for need in self.needs.of_value(name, value):
                self.write_need(need)
            if not is_same(self.bound.get(name, ABSENT), value):
                self.add(f"{name} = {self._text_of(name, value, name)}")
        self.bound[name] = value

    def write_import(self, lines: list[str], *, is_rebinding: bool = False) -> None:
        """Put it at the top, unless the name has meant something else, or a set-up cell may have prepared for it."""
        if is_rebinding or self._is_after_setup:
            self.add("\n".join(lines))
        else:
            self.imports += lines

    def _text_of(self, name: str, value: object, label: str) -> str:
        """Write the code that a value holds, and give an expression for the value. `label` names it to the user."""
        expression = self.needs.expression(name, value)
        for need in self.needs.of_value(name, value):
            self.write_need(need)
        if id(value) in expression.mutables:  # after `b = a`, both names must hold one list in the module too
            for other, bound in self.bound.items():
                if bound is value:
                    return other
        if expression.template and self.shared.isdisjoint(expression.mutables):
            return expression.text(self.name_of)
        return self.write_other_value(value, label, expression.problem)

    def _write_attributes(self, definition: Definition) -> None:
        """Give each of a definition's attributes its present value, as in `Settings.scale = 3`."""
        for attribute in self.statements[definition].attributes:
            label = definition.name + parts.label_of(attribute.path, attribute.step)
            with self._or_missing(label):
                text = "" if attribute.value is ABSENT else self._text_of(attribute.name, attribute.value, label)
                self.add(_assignment(self.name_of(definition.parts[attribute.path]), attribute, text))

    # Code

    def name_of(self, code: Any) -> str:
        """Give an expression for something imported, or for code that has been written."""
        if type(code) is Import:
            return self._imported(code)
        if is_helper(code):
            self.helpers.add(code)
            return str(code.__name__)
        need: Any = self.needs.need_for(code)
        if isinstance(need, str):
            return need
        name, position = self.written[need]
        if self.bound[name] is not _made_by(need):  # a later statement has taken its name, so it gets a second one
            name, first_name = self._new_name(name), name
            self._pieces[position] += f"{name} = {first_name}\n"
            self.bound[name], self.written[need] = _made_by(need), (name, position)
        found = registry.locate(code)
        return name if found is None else _way_to_part(name, *found)

    def _imported(self, item: Import) -> str:
        """Give `math.sin`, and add `import math`."""
        is_builtin = item.module == "builtins" and item.name
        name = (item.name if is_builtin else item.module).partition(".")[0]
        value = getattr(sys.modules["builtins"], name) if is_builtin else sys.modules[name]
        if self.needs.namespace.get(name, value) is not value or self.bound.get(name, value) is not value:
            # The notebook uses the name for something else.
            return f"__import__({item.module!r}, fromlist=['_']).{item.name}".removesuffix(".")
        if is_builtin:
            return item.name
        self.write_import([f"import {item.module}"])
        return f"{item.module}.{item.name}".removesuffix(".")

    def _new_name(self, stem: str) -> str:
        """Make up a private name that neither the module nor the notebook uses."""
        names = (f"_{stem.lstrip('_')}_{number}" for number in itertools.count(1))  # `__x` is mangled inside a class
        return next(name for name in names if name not in self.bound and name not in self.needs.namespace)

    def write_need(self, need: Need) -> None:
        """Write a variable or a statement, after what it needs, unless that has been done.

        Raises `NotWritable` if it cannot be written, and so nor can whatever needs it.
        """
        if isinstance(need, str):
            return self.bind(need, self.needs.value_of(need))
        if need in self._failures:
            raise NotWritable(self._failures[need])
        if need in self.written:
            return
        # It counts as failed while it is being written, so a circle of needs ends in this message.
        self._failures[need] = f"it holds `{_label_of(need)}`, which was made from it"
        with self._or_missing(need):
            name = self.write_statement(need)
            self.bound[name], self.written[need] = _made_by(need), (name, len(self._pieces) - 1)
            del self._failures[need]
            return
        self._failures[need] = f"it needs `{_label_of(need)}`"
        raise NotWritable(self._failures[need])

    def write_statement(self, need: Code) -> str:
        """Write a statement after its inputs, and give the name that it binds."""
        statement = self.statements[need]
        if isinstance(need, CodeType):
            name = self._new_name("code")
            self.add(f"@{self.name_of(helpers._code_inside)}\n{enclosed(statement.source, need, name)}", is_block=True)
            return name
        # All code comes first, since writing it may take a name that is bound below.
        for name, value in statement.early_values():
            for code in self.needs.of_value(name, value):
                self.write_need(code)
        for name, value in statement.inputs.items():
            try:
                self.bind(name, value)
            except NotWritable as error:
                raise NotWritable(f"it is made from `{name}`: {error}") from None
        name = need.name if isinstance(need, Definition) else need.__name__
        sites = [(node, self._site(node, value, name.strip("<>"))) for node, value in statement.sites]
        text = edited(statement.source, [(node, new) for node, new in sites if new])
        if name == "<lambda>":  # it takes the name of a variable that holds it
            name = next((name for name, value in self.variables.items() if value is need), self._new_name("lambda"))
            text = f"{name} = {text}"
        self.add(text, is_block=True)
        self._is_after_setup |= isinstance(need, Definition) and need.kind == "setup"
        return name

    def _site(self, node: ast.expr, value: object, owner: str) -> str:
        """Give the text for a site's place, such as `0.134` for `random.random()`. Empty if it is right already."""
        text = self._text_of("", value, f"{owner}: {ast.unparse(node)[:40]}")
        tree = ast.parse(text, mode="eval").body
        if ast.dump(tree) == ast.dump(node):
            return ""
        if any(isinstance(each, ast.Name) for each in ast.walk(tree)):  # inside a class, its own names could hide these
            name = self._new_name(owner or "argument")
            self.add(f"{name} = {text}")
            self.bound[name] = value
            return name
        return text


def order_of(definition: Definition) -> tuple[int, int]:
    """A key that sorts definitions as the notebook ran them."""
    return definition.recipe.order, definition.recipe.serial


def _made_by(need: Code) -> object:
    """Give the object to which a need's statement binds its name."""
    return need.obj if isinstance(need, Definition) else need


def _label_of(need: Need) -> str:
    """Name a need to the user. A set-up cell or a bare call goes by its cell."""
    return (need.name or need.cell) if isinstance(need, Definition) else str(getattr(need, "__name__", need))


def _way_to_part(text: str, definition: Definition, path: Path) -> str:
    """Extend a definition's name to an expression for one of its parts, such as `Model.fit` or `f.__wrapped__`."""
    for depth, (how, which) in enumerate(path):
        is_descriptor = not isinstance(definition.parts[path[: depth + 1]], FunctionType | type)  # such as a property
        spelling = "{}.__dict__[{!r}]" if how == parts.VARIABLE and is_descriptor else _SPELLINGS.get(how, "{}.{}")
        text = spelling.format(text, which) if how in _SPELLINGS or is_name(which) else f"getattr({text}, {which!r})"
    return text


def _assignment(part: str, attribute: Attribute, value: str) -> str:
    """Give the statement that sets the attribute, or with no `value` deletes it. `part` and `value` are expressions."""
    how, which = attribute.step
    if not value and how not in (parts.VARIABLE, parts.KEYWORD):  # only these can be deleted, as in `parts.set_slot`
        return "pass"
    if how == parts.DISPATCH:
        return f"[{part}.register(_kind, _case) for _case, _kinds in [{value}] for _kind in _kinds]"
    if how == parts.VIRTUAL:
        return f"{part}.register({value})"
    if how == parts.DEFAULT:
        defaults = f"{part}.__defaults__"
        return f"{defaults} = (*{defaults}[:{which}], {value}, *{defaults}[{which + 1}:])"
    if how not in _SPELLINGS and not is_name(which):
        return f"setattr({part}, {which!r}, {value})" if value else f"delattr({part}, {which!r})"
    target = _SPELLINGS.get(how, "{}.{}").format(part, which)
    return f"{target} = {value}" if value else f"del {target}"
