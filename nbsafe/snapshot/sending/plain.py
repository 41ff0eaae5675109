"""How a plain pickle names a definition, so that the same notebook gives the same bytes in its next kernel."""

from __future__ import annotations

import xxhash

from nbsafe.definitions import registry
from nbsafe.definitions.registry import Definition
from nbsafe.hooks import stack
from nbsafe.snapshot.records import Path, Reference


def repeatable_serial(definition: Definition) -> int:
    """Its digest, unless the same statement has run again since and so made another object."""
    recipe, owner = definition.recipe, definition.owner
    if owner.latest_runs[recipe.digest][1] == recipe.serial:
        return recipe.digest
    return xxhash.xxh64_intdigest(f"{recipe.digest} {owner.session} {recipe.serial}".encode()) >> 2


def plain_reference(definition: Definition, path: Path) -> Reference:
    owner, serial = definition.owner, repeatable_serial(definition)
    is_repeatable = serial == definition.recipe.digest and registry.kernel_of(owner.session) is owner
    made_as = None if is_repeatable else (owner.session, definition.recipe.serial)
    reference = definition.reference(path)
    return reference._replace(session=owner.notebook, serial=serial, made_as=made_as, is_copy=stack.copies_globals())
