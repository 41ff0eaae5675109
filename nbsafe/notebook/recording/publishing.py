"""Makes a definition from a statement that runs in the kernel, and keeps the inputs that a worker will need for it.

    @times(FACTOR)
    def scaled(x, salt=random.random(), lock=threading.Lock()): ...

A `Witness` watches the statement. Here the inputs are `times` and `FACTOR` as they are now, and the number that `salt`
got. The lock cannot be pickled, so a worker evaluates that default again, and `threading` is an input too. The
`Publisher` then makes the definition, and gives it its generated module.

A portable cell does this as each statement runs, and `%portable add` does it later, from a recording. This file needs
the picklers, so it is imported only once some code is portable.
"""

from __future__ import annotations

import ast
import enum
from collections import Counter
from collections.abc import Collection, Iterable
from types import FunctionType
from typing import Any, NamedTuple

import xxhash

from nbsafe.definitions import modules, parts, registry
from nbsafe.definitions.parts import ABSENT, is_code, is_instance, is_plain_data, own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.inputs import ARGUMENT, ATTRIBUTE, BASE, names_called_at_once, names_read_at_once
from nbsafe.diagnostics import notices
from nbsafe.notebook.recording import makers
from nbsafe.notebook.recording.candidates import Candidate, CellCode, Site, StatementReads
from nbsafe.notebook.recording.kept_entries import KeptEntries
from nbsafe.notebook.recording.makers import Names
from nbsafe.notebook.recording.module_files import ModuleFile, ModuleFiles
from nbsafe.notebook.recording.unmarked import Recollection
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.pickling.values import not_sent
from nbsafe.snapshot.placeholder import Placeholder
from nbsafe.snapshot.records import Path, Recipe
from nbsafe.snapshot.sending.inputs import Input
from nbsafe.snapshot.sending.inspection import why_not_sendable
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.record import Given, Record
from nbsafe.snapshot.sending.search import search


class Publisher:
    """Publishes the definitions of one piece of a cell's code."""

    def __init__(self, origin: Origin, code: CellCode, files: ModuleFiles) -> None:
        self._origin, self._code = origin, code
        self._file = ModuleFile(files, code.source, code.module_namers)
        self._setup: _RunningSetup | None = None

    def observe(self, index: int, flags: int) -> _PortableRun:
        """Starts to watch a statement that is about to run."""
        names = Names(self._origin)
        statement = _PortableRun(self, self._code, index, flags, names, self._code.binds if self._setup else ())
        if self._setup is None:  # workers run all of a set-up cell, so its libraries keep their own entries
            statement.kept_entries = KeptEntries(statement.candidate.statement, names)
        return statement

    def publish_recalled(self, recalled: Recollection) -> Definition | None:
        """Publishes a statement that ran earlier, by showing a witness the values that it saw then."""
        names = Names(self._origin, recalled.names)
        statement = _PortableRun(self, self._code, recalled.recording.index, recalled.recording.flags, names, ())
        statement.given.identities.update(recalled.attached)
        statement.given.altered = recalled.altered
        for number, value in recalled.sites.items():
            statement.see_site(number, value)
        definition = self.publish(statement, recalled.made)
        for name in recalled.copied_names.intersection(statement.given.inputs):
            statement.given.inputs[name].let_go()
        return definition

    def publish(self, statement: _PortableRun, made: Any) -> Definition | None:
        """Makes the definition of a statement that has just made `made`, and publishes it.

        Gives None if the statement turns out not to be a definition. What it made then travels as a value. So it is
        with a call that is neither a maker nor a registrar, and with a decorator that returned data.
        """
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
        # It awaits something; or it read a value that cannot be sent, while the object that it made can be.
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
        """Notes what a set-up cell is about to read, before any of it runs."""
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
        """A recipe whose source is all of this code, as a set-up cell needs it. `publish` narrows it to one statement.

        The keys of its inputs are filled in by each snapshot.
        """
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


