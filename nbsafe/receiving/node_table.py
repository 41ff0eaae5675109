"""What a replica holds, and which of it a change makes stale."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from nbsafe.wire.records import Node, Recipe


def is_lasting(node: Node) -> bool:
    """Each run of a class statement is one class in each process, and a set-up cell runs once."""
    return isinstance(node.body, Recipe) and node.body.kind in ("class", "setup") and not node.body.freezes


class Holdings:
    def __init__(self) -> None:
        self.table: dict[str, Node] = {}
        self._users: dict[str, set[str]] = {}

    def put(self, key: str, node: Node) -> None:
        before = self.table.get(key)
        if before is None or before[2:4] != node[2:4]:
            self.remove(key)
            for used in node.needs + node.reaches:
                self._users.setdefault(used, set()).add(key)
        self.table[key] = node

    def remove(self, key: str) -> None:
        node = self.table.pop(key, None)
        for used in {*node.needs, *node.reaches} if node else ():
            self._users[used].discard(key)
            if not self._users[used]:
                del self._users[used]

    def affected_by(self, keys: Iterable[str]) -> set[str]:
        """Whatever can reach one of these keys, by any number of steps."""
        return self._spread(keys, lambda user, used: True)

    def with_holders(self, keys: Iterable[str]) -> set[str]:
        """These keys, and whatever holds one of their objects and so must be made again with it."""
        keys = [key for key in keys if key in self.table and not is_lasting(self.table[key])]
        return {*keys, *self._spread(keys, lambda user, used: used in user.needs and not is_lasting(user))}

    def _spread(self, keys: Iterable[str], follows: Callable[[Node, str], bool]) -> set[str]:
        found: set[str] = set()
        pending = list(keys)
        while pending:
            used = pending.pop()
            users = [key for key in self._users.get(used, ()) if key not in found and follows(self.table[key], used)]
            found.update(users)
            pending += users
        return found

    def holders_of(self, key: str) -> list[str]:
        return [user for user in self._users.get(key, ()) if key in self.table[user].needs]
