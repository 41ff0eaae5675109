"""Finds the statements of a cell that may be definitions, and the globals that each reads as it runs.

It runs in the kernel, for every cell, marked or not. So none of the user's own code is run to find out.
"""

from __future__ import annotations

import ast
import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

from nbsafe.compiled import kinds
from nbsafe.definitions import registry
from nbsafe.definitions.module_names import PACKAGE, readable_stem
from nbsafe.definitions.parts import ABSENT, is_instance, is_notebook_function, own_variables, slots_of
from nbsafe.definitions.source import statements
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.definitions.source.inputs import ATTRIBUTE, DEFAULT, names_read_at_once, replace_sites
from nbsafe.definitions.source.text import split_lines
from nbsafe.notebook.history import CellRun
from nbsafe.notebook.recording import makers
from nbsafe.snapshot.sending.origin import Origin

Sites = dict[int, tuple[str, ast.expr]]  # each one's role and expression, by its number; see `source/inputs.py`


class CellCode:
    """Some Python that IPython runs as one piece: a cell, or the body of a magic in it.

    Its `candidates` are keyed by their positions in `statements.candidates`. They are picked before the code runs, and
    so by their spelling.
    """

    def __init__(self, origin: Origin, run: CellRun, source: str, filename: str, tree: ast.Module) -> None:
        self.origin, self.run, self.source, self.filename = origin, run, source, filename
        self.binds = statements.bound_names(tree)
        self.flags = 0  # of `from __future__ import annotations`; known once the code runs
        lines, shaped = split_lines(source), statements.candidates(tree)
        defined = {statements.name_of(each) for each in shaped if makers.may_define(each, origin)}
        self.candidates = {
            index: Candidate(self, index, *statements.source_of(statement, lines))
            for index, statement in enumerate(shaped)
            if makers.may_define(statement, origin) or makers.may_hand_over(statement, origin, defined)
        }

    @functools.cached_property
    def module(self) -> str:
        """The name of its generated module. That depends only on its text and its notebook, and so outlasts the kernel.

        It begins with the name of the first definition. A `def` or `class` is preferred to one like `T = TypeVar("T")`.
        """
        digest = hashlib.sha256(f"{self.origin.notebook_path()}\0\0{self.source}".encode(errors="replace")).hexdigest()
        in_order = sorted(self.candidates.values(), key=lambda each: each.kind == "assignment")
        return f"{PACKAGE}.{readable_stem(next((each.name for each in in_order if each.name), ''))}_{digest[:12]}"


class Candidate:
    """A statement that may make a definition. It keeps only its text, since the history keeps it for good."""

    def __init__(self, code: CellCode, index: int, line: int, source: str) -> None:
        self.code, self.index, self.line, self.source = code, index, line, source
        self.name, self.kind = statements.name_of(self.statement), statements.kind_of(self.statement)
        # These stay in slots of the finished object, so their values can be sent in place of what they read.
        self.slot_sites = frozenset(number for number, (role, _) in self.sites.items() if role in (DEFAULT, ATTRIBUTE))

    @property
    def statement(self) -> ast.stmt:
        return _parsed(self.source)[0]

    @property
    def sites(self) -> Sites:
        return _parsed(self.source)[1]

    def reads(self, kept: frozenset[int] = frozenset()) -> Reads:
        """What it reads in a worker that is given the values of these sites, and so does not evaluate them.

        `def f(x=draw(SEED))` reads `draw` and `SEED` if `kept` is empty, and nothing if its default is kept.
        """
        return _reads_without(self.source, kept)

    def may_have_defined(self, made: object) -> bool:
        """Whether what the statement bound to its name may count as a definition. False if it binds no name.

        It is false too if a decorator ran its function and returned data, which must never be computed again:

            @(lambda load: load())
            def table(): return read_rows()     # `table` is the rows, and travels as a value
        """
        is_code = callable(made) or any("__get__" in vars(base) for base in type(made).__mro__)
        return bool(self.name) and (self.kind in ("alias", "assignment") or is_code)


