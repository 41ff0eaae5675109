"""The one file through which a low file calls a higher one, in any process. Each name is imported at its first use.

Pickle calls the tag, the generated modules and the entry points. Every worker imports those, so they lie low and import
little. What they must do depends on the pickle, and that work is done higher up.
"""

from __future__ import annotations

import importlib
from typing import Any

# Each is `module:name`, a module alone if the name is the same there, or `module:` for the whole module.
_HOMES = {
    # While a pickle is written.
    "reduce_name": "snapshot.pickling.references",
    "reduce_reference": "snapshot.pickling.references",
    "is_for_file": "snapshot.pickling.references",
    "refer_to_part": "snapshot.sending.dispatch",
    "refer_to_namespace": "snapshot.sending.dispatch",
    "copies": "snapshot.sending.copies:",
    "saving": "saved.saving:",
    # While one is loaded.
    "find_definition": "snapshot.receiving.resolving",
    "find_namespace": "snapshot.receiving.resolving",
    "hand_over": "snapshot.receiving.resolving",
    "saved_modules": "saved.opening:",
    # When a worker gets its first portable task.
    "install_file_hooks": "libraries.saved_files:install_in_worker",
    "install_numba": "compiled:install",
}


def __getattr__(name: str) -> Any:
    """Imports the name from its home, and stores it as a global, so that Python does not ask again."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _HOMES[name] if ":" in _HOMES[name] else f"{_HOMES[name]}:{name}"
    module_name, _, attribute = home.partition(":")
    module = importlib.import_module(f"nbsafe.{module_name}")
    found = globals()[name] = getattr(module, attribute) if attribute else module
    return found
