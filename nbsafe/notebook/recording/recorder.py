"""Turns the statements of a portable cell into definitions as they run. The rewritten cell calls these functions."""

from __future__ import annotations
import __future__

import ast
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from inspect import CO_OPTIMIZED
from types import FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar

import xxhash

from nbsafe.definitions import modules, parts, registry
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.inputs import names_called_at_once, names_read_at_once
from nbsafe.diagnostics import notices
from nbsafe.hooks.faults import surviving
from nbsafe.hooks.state import InheritedState
from nbsafe.notebook.history import CellRun, Nesting
from nbsafe.notebook.recording import makers, registrars
from nbsafe.notebook.recording.candidates import Candidate, Reading
from nbsafe.notebook.recording.kept_entries import KeptEntries
from nbsafe.notebook.recording.module_files import ModuleFile
from nbsafe.notebook.recording.witness import Witness
from nbsafe.snapshot.records import Recipe, Step
from nbsafe.snapshot.sending.inspection import why_not_sendable
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.record import Given, Record

T = TypeVar("T")
_FUTURE_FLAGS = __future__.annotations.compiler_flag

_RISK = "this definition may not be portable"


class Altered(NamedTuple):
    """What may differ from what a statement alone makes, some time after it ran."""

    values: Collection[int] = ()  # the ids of objects that were attached later, and so are not its parts
    slots: Callable[[Any], Iterable[Step]] = lambda part: ()


_UNALTERED = Altered()


class Running(InheritedState):
    def __init__(self) -> None:
        self.cells: dict[int, PortableCell] = {}


running = Running.here().cells


def define(cell: int, index: int) -> Callable[[T], T]:
    """Called before the statement's decorators are evaluated. What it returns gets the finished object."""
    with surviving("starting to record a definition", _RISK):
        frame = sys._getframe(1)
        if cell in running and running[cell].is_at_top_level(frame):
            return running[cell].begin(index, frame)
    return lambda made: made


def keep(cell: int, site: int, value: T) -> T:
    with surviving("keeping a default or class attribute", "workers will compute it again"):
        if cell in running and (witness := running[cell].witness):
            witness.see_site(site, value)
    return value


def finish_setup(cell: int, last_value: object = None) -> object:
    with surviving("recording a set-up cell", "workers may not run it"):
        frame = sys._getframe(1)
        if cell in running and running[cell].is_at_top_level(frame):
            running[cell].finish_setup(frame)
    return last_value


def forget_finished() -> None:
    now = Nesting.here()
    for number in [number for number, cell in list(running.items()) if cell.nesting.has_ended_by(now)]:
        del running[number]


