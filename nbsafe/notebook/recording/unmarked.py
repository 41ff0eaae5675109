"""Remembers what each definition of an unmarked cell saw as it ran, so that `%portable add` can publish it later.

A recording holds mementos of the same values that a witness would have kept in a portable cell, and of the slots that
the object was made with. Nothing is published, the object is not touched, and the recording goes when the object does.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from typing import Any

from nbsafe.definitions.parts import ABSENT, find_parts, is_instance, is_lazy_import, is_plain_data, slots_of
from nbsafe.definitions.source.inputs import ARGUMENT, ATTRIBUTE, DEFAULT
from nbsafe.definitions.source.statements import callee_of
from nbsafe.notebook.recording import makers, registrars
from nbsafe.notebook.recording.candidates import CellCode, StatementReads
from nbsafe.notebook.recording.mementos import Getter, Memento, weak_reference
from nbsafe.notebook.recording.names import Names, callees_among, globals_read_by, package_of
from nbsafe.snapshot.records import Path, Step
from nbsafe.snapshot.sending.origin import Origin

_CONTAINERS = (list, dict, set, bytearray)
_LONGEST_QUOTE = 60


class Recordings:
    """The recordings of one notebook, in the order in which their statements ran."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self._recordings: dict[object, Recording] = {}
        self._next_purge = 256

    def __iter__(self) -> Iterator[Recording]:
        return iter(list(self._recordings.values()))

    def observe(self, code: CellCode, index: int, flags: int) -> Recording | None:
        """Starts to record a statement that is about to run. None if it is a call that defines nothing."""
        names = Names(self.origin)
        if (name := callee_of(code.candidates[index].statement)) is not None:
            callee = names.resolve(name, inspect.getattr_static)
            if callee is not None and callable(callee) and not _is_listed(names.original_name(name), callee):
                return None
        return Recording(self, code, index, flags)

    def add(self, recording: Recording) -> None:
        # A statement that leaves no object would never go, so each run of it replaces the last.
        key = recording.candidate.source if recording.made() is None else recording
        self._recordings.pop(key, None)
        self._recordings[key] = recording
        if len(self._recordings) > self._next_purge:
            self.purge()

    def purge(self) -> None:
        """Drops the recordings of objects that are gone."""
        for key, recording in list(self._recordings.items()):
            if recording.is_obsolete():
                self._recordings.pop(key, None)
        self._next_purge = 256 + 2 * len(self._recordings)


def _is_listed(name: str, callee: object) -> bool:
    """Whether it is a known maker or registrar. An instance is never asked for its module, since that may run code."""
    is_named = is_instance(callee, type) or type(callee).__module__ in ("builtins", "functools")
    package = package_of(callee if is_named else type(callee)).removeprefix("_")
    return name in makers.MAKERS.get(package, ()) or name in registrars.REGISTRARS.get(package, ())


class Recording:
    """One run of one statement."""

    def __init__(self, recordings: Recordings, code: CellCode, index: int, flags: int) -> None:
        self.code, self.index, self.flags = code, index, flags
        self.candidate = code.candidates[index]
        self.is_published = False
        self.made: Getter = lambda: ABSENT  # gives None if the statement only registered something
        self.names: dict[str, Memento] = {}  # the globals that it read, directly or through its decorators
        self.sites: dict[int, Memento] = {}
        self.parts: dict[Path, Memento] = {}
        self.slots: dict[Path, dict[Step, Memento]] = {}
        self._recordings, self._namespace = recordings, recordings.origin.namespace
        self._is_held = False
        self._given: set[int] = set()  # the ids of what it read, and so did not make
        self._see_names(self.candidate.essentials, digest_if_large=True)

    def see_site(self, number: int, value: object) -> None:
        # A large default or attribute need not be digested, since workers get the slot's present value.
        self.sites[number] = Memento(value, digest_if_large=self.candidate.sites[number].role == ARGUMENT)

    def finish(self, made: object) -> None:
        """Remembers the object's parts and slots as they are new, and the names that its sites read."""
        self._see_names(self.candidate.reading(frozenset()), digest_if_large=False)
        self._see_reads_of(makers.compiled_functions(made))
        if not self.candidate.may_have_defined(made):
            if made is not None and self.candidate.name:
                return  # a decorator returned data
            made = None
        self._is_held = made is not None and not type(made).__weakrefoffset__  # a ufunc, say
        self.made = (lambda: made) if made is None or self._is_held else weak_reference(made)
        for path, part in find_parts(made, self._given).items():
            self.parts[path] = Memento(part, copy=False)
            self.slots[path] = {step: _memento_of_slot(step, value) for step, value in slots_of(part)}
        self._recordings.add(self)

    def live_parts(self) -> list[object]:
        """The object, and those of its methods, nested classes and wrapped functions that still exist."""
        parts = [self.made(), *(memento.original() for memento in self.parts.values())]
        return list({id(part): part for part in parts if part is not ABSENT and part is not None}.values())

    def is_obsolete(self) -> bool:
        """An object that allows no weak reference is held only for as long as its name is bound to it."""
        if self._is_held:
            return self._namespace.get(self.candidate.name) is not self.made()
        return self.made() is ABSENT

    def _see_names(self, reads: StatementReads, *, digest_if_large: bool) -> None:
        values = {name: self._namespace[name] for name in reads.names if name in self._namespace}
        self._remember(values, digest_if_large)
        self._see_reads_of(callees_among(values, reads.called))

    def _see_reads_of(self, callees: list[object]) -> None:
        self._remember(globals_read_by(callees, lambda name: self._namespace.get(name, ABSENT)), False)

    def _remember(self, values: dict[str, object], digest_if_large: bool) -> None:
        """Keeps the first sight of each name: a decorator may change it while the statement runs."""
        origin = self._recordings.origin
        for name, value in values.items():
            if name not in self.names and not is_lazy_import(value):  # the statement is about to load that
                # A worker imports a library's registry or marker for itself, so what that holds does not matter.
                is_librarys = origin.import_source(name, value) is not None and not is_plain_data(value)
                self.names[name] = Memento(value, copy=not is_librarys, digest_if_large=digest_if_large)
                self._given.add(id(value))


