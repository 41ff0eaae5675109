"""In a worker: what a replica keeps between snapshots. That is its namespace, definitions, groups and nodes.

A replica keeps its namespace in one of two ways.

*In place.* There is one namespace, and a changed value replaces the old one, as in a script. That suits a worker
that runs one task at a time.

*With views.* A function that arrives on a queue, or in a Dask graph, may be called long after later ones have come.
So a changed value starts a new dict, a *view*, in which the functions are made again; those that were handed out
keep the old one. A class cannot be made twice, so its methods see `namespace`, which has the values that came last.
"""

from __future__ import annotations

import builtins
import weakref
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import OWNER, Definition, Receiver
from nbsafe.graphs import reachable
from nbsafe.snapshot import records
from nbsafe.snapshot.pickling import arrays
from nbsafe.snapshot.pickling.loading import Members
from nbsafe.snapshot.placeholder import Placeholder
from nbsafe.snapshot.records import DEFINITION, GLOBAL, GROUP, INPUT, SLOT, Node, Recipe, Snapshot, Value


def is_lasting(node: Node) -> bool:
    """Whether it is made only once in a process, whatever changes.

    A second copy of a class would fail `isinstance` on objects that are here already, and a set-up cell runs once.
    """
    return isinstance(node.body, Recipe) and node.body.kind in ("class", "setup") and not node.body.freezes


class NodeTable:
    """The nodes that a replica has, indexed backwards, to tell what a change to one of them makes stale.

    A node *holds* those that it needs: it has their very objects, so it must be made again with them. It merely uses
    those that it reaches, which it looks up by name when it runs.
    """

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._users: dict[str, set[str]] = {}  # by key: the nodes that need or reach it
        self._maybe_unused: set[str] = set()  # groups that have lost their last user, and may have found another

    def put(self, key: str, node: Node) -> None:
        before = self.nodes.get(key)
        if before is None or (before.needs, before.reaches) != (node.needs, node.reaches):
            self.remove(key)
            for used in node.needs + node.reaches:
                self._users.setdefault(used, set()).add(key)
        self.nodes[key] = node

    def remove(self, key: str) -> None:
        node = self.nodes.pop(key, None)
        if node is None:
            return
        for used in {*node.needs, *node.reaches}:
            self._users[used].discard(key)
            if not self._users[used]:
                del self._users[used]
                if used.startswith(GROUP):
                    self._maybe_unused.add(used)

    def take_unused_groups(self) -> set[str]:
        """Return the groups that nothing uses any more. Each is returned once."""
        unused, self._maybe_unused = self._maybe_unused, set()
        return {key for key in unused if key in self.nodes and key not in self._users}

    def affected_by(self, keys: Iterable[str]) -> set[str]:
        """Return whatever can reach one of these keys, by one or more steps."""
        users = {user for key in keys for user in self._users.get(key, ())}
        return set(reachable(users, lambda key: self._users.get(key, ())))

    def holders_of(self, key: str) -> list[str]:
        """List the nodes that hold this one's object directly. Those that only look it up are left out."""
        return [user for user in self._users.get(key, ()) if key in self.nodes[user].needs]

    def with_holders(self, keys: Iterable[str]) -> set[str]:
        """Return these keys and all that must be made again with them, but for what is lasting."""

        def replaceable(keys: Iterable[str]) -> list[str]:
            return [key for key in keys if key in self.nodes and not is_lasting(self.nodes[key])]

        return set(reachable(replaceable(keys), lambda key: replaceable(self.holders_of(key))))


class Arrival(NamedTuple):
    """A snapshot, with its nodes decoded."""

    snapshot: Snapshot
    nodes: dict[str, Node]

    @property
    def taken_at(self) -> int:
        """The sender's clock at the latest change that it holds."""
        return max((node.since for node in self.nodes.values()), default=0)


