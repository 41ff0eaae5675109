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
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from IPython.core.error import UsageError

from nbsafe.compiled import inspection as compiled
from nbsafe.definitions import parts, registry
from nbsafe.definitions.parts import ABSENT, is_instance
from nbsafe.definitions.source.bytecode import nested_code
from nbsafe.definitions.source.inputs import names_in_annotations
from nbsafe.diagnostics import issued
from nbsafe.diagnostics.location import cell_label
from nbsafe.diagnostics.wording import listed, quoted
from nbsafe.guard.sources import CellLine, Sources
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.recording import makers
from nbsafe.notebook.recording.unmarked import NotRemembered, Recollection, Recording
from nbsafe.notebook.variables import not_defined, travels_as_code, user_variables
from nbsafe.snapshot.sending.inspection import reads_of
from nbsafe.snapshot.sending.search import search

OUT_OF_DATE = "The pool's workers are out of date. Make a new pool"
_POOL_PACKAGES = {"concurrent", "joblib", "loky", "multiprocess", "multiprocessing"}


def add(names: Sequence[str], cells: Cells) -> Iterator[str]:
    """Adds what these variables hold, or else what the latest warning named. Gives the lines that tell the user so."""
    warning = None if names else issued.latest_fix()
    fix = warning.fix if warning else None
    values = {name: value_of(name, cells) for name in (fix.add if fix else names)}
    if not values:
        raise UsageError("no warning has named anything to add. Say what, as in `%portable add my_function`.")
    plan = Plan(values.values(), cells)
    needless = [name for name, value in values.items() if Plan([value], cells).is_empty]
    if added := [name for name in dict.fromkeys([*values, *plan.carry_out()]) if name not in needless]:
        yield f"Made portable: {quoted(added)}. Nothing was run."
    if needless:
        yield f"Nothing to add for {quoted(needless)}: workers already get what is portable, imported or data."
    if runs := [run for run in cells.history.cells if any(place.cell is run for place in plan.unmarked)]:
        labels, them = listed(list(dict.fromkeys(cell_label(run.count) for run in runs))), "them" if runs[1:] else "it"
        yield f"To keep this after a restart, put `%%portable` at the top of {labels}. You need not run {them} again."
    if early := [run for run in runs if not run.follows_loading]:
        yield f"First move `%load_ext nbsafe` to a cell above {cell_label(early[0].count)}."
    if broken := [name for name, value in user_variables(cells.origin).items() if pool_state(value) == "broken"]:
        yield f"{quoted(broken)} {'are' if broken[1:] else 'is'} broken. Make a new pool."
    elif fix and fix.new_pool:
        yield f"{OUT_OF_DATE}."


def pool_state(obj: object) -> str | None:
    """Gives "broken" or "closed" for a pool that can take no more tasks, and None for any other object.

    The libraries have no public way to ask, so it reads the private attributes of `multiprocessing`'s pools and of the
    executors of `concurrent.futures` and loky.
    """
    is_pool = any(str(cls.__module__).partition(".")[0] in _POOL_PACKAGES for cls in type(obj).__mro__)
    state = parts.own_variables(obj) if is_pool else {}
    flags = parts.own_variables(state.get("_flags"))  # loky's
    if state.get("_broken") or flags.get("broken"):
        return "broken"
    is_closed = state.get("_shutdown_thread") or flags.get("shutdown") or state.get("_state") in ("CLOSE", "TERMINATE")
    return "closed" if is_closed else None


def value_of(name: str, cells: Cells) -> object:
    """The value of a name that the user gave, which may be dotted. No property or `__getattr__` is called."""
    first, *attributes = name.split(".")
    if not all(map(str.isidentifier, [first, *attributes])):
        raise UsageError(f"`{name}` is not a name. Name a function or class, or a variable that holds one.")
    value = cells.origin.namespace.get(first, ABSENT)
    for attribute in attributes:
        value = value if value is ABSENT else inspect.getattr_static(value, attribute, ABSENT)
    if value is ABSENT:
        raise UsageError(f"Nothing was changed: {not_defined(name, cells.origin)}")
    return value


