"""Notices resets that run any number of times: under `for`, `while`, `if` or `try`, or in a function.

    for K in (1, 2, 3):
        model = None  # each worker builds it again from K
        pool.map(predict, rows)

Cells are not instrumented, so a reset counts once for each pass through it that the stack shows. One in a branch counts
whether or not the branch was taken: a worker then only fills its cache again. Two passes may look alike on the stack,
so such a reset is also given as *unsure*, and counts again if another value that the task reads has changed.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from functools import cached_property
from inspect import CO_OPTIMIZED
from types import FrameType
from typing import Any, NamedTuple

from nbsafe.analysis.statements import FUNCTIONS, blocks, bound_names, callee_of, dotted_name, with_more_on_their_line
from nbsafe.definitions.parts import ATOMS
from nbsafe.sending.origin import Origin

Name = tuple[str, ...]
_MAY_BE_THE_SAME = (ast.Constant, ast.Name, ast.Attribute, ast.UnaryOp)  # any other value shows as a new object
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


class _Function:
    def __init__(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        self._node = node
        self.place = node.name, range(node.lineno, (node.end_lineno or node.lineno) + 1)
        given = node.args
        parameters = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
        self.parameters = tuple([each.arg for each in parameters if each])

    def is_global(self, name: Name) -> bool:
        if name[0] in self.parameters:
            return False
        return name[0] in self._declared or (len(name) > 1 and name[0] not in self._bound)

    @cached_property
    def _declared(self) -> set[str]:
        statements = (each for block in blocks(self._node.body) for each in block)
        return {name for each in statements if isinstance(each, ast.Global) for name in each.names}

    @cached_property
    def _bound(self) -> set[str]:
        return {name for each in self._node.body for name in bound_names(each)}


class _Passes(NamedTuple):
    """What is known of the passes through one block."""

    variables: tuple[str, ...] = ()  # those that tell one from the next
    unsure_lines: range = range(0)  # while these run, a new one may have begun with the variables as they were

    def inside(self, loop: ast.For | ast.AsyncFor | ast.While) -> _Passes:
        lines = range(0) if _never_repeats(loop) else range(loop.lineno, (loop.end_lineno or loop.lineno) + 1)
        return _Passes((*self.variables, *_variables_of(loop)), self.unsure_lines or lines)


class _Site:
    """A reset, or a call of a function that has one."""

    def __init__(self, node: ast.stmt, name: Name, scope: _Function | None, passes: _Passes, shares_line: bool) -> None:
        self.name, self.first, self.last = name, node.lineno, node.end_lineno or node.lineno
        self.function = scope.place if scope else None
        self.variables, self.unsure_lines = passes
        self.shares_line = shares_line  # with a later statement, which may be the one that is running
        self.seen: tuple[object, bool] | None = None  # the latest pass, and whether it had got past this
        self.seen_on_line: tuple[object, int] | None = (
            None  # the latest pass and instruction at which it counted for that reason
        )

    def is_in(self, frame: FrameType) -> bool:
        if self.function is None:
            return not frame.f_code.co_flags & CO_OPTIMIZED
        return frame.f_code.co_name == self.function[0] and frame.f_lineno in self.function[1]

    def pass_in(self, values: Any, callers: tuple[object, ...] = ()) -> object:
        found = map(values.get, self.variables)
        return callers, [(type(each), each) if type(each) in ATOMS and each == each else id(each) for each in found]


class NestedResets:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._sites: dict[str, list[_Site]] = {}  # by file
        self._functions: dict[str, set[Name]] = {}  # by name: what each resets

    def __bool__(self) -> bool:
        return bool(self._sites)

    def expect(self, filename: str, tree: ast.Module, sure: set[ast.stmt]) -> bool:
        """Whether the cell has any. The `sure` statements are counted elsewhere."""
        self._sites.pop(filename, None)
        if sites := list(self._find(tree.body, None, _Passes(), sure)):
            self._sites[filename] = sites
        return bool(sites)

    def _find(self, body: list[Any], scope: _Function | None, passes: _Passes, sure: set[ast.stmt]) -> Iterator[_Site]:
        for node in body:
            if isinstance(node, FUNCTIONS):
                function = _Function(node)
                sites = list(self._find(node.body, function, _Passes(function.parameters, range(sys.maxsize)), sure))
                self._functions.pop(node.name, None)
                if sites:
                    self._functions[node.name] = {site.name for site in sites}
                yield from sites
            elif isinstance(node, ast.ClassDef):
                methods = [each for each in node.body if isinstance(each, FUNCTIONS)]
                yield from self._find(methods, None, _Passes(), sure)
            elif hasattr(node, "body") or hasattr(node, "cases"):
                inner = passes.inside(node) if isinstance(node, _LOOPS) else passes
                for field in ("body", "handlers", "cases", "orelse", "finalbody"):
                    yield from self._find(getattr(node, field, []), scope, inner, sure)
            else:
                own = [] if node in sure else [name for name in _resets_in(node) if not scope or scope.is_global(name)]
                for name in {*own, *self._called_by(node)} if self._functions else set(own):
                    yield _Site(node, name, scope, passes, node in with_more_on_their_line(body))

    def _called_by(self, statement: ast.stmt) -> Iterator[Name]:
        for node in ast.walk(statement):
            if isinstance(node, ast.Call):
                yield from self._functions.get(getattr(node.func, "id", None) or getattr(node.func, "attr", ""), ())

    def catch_up(self, innermost: FrameType | None) -> list[Name]:
        """Counts what the frames on this stack have passed since the last look, and gives the unsure resets."""
        unsure: list[Name] = []
        frames, frame = [], innermost
        while frame is not None:
            if frame.f_globals is self._origin.namespace:
                frames.append(frame)
            frame = frame.f_back
        callers: tuple[object, ...] = ()
        calling: list[_Site] = []
        for frame in reversed(frames):
            sites = [site for site in self._sites.get(frame.f_code.co_filename, ()) if site.is_in(frame)]
            # A cell's `f_locals` may show only the variables of the comprehension that it is running.
            values = frame.f_locals if sites and sites[0].function else frame.f_globals
            line, under_way = frame.f_lineno or 0, []
            for site in sites:
                this_pass = site.pass_in(values, callers)
                if line in site.unsure_lines and site.seen and site.seen[0] == this_pass:
                    unsure.append(site.name)
                if site.shares_line and line == site.last:
                    self._see_on_its_line(site, this_pass, frame.f_lasti)
                if site.first <= line <= site.last:
                    if site.seen != (this_pass, True):
                        site.seen = this_pass, False
                    under_way.append(site)
                    continue
                self._see(site, this_pass, site.last < line)
                for call in calling:  # the call need not count when it returns
                    if call.name == site.name and call.seen and site.last < line:
                        call.seen = call.seen[0], True
            callers = (*callers, frame.f_lasti, *(site.seen and site.seen[0] for site in under_way))
            calling += under_way
        return unsure

    def finish(self, filename: str, line: int) -> None:
        """That cell has ended, at this line. Its functions stay."""
        sites = self._sites.pop(filename, [])
        for site in sites:
            if site.function is not None:
                self._sites.setdefault(filename, []).append(site)
            elif site.first <= line or site.seen:
                self._see(site, site.pass_in(self._origin.namespace), True)

    def forget_passes(self) -> None:
        """A call in the next cell is a new pass, even with the same arguments."""
        for sites in list(self._sites.values()):
            for site in sites:
                if site.function:
                    site.seen = site.seen_on_line = None

    def _see_on_its_line(self, site: _Site, this_pass: object, instruction: int) -> None:
        earlier, site.seen_on_line = site.seen_on_line, (this_pass, instruction)
        if earlier is None or earlier[0] != this_pass:
            self._origin.count_reset(*site.name)
        elif earlier[1] != instruction:
            self._origin.count_unsure_reset(*site.name)

    def _see(self, site: _Site, this_pass: object, is_past: bool) -> None:
        earlier, site.seen = site.seen, (this_pass, is_past)
        if earlier != site.seen and (is_past or (earlier is not None and not earlier[1])):
            self._origin.count_reset(*site.name)


def _resets_in(statement: ast.stmt) -> list[Name]:
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return [name for target in targets for name in _set_to_the_same(target, statement.value)]
    callee = callee_of(statement)
    return [callee] if callee and len(callee) > 1 and callee[-1] in ("clear", "cache_clear") else []


def _set_to_the_same(target: ast.expr, value: ast.expr | None) -> list[Name]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return [name for pair in zip(target.elts, value.elts, strict=False) for name in _set_to_the_same(*pair)]
    name = dotted_name(target) if isinstance(value, _MAY_BE_THE_SAME) else None
    return [name] if name else []


def _never_repeats(loop: ast.For | ast.AsyncFor | ast.While) -> bool:
    """Whether each pass is sure to give its variables other values than the one before did."""
    items = getattr(loop, "iter", None)
    if isinstance(items, ast.Tuple | ast.List):
        return len({each.value for each in items.elts if isinstance(each, ast.Constant)}) == len(items.elts)
    return isinstance(items, ast.Call) and dotted_name(items.func) == ("range",)


def _variables_of(loop: ast.For | ast.AsyncFor | ast.While) -> list[str]:
    if not isinstance(loop, ast.While):
        return [node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)]
    tested = [node.id for node in ast.walk(loop.test) if isinstance(node, ast.Name)]
    return tested + [name for each in loop.body if not isinstance(each, _LOOPS) for name in bound_names(each)]
