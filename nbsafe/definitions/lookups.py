"""Kept only until its last callers have gone."""

from nbsafe.definitions import modules
from nbsafe.definitions.registry import Definition


def expect_lookup_by_unpickler(definition: Definition) -> None:
    modules.module_for_unpickler(definition, ())


def has_unanswered() -> bool:
    return False
