"""A forked worker starts with the notebook as it was at the fork, and keeps whatever has not changed since."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbsafe.wire.records import CONTEXT, INPUT, POOL, Node, Recipe

if TYPE_CHECKING:
    from nbsafe.receiving.replica import Replica
    from nbsafe.sending.origin import Origin


class Inheritance:
    def __init__(self, origin: Origin) -> None:
        self.namespace = origin.namespace
        self._origin = origin
        self._definitions = dict(origin.definitions)  # held, or a later task might find one gone
        self._met: set[str] = set()
        self._diverged: set[str] = set()
        self._has_adopted = False

    def adopt(self, replica: Replica, nodes: dict[str, Node]) -> None:
        """The first time a key arrives, this process captures its own copy to learn which version that is."""
        keys = [key for key in nodes if key not in self._met and not key.startswith(CONTEXT)]
        self._met.update(keys)
        self._has_adopted = False
        capture = self._origin.capture(POOL) if keys else None
        for key in sorted(keys):  # definitions sort first, and bring their slots and inputs
            assert capture is not None
            sent, own = nodes[key], capture.node(key)
            own = self._origin.at_fork.get(key, own)
            if own is None or (isinstance(own.body, Recipe) and own.body.kind == "setup"):
                continue
            if isinstance(own.body, Recipe):
                replica.definitions[own.body.serial] = self._definitions[own.body.serial]
            elif key.startswith(INPUT):
                replica.inputs[key] = capture.taken[key].value
            replica.holdings.put(key, sent._replace(version=own.version, since=min(own.since, sent.since)))
            self._has_adopted = True

    def diverged(self, changed: list[str]) -> list[str]:
        """Something adopted just now may have frozen a value that an earlier task replaced."""
        earlier = list(self._diverged) if self._has_adopted else []
        self._diverged.update(changed)
        return earlier
