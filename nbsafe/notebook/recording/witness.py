"""Watches one statement of a portable cell run, and keeps the inputs that a worker needs to run it the same way.

    @times(FACTOR)
    def scaled(x, salt=random.random(), lock=threading.Lock()): ...

Here the inputs are `times` and `FACTOR` as they are now, and the number that `salt` got. The lock cannot be pickled, so
a worker evaluates that default again, and `threading` is an input too.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable
from types import FunctionType
from typing import NamedTuple

from nbsafe.definitions.parts import ABSENT, find_parts, is_code, is_instance, is_plain_data, own_variables, slots_of
from nbsafe.definitions.source.inputs import ARGUMENT, ATTRIBUTE, BASE
from nbsafe.notebook.recording.candidates import Candidate, Site, StatementReads
from nbsafe.notebook.recording.names import Names, callees_among, globals_read_by
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.pickling.values import not_sent
from nbsafe.snapshot.placeholder import Placeholder
from nbsafe.snapshot.sending.inputs import Input
from nbsafe.snapshot.sending.record import Given


class _Seen(NamedTuple):
    value: object
    input: Input


class Witness:
    """Names are seen before the statement runs, since a decorator may change what it reads."""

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
        self.see_reads_of(callees_among(values, reads.called))

    def see_reads_of(self, callees: list[object]) -> None:
        for name, value in globals_read_by(callees, self._value).items():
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
        """Makes a site's value an input, unless a worker had better evaluate its expression again."""
        site, value = candidate.sites[number], seen.value
        if seen.input.error or any(map(self._is_own_in_workers, site.reads)):
            return
        if site.role == BASE:
            # In `class Head(base(W))`, no copy is kept of a large `W`, which may change. So the base goes by value.
            if any(self._direct[name].input.is_large for name in site.reads if name in self._direct):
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
        """Makes inputs of these names, and of the globals that were read through them."""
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
    return any(each is value for part in find_parts(made, ()).values() for _, each in slots_of(part))
