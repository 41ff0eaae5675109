"""Makes a definition from a statement that runs in the kernel, and keeps the inputs that a worker will need for it.

    @times(FACTOR)
    def scaled(x, salt=random.random(), lock=threading.Lock()): ...

Here the inputs are `times` and `FACTOR` as they are now, and the number that `salt` got. The lock cannot be pickled, so
a worker evaluates that default again, and `threading` is an input too.

A portable cell does this as each statement runs, and `%portable add` does it later, from a recording. This file needs
the picklers, so it is imported only once some code is portable.
"""

from __future__ import annotations

import ast
import enum
from collections.abc import Collection, Mapping
from types import FunctionType
from typing import Any

import xxhash

from nbsafe.definitions import modules, parts, registry
from nbsafe.definitions.parts import ABSENT, is_code, is_instance, is_plain_data, own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.inputs import ARGUMENT, ATTRIBUTE, BASE, names_read_at_once
from nbsafe.diagnostics import notices
from nbsafe.notebook.recording import makers
from nbsafe.notebook.recording.candidates import Candidate, CellCode, Reads
from nbsafe.notebook.recording.kept_entries import KeptEntries, may_keep
from nbsafe.notebook.recording.module_files import files_of
from nbsafe.on_load import OnLoad
from nbsafe.saved import constants
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.pickling.values import not_sent
from nbsafe.snapshot.placeholder import Placeholder
from nbsafe.snapshot.records import Path, Recipe
from nbsafe.snapshot.sending.inputs import Input
from nbsafe.snapshot.sending.inspection import why_not_sendable
from nbsafe.snapshot.sending.record import Given, Record
from nbsafe.snapshot.sending.search import search


class _Observer:
    """Keeps the globals that a statement or a whole set-up cell reads, and then makes its definition.

    `values` are the globals as the code sees them. `own_names` are those that a set-up cell around it binds.
    """

    def __init__(self, code: CellCode, values: Mapping[str, object], own_names: Collection[str] = ()) -> None:
        self.given = Given()
        self._code, self._origin, self._values, self._own_names = code, code.origin, values, own_names
        self._seen: dict[str | int, tuple[object, Input]] = {}  # by name or site: the value, and a copy of it as it was
        self._indirect: set[str] = set()  # the names that are read by the notebook's functions that the code calls

    def _see_globals(self, reads: Reads, made: object = None) -> None:
        """Keeps the first sight of each global that the code reads, since a decorator may change what it reads."""
        indirect = reads.indirect(self._value, made)
        self._indirect.update(indirect)
        for name in [*reads.names, *indirect]:
            if name not in self._seen and (value := self._value(name)) is not ABSENT:
                self._seen[name] = value, Input(self._import_of(name, value) or value, self._origin)

    def _import_of(self, name: str, value: object) -> OnLoad | None:
        """The way for a worker to import a global, if a copy would be no use, as for a library's registry or marker."""
        if call := self._origin.lazy_import(name, value):
            return OnLoad(*call)
        source = self._origin.import_source(name, value)
        return OnLoad(loading.import_name, *source) if source and not (is_code(value) or is_plain_data(value)) else None

    def _value(self, name: str) -> object:
        """The value of a global that may become an input. ABSENT if it is not bound, or if a worker has its own."""
        is_left_out = name in ("__name__", "__builtins__") or self._is_own_in_workers(name)
        return ABSENT if is_left_out else self._values.get(name, ABSENT)

    def _is_own_in_workers(self, name: str) -> bool:
        """Whether a worker has its own value for the name, from a set-up cell."""
        is_setups = name in self._own_names or self._origin.setups.owns(name) or self._origin.is_shells(name)
        return is_setups and not is_code(self._origin.namespace.get(name))

    def _give_globals(self, names: list[str]) -> None:
        """Makes inputs of these globals, and of those that were read through them.

        One of the first kind that cannot be pickled becomes a placeholder, which explains itself if it is used. One of
        the second is left out if it is large or cannot travel: the function that reads it brings its present value.
        """
        for name, (value, kept) in self._seen.items():
            if name in names or (name in self._indirect and not (kept.error or kept.is_large)):
                self.given.identities.add(id(value))
                self.given.inputs[name] = kept
                if kept.error is not None:
                    self.given.unsendable.add(id(value))
                    self.given.inputs[name] = Input(
                        OnLoad(Placeholder, not_sent(f"`{name}`", kept.error)), self._origin
                    )

    def _define(self, serial: int, made: object, made_parts: dict[Path, Any], **fields: Any) -> Definition:
        """Makes the definition, with a recipe that has these fields, and enters it in the notebook.

        The recipe's digest names the statement in any kernel that runs the same cell. The keys of its inputs are filled
        in by each snapshot.
        """
        code, origin = self._code, self._origin
        text = f"{code.module}\0{fields['line']}\0{fields['source']}".encode(errors="replace")
        recipe = Recipe(
            serial=serial,
            order=serial,
            module=code.module,
            cell="a cell" if code.run.count is None else f"In [{code.run.count}]",
            filename=code.filename,
            flags=code.flags,
            inputs=dict.fromkeys(self.given.inputs, ""),
            digest=xxhash.xxh64_intdigest(text) >> 2,
            **{"name": "", "freezes": False, "inner": {}, "binds": (), **fields},
        )
        definition = Definition(recipe, origin, origin.namespace, made, made_parts)
        definition.record = Record(definition, self.given)
        origin.add(definition)
        origin.revision += 1
        return definition


