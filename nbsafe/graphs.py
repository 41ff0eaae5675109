"""Two walks over any graph, given as a function from a node to the next ones.

Neither recurses, since a chain of definitions or of linked values may be longer than Python's stack is deep.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def reachable(roots: Iterable[T], successors: Callable[[T], Iterable[T]]) -> list[T]:
    """Return the roots and all that they lead to, each once, nearest first."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for each in found:
        for successor in successors(each):
            if successor not in seen:
                seen.add(successor)
                found.append(successor)
    return found


def in_dependency_order(roots: Iterable[T], dependencies: Callable[[T], Iterable[T]]) -> list[T]:
    """Return the roots and all that they depend on, each after its dependencies unless they form a cycle."""
    order: list[T] = []
    seen: set[T] = set()
    pending = [(root, False) for root in roots][::-1]
    while pending:
        each, is_finished = pending.pop()
        if is_finished:
            order.append(each)
        elif each not in seen:
            seen.add(each)
            pending += [(each, True), *((other, False) for other in dependencies(each))]
    return order
