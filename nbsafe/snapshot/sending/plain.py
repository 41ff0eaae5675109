"""How a copy names a definition, so that the same notebook gives the same bytes in its next kernel."""

from __future__ import annotations

import xxhash

from nbsafe.definitions.registry import Definition


def repeatable_serial(definition: Definition) -> int:
    """Give its digest, unless the same statement has run again since and so made another object."""
    recipe, owner = definition.recipe, definition.owner
    if owner.latest_runs[recipe.digest][1] == recipe.serial:
        return recipe.digest
    return xxhash.xxh64_intdigest(f"{recipe.digest} {owner.session} {recipe.serial}".encode()) >> 2