@functools.lru_cache(maxsize=128)
def _parsed(source: str) -> tuple[ast.stmt, Sites]:
    """A statement's tree, and its sites. The cell's own tree will not do, since it gets rewritten."""
    statement = statements.parse_statement(source)
    sites: Sites = {}
    replace_sites(statement, lambda number, role, value: sites.setdefault(number, (role, value))[1])
    return statement, sites


class Reads(NamedTuple):
    """What some statements do while they run, as opposed to later, when their functions are called."""

    names: list[str]
    called: set[str]  # the names with which its calls, decorators and metaclasses begin
    awaits: bool  # as `def f(x=await load())` does

    @classmethod
    def of(cls, body: list[ast.stmt]) -> Reads:
        nodes: list[ast.AST] = [*body]
        callees: list[ast.expr] = []
        for node in nodes:  # the list grows as it is read
            callees += [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
            callees += [node.value] if isinstance(node, ast.keyword) and node.arg == "metaclass" else []
            is_function = isinstance(node, statements.FUNCTIONS)
            nodes += [each for each in ast.iter_child_nodes(node) if not (is_function and isinstance(each, ast.stmt))]
        called = {name[0] for name in map(statements.dotted_name, callees) if name}
        return cls(names_read_at_once(body), called, any(isinstance(node, ast.Await) for node in nodes))

    def indirect(self, look_up: Callable[[str], Any], made: object = None) -> dict[str, object]:
        """The globals that the statements may read through the notebook's functions that they call.

            @register("a")          reads `MODELS`, though the statement does not name it
            class Child(Base)       runs `Base.__init_subclass__`, and the metaclass
            @njit("f8(f8)")         compiles at once, and so reads the globals of the function that it `made`

        `look_up` gives a global's value, or ABSENT.
        """
        callees = [look_up(name) for name in self.names if name in self.called]
        for base in [value for value in map(look_up, self.names) if is_instance(value, type)]:
            hooks = [vars(cls).get(hook) for cls in base.__mro__ for hook in ("__init_subclass__", "__class_getitem__")]
            callees += [type(base), *map(_unwrapped, filter(None, hooks))]
        function = kinds.function_of(made)
        if function and any(getattr(made, evidence, None) for evidence in ("signatures", "types", "address")):
            callees.append(function)
        found: dict[str, object] = {}
        for callee in callees:  # the list grows as it is read
            for name in [name for each in _functions_behind(callee) for name in usage_of(each.__code__).reads]:
                if name not in found and (value := look_up(name)) is not ABSENT:
                    found[name] = value
                    callees += filter(callable, [value])
        return found


@functools.lru_cache(maxsize=64)  # a statement in a loop is read once
def _reads_without(source: str, kept: frozenset[int]) -> Reads:
    statement = statements.parse_statement(source)
    replace_sites(statement, lambda number, role, value: ast.Constant(None) if number in kept else value)
    return Reads.of([statement])


def _functions_behind(callee: Any) -> list[Any]:
    """The notebook's functions that make up an object: itself, what it wraps, and its class's methods."""
    cls = callee if is_instance(callee, type) else type(callee)
    classes = [each for each in cls.__mro__ if each.__module__ == "__main__" or registry.is_portable(each)]
    functions = [callee, own_variables(callee).get("__wrapped__")]
    functions += [_unwrapped(member) for each in classes for member in own_variables(each).values()]
    if definition := registry.definition_of(callee):
        functions += definition.parts.values()
    elif is_notebook_function(callee):  # it may be a decorator's wrapper, with another function in its closure
        functions += [value for _, value in slots_of(callee)]
    return list(filter(is_notebook_function, functions))


def _unwrapped(member: Any) -> object:
    return member.__func__ if is_instance(member, staticmethod | classmethod) else member
