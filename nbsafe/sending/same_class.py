"""Decides whether a class in a saved file is, for every purpose, the one that the notebook has now.

Without nbsafe a pickle opens as the present class. Editing a neighbour in the same cell should not change that.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition
from nbsafe.wire import records
from nbsafe.wire.records import DEFINITION, PLAIN, Blob, Cargo, Node, Recipe, Reference

if TYPE_CHECKING:
    from nbsafe.sending.origin import Origin


def twin_of(target: Reference, cargo: Cargo, origin: Origin) -> Definition | None:
    """The notebook's definition of that name, if it and all that it reaches have the same source and data."""
    present = registry.definition_of(origin.namespace.get(target.name))
    if present is None or present.owner is not origin or target.path not in present.parts:
        return None
    saved = records.reachable([records.definition_key(target.serial)], records.decode(cargo)[0])
    sources = {node.body.source for node in saved.values() if isinstance(node.body, Recipe)}
    is_same = present.source in sources and _outline(saved) == _outline(origin.capture(PLAIN).reach([present.key]))
    return present if is_same else None


def _outline(nodes: Mapping[str, Node]) -> set[tuple[object, ...]]:
    """Without serials, which differ from run to run. A value that holds definitions counts by their sources."""
    sources = {key: node.body.source for key, node in nodes.items() if isinstance(node.body, Recipe)}
    outline: set[tuple[object, ...]] = set()
    for key, node in nodes.items():
        held = frozenset(sources.get(need) for need in node.needs if need.startswith(DEFINITION))
        if isinstance(node.body, Recipe):
            blobs = [blob for blob in node.body.inputs.values() if isinstance(blob, Blob)]
            outline.add((node.body.source, held, frozenset(blob.data for blob in blobs if not _refers(blob))))
        else:
            holds_data_alone = len(held) == bool(node.body.slot)
            place = node.body.slot[1:] if node.body.slot else key
            outline.add((place, held, node.version.partition(":")[0] if holds_data_alone else None))
    return outline


def _refers(blob: Blob) -> bool:
    return isinstance(blob.data, bytes) and b"find_part" in blob.data
