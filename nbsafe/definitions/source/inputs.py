"""What a definition evaluates while it is being made: decorators, bases, defaults, class attributes.

In `def lookup(i, salt=random.random())` the default is a *site*: the kernel keeps its value, and a worker is given that
value in place of the expression. Both number the sites in the same way, from the same source. A site has a *role*:

    @retry(limits["most"])             ARGUMENT    `limits["most"]`
    class Head(make_base(3)):          BASE        `make_base(3)`
        weights = load()               ATTRIBUTE   `load()`
        def fit(self, seed=draw()):    DEFAULT     `draw()`

A literal or a lambda is no site, since evaluating it again does no harm. The second half of the file finds the names
that a statement reads *at once*: as it runs, and not later when one of its functions is called.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Container, Iterable, Iterator

from nbsafe.definitions.source.statements import (
    FUNCTIONS,
    appliers_of,
    bound_names,
    dotted_name,
    in_scope,
    parse_statement,
)

Replace = Callable[[int, str, ast.expr], ast.expr]  # takes a site's number, its role and its expression

# The roles of a site.
DEFAULT = "default"  # of a parameter
ATTRIBUTE = "attribute"  # the right side of an assignment in a class's body
ARGUMENT = "argument"  # a computed one, of a decorator, a maker or a class's keyword
BASE = "base"  # a call that makes a base class


def replace_sites(statement: ast.stmt, replace: Replace) -> None:
    """Puts `replace(number, role, expression)` in place of each site, inner ones first."""
    sites = _Sites(replace)
    sites.statement(statement)
    if isinstance(statement, ast.ClassDef):
        sites.bases(statement)


def with_sites_from(table: str, sites: Container[int], source: str, line: int) -> ast.Module:
    """The statement, with each of these sites looked up by its number in the global named `table`."""

    def look_up(site: int, role: str, value: ast.expr) -> ast.expr:
        return ast.Subscript(ast.Name(table, ast.Load()), ast.Constant(site), ast.Load()) if site in sites else value

    statement = parse_statement(source, line)
    replace_sites(statement, look_up)
    return ast.Module([statement], [])


class _Sites:
    """Numbers a statement's sites. Saved files hold these numbers, so the order must not change."""

    def __init__(self, replace: Replace) -> None:
        self._replace = replace
        self._count = 0

    def statement(self, node: ast.stmt) -> None:
        """Visits the sites of a statement, and those of the methods and classes inside it."""
        for applier in appliers_of(node):
            self._arguments(applier)
        if isinstance(node, FUNCTIONS):
            node.args.defaults = [self._site(DEFAULT, value) for value in node.args.defaults]
            node.args.kw_defaults = [value and self._site(DEFAULT, value) for value in node.args.kw_defaults]
        elif isinstance(node, ast.ClassDef):
            for keyword in node.keywords:
                keyword.value = self._argument(keyword.value)
            for member in in_scope(node.body):
                if isinstance(member, (*FUNCTIONS, ast.ClassDef)):
                    self.statement(member)
                elif isinstance(member, ast.Assign | ast.AnnAssign) and member.value:
                    self._arguments(member.value)
                    member.value = self._site(ATTRIBUTE, member.value)

    def bases(self, node: ast.ClassDef) -> None:
        node.bases = [self._site(BASE, base) if isinstance(base, ast.Call) else base for base in node.bases]

    def _arguments(self, call: ast.expr) -> None:
        """Visits the arguments of a call, and first those of any call that gives its callee, as in `f(a)(b)`."""
        if isinstance(call, ast.Call):
            self._arguments(call.func)
            call.args = [self._argument(argument) for argument in call.args]
            for keyword in call.keywords:
                keyword.value = self._argument(keyword.value)

    def _argument(self, value: ast.expr) -> ast.expr:
        # A bare name or a literal is no site: the name is an input of its own.
        does_work = any(isinstance(node, ast.Call | ast.Subscript | ast.Await) for node in ast.walk(value))
        return self._site(ARGUMENT, value) if does_work or isinstance(value, ast.Attribute) else value

    def _site(self, role: str, value: ast.expr) -> ast.expr:
        """Gives the expression a number and replaces it, unless there is nothing to keep."""
        if isinstance(value, ast.Constant | ast.Lambda | ast.Starred):
            return value
        if any(isinstance(node, ast.NamedExpr) for node in ast.walk(value)):
            return value  # it binds a name, so it has to run
        self._count += 1
        new = self._replace(self._count, role, value)
        return value if new is value else ast.fix_missing_locations(ast.copy_location(new, value))


