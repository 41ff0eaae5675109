"""The line that marks a cell as portable: `%%portable`, or the comment `# nbsafe: portable`.

A real cell magic would run the cell's body through a second `run_cell`, where top-level `await` fails and the line
numbers are off by one. So `remove_marker`, an input transformer, turns the magic into the comment before IPython looks
for magics. labextension/src/marker.ts follows the same rules in the browser.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from nbsafe.definitions.source.text import split_lines

SETUP = "--setup"
# Not compiled here, which every `%load_ext` would wait for.
_MAGIC = r"(?s)\s*%%portable(?:\s+([^#]*)(?:#.*)?)?"
_COMMENT = r"\s*#\s*nbsafe:\s*portable(?:\s+(--setup))?\s*"
# The cell magics that run their body as the notebook's own code.
_RUNS_ITS_BODY = r"\s*%%(?:portable|time|capture)(?:\s|$)"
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
    return find_marker(split_lines(source)) if "portable" in source else None


def find_marker(lines: Sequence[str]) -> Marker | None:
    """Finds the marker among a cell's lines. None if there is none.

    It may stand under any blank lines, comments and other cell magics, or else where a merge of cells left it. Of
    several, the first is given, and `is_half_setup` says whether the merged cells disagree about `--setup`.
    """
    if "portable" not in "".join(lines):
        return None
    top, below = _markers(lines)
    if not below:
        return top
    is_setup = top is not None and SETUP in top.options
    is_half_setup = any((SETUP in each.options) != is_setup for each in below)
    return (top or below[0])._replace(is_half_setup=is_half_setup)


def _markers(lines: Sequence[str]) -> tuple[Marker | None, list[Marker]]:
    """The first marker that stands above all code, and those that stand below some."""
    header = _header(lines)
    top = next(filter(None, (_as_marker(row, line) for row, line in enumerate(header))), None)
    if not any("portable" in line for line in lines[len(header) :]):
        return top, []
    if any(_is_cell_magic(line) and not re.match(_RUNS_ITS_BODY, line) for line in header):
        return top, []  # the rest is text for a magic such as `%%writefile`
    # The text is scanned as a whole, so that a line inside a triple-quoted string is not taken for a marker.
    text = "\n".join(line.rstrip("\r\n") for line in lines)
    whole_lines = [match for match in re.finditer(_TOKEN, text) if "portable" in (match[1] or "")]
    rows = [text.count("\n", 0, match.start()) for match in whole_lines]
    found = filter(None, (_as_marker(row, lines[row]) for row in rows if row > len(header)))
    return top, [each for each in found if each.is_magic or not each.options]  # no comment there makes a set-up cell


def _header(lines: Sequence[str]) -> list[str]:
    """The blank lines, comments and cell magics above the first line of code."""
    return list(itertools.takewhile(lambda line: not line.strip() or line.lstrip().startswith(("#", "%%")), lines))


def _as_marker(row: int, line: str) -> Marker | None:
    """The marker that this one line spells, in either form, or None. Its options are not checked."""
    match = re.fullmatch(_MAGIC, line) or re.fullmatch(_COMMENT, line)
    return match and Marker(row, tuple((match[1] or "").split()), match.re.pattern == _MAGIC)


def remove_marker(lines: list[str]) -> list[str]:
    """Turns the magic into its comment, so that the cell runs as any other and keeps its line numbers.

    %%portable              becomes `# nbsafe: portable`, as does one that a merge left further down
    %%portable + %%time     the marker is dropped, as IPython sees a cell magic only on the first line
    %%time + %%portable     is left as it is for `%%time`, whose body comes through here in turn
    %%portable --wrong      stays a magic, so that `PortableMagics.mark` says what is wrong
    """
    marker = find_marker(lines)
    if marker is None or any(map(_is_cell_magic, _header(lines)[: marker.row])):
        return lines  # that magic owns the text, and comes back here if it runs it
    top, below = _markers(lines)
    if marker.is_half_setup and not (top and top.is_magic):
        return [
            " ".join(["%%portable", *(top.options if top else ())]) + "\n",
            *lines,
        ]  # for the registered magic to refuse
    if not marker.is_valid:
        return [*lines[marker.row :], "pass\n"]  # the same
    lines = list(lines)
    for each in below:
        lines[each.row] = _as_comment(each)
    if top is None:
        return lines
    body = lines[top.row + 1 :]
    first = next((line for line in body if line.strip()), "")
    if _is_cell_magic(first):
        return body  # a cell magic works only on the first line
    if top.is_magic:
        # IPython removes the first line's indent from the whole cell.
        indent = first[: len(first) - len(first.lstrip(" \t"))] if top.row == 0 else ""
        lines[top.row] = indent + _as_comment(top)
    return lines


def _as_comment(marker: Marker) -> str:
    return " ".join(["# nbsafe: portable", *marker.options]) + "\n"


# IPython then leaves it out when it asks whether the user has finished typing, and so waits for the cell's body.
remove_marker.has_side_effects = True  # type: ignore[attr-defined]


def _is_cell_magic(line: str) -> bool:
    return line.lstrip().startswith("%%")
