"""Finds the text of a function that nothing recorded, and edits the user's text without losing its comments or layout.

It runs wherever a module is written.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import keyword
import linecache
import unicodedata
from collections.abc import Iterable
from types import CodeType

from nbsafe.definitions.source import statements
from nbsafe.definitions.source.bytecode import behaviour_of
from nbsafe.definitions.source.text import quietly, split_lines
from nbsafe.saved.writer import helpers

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


@functools.lru_cache(maxsize=256)
def text_of(code: CodeType) -> str | None:
    """Find the text of a lambda, or of a `def` without its decorators, in its cell. None if it is not there.

    A line may hold several lambdas, and a name inside a class may have been mangled. So a candidate is accepted only
    if it compiles to code that uses the same names, and for a lambda to the same instructions.
    """
    cell = "".join(linecache.getlines(code.co_filename))
    with contextlib.suppress(SyntaxError, ValueError), quietly():
        for node in ast.walk(ast.parse(cell)):
            if not isinstance(node, ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef):
                continue
            first_line = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
            if (first_line, getattr(node, "name", "<lambda>")) != (code.co_firstlineno, code.co_name):
                continue
            if isinstance(node, ast.Lambda):
                text = f"{ast.get_source_segment(cell, node)}\n"
                text = text if node.lineno == node.end_lineno else f"({text.rstrip()})\n"
            else:
                text = indented("".join(split_lines(cell)[node.lineno - 1 : node.end_lineno]))
            scope: dict[str, object] = {}
            exec(enclosed(text, code, "outer"), scope)  # this defines `outer`, and runs nothing of the user's
            found = helpers._code_inside(scope["outer"])  # type: ignore[no-untyped-call]
            if isinstance(node, ast.Lambda) and behaviour_of(found) != behaviour_of(code):
                continue
            if found.co_freevars == code.co_freevars and set(found.co_names) <= set(code.co_names):
                return text
    return None


def enclosed(text: str, code: CodeType, name: str) -> str:
    """Put a function's text inside a `def` of this name, which gives it the variables of its closure:

        def _code_1(factor):
            lambda x: x * factor

    The outer function is never called. `helpers._code_inside` only takes the inner one's code from it.
    """
    heading = f"def {name}({', '.join(code.co_freevars)}):\n"
    if code.co_name not in ("<lambda>", *code.co_freevars):  # or it would read itself in place of that global
        heading += f"    global {code.co_name}\n"
    return heading + indented(text, "    ")
