"""The nodes that a replica has, and which of them a change makes stale."""

from __future__ import annotations

from collections.abc import Iterable

from nbsafe.graphs import reachable
from nbsafe.snapshot.records import GROUP, Node, Recipe


def is_lasting(node: Node) -> bool:
    """Each run of a class statement is one class in each process, and a set-up cell runs once."""
    return isinstance(node.body, Recipe) and node.body.kind in ("class", "setup") and not node.body.freezes


class NodeTable:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._users: dict[str, set[str]] = {}
        self._maybe_unused: set[str] = set()  # groups

    def put(self, key: str, node: Node) -> None:
        before = self.nodes.get(key)
        if before is None or before[2:4] != node[2:4]:
            self.remove(key)
            for used in node.needs + node.reaches:
                self._users.setdefault(used, set()).add(key)
        self.nodes[key] = node

    def remove(self, key: str) -> None:
        node = self.nodes.pop(key, None)
        for used in {*node.needs, *node.reaches} if node else ():
            self._users[used].discard(key)
            if not self._users[used]:
                del self._users[used]
                if used.startswith(GROUP):
                    self._maybe_unused.add(used)

    def take_unused_groups(self) -> set[str]:
        unused, self._maybe_unused = self._maybe_unused, set()
        return {key for key in unused if key in self.nodes and key not in self._users}

    def affected_by(self, keys: Iterable[str]) -> set[str]:
        """Whatever can reach one of these keys, by one or more steps."""
        users = {user for key in keys for user in self._users.get(key, ())}
        return set(reachable(users, lambda key: self._users.get(key, ())))

    def with_holders(self, keys: Iterable[str]) -> set[str]:
        """These keys, and whatever holds one of their objects and so must be made again with it."""

        def passing(keys: Iterable[str]) -> list[str]:
            return [key for key in keys if key in self.nodes and not is_lasting(self.nodes[key])]

        return set(reachable(passing(keys), lambda key: passing(self.holders_of(key))))

    def holders_of(self, key: str) -> list[str]:
        return [user for user in self._users.get(key, ()) if key in self.nodes[user].needs]
