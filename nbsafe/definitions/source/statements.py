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
_KINDS = {"FunctionDef": "function", "AsyncFunctionDef": "function", "ClassDef": "class", "TypeAlias": "alias"}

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
    if callee_of(statement) is None:
        return _KINDS.get(type(statement).__name__)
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
    """The statement's decorators, or else the call that it makes: `@njit` above `def f` does what `njit(f)` does."""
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


def bindings(root: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Each name that the code binds in its own scope if every branch of it runs, with the node that binds it."""
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, node
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0], node
        elif isinstance(node, (*SCOPES, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) and node.name:
            yield node.name, node
        if not isinstance(node, (*SCOPES, ast.Lambda, ast.comprehension)):
            pending += reversed(list(ast.iter_child_nodes(node)))  # so that they come in the order of the text


def bound_names(*nodes: ast.AST) -> list[str]:
    """The names that any of these binds in its own scope, without repeats."""
    return list(dict.fromkeys(name for node in nodes for name, _ in bindings(node)))


def imports_of(statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
    """Each name that an import binds, and the full name of what it gets: `("mp", "multiprocessing")`."""
    for alias in statement.names:
        [name] = bound_names(alias)
        if isinstance(statement, ast.ImportFrom):
            yield name, f"{statement.module}.{alias.name}"
        else:
            yield name, alias.name if alias.asname else name
