"""One call to `submit`, `map` or `Parallel`: its values are taken then, though the library pickles later."""

from __future__ import annotations

import functools
import operator
import pickle
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from nbsafe.analysis.bytecode import usage_of
from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS
from nbsafe.definitions.registry import Definition, Receiver
from nbsafe.pickling import entry_points
from nbsafe.pickling.contents import signature_of
from nbsafe.sending import arguments, forks, snapshots
from nbsafe.sending.origin import Origin, origin_for
from nbsafe.sending.reads import Root
from nbsafe.sending.search import Findings, search
from nbsafe.sending.snapshots import Taken
from nbsafe.storage import spool
from nbsafe.wire import current, records
from nbsafe.wire.call import Call
from nbsafe.wire.records import CLUSTER, FORK, GLOBAL, PLAIN, POOL, Node
from nbsafe.wire.route import Route

Work = tuple[Any, Any, Any]  # a function, its arguments and its keywords


class Submission:
    def __init__(self, route: Route) -> None:
        self.route = route
        self.delivery = CLUSTER if not route.is_local else FORK if route.start_method == "fork" else POOL
        self._taken: dict[object, Taken] = {}  # by a definition, or by the origin and the keys that a function reads
        self._of_origin: dict[Origin, list[Taken]] = {}
        self._nodes: dict[Origin, dict[str, Node]] = {}  # once there are several snapshots: all that they hold
        self._kept: list[Taken] = []
        self._conditions: list[Callable[[], bool]] = []
        self._function: tuple[object, Findings | None, bool] = (None, None, False)
        self._sealed: tuple[object, object] = (None, None)  # what is sent again and again, and its carrier
        self._signatures: dict[int, bytes] = {}

    def capture(self, *objects: object) -> bool:
        """Takes now the values that these objects can reach. False if they hold nothing portable."""
        return registry.any_portable() and self._take(search(objects))

    def _take(self, found: Findings) -> bool:
        by_origin: dict[Origin, dict[Root, None]] = {}
        for definition in found.definitions:
            if definition not in self._taken and not _is_passed_on(definition.owner):
                by_origin.setdefault(origin_for(definition.owner), {})[definition] = None
        for origin, roots in by_origin.items():
            # On a cluster each task carries its own function's snapshot whole.
            for together in [tuple(roots)] if self.delivery != CLUSTER else [(root,) for root in roots]:
                self._taken.update(dict.fromkeys(together, self._snapshot(origin, together)))
        for function in found.functions if self.delivery != CLUSTER else ():
            if (owner := registry.owner_of(function.__globals__)) and not _is_passed_on(owner):
                self.taken_for(origin_for(owner), globals_read_by(function))
        return bool(found.definitions or found.functions)

    def taken_for(self, origin: Origin, roots: tuple[Root, ...]) -> Taken:
        key = roots[0] if roots and isinstance(roots[0], Definition) else (origin, roots)
        return self._taken.get(key) or self._taken.setdefault(key, self._snapshot(origin, roots))

    def _snapshot(self, origin: Origin, roots: tuple[Root, ...], *, whole: bool = False) -> Taken:
        inherited = forks.inherited_by(self.route.pool, origin) if self.delivery == FORK and not whole else frozenset()
        taken = snapshots.take(origin, self.delivery, roots, inherited)
        if earlier := self._of_origin.setdefault(origin, []):
            nodes = self._nodes.get(origin) or self._nodes.setdefault(origin, dict(earlier[0].nodes))
            taken = taken.as_of(nodes, [root if isinstance(root, str) else root.key for root in roots])
            nodes.update(taken.nodes)
        earlier.append(taken)
        self._kept.append(taken)
        if taken.has_files and self._conditions:
            self._keep_files()
        return taken

    def carry(self, work: Work, function: object, given: Iterable[object]) -> Work:
        """What to hand the library for `work`, so that the user's `function` and arguments in it have these values."""
        sent, args, kwargs = work
        latest, in_function, is_portable = self._function
        if function is not latest:
            located = registry.locate(function) if type(function) is FunctionType else None
            if located is not None and not _is_passed_on(located[0].owner):
                in_function, is_portable = None, bool(self.taken_for(origin_for(located[0].owner), located[:1]))
            else:
                in_function = search([function])
                is_portable = self._take(in_function)
            self._function = function, in_function, is_portable
        given = list(given)
        has_objects = not ATOMS.issuperset(map(type, given))
        in_arguments = search(given) if has_objects else None
        if not ((in_arguments is not None and self._take(in_arguments)) or is_portable):
            return work
        may_share = self.delivery != CLUSTER and any(taken.has_groups for taken in self._kept)
        if may_share and (lent := self._with_shared_arguments(work, [in_function, in_arguments], given)):
            return Carrier(sent, self, lent, work), (), {}
        if in_function is None and not has_objects and self.delivery != CLUSTER:
            return self._seal(sent, function, is_repeated=function is latest), args, kwargs
        return Carrier(sent, self), args, kwargs

    def _seal(self, sent: Any, function: Any, *, is_repeated: bool) -> object:
        """For a function that goes many times, with nothing portable in its arguments: it is pickled once."""
        if self._sealed[0] is sent:
            return self._sealed[1]
        taken = self._kept[0]
        is_bare = sent is function and len(self._kept) == 1
        if any(each.leaves or each.startup_leaves for each in self._kept) or not (is_bare or is_repeated):
            return Carrier(sent, self)
        data = taken.sealed.get(function) if is_bare else None
        if data is None:
            try:
                with self:
                    data = pickle.dumps((sent,))
            except (pickle.PicklingError, AttributeError, TypeError):  # a wrapper that needs the library's own pickler
                return Carrier(sent, self)
            if is_bare:
                taken.sealed[function] = data
        carrier = Sealed(sent, self._kept, data)
        self._sealed = sent, carrier
        return carrier

    def _with_shared_arguments(self, work: Work, searches: list[Findings | None], atoms: list[Any]) -> Call | None:
        found = Findings()
        for each in filter(None, searches):
            found.objects.update(each.objects)
            atoms = [*atoms, *each.texts]
        for origin, earlier in self._of_origin.items():
            owners = snapshots.snapshots_of(origin).versions(POOL).groups.owners
            candidates = {**found.objects, **{id(each): each for each in atoms if id(each) in owners}}
            with snapshots.snapshots_of(origin).lock:
                shared = {key: candidates[key] for key in filter(owners.__contains__, candidates)}
                places = {key: (owners[key].key, owners[key].label_of(obj)) for key, obj in shared.items()}
            nodes = self._nodes.get(origin) or earlier[0].nodes
            for key, (group, label) in list(places.items()):
                places[key] = next((each for each in records.lineage(group) if each in nodes), ""), label
            shared = {key: obj for key, obj in shared.items() if places[key][0] and arguments.is_shareable(obj)}
            if shared:
                task = functools.partial(work[0], *work[1], **work[2])
                find = functools.partial(self._find_shared, origin, places)
                try:
                    return arguments.around_shared(task, search([task]), shared, find)
                except (pickle.PicklingError, AttributeError, TypeError):  # the library will say what is wrong
                    return None
        return None

    def _find_shared(self, origin: Origin, places: dict[int, tuple[str, int]], objects: list[Any]) -> Call:
        entries = []
        for obj in objects:
            group, label = places[id(obj)]
            taken = next(each for each in reversed(self._of_origin[origin]) if group in each.nodes)
            if any(
                isinstance(node.body, records.Value) and node.body.pickled is records.INHERITED
                for node in taken.nodes.values()
            ):
                taken = self._whole(origin, taken)
            if id(obj) not in self._signatures:
                self._signatures[id(obj)] = signature_of(obj, origin.session, PLAIN)
            entries.append((taken.fields(), group, label, self._signatures[id(obj)]))
        return Call(entry_points.find_shared_arguments, origin.session, entries)

    def _whole(self, origin: Origin, taken: Taken) -> Taken:
        """A forked worker in which a task has changed the object needs a pickle after all, to start from afresh."""
        roots: tuple[Root, ...] = (*taken.definitions, *(key for key in taken.nodes if key.startswith(GLOBAL)))
        return self._snapshot(origin, roots, whole=True)

    def keep_until(self, done: Callable[[], bool]) -> None:
        """A worker opens a temporary file some time after the library has pickled, and dropped, the task."""
        self._conditions.append(done)
        if any(taken.has_files for taken in self._kept):
            self._keep_files()

    def _keep_files(self) -> None:
        conditions, self._conditions = self._conditions, []
        for done in conditions:
            spool.keep_until(done, self._kept)

    def __enter__(self) -> Submission:
        thread = current.state.thread
        thread.outer_submissions = (thread.submission, thread.outer_submissions)
        thread.submission = self
        return self

    def __exit__(self, *error: object) -> None:
        thread = current.state.thread
        thread.submission, thread.outer_submissions = thread.outer_submissions