class View:
    """The label on a replica's dict of globals: whose that is, and which snapshots it was built from.

    It is kept in the dict itself, under the key `OWNER`, so a function's `__globals__` leads to both.
    """

    def __init__(self, owner: Holdings, namespace: dict[str, Any]) -> None:
        self.owner = owner
        self.identity = id(namespace)  # a copy of the dict has this object too, and is no view
        self.arrivals: dict[frozenset[str], Arrival] = {}

    def remember(self, arrival: Arrival) -> None:
        """Keep a snapshot until a later one brings the same names, or one of its definitions has gone."""
        names = frozenset(key for key in arrival.nodes if not key.startswith(GROUP))
        self.arrivals = {
            keys: each
            for keys, each in self.arrivals.items()
            if all(key in self.owner.nodes for key in keys if key.startswith(DEFINITION))
        }
        if names not in self.arrivals or arrival.taken_at >= self.arrivals[names].taken_at:
            self.arrivals[names] = arrival

    def arrival_with(self, keys: Collection[str]) -> Arrival | None:
        """Return the smallest of this view's snapshots that has all these keys, or None if no single one has.

        Nodes from several snapshots cannot be mixed: the kernel may have split a group between the two.
        """
        arrivals = list(self.arrivals.items())
        # No snapshot has a built-in name, or one that a set-up cell binds.
        wanted = [key for key in keys if key.startswith(DEFINITION) or any(key in names for names, _ in arrivals)]
        fitting = [each for names, each in arrivals if names.issuperset(wanted)]
        return min(fitting, key=lambda each: len(each.nodes), default=None)


