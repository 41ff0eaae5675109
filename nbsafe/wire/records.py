"""What travels: a graph of definitions and values, and its pickled form.

Saved files hold this form, so a change to a record here needs a new FORMAT and a reader for the old one.
"""

from __future__ import annotations

import pickle
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from nbsafe.wire.errors import NotPortableError
from nbsafe.wire.payload import Payload

FORMAT = 1

# How a parcel was sent, which decides how its receiver may treat the notebook's namespace.
POOL = "pool"  # to a local worker that runs one task at a time
CLUSTER = "cluster"  # to Dask, where tasks wait and run side by side
PLAIN = "plain"  # by a bare pickler, perhaps to a file
FORWARDED = "forwarded"  # onward, by a process that is not the kernel

# A node's key is one of these prefixes and a name.
DEFINITION, GLOBAL, SLOT, INPUT, CONTEXT = "d:", "g:", "s:", "i:", "c:"
EVERY_TASK = "*"  # in place of a key, for a failure that no task of the parcel may outlive

Path = tuple[tuple[str, Any], ...]  # from a definition's object to one of its parts


class Blob(NamedTuple):
    """One pickled value, or the reason that there is none."""

    data: bytes | Payload = b""
    sizes: tuple[int, ...] = ()  # of the pickle and of its out-of-band buffers, which follow it in `data`
    problem: str = ""


class Recipe(NamedTuple):
    """One run of a statement."""

    serial: int
    name: str
    kind: str
    module: str
    cell: str
    filename: str
    line: int
    source: str
    flags: int  # of `from __future__` imports
    inputs: dict[str | int, Blob | str]  # by global name or site number; a string is the key of a node that holds it
    freezes: bool  # its object may remember the globals it has read: a cache, or compiled code
    inner: dict[int, int]  # for a set-up cell: the serial of each definition in it, by position
    binds: tuple[str, ...]  # for a set-up cell: the names for which workers have their own values
    may_fail: bool = False  # for a set-up cell: a later one may be its correction


class Value(NamedTuple):
    blob: Blob | None  # None: the kernel has no such value
    group: tuple[str, ...] = ()  # keys of the values that share objects; the blob is then a tuple of them all
    slot: tuple[int, Path, tuple[str, Any]] | None = None  # for an attribute or default: whose, and which
    holds_functions: bool = False  # pickled by value, and bound to the receiver's namespace
    is_shared_memory: bool = False


class Node(NamedTuple):
    version: str
    since: int  # the kernel's clock when it first saw this version
    needs: tuple[str, ...]  # it holds their objects
    reaches: tuple[str, ...]  # it looks them up when it runs
    body: Recipe | Value


class Reference(NamedTuple):
    session: str
    serial: int
    path: Path
    module: str
    name: str
    is_class: bool
    depth: int  # the dots in the part's qualified name
    is_current: bool  # as opposed to one that its name no longer means


class Cargo(NamedTuple):
    """A parcel as the library's pickler sees it."""

    route: str
    manifest: bytes
    payloads: tuple[Payload, ...]
    leaves: dict[int, object]  # objects that only the library's own pickler can send


def definition_key(serial: int) -> str:
    return f"{DEFINITION}{serial}"


def reachable(roots: Iterable[str], nodes: Mapping[str, Node]) -> dict[str, Node]:
    found: dict[str, Node] = {}
    pending = list(roots)
    while pending:
        key = pending.pop()
        if key not in found and (node := nodes.get(key)) is not None:
            found[key] = node
            pending += node.needs + node.reaches + (node.body.group if isinstance(node.body, Value) else ())
    return found


def size_of(node: Node) -> int:
    blobs = [node.body.blob] if isinstance(node.body, Value) else node.body.inputs.values()
    return sum(sum(blob.sizes) for blob in blobs if isinstance(blob, Blob))


def in_loading_order(keys: Collection[str], nodes: Mapping[str, Node]) -> list[str]:
    """Each after the values that its class reads, since `__setstate__` or `__hash__` may use them."""
    order: list[str] = []
    waiting: dict[str, list[str]] = {}  # by a node that is being visited: values that hold its object
    seen: set[str] = set()
    pending = [(key, False) for key in keys]
    while pending:
        key, is_finished = pending.pop()
        if is_finished:
            ready = [key, *sorted(waiting.pop(key), key=lambda each: size_of(nodes[each]))]
            open_need = next((need for need in nodes[key].needs if need in waiting), None)
            (waiting[open_need] if open_need else order).extend(ready)
        elif key in nodes and key not in seen:
            seen.add(key)
            waiting[key] = []
            pending += [(key, True), *((other, False) for other in nodes[key].reaches + nodes[key].needs)]
    wanted = set(keys)
    return [key for key in order if key in wanted]


def encode(nodes: Mapping[str, Node], always: Iterable[str]) -> tuple[bytes, tuple[Payload, ...]]:
    """Only built-in types go into the manifest, so it does not depend on the names of these classes."""
    payloads: dict[Payload, int] = {}
    blobs: dict[int, tuple[object, ...]] = {}

    def flat(blob: Any) -> object:
        if not isinstance(blob, Blob):
            return blob
        data = payloads.setdefault(blob.data, len(payloads)) if isinstance(blob.data, Payload) else blob.data
        return blobs.setdefault(id(blob), (data, *blob[1:]))  # a group's members share one

    rows = {}
    for key, node in nodes.items():
        if isinstance(node.body, Recipe):
            inputs: Any = {name: flat(blob) for name, blob in node.body.inputs.items()}
            rows[key] = (*node[:-1], tuple(node.body._replace(inputs=inputs)))
        else:
            rows[key] = (*node[:-1], (flat(node.body.blob), *node.body[1:]))
    return pickle.dumps((rows, tuple(always)), 4), tuple(payloads)


def decode(cargo: Cargo) -> tuple[dict[str, Node], tuple[str, ...]]:
    """The nodes, and the keys of those that go with every task."""

    def full(blob: Any) -> Any:
        if not isinstance(blob, tuple):
            return blob
        return Blob(cargo.payloads[blob[0]] if isinstance(blob[0], int) else blob[0], *blob[1:])

    rows, always = pickle.loads(cargo.manifest)
    nodes = {}
    for key, (version, since, needs, reaches, fields) in rows.items():
        body: Recipe | Value
        if key.startswith(DEFINITION):
            body = Recipe(*fields)
            body = body._replace(inputs={name: full(blob) for name, blob in body.inputs.items()})
        else:
            body = Value(full(fields[0]), *fields[1:])
        nodes[key] = Node(version, since, needs, reaches, body)
    return nodes, always


def require_known_format(version: int) -> None:
    if version != FORMAT:
        raise NotPortableError(
            f"this was pickled by a newer nbsafe (format {version}; this one reads format {FORMAT}). "
            "Install the notebook's version of nbsafe here."
        )
