"""Edits to the user's source that keep its comments and layout."""

from __future__ import annotations

import ast
import itertools
import keyword
import unicodedata
from collections.abc import Iterable

from nbsafe.definitions.source import statements
from nbsafe.definitions.source.text import split_lines

Edit = tuple[ast.expr | ast.stmt, str]  # a node, and the text to put in its place


def is_name(text: object) -> bool:
    """Whether it can stand in source as it is. Python would normalize some names, such as the micro sign."""
    is_identifier = type(text) is str and text.isidentifier() and not keyword.iskeyword(text)
    return is_identifier and unicodedata.is_normalized("NFKC", str(text))


def edited(source: str, edits: Iterable[Edit]) -> str:
    """Replace each node's text. The nodes must be those of `source` itself, and none may be inside another."""
    lines = [line.encode() for line in split_lines(source.removesuffix("\n"))]  # columns count UTF-8 bytes
    starts = [0, *itertools.accumulate(map(len, lines))]
    text = b"".join(lines)
    for node, new in sorted(edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True):
        assert node.end_lineno is not None and node.end_col_offset is not None
        start, end = starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset
        text = text[:start] + new.encode() + text[end:]
    return text.decode()


def indented(source: str, indent: str = "") -> str:
    """Move one statement to this indent. Lines inside a string stay, or the string would change."""
    lines = split_lines(source.removesuffix("\n"))
    old = lines[0][: len(lines[0]) - len(lines[0].lstrip(" \t"))]
    nodes = ast.walk(statements.parse_statement(source, 2))
    texts = [node for node in nodes if isinstance(node, ast.Constant | ast.JoinedStr)]
    fixed = {line for node in texts for line in range(node.lineno + 1, (node.end_lineno or 0) + 1)}
    return "".join(
        line if number in fixed or not line.strip() else indent + line.removeprefix(old)
        for number, line in enumerate(lines, 2)
    )
