"""`%portable add`: makes existing definitions portable where they stand, without running any of the notebook's code.

Every cell is recorded as it runs (`recording/unmarked.py`), so adding a definition is publishing its recording. A
`Plan` finds everything that the named objects need, and checks that each recording can still be recalled. It changes
nothing until it is carried out, so a request is met in full or not at all.

A function or class that has no usable recording goes by value instead, as a lambda does. Only an object that cannot
go by value either is refused.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions import registry
from nbsafe.definitions.parts import (
    ABSENT,
    is_generated,
    is_importable,
    is_instance,
    is_notebook_function,
    own_variables,
    slots_of,
)
from nbsafe.definitions.registry import Definition
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.bytecode import nested_code
from nbsafe.definitions.source.inputs import names_in_annotations
from nbsafe.diagnostics.location import cell_label
from nbsafe.diagnostics.wording import listed, quoted
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.history import CellRun, History
from nbsafe.notebook.recording import makers
from nbsafe.notebook.recording.makers import Names
from nbsafe.notebook.recording.unmarked import NotRemembered, Recollection, Recording
from nbsafe.notebook.variables import not_defined, travels_as_code, user_variables
from nbsafe.snapshot.sending.search import search

_CACHED_FUNCTION = type(functools.cache(len))


class CannotAdd(Exception):
    """Says why, in words for the user. Nothing has been changed."""


class UnmarkedLine(NamedTuple):
    """Where something that has been added was defined. That cell needs the marker, for the next kernel's sake."""

    run: CellRun
    line: int  # in the editor


def add_names(names: Sequence[str], history: History, cells: Cells) -> list[str]:
    """Adds what these variables hold. Returns the lines that tell the user what was done."""
    values = {name: value_of(name, cells) for name in names}
    was_portable = [name for name, value in values.items() if travels_as_code(value)]
    needless = [name for name, value in values.items() if not _holds_code(value, cells)]
    plan = Plan(values.values(), history, cells)
    plan.carry_out()
    asked_for = [name for name in values if name not in was_portable and name not in needless]
    added = list(dict.fromkeys([*asked_for, *plan.names]))
    lines = [f"Made portable: {quoted(added)}. Nothing was run."] if added else []
    if was_portable:
        lines.append(f"Portable already: {quoted(was_portable)}.")
    if needless:
        lines.append(f"Nothing to add for {quoted(needless)}: workers import what was imported, and are sent data.")
    return lines + _how_to_keep(plan.unmarked, history)


def value_of(name: str, cells: Cells) -> object:
    """The value of a name that the user gave, which may be dotted. No property or `__getattr__` is called."""
    first, *attributes = name.split(".")
    if not all(map(str.isidentifier, [first, *attributes])):
        raise CannotAdd(
            f"`{name}` is not a name. Give the name of a function or class, or of a variable that holds one."
        )
    value = cells.origin.namespace.get(first, ABSENT)
    for attribute in attributes:
        value = value if value is ABSENT else inspect.getattr_static(value, attribute, ABSENT)
    if value is ABSENT:
        raise CannotAdd(f"Nothing was changed: {not_defined(name, cells.origin)}")
    return value


def _holds_code(value: object, cells: Cells) -> bool:
    """Whether it is, or holds, something of the notebook's that pickle cannot send as plain data."""
    found = search([value])
    if found.definitions or any(each.made() is value is not None for each in cells.recordings):
        return True
    return any(_is_notebook_code(each) or compiled.describe(each) for each in _worth_a_look(found.objects.values()))


def _how_to_keep(unmarked: list[UnmarkedLine], history: History) -> list[str]:
    """Says which cells to mark, so that the next kernel needs no `%portable add`."""
    needing_marker = {each.run for each in unmarked}
    runs = [run for run in history.cells if run in needing_marker]
    if not runs:
        return []
    labels = listed(list(dict.fromkeys(cell_label(run.count) for run in runs)))
    them = "it" if len(runs) == 1 else "them"
    lines = [f"To keep this after a restart, put `%%portable` at the top of {labels}. You need not run {them} again."]
    if early := [run for run in runs if not run.follows_loading]:
        lines.append(f"First move `%load_ext nbsafe` to a cell above {cell_label(early[0].count)}.")
    return lines


