"""The line that marks a cell as portable: `%%portable`, or the comment `# nbsafe: portable`.

A real cell magic would run the cell's body through a second `run_cell`, where top-level `await` fails and the line
numbers are off by one. So `remove_marker`, an input transformer in the kernel, turns the magic into the comment before
IPython looks for magics. labextension/src/marker.ts follows the same rules in the browser.

A marker usually stands in the cell's *header*: the blank lines, comments and cell magics above its first line of code.
One that stands further down, where merging two cells leaves it, counts too.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from nbsafe.definitions.source.text import split_lines

SETUP = "--setup"
_MAGIC = r"(?s)\s*%%portable(?:\s+([^#]*)(?:#.*)?)?"
_COMMENT = r"\s*#\s*nbsafe:\s*portable(?:\s+(--setup))?\s*"
# A cell magic whose body is not the notebook's own code, such as `%%writefile`.
_FOREIGN_MAGIC = r"\s*%%(?!(?:portable|time|capture)(?:\s|$))"
# A line that may be a marker, or else a comment or a string, inside which nothing is one.
_TOKEN = r"""(?sm)^((?:%%|#)[^\n]*)|#[^\n]*|("{3}|'{3})(?:\\.|[^\\])*?(?:\2|\Z)|(["'])(?:\\.|[^\\\n])*?\3"""


class Marker(NamedTuple):
    """Where a cell's marker stands, and what it says."""

    row: int  # from 0
    options: tuple[str, ...]
    is_magic: bool
    is_half_setup: bool = False  # a set-up cell was merged with another kind

    @property
    def is_valid(self) -> bool:
        return self.options in ((), (SETUP,)) and not self.is_half_setup


def marker_in(source: str) -> Marker | None:
    """The marker of a cell with this text, if it has one."""
    return find_marker(split_lines(source))


def find_marker(lines: Sequence[str]) -> Marker | None:
    """The first marker among a cell's lines, if any. It says whether merged cells disagree about `--setup`."""
    top, below = _markers(lines)
    is_setup = any(SETUP in each.options for each in top)
    is_half_setup = any((SETUP in each.options) != is_setup for each in below)
    return [*top, *below][0]._replace(is_half_setup=is_half_setup) if top or below else None


def _markers(lines: Sequence[str]) -> tuple[list[Marker], list[Marker]]:
    """The first marker in the header, as a list of one or none; and those that stand below some code."""
    header = list(itertools.takewhile(lambda line: not line.strip() or line.lstrip().startswith(("#", "%%")), lines))
    found = [
        Marker(row, tuple((match[1] or "").split()), is_magic=match.re.pattern == _MAGIC)
        for row, line in enumerate(lines)
        if "portable" in line and (match := re.fullmatch(_MAGIC, line) or re.fullmatch(_COMMENT, line))
    ]
    top = [each for each in found if each.row < len(header)][:1]
    below = [each for each in found if each.row > len(header) and (each.is_magic or not each.options)]
    if not below or any(re.match(_FOREIGN_MAGIC, line) for line in header):
        return top, []
    # The text is scanned as a whole, so that a line inside a triple-quoted string is not taken for a marker.
    text = "\n".join(line.rstrip("\r\n") for line in lines)
    outside_strings = {text.count("\n", 0, match.start()) for match in re.finditer(_TOKEN, text) if match[1]}
    return top, [each for each in below if each.row in outside_strings]


def remove_marker(lines: list[str]) -> list[str]:
    """Turns the magic into its comment, so that the cell runs as any other and keeps its line numbers.

    %%portable              becomes `# nbsafe: portable`, as does one that a merge left further down
    %%portable + %%time     the marker is dropped, as IPython sees a cell magic only on the first line
    %%time + %%portable     is left as it is for `%%time`, whose body comes through here in turn
    %%portable --wrong      is put on the first line, so that the registered magic says what is wrong
    """
    marker, (top, below) = find_marker(lines), _markers(lines)
    first = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    if marker is None or (_is_cell_magic(first) and lines.index(first) < marker.row):
        return lines
    if not marker.is_valid:
        return [" ".join(["%%portable", *marker.options]) + "\n", *lines]
    lines = list(lines)
    for each in [*top, *below]:
        if each.is_magic:
            lines[each.row] = " ".join(["# nbsafe: portable", *each.options]) + "\n"
    body = lines[marker.row + 1 :]
    following = next((line for line in body if line.strip()), "")
    if top and _is_cell_magic(following):
        return body
    if marker.row == 0 and marker.is_magic:  # IPython removes the first line's indent from the whole cell
        lines[0] = following.removesuffix(following.lstrip(" \t")) + lines[0]
    return lines


# IPython then leaves it out when it asks whether the user has finished typing, and so waits for the cell's body.
remove_marker.has_side_effects = True  # type: ignore[attr-defined]


def _is_cell_magic(line: str) -> bool:
    return line.lstrip().startswith("%%")


def code_lines(source: str) -> list[str]:
    """A cell's lines without its markers, its blank lines and any spaces at their ends.

    JupyterLab's button adds a marker without running the cell. By these lines, its text still equals the one that ran.
    """
    lines = source.splitlines()
    while marker := find_marker(lines):
        del lines[marker.row]
    return [line.rstrip() for line in lines if line.strip()]
