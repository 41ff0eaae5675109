"""One call to `submit`, `map` or `Parallel`: its values are taken then, though the library pickles later."""

from __future__ import annotations

import functools
import operator
import pickle
import weakref
import zlib
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ATOMS
from nbsafe.definitions.registry import Definition, Receiver
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import current
from nbsafe.snapshot.files import spool
from nbsafe.snapshot.files.large import LargeBytes
from nbsafe.snapshot.pickling import entry_points, references
from nbsafe.snapshot.pickling.contents import signature_of
from nbsafe.snapshot.records import CLUSTER, FORK, GLOBAL, PLAIN, POOL, Node
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import arguments, forks, snapshots
from nbsafe.snapshot.sending.origin import Origin, origin_for
from nbsafe.snapshot.sending.reads import Root
from nbsafe.snapshot.sending.search import Findings, search
from nbsafe.snapshot.sending.snapshots import Taken

_NUMBERS = frozenset({int, float, bool, type(None)})
_LARGEST_COMPRESSED = 8192  # bytes
Work = tuple[Any, Any, Any]  # a function, its arguments and its keywords


class Submission:
    def __init__(self, route: Route) -> None:
        self.route = route
        self.delivery = _delivery_by(route)
        self._taken: dict[object, Taken] = {}  # by a definition, or by the origin and the keys that a function reads
        self._of_origin: dict[Origin, list[Taken]] = {}
        self._nodes: dict[Origin, dict[str, Node]] = {}  # once there are several snapshots: all that they hold
        self._kept: list[Taken] = []
        self._other_files: list[LargeBytes | None] = []
        self._has_groups = self._has_leaves = False  # in any of those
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
        self._has_groups |= taken.has_groups
        self._has_leaves |= bool(taken.leaves or taken.startup_leaves)
        if taken.has_large_bytes and self._conditions:
            self._keep_files()
        return taken

    def carry(self, work: Work, function: object, given: Iterable[object]) -> Work:
        """What to hand the library for `work`, so that the user's `function` and arguments in it have these values."""
        sent, args, kwargs = work
        latest, in_function, is_portable = self._function
        given = list(given)
        has_objects = not ATOMS.issuperset(map(type, given))
        if sent is self._sealed[0] and function is latest and not has_objects and not self._has_groups:
            return self._sealed[1], args, kwargs
        if function is not latest:
            located = registry.locate(function) if type(function) is FunctionType else None
            if located is not None and not _is_passed_on(located[0].owner):
                in_function, is_portable = None, bool(self.taken_for(origin_for(located[0].owner), located[:1]))
            else:
                in_function = search([function])
                is_portable = self._take(in_function)
            self._function = function, in_function, is_portable
        in_arguments = search(given) if has_objects else None
        if not ((in_arguments is not None and self._take(in_arguments)) or is_portable):
            return work
        may_share = self._has_groups and self.delivery != CLUSTER
        task = functools.partial(sent, *args, **kwargs) if may_share else None
        if may_share and (fields := self._around_shared(task, [in_function, in_arguments], given)):
            session, entries, *rest = fields
            shared = OnLoad(entry_points.find_shared_arguments, session, entries)  # first: it may renew the leaves
            return Carrier(sent, self, OnLoad(entry_points.load_arguments, shared, *rest), work), (), {}
        if in_function is None and not has_objects and self.delivery != CLUSTER:
            return self._seal(sent, function, is_repeated=function is latest), args, kwargs
        return Carrier(sent, self), args, kwargs

    def _seal(self, sent: Any, function: Any, *, is_repeated: bool) -> object:
        """For a function that goes many times, with nothing portable in its arguments: it is pickled once."""
        if self._sealed[0] is sent:
            return self._sealed[1]
        taken = self._kept[0]
        is_bare = sent is function and len(self._kept) == 1
        if self._has_leaves or not (is_bare or is_repeated):
            return Carrier(sent, self)
        carrier = taken.sealed.get(function) if is_bare else None
        if carrier is None:
            try:
                with self:
                    data = references.dumps((sent,))
            except (pickle.PicklingError, AttributeError, TypeError):  # a wrapper that needs the library's own pickler
                return Carrier(sent, self)
            if is_bare:  # it must not hold `taken`: in a cycle, the files would wait for a collection
                carrier = taken.sealed[function] = Sealed(sent, (taken.snapshot, taken.definitions), data)
            else:
                carrier = Sealed(sent, self._kept, data)
        self._sealed = sent, carrier
        return carrier

    def with_shared(self, argument: object) -> object:
        """For Dask, whose graph holds each argument by itself."""
        may_share = self._has_groups and type(argument) not in _NUMBERS
        found = search([argument]) if may_share else None
        if found is None or any(
            str(type(each).__module__).startswith(("dask", "distributed")) for each in found.objects.values()
        ):
            return argument  # Dask must see its futures
        fields = self._around_shared(argument, [found], [])
        return argument if fields is None else entry_points.SharedArgument(*fields)

    def _around_shared(
        self, whole: object, searches: list[Findings | None], given: list[Any]
    ) -> tuple[Any, ...] | None:
        """The arguments of `load_arguments`, if the searches met any object that the globals hold too."""
        for origin, earlier in self._of_origin.items():
            kept, nodes = snapshots.snapshots_of(origin), self._nodes.get(origin) or earlier[0].nodes
            with kept.lock:
                shared, places = arguments.shared_among(
                    searches, given, kept.versions(self.delivery).groups.owners, nodes
                )
            if shared and (pickled := arguments.around_shared(whole, shared)):
                met, leaves, data = pickled
                return origin.session, [self._entry(origin, obj, *places[id(obj)]) for obj in met], leaves, data
        return None

    def _entry(self, origin: Origin, obj: object, group: str, label: int) -> tuple[Any, ...]:
        taken = next(each for each in reversed(self._of_origin[origin]) if group in each.nodes)
        if taken.leaves_out_inherited:
            taken = self._whole(origin, taken)
        if id(obj) not in self._signatures:
            self._signatures[id(obj)] = signature_of(obj, origin.session, PLAIN)
        return taken.fields(), group, label, self._signatures[id(obj)]

    def _whole(self, origin: Origin, taken: Taken) -> Taken:
        """A forked worker in which a task has changed the object needs a pickle after all, to start from afresh."""
        roots: tuple[Root, ...] = (*taken.definitions, *(key for key in taken.nodes if key.startswith(GLOBAL)))
        return self._snapshot(origin, roots, whole=True)

    def snapshots_with_classes(self) -> bytes:
        """For workers that load tasks long before they run them. Empty if the call has no class."""
        found = [
            (origin.session, taken.fields())
            for origin, earlier in self._of_origin.items()
            for taken in earlier
            if any(definition.kind == "class" for definition in taken.definitions)
        ]
        if not found:
            return b""
        import cloudpickle

        with self:
            data: bytes = cloudpickle.dumps(found)
        return data

    def large_values(self) -> list[LargeBytes]:
        return [large for taken in self._kept for large in taken.snapshot.large]

    def keep_until(self, done: Callable[[], bool]) -> None:
        """A worker opens a temporary file some time after the library has pickled, and dropped, the task."""
        self._conditions.append(done)
        if any(taken.has_large_bytes for taken in self._kept):
            self._keep_files()

    def keep_file(self, file: LargeBytes | None) -> None:
        """For as long as the snapshots' own."""
        self._other_files.append(file)
        self._keep_files()

    def _keep_files(self) -> None:
        conditions, self._conditions = self._conditions, []
        for done in conditions:
            spool.keep_until(done, (self._kept, self._other_files))

    def __enter__(self) -> Submission:
        thread = current.state.thread
        thread.outer_submissions = (thread.submission, thread.outer_submissions)
        thread.submission = self
        return self

    def __exit__(self, *error: object) -> None:
        thread = current.state.thread
        thread.submission, thread.outer_submissions = thread.outer_submissions


