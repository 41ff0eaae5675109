"""The one file through which a folder calls one above it. Each name is bound at its first use.

Pickle calls the tag, the generated modules and the entry points, which lie low; the work is done higher up.
"""

from __future__ import annotations

import importlib
from typing import Any

_HOMES = {
    "reduce_name": "pickling.references",
    "reduce_reference": "pickling.references",
    "refer_to_part": "sending.dispatch",
    "refer_to_namespace": "sending.dispatch",
    "flush_saved_names": "sending.saving:flush",
    "inheritance_of": "sending.forks",
    "same_class_in": "sending.comparison",
    "mention_other_values": "sending.comparison",
    "has_changed": "sending.comparison",
    "find_definition": "receiving.resolving",
    "find_namespace": "receiving.resolving",
    "begin_task": "receiving.tasks",
    "load_task": "receiving.tasks",
    "find_shared_arguments": "receiving.tasks",
    "show_as_main": "receiving.main_module",
    "hand_over": "receiving.stand_ins",
    "load_from_store": "receiving.from_store:load",
    "install_numba": "compiled:install",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = _HOMES[name].partition(":")
    found = globals()[name] = getattr(importlib.import_module(f"nbsafe.{module}"), attribute or name)
    return found
