"""Compares what a saved file holds with what the notebook has now."""

from __future__ import annotations

import re
from collections.abc import Mapping

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition, Owner
from nbsafe.graphs import reachable
from nbsafe.snapshot import records, tables
from nbsafe.snapshot.pickling.reducing import Notes
from nbsafe.snapshot.pickling.values import Dump
from nbsafe.snapshot.records import (
    DEFINITION,
    GLOBAL,
    GROUP,
    INPUT,
    PLAIN,
    SLOT,
    Node,
    Recipe,
    Reference,
    Snapshot,
    Value,
)
from nbsafe.snapshot.sending import snapshots
from nbsafe.snapshot.sending.origin import origin_for


def same_class_in(kernel: Owner, target: Reference, snapshot: Snapshot) -> Definition | None:
    """The notebook's class of that name, if it and all that it reaches have the same source and data.

    Without nbsafe a pickle opens as the present class. Editing a neighbour in the same cell should not change that.
    """
    present = registry.definition_of(kernel.namespace.get(target.name))
    if present is None or present.owner is not kernel or target.path not in present.parts:
        return None
    saved = tables.decode(snapshot)[0]
    recipe = saved[records.definition_key(target.serial)].body
    if not isinstance(recipe, Recipe) or recipe.source != present.source:
        return None
    nodes = snapshots.take(origin_for(kernel), PLAIN, (present,)).nodes
    if _sources(saved) != _sources(nodes):
        return None
    return None if _differences(saved, nodes, snapshot) else present


def mention_other_values(own: Definition, snapshot: Snapshot) -> None:
    """The file has opened as the notebook's own definition, which reads the notebook's present values."""
    origin = origin_for(own.owner)
    if snapshots.snapshots_of(origin).has_just_made(own, snapshot.table):
        return
    taken = snapshots.take(origin, PLAIN, (own,))
    if taken.snapshot.table != snapshot.table and (
        names := _differences(tables.decode(snapshot)[0], taken.nodes, snapshot)
    ):
        from nbsafe.diagnostics import notices

        notices.other_values(own.name, names)


def has_changed(definition: Definition, snapshot: Snapshot) -> bool:
    """Whether the notebook has moved on since it sent this."""
    sent = tables.decode(snapshot)[0]
    present = snapshots.take(origin_for(definition.owner), snapshot.delivery, (definition,)).nodes
    return any(
        key not in sent or sent[key].version != node.version
        for key, node in present.items()
        if not key.startswith(GROUP)
    )


def _sources(nodes: Mapping[str, Node]) -> set[str]:
    return {node.body.source for node in nodes.values() if isinstance(node.body, Recipe)}


def _differences(saved: Mapping[str, Node], present: Mapping[str, Node], snapshot: Snapshot) -> list[str]:
    """The names whose values differ."""
    if tables.is_format_1(snapshot):
        return _differences_from_format_1(saved, present)
    then, now = _outline(saved), _outline(present)
    return sorted(name for name in then.keys() & now.keys() if then[name] != now[name])


def _differences_from_format_1(saved: Mapping[str, Node], present: Mapping[str, Node]) -> list[str]:
    """It pickled each global by itself, and its versions start with the digest of that pickle."""
    namespace = next(iter(registry.kernels())).namespace
    names = []
    for key in saved.keys() & present.keys():
        node = saved[key]
        if key.startswith(GLOBAL) and isinstance(node.body, Value) and not node.needs and not node.body.holds_functions:
            value = namespace.get(key[len(GLOBAL) :], ABSENT)
            if node.version.partition(":")[0] != (
                "absent" if value is ABSENT else Dump(value, Notes("", PLAIN)).digest
            ):
                names += [] if _names_nbsafe(node) else [key[len(GLOBAL) :]]
    return sorted(names)


def _names_nbsafe(node: Node) -> bool:
    """Its functions have moved, so the same value gives other bytes."""
    data = node.body.pickled.data if isinstance(node.body, Value) and node.body.pickled else b""
    return isinstance(data, bytes) and b"nbsafe." in data


def _outline(nodes: Mapping[str, Node]) -> dict[str, object]:
    """Each value by a name that does not depend on its cell, with the digests and sources of all that it holds."""
    names = {key[len(DEFINITION) :]: node.body.name for key, node in nodes.items() if isinstance(node.body, Recipe)}
    outline: dict[str, object] = {}
    for key, node in nodes.items():
        if isinstance(node.body, Value) and key.startswith((GLOBAL, SLOT, INPUT)):
            held = reachable(
                [key],
                lambda each: (
                    [need for need in nodes[each].needs if need in nodes] if not each.startswith(DEFINITION) else ()
                ),
            )
            serial = re.match(r"\d*", key[2:])[0] if not key.startswith(GLOBAL) else ""  # type: ignore[index]
            name = names.get(serial, "") + key[2 + len(serial) :]
            outline[name] = [_content(nodes[each]) for each in held]
    return outline


def _content(node: Node) -> object:
    if isinstance(node.body, Recipe):
        return node.body.source
    return node.body.member[1] if node.body.member else node.version.partition(" ")[0]