class Plan:
    """All that must be added for some objects to work in workers. Raises `UsageError` if some of it cannot be.

    Making the plan does the search, in rounds, until nothing is pending:

    1. `search` finds every object that the pending ones hold, or read as globals.
    2. Each piece of the notebook's code among them is to be published from its recording, or else to go by value.
       What a recorded statement saw, such as its decorators and bases, becomes pending.
    3. It takes in the statements that registered something for an object that it has met, since nothing names those.

    `unmarked` then lists the places whose cells need a marker, for the next kernel's sake.
    """

    def __init__(self, roots: Iterable[object], cells: Cells) -> None:
        self.unmarked: list[CellLine] = []
        self._cells, self._origin, self._sources = cells, cells.origin, Sources(cells.history)
        self._variables, self._recordings = user_variables(cells.origin), list(cells.recordings.values())
        self._recalled: dict[Recording, Recollection | None] = {}  # None for one that is not to be published
        self._by_value: list[Any] = []  # functions and classes
        self._met: dict[int, object] = {}
        self._recordings_by_part: dict[int, list[Recording]] = {}  # by the id of an object, or of one of its methods
        for recording in self._recordings:
            for part in recording.live_parts():
                self._recordings_by_part.setdefault(id(part), []).append(recording)
        self._pending = list(roots)
        self._root_ids = set(map(id, self._pending))
        while self._pending:
            self._search_pending()
            for recording in () if self._pending else filter(self._registers_for_plan, self._recordings):
                self._consider(recording)
        self.is_empty = all(map(travels_as_code, self._by_value)) and not any(self._recalled.values())

    def carry_out(self) -> list[str]:
        """Makes it all portable, and gives the names that it published. No object is replaced, so instances stay valid.

        Recordings are published in the order in which they ran, so that a base is portable before what uses it.
        """
        for obj in self._by_value:
            if not is_instance(obj, type):
                first_lines = [code.co_firstlineno for code in nested_code(obj.__code__)]
                self._cells.add_portable_code(obj.__code__.co_filename, range(min(first_lines), max(first_lines) + 1))
            self._origin.portable_names.update(name for name, value in self._variables.items() if value is obj)
        names = []
        for recording in self._recordings:
            if recalled := self._recalled.get(recording):
                candidate = recording.candidate
                lines = range(candidate.line, candidate.line + candidate.source.count("\n"))
                self._cells.add_portable_code(candidate.code.filename, lines)
                recalled.publish()
                names.append(candidate.name)
        self._origin.revision += 1
        return list(filter(None, names))

    def _search_pending(self) -> None:
        """Visits all that the pending objects hold, or read as globals. That may leave more objects pending."""
        found, self._pending = search(self._pending), []
        new = {key: obj for key, obj in found.objects.items() if key not in self._met}
        # A portable definition may use others that are not portable, and `search` does not look inside it.
        for definition in {each for each in found.definitions if id(each) not in self._met}:
            self._met[id(definition)] = definition
            self._pending += [value for part in definition.parts.values() for _, value in parts.slots_of(part)]
            self._pending += definition.obj.__bases__ if is_instance(definition.obj, type) else ()
            self._pending += reads_of(definition).values()
        self._met.update(new)
        # There may be a million objects. Code is among the callables, and a jitclass shows in any one of its instances.
        one_of_each_type = dict(zip(map(type, new.values()), new.values(), strict=True)).values()
        recorded = [new[key] for key in self._recordings_by_part if key in new]
        for obj in [*recorded, *filter(callable, new.values()), *one_of_each_type]:
            if compiled.describe(obj):  # nor does it look inside numba's objects
                self._pending += [compiled.defining_object(obj), *compiled.python_functions(obj)]
            is_published = [self._consider(recording) for recording in self._recordings_by_part.get(id(obj), [])]
            if not any(is_published) and not registry.is_portable(obj):
                self._send_by_value(obj)

    def _consider(self, recording: Recording) -> bool:
        """Plans to publish the recording if it can be recalled, and says whether it can.

        If it cannot, its object is left to go by value. It is refused where that would not do: for a `functools.cache`
        function, a ufunc or a jitclass, and for numba code with a stale global compiled in.
        """
        if recording in self._recalled:
            return self._recalled[recording] is not None
        self._recalled[recording] = None
        made, candidate = recording.made(), recording.candidate
        if not makers.is_repeated(self._callees_of(recording)):  # it was recorded for its spelling alone
            return False
        self._note(self._sources.line_of(candidate.code.filename, candidate.line))
        if recording.is_published or id(made) in self._copied_classes:
            return False
        self._pending.append(made)
        stale = compiled.frozen_changes(made)
        try:
            if stale:
                raise NotRemembered(f"was compiled with a value of `{stale[0]}` that has changed since")
            recalled = self._recalled[recording] = Recollection(recording, self._origin.namespace)
        except NotRemembered as error:
            if not stale and not any(map(_cannot_go_by_value, recording.live_parts())):
                return False
            raise UsageError(
                f"Nothing was changed: `{candidate.name}` cannot be made portable where it stands.\n"
                f"Its statement in {cell_label(candidate.code.run.count)} {error}.\n"
                f"To go on, run that statement again, alone, in a `%%portable` cell. That replaces `{candidate.name}`; "
                "other variables that hold it keep the old one."
            ) from None
        self._pending += [*recording.live_parts(), *recalled.names.values(), *recalled.sites.values()]
        self._pending += map(self._variables.get, names_in_annotations(candidate.statement))
        return True

    def _callees_of(self, recording: Recording) -> list[makers.Callee]:
        seen = {name: memento.original({}) for name, memento in recording.names.items()}
        return makers.callees_of(recording.candidate.statement, self._origin, seen)

    def _registers_for_plan(self, recording: Recording) -> bool:
        """Whether the statement registered something on or for an object that the plan has met, or with a library.

        One such as `@register_series_accessor("money")` names nothing of the notebook's, and may serve any code.
        """
        for callee in [each for each in self._callees_of(recording) if each.is_registrar]:
            involved = [callee.root, *callee.arguments]
            own = [each for each in involved if id(each) in self._recordings_by_part or registry.is_portable(each)]
            if any(id(each) in self._met for each in own) or (not own and recording.candidate.name):
                return True
        return False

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
        """Plans to send a function or class of the notebook's by value, and refuses a variable that cannot go so.

        This is for one that no recording accounts for: a lambda, or one that was made before nbsafe was loaded.
        """
        # Nobody saw which values of its globals were compiled into a numba object from before `%load_ext`.
        functions = compiled.python_functions(obj) if compiled.describe(obj) else []
        runs = filter(None, (self._cells.history.files.get(each.__code__.co_filename) for each in functions))
        is_early = any(not run.follows_loading for run in runs)
        if _cannot_go_by_value(obj) or (is_early and (id(obj) in self._root_ids or compiled.unmarked_problem(obj))):
            for name in [name for name, value in self._variables.items() if value is obj]:
                raise UsageError(
                    f"Nothing was changed: `{name}` cannot be sent by value, and no statement was seen to make it.\n"
                    "Define it with `def` at the top level of a `%%portable` cell, below `%load_ext nbsafe`."
                )
        if _is_notebook_code(obj):
            self._by_value.append(obj)
            if not is_instance(obj, type):
                self._note(self._sources.line_of(obj.__code__.co_filename, obj.__code__.co_firstlineno))
            elif id(obj) not in self._recordings_by_part:
                self._note(self._sources.binding_of(obj.__name__))

    def _note(self, place: CellLine | None) -> None:
        if place and not place.cell.portable:
            self.unmarked.append(place)


def _is_notebook_code(obj: Any) -> bool:
    """Whether it is a function that a cell spelled out, or a class of the notebook's that has not been published."""
    if is_instance(obj, type):
        return parts.own_variables(obj).get("__module__") == "__main__"
    return parts.is_notebook_function(obj) and not parts.is_generated(obj)


def _cannot_go_by_value(obj: object) -> bool:
    """True for a jitclass, which numba cannot pickle, and for a cache or a ufunc, which pickle only names."""
    if is_instance(obj, type):
        return bool(compiled.describe(obj) and compiled.unmarked_problem(obj))
    return type(obj).__name__ in ("_lru_cache_wrapper", "ufunc") and not parts.is_importable(obj)
