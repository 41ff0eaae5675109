"""In a worker: the nodes that a replica has, indexed backwards, to tell what a change to one of them makes stale.

A node *holds* those that it needs: it has their very objects, so it must be made again with them. It merely *uses*
those that it reaches, which it looks up by name when it runs.
"""

from __future__ import annotations

from collections.abc import Iterable

from nbsafe.graphs import reachable
from nbsafe.snapshot.records import GROUP, Node, Recipe


def is_lasting(node: Node) -> bool:
    """Whether it is made only once in a process, whatever changes.

    A second copy of a class would fail `isinstance` on objects that are here already, and a set-up cell runs once.
    """
    return isinstance(node.body, Recipe) and node.body.kind in ("class", "setup") and not node.body.freezes


class NodeTable:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._users: dict[str, set[str]] = {}  # by key: the nodes that need or reach it
        self._maybe_unused: set[str] = set()  # groups that have lost their last user, and may have found another

    def put(self, key: str, node: Node) -> None:
        before = self.nodes.get(key)
        if before is None or (before.needs, before.reaches) != (node.needs, node.reaches):
            self.remove(key)
            for used in node.needs + node.reaches:
                self._users.setdefault(used, set()).add(key)
        self.nodes[key] = node

    def remove(self, key: str) -> None:
        node = self.nodes.pop(key, None)
        if node is None:
            return
        for used in {*node.needs, *node.reaches}:
            self._users[used].discard(key)
            if not self._users[used]:
                del self._users[used]
                if used.startswith(GROUP):
                    self._maybe_unused.add(used)

    def take_unused_groups(self) -> set[str]:
        """Return the groups that nothing uses any more. Each is returned once."""
        unused, self._maybe_unused = self._maybe_unused, set()
        return {key for key in unused if key in self.nodes and key not in self._users}

    def affected_by(self, keys: Iterable[str]) -> set[str]:
        """Return whatever can reach one of these keys, by one or more steps."""
        users = {user for key in keys for user in self._users.get(key, ())}
        return set(reachable(users, lambda key: self._users.get(key, ())))

    def holders_of(self, key: str) -> list[str]:
        return [user for user in self._users.get(key, ()) if key in self.nodes[user].needs]

    def with_holders(self, keys: Iterable[str]) -> set[str]:
        """Return these keys and all that must be made again with them, but for what is lasting."""

        def replaceable(keys: Iterable[str]) -> list[str]:
            return [key for key in keys if key in self.nodes and not is_lasting(self.nodes[key])]

        return set(reachable(replaceable(keys), lambda key: replaceable(self.holders_of(key))))
