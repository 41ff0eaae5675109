"""Makes a definition from a statement that has run in the kernel and from what a witness saw of it.

A portable cell does this for each statement as it runs, and `%portable add` does it later, from a recording. This file
needs the picklers, so it is imported only once some code is portable.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Collection
from types import FunctionType
from typing import Any

import xxhash

from nbsafe.definitions import modules, parts, registry
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.inputs import names_called_at_once, names_read_at_once
from nbsafe.diagnostics import notices
from nbsafe.notebook.recording import makers, registrars
from nbsafe.notebook.recording.candidates import Candidate, CellCode, StatementReads
from nbsafe.notebook.recording.kept_entries import KeptEntries
from nbsafe.notebook.recording.module_files import ModuleFile, ModuleFiles
from nbsafe.notebook.recording.names import Names
from nbsafe.notebook.recording.unmarked import Recollection
from nbsafe.notebook.recording.witness import Witness
from nbsafe.snapshot.records import Path, Recipe
from nbsafe.snapshot.sending.inspection import why_not_sendable
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.record import Given, Record


class Publisher:
    """Publishes the definitions of one piece of a cell's code."""

    def __init__(self, origin: Origin, code: CellCode, files: ModuleFiles) -> None:
        self._origin, self._code = origin, code
        self._file = ModuleFile(files, code.source, code.module_namers)
        self._setup: _RunningSetup | None = None

    def observe(self, index: int, flags: int) -> _Statement:
        """Starts to watch a statement that is about to run."""
        names = Names(self._origin)
        statement = _Statement(self, self._code, index, flags, names, self._code.binds if self._setup else ())
        if self._setup is None:  # workers run all of a set-up cell, so its libraries keep their own entries
            statement.kept_entries = KeptEntries(statement.candidate.statement, names)
        return statement

    def publish_recalled(self, recalled: Recollection) -> Definition | None:
        """Publishes a statement that ran earlier, by showing a witness the values that it saw then."""
        names = Names(self._origin, recalled.names)
        statement = _Statement(self, self._code, recalled.recording.index, recalled.recording.flags, names, ())
        statement.given.identities.update(recalled.attached)
        statement.given.altered = recalled.altered
        for number, value in recalled.sites.items():
            statement.see_site(number, value)
        definition = self.publish(statement, recalled.made)
        for name in recalled.copied_names.intersection(statement.given.inputs):
            statement.given.inputs[name].let_go()
        return definition

    def publish(self, statement: _Statement, made: Any) -> Definition | None:
        """Gives None if the statement turns out not to be a definition. What it made then travels as a value."""
        candidate, witness, given, targets = statement.candidate, statement.witness, statement.given, statement.targets
        if witness is None:
            return None
        uses_numba = makers.uses_numba(candidate.statement, statement.names)
        if uses_numba:
            witness.see_reads_of(makers.compiled_functions(made))
        reads = witness.conclude(candidate, made, given)
        if (older := registry.definition_of(made)) and older not in targets:
            targets.append(older)  # as in `Point = dataclass(Point)`: the statement changed an older definition
        made_parts = parts.find_parts(made, given.identities) if candidate.may_have_defined(made) else {}
        if not made_parts and not targets:
            return None
        if reads.awaits or (given.unsendable and made_parts and why_not_sendable(made) is None):
            return None  # no worker could run the statement

        kind = "call" if not made_parts else "class" if isinstance(made, type) else "function"
        is_wrapper = kind == "function" and candidate.kind != "alias" and not _is_as_written(made, candidate)
        recipe = self._recipe(next(self._origin.serials), kind, statement.flags, given)._replace(
            name=candidate.name, line=candidate.line, source=candidate.source, freezes=uses_numba or is_wrapper
        )
        definition = self._add_to_origin(recipe, made if candidate.name else None, made_parts, given)
        modules.publish(definition, take_over=True)
        for target in targets:
            self._register(definition, target, _registration_key(candidate, uses_numba))
        if self._setup:
            self._setup.definitions[statement.index] = definition
            self._setup.runs[statement.index] += 1
        self._file.add(definition, candidate)
        return definition

    def begin_setup(self, tree: ast.Module) -> None:
        self._setup = _RunningSetup(self._origin, tree)

    def finish_setup(self, flags: int) -> None:
        """Makes a definition of the whole set-up cell, which has run to its end."""
        setup, origin = self._setup, self._origin
        assert setup is not None
        # In a worker, these statements are replaced by their definitions. One in a loop has several, and is run again.
        inner = {index: definition for index, definition in setup.definitions.items() if setup.runs[index] == 1}
        recipe = self._recipe(setup.serial, "setup", flags, setup.given)._replace(
            inner={index: definition.recipe.serial for index, definition in inner.items()},
            binds=tuple(name for name in self._code.binds if name in origin.namespace),
        )
        definition = self._add_to_origin(recipe, None, {}, setup.given)
        definition.keeps += inner.values()
        origin.setups.add(definition, self._code.run.cell_id)
        origin.revision += 1
        notices.setup_runs_in_workers()

    def _recipe(self, serial: int, kind: str, flags: int, given: Given) -> Recipe:
        """The recipe for all of the code. The keys of its inputs are filled in by each snapshot."""
        count = self._code.run.count
        return Recipe(
            serial=serial,
            name="",
            kind=kind,
            module=self._file.name,
            cell="a cell" if count is None else f"In [{count}]",
            filename=self._code.filename,
            line=1,
            source=self._code.source,
            flags=flags,
            inputs=dict.fromkeys(given.inputs, ""),
            freezes=False,
            inner={},
            binds=(),
            order=serial,
        )

    def _add_to_origin(self, recipe: Recipe, made: object, made_parts: dict[Path, Any], given: Given) -> Definition:
        """Makes the definition and its record. The digest names the statement in any kernel that runs the same cell."""
        text = f"{recipe.module}\0{recipe.line}\0{recipe.source}".encode(errors="replace")
        recipe = recipe._replace(digest=xxhash.xxh64_intdigest(text) >> 2)
        definition = Definition(recipe, self._origin, self._origin.namespace, made, made_parts)
        definition.record = Record(definition, given)
        self._origin.add(definition)
        self._origin.revision += 1
        return definition

    def _register(self, definition: Definition, target: Definition | None, key: str) -> None:
        """Has the definition go along with `target`, or with every task."""
        table = target.record.registrants if target and target.record else self._origin.everywhere
        table.pop(key, None)  # so that it comes last, as it ran last
        table[key] = definition


