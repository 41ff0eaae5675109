"""The call: one `submit`, `map` or `Parallel`, in the kernel. Every adapter makes one.

A call has one set of values. They are taken when the user makes it, though the library pickles its tasks later:

    future = executor.submit(simulate, 1)
    RATE = 0.5      # the task must not see this, even if the executor's thread has not pickled it yet

`take_values` searches for portable code and takes a snapshot of what it reaches. `task` wraps each piece of work in a
`Task`. While the library pickles that, the call is the current one, and each tag asks it for its snapshot.
"""

from __future__ import annotations

import itertools
import operator
import pickle
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition, Receiver
from nbsafe.on_load import OnLoad
from nbsafe.snapshot import current
from nbsafe.snapshot.files import spool
from nbsafe.snapshot.files.large import LargeBytes
from nbsafe.snapshot.receiving import task_values
from nbsafe.snapshot.records import CLUSTER, FORK, POOL, Node
from nbsafe.snapshot.route import Route
from nbsafe.snapshot.sending import forks, residents, shared_arguments, snapshots
from nbsafe.snapshot.sending.origin import Origin, origin_for
from nbsafe.snapshot.sending.reads import Root
from nbsafe.snapshot.sending.search import Findings, search
from nbsafe.snapshot.sending.search import globals_read_by as globals_read_by
from nbsafe.snapshot.sending.snapshots import OutgoingSnapshot
from nbsafe.snapshot.task import Surrounding, Task, Work

next_task_number = itertools.count(1).__next__

_SAMPLE = 100  # objects at each depth of a task's arguments, where the pickler will find the rest