class _PortableRun:
    """One run of a statement that is to be published: the observer that the recorder reports to in portable code.

    It has no witness if the statement, now that its names can be looked up, is neither a maker nor a registrar.
    """

    def __init__(
        self, publisher: Publisher, code: CellCode, index: int, flags: int, names: Names, setup_binds: Collection[str]
    ) -> None:
        self._publisher, self.index, self.flags, self.names = publisher, index, flags, names
        self.candidate = code.candidates[index]
        self.targets = makers.registered_on(self.candidate.statement, names)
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


class _Seen(NamedTuple):
    """A value that a witness saw, with the `Input` that keeps it as it was then."""

    value: object
    input: Input


class Witness:
    """Keeps the values that one statement sees, and chooses which of them a worker is given.

    1. Before the statement runs, `see_names` keeps the globals that its decorators and bases read. It cannot wait,
       since a decorator may change what it reads.
    2. As it runs, `see_site` keeps the value of each default, class attribute, computed argument and base.
    3. Afterwards, `conclude` chooses the sites to give. A worker evaluates the others again, so the globals that those
       read are given too.
    """

    def __init__(self, names: Names, bound_by_setup: Collection[str] = ()) -> None:
        """`bound_by_setup` are the names of the set-up cell that is running, if the statement is in one."""
        self._names, self._origin, self._bound_by_setup = names, names.origin, bound_by_setup
        self._direct: dict[str, _Seen] = {}  # named by the statement itself
        self._indirect: dict[str, _Seen] = {}  # read by the notebook's functions that it calls
        self._sites: dict[int, _Seen] = {}

    def see_names(self, reads: StatementReads) -> None:
        """Keeps the globals that the statement names, and those that the functions it calls may read."""
        for name in reads.names:
            if name not in self._direct and (value := self._value(name)) is not ABSENT:
                self._direct[name] = self._indirect.get(name) or self._see_global(name, value)
        values = {name: self._direct[name].value for name in reads.names if name in self._direct}
        self.see_reads_of(makers.callees_among(values, reads.called))

    def see_reads_of(self, callees: list[object]) -> None:
        for name, value in makers.globals_read_by(callees, self._value).items():
            if name not in self._indirect:
                self._indirect[name] = self._direct.get(name) or self._see_global(name, value)

    def see_site(self, number: int, value: object) -> None:
        self._sites[number] = _Seen(value, Input(value, self._origin))

    def conclude(self, candidate: Candidate, made: object, given: Given) -> StatementReads:
        """Fills in `given` once the statement has run. Returns what it reads in a worker."""
        for number, seen in self._sites.items():
            self._give_site(given, number, seen, candidate, made)
        reads = candidate.reading(frozenset(number for number in given.inputs if isinstance(number, int)))
        self.see_names(reads)
        self.give_names(given, reads.names)
        return reads

    def _give_site(self, given: Given, number: int, seen: _Seen, candidate: Candidate, made: object) -> None:
        """Makes a site's value an input, unless a worker had better evaluate its expression again.

        Plain data is given, so that `salt=random.random()` is drawn once. These are evaluated again:

            lock=threading.Lock()        it cannot be pickled
            cursor=db.cursor()           a set-up cell gives each worker its own `db`
            class Head(base(3))          a base, unless it holds a global that it read, or read a large one
            mark=dataclasses.MISSING     an imported object, which a copy would not be
            @retry(Policy(3))            an argument that is not plain data
            name = Column()              a descriptor, or an attribute that the metaclass takes away
        """
        site, value = candidate.sites[number], seen.value
        if seen.input.error or any(map(self._is_own_in_workers, site.reads)):
            return
        if site.role == BASE:
            # In `class Head(base(W))`, a worker calls `base` with a copy of `W` as it was. That would be wrong if the
            # base holds `W` itself, which may change; and of a large `W` there is no copy. Then it goes by value.
            read = [self._direct[name] for name in site.reads if name in self._direct]
            held = search([value]).objects
            if any(each.input.is_large or (each.input.dump and id(each.value) in held) for each in read):
                given.inputs[number] = seen.input
            return
        if not is_plain_data(value) or seen.input.definitions or seen.input.usages:
            if site.is_lookup and site.reads and self._names.is_imported(site.reads[0]):
                given.identities.add(id(value))
                given.imported.add(id(value))  # such as `dataclasses.MISSING`: a copy would be some other object
                return
            if site.role == ARGUMENT or (site.role == ATTRIBUTE and not _is_plain_attribute(value, site, made)):
                return
        # A class cannot be made from an input that holds that very class, as `first = Inner(1)` in its body does.
        may_hold_the_class = candidate.kind == "class" and (seen.input.holds_classes or seen.input.usages)
        if not may_hold_the_class:
            given.inputs[number] = seen.input
            if seen.input.is_large and _is_in_a_slot(value, made):
                seen.input.hold_weakly()  # once the notebook replaces it there, it no longer matters and can be freed
        if not may_hold_the_class or not is_instance(value, FunctionType | type):
            given.identities.add(id(value))  # either way, the slot's present value is sent

    def give_names(self, given: Given, direct: Iterable[str]) -> None:
        """Makes inputs of these names, and of the globals that were read through them.

        A name in `direct` whose value cannot be pickled becomes a placeholder, which explains itself if it is used.
        """
        # One that is large or cannot travel is left out: the function that reads it brings its present value.
        wanted = {name: seen for name, seen in self._indirect.items() if not (seen.input.error or seen.input.is_large)}
        wanted.update({name: self._direct[name] for name in direct if name in self._direct})
        for name, seen in wanted.items():
            given.identities.add(id(seen.value))
            if seen.input.error is None:
                given.inputs[name] = seen.input
            else:
                given.unsendable.add(id(seen.value))
                given.inputs[name] = Input(OnLoad(Placeholder, not_sent(f"`{name}`", seen.input.error)), self._origin)

    def _value(self, name: str) -> object:
        """The value of a global that may become an input. ABSENT if it is not bound, or if a worker has its own."""
        is_left_out = name in ("__name__", "__builtins__") or self._is_own_in_workers(name)
        return ABSENT if is_left_out else self._names.get(name)

    def _is_own_in_workers(self, name: str) -> bool:
        """Whether a worker has its own value for the name, from a set-up cell."""
        is_setups = name in self._bound_by_setup or self._origin.setups.owns(name) or self._origin.is_shells(name)
        return is_setups and not is_code(self._origin.namespace.get(name))

    def _see_global(self, name: str, value: object) -> _Seen:
        """Keeps a global's value, or else the way for a worker to import it."""
        source = self._origin.import_source(name, value)
        if call := self._origin.lazy_import(name, value):
            return _Seen(value, Input(OnLoad(*call), self._origin))
        if source is not None and not is_code(value) and not is_plain_data(value):
            # A library's registry or marker. A copy would be no use, so a worker imports its own.
            return _Seen(value, Input(OnLoad(loading.import_name, *source), self._origin))
        return _Seen(value, Input(value, self._origin))