class PortableCell:
    def __init__(
        self, origin: Origin, run: CellRun, file: ModuleFile, source: str, filename: str, found: dict[int, Candidate]
    ) -> None:
        self._origin, self._run, self._file = origin, run, file
        self._source, self._filename, self._candidates = source, filename, found
        self.nesting = Nesting.here()
        self.witness: Witness | None = None  # of the statement that is running
        self._setup: _Setup | None = None

    def begin_setup(self, tree: ast.Module) -> None:
        self._setup = _Setup(self._origin, tree)

    def is_at_top_level(self, frame: FrameType) -> bool:
        """`%%timeit` runs its body inside a function."""
        return not frame.f_code.co_flags & CO_OPTIMIZED and frame.f_locals is self._origin.namespace

    def begin(self, index: int, frame: FrameType) -> Callable[[T], T]:
        candidate, origin, self.witness = self._candidates[index], self._origin, None
        targets = registrars.registered_on(candidate.statement, origin)
        is_made = candidate.kind not in ("call", "assignment") or makers.is_maker_call(candidate.statement, origin)
        kept = None if self._setup else KeptEntries(candidate.statement, origin)
        witness = self.witness = (
            Witness(origin, self._setup.binds if self._setup else ()) if is_made or targets else None
        )
        if witness is not None:
            witness.see_names(candidate.essentials)
        flags = frame.f_code.co_flags & _FUTURE_FLAGS

        def finish(made: T) -> T:
            self.witness = None
            with surviving(f"recording `{candidate.name}`", _RISK):
                definition = self._record(index, witness, made, targets, flags) if witness else None
                if kept:
                    kept.send(definition)
            return made

        return finish

    def record_existing(
        self,
        index: int,
        made: object,
        flags: int,
        sites: dict[int, object],
        names: dict[str, object],
        altered: Altered = _UNALTERED,
    ) -> Definition | None:
        """For a statement that has run already. `names` are the values that its globals had then, where they differ."""
        candidate, witness = self._candidates[index], Witness(self._origin, (), names)
        witness.see_names(candidate.essentials)
        for number, value in sites.items():
            witness.see_site(number, value)
        targets = registrars.registered_on(candidate.statement, self._origin)
        return self._record(index, witness, made, targets, flags, altered)

    def _record(
        self,
        index: int,
        witness: Witness,
        made: Any,
        targets: list[Definition | None],
        flags: int,
        altered: Altered = _UNALTERED,
    ) -> Definition | None:
        candidate, origin = self._candidates[index], self._origin
        uses_numba = makers.uses_numba(candidate.statement, origin)
        if uses_numba and (function := _compiled_at_once(made)):
            witness.see_reads_of([function])
        given, reading = witness.conclude(candidate, made)
        given.identities.update(altered.values)
        given.altered = altered.slots
        if (same := registry.definition_of(made)) and same not in targets:
            targets.append(same)  # as in `Point = dataclass(Point)`: the statement changed an older definition
        made_parts = parts.find_parts(made, given.identities) if candidate.name and _is_code(made, candidate) else {}
        if not made_parts and not targets:
            return None
        if reading.awaits or (given.unsendable and made_parts and why_not_sendable(made) is None):
            return None  # no worker could run the statement, so the object goes by value
        kind = "call" if not made_parts else "class" if isinstance(made, type) else "function"
        freezes = uses_numba or (
            kind == "function" and candidate.kind != "alias" and not _is_as_written(made, candidate)
        )
        recipe = self._recipe(next(origin.serials), candidate.name, kind, flags, given)
        recipe = recipe._replace(line=candidate.line, source=candidate.source, freezes=freezes)
        definition = self._enter(recipe, made if candidate.name else None, made_parts, given)
        modules.publish(definition, take_over=True)
        for target in targets:
            _register(definition, target, origin, _registration_key(candidate, uses_numba))
        if self._setup:
            self._setup.note(index, definition)
        self._file.add(definition, candidate)
        return definition

    def _recipe(self, serial: int, name: str, kind: str, flags: int, given: Given) -> Recipe:
        cell = "a cell" if self._run.count is None else f"In [{self._run.count}]"
        inputs = dict.fromkeys(given.inputs, "")
        return Recipe(
            serial, name, kind, self._file.name, cell, self._filename, 1, self._source, flags, {**inputs}, False, {}, ()
        )

    def _enter(self, recipe: Recipe, made: object, made_parts: dict[Any, Any], given: Given) -> Definition:
        text = f"{recipe.module}\0{recipe.line}\0{recipe.source}".encode(errors="replace")
        recipe = recipe._replace(order=recipe.serial, digest=xxhash.xxh64_intdigest(text) >> 2)
        definition = Definition(recipe, self._origin, self._origin.namespace, made, made_parts)
        definition.record = Record(definition, given)
        self._origin.add(definition)
        self._origin.revision += 1
        return definition

    def finish_setup(self, frame: FrameType) -> None:
        setup, origin = self._setup, self._origin
        assert setup is not None
        flags = frame.f_code.co_flags & _FUTURE_FLAGS
        inner = {index: definition for index, definition in setup.inner.items() if setup.runs[index] == 1}
        binds = tuple(name for name in setup.binds if name in origin.namespace)
        recipe = self._recipe(setup.serial, "", "setup", flags, setup.given)
        recipe = recipe._replace(inner={index: each.recipe.serial for index, each in inner.items()}, binds=binds)
        definition = self._enter(recipe, None, {}, setup.given)
        definition.keeps += inner.values()
        origin.setups.add(definition, self._run.cell_id)
        origin.revision += 1
        notices.setup_runs_in_workers()


class _Setup:
    """A set-up cell that is still running. It takes its serial first, so that a worker starts it before its parts."""

    def __init__(self, origin: Origin, tree: ast.Module) -> None:
        self.serial = next(origin.serials)
        self.binds = dict.fromkeys(name for statement in tree.body for name in statements.bound_names(statement))
        self.inner: dict[int, Definition] = {}
        self.runs: Counter[int] = Counter()
        self.given = Given()
        called = {name for statement in tree.body for name in names_called_at_once(statement)}
        reading = Reading(names_read_at_once(tree.body), called, False)
        witness = Witness(origin)
        witness.see_names(reading)
        witness.add_names(self.given, reading.names)

    def note(self, index: int, definition: Definition) -> None:
        self.inner[index] = definition
        self.runs[index] += 1


def _is_code(made: object, candidate: Candidate) -> bool:
    """A decorator may run its function and return data, which must never be computed again."""
    return candidate.kind in ("alias", "assignment") or callable(made) or hasattr(type(made), "__get__")


def _is_as_written(made: object, candidate: Candidate) -> bool:
    """As opposed to a wrapper, which may remember results."""
    if candidate.kind != "function":
        return not callable(made)
    return type(made) is FunctionType and made.__code__.co_name == candidate.name and not made.__closure__


def _compiled_at_once(made: Any) -> object:
    """The function behind a numba object that was given signatures, and so has read its globals already."""
    from nbsafe.compiled import kinds

    is_compiled = any(getattr(made, evidence, None) for evidence in ("signatures", "types", "address"))
    return kinds.function_of(made) if is_compiled else None


def _registration_key(candidate: Candidate, uses_numba: bool) -> str:
    """An edited registration replaces the old one. numba keeps both, so there they must both go."""
    statement = candidate.statement
    if uses_numba or not isinstance(statement, statements.SCOPES):
        return candidate.source
    heading = [*statement.decorator_list, *([statement.args] if not isinstance(statement, ast.ClassDef) else [])]
    return " ".join([candidate.name, *map(ast.dump, heading)])


def _register(definition: Definition, target: Definition | None, origin: Origin, key: str) -> None:
    table = target.record.registrants if target and target.record else origin.everywhere
    table.pop(key, None)
    table[key] = definition
