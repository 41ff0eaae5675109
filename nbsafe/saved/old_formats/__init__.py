"""Opens what nbsafe 0.1 and 0.2 wrote, in formats 1 and 2, and does nothing else.

Such a file holds a snapshot: its definitions' source, and the values that they read.

    former_packages/   the packages that those files import, such as `nbsafe.wire`
    names              where each function that they call lives today
    snapshots          turns their records into today's, and opens those
"""

from __future__ import annotations

import pickle

from nbsafe.definitions import store


def find_stored(module: str, name: str) -> tuple[object] | None:
    """Open a name whose snapshot is in the store, as `torch.save` left it.

    The object comes in a tuple. None means that the store has nothing for this name.
    """
    saved = store.read_checked(store.VALUES, store.filename_for(module, name, ".pickle"))
    if saved is None:
        return None
    from nbsafe.saved.old_formats import snapshots  # only an old file needs it

    return (snapshots.restore_object(*pickle.loads(saved)),)