def _is_plain_attribute(value: object, site: Site, made: object) -> bool:
    """Whether the class simply holds the value, which is then neither a descriptor nor an order to its metaclass."""
    if hasattr(type(value), "__get__") or hasattr(type(value), "__set_name__"):
        return False
    if isinstance(made, enum.EnumMeta) and site.attribute in made.__members__:
        return getattr(made.__members__[site.attribute], "value", None) is value
    classes = [made, *(each for each in own_variables(made).values() if is_instance(each, type))]
    return any(own_variables(cls).get(site.attribute, ABSENT) is value for cls in classes)


def _is_in_a_slot(value: object, made: object) -> bool:
    """Whether the finished object holds this very value, as a default, an attribute or in a closure."""
    return any(each is value for part in parts.find_parts(made, ()).values() for _, each in parts.slots_of(part))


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
    """The key under which a registration is kept. A later one with the same key replaces an earlier one.

    The key leaves a function's body out, so that editing it replaces the old one. numba keeps both the old overload and
    the new one, so there the key is the whole source, and both go to workers.
    """
    statement = candidate.statement
    if uses_numba or not isinstance(statement, statements.SCOPES):
        return candidate.source
    heading: list[ast.AST] = [*statement.decorator_list]
    if isinstance(statement, statements.FUNCTIONS):
        heading.append(statement.args)
    return " ".join([candidate.name, *map(ast.dump, heading)])
