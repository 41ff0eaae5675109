"""Compiles a recipe's statement, with the values that the kernel kept in place of the expressions that made them.

    def f(x, salt=random.random()): ...    →    def f(x, salt=__nbsafe_kept__[1]): ...

A worker runs the result to make the definition. The kernel reads it to find the globals that the definition uses. In
both, the code has the cell's own file name and line numbers, so that tracebacks agree.
"""

from __future__ import annotations

import functools
from types import CodeType
from typing import Any

from nbsafe.definitions.source.text import quietly, standalone
from nbsafe.snapshot.records import Recipe

KEPT = "__nbsafe_kept__"  # the global in which the code looks up those values, by the number of their site


def compile_statement(recipe: Recipe) -> CodeType:
    kept = frozenset(site for site in recipe.inputs if isinstance(site, int))
    return _compiled(recipe.source, recipe.line, recipe.filename, recipe.flags, kept)


@functools.lru_cache(maxsize=128)
def _compiled(source: str, line: int, filename: str, flags: int, kept: frozenset[int]) -> CodeType:
    """Compiles a statement as though it began on `line`, with the sites in `kept` replaced by look-ups.

    In the simple case blank lines are put above the text, which gives the right line numbers without a tree.
    """
    if not kept and standalone(source) is source:
        return compile_quietly("\n" * (line - 1) + source, filename, flags)
    from nbsafe.definitions.source.inputs import with_sites_from  # it imports `ast`, which most workers can do without

    return compile_quietly(with_sites_from(KEPT, kept, source, line), filename, flags)


def compile_quietly(module: Any, filename: str, flags: int) -> CodeType:
    """Compiles source text or a tree without showing warnings. Only `flags` gives it any `__future__` features."""
    with quietly():
        code: CodeType = compile(module, filename, "exec", flags, dont_inherit=True)
    return code