class Plan:
    """All that must be added for some objects to work in workers. Raises `CannotAdd` if some of it cannot be.

    Making the plan does the search, in rounds, until nothing is pending:

    1. `search` finds every object that the pending ones hold, or read as globals.
    2. Each piece of the notebook's code among them is to be published from its recording, or else to go by value.
       What a recorded statement saw, such as its decorators and bases, becomes pending.
    3. When nothing is left, it takes in the statements that registered something for an object that it has met.

    `unmarked` then lists the places whose cells need a marker.
    """

    def __init__(self, roots: Iterable[object], history: History, cells: Cells) -> None:
        self.unmarked: list[UnmarkedLine] = []
        self._history, self._cells, self._origin = history, cells, cells.origin
        self._to_publish: dict[Recording, Recollection] = {}
        self._by_value: list[Any] = []  # functions and classes
        self._considered: set[Recording] = set()
        self._met: dict[int, object] = {}
        self._recordings_by_part: dict[int, list[Recording]] = {}  # by the id of an object, or of one of its methods
        for recording in cells.recordings:
            for part in recording.live_parts():
                self._recordings_by_part.setdefault(id(part), []).append(recording)

        self._pending = list(roots)
        self._root_ids = set(map(id, self._pending))
        while self._pending:
            self._search_pending()
            if not self._pending:
                self._add_registrations()

    @property
    def names(self) -> list[str]:
        """The names of the definitions that it publishes, in the order in which they ran."""
        return list(dict.fromkeys(each.candidate.name for each in self._in_order() if each.candidate.name))

    def carry_out(self) -> None:
        """Makes it all portable. No object is replaced, so existing instances and references stay valid."""
        for obj in self._by_value:
            if is_instance(obj, FunctionType):
                first_lines = [code.co_firstlineno for code in nested_code(obj.__code__)]
                self._cells.add_portable_code(obj.__code__.co_filename, range(min(first_lines), max(first_lines) + 1))
            self._origin.portable_names.update(self._names_of(obj))
        for recording in self._in_order():
            self._cells.add_portable_code(recording.code.filename, recording.candidate.lines)
            self._cells.publisher_of(recording.code).publish_recalled(self._to_publish[recording])
            recording.is_published = True
        self._origin.revision += 1

    def _in_order(self) -> list[Recording]:
        """The recordings to publish, as they ran, so that a base or decorator is portable before what uses it."""
        return [recording for recording in self._cells.recordings if recording in self._to_publish]

    def _search_pending(self) -> None:
        """Visits all that the pending objects hold, or read as globals. That may leave more objects pending."""
        found = search(self._pending)
        self._pending = []
        new = {key: obj for key, obj in found.objects.items() if key not in self._met}
        self._met.update(new)
        for definition in found.definitions:
            if id(definition) not in self._met:
                self._met[id(definition)] = definition
                self._follow_portable(definition)
        recorded = [new[key] for key in self._recordings_by_part if key in new]
        for obj in {id(each): each for each in (*recorded, *_worth_a_look(new.values()))}.values():
            self._visit(obj)

    def _follow_portable(self, definition: Definition) -> None:
        """Queues what a portable definition holds and reads.

        It may use others that are not portable, and `search` does not look inside it.
        """
        self._pending += [value for part in definition.parts.values() for _, value in slots_of(part)]
        self._pending += definition.obj.__bases__ if is_instance(definition.obj, type) else ()
        if definition.record is not None:
            self._follow_globals(definition.record.usage.reads)

    def _follow_globals(self, names: Iterable[str]) -> None:
        """Queues the values of those among these globals that would be sent to a worker."""
        namespace = self._origin.namespace
        sent = [name for name in names if name in namespace and not self._origin.is_own_in_workers(name)]
        self._pending += [namespace[name] for name in sent if name not in self._origin.shell_values]

    def _visit(self, obj: Any) -> None:
        """Decides how one object will travel: by its recording if it has one, or else by value."""
        if compiled.describe(obj):  # `search` does not look inside numba's objects
            self._pending += [compiled.defining_object(obj), *compiled.python_functions(obj)]
        recordings = self._recordings_by_part.get(id(obj), [])
        for recording in recordings:
            self._consider(recording)
        if not registry.is_portable(obj) and not any(each in self._to_publish for each in recordings):
            self._send_by_value(obj)

    def _consider(self, recording: Recording) -> None:
        """Plans to publish the recording, if it can be recalled.

        If it cannot, its object is left to go by value. `CannotAdd` is raised where that would not do: for a
        `functools.cache` function, a ufunc or a jitclass, and for numba code with a stale global compiled in.
        """
        if recording in self._considered:
            return
        self._considered.add(recording)
        made, run = recording.made(), recording.code.run
        if recording.is_published or id(made) in self._copied_classes:
            self._note_cell(run, recording.code.filename, recording.candidate.line)
            return
        stale = compiled.frozen_changes(made)
        try:
            if stale:
                raise NotRemembered(f"was compiled with a value of `{stale[0]}` that has changed since")
            recalled = Recollection(recording, self._origin.namespace)
        except NotRemembered as error:
            if stale or any(_goes_by_name(part) or _is_jitclass(part) for part in recording.live_parts()):
                raise CannotAdd(_refusal(recording, str(error))) from None
            self._pending.append(made)
            return
        statement, names = recording.candidate.statement, Names(self._origin, recalled.names)
        # A statement may have been recorded for its spelling alone. It is published only if workers may repeat it.
        if makers.makes(statement, names) or makers.registrars_in(statement, names):
            self._to_publish[recording] = recalled
            self._note_cell(run, recording.code.filename, recording.candidate.line)
            self._pending += [made, *recording.live_parts(), *recalled.names.values(), *recalled.sites.values()]
            self._follow_globals(names_in_annotations(statement))

    @functools.cached_property
    def _copied_classes(self) -> set[int]:
        """The ids of the unmarked classes that portable ones were built on, which are never published.

            class Base: ...             # in an unmarked cell
            class Model(Base): ...      # in a portable one

        Warm workers have built `Model` on a copy of `Base`, and keep to it. Publishing would give them a second `Base`.
        """
        records = filter(None, (each.record for each in self._origin.definitions.values()))
        inputs = [each.get() for record in records for each in record.inputs.values() if each.holds_classes]
        classes = (each for each in search(inputs).objects.values() if is_instance(each, type))
        return {id(cls) for cls in classes if not compiled.describe(cls) and not registry.is_portable(cls)}

    def _send_by_value(self, obj: Any) -> None:
        """Plans to send an object by value, if it is a function or class of the notebook's, and notes its cell.

        This is for one that no recording accounts for: a lambda, or one that was made before nbsafe was loaded. Raises
        `CannotAdd` for a variable's value that cannot go that way.
        """
        if (names := self._names_of(obj)) and self._needs_its_statement(obj):
            raise CannotAdd(
                f"Nothing was changed: `{names[0]}` cannot be sent by value, and no statement was seen to make it.\n"
                "Define it with `def` and its decorators at the top level of a `%%portable` cell, "
                "below `%load_ext nbsafe`."
            )
        if not _is_notebook_code(obj):
            return
        self._by_value.append(obj)
        if is_instance(obj, type):
            runs = [run for run in self._history.cells if run.has_bound(obj.__name__)]
            if runs and not runs[-1].portable and not self._recordings_by_part.get(id(obj)):
                self.unmarked.append(UnmarkedLine(runs[-1], runs[-1].bindings[obj.__name__]))
        elif run := self._history.files.get(obj.__code__.co_filename):
            self._note_cell(run, obj.__code__.co_filename, obj.__code__.co_firstlineno)

    def _needs_its_statement(self, obj: Any) -> bool:
        """Whether an object without a recording would fail in a worker, or give other results there."""
        if not compiled.describe(obj):
            return _goes_by_name(obj)
        runs = [self._history.files.get(each.__code__.co_filename) for each in compiled.python_functions(obj)]
        if any(run is not None and not run.follows_loading for run in runs):
            # Nobody saw which values of its globals were compiled in.
            return id(obj) in self._root_ids or compiled.unmarked_problem(obj) is not None
        return _is_jitclass(obj)

    def _add_registrations(self) -> None:
        """Adds statements such as `@overload(f)` and `Shape.register(Square)`, which nothing names."""
        for recording in self._cells.recordings:
            is_new = recording not in self._considered and not recording.is_published
            if is_new and statements.appliers_of(recording.candidate.statement) and self._registers_for_plan(recording):
                self._consider(recording)

    def _registers_for_plan(self, recording: Recording) -> bool:
        """Whether the statement registered something on or for an object that the plan has met, or with a library.

        One such as `@register_series_accessor("money")` names nothing of the notebook's, and may serve any code.
        """
        places = {id(value): value for value in self._variables.values()}
        names = Names(self._origin, {name: each.original(places) for name, each in recording.names.items()})
        for name, applier in makers.registrars_in(recording.candidate.statement, names):
            involved = [names.get(each) for each in (name[0], *makers.named_arguments(applier))]
            own = [each for each in involved if id(each) in self._recordings_by_part or registry.is_portable(each)]
            if any(id(each) in self._met for each in own) or (not own and recording.candidate.name):
                return True
        return False

    def _note_cell(self, run: CellRun, filename: str, line: int) -> None:
        """Notes that the cell with this line of compiled code needs a marker, unless it ran as a portable one."""
        if not run.portable and filename in run.files:
            self.unmarked.append(UnmarkedLine(run, run.line_in_editor(filename, line)))

    def _names_of(self, obj: object) -> list[str]:
        return [name for name, value in self._variables.items() if value is obj]

    @functools.cached_property
    def _variables(self) -> dict[str, object]:
        return user_variables(self._origin)


