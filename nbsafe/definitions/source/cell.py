"""One run of a cell, as the editor shows it: its lines, its tree, and what it binds.

The code that IPython compiles differs from that text: magics are translated, blank lines at the top are dropped, and
a magic's body is a file of its own. Messages for the user need the editor's lines, so this maps back to them.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import re
from collections.abc import Iterator

from nbsafe.definitions.source.statements import SCOPES, bindings, parse_quietly
from nbsafe.definitions.source.text import split_lines

# Cell magics whose body is Python that runs in the notebook's namespace.
_PYTHON_MAGIC = r"\s*%%(?:portable|time|timeit|capture|prun)\b"


class Cell:
    """A cell's text, and what is known of one run of it. Its lines, tree and bindings are worked out when needed."""

    def __init__(self, raw: str, count: int | None, cell_id: str | None, portable: bool = False) -> None:
        self.raw = raw
        self.count = count  # the N of `In [N]`
        self.cell_id = cell_id  # from the front end, if it sends one
        self.portable = portable
        self.stopped_at: int | None = None  # the line at which an error ended it; 0 if none of it ran
        self.files: dict[str, str] = {}  # what IPython compiled: the whole cell, and the body of each magic in it
        self.thread = 0  # each subshell has its own

    @functools.cached_property
    def lines(self) -> list[str]:
        return [line[:-1] for line in split_lines(self.raw)]

    @functools.cached_property
    def header(self) -> int:
        """The number of lines above the body of its cell magics."""
        count = 0
        for number, line in enumerate(self.lines, 1):
            if re.match(_PYTHON_MAGIC, line):
                count = number
            elif line.strip() and not line.lstrip().startswith("#"):
                break
        return count

    @functools.cached_property
    def tree(self) -> ast.Module:
        """Its statements, with the editor's line numbers, looking inside `%%time`. Empty if it cannot be parsed."""
        from IPython.core.inputtransformer2 import TransformerManager  # workers import this file, and have no IPython

        start = self._first_text(self.header)
        # IPython's translation of magics and `!commands` into calls is slow, and most cells do not need it.
        for translate in (str, TransformerManager().transform_cell):
            with contextlib.suppress(SyntaxError, ValueError, RuntimeError):
                return parse_quietly("\n" * start + translate("\n".join(self.lines[start:])))
        return ast.Module([], [])

    @functools.cached_property
    def bindings(self) -> dict[str, int]:
        """The line on which it last binds each name."""
        return {name: node.lineno for name, node in bindings(self.tree)}  # type: ignore[attr-defined]

    @functools.cached_property
    def names_in_functions(self) -> set[str]:
        """The names that are spelled inside its functions, lambdas and classes."""
        scopes = (node for node in outside_functions(self.tree) if isinstance(node, (*SCOPES, ast.Lambda)))
        return {node.id for scope in scopes for node in ast.walk(scope) if isinstance(node, ast.Name)}

    def has_bound(self, name: str) -> bool:
        """Whether it binds the name, above any line at which it stopped."""
        if name not in self.raw or name not in self.bindings:
            return False
        return self.stopped_at is None or self.bindings[name] < self.stopped_at

    def line_in_editor(self, filename: str, line: int) -> int:
        """The editor's number for a line of one of its `files`.

        The compiled text may be the whole cell without its leading blank lines, or the body of a magic further down.
        Each offset is tried until the editor's line there reads the same. If none does, only the blank lines count.
        """
        compiled = split_lines(self.files[filename])
        blank, body = self._first_text(0), self._first_text(self.header)
        wanted = [text.strip() for text in compiled[line - 1 : line]]
        for dropped in () if "run_cell_magic(" in compiled[0] else (blank, body, *range(body)):
            if wanted and [text.strip() for text in self.lines[line + dropped - 1 : line + dropped]] == wanted:
                return line + dropped
        return min(line + blank, len(self.lines))

    def _first_text(self, start: int) -> int:
        """The index of the first line from `start` on that is not blank."""
        return next((index for index in range(start, len(self.lines)) if self.lines[index].strip()), start)


def outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes under this one, without the insides of functions and classes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*SCOPES, ast.Lambda)):
            yield from outside_functions(child)
