"""Turns a snapshot's nodes into bytes, its *table*, in the kernel, and back into nodes in a worker.

A worker that has seen the same bytes before need not decode them at all. Only built-in types go in, so a table does not
depend on the names of the records. Large pickles stay outside it, where the library's pickler can pass them by name.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

from nbsafe.snapshot.files.large import LargeBytes
from nbsafe.snapshot.records import DEFINITION, Node, Pickled, Recipe, SlotAddress, Snapshot, Value


def encode(nodes: Mapping[str, Node], always: Iterable[str]) -> tuple[bytes, tuple[LargeBytes, ...]]:
    """Return a snapshot's `table` and `large`. `always` are the keys of the nodes that go with every task."""
    large: dict[LargeBytes, int] = {}
    rows = {}
    for key, (*heading, body) in nodes.items():
        rows[key] = (*heading, _value_fields(body, large) if isinstance(body, Value) else tuple(body))
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 4)
    pickler.fast = True  # with a memo, the bytes would depend on which equal strings are one object
    pickler.dump((rows, tuple(always)))
    return file.getvalue(), tuple(large)


def _value_fields(value: Any, large: dict[LargeBytes, int]) -> tuple[Any, ...]:
    """Turn a `Value` into plain tuples. A large pickle is added to `large`, and its position there takes its place."""
    pickled = value.pickled
    if pickled and isinstance(pickled.data, LargeBytes):
        pickled = pickled._replace(data=large.setdefault(pickled.data, len(large)))
    return tuple(value._replace(pickled=pickled and tuple(pickled), slot=value.slot and tuple(value.slot)))


def decode(snapshot: Snapshot) -> tuple[dict[str, Node], tuple[str, ...]]:
    """Return the nodes, and the keys of those that go with every task."""
    table = snapshot.table
    rows, always = pickle.loads(table.read() if isinstance(table, LargeBytes) else table)
    nodes = {}
    for key, (*heading, fields) in rows.items():
        body = Recipe(*fields) if key.startswith(DEFINITION) else _value_from(fields, snapshot)
        nodes[key] = Node._make((*heading, body))
    return nodes, always


def _value_from(fields: Any, snapshot: Snapshot) -> Value:
    """Undo `_value_fields`."""
    pickled, member, slot, *rest = fields
    if pickled is not None:
        data, *details = pickled
        pickled = Pickled(snapshot.large[data] if isinstance(data, int) else data, *details)
    return Value(pickled, member, slot and SlotAddress(*slot), *rest)
