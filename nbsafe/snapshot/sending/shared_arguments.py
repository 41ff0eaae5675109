"""In the kernel: keeps an argument one object with the global that holds it too.

    RED = Colour()
    def is_red(colour): return colour is RED
    pool.apply(is_red, [RED])

The worker's `RED` comes from the snapshot, and the library's pickler would make the argument a second copy. So the way
down to each such object is pickled here, with a reference in its place. The worker's side is
`receiving/shared_objects.py`.
"""

from __future__ import annotations

import inspect
import io
import pickle
from collections.abc import Container
from itertools import compress
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS, is_instance
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling import arrays, by_value
from nbsafe.snapshot.pickling.contents import signature_of
from nbsafe.snapshot.records import GLOBAL, PLAIN, Value, lineage
from nbsafe.snapshot.sending import snapshots
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.search import Findings, search
from nbsafe.snapshot.swapping import leading_to
from nbsafe.snapshot.task import Work

Call = Any  # snapshot/call.py imports this module
Places = dict[int, tuple[str, int]]  # by an object's id: its group's key, and its label there

_CODE = (type, FunctionType, ModuleType)
_NUMBERS = frozenset({int, float, bool, type(None)})


class SharedArguments:
    """Rewrites a call's arguments so that they refer to the objects in its snapshots, rather than copy them.

    A call has one of these once its snapshots hold a group. Until then no argument can be a member of one.
    """

    def __init__(self) -> None:
        self._signatures: dict[tuple[str, int], bytes] = {}

    def in_work(self, call: Call, work: Work, searches: list[Findings]) -> object:
        """Return what unpickles to a pool's `work`. The searches are those of its function and of its arguments."""
        for origin in list(call.snapshots):
            if not (places := _places_of(searches, call, origin)):
                continue
            from nbsafe.snapshot.receiving import shared_objects  # late: it brings the whole receiving side

            objects = search([work], into_globals=False).objects
            # An array that joblib maps into memory must stay an ordinary argument. There the sharing goes the other
            # way: for this one task, the worker binds the global to the argument.
            mapped = _mapped_by_joblib(objects, call.route.maps_arrays_over) & places.keys()
            names = _names_of({places.pop(key): objects[key] for key in mapped}, call, origin)
            pickled = self._pickle(work, _AroundShared(objects, places, mapped), call, origin)
            sent = work if pickled is None else OnLoad(shared_objects.load_in_pool, pickled)
            if names and call.route.copies_globals:
                # The work goes first: pickling a batch tells joblib into which folder its arrays go.
                return OnLoad(shared_objects.bind_for_task, sent, origin.session, names)
            if pickled is not None:
                return sent
        return work

    def in_argument(self, call: Call, argument: object) -> object:
        """Return what to send for one argument of a Dask task, since a graph holds each by itself."""
        if type(argument) in _NUMBERS or inspect.iscoroutinefunction(argument):  # Dask must see what to await
            return argument
        found = search([argument], into_globals=False)
        if any(str(type(each).__module__).startswith(("dask", "distributed")) for each in found.objects.values()):
            return argument  # and it must see its futures
        for origin in list(call.snapshots):
            places = _places_of([found], call, origin)
            if places and (pickled := self._pickle(argument, _AroundShared(found.objects, places), call, origin)):
                return pickled
        return argument

    def _pickle(self, whole: object, pickler: _AroundShared, call: Call, origin: Origin) -> Any:
        """Return a `PickleAroundShared` of `whole`, or None if that holds nothing shared."""
        from nbsafe.snapshot.receiving.shared_objects import MethodOfShared, PickleAroundShared, SharedObject

        places = pickler.places
        try:
            pickler.dump(whole)
        except (pickle.PicklingError, AttributeError, TypeError):  # the library will say what is wrong
            return None
        if not pickler.shared:
            return None
        shared = [SharedObject(*places[id(obj)], self._signature(obj, places, call, origin)) for obj in pickler.shared]
        taken = {id(each): each for each in (_snapshot_with(group, call, origin) for group, _, _ in shared)}
        kind = MethodOfShared if type(whole) is MethodType else PickleAroundShared
        fields = [each.fields() for each in taken.values()]
        return kind(origin.session, fields, shared, pickler.leaves, pickler.file.getvalue())

    def _signature(self, obj: object, places: Places, call: Call, origin: Origin) -> bytes:
        """Return that by which a worker tells whether an earlier task has changed its own object."""
        if call.route.copies_globals:
            return b""  # no task's writes last
        if places[id(obj)] not in self._signatures:
            self._signatures[places[id(obj)]] = signature_of(obj, origin.session, PLAIN)
        return self._signatures[places[id(obj)]]


