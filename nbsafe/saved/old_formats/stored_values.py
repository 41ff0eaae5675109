"""Opens an old file that holds only a name, as `torch.save` wrote. Its snapshot is in the store."""

from __future__ import annotations

import pickle

from nbsafe.definitions import store


def find(module: str, name: str) -> tuple[object] | None:
    """Give the object, in a tuple, if the store has old values for that name."""
    saved = store.read_checked(store.VALUES, store.filename_for(module, name, ".pickle"))
    if saved is None:
        return None
    from nbsafe.saved.old_formats import snapshots  # this file is imported for every file, and that one for old ones

    return (snapshots.restore_object(*pickle.loads(saved)),)
