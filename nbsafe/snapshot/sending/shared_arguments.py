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
from collections import defaultdict
from collections.abc import Container
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS, is_importable, is_instance, is_notebook_function
from nbsafe.definitions.source.effects import changes_an_argument, tests_identity
from nbsafe.on_load import OnLoad
from nbsafe.snapshot.pickling import arrays, by_value
from nbsafe.snapshot.pickling.contents import signature_of
from nbsafe.snapshot.receiving import shared_objects
from nbsafe.snapshot.receiving.shared_objects import Selection
from nbsafe.snapshot.records import FORK, GLOBAL, INHERITED, PLAIN, lineage
from nbsafe.snapshot.sending import forks, snapshots
from nbsafe.snapshot.sending.origin import Origin
from nbsafe.snapshot.sending.search import Findings, search
from nbsafe.snapshot.swapping import leading_to

Call = Any  # snapshot/call.py imports this module
Places = dict[int, tuple[str, int]]  # by an object's id: its group's key, and its label there

_CODE = (type, FunctionType, ModuleType)


def in_work(call: Call, work: object, searches: list[Findings]) -> object:
    """Return what unpickles to a pool's `work`. The searches are those of its function and of its arguments."""
    origin, places = _places_of(searches, call)
    if origin is not None and _relies_on_copies(call, origin, searches[0]):
        named = set(map(id, list(origin.namespace.values())))
        data = [key for found in searches for key, obj in found.objects.items() if _may_be_copied(obj, key in named)]
        places = {key: places[key] for key in places.keys() - data}
    if origin is None or not places:
        return work
    threshold = call.route.maps_arrays_over
    objects = search([work], into_globals=False, unopened=places if threshold is None else ()).objects
    # An array that joblib maps into memory must stay an ordinary argument, and so must what holds it: with
    # `mmap_mode="r+"` the tasks see each other's writes to it. There the sharing goes the other way: for this one task,
    # the worker binds the global to the argument.
    found = (key for key, obj in objects.items() if arrays.is_array(obj) and not obj.dtype.hasobject)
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


def _relies_on_copies(call: Call, origin: Origin, task: Findings) -> bool:
    """Whether the task works unmarked because its arguments are copies, and must go on doing so.

        def level(trace):
            trace -= TRACES[0]      # on a forked pool, `TRACES[0]` is still there for the next item
        pool.map(level, TRACES)

    That is so for a forked pool, if the code changes an argument. Code that tests identity needs the one object.
    """
    if call.delivery != FORK or call.route.copies_globals:
        return False
    parts = [part for taken in call.snapshots[origin] for each in taken.definitions for part in each.parts.values()]
    codes = [each.__code__ for each in (*parts, *task.unmarked) if is_notebook_function(each)]
    return any(map(changes_an_argument, codes)) and not any(map(tests_identity, codes))


def _may_be_copied(obj: object, is_a_variable: bool) -> bool:
    """False if its `==` is `is`, so that no table would have the copy; unless it is a library's, in a variable."""
    kind = type(obj)
    return kind.__eq__ is not object.__eq__ or (is_a_variable and kind is not object and is_importable(kind))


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
        kept = snapshots.kept_for(origin)
        with kept.lock:
            owners = kept.versions_for(call.delivery).groups.owners
            met = [obj for found in searches for obj in (*found.objects.values(), *found.texts) if id(obj) in owners]
            # The kernel may have split a group since the call took its snapshot.
            sent_as = {group: _key_in(call.nodes_of(origin), group.key) for group in {owners[id(obj)] for obj in met}}
            for obj in met:
                if (key := sent_as[owners[id(obj)]]) and not is_instance(obj, _CODE):  # cloudpickle knows a class again
                    places[id(obj)] = key, owners[id(obj)].labels[id(obj)]
        if places:
            return origin, places
    return None, {}


def _key_in(nodes: Container[str], group: str) -> str | None:
    return next((each for each in lineage(group) if each in nodes), None)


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
        places = [self._places[id(obj)] for obj in self._shared]
        if not places:
            return None
        by_group: defaultdict[str, dict[int, object]] = defaultdict(dict)
        for (group, label), obj in zip(places, self._shared, strict=True):
            by_group[group][label] = obj
        kind = shared_objects.MethodOfShared if type(whole) is MethodType else shared_objects.PickleAroundShared
        pickled = kind(origin.session, self._file.getvalue(), places, self._leaves)
        pickled.snapshots += [
            each.fields() for each in dict.fromkeys(_snapshot_with(key, call, origin) for key in by_group)
        ]
        pickled.signatures.update(_signed(key, by_label, call, origin) for key, by_label in by_group.items())
        return pickled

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


def _signed(group: str, by_label: dict[int, object], call: Call, origin: Origin) -> tuple[Selection, bytes]:
    """Give the signature by which a worker tells, where writes last, whether an earlier task has changed its own."""
    selection = Selection(group, tuple(by_label))
    if not call.route.copies_globals and selection not in call.signatures:
        call.signatures[selection] = signature_of(list(by_label.values()), origin.session, PLAIN)
    return selection, call.signatures.get(selection, b"")


def _snapshot_with(group: str, call: Call, origin: Origin) -> Any:
    """Return one of the call's snapshots from which a worker can load this group.

    It must leave nothing out: a forked worker in which a task has changed the object needs its pickle after all,
    for this call or a later one.
    """
    taken = next(each for each in reversed(call.snapshots[origin]) if group in each.nodes)
    leaves_out = any(getattr(node.body, "pickled", None) is INHERITED for node in taken.nodes.values())
    forks.stop_leaving_out(call.route.pool)
    return call.take_snapshot(origin, taken.roots) if leaves_out else taken
