"""The records that travel from the kernel to a worker. Both sides import this module.

A snapshot is a graph of nodes. For this notebook,

    rows = [[1], [2]]
    first = rows[0]
    def total(scale=2): return scale * sum(map(sum, rows)) + first[0]

the snapshot of `total` has these, by key:

    d:1        the definition: a `Recipe`, with its source            reaches g:rows, g:first and i:1:0
    i:1:0      an input of its statement, the default: a `Value`
    g:rows     a global: a `Value` that is a member of a group        needs o:a
    g:first    another                                                needs o:a/1
    o:a        a group: a `Value` with the pickle of some objects     needs o:a/1
    o:a/1      the part of it that `first` reaches too, split off so that it is one object in the worker

Each node has a version, and a worker loads only those whose version it lacks. cloudpickle's bytes hold these records
and may be saved, so a change to one needs a new FORMAT, and a reader for the old one in `saved/old_formats`.
"""

# Annotations are not postponed here: `NamedTuple` would compile each one, in every worker.
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from nbsafe.errors import NotPortableError
from nbsafe.graphs import reachable
from nbsafe.snapshot.files.large import LargeBytes

FORMAT = 3

# A snapshot's delivery: what its reader must know of the route, to treat the notebook's namespace rightly.
POOL = "pool"  # to a local worker that runs one task at a time
FORK = "fork"  # the same, and the worker was forked from the sender
CLUSTER = "cluster"  # to Dask, where tasks wait and run side by side
MESSAGE = "message"  # down a queue or pipe, from the kernel
FORWARDED = "forwarded"  # onward or back, as some process received it
PLAIN = "plain"  # by cloudpickle or dill, for no call that an adapter announced: perhaps to a file
IN_PLACE = (POOL, FORK)  # the reader changes its one namespace in place
TASKS = (POOL, FORK, CLUSTER)
LOCAL = (POOL, FORK, MESSAGE)  # the reader can open this machine's temporary files

# A node's key is one of these prefixes and a name.
DEFINITION = "d:"
GLOBAL = "g:"
SLOT = "s:"  # an attribute, default or closure cell of a definition, as it is at present
INPUT = "i:"  # a value that a definition's statement saw as it ran
GROUP = "o:"
IMPORTED = "m:"  # the kernel's changes to a module's own dict, list or set
CONTEXT = "c:"  # a call that the reader makes, such as an import or a change of directory

Step = tuple[str, Any]  # how and which, such as ("variable", "fit"); see definitions/parts.py
Path = tuple[Step, ...]  # from a definition's object to one of its parts


class Pickled(NamedTuple):
    """The pickle of one value or group, or the reason that there is none."""

    data: bytes | LargeBytes = b""
    sizes: tuple[int, ...] = ()  # of the sections in `data`: the pickle, its links if any, its out-of-band buffers
    problem: str = ""
    has_links: bool = False
    names_nans: bool = False  # by persistent ids; see pickling/values.py


INHERITED = Pickled(problem="it was left out, as the pool's workers were forked with it")


class Recipe(NamedTuple):
    """What a worker needs to replay one run of a statement."""

    serial: int  # no other run in the kernel has it
    name: str
    kind: str  # "function", "class", "call" (a registration) or "setup" (a whole cell)
    module: str  # the generated one
    cell: str  # for messages: "In [3]"
    filename: str
    line: int
    source: str
    flags: int  # of `from __future__` imports
    inputs: dict[str | int, str]  # by global name or site number: the key of the node that holds it
    freezes: bool  # its object may remember the globals it has read: a cache, or compiled code
    inner: dict[int, int]  # for a set-up cell: the serial of each definition in it, by position
    binds: tuple[str, ...]  # for a set-up cell: the names for which workers have their own values
    order: int = 0  # in which the kernel ran them
    digest: int = 0  # the same for each run of the same statement, in any kernel


class SlotAddress(NamedTuple):
    """Where an attribute or default belongs: in which definition, in which part of that, and where there."""

    serial: int
    path: Path
    step: Step


class Value(NamedTuple):
    """A pickle of its own, or a member of a group. With neither, it says that the kernel has no such value."""

    pickled: Pickled | None = None
    member: tuple[str, int] | None = None  # a group's key, and the object's label in it
    slot: SlotAddress | None = None
    holds_functions: bool = False  # they are pickled by value, and bound to the receiver's namespace
    at_fork: tuple[bytes, bytes] | None = None  # a group's addresses and signature, by which a fork knows its own
    binding: str = ""  # for a global: it stays the same while the kernel only changes the object in place


class Node(NamedTuple):
    """One definition or value. `needs` and `reaches` are the keys of other nodes.

    A global that is a list needs the group that holds the list, and cannot be bound without it. A function only
    reaches the globals that it reads: it can be made without them, and sees their new values without being made again.
    """

    version: str
    since: int  # the sender's clock when it first saw this version
    needs: tuple[str, ...]  # it holds their objects; its pickle refers to them by position
    reaches: tuple[str, ...]  # it looks them up when it runs
    body: Recipe | Value


class Reference(NamedTuple):
    """Names one part of a definition. In a plain pickle the session and serial are the same in every kernel."""

    session: str
    serial: int
    path: Path
    module: str
    name: str
    is_class: bool
    depth: int  # the dots in the part's qualified name
    is_current: bool  # as opposed to one that its name no longer means
    made_as: tuple[str, int] | None = None  # in a plain pickle that need not be repeatable: the real session and serial
    is_copy: bool = False  # in a plain pickle: its pickler sends an unmarked function with a copy of its globals
    lacks_data: bool = False  # in a plain pickle: the opener's `__main__` is to supply the data in its globals


class Snapshot(NamedTuple):
    """A graph of nodes, as the library's pickler sees it. `tables.decode` gives the nodes."""

    delivery: str
    table: bytes | LargeBytes  # the nodes
    large: tuple[LargeBytes, ...]  # the pickles that are too large for the table, which refers to them by position
    leaves: dict[int, object]  # objects that only the library's own pickler can send


def definition_key(serial: int) -> str:
    return f"{DEFINITION}{serial}"


def serial_in(key: str) -> int:
    return int(key[len(DEFINITION) :])


def lineage(group: str) -> list[str]:
    """Return a group's key, and those of the groups that it was split from, nearest first.

    For "o:a/1/2" that is ["o:a/1/2", "o:a/1", "o:a"]. A process that has any of these has the group's objects.
    """
    keys = [group]
    while "/" in keys[-1]:
        keys.append(keys[-1].rpartition("/")[0])
    return keys


def closure(roots: Iterable[str], nodes: Mapping[str, Node]) -> dict[str, Node]:
    """Return these nodes, with all that they need or reach."""
    keys = reachable(roots, lambda key: node.needs + node.reaches if (node := nodes.get(key)) else ())
    return {key: nodes[key] for key in keys if key in nodes}


def size_of(node: Node) -> int:
    """Return the bytes in a node's own pickle."""
    return sum(node.body.pickled.sizes) if isinstance(node.body, Value) and node.body.pickled else 0


def require_known_format(version: int) -> None:
    """Refuse a pickle that a newer nbsafe wrote, and tell the user what to install."""
    if version > FORMAT:
        raise NotPortableError(
            f"this was pickled by a newer nbsafe (format {version}; this one reads up to format {FORMAT}). "
            "Install the notebook's version of nbsafe here."
        )
