"""A place in the notebook, and how its line is shown."""

from __future__ import annotations

import unicodedata
from dataclasses import dataclass


def cell_label(execution_count: int | None) -> str:
    return "a cell" if execution_count is None else f"In [{execution_count}]"


@dataclass(frozen=True)
class Location:
    """The stretch of a cell's text that a diagnostic points at, with the line that it starts on.

    Lines start at 1 in the editor's text. Columns start at 0 and count code points.
    """

    cell_id: str | None
    execution_count: int | None
    line: int
    column: int
    end_line: int
    end_column: int
    source_line: str

    def __str__(self) -> str:
        return f"{cell_label(self.execution_count)}, line {self.line}"

    def split_line(self) -> tuple[str, str, str]:
        """The text before, inside and after the marked part."""
        line = self.source_line.replace("\t", " ")
        end = self.end_column if self.end_line == self.line else len(line)
        return line[: self.column].lstrip(), line[self.column : end], line[end:].rstrip()

    def underlined(self) -> list[str]:
        """Two lines for the text form: the source without its indent, and carets under the marked part."""
        before, marked, after = self.split_line()
        return [before + marked + after, " " * _width(before) + "^" * max(_width(marked), 1)]


def _width(text: str) -> int:
    """How many columns the text takes on a terminal: none for a combining accent, and two for a wide character."""
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
