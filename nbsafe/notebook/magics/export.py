"""`%portable export`: the notebook's definitions as a plain module that does not need nbsafe."""

from __future__ import annotations

import ast
import builtins
import inspect
import linecache
import os
import re
import sys
from pathlib import Path
from types import FunctionType

from IPython.core.error import UsageError

from nbsafe.analysis import statements
from nbsafe.analysis.inputs import names_read_at_once
from nbsafe.analysis.statements import split_lines
from nbsafe.definitions import parts, registry
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.notebook.magics.listing import current_definitions
from nbsafe.notebook.recording.candidates import Candidate
from nbsafe.notebook.recording.imports import import_lines, in_order
from nbsafe.notebook.recording.literals import expression, literal
from nbsafe.pickling.values import Packed
from nbsafe.sending import inspection
from nbsafe.sending.origin import Origin

_ARGUMENT = re.compile(r"""\"([^"]*)"|'([^']*)'|(#.*)|(\S+)""")  # not shlex, which eats Windows's backslashes


def export(origin: Origin, arguments: str) -> str:
    words = [first or second or bare for first, second, comment, bare in _ARGUMENT.findall(arguments) if not comment]
    names = [word for word in words if word != "--force"]
    if len(names) != 1 or names[0].startswith("-") or not names[0].endswith(".py"):
        raise UsageError("name one file that ends in .py, as in `%portable export models.py`; --force replaces it")
    module = _Module(origin)
    if not module.blocks:
        raise UsageError("nothing is portable yet: put %%portable on the first line of a cell, and run it")
    path = Path(names[0]).expanduser()
    _write(path, module.text(), replace="--force" in words)
    report = [f"Wrote {module.count} definition{'s' * (module.count != 1)} to {path}."]
    if module.left_out:
        report += ["These could not be written as source. Add them to the file yourself:"]
        report += [f"  {name}: {what}" for name, what in module.left_out.items()]
    if module.computed_again:
        report += ["These are computed again on each import, and may then differ from the notebook's:"]
        report += [f"  {text}" for text in module.computed_again]
    return "\n".join(report)


def _write(path: Path, text: str, *, replace: bool) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")  # so that a full disk cannot lose the old file
    try:
        with open(partial if replace else path, "x", encoding="utf-8") as file:
            file.write(text)
        if replace:
            os.replace(partial, path)
    except FileExistsError:
        raise UsageError(f"{path} exists already. Choose another name, or add --force to replace it") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}") from None
    finally:
        if replace and partial.exists():
            partial.unlink()