def globals_read_by(function: FunctionType) -> tuple[str, ...]:
    return tuple(GLOBAL + name for name in usage_of(function.__code__).reads)


def _is_passed_on(owner: object) -> bool:
    return isinstance(owner, Receiver) and owner.is_on_cluster


class Carrier:
    """Unpickles to the task. The pickler that meets it uses its submission for the rest of that pickle."""

    __slots__ = ("_in_its_place", "_submission", "task", "work")

    def __init__(self, task: Any, submission: Any, in_its_place: Call | None = None, work: Work | None = None) -> None:
        self.task, self._submission, self._in_its_place = task, submission, in_its_place
        self.work = work  # if it has taken the task's arguments in too

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        args, kwargs = self.work[1:] if self.work else (args, kwargs)
        return self.task(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_Pin(self._submission), self._in_its_place or self.task), 1)

    def __repr__(self) -> str:
        return repr(self.task)


class Sealed(Carrier):
    __slots__ = ("_reduced",)

    def __init__(self, task: Any, kept: list[Taken], data: bytes) -> None:
        super().__init__(task, kept)
        self._reduced = entry_points.load_task, (data,)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def unwrap(work: Work) -> Work:
    """The task behind a carrier."""
    if not isinstance(work[0], Carrier):
        return work
    return work[0].work or (work[0].task, *work[1:])


class _Pin:
    """Only the pickler's memo holds it, so it is gone when the pickler is."""

    __slots__ = ("__weakref__", "submission")

    def __init__(self, submission: Submission) -> None:
        self.submission = submission

    def __reduce__(self) -> tuple[Any, ...]:
        current.state.thread.pin = weakref.ref(self)
        return entry_points.begin_task, ()