class _Statement:
    """One run of a statement that is to be published."""

    def __init__(
        self, publisher: Publisher, code: CellCode, index: int, flags: int, names: Names, setup_binds: Collection[str]
    ) -> None:
        self._publisher, self.index, self.flags, self.names = publisher, index, flags, names
        self.candidate = code.candidates[index]
        self.targets = registrars.registered_on(self.candidate.statement, names)
        self.given = Given()
        self.kept_entries: KeptEntries | None = None
        self.witness: Witness | None = None
        if self.targets or makers.makes(self.candidate.statement, names):
            self.witness = Witness(names, setup_binds)
            self.witness.see_names(self.candidate.essentials)

    def see_site(self, number: int, value: object) -> None:
        if self.witness is not None:
            self.witness.see_site(number, value)

    def finish(self, made: object) -> None:
        definition = self._publisher.publish(self, made)
        if self.kept_entries is not None:
            self.kept_entries.send(definition)


class _RunningSetup:
    """A set-up cell that is still running. It takes its serial first, so that a worker starts it before its parts."""

    def __init__(self, origin: Origin, tree: ast.Module) -> None:
        self.serial = next(origin.serials)
        self.definitions: dict[int, Definition] = {}  # by the index of the statement
        self.runs: Counter[int] = Counter()
        self.given = Given()
        called = {name for statement in tree.body for name in names_called_at_once(statement)}
        reads = StatementReads(names_read_at_once(tree.body), called, awaits=False)
        witness = Witness(Names(origin))
        witness.see_names(reads)
        witness.give_names(self.given, reads.names)


def _is_as_written(made: object, candidate: Candidate) -> bool:
    """Whether it is the plain function that the statement spells out. A wrapper may remember results."""
    if candidate.kind != "function":
        return not callable(made)
    return type(made) is FunctionType and made.__code__.co_name == candidate.name and not made.__closure__


def _registration_key(candidate: Candidate, uses_numba: bool) -> str:
    """A later registration with the same key replaces an earlier one.

    The key leaves a function's body out, so that editing it replaces the old one. numba keeps both, so there both go.
    """
    statement = candidate.statement
    if uses_numba or not isinstance(statement, statements.SCOPES):
        return candidate.source
    heading: list[ast.AST] = [*statement.decorator_list]
    if isinstance(statement, statements.FUNCTIONS):
        heading.append(statement.args)
    return " ".join([candidate.name, *map(ast.dump, heading)])