class Call:
    """The snapshots and surroundings that all the tasks of one call share.

    A call starts out as not portable, and becomes so when a search or a tag first finds portable code in it. It may
    take several snapshots, since a later task can reach code that the first did not. A value that it has taken once
    stands for the rest of the call.
    """

    def __init__(self, route: Route, sweep: Any = None) -> None:
        self.route = route
        self.sweep = sweep  # for a map: the surrounding that follows its progress
        self.has_begun = False  # the guard has seen it, and its settings have been read
        self.is_portable = False  # it holds something portable, as far as has been seen
        self.items_sent = 0
        # False if the notebook cannot run before the library pickles, or if all values have been taken already.
        self.must_search_arguments = True
        self.later_work: object = None  # what the library has yet to draw its tasks from
        # What surrounds the call's tasks, given the replica's own surrounding, or None if the call is not portable.
        # After that comes whatever the guard wants for one task.
        self.surround: Callable[[Surrounding | None], list[Surrounding]] = lambda values: [values] if values else []
        self.guard_surroundings: Callable[[Call, Work], list[Surrounding]] | None = None
        self.library_surroundings: list[Surrounding] = []  # an adapter's own, for a portable call
        self.snapshots: dict[Origin, list[OutgoingSnapshot]] = {}
        self.signatures: dict[Any, bytes] = {}  # of the arguments that globals hold too; see shared_arguments.py
        self._by_root: dict[object, OutgoingSnapshot] = {}  # by a definition, or by an origin and some globals' keys
        self._has_groups = False  # then an argument may be an object that a global holds too
        self._surroundings: tuple[list[Surrounding], bytes] | None = None
        self._latest_function: tuple[object, Findings] = (None, Findings())
        self._files_needed_until: list[Callable[[], bool]] = []
        self._blocks: list[current.pickling] = []

    @property
    def delivery(self) -> str:
        """What the receiver must know of the route."""
        return CLUSTER if not self.route.is_local else FORK if self.route.start_method == "fork" else POOL

    # Taking values

    def take_values(self, *objects: object) -> bool:
        """Take now the values that these objects can reach. False if they hold nothing portable."""
        return registry.any_portable() and self._take(search(objects))

    def _take(self, found: Findings) -> bool:
        """Take snapshots for whatever a search has found that the call lacks. True if it found portable code."""
        # The definitions that are new to the call, by notebook. The inner dicts are ordered sets.
        by_origin: dict[Origin, dict[Root, None]] = {}
        for definition in found.definitions:
            if definition not in self._by_root and not _is_passed_on(definition.owner):
                by_origin.setdefault(origin_for(definition.owner), {})[definition] = None
        for origin, roots in by_origin.items():
            # On a cluster each task carries its own function's snapshot whole.
            for together in [tuple(roots)] if self.delivery != CLUSTER else [(root,) for root in roots]:
                self._by_root.update(dict.fromkeys(together, self.take_snapshot(origin, together)))
        self.is_portable |= found.is_portable
        # Where the library copies globals, an unmarked function shares them with the portable ones that it calls.
        functions = found.unmarked if self.is_portable and self.route.copies_globals else found.functions
        for function in functions:
            if (owner := registry.owner_of(function.__globals__)) and not _is_passed_on(owner):
                self.taken_for(origin_for(owner), globals_read_by(function))
        return found.is_portable

    def taken_for(self, origin: Origin, roots: tuple[Root, ...]) -> OutgoingSnapshot:
        """Give the call's snapshot of a definition, or of some globals. Tags ask for it while they are pickled."""
        key = roots[0] if roots and isinstance(roots[0], Definition) else (origin, roots)
        return self._by_root.get(key) or self._by_root.setdefault(key, self.take_snapshot(origin, roots))

    def take_snapshot(self, origin: Origin, roots: tuple[Root, ...]) -> OutgoingSnapshot:
        """Add a snapshot to the call. It leaves out what forked workers have inherited."""
        # A worker that renews its globals for each task needs their pickles, even if it was forked with them.
        leaves_out = self.delivery == FORK and not self.route.copies_globals
        inherited = forks.inherited_by(self.route.pool) if leaves_out else frozenset()
        taken = snapshots.take(origin, self.delivery, roots, inherited).as_of(self.nodes_of(origin))
        self.snapshots.setdefault(origin, []).append(taken)
        self.is_portable = True
        self._has_groups |= taken.has_groups
        self.keep_files_until()
        return taken

    def nodes_of(self, origin: Origin) -> Mapping[str, Node]:
        """Give all the nodes that the call has taken from one notebook."""
        return ChainMap(*(taken.nodes for taken in reversed(self.snapshots.get(origin, []))))

    # Making tasks

    def task(self, work: Work, function: object, arguments: Sequence[object], size: int = 1) -> Task | None:
        """Wrap what a pool was about to send in a `Task`. None if it needs nothing of nbsafe's, and can go as it is.

        `function` and `arguments` are the user's own objects inside it, for `size` of the call's items. They are passed
        beside `work` because a library may have wrapped them, as `Pool.map` does with each chunk.
        """
        first = self.count_items(size)
        pickled_work, may_be_portable = self._take_work(work, function, arguments)
        own_surroundings = self.guard_surroundings(self, work) if self.guard_surroundings else []
        if not (self.is_portable or may_be_portable or own_surroundings or self.surround(None)):
            return None
        return Task(work, (), next_task_number(), first).of_call(self, pickled_work, own_surroundings)

    def count_items(self, size: int) -> int | None:
        """Count the next task's items, and give the position of its first. None unless the call is a map."""
        self.items_sent += size
        return None if self.sweep is None else self.items_sent - size

    def _take_work(self, work: Work, function: object, arguments: Sequence[object]) -> tuple[object, bool]:
        """Take the values of one task. Give what to pickle for it, and whether some arguments were passed over.

        Unless it must see them all, the search looks at only a sample of the arguments. Those passed over may still be
        portable, so the work must then be wrapped in a `Task` in case the pickler finds one.
        """
        if not registry.any_portable():
            return work, False
        # The tasks of a map share one function, so it is searched once.
        if function is not self._latest_function[0]:
            self._latest_function = function, search([function])
            self._take(self._latest_function[1])
        found = search(arguments, width=None if self.must_search_arguments or self._has_groups else _SAMPLE)
        if not self._take(found) and not self._latest_function[1].is_portable:
            # Nothing in it is portable. But a library's own task may call what the pool's initializer has stored.
            code = residents.of(self.route.pool)
            has_residents = code and self.take_values(*code)
            return (OnLoad(operator.getitem, (code, work), 1) if has_residents else work), found.is_partial
        if not self._has_groups:
            return work, False
        if found.is_partial:  # only now has it turned out that the task reads objects which its arguments may hold
            self._take(found := search(arguments))
        return shared_arguments.in_work(self, work, [self._latest_function[1], found]), False

    def with_shared(self, argument: object) -> object:
        """Give what to send for one argument of a Dask task, so that it stays one object with the task's globals."""
        may_be_shared = self._has_groups and self.route.surrounds_tasks
        return shared_arguments.in_argument(self, argument) if may_be_shared else argument

    def surroundings(self) -> tuple[list[Surrounding], bytes]:
        """Give what surrounds the call's next task, and its pickle. A portable call makes these once.

        Until the call is portable they are not kept, since a later task may make it so and need more of them.
        """
        if not self.is_portable:
            return (found := self.surround(None)), pickle.dumps(found)
        if self._surroundings is None:
            found = [*self.library_surroundings, *self.surround(task_values.surrounding_for(self))]
            self._surroundings = found, pickle.dumps(found)
        return self._surroundings

    # Temporary files

    def large_values(self) -> list[LargeBytes]:
        """Give the large pickles in all the call's snapshots. Dask's adapter sends each to a cluster once."""
        return [large for each in self.snapshots.values() for taken in each for large in taken.snapshot.large]

    def keep_files_until(self, *done: Callable[[], bool]) -> None:
        """Keep the snapshots' temporary files until `done()` is true, also those of snapshots that are taken later.

        A worker opens one some time after the library has dropped the task. The spool is asked once there is a file.
        """
        self._files_needed_until += done
        taken = itertools.chain.from_iterable(self.snapshots.values())
        if self._files_needed_until and any(each.has_large_bytes for each in taken):
            while self._files_needed_until:
                spool.keep_until(self._files_needed_until.pop(), self.snapshots)

    # Pickling

    def __enter__(self) -> None:
        """Make this the call that tags ask, for an adapter whose library pickles on the calling thread."""
        self._blocks.append(block := current.pickling(call=self))
        block.__enter__()

    def __exit__(self, *error: object) -> None:
        self._blocks.pop().__exit__()


def _is_passed_on(owner: object) -> bool:
    """Whether this process only relays the notebook's definitions, as a Dask scheduler or worker does.

    It sends a definition on with the values that it came with, and takes no snapshot.
    """
    return isinstance(owner, Receiver) and owner.is_on_cluster
