"""The source of a function that is no portable definition: a lambda, a closure, or one from an unmarked cell."""

from __future__ import annotations

import ast
import builtins
import copy
import linecache
from types import CodeType, FunctionType

from nbsafe.definitions.source import statements
from nbsafe.definitions.source.bytecode import behaviour_of, global_use, nested_code
from nbsafe.definitions.source.text import quietly, split_lines
from nbsafe.notebook.magics.export.source_text import Edit, edited, indented

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_FAR_BELOW = 10**6  # a line that no cell has


class FunctionSource:
    """A lambda's expression, or a `def` without its decorators. If it `is_plain`, running that gives the function."""

    def __init__(self, function: FunctionType, text: str) -> None:
        self._function, self._text = function, text
        self.node: Function = _function_in(statements.parse_quietly(text).body[0])
        self.defaults: list[tuple[ast.expr, object]] = []
        arguments, values, named = self.node.args, function.__defaults__ or (), function.__kwdefaults__ or {}
        keywords = {
            each.arg: default
            for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
            if default
        }
        has_own_defaults = len(arguments.defaults) == len(values) and keywords.keys() == named.keys()
        has_own_name = function.__name__ == function.__code__.co_name
        hides_builtin = hasattr(builtins, function.__name__) and function.__name__ not in function.__globals__
        has_state = bool(function.__closure__ or vars(function))
        self.is_plain = has_own_defaults and has_own_name and not hides_builtin and not has_state
        if self.is_plain:
            self.defaults = [*zip(arguments.defaults, values, strict=True), *((keywords[k], named[k]) for k in named)]

    @property
    def annotations(self) -> list[ast.expr]:
        found = [each.annotation for each in ast.walk(self.node.args) if isinstance(each, ast.arg)]
        return [each for each in [*found, getattr(self.node, "returns", None)] if each]

    def text(self, edits: list[Edit]) -> str:
        return edited(self._text, edits)

    def as_maker(self, name: str) -> str:
        """A function that takes the closure's variables and returns a function with the same code."""
        code, arguments = self._function.__code__, self.node.args
        defaults = filter(None, [*arguments.defaults, *arguments.kw_defaults])
        text = self.text([*((each, "None") for each in defaults), *map(quoted, self.annotations)])
        heading = f"def {name}({', '.join(code.co_freevars)}):\n"
        if isinstance(self.node, ast.Lambda):
            return heading + indented(f"return {text}", "    ")
        own = code.co_name
        while own in global_use(code).names:  # or the function would read itself in place of that global
            own += "_"
        return heading + indented(text.replace(f" {code.co_name}", f" {own}", 1), "    ") + f"\n    return {own}\n"


def quoted(annotation: ast.expr) -> Edit:
    """For one that may name a local of the function around it."""
    is_text = isinstance(annotation, ast.Constant)
    return annotation, ast.unparse(annotation) if is_text else repr(ast.unparse(annotation))


def source_of(function: FunctionType) -> FunctionSource | None:
    """None unless some text of its cell, standing alone, compiles to this very code."""
    code = function.__code__
    cell = "".join(linecache.getlines(code.co_filename))
    try:
        tree = statements.parse_quietly(cell)
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, Function) and _may_be(node, code):
            source = FunctionSource(function, _text_of(node, cell))
            if (compiled := _compiled(source.node, code.co_freevars)) and _is_same(compiled, code):
                return source
    return None


def _may_be(node: Function, code: CodeType) -> bool:
    first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
    return bool(first == code.co_firstlineno and getattr(node, "name", "<lambda>") == code.co_name)


def _text_of(node: Function, cell: str) -> str:
    if not isinstance(node, ast.Lambda):
        return indented("".join(split_lines(cell)[node.lineno - 1 : node.end_lineno]))
    text = statements.source_of(ast.copy_location(ast.Expr(node), node), split_lines(cell))[1]
    return text if node.lineno == node.end_lineno else f"({text.rstrip()})\n"


def _function_in(statement: ast.stmt) -> Function:
    node = statement.value if isinstance(statement, ast.Expr) else statement
    assert isinstance(node, Function)
    return node


def _compiled(node: Function, free: tuple[str, ...]) -> CodeType | None:
    node = copy.deepcopy(node)
    node.lineno = node.end_lineno = _FAR_BELOW  # tells its code from that of its defaults
    node.col_offset = node.end_col_offset = 0
    tree = ast.parse(f"def outer({', '.join(free)}): pass")
    outer = tree.body[0]
    assert isinstance(outer, ast.FunctionDef)
    outer.body = [ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node]
    if not isinstance(node, ast.Lambda) and node.name not in free:
        outer.body.insert(0, ast.copy_location(ast.Global([node.name]), outer))
    try:
        with quietly():
            module = compile(tree, "<export>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
    name = getattr(node, "name", "<lambda>")
    return next(each for each in nested_code(module) if each.co_firstlineno == _FAR_BELOW and each.co_name == name)


def _is_same(ours: CodeType, theirs: CodeType) -> bool:
    """A line has one `def` of a name, but may have several lambdas. In a class, names may have been mangled."""
    if ours.co_name == "<lambda>":
        return behaviour_of(ours) == behaviour_of(theirs)
    return set(ours.co_names) == set(theirs.co_names) and ours.co_freevars == theirs.co_freevars