class SetupCell(_Observer):
    """A set-up cell that is about to run. It takes its serial first, so that a worker starts it before its parts."""

    def __init__(self, code: CellCode, tree: ast.Module) -> None:
        super().__init__(code, code.origin.namespace)
        # By the statement's index. A worker uses these in place of the statements. One in a loop has None, and runs.
        self.inner: dict[int, Definition | None] = {}
        self._serial, reads = next(code.origin.serials), Reads.of(tree.body)
        self._see_globals(reads)
        self._give_globals(reads.names)

    def finish(self) -> None:
        """Makes a definition of the whole cell, which has run to its end."""
        code = self._code
        inner = {index: each.recipe.serial for index, each in self.inner.items() if each}
        binds = tuple(name for name in code.binds if name in code.origin.namespace)
        definition = self._define(
            self._serial, None, {}, kind="setup", line=1, source=code.source, inner=inner, binds=binds
        )
        definition.keeps += self.inner.values()
        code.origin.setups.add(definition, code.run.cell_id)
        code.origin.revision += 1
        notices.setup_runs_in_workers()


class Witness(_Observer):
    """Watches one run of a statement in portable code, and publishes what it makes.

    1. Before the statement runs, it keeps the globals that its decorators and bases read.
    2. As it runs, `see_site` keeps the value of each default, class attribute, computed argument and base.
    3. Afterwards, `finish` chooses the sites whose values a worker is given. A worker evaluates the others again, so
       the globals that those read are given too.
    """

    def __init__(self, candidate: Candidate, values: Mapping[str, object], setup: SetupCell | None = None) -> None:
        super().__init__(candidate.code, values, candidate.code.binds if setup else ())
        self._candidate, self._setup = candidate, setup
        self._callees = makers.callees_of(candidate.statement, self._origin, values)
        self._targets = [target for callee in self._callees for target in callee.targets()]
        self._is_repeated = bool(self._targets) or all(each.is_maker for each in self._callees if each.is_call)
        # Workers run all of a set-up cell, so its libraries keep their own entries.
        watched = [each for each in self._callees if not setup and may_keep(each, is_bare=candidate.kind == "call")]
        self._kept_entries = [KeptEntries(callee, self._origin) for callee in watched]
        if self._is_repeated:
            self._see_globals(candidate.reads(candidate.slot_sites))

    def see_site(self, number: int, value: object) -> None:
        if self._is_repeated:
            self._seen[number] = value, Input(value, self._origin)

    def finish(self, made: object) -> None:
        """Called with what the statement made."""
        definition = self.publish(made) if self._is_repeated else None
        for entries in self._kept_entries:
            entries.send(definition)

    def publish(self, made: Any) -> Definition | None:
        """Makes the definition, and publishes it. None if the statement turns out not to be one.

        What it made then travels as a value. So it is with a decorator that returned data, and with a statement that no
        worker could run: one that awaits, or that read a value which cannot be sent, while what it made can be.
        """
        candidate, given, targets = self._candidate, self.given, self._targets
        for number in [number for number in candidate.sites if number in self._seen]:
            self._give_site(number, made)
        reads = candidate.reads(frozenset(map(int, given.inputs)))
        self._see_globals(reads, made)
        self._give_globals(reads.names)
        if (older := registry.definition_of(made)) and older not in targets:
            targets.append(older)  # as in `Point = dataclass(Point)`: the statement changed an older definition
        made_parts = parts.find_parts(made, given.identities) if candidate.may_have_defined(made) else {}
        is_better_as_value = given.unsendable and made_parts and why_not_sendable(made) is None
        if not (made_parts or targets) or reads.awaits or is_better_as_value:
            return None

        kind = "call" if not made_parts else "class" if isinstance(made, type) else "function"
        uses_numba = any(callee.package == "numba" for callee in self._callees)
        freezes = uses_numba or (kind == "function" and _may_remember(made, candidate))
        fields = {"name": candidate.name, "kind": kind, "line": candidate.line, "source": candidate.source}
        obj = made if candidate.name else None
        definition = self._define(next(self._origin.serials), obj, made_parts, freezes=freezes, **fields)
        modules.publish(definition, take_over=True)
        for target in targets:
            table = target.record.registrants if target and target.record else self._origin.everywhere
            key = candidate.source if uses_numba else _registration_key(candidate)  # numba keeps an older overload too
            table.pop(key, None)  # so that it comes last, as it ran last
            table[key] = definition
        if self._setup:
            self._setup.inner[candidate.index] = None if candidate.index in self._setup.inner else definition
        files_of(self._origin).add(definition.recipe)
        constants.share()  # a task of this very cell may save a file
        return definition

    def _give_site(self, number: int, made: object) -> None:
        """Makes a site's value an input, unless a worker had better evaluate its expression again.

        Plain data is given, so that `salt=random.random()` is drawn once. These are evaluated again:

            lock=threading.Lock()        it cannot be pickled
            cursor=db.cursor()           a set-up cell gives each worker its own `db`
            class Head(base(3))          a base, unless it holds a global that it read, or read a large one
            mark=dataclasses.MISSING     an imported object, which a copy would not be
            @retry(Policy(3))            an argument that is not plain data
            name = Column()              a descriptor, or an attribute that the metaclass takes away
        """
        given, (role, expression), (value, kept) = self.given, self._candidate.sites[number], self._seen[number]
        names = names_read_at_once([expression])
        if kept.error or any(map(self._is_own_in_workers, names)):
            return
        if role == BASE:
            # In `class Head(base(W))`, a worker calls `base` with a copy of `W` as it was. That would be wrong if the
            # base holds `W` itself, which may change; and of a large `W` there is no copy. Then it goes by value.
            read, held = [self._seen[name] for name in names if name in self._seen], search([value]).objects
            if any(copy.is_large or (copy.dump and id(each) in held) for each, copy in read):
                given.inputs[number] = kept
            return
        if not is_plain_data(value) or kept.definitions or kept.usages:
            is_lookup = all(isinstance(node, ast.Name | ast.Attribute | ast.Load) for node in ast.walk(expression))
            if is_lookup and self._origin.is_imported(names[0], self._values.get(names[0], ABSENT)):
                given.identities.add(id(value))
                given.imported.add(id(value))
                return
            if role == ARGUMENT or (role == ATTRIBUTE and not _is_plain_attribute(value, made)):
                return
        # A class cannot be made from an input that holds that very class, as `first = Inner(1)` in its body does.
        may_hold_the_class = self._candidate.kind == "class" and (kept.holds_classes or kept.usages)
        if not may_hold_the_class:
            given.inputs[number] = kept
            if kept.is_large and _is_in_a_slot(value, made):
                kept.hold_weakly()  # once the notebook replaces it there, it no longer matters and can be freed
        if not may_hold_the_class or not is_instance(value, FunctionType | type):
            given.identities.add(id(value))  # either way, the slot's present value is sent