def _refusal(recording: Recording, reason: str) -> str:
    """The message for a definition that cannot be added. `reason` goes on from "Its statement in In [3]"."""
    name, cell = recording.candidate.name, cell_label(recording.code.run.count)
    return (
        f"Nothing was changed: `{name}` cannot be made portable where it stands.\n"
        f"Its statement in {cell} {reason}.\n"
        f"To go on, run that statement again, alone, in a `%%portable` cell. That replaces `{name}`; "
        "other variables that hold it keep the old one."
    )


def _worth_a_look(objects: Iterable[object]) -> list[object]:
    """Picks out what may be code: the callables, and one instance of each type, which may be a jitclass.

    There may be a million objects, and the rest need not be asked one by one.
    """
    objects = list(objects)
    return [*filter(callable, objects), *dict(zip(map(type, objects), objects, strict=True)).values()]


def _is_notebook_code(obj: Any) -> bool:
    """Whether it is a function that a cell spelled out, or a class of the notebook's that has not been published."""
    if is_instance(obj, type):
        return own_variables(obj).get("__module__") == "__main__"
    return is_notebook_function(obj) and not is_generated(obj)


def _is_jitclass(obj: object) -> bool:
    """Whether it is a jitclass that has to be published, since numba cannot pickle it."""
    return is_instance(obj, type) and bool(compiled.describe(obj)) and compiled.unmarked_problem(obj) is not None


def _goes_by_name(obj: object) -> bool:
    """Whether pickle can send it only as its name, which a worker would not have."""
    return (type(obj) is _CACHED_FUNCTION or type(obj).__name__ == "ufunc") and not is_importable(obj)