class _Module:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._imports: list[str] = []
        self._constants: dict[str, str] = {}  # that stand above the first definition
        self._bound: dict[str, object] = {}  # each name so far: its literal, or its object
        self._read_later: dict[str, frozenset[str]] = {}  # by functions, with the attributes that they use
        self._changes: list[str] = []
        self.blocks: list[str] = []
        self.left_out: dict[str, str] = {}
        self.computed_again: dict[str, None] = {}
        self._written: list[Definition] = []
        self.count = 0
        self._definitions = _definitions_to_write(origin)
        for definition in self._definitions:
            self._add(definition)
        for definition in self._written:
            self._note_changes(definition)
        while unsettled := [name for name in self._read_later if not self._is_settled(name)]:
            for name in unsettled:
                self._settle(name)

    def text(self) -> str:
        gaps = [f"#   {name}: {what}\n" for name, what in self.left_out.items()]
        head = [
            "".join(line + "\n" for line in in_order(self._imports)),
            "".join(["# To be filled in, as they could not be written as source:\n", *gaps]) if gaps else "",
            "".join(f"{name} = {text}\n" for name, text in self._constants.items()),
        ]
        return "\n\n".join(filter(None, ["\n".join(filter(None, head)), *self.blocks, "".join(self._changes)]))

    def _add(self, definition: Definition) -> None:
        record, recipe = definition.record, definition.recipe
        assert record is not None
        self._imports += ["from __future__ import annotations"] if recipe.flags else []
        is_setup = definition.kind == "setup"
        source = _without_marker(recipe.source) if is_setup else _dedented(recipe.source)
        before = ""
        for name in names_read_at_once(statements.parse_quietly(source).body):
            text = record.constants.get(name)
            if text is None:
                self._provide_at_once(name, definition)
            elif not (type(self._bound.get(name)) is str and self._bound[name] == text):
                before += self._assign(name, text)
        self.blocks += filter(None, [before, source])
        names = recipe.binds if is_setup else [definition.name] if definition.name else []
        self._bound.update({name: self._origin.namespace.get(name) if is_setup else definition.obj for name in names})
        inner = filter(None, map(self._origin.definitions.get, recipe.inner.values()))
        for each in inner if is_setup else [definition]:
            assert each.record is not None
            self.count += bool(each.parts)
            self._note_reads(each.record.usage.reads, each.record.usage.attributes)
            self._written.append(each)

    def _note_reads(self, names: tuple[str, ...], attributes: frozenset[str]) -> None:
        self._read_later.update({name: self._read_later.get(name, frozenset()) | attributes for name in names})

    def _assign(self, name: str, text: str) -> str:
        """A name's first value goes at the top; any later one stands where the notebook changed it."""
        is_first = name not in self._bound
        self._bound[name] = text
        if is_first:
            self._constants[name] = text
        return "" if is_first else f"{name} = {text}\n"

    def _provide_at_once(self, name: str, reader: Definition) -> None:
        assert reader.record is not None
        given = reader.record.inputs.get(name)
        needs = list(given.needs.values()) if isinstance(given, Packed) else []
        value = self._origin.namespace.get(name, ABSENT)
        if len(needs) == 1 and needs[0].name != name and value is needs[0].obj:
            self._bind(name, value, frozenset(), self.blocks)
        elif name not in self._bound:
            self._bind(name, value, reader.record.usage.attributes, self.blocks)
        self._provide_for_calls(reader)

    def _provide_for_calls(self, reader: Definition) -> None:
        """What a decorator from the notebook read, such as the empty list that it fills."""
        assert reader.record is not None
        for name, text in reader.record.constants.items():
            if name not in self._bound:
                self._assign(name, text)

    def _is_settled(self, name: str) -> bool:
        value = ABSENT if self._origin.is_own_in_workers(name) else self._origin.namespace.get(name, ABSENT)
        bound = self._bound.get(name, ABSENT)
        return (
            value is ABSENT
            or name in self.left_out
            or bound is value
            or (type(bound) is str and bound == literal(value))
        )

    def _settle(self, name: str) -> None:
        value = self._origin.namespace[name]
        fillers = {each.key for each in self._definitions if each.record and name in each.record.inputs}
        if self._constants.get(name) in ("[]", "{}") and fillers and fillers == set(Packed(value, self._origin).needs):
            self._bound[name] = value  # a registry, which the decorators above fill again
        else:
            self._bind(name, value, self._read_later[name], self._changes)

    def _bind(self, name: str, value: object, attributes: frozenset[str], place: list[str]) -> None:
        if value is ABSENT or self._origin.is_own_in_workers(name):
            return
        if lines := import_lines(name, value, self._origin, attributes):
            self._imports += lines
        elif (text := literal(value)) is not None:
            place += filter(None, [self._assign(name, text)])
            return
        elif (text := expression(value, self._name_of)) is not None:
            place.append(f"{name} = {text}\n")
        elif type(value) is object:
            self._assign(name, "object()")
        elif isinstance(value, FunctionType) and (source := _source_of_helper(name, value)):
            self.blocks.append(source)
            self.count += 1
            self._note_reads(tuple(inspection.reads_of(value)), frozenset(value.__code__.co_names))
        else:
            self.left_out[name] = _describe(value)
        self._bound[name] = value

    def _name_of(self, value: object) -> str | None:
        if definition := registry.definition_of(value):
            return definition.name if self._bound.get(definition.name) is value else None
        if not callable(value) or not (name := getattr(value, "__name__", None)):
            return None
        package = str(getattr(value, "__module__", "numpy")).partition(".")[0]  # older ufuncs name no module
        is_taken = self._origin.namespace.get(package, sys.modules.get(package)) is not sys.modules.get(package)
        if package in ("__main__", "nbsafe") or is_taken or getattr(sys.modules.get(package), name, None) is not value:
            return None
        self._imports += [f"import {package}"] if package != "builtins" else []
        return f"{package}.{name}".removeprefix("builtins.")

    def _note_changes(self, definition: Definition) -> None:
        """What the notebook did to a class or function afterwards, and what it computed only once."""
        assert definition.record is not None
        candidate = Candidate(statements.parse_statement(definition.source, 2), ["\n", *split_lines(definition.source)])
        for number, site in candidate.sites.items():
            if number in definition.record.inputs and any(
                isinstance(node, ast.Call) for node in ast.walk(site.expression)
            ):
                self.computed_again[f"{definition.name}: {ast.unparse(site.expression)}"] = None
        for (path, step), value, is_original in definition.record.state():
            label = definition.name + parts.label_of(path, step)
            if is_original or step[0] == parts.CELL or self._is_filled_by_definitions(value, definition):
                continue
            if step[0] == parts.VARIABLE and (text := expression(value, self._name_of)) is not None:
                self._changes.append(f"{label} = {text}\n")
            else:
                self.left_out[label] = "deleted" if value is ABSENT else f"changed to {_describe(value)}"

    def _is_filled_by_definitions(self, value: object, owner: Definition) -> bool:
        """A table of subclasses or of registered functions, which their own statements fill again."""
        needs = Packed(value, self._origin).needs.values() if type(value) in (list, dict, tuple) else ()
        return any(each.record and owner.name in each.record.inputs for each in needs)