def _memento_of_slot(step: Step, value: Any) -> Memento:
    """Only a container of the user's is copied. Any other value counts as changed only if it is replaced."""
    is_pythons = str(step[1]).startswith("__")
    return Memento(_inside(value), copy=type(value) in _CONTAINERS and not is_pythons)


def _inside(value: Any) -> object:
    """The function in a property or the like, which unlike its wrapper can be referred to weakly."""
    if is_instance(value, staticmethod | classmethod):
        return value.__func__
    return value.fget if is_instance(value, property) else value


class NotRemembered(Exception):
    """Something that a statement saw can no longer be had. The message goes on from "Its statement"."""


class Recollection:
    """What a recorded statement saw, and what has been done to its object since. Making one changes nothing."""

    def __init__(self, recording: Recording, namespace: dict[str, object]) -> None:
        self.recording, self.made = recording, recording.made()
        self.names: dict[str, object] = {}
        self.sites: dict[int, object] = {}
        self.copied_names: set[str] = set()  # whose values have changed or gone, and were loaded from their copies
        self.altered: dict[tuple[Path, Step], bool] = {}  # the slots that differ, and whether each was there at first
        self.attached: set[int] = set()  # the ids of what the object holds, and running its statement would not make
        self._places = list(namespace.values())  # where to look for an object that is known only by its address
        self._compare_slots()
        for number in recording.sites:
            self._recall_site(number)
        needed = self._names_needed()
        for name in recording.names:
            self._recall_name(name, namespace, is_needed=name in needed)

    def _compare_slots(self) -> None:
        """Goes through the parts that the object began with, as far as they are still in their places."""
        recording = self.recording
        for path, part in find_parts(self.made, ()).items():
            if path not in recording.parts:
                continue
            if path and not recording.parts[path].is_of(part):
                if path[-1] in recording.slots[path[:-1]]:  # such as a property that has been given a setter
                    self.altered[path[:-1], path[-1]] = True
                    self.attached.add(id(part))
                continue
            then, now = recording.slots[path], dict(slots_of(part))
            self._places += now.values()
            for step in {**then, **now}:
                value = _inside(now.get(step, ABSENT))
                if step not in then or not then[step].is_of(value) or then[step].has_changed(value):
                    self.altered[path, step] = step in then
                    self.attached.add(id(now.get(step)))
        self.attached.discard(id(self.made))

    def _recall_site(self, number: int) -> None:
        """A site that gets no value is evaluated again in workers, as one that cannot be pickled is."""
        memento, site = self.recording.sites[number], self.recording.candidate.sites[number]
        original = memento.original(self._places)
        value = memento.recall(original)
        if value is ABSENT and memento.is_large:
            if site.role == ARGUMENT:
                raise NotRemembered(f"computed `{_quote(site.expression)}`, which was too large to keep")
            if site.role == DEFAULT or any(step[1] == site.attribute for _, step in self.altered):
                value = None  # it has been replaced, so what it was does not matter
        if value is not ABSENT:
            self.sites[number] = value
        if value is not original:
            self.attached.add(id(original))

    def _names_needed(self) -> list[str]:
        """Those on whose values the result depends. A plain `def` reads no others than its annotations."""
        candidate = self.recording.candidate
        if candidate.kind == "function" and not candidate.statement.decorator_list:  # type: ignore[attr-defined]
            return []
        kept = [
            number
            for number, value in self.sites.items()
            if candidate.sites[number].role in (DEFAULT, ATTRIBUTE) or is_plain_data(value)
        ]
        return candidate.reading(frozenset(kept)).names

    def _recall_name(self, name: str, namespace: dict[str, object], *, is_needed: bool) -> None:
        """Finds the value that the statement saw under this name.

        If that is lost and the result depends on it, the recording cannot be used. If it is lost and only an annotation
        or a kept site named it, the present value does as well.
        """
        memento, present = self.recording.names[name], namespace.get(name, ABSENT)
        original = memento.original([present, *self._places])
        value = memento.recall(original)
        # What only defaults and attributes read need not be compared, since their slots' present values are sent.
        if is_needed and not memento.is_comparable and name in self.recording.candidate.essentials.names:
            raise NotRemembered(f"read `{name}`, which could not be copied and may have changed since")
        if value is not ABSENT:
            self.names[name] = value
            if value is not original:
                self.copied_names.add(name)
        elif is_needed:
            what = "has changed since" if original is not ABSENT else "has been replaced since"
            why = "was too large to copy" if memento.is_large else "could not be copied"
            raise NotRemembered(f"read `{name}`, which {what} and {why}")
        elif name in self.recording.candidate.reading(frozenset()).names and present is not ABSENT:
            self.names[name] = present


def _quote(expression: ast.expr) -> str:
    text = ast.unparse(expression)
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."
