"""Questions about a cell's statements: which may be definitions, what they bind and call, and their source text.

The kernel asks these as it records a cell. A worker asks the same of the source that it is sent, and must get the same
answers, so nothing here looks at a namespace.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from nbsafe.definitions.source.text import quietly, standalone

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
SCOPES = (*FUNCTIONS, ast.ClassDef)
_BINDING_NOTHING = (ast.Constant, ast.expr_context, ast.Lambda, ast.comprehension)

DottedName = tuple[str, ...]  # ("numba", "njit")


def blocks(body: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """`body`, and every list of statements inside it that runs in the same scope, such as the branches of an `if`."""
    yield body
    for statement in list(body):
        if isinstance(statement, SCOPES):
            continue
        for holder in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
            for field in ("body", "orelse", "finalbody"):
                if inner := getattr(holder, field, None):
                    yield from blocks(inner)


def in_scope(body: list[ast.stmt]) -> list[ast.stmt]:
    """The statements of all those blocks."""
    return [statement for block in blocks(body) for statement in block]


def candidates(tree: ast.Module) -> list[ast.stmt]:
    """The statements that have the shape of a definition, in the order of the text.

    Every call has that shape; whether it makes a definition depends on what is called. A set-up cell's recipe names
    its definitions by their positions in this list.
    """
    found = filter(kind_of, in_scope(tree.body))
    return sorted(found, key=lambda statement: (statement.lineno, statement.col_offset))


def kind_of(statement: ast.stmt) -> str | None:
    """One of "function", "class", "alias" (`type A = ...`), "assignment" (`a = f()`) and "call" (`f()`), or None."""
    if isinstance(statement, FUNCTIONS):
        return "function"
    if isinstance(statement, ast.ClassDef):
        return "class"
    if type(statement).__name__ == "TypeAlias":  # new in Python 3.12
        return "alias"
    if callee_of(statement) is None:
        return None
    if isinstance(statement, ast.Expr):
        return "call"
    return "assignment" if name_of(statement) else None


def name_of(statement: ast.stmt) -> str:
    """The one name that the statement binds, or an empty string."""
    if isinstance(statement, SCOPES):
        return statement.name
    if isinstance(statement, ast.Assign):
        target = statement.targets[0] if len(statement.targets) == 1 else None
    else:
        target = getattr(statement, "target", None) or getattr(statement, "name", None)
    return target.id if isinstance(target, ast.Name) else ""


def callee_of(statement: ast.stmt) -> DottedName | None:
    """What a statement such as `f(x)` or `y = module.f(x)` calls. None for any other kind of statement."""
    if isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign) and isinstance(statement.value, ast.Call):
        return dotted_name(statement.value)
    return None


def dotted_name(expression: ast.expr) -> DottedName | None:
    """The name that an expression spells or calls: `("numba", "njit")` for `numba.njit`, and for `numba.njit(...)(f)`.

    None if it is anything else, such as `table["a"].f`.
    """
    while isinstance(expression, ast.Call):
        expression = expression.func
    attributes: list[str] = []
    while isinstance(expression, ast.Attribute):
        attributes.insert(0, expression.attr)
        expression = expression.value
    return (expression.id, *attributes) if isinstance(expression, ast.Name) else None


def appliers_of(statement: ast.stmt) -> list[ast.expr]:
    """The statement's decorators, or else the call that it makes.

    One word, *applier*, covers both, since `@njit` above `def f` and `f = njit(g)` do the same to a function.
    """
    if isinstance(statement, SCOPES):
        return statement.decorator_list
    value = getattr(statement, "value", None)
    return [value] if isinstance(value, ast.Call) else []


def source_of(statement: ast.stmt, lines: Sequence[str]) -> tuple[int, str]:
    """The statement's first line number and its text, exactly as typed."""
    first, last = statement.lineno, statement.end_lineno or statement.lineno
    if isinstance(statement, SCOPES):
        if statement.decorator_list:
            first = statement.decorator_list[0].lineno
            while not lines[first - 1].lstrip().startswith("@"):  # the expression may be in brackets, lines below
                first -= 1
        return first, "".join(lines[first - 1 : last])
    # Any other statement may share its lines, as in `a = 1; f = njit(g)`. Columns count UTF-8 bytes.
    encoded = [line.encode() for line in lines[first - 1 : last]]
    encoded[-1] = encoded[-1][: statement.end_col_offset]
    encoded[0] = encoded[0][statement.col_offset :]
    return first, b"".join(encoded).decode() + "\n"


def parse_quietly(source: str) -> ast.Module:
    with quietly():
        return ast.parse(source)


def parse_statement(source: str, line: int = 1) -> ast.stmt:
    """The inverse of `source_of`. The statement's lines are numbered from `line`."""
    text = standalone(source)
    statement = parse_quietly(text).body[0]
    if text is not source:  # it was indented, and has been put under an `if`
        assert isinstance(statement, ast.If)
        statement, line = statement.body[0], line - 1
    return statement if line == 1 else ast.increment_lineno(statement, line - 1)


def bound_names(statement: ast.stmt) -> list[str]:
    """The names that a statement binds in its own scope, if every branch of it runs."""
    names: list[str] = []
    pending: list[object] = [statement]
    while pending:
        node = pending.pop()
        if isinstance(node, SCOPES):
            names.append(node.name)
        elif isinstance(node, ast.alias):
            names.append(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store):
                names.append(node.id)
        elif isinstance(node, ast.AST) and not isinstance(node, _BINDING_NOTHING):
            if isinstance(node, ast.ExceptHandler | ast.MatchAs | ast.MatchStar) and node.name:
                names.append(node.name)
            for field in node._fields:  # this runs for every cell, and `iter_child_nodes` takes twice as long
                child = getattr(node, field, None)
                pending += child if type(child) is list else (child,)
    return names


def names_bound_by(body: list[ast.stmt]) -> list[str]:
    """The names that any of these statements binds in their own scope, without repeats."""
    return list(dict.fromkeys(name for statement in body for name in bound_names(statement)))