def _is_plain_attribute(value: object, made: object) -> bool:
    """Whether the class simply holds the value, which is then neither a descriptor nor an order to its metaclass."""
    classes = [made, *(each for each in own_variables(made).values() if is_instance(each, type))]
    held = [each for cls in classes for each in own_variables(cls).values()]
    held += [member.value for member in made.__members__.values()] if is_instance(made, enum.EnumMeta) else []
    is_descriptor = hasattr(type(value), "__get__") or hasattr(type(value), "__set_name__")
    return not is_descriptor and any(each is value for each in held)


def _is_in_a_slot(value: object, made: object) -> bool:
    """Whether the finished object holds this very value, as a default, an attribute or in a closure."""
    return any(each is value for part in parts.find_parts(made, ()).values() for _, each in parts.slots_of(part))


def _may_remember(made: object, candidate: Candidate) -> bool:
    """Whether it is a wrapper, which may keep results, rather than the plain function that the statement spells out."""
    if candidate.kind != "function":
        return candidate.kind != "alias" and callable(made)
    return type(made) is not FunctionType or made.__code__.co_name != candidate.name or bool(made.__closure__)


def _registration_key(candidate: Candidate) -> str:
    """The key under which a registration is kept. It leaves a body out, so that editing that replaces the old one."""
    statement = candidate.statement
    if not isinstance(statement, statements.SCOPES):
        return candidate.source
    heading = [*statement.decorator_list, *([] if isinstance(statement, ast.ClassDef) else [statement.args])]
    return " ".join([candidate.name, *map(ast.dump, heading)])
