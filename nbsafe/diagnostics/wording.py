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


def printable(text: str) -> str:
    """Without the control characters by which a name or a line of source could drive a terminal."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text)


def move_to_setup(line: str) -> str:
    """Never "mark this cell": its other lines, which may write or delete, would then run in every worker too."""
    return (
        f"move only {line}, with its `import`, to a new cell that starts with `%%portable --setup` "
        "(every worker runs all of that cell)"
    )
