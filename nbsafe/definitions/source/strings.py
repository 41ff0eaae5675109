"""The few kinds of string that name a global: formulas, queries, entry points, and source for the built-in `eval`.

    ols("y ~ hinge(x, KNEE)", table)    patsy and formulaic look names up in their caller's globals
    table.query("height > @LEAST")      so does pandas, for those after an "@"
    gym.make("__main__:Maze")           an entry point

Any other string is text, even if its words happen to be variables, which may hold secrets or gigabytes.
"""

from __future__ import annotations

import keyword
import re
from collections.abc import Sequence
from typing import Any

EVALUATORS = frozenset({"eval", "exec", "globals"})

_NAME = r"[^\W\d]\w*"
_QUOTED = r"`[^`]*`|'[^']*'|\"[^\"]*\""
_LONGEST_EXPRESSION = 10_000
_LARGEST_TABLE = 100
_TABLE_DEPTH = 3


def texts_in(value: object) -> list[str]:
    """A string, or those in a small table of them, such as a list of formulas."""
    texts: list[str] = []
    level = [value]
    for _ in range(_TABLE_DEPTH):
        texts += [each for each in level if type(each) is str]
        tables: list[Any] = [each for each in level if type(each) in (list, tuple, dict, frozenset)]
        small = [table for table in tables if len(table) <= _LARGEST_TABLE]
        level = [item for table in small for item in (table.values() if type(table) is dict else table)]
    return texts


def words_in(text: str) -> list[str]:
    """Everything in the text that is spelled like an identifier. Only the start of a very long text is read."""
    return re.findall(_NAME, text[:_LONGEST_EXPRESSION])


def is_expression(text: str) -> bool:
    """Whether it could be an expression, or a piece of one from an f-string.

    The text is not parsed, as a piece would not parse. It is taken for prose if it has two words side by side, outside
    quotes, of which neither is a keyword: "x and y" passes, and "mean height" does not.
    """
    if len(text) > _LONGEST_EXPRESSION:
        return False
    pairs = re.findall(r"\b(\w+)[ \t]+(?=(\w+))", re.sub(_QUOTED, "_", text))
    return all(keyword.iskeyword(first) or keyword.iskeyword(second) for first, second in pairs)


def has_operator(text: str) -> bool:
    """Whether it is an expression of more than one word."""
    return re.search(r"[-+*/:(<>]", text) is not None and is_expression(text)


def is_a_formula(text: str) -> bool:
    """Whether it is a model's formula, and neither a path in the home folder nor prose such as "takes ~5 s"."""
    return "~" in text and re.search(r"~(?![/\\]|$)", text) is not None and is_expression(text)


def names_in_query(text: str) -> list[str]:
    """The names after an "@", if the text could be a pandas expression. An address or a tweet could not."""
    if "@" not in text or not is_expression(text):
        return []
    return re.findall(rf"(?<!\w)@({_NAME})", re.sub(_QUOTED, "_", text))


def entry_point_in(text: str) -> str | None:
    """The global that an entry point such as `"__main__:Maze"` or `"__main__.Maze"` names."""
    match = re.match(rf"__main__[:.]({_NAME})", text) if text.startswith("__main__") else None
    return match[1] if match else None


def names_in(texts: Sequence[str], *, evaluated: bool, expressions: bool, queries: bool) -> list[str]:
    """The globals that these strings name, given what the code that holds them does.

    `evaluated`: it uses the built-in `eval`, `exec` or `globals`, so any word may be a name.
    `expressions`: a library evaluates its formulas or expressions. Each piece of an f-string is judged alone.
    `queries`: it calls a method named `query` or `eval`.
    """
    names = list(filter(None, map(entry_point_in, texts)))
    for text in texts:
        if evaluated or (expressions and (is_a_formula(text) or has_operator(text))):
            names += words_in(text)
        elif queries:
            names += names_in_query(text)
    return names
