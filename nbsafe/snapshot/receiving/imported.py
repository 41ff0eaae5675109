"""In a worker: gives a module's own dict, list or set the changes that the notebook made to it in the kernel.

    from settings import RATES
    RATES["km"] = 1000    # the module's functions must see this in a worker too, so a copy of `RATES` would not do

The kernel's side is `sending/imported.py`.
"""

from __future__ import annotations

from typing import Any

from nbsafe.definitions.parts import ABSENT, ATOMS
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.records import PLAIN

Keys = list[object] | None


def apply(
    module: str, path: str, kind: type, entries: Any, removed: Keys, left_out: Keys = None, *, is_fresh: bool
) -> None:
    """Set the `entries` in the container at `path` in a module, and delete the `removed` keys.

    A dict of entries updates a dict, or an object's attributes. Any other kind replaces all the items of a list or set.
    With None, the container is only imported.

    If the kernel does not know what the module began with, it sends every entry or lists it as `left_out`. Any
    other is one that it has deleted, if the module `is_fresh`: otherwise the entry may be an initializer's.
    """
    container: Any = loading.import_container(module, path, kind)
    if entries is None:
        return
    if isinstance(entries, dict):
        table = container if isinstance(container, dict) else vars(container)
        if is_fresh and left_out is not None:
            removed = list(table.keys() - {*entries, *left_out})
        for key in removed or ():
            table.pop(key, None)
        for key, value in entries.items():
            table[key] = _own_if_alike(table.get(key, ABSENT), value)
    else:
        own = [] if kind is set else list(container)
        items = [_own_if_alike(own[index] if index < len(own) else ABSENT, each) for index, each in enumerate(entries)]
        container.clear()
        (container.update if kind is set else container.extend)(items)


def _own_if_alike(own: object, sent: object) -> object:
    """Keep the module's own object if it equals the kernel's, since the module may refer to it from elsewhere too."""
    if own is sent or type(own) is not type(sent) or type(own) in ATOMS:
        return sent
    # Imported late, as most workers never compare values.
    from nbsafe.snapshot.pickling.contents import is_walked, signature_of
    from nbsafe.snapshot.pickling.states import Reader

    is_data = is_walked(own, Reader("", PLAIN)) and is_walked(sent, Reader("", PLAIN))
    return own if is_data and signature_of(own, "", PLAIN) == signature_of(sent, "", PLAIN) else sent
