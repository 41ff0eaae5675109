"""Gives a module's own container what the kernel has put in its copy of it."""

from __future__ import annotations

from typing import Any

from nbsafe.definitions.parts import ABSENT, ATOMS
from nbsafe.snapshot.pickling import loading
from nbsafe.snapshot.records import PLAIN

Keys = list[object] | None


def apply(
    module: str, path: str, kind: type, entries: Any, removed: Keys, left_out: Keys = None, *, is_fresh: bool
) -> None:
    """If the kernel does not know what the module began with, it sends every entry, or lists it as `left_out`.

    `is_fresh`: the module was just imported, so no other entry can be an initializer's or a task's.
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
    """The module may refer to its own from elsewhere too."""
    if own is sent or type(own) is not type(sent) or type(own) in ATOMS:
        return sent
    from nbsafe.snapshot.pickling.contents import is_walked, signature_of
    from nbsafe.snapshot.pickling.states import Reader

    is_data = is_walked(own, Reader("", PLAIN)) and is_walked(sent, Reader("", PLAIN))
    return own if is_data and signature_of(own, "", PLAIN) == signature_of(sent, "", PLAIN) else sent
