"""Small pieces of English that several messages need."""

from __future__ import annotations

from collections.abc import Iterable

_MOST_LISTED = 8


def listed(items: Iterable[str]) -> str:
    """`a`, `a and b`, `a, b and c`; a long list is cut short."""
    words = list(dict.fromkeys(items))
    if len(words) > _MOST_LISTED:
        words[_MOST_LISTED - 1 :] = [f"{len(words) - _MOST_LISTED + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def quoted(names: Iterable[str]) -> str:
    return listed(f"`{name}`" for name in names)


def with_article(noun: str) -> str:
    return f"{'an' if noun.lstrip('`')[:1].lower() in 'aeio' else 'a'} {noun}"