class Holdings(Receiver):
    """A replica's data, and the small steps that change it. `Replica` adds the decisions.

    There are two ways to forget a value. `drop` removes its node, as when the kernel has changed it. `unload` keeps the
    node and only has the object loaded again, as when a task has changed it.
    """

    def __init__(self, session: str, *, in_place: bool, namespace: dict[str, Any] | None = None) -> None:
        """`namespace` is the one that a forked process has inherited."""
        super().__init__(session, self._new_namespace({}) if namespace is None else namespace)
        self.in_place = in_place
        self.takes_over_modules = in_place  # its definitions get the names in the generated modules, not aliases
        self.runs_tasks = namespace is not None  # a pool's functions run in its namespace, and not only classes
        self.view = self.namespace if in_place else self._new_namespace({})  # where functions are made
        self.table = NodeTable()
        self.nodes = self.table.nodes
        self.groups: dict[str, Members] = {}
        self.leaves: dict[int, object] = {}  # inherited objects that cannot be pickled, by address
        self.current: dict[object, dict[str, Node]] = {}  # the snapshots that would change nothing, with their nodes

        self.sent_names: set[str] = set(namespace or ())  # as opposed to those that only the worker has bound
        self.expected: dict[str, Any] | None = None  # the namespace as it would be if no task had written to it
        self.initializer_names: dict[str, str] = {}  # that an initializer rebound, with the kernel's `binding` then
        self.unloaded: set[str] = set()  # values to bind again, though the kernel has not changed them
        self.as_defined: weakref.WeakKeyDictionary[Definition, dict[str, object]] = weakref.WeakKeyDictionary()
        self.unrefreshed: set[str] = set()  # classes whose caches could not be cleared

        self.superseded_bytes = 0  # in old views and definitions, which only the garbage collector can free
        self._latest: dict[str, Definition] = {}  # by name; the rest live only while something refers to them
        self._serials: dict[weakref.ref[Definition], int] = {}
        self._dead: list[weakref.ref[Definition]] = []  # filled by the references themselves

    def _new_namespace(self, names: dict[str, Any]) -> dict[str, Any]:
        namespace = {"__builtins__": builtins, **names, "__name__": "__main__"}
        namespace[OWNER] = View(self, namespace)
        return namespace

    def start_view(self, stale: Iterable[str]) -> None:
        """Go on in a copy of the present view. The functions that were made in the old one keep it, and its values."""
        self.view = self._new_namespace(self.view)
        self.superseded_bytes += self._size_of(stale)
        self.current.clear()

    def _size_of(self, keys: Iterable[str]) -> int:
        """Return the size of these nodes' pickles, with those of their groups."""
        own = [key for key in keys if key in self.nodes]
        groups = [need for key in own for need in self.nodes[key].needs if need.startswith(GROUP)]
        return sum(records.size_of(self.nodes[key]) for key in {*own, *groups} if key in self.nodes)

    def bind(self, name: str, value: object) -> None:
        """Set a global on the kernel's behalf, or delete it if `value` is ABSENT.

        It is set in `expected` too, so that it is not taken for a task's write and undone.
        """
        self.sent_names.add(name)
        for names in (self.view, self.namespace, self.expected):
            if names is None:
                continue
            if value is ABSENT:
                names.pop(name, None)
            else:
                names[name] = value

    def needs_its_own(self, name: str, sent: Any) -> bool:
        """Whether an initializer has bound this name, and the kernel's value could not take the place of that.

        That is so after each of these, in the kernel:

            del data                                # it frees what it passed in `initargs`
            db = sqlite3.connect(PATH)              # it opens its own, which comes as a placeholder
            grid = np.ndarray(n, buffer=block.buf)  # it looks at the shared results; writes to a copy would be lost
        """
        if GLOBAL + name not in self.initializer_names:
            return False
        own: Any = self.namespace.get(name)
        if arrays.is_array(own) and arrays.is_array(sent) and arrays.shares_memory(own):
            return bool((own.shape, own.dtype, own.tobytes()) == (sent.shape, sent.dtype, sent.tobytes()))
        return sent is ABSENT or type(sent) is Placeholder

    def has_received(self, key: str) -> bool:
        return key in self.nodes

    def input_value(self, key: str) -> object:
        """Return the object of a value that is a member of a loaded group, or else None."""
        body = self.nodes[key].body if key in self.nodes else None
        if not isinstance(body, Value) or body.member is None:
            return None
        group, label = body.member
        return self.groups[group].find(label) if group in self.groups else None

    def keep(self, recipe: Recipe, definition: Definition) -> None:
        """Add a definition. It stays for as long as it is the latest of its name, or something refers to it."""
        self.add(definition, recipe)
        name = recipe.name if definition.parts and recipe.name != "_" else recipe.source
        if (old := self._latest.get(name)) is not None and old.key in self.nodes:
            self.superseded_bytes += self._size_of(own_keys(self.nodes[old.key]))
        self._latest[name] = definition
        self._serials[weakref.ref(definition, self._dead.append)] = recipe.serial

    def unload(self, keys: Iterable[str]) -> None:
        """Have the next snapshot load these groups or globals afresh, and bind again all that refers to their objects.

        The nodes stay, because to the kernel nothing has changed: no definition is made again, and no cache cleared.
        """

        def holders(key: str) -> list[str]:
            wholes = records.lineage(key) if key.startswith(GROUP) else []
            return [each for each in wholes + self.table.holders_of(key) if not each.startswith(DEFINITION)]

        for key in reachable(keys, holders):
            if key.startswith(GROUP):
                self.groups.pop(key, None)
            else:
                self.unloaded.add(key)

    def drop(self, keys: Iterable[str]) -> None:
        """Forget these nodes. A global keeps its object until a snapshot brings the next one."""
        for key in keys:
            body = self.nodes[key].body if key in self.nodes else None
            if isinstance(body, Recipe):
                self.definitions.pop(body.serial)
            self.table.remove(key)
            self.groups.pop(key, None)
            self.unloaded.discard(key)
            self.current.clear()

    def drop_unused(self) -> None:
        """Free what belonged to definitions that have been collected, and the groups that nothing refers to."""
        while self._dead:
            serial = self._serials.pop(self._dead.pop())
            key = records.definition_key(serial)
            if key in self.nodes and serial not in self.definitions:  # it has not been made again since
                own = own_keys(self.nodes[key])
                self.drop([key])
                self.drop(self.table.with_holders([*own, *self.table.holders_of(key)]))
        while unused := self.table.take_unused_groups():
            self.drop(unused)


def own_keys(node: Node) -> list[str]:
    """Return the keys of a definition's inputs and attributes."""
    return [key for key in node.needs + node.reaches if key.startswith((SLOT, INPUT))]
