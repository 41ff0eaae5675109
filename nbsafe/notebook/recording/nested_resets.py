"""Notices resets that run any number of times: under `for`, `while`, `if` or `try`, or in a function.

    for K in (1, 2, 3):
        model = None  # each worker builds it again from K
        pool.map(predict, rows)

Cells are not instrumented, so a reset counts once for each pass through it that the stack shows. One in a branch counts
whether or not the branch was taken: a worker then only fills its cache again.

The loop's variables may be the same in two passes. If nothing but a new pass explains that the frame has got no further
although a value has changed, the reset counts again. Counting on less would drop what an initializer has made.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property
from inspect import CO_OPTIMIZED
from itertools import dropwhile, islice, pairwise
from types import FrameType
from typing import Any

from nbsafe.definitions.parts import ATOMS
from nbsafe.definitions.source.statements import (
    FUNCTIONS,
    blocks,
    bound_names,
    callee_of,
    dotted_name,
    with_more_on_their_line,
)
from nbsafe.snapshot.sending.origin import Origin

Name = tuple[str, ...]
_MAY_BE_THE_SAME = (ast.Constant, ast.Name, ast.Attribute, ast.UnaryOp)  # any other value shows as a new object
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_THEIR_CODE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_Loop = tuple[range, bool]  # its lines, and whether it is a comprehension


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


class _Site:
    """A reset, or a call of a function that has one."""

    def __init__(self, statement: ast.stmt, name: Name, scope: _Function | None, variables: tuple[str, ...]) -> None:
        self.name, self.first, self.last = name, statement.lineno, statement.end_lineno or statement.lineno
        self.function = scope.place if scope else None
        self.variables = variables  # those that tell one pass from the next
        self.seen: tuple[object, bool] | None = None  # the latest pass, and whether it had got past this
        self.instruction = -1  # where its frame was then
        self.end_column: int | None = None  # if another statement follows on its last line
        self.loops: list[_Loop] = []  # all of its cell's

    def is_in(self, frame: FrameType) -> bool:
        if self.function is None:
            return not frame.f_code.co_flags & CO_OPTIMIZED
        return frame.f_code.co_name == self.function[0] and frame.f_lineno in self.function[1]

    def is_behind(self, frame: FrameType, line: int) -> bool:
        if self.end_column is not None and line == self.last:
            return self.end_column <= column_of(frame)
        return self.last < line

    def comes_round_with(self, line: int, *, is_in_a_helper: bool) -> bool:
        """Whether that line can run again only after this has. A comprehension changes values only through a helper."""
        loops = (each for each in self.loops if line in each[0] and (is_in_a_helper or not each[1]))
        have_it = [self.first in lines and not is_comprehension for lines, is_comprehension in loops]
        return bool(have_it or self.function) and all(have_it)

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
        if sites := list(self._find(tree.body, None, (), sure)):
            self._sites[filename], loops = sites, _loops_in(tree)
            for site in sites:
                site.loops = loops
        return bool(sites)

    def _find(
        self, body: list[Any], scope: _Function | None, variables: tuple[str, ...], sure: set[ast.stmt]
    ) -> Iterator[_Site]:
        sharing_a_line = with_more_on_their_line(body)
        for node in body:
            if isinstance(node, FUNCTIONS):
                function = _Function(node)
                sites = list(self._find(node.body, function, function.parameters, sure))
                self._functions.pop(node.name, None)
                if sites:
                    self._functions[node.name] = {site.name for site in sites}
                yield from sites
            elif isinstance(node, ast.ClassDef):
                yield from self._find([each for each in node.body if isinstance(each, FUNCTIONS)], None, (), sure)
            elif hasattr(node, "body") or hasattr(node, "cases"):
                inner = (*variables, *_variables_of(node)) if isinstance(node, _LOOPS) else variables
                for field in ("body", "handlers", "cases", "orelse", "finalbody"):
                    yield from self._find(getattr(node, field, []), scope, inner, sure)
            else:
                own = [] if node in sure else [name for name in _resets_in(node) if not scope or scope.is_global(name)]
                for name in {*own, *self._called_by(node)} if self._functions else set(own):
                    site = _Site(node, name, scope, variables)
                    site.end_column = node.end_col_offset if node in sharing_a_line else None
                    yield site

    def _called_by(self, statement: ast.stmt) -> Iterator[Name]:
        for node in ast.walk(statement):
            if isinstance(node, ast.Call):
                yield from self._functions.get(getattr(node.func, "id", None) or getattr(node.func, "attr", ""), ())

    def catch_up(self, innermost: FrameType | None) -> list[Name]:
        """Counts what the frames on this stack have passed since the last look.

        Gives the resets that have run again if any value has changed since then.
        """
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
                this_pass, is_past = site.pass_in(values, callers), site.is_behind(frame, line)
                earlier, site.instruction = site.instruction, frame.f_lasti
                is_no_further = site.seen and site.seen[0] == this_pass and frame.f_lasti <= earlier
                if is_no_further and _repeats_only_with(site, frame, frames):
                    unsure.append(site.name)
                if site.first <= line and not is_past:
                    if site.seen != (this_pass, True):
                        site.seen = this_pass, False
                    under_way.append(site)
                    continue
                self._see(site, this_pass, is_past)
                for call in calling:  # the call need not count when it returns
                    if call.name == site.name and call.seen and is_past:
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
                site.seen = None if site.function else site.seen

    def _see(self, site: _Site, this_pass: object, is_past: bool) -> None:
        earlier, site.seen = site.seen, (this_pass, is_past)
        if earlier != site.seen and (is_past or (earlier is not None and not earlier[1])):
            self._origin.count_reset(*site.name)


def column_of(frame: FrameType) -> int:
    """Where the running instruction begins on its line. Python 3.10 does not know, and gives 0."""
    positions: Any = getattr(frame.f_code, "co_positions", tuple)()
    return next((column or 0 for _, _, column, _ in islice(positions, max(frame.f_lasti, 0) // 2, None)), 0)


def _loops_in(tree: ast.Module) -> list[_Loop]:
    loops = (node for node in ast.walk(tree) if isinstance(node, (*_LOOPS, *_COMPREHENSIONS)))
    return [(range(node.lineno, (node.end_lineno or 0) + 1), not isinstance(node, _LOOPS)) for node in loops]


def _repeats_only_with(site: _Site, frame: FrameType, frames: list[FrameType]) -> bool:
    """Whether nothing between that frame and the parallel call could make the call again. `frames` go outwards."""
    from nbsafe.definitions.source.bytecode import has_loop

    inner = frames[: frames.index(frame)]
    helpers = list(dropwhile(lambda each: each.f_code.co_name in _THEIR_CODE, inner))
    is_direct = all(each.f_back is caller and not has_loop(each.f_code) for each, caller in pairwise([*helpers, frame]))
    return is_direct and site.comes_round_with(frame.f_lineno or 0, is_in_a_helper=bool(helpers))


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


def _variables_of(loop: ast.For | ast.AsyncFor | ast.While) -> list[str]:
    if not isinstance(loop, ast.While):
        return [node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)]
    tested = [node.id for node in ast.walk(loop.test) if isinstance(node, ast.Name)]
    return tested + [name for each in loop.body if not isinstance(each, _LOOPS) for name in bound_names(each)]
