"""What the chosen names need, and nothing else."""

from __future__ import annotations

import ast
import builtins
import contextlib
from collections import Counter
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from nbsafe.definitions import parts, registry
from nbsafe.definitions.parts import ABSENT, ATOMS
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.definitions.source.inputs import names_read_at_once, replace_sites
from nbsafe.notebook.magics.export import recorded
from nbsafe.notebook.magics.export.functions import FunctionSource, quoted
from nbsafe.notebook.magics.export.recorded import Slot
from nbsafe.notebook.magics.export.source_text import Edit, as_typed, indented, without_ipython
from nbsafe.notebook.magics.export.values import Maker, Values
from nbsafe.notebook.recording.imports import import_lines
from nbsafe.notebook.recording.literals import literal
from nbsafe.snapshot.sending.origin import Origin

_CONTAINERS = (list, dict, set)
_IPYTHONS = ("In", "Out", "exit", "get_ipython", "open", "quit")


class Statement(NamedTuple):
    """One statement of the module, and what it must be given to make what it made in the notebook."""

    source: str
    inputs: dict[str, object]  # the globals that it reads as it runs, as they were then
    sites: list[tuple[ast.expr, object]]  # defaults and class attributes that must not be computed again
    edits: list[Edit]


class Needs:
    def __init__(self, origin: Origin, names: Iterable[str], *, everything: bool) -> None:
        self.origin, self.namespace = origin, origin.namespace
        self.values = Values(origin.namespace, {**_imported_objects(origin), **recorded.made_by_setups(origin)})
        self.definitions: dict[Definition, Statement] = {}
        self.functions: dict[FunctionType, Statement] = {}  # the plain ones among those that are no definition
        self.makers: list[Maker] = []
        self.endings: list[str | Slot] = []  # the globals and slots to set once the code stands, each after its needs
        self.attributes: set[str] = set()
        self.magics: list[str] = []  # left out of set-up cells
        self.computes_names = False
        self._seen_names: set[str] = set()
        self._seen: dict[int, object] = {}
        self._holders: Counter[int] = Counter()
        for name in names:
            self._add_name(name)
        for definition in origin.everywhere.values():  # registered with a library, which may call it from anywhere
            self._add_definition(definition)
        for setup in origin.setups:
            if everything or self._exists_for_its_effect(setup):
                self._add_definition(setup)
        while "__subclasses__" in self.attributes and (subclasses := self._unseen_subclasses()):
            self._add_value(subclasses)
        self.shared = {key for key, count in self._holders.items() if count > 1}

    def is_imported(self, name: str, value: object) -> bool:
        return bool(import_lines(name, value, self.origin, ()))

    def is_ipythons(self, name: str) -> bool:
        is_unchanged = name in self.namespace and self.origin.shell_values.get(name, ABSENT) is self.namespace[name]
        return is_unchanged and name in _IPYTHONS

    def setup_of(self, name: str) -> Definition | None:
        """The set-up cell that gave the name its present value, unless that is only an import."""
        if not self.origin.setups.owns(name) or self.is_imported(name, self.namespace[name]):
            return None
        return next((setup for setup in list(self.origin.setups)[::-1] if name in setup.recipe.binds), None)

    def setup_around(self, definition: Definition) -> Definition | None:
        return next(
            (each for each in self.origin.setups if definition.recipe.serial in each.recipe.inner.values()), None
        )

    def _exists_for_its_effect(self, setup: Definition) -> bool:
        """It binds nothing, so it is there to set a library's options, on which any result may depend."""
        return all(self.is_imported(name, self.namespace.get(name)) for name in setup.recipe.binds)

    def _unseen_subclasses(self) -> list[type]:
        bases = {id(each.obj) for each in self.definitions}
        current = [each for each in list(self.origin.definitions.values()) if each.is_current]
        classes = [each.obj for each in current if each not in self.definitions and isinstance(each.obj, type)]
        return [cls for cls in classes if not bases.isdisjoint(map(id, cls.__bases__))]

    def _add_name(self, name: str) -> None:
        if name not in self._seen_names:
            self._seen_names.add(name)
            self._add_global(name, self.namespace.get(name, ABSENT))
            self.endings.append(name)

    def _add_global(self, name: str, value: object) -> None:
        if value is self.namespace.get(name) and (setup := self.setup_of(name)):
            self._add_definition(setup)
            self._add_value(value if registry.is_portable(value) else None)
        elif value is not ABSENT and not self.is_imported(name, value) and not self.is_ipythons(name):
            self._add_value(value)

    def _add_value(self, value: object) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        contents = self.values.contents(value)
        self._holders.update(contents.shareable.keys())
        for code in contents.code:
            self._seen[id(code)] = code
            if found := registry.locate(code):
                self._add_definition(found[0])
            elif id(code) in self.values.global_names:
                self._add_name(self.values.global_names[id(code)])
            elif type(code) is Maker and code not in self.makers:
                self.makers.append(code)
                self._add_reads(usage_of(code.function.__code__))
            elif self.values.is_notebooks_function(code) and code not in self.functions:
                self.functions[code] = statement = self._function(self.values.maker_of(code).source)
                self._add_statement(statement)
                self._add_reads(usage_of(code.__code__))

    def _add_reads(self, usage: Any) -> None:
        self.attributes |= usage.attributes
        self.computes_names |= usage.computes_names
        for name in usage.reads:
            self._add_name(name)

    def _add_statement(self, statement: Statement) -> None:
        for name, value in statement.inputs.items():
            self._add_global(name, value)
        for _, value in statement.sites:
            self._add_value(value)

    def _add_definition(self, definition: Definition) -> None:
        if definition in self.definitions or definition.owner is not self.origin:
            return
        slots = recorded.slots(definition)
        if setup := self.setup_around(definition):
            self.definitions[definition] = Statement("", {}, [], [])
            self._add_definition(setup)
            slots = [slot for slot in slots if not slot.is_original]
        else:
            statement = self._setup(definition) if definition.kind == "setup" else self._statement(definition, slots)
            self.definitions[definition] = statement
            self._add_statement(statement)
            slots = [slot for slot in slots if not self._is_made_again(slot, statement)]
        self._add_reads(recorded.usage(definition))
        for other in recorded.related(definition):
            self._add_definition(other)
        for slot in slots:
            self._add_value(None if slot.value is ABSENT else slot.value)
            self.endings.append(slot)

    def _setup(self, setup: Definition) -> Statement:
        source, magics = without_ipython(setup.source)
        self.magics += map(as_typed, magics)
        read = recorded.globals_read(setup).items()
        inputs = {name: self._now_or_then(name, value) for name, value in read if not self.is_ipythons(name)}
        bound = [name for magic in magics for name in statements.bound_names(magic) if name in self.namespace]
        return Statement(source, inputs | {name: self.namespace[name] for name in bound}, [], [])

    def _statement(self, definition: Definition, slots: list[Slot]) -> Statement:
        source = indented(definition.source)
        tree = statements.parse_quietly(source).body[0]
        direct = names_read_at_once([tree])
        inputs = {
            # A decorator may fill the container that it reads, so that gets a copy.
            name: value if type(value) in _CONTAINERS and name not in direct else self._now_or_then(name, value)
            for name, value in recorded.globals_read(definition).items()
        }
        inputs |= {name: self.namespace[name] for name in direct if name not in inputs and self.setup_of(name)}
        kept, nodes = recorded.site_values(definition), dict[ast.expr, object]()

        def note(number: int, role: str, node: ast.expr) -> ast.expr:
            if number in kept:
                for inner in ast.walk(node):
                    nodes.pop(inner, None)  # type: ignore[call-overload]
                nodes[node] = kept[number]
            return node

        replace_sites(tree, note)
        originals, sites = [slot.value for slot in slots if slot.is_original], []
        for node, value in nodes.items():
            if not self._can_be_looked_up(node, value, inputs):
                same = next((i for i, each in enumerate(originals) if self.values.are_equal(each, value)), None)
                sites.append((node, value if same is None else originals.pop(same)))
        return Statement(source, inputs, sites, [])

    def _function(self, source: FunctionSource) -> Statement:
        inputs: dict[str, object] = {}
        sites = [(node, value) for node, value in source.defaults if not self._can_be_looked_up(node, value, inputs)]
        edits = []
        for annotation in source.annotations:
            names = [name for name in names_read_at_once([annotation]) if not hasattr(builtins, name)]
            if all(self.is_imported(name, self.namespace.get(name)) for name in names):
                inputs |= {name: self.namespace[name] for name in names}
            else:
                edits.append(quoted(annotation))
        return Statement(source.text([]), inputs, sites, edits)

    def _now_or_then(self, name: str, then: object) -> object:
        """The notebook's own object if it is unchanged, since others may hold it too."""
        now = self.namespace.get(name, ABSENT)
        return now if now is not ABSENT and self.values.are_equal(now, then) else then

    def _can_be_looked_up(self, node: ast.expr, value: object, inputs: dict[str, object]) -> bool:
        """Whether the expression is a name that still has this value. If so, that name joins the inputs."""
        found = self._looked_up(node)
        if found is ABSENT or not self.values.are_equal(found, value):
            return False
        (name,) = names_read_at_once([node])
        return inputs.setdefault(name, self.namespace[name]) is self.namespace[name]

    def _looked_up(self, node: ast.expr) -> object:
        if isinstance(node, ast.Attribute) and isinstance(owner := self._looked_up(node.value), ModuleType | type):
            is_settled = isinstance(owner, ModuleType) or registry.is_portable(vars(owner).get(node.attr))
            with contextlib.suppress(Exception):
                return getattr(owner, node.attr) if is_settled else ABSENT
        return self.namespace.get(node.id, ABSENT) if isinstance(node, ast.Name) else ABSENT

    def _is_made_again(self, slot: Slot, statement: Statement) -> bool:
        """Whether running the statement certainly leaves this value in the slot."""
        how, which = slot.step
        if how == parts.DISPATCH:
            found = registry.locate(slot.value[0]) if slot.value is not ABSENT else None
            return slot.value is ABSENT or (found is not None and found[0] in recorded.related(slot.definition))
        if not slot.is_original:
            return False
        given = [*statement.inputs.values(), *(value for _, value in statement.sites)]
        if type(slot.value) not in ATOMS and any(slot.value is each for each in given):
            return True
        if self.values.contents(slot.value).problem:  # such as a lock, which the statement itself makes
            return True
        is_written = how in (parts.DEFAULT, parts.KEYWORD) or which in _class_attributes(statement.source)
        is_constant = literal(slot.value) is not None and not self.values.contents(slot.value).shareable
        return is_written and (is_constant or parts.is_code(slot.value))


def _class_attributes(source: str) -> set[str]:
    classes = [node for node in ast.walk(statements.parse_quietly(source)) if isinstance(node, ast.ClassDef)]
    assignments = [each for cls in classes for each in cls.body if isinstance(each, ast.Assign | ast.AnnAssign)]
    return {"__doc__", *(name for each in assignments if each.value for name in statements.bound_names(each))}


def _imported_objects(origin: Origin) -> dict[int, str]:
    """A library's registries and markers, as in `from dataclasses import MISSING`."""
    values = {name: origin.namespace.get(name) for name in origin.imports.names}
    return {
        id(value): name
        for name, value in values.items()
        if origin.import_source(name, value) and not parts.is_code(value) and not isinstance(value, (tuple, *ATOMS))
    }
