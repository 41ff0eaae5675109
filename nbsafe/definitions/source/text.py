"""Source code as text, for the kernel and workers.

It does without `ast`, which takes a worker as long to import as ten of nbsafe's own files.
"""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

_QUIET = [("ignore", re.compile(""), kind, None, 0) for kind in (SyntaxWarning, DeprecationWarning)]
_INDENTED = "if True:\n"  # lets an indented statement stand alone; changing its indent would change its strings


def split_lines(source: str) -> list[str]:
    """Lines as Python's parser counts them: unlike `splitlines`, it does not break at U+2028 or a form feed."""
    return [line + "\n" for line in source.replace("\r\n", "\n").replace("\r", "\n").split("\n")]


def standalone(source: str) -> str:
    """A statement's text in a form that compiles by itself, even if it stood under an `if`.

    Indented text gets the line `if True:` above it. Any other is returned as the very same object, and callers test
    for that to learn whether a line was added.
    """
    return _INDENTED + source if source[0] in " \t" else source


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides the compiler's warnings, such as that for `x is 1`, which the cell has shown already.

    `warnings.catch_warnings` would do, but it is not safe on several threads.
    """
    filters: Any = warnings.filters
    filters[:0] = _QUIET
    try:
        yield
    finally:
        for each in _QUIET:
            with contextlib.suppress(ValueError):  # the filters were reset meanwhile
                filters.remove(each)
