"""A snapshot's nodes as bytes. Only built-in types go in, so a table does not depend on the names of the records."""

from __future__ import annotations

import binascii
import io
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

from nbsafe.snapshot.files.large import LargeBytes
from nbsafe.snapshot.records import DEFINITION, GROUP, INPUT, Node, Pickled, Recipe, SlotAddress, Snapshot, Value

Table = tuple[dict[str, Node], tuple[str, ...]]  # the nodes, and the keys of those that go with every task


def encode(nodes: Mapping[str, Node], always: Iterable[str]) -> tuple[bytes, tuple[LargeBytes, ...]]:
    large: dict[LargeBytes, int] = {}
    rows = {}
    for key, node in nodes.items():
        body = node.body
        fields: tuple[Any, ...] = tuple(body._replace(slot=tuple(body.slot)) if getattr(body, "slot", None) else body)
        if isinstance(node.body, Value) and (pickled := node.body.pickled):
            data = large.setdefault(pickled.data, len(large)) if isinstance(pickled.data, LargeBytes) else pickled.data
            fields = ((data, *pickled[1:]), *fields[1:])
        rows[key] = (*node[:-1], fields)
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 4)
    pickler.fast = True  # with a memo, the bytes would depend on which equal strings are one object
    pickler.dump((rows, tuple(always), 2))
    return file.getvalue(), tuple(large)


def decode(snapshot: Snapshot) -> Table:
    table = snapshot.table
    rows, always, *format_ = pickle.loads(table.read() if isinstance(table, LargeBytes) else table)
    if not format_:
        return _from_format_1(rows, snapshot), always
    nodes = {}
    for key, (*heading, fields) in rows.items():
        body = Recipe(*fields) if key.startswith(DEFINITION) else Value(_pickled(fields[0], snapshot), *fields[1:])
        if isinstance(body, Value) and body.slot:
            body = body._replace(slot=SlotAddress(*body.slot))
        nodes[key] = Node._make((*heading, body))
    return nodes, always


def is_format_1(snapshot: Snapshot) -> bool:
    return isinstance(snapshot.table, bytes) and len(pickle.loads(snapshot.table)) == 2


def _pickled(fields: Any, snapshot: Snapshot) -> Pickled | None:
    return fields and Pickled(snapshot.large[fields[0]] if isinstance(fields[0], int) else fields[0], *fields[1:])


def _from_format_1(rows: dict[str, Any], snapshot: Snapshot) -> dict[str, Node]:
    """There a recipe held most of its inputs itself, and values that shared an object each held a tuple of them all."""
    nodes = {}
    for key, (version, since, needs, reaches, fields) in rows.items():
        body: Recipe | Value
        if key.startswith(DEFINITION):
            body = Recipe(*fields)
            inputs = {name: f"{INPUT}{body.serial}:{name}" for name in body.inputs}
            for name, given in body.inputs.items():
                if not isinstance(given, str):
                    nodes[inputs[name]] = Node("", 0, needs, (), Value(_pickled(given, snapshot)))
            digest = binascii.crc32(f"{body.module} {body.serial}".encode())
            body, needs = body._replace(inputs=inputs, order=body.serial, digest=digest), (*needs, *inputs.values())
        else:
            pickled, keys, slot, holds_functions, _ = fields
            slot = slot and SlotAddress(*slot)
            body = Value(_pickled(pickled, snapshot), None, slot, holds_functions)
            if keys:
                group = GROUP + " ".join(keys).replace("/", "")
                members = [rows[each] for each in keys]
                held = tuple({need: None for member in members for need in member[2]})
                whole = Value(body.pickled, holds_functions=any(member[4][3] for member in members))
                nodes[group] = Node(" ".join(member[0] for member in members), since, held, (), whole)
                body, needs = Value(None, (group, keys.index(key)), slot), (*needs, group)
        nodes[key] = Node(version, since, needs, reaches, body)
    return nodes
