"""Keeps an argument one object with the global that holds it too. It runs in the kernel, for one call."""

from __future__ import annotations

from typing import Any

from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling import entry_points
from nbsafe.snapshot.pickling.contents import signature_of
from nbsafe.snapshot.records import GLOBAL, PLAIN
from nbsafe.snapshot.sending import arguments, snapshots
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.reads import Root
from nbsafe.snapshot.sending.search import Findings, search
from nbsafe.snapshot.task import Work

Call = Any  # snapshot/call.py imports this module

_NUMBERS = frozenset({int, float, bool, type(None)})


class SharedArguments:
    """A call has one of these once its snapshots hold a group."""

    def __init__(self) -> None:
        self._signatures: dict[int, bytes] = {}

    def in_work(self, call: Call, work: Work, searches: list[Findings]) -> object:
        """Give what unpickles to `work`. The searches are those of its function and of all its arguments."""
        fields = self._around_shared(call, work, searches)
        if fields is None:
            return work
        session, entries, leaves, data = fields
        shared = OnLoad(entry_points.find_shared_arguments, session, entries)  # first: it may renew the leaves
        return OnLoad(entry_points.load_arguments, shared, leaves, data)

    def in_argument(self, call: Call, argument: object) -> object:
        """The same for Dask, whose graph holds each argument by itself."""
        if type(argument) in _NUMBERS:
            return argument
        found = search([argument])
        if any(str(type(each).__module__).startswith(("dask", "distributed")) for each in found.objects.values()):
            return argument  # Dask must see its futures
        fields = self._around_shared(call, argument, [found])
        return argument if fields is None else entry_points.SharedArgument(*fields)

    def _around_shared(self, call: Call, whole: object, searches: list[Findings]) -> tuple[Any, ...] | None:
        """The arguments of `load_arguments`, if the searches met any object that the globals hold too."""
        for origin in call.snapshots:
            kept = snapshots.snapshots_of(origin)
            with kept.lock:
                owners = kept.versions(call.delivery).groups.owners
                shared, places = arguments.shared_among([*searches], [], owners, call.nodes_of(origin))
            if shared and (pickled := arguments.around_shared(whole, shared)):
                met, leaves, data = pickled
                return origin.session, [self._entry(call, origin, obj, *places[id(obj)]) for obj in met], leaves, data
        return None

    def _entry(self, call: Call, origin: Origin, obj: object, group: str, label: int) -> tuple[Any, ...]:
        taken = next(each for each in reversed(call.snapshots[origin]) if group in each.nodes)
        if taken.leaves_out_inherited:  # a forked worker in which a task has changed the object needs its pickle
            roots: tuple[Root, ...] = (*taken.definitions, *(key for key in taken.nodes if key.startswith(GLOBAL)))
            taken = call.take_snapshot(origin, roots, whole=True)
        if id(obj) not in self._signatures:
            self._signatures[id(obj)] = signature_of(obj, origin.session, PLAIN)
        return taken.fields(), group, label, self._signatures[id(obj)]
