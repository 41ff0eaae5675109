"""Small pieces of English that several messages need, and the blocks of code that help may hold."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

_MOST_LISTED = 8
_FENCE = "```"

# Help never names a set-up cell without this warning: its other lines may write or delete.
SETUP_CELL = "a new cell that starts with `%%portable --setup` (every worker runs all of that cell)"


def listed(items: Iterable[str]) -> str:
    """Joins items as `a`, `a and b` or `a, b and c`. Repeats are dropped, and a long list ends in "and 5 more"."""
    words = list(dict.fromkeys(items))
    if len(words) > _MOST_LISTED:
        words[_MOST_LISTED - 1 :] = [f"{len(words) - _MOST_LISTED + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def quoted(names: Iterable[str]) -> str:
    return listed(f"`{name}`" for name in names)


def with_article(noun: str) -> str:
    return f"{'an' if noun.lstrip('`')[:1].lower() in 'aeio' else 'a'} {noun}"


def printable(text: str) -> str:
    """Replaces the control characters by which a name or a line of source could drive a terminal.

    A newline becomes a space, so text of several lines must be split first.
    """
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text)


def code_block(statements: Iterable[str]) -> str:
    """Lines for the user to type, to go in the middle or at the end of a diagnostic's help."""
    return "\n".join(["", _FENCE, *statements, _FENCE, ""])


def prose_and_code(help_text: str) -> Iterator[tuple[bool, list[str]]]:
    """Splits help at its blocks of code. Gives, for each piece, whether it is code, and its printable lines."""
    for index, piece in enumerate(re.split(rf"(?m)\n?^{_FENCE}$\n?", help_text)):
        if index % 2:
            yield True, [printable(line) for line in piece.expandtabs(4).split("\n")]
        elif piece:
            yield False, [printable(piece)]