def _definitions_to_write(origin: Origin) -> list[Definition]:
    """The current ones, and whatever they were made from or is registered on them."""
    found = [*current_definitions(origin), *origin.everywhere.values(), *origin.setups]
    seen = set(found)
    for definition in found:
        assert definition.record is not None
        inputs = [each for each in definition.record.inputs.values() if isinstance(each, Packed)]
        related = [*definition.record.registrants.values(), *(need for each in inputs for need in each.needs.values())]
        found += set(related) - seen
        seen.update(related)
    in_setups = {serial for setup in origin.setups for serial in setup.recipe.inner.values()}
    return sorted((each for each in seen if each.recipe.serial not in in_setups), key=lambda each: each.recipe.serial)


def _source_of_helper(name: str, function: FunctionType) -> str | None:
    """A plain function from an unmarked cell."""
    code = function.__code__
    lines = linecache.getlines(code.co_filename)
    if function.__closure__ or vars(function) or code.co_name != name or not lines:
        return None
    source = _dedented("".join(inspect.getblock(lines[code.co_firstlineno - 1 :])))
    statement = statements.parse_statement(source, 1)
    return source if all(hasattr(builtins, each) for each in names_read_at_once([statement])) else None


def _dedented(source: str) -> str:
    """For a definition under an `if`. Lines inside a string keep their indent, or the string would change."""
    lines = split_lines(source.removesuffix("\n"))
    indent = lines[0][: len(lines[0]) - len(lines[0].lstrip(" \t"))]
    texts = (
        node
        for node in ast.walk(statements.parse_statement(source, 2))
        if isinstance(node, ast.Constant | ast.JoinedStr)
    )
    in_strings = {line for node in texts for line in range(node.lineno + 1, (node.end_lineno or 0) + 1)}
    return "".join(line if number in in_strings else line.removeprefix(indent) for number, line in enumerate(lines, 2))


def _without_marker(source: str) -> str:
    return re.sub(r"(?m)^\s*#\s*nbsafe:\s*portable.*\n", "", source, count=1).strip("\n") + "\n"


def _describe(value: object) -> str:
    if isinstance(value, type):
        return "a class from a cell that is not portable"
    kind = type(value).__name__
    return "a function that no portable `def` made" if isinstance(value, FunctionType) else f"a value of type {kind}"