def names_read_at_once(body: Iterable[ast.AST], bound: Iterable[str] = ()) -> list[str]:
    """The outer names that these statements read as they run, leaving out the bodies of their functions.

    A name that is in `bound`, or that an earlier statement among them binds, is not an outer one.
    """
    names: list[str] = []
    local = set(bound)
    for statement in body:
        names += [name for name in _reads(statement) if name not in local]
        if isinstance(statement, ast.stmt):
            local.update(bound_names(statement))
    return list(dict.fromkeys(names))


def _reads(root: ast.AST) -> Iterator[str]:
    """The names that one node reads at once, but for those that its own loops and class bodies bind first."""
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Load):
                yield node.id
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
            pending.append(node.value)
        elif isinstance(node, ast.Lambda):
            pending.append(node.args)
        elif isinstance(node, ast.For):
            yield from names_read_at_once([*node.body, *node.orelse], bound_names(ast.Expr(node.target)))
            pending.append(node.iter)
        elif isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            targets = [name for loop in node.generators for name in bound_names(ast.Expr(loop.target))]
            yield from names_read_at_once(ast.iter_child_nodes(node), targets)
            pending.append(node.generators[0].iter)
        elif isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            pending += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.stmt)]
            if isinstance(node, ast.ClassDef):
                yield from names_read_at_once(node.body)
        else:
            pending.extend(ast.iter_child_nodes(node))


def names_in_annotations(statement: ast.stmt) -> list[str]:
    """The names in all its annotations, quoted or not. `get_type_hints` and pydantic evaluate them at any time."""
    pending = [
        annotation
        for node in ast.walk(statement)
        if (annotation := getattr(node, "annotation", None) or getattr(node, "returns", None))
    ]
    names: dict[str, None] = {}
    while pending:
        nodes = list(ast.walk(pending.pop()))
        plain_text = {each for node in nodes for part in _parts_that_are_no_types(node) for each in ast.walk(part)}
        for node in nodes:
            if isinstance(node, ast.Name):
                names[node.id] = None
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in plain_text:
                with contextlib.suppress(SyntaxError, ValueError):
                    pending.append(ast.parse(node.value, mode="eval").body)
    return list(names)


def _parts_that_are_no_types(node: ast.AST) -> list[ast.expr]:
    """The insides of `Literal["data"]`, and all but the first of those of `Annotated[int, "data"]`."""
    if not isinstance(node, ast.Subscript):
        return []
    name = getattr(node.value, "id", None) or getattr(node.value, "attr", None)
    return [node.slice] if name == "Literal" else getattr(node.slice, "elts", [])[1:] if name == "Annotated" else []


def names_called_at_once(statement: ast.stmt) -> set[str]:
    """The first name of everything that the statement calls as it runs, its decorators included."""
    callees: list[ast.expr] = []
    pending: list[ast.AST] = [statement]
    while pending:
        node = pending.pop()
        callees += [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
        if isinstance(node, ast.ClassDef):
            callees += [keyword.value for keyword in node.keywords if keyword.arg == "metaclass"]
        has_later_body = isinstance(node, FUNCTIONS)
        pending += [each for each in ast.iter_child_nodes(node) if not (has_later_body and isinstance(each, ast.stmt))]
    return {name[0] for name in map(dotted_name, callees) if name}
