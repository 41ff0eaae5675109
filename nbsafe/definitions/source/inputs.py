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
import itertools
from collections.abc import Callable, Container, Iterable, Iterator

from nbsafe.definitions.source.statements import FUNCTIONS, SCOPES, appliers_of, bound_names, in_scope, parse_statement

# The roles of a site.
DEFAULT = "default"  # of a parameter
ATTRIBUTE = "attribute"  # the right side of an assignment in a class's body
ARGUMENT = "argument"  # a computed one, of a decorator, a maker or a class's keyword
BASE = "base"  # a call that makes a base class


def replace_sites(statement: ast.stmt, replace: Callable[[int, str, ast.expr], ast.expr]) -> None:
    """Puts `replace(number, role, expression)` in place of each site, inner ones first.

    Saved files hold these numbers, so the order must not change.
    """
    numbers = itertools.count(1)

    def site(role: str, value: ast.expr) -> ast.expr:
        binds_a_name = any(isinstance(node, ast.NamedExpr) for node in ast.walk(value))  # so it has to run
        if binds_a_name or isinstance(value, ast.Constant | ast.Lambda | ast.Starred):
            return value
        new = replace(next(numbers), role, value)
        return value if new is value else ast.fix_missing_locations(ast.copy_location(new, value))

    def argument(value: ast.expr) -> ast.expr:
        # A bare name is no site: the name is an input of its own.
        does_work = any(isinstance(node, ast.Call | ast.Subscript | ast.Await) for node in ast.walk(value))
        return site(ARGUMENT, value) if does_work or isinstance(value, ast.Attribute) else value

    def visit_call(call: ast.AST) -> None:
        """Visits the arguments of a call, and first those of any call that gives its callee, as in `f(a)(b)`."""
        if isinstance(call, ast.Call):
            visit_call(call.func)
            call.args = list(map(argument, call.args))
        for keyword in getattr(call, "keywords", ()):  # a class has these too, such as `metaclass=`
            keyword.value = argument(keyword.value)

    def visit(node: ast.stmt) -> None:
        """Visits the sites of a statement, and those of the methods and classes inside it."""
        for call in [*appliers_of(node), node]:
            visit_call(call)
        if isinstance(node, FUNCTIONS):
            node.args.defaults = [site(DEFAULT, value) for value in node.args.defaults]
            node.args.kw_defaults = [value and site(DEFAULT, value) for value in node.args.kw_defaults]
        for member in in_scope(node.body) if isinstance(node, ast.ClassDef) else ():
            if isinstance(member, SCOPES):
                visit(member)
            elif isinstance(member, ast.Assign | ast.AnnAssign) and member.value:
                visit_call(member.value)
                member.value = site(ATTRIBUTE, member.value)

    visit(statement)
    if isinstance(statement, ast.ClassDef):
        statement.bases = [site(BASE, base) if isinstance(base, ast.Call) else base for base in statement.bases]


def with_sites_from(table: str, sites: Container[int], source: str, line: int) -> ast.Module:
    """The statement, with each of these sites looked up by its number in the global named `table`."""

    def look_up(site: int, role: str, value: ast.expr) -> ast.expr:
        return ast.Subscript(ast.Name(table, ast.Load()), ast.Constant(site), ast.Load()) if site in sites else value

    statement = parse_statement(source, line)
    replace_sites(statement, look_up)
    return ast.Module([statement], [])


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
        children = list(ast.iter_child_nodes(node))
        match node:
            case ast.Name(name, ast.Load()) | ast.AugAssign(ast.Name(name)):
                yield name
            case ast.Lambda():
                children = [node.args]
            case ast.For():
                yield from names_read_at_once([*node.body, *node.orelse], bound_names(node.target))
                children = [node.iter]
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                yield from names_read_at_once(children, bound_names(*(loop.target for loop in node.generators)))
                children = [node.generators[0].iter]
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield from names_read_at_once(node.body if isinstance(node, ast.ClassDef) else [])
                children = [child for child in children if not isinstance(child, ast.stmt)]
        pending += children


def names_in_annotations(statement: ast.stmt) -> list[str]:
    """The names in all its annotations, quoted or not. `get_type_hints` and pydantic evaluate them at any time."""
    names = []
    pending = [getattr(node, "annotation", None) or getattr(node, "returns", None) for node in ast.walk(statement)]
    for node in filter(None, pending):  # the list grows as it is read
        match node:
            case ast.Name(name):
                names.append(name)
            case ast.Constant(str(text)):
                with contextlib.suppress(SyntaxError, ValueError):
                    pending.append(ast.parse(text, mode="eval"))
            # The strings in `Literal["data"]` and `Annotated[int, "data"]` are no types.
            case ast.Subscript(generic, index) if ast.unparse(generic).endswith(("Literal", "Annotated")):
                names += [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
                pending += getattr(index, "elts", [])[:1] if ast.unparse(generic).endswith("Annotated") else []
            case _:
                pending += ast.iter_child_nodes(node)
    return list(dict.fromkeys(names))
