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
from nbsafe.snapshot.receiving import shared_objects
from nbsafe.snapshot.records import GLOBAL, INHERITED, PLAIN, lineage
from nbsafe.snapshot.sending import snapshots
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.search import Findings, search
from nbsafe.snapshot.swapping import leading_to

Call = Any  # snapshot/call.py imports this module
Places = dict[int, tuple[str, int]]  # by an object's id: its group's key, and its label there

_CODE = (type, FunctionType, ModuleType)


def in_work(call: Call, work: object, searches: list[Findings]) -> object:
    """Return what unpickles to a pool's `work`. The searches are those of its function and of its arguments."""
    origin, places = _places_of(searches, call)
    if origin is None:
        return work
    objects = search([work], into_globals=False).objects
    # An array that joblib maps into memory must stay an ordinary argument, and so must what holds it: with
    # `mmap_mode="r+"` the tasks see each other's writes to it. There the sharing goes the other way: for this one task,
    # the worker binds the global to the argument.
    found = (key for key, obj in objects.items() if arrays.is_array(obj) and not obj.dtype.hasobject)
    threshold = call.route.maps_arrays_over
    large = [] if threshold is None else [key for key in found if objects[key].nbytes > threshold]
    mapped = leading_to(large, objects) & places.keys() if large else set()
    by_place = {places.pop(key): objects[key] for key in mapped}
    names = {
        key.removeprefix(GLOBAL): by_place[node.body.member]
        for key, node in (call.nodes_of(origin).items() if mapped and call.route.copies_globals else ())
        if key.startswith(GLOBAL) and node.body.member in by_place
    }
    pickled = _AroundShared(objects, places, mapped).pickle(work, call, origin)
    sent = OnLoad(shared_objects.load_in_pool, pickled) if pickled else work
    # The work goes first: pickling a batch tells joblib into which folder its arrays go.
    return OnLoad(shared_objects.bind_for_task, sent, origin.session, names) if names else sent


def in_argument(call: Call, argument: object) -> object:
    """Return what to send for one argument of a Dask task, since a graph holds each by itself."""
    if type(argument) in (int, float) or inspect.iscoroutinefunction(argument):  # Dask must see what to await
        return argument
    found = search([argument], into_globals=False)
    origin, places = _places_of([found], call)
    packages = (str(type(each).__module__) for each in found.objects.values())
    if origin is None or any(package.startswith(("dask", "distributed")) for package in packages):
        return argument  # and it must see its futures
    return _AroundShared(found.objects, places).pickle(argument, call, origin) or argument


def _places_of(searches: list[Findings], call: Call) -> tuple[Origin | None, Places]:
    """Find which of the objects that the searches met are in the call's groups, and of which notebook."""
    places = {}
    for origin in list(call.snapshots):
        kept, nodes = snapshots.kept_for(origin), call.nodes_of(origin)
        with kept.lock:
            owners = kept.versions_for(call.delivery).groups.owners
            for found in searches:
                objects = [found.objects[key] for key in filter(owners.__contains__, found.objects)]
                for obj in [*objects, *compress(found.texts, map(owners.__contains__, map(id, found.texts)))]:
                    # The kernel may have split its group since the call took its snapshot.
                    group = next((each for each in lineage(owners[id(obj)].key) if each in nodes), None)
                    if group and not is_instance(obj, _CODE):  # cloudpickle knows a class again by itself
                        places[id(obj)] = group, owners[id(obj)].labels[id(obj)]
        if places:
            return origin, places
    return None, {}


class _AroundShared(pickle.Pickler):
    """Pickles only the objects on the way from a task to the shared ones. Each of the others gets a persistent id.

    (is_red, [RED, table], {})      the tuple and the list are pickled here
             RED                    is *shared*: the worker puts its own in its place. These count from -1 down
     is_red       table             are *leaves*, left to the library's own pickler. These count from 0 up
    """

    def __init__(self, objects: dict[int, Any], places: Places, left_whole: Container[int] = ()) -> None:
        """`objects` are all that it will meet, by id."""
        self._file = io.BytesIO()
        super().__init__(self._file, 4)
        data = {key: obj for key, obj in objects.items() if key not in left_whole and not is_instance(obj, _CODE)}
        self._objects, self._places, self._on_the_way = objects, places, leading_to(places, data)
        self._numbers: dict[int, int] = {}
        self._shared: list[object] = []
        self._leaves: list[object] = []

    def pickle(self, whole: object, call: Call, origin: Origin) -> object | None:
        """Return a `PickleAroundShared` of `whole`, or None if that holds nothing shared."""
        try:
            self.dump(whole)
        except (pickle.PicklingError, AttributeError, TypeError):  # the library will say what is wrong
            return None
        shared = []
        for obj in self._shared:
            group, label = place = self._places[id(obj)]
            # By its signature a worker tells whether an earlier task has changed its own object, where writes last.
            if place not in call.signatures:
                call.signatures[place] = b"" if call.route.copies_globals else signature_of(obj, origin.session, PLAIN)
            shared.append(shared_objects.SharedObject(group, label, call.signatures[place]))
        kind = shared_objects.MethodOfShared if type(whole) is MethodType else shared_objects.PickleAroundShared
        taken = [_snapshot_with(group, call, origin) for group in dict.fromkeys(each.group for each in shared)]
        fields = [each.fields() for each in dict.fromkeys(taken)]
        return kind(origin.session, fields, shared, self._leaves, self._file.getvalue()) if shared else None

    def persistent_id(self, obj: object) -> int | None:
        key = id(obj)
        if key in self._numbers:
            return self._numbers[key]
        if key in self._places:
            self._numbers[key] = ~len(self._shared)
            self._shared.append(obj)
        elif type(obj) in ATOMS or key in self._on_the_way:
            return None
        elif key in self._objects or is_instance(obj, (*_CODE, BuiltinFunctionType)) or registry.is_portable(obj):
            self._numbers[key] = len(self._leaves)
            self._leaves.append(obj)
        return self._numbers.get(key)  # None for what a reducer has just made

    def reducer_override(self, obj: Any) -> Any:
        """Pickle would send a method by its name, which for a lambda or a replaced method leads elsewhere."""
        if type(obj) is MethodType and by_value.method_goes_by_function(obj):
            function = by_value.within_closure(obj.__func__)
            self._objects[id(function)] = function  # so it is a leaf
            return by_value.bind, (function, obj.__self__)
        return NotImplemented


def _snapshot_with(group: str, call: Call, origin: Origin) -> Any:
    """Return one of the call's snapshots from which a worker can load this group.

    It must leave nothing out: a forked worker in which a task has changed the object needs its pickle after all.
    """
    taken = next(each for each in reversed(call.snapshots[origin]) if group in each.nodes)
    leaves_out = any(getattr(node.body, "pickled", None) is INHERITED for node in taken.nodes.values())
    return call.take_snapshot(origin, taken.roots, whole=True) if leaves_out else taken
