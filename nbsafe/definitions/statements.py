"""A recipe's statement as code, with the values that the kernel kept in place of the expressions that made them."""

from __future__ import annotations

import ast
import functools
from types import CodeType

from nbsafe.analysis import statements
from nbsafe.analysis.inputs import replace_sites
from nbsafe.wire.records import Recipe

KEPT = "__nbsafe_kept__"


def compile_statement(recipe: Recipe) -> CodeType:
    return _compiled(recipe.source, recipe.line, recipe.filename, recipe.flags, frozenset(recipe.inputs))


@functools.lru_cache(maxsize=128)
def _compiled(source: str, line: int, filename: str, flags: int, kept: frozenset[str | int]) -> CodeType:
    def use_kept(site: int, role: str, value: ast.expr) -> ast.expr:
        return ast.Subscript(ast.Name(KEPT, ast.Load()), ast.Constant(site), ast.Load()) if site in kept else value

    statement = statements.parse_statement(source, line)
    replace_sites(statement, use_kept)
    return compile_alone(statement, filename, flags)


def compile_alone(statement: ast.stmt, filename: str, flags: int) -> CodeType:
    with statements.quietly():
        code: CodeType = compile(ast.Module([statement], []), filename, "exec", flags, True)
    return code
