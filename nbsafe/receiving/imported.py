"""Gives a module's own container what the kernel has put in its copy of it."""

from __future__ import annotations

from typing import Any

from nbsafe.definitions.parts import ABSENT, ATOMS
from nbsafe.pickling import loading
from nbsafe.runtime.state import InheritedState
from nbsafe.wire.records import PLAIN


class _Applied(InheritedState):
    def __init__(self) -> None:
        self.keys: dict[tuple[str, str], set[object]] = {}  # by a container: those that the kernel last had


def apply(module: str, path: str, kind: type, entries: Any, removed: list[object] | None, *, is_fresh: bool) -> None:
    """`removed` is None if the kernel does not know what the module began with. `is_fresh`: it was just imported."""
    container: Any = loading.import_container(module, path, kind)
    if entries is None:
        return
    if isinstance(entries, dict):
        table = container if isinstance(container, dict) else vars(container)
        known = _Applied.here().keys
        if removed is None:
            removed = [key for key in (table if is_fresh else known.get((module, path), ())) if key not in entries]
            known[module, path] = set(entries)
        for key in removed:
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
    from nbsafe.pickling.contents import is_walked, signature_of
    from nbsafe.pickling.states import Reader

    is_data = is_walked(own, Reader("", PLAIN)) and is_walked(sent, Reader("", PLAIN))
    return own if is_data and signature_of(own, "", PLAIN) == signature_of(sent, "", PLAIN) else sent