def _places_of(searches: list[Findings], call: Call, origin: Origin) -> Places:
    """Find which of the objects that the searches met are in the call's groups."""
    kept, nodes = snapshots.snapshots_of(origin), call.nodes_of(origin)
    places = {}
    with kept.lock:
        owners = kept.versions(call.delivery).groups.owners
        for found in searches:
            objects = [found.objects[key] for key in filter(owners.__contains__, found.objects)]
            for obj in [*objects, *compress(found.texts, map(owners.__contains__, map(id, found.texts)))]:
                # The kernel may have split its group since the call took its snapshot.
                group = next((each for each in lineage(owners[id(obj)].key) if each in nodes), None)
                if group and not is_instance(obj, _CODE):  # cloudpickle knows a class again by itself
                    places[id(obj)] = group, owners[id(obj)].label_of(obj)
    return places


def _snapshot_with(group: str, call: Call, origin: Origin) -> Any:
    """Return one of the call's snapshots from which a worker can load this group."""
    taken = next(each for each in reversed(call.snapshots[origin]) if group in each.nodes)
    if not taken.leaves_out_inherited:
        return taken
    # A forked worker in which a task has changed the object needs its pickle after all.
    roots = (*taken.definitions, *(key for key in taken.nodes if key.startswith(GLOBAL)))
    return call.take_snapshot(origin, roots, whole=True)


def _mapped_by_joblib(objects: dict[int, Any], threshold: int | None) -> set[int]:
    """Return the ids of the arrays that joblib will map into memory, and of what holds them.

    Those are left to it: with `mmap_mode="r+"` the tasks of a `Parallel` see each other's writes to such an argument.
    """
    if threshold is None:
        return set()
    found = (key for key, obj in objects.items() if arrays.is_array(obj) and not obj.dtype.hasobject)
    large = [key for key in found if objects[key].nbytes > threshold]
    return leading_to(large, objects) if large else set()


def _names_of(members: dict[tuple[str, int], object], call: Call, origin: Origin) -> dict[str, object]:
    """Return the call's globals that are these objects, which are given by their places."""
    bodies = ((key, node.body) for key, node in call.nodes_of(origin).items() if members and key.startswith(GLOBAL))
    return {
        key.removeprefix(GLOBAL): members[body.member]
        for key, body in bodies
        if isinstance(body, Value) and body.member is not None and body.member in members
    }


class _AroundShared(pickle.Pickler):
    """Pickles only the objects on the way from a task to the shared ones. Each of the others gets a persistent id.

    (is_red, [RED, table], {})      the tuple and the list are pickled here
             RED                    is *shared*: the worker puts its own in its place. These count from -1 down
     is_red       table             are *leaves*, left to the library's own pickler. These count from 0 up
    """

    def __init__(self, objects: dict[int, Any], places: Places, left_whole: Container[int] = ()) -> None:
        """`objects` are all that it will meet, by id."""
        self.file = io.BytesIO()
        super().__init__(self.file, 4)
        data = {key: obj for key, obj in objects.items() if key not in left_whole and not is_instance(obj, _CODE)}
        self._objects, self.places, self._on_the_way = objects, places, leading_to(places, data)
        self._numbers: dict[int, int] = {}
        self.shared: list[object] = []
        self.leaves: list[object] = []

    def persistent_id(self, obj: object) -> int | None:
        key = id(obj)
        if key in self._numbers:
            return self._numbers[key]
        if key in self.places:
            self._numbers[key] = ~len(self.shared)
            self.shared.append(obj)
        elif type(obj) in ATOMS or key in self._on_the_way:
            return None
        elif key in self._objects or is_instance(obj, (*_CODE, BuiltinFunctionType)) or registry.is_portable(obj):
            self._numbers[key] = len(self.leaves)
            self.leaves.append(obj)
        return self._numbers.get(key)  # None for what a reducer has just made

    def reducer_override(self, obj: Any) -> Any:
        """Pickle would send a method by its name, which for a lambda or a replaced method leads elsewhere."""
        if type(obj) is MethodType and by_value.method_goes_by_function(obj):
            function = by_value.within_closure(obj.__func__)
            self._objects[id(function)] = function  # so it is a leaf
            return by_value.bind, (function, obj.__self__)
        return NotImplemented
