"""The one file through which a folder calls one above it. Each name is bound at its first use.

Pickle calls the tag, the generated modules and the entry points, which lie low; the work is done higher up.
"""

from __future__ import annotations

import importlib
from typing import Any

_HOMES = {
    "reduce_name": "snapshot.pickling.references",
    "reduce_reference": "snapshot.pickling.references",
    "refer_to_part": "snapshot.sending.dispatch",
    "refer_to_namespace": "snapshot.sending.dispatch",
    "flush_saved_names": "snapshot.sending.saving:flush",
    "inheritance_of": "snapshot.sending.forks",
    "same_class_in": "snapshot.sending.comparison",
    "mention_other_values": "snapshot.sending.comparison",
    "has_changed": "snapshot.sending.comparison",
    "find_definition": "snapshot.receiving.resolving",
    "find_namespace": "snapshot.receiving.resolving",
    "begin_task": "snapshot.receiving.tasks",
    "load_task": "snapshot.receiving.tasks",
    "find_shared_arguments": "snapshot.receiving.tasks",
    "show_as_main": "snapshot.receiving.main_module",
    "hand_over": "snapshot.receiving.stand_ins",
    "load_from_store": "snapshot.receiving.from_store:load",
    "install_numba": "compiled:install",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = _HOMES[name].partition(":")
    found = globals()[name] = getattr(importlib.import_module(f"nbsafe.{module}"), attribute or name)
    return found