def _delivery_by(route: Route) -> str:
    return CLUSTER if not route.is_local else FORK if route.start_method == "fork" else POOL


def sealed_before(route: Route, function: object, args: tuple[object, ...]) -> Sealed | None:
    """The carrier in which this function last went alone, if that has its present values. Or else None."""
    located = registry.locate(function) if type(function) is FunctionType else None
    if located is None or not ATOMS.issuperset(map(type, args)) or _is_passed_on(located[0].owner):
        return None
    origin, delivery = origin_for(located[0].owner), _delivery_by(route)
    inherited = forks.inherited_by(route.pool, origin) if delivery == FORK else frozenset()
    taken = snapshots.take(origin, delivery, located[:1], inherited)
    may_share = taken.has_groups and not _NUMBERS.issuperset(map(type, args))
    return None if may_share else taken.sealed.get(function)


def globals_read_by(function: FunctionType) -> tuple[str, ...]:
    return tuple(GLOBAL + name for name in usage_of(function.__code__).reads)


def _is_passed_on(owner: object) -> bool:
    return isinstance(owner, Receiver) and owner.is_on_cluster


class Carrier:
    """Unpickles to the task. The pickler that meets it uses its submission for the rest of that pickle."""

    __slots__ = ("_in_its_place", "_submission", "task", "work")

    def __init__(
        self, task: Any, submission: Any, in_its_place: OnLoad | None = None, work: Work | None = None
    ) -> None:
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
    __slots__ = ("data",)

    def __init__(self, task: Any, kept: object, data: bytes) -> None:
        """`kept` holds the files and definitions that the pickle's readers need."""
        super().__init__(task, kept)
        # A tiny task pays for each byte in its pool's pipe. A large pickle is data, and would take too long.
        self.data = zlib.compress(data, 6 if len(data) <= _LARGEST_COMPRESSED else 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return entry_points.load_task, (self.data,)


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
