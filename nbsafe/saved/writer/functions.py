"""The source of a function that is no portable definition: a lambda, a closure, or one from an unmarked cell.

Nothing recorded such a function, so its text is looked for in its cell, and accepted if it compiles to the same code.
"""

from __future__ import annotations

import ast
import builtins
import copy
import linecache
from types import CodeType, FunctionType

from nbsafe.definitions.source import statements
from nbsafe.definitions.source.bytecode import RESET_LOG, behaviour_of, global_use, nested_code
from nbsafe.definitions.source.text import quietly, split_lines
from nbsafe.saved.writer.source_text import Edit, edited, indented

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_FAR_BELOW = 10**6  # a line that no cell has


class FunctionSource:
    """A function and its text: a lambda's expression, or a `def` without its decorators.

    A *plain* one is written into the module as it was typed. Any other, such as a closure, is written inside a
    *maker*, and only its code is taken from there.
    """

    def __init__(self, function: FunctionType, text: str) -> None:
        self.function, self.text = function, text
        statement = statements.parse_quietly(text).body[0]
        node = statement.value if isinstance(statement, ast.Expr) else statement
        assert isinstance(node, Function)
        self.node: Function = node

    @property
    def is_plain(self) -> bool:
        """Whether running the text at the top of a module gives the function, once its defaults are filled in."""
        function, name = self.function, self.function.__name__
        hides_builtin = hasattr(builtins, name) and name not in function.__globals__
        has_own_defaults = len(self._default_nodes()) == len(self._default_values())
        has_state = bool(function.__closure__ or vars(function))
        return has_own_defaults and name == function.__code__.co_name and not hides_builtin and not has_state

    def defaults(self) -> list[tuple[ast.expr, object]]:
        return list(zip(self._default_nodes(), self._default_values(), strict=True))

    def _default_nodes(self) -> list[ast.expr]:
        return [each for each in [*self.node.args.defaults, *self.node.args.kw_defaults] if each]

    def _default_values(self) -> list[object]:
        named = self.function.__kwdefaults__ or {}
        keywords = [each.arg for each in self.node.args.kwonlyargs if each.arg in named]
        return [*(self.function.__defaults__ or ()), *(named[keyword] for keyword in keywords)]

    def quoted_annotations(self) -> list[Edit]:
        """Edits that keep its annotations from being evaluated, as they may name the locals of an outer function."""
        found = [each.annotation for each in ast.walk(self.node.args) if isinstance(each, ast.arg)]
        found.append(getattr(self.node, "returns", None))
        return [(each, repr(ast.unparse(each))) for each in found if each and not isinstance(each, ast.Constant)]

    def as_maker(self, name: str) -> str:
        """Write a function that takes the closure's variables, and returns a function with this one's code.

            def _make_lambda_1(factor):
                return lambda x: x * factor

        `helpers._closure` gives that code the real variables. Defaults are written as None, and set afterwards.
        """
        code = self.function.__code__
        text = edited(self.text, [*((each, "None") for each in self._default_nodes()), *self.quoted_annotations()])
        heading = f"def {name}({', '.join(code.co_freevars)}):\n"
        if isinstance(self.node, ast.Lambda):
            return heading + indented(f"return {text}", "    ")
        inner = code.co_name
        while inner in global_use(code).names:  # or the function would read itself in place of that global
            inner += "_"
        text = text.replace(f" {code.co_name}", f" {inner}", 1)
        return heading + indented(text, "    ") + f"\n    return {inner}\n"


def source_of(function: FunctionType) -> FunctionSource | None:
    """Find the text in its cell that, standing alone, compiles to this function's code. None if there is none."""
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


def _compiled(node: Function, free: tuple[str, ...]) -> CodeType | None:
    """Compile the function inside another, which gives it these free variables. None if it does not compile."""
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
            module = compile(tree, "<candidate>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
    name = getattr(node, "name", "<lambda>")
    return next(each for each in nested_code(module) if each.co_firstlineno == _FAR_BELOW and each.co_name == name)


def _is_same(ours: CodeType, theirs: CodeType) -> bool:
    """Whether code that was compiled from a candidate's text is the function's own.

    A line has one `def` of a name, but may have several lambdas, so only those have their behaviour compared. For a
    `def` the names are compared, since in a class they may have been mangled.
    """
    if ours.co_name == "<lambda>":
        return behaviour_of(ours) == behaviour_of(theirs)
    added = {RESET_LOG, "NameError"}  # to a portable cell's functions, by `notebook/resets.py`
    return set(ours.co_names) - added == set(theirs.co_names) - added and ours.co_freevars == theirs.co_freevars
