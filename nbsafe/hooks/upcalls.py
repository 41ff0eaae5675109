"""The one file through which a folder calls one above it. Each name is bound at its first use.

Pickle calls the tag, the generated modules and the entry points, which lie low; the work is done higher up.
"""

from __future__ import annotations

import importlib
from typing import Any

# Each is `module:name`, a module alone if the name is the same there, or `module:` for the whole module.
_HOMES = {
    "reduce_name": "snapshot.pickling.references",
    "reduce_reference": "snapshot.pickling.references",
    "is_for_file": "snapshot.pickling.references",
    "refer_to_part": "snapshot.sending.dispatch",
    "refer_to_namespace": "snapshot.sending.dispatch",
    "find_definition": "snapshot.receiving.resolving",
    "find_namespace": "snapshot.receiving.resolving",
    "hand_over": "snapshot.receiving.stand_ins",
    "copies": "snapshot.sending.copies:",
    "saving": "saved.saving:",
    "saved_modules": "saved.opening:",
    "install_file_hooks": "libraries.saved_files:install_in_worker",
    "install_numba": "compiled:install",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _HOMES[name] if ":" in _HOMES[name] else f"{_HOMES[name]}:{name}"
    module_name, _, attribute = home.partition(":")
    module = importlib.import_module(f"nbsafe.{module_name}")
    found = globals()[name] = getattr(module, attribute) if attribute else module
    return found
