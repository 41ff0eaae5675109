"""The line that marks a cell as portable: `%%portable`, or the comment `# nbsafe: portable`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

SETUP = "--setup"
_MAGIC = re.compile(r"\s*%%portable(?:\s+([^#]*)(?:#.*)?)?", re.DOTALL)
_COMMENT = re.compile(r"\s*#\s*nbsafe:\s*portable(?:\s+(--setup))?\s*")


class Marker(NamedTuple):
    row: int  # from 0
    options: tuple[str, ...]
    is_magic: bool

    @property
    def is_valid(self) -> bool:
        return self.options in ((), (SETUP,))


def find_marker(lines: Sequence[str]) -> Marker | None:
    """The marker may stand under blank lines, comments and other cell magics, but above all code."""
    for index, line in enumerate(lines):
        if match := _MAGIC.fullmatch(line) or _COMMENT.fullmatch(line):
            return Marker(index, tuple((match[1] or "").split()), match.re is _MAGIC)
        if line.strip() and not line.lstrip().startswith(("#", "%%")):
            break
    return None


def remove_marker(lines: list[str]) -> list[str]:
    """Turns the magic into its comment, so that the cell runs as any other and keeps its line numbers."""
    marker = find_marker(lines)
    if marker is None or any(_is_cell_magic(line) for line in lines[: marker.row]):
        return lines  # that magic owns the text, and comes back here if it runs it
    body = lines[marker.row + 1 :]
    if not marker.is_valid:
        return [lines[marker.row], *body, "pass\n"]  # for the registered magic to refuse
    first = next((line for line in body if line.strip()), "")
    if _is_cell_magic(first):
        return body  # a cell magic works only on the first line
    if not marker.is_magic:
        return lines
    # IPython removes the first line's indent from the whole cell.
    indent = first[: len(first) - len(first.lstrip(" \t"))] if marker.row == 0 else ""
    return [*lines[: marker.row], " ".join([f"{indent}# nbsafe: portable", *marker.options]) + "\n", *body]


# IPython then leaves it out when it asks whether the user has finished typing, and so waits for the cell's body.
remove_marker.has_side_effects = True  # type: ignore[attr-defined]


def _is_cell_magic(line: str) -> bool:
    return line.lstrip().startswith("%%")
