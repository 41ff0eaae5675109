"""Rewrites a cell so that each candidate statement reports as it runs, and takes those reports, in the kernel.

    @njit                             @define(recorder, index)
    def f(x, salt=draw()):     →      @njit
        ...                           def f(x, salt=keep(recorder, site, draw())):

    fast = njit(slow)          →      fast = define(recorder, index)(njit(slow))

`define` is evaluated first, and makes an observer for the statement: a `Witness` in portable code, and a `Recording` in
any other. `keep` shows it each default and the like. What `define` returned is called last, with the finished object.
`recorder` is a number, since a tree can hold only literals.

The rewriting adds no line and no name, leaves the body of each function as it is, and keeps the last expression last.
Whatever happens in here, the cell gets back its own objects and goes on.
"""

from __future__ import annotations
import __future__

import ast
import sys
from collections import Counter
from collections.abc import Callable
from inspect import CO_OPTIMIZED
from threading import get_ident
from typing import TYPE_CHECKING, TypeVar

from nbsafe.definitions.source import statements
from nbsafe.definitions.source.inputs import replace_sites
from nbsafe.hooks.faults import surviving
from nbsafe.notebook.recording.candidates import CellCode
from nbsafe.notebook.recording.makers import is_worth_recording
from nbsafe.notebook.recording.unmarked import Recording

if TYPE_CHECKING:
    from nbsafe.notebook.recording.publishing import SetupCell, Witness

T = TypeVar("T")
_MOST_RUNS = 256  # of one unmarked statement that are recorded, so that a long loop stays as fast as it was

running: dict[int, Recorder] = {}  # by id, until the end of the cell


class Recorder:
    """Follows one piece of code for as long as it runs."""

    def __init__(self, code: CellCode, recordings: dict[object, Recording]) -> None:
        self.code, self.thread = code, get_ident()
        self.is_portable = False
        self.setup: SetupCell | None = None
        self.observer: Witness | Recording | None = None  # of the statement that is running
        self._recordings = recordings
        self._runs: Counter[int] = Counter()
        running[id(self)] = self

    def instrument(self, tree: ast.Module) -> None:
        """Rewrites the code's tree in place."""
        shaped = statements.candidates(tree)
        for index in self.code.candidates:
            statement = shaped[index]
            replace_sites(statement, lambda site, role, value: self._call("keep", value, site, value))
            if isinstance(statement, statements.SCOPES):
                # The top decorator is evaluated first and applied last, so it sees both the start and the result.
                first = statement.decorator_list[0] if statement.decorator_list else statement
                statement.decorator_list.insert(0, self._call("define", first, index))
            elif isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign) and (value := statement.value):
                statement.value = ast.copy_location(ast.Call(self._call("define", value, index), [value], []), value)
            else:  # `type Pair = ...` evaluates nothing yet, so it can be reported afterwards
                name = statements.name_of(statement)
                call = ast.Call(self._call("define", statement, index), [ast.Name(name, ast.Load())], [])
                report = ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], call), statement)
                block = next(block for block in statements.blocks(tree.body) if statement in block)
                block.insert(block.index(statement) + 1, report)
        # A set-up cell ends by calling `finish_setup`. A last expression passes through that, and is still displayed.
        last = tree.body[-1]
        if self.setup and isinstance(last, ast.Expr):
            last.value = self._call("finish_setup", last.value, last.value)
        elif self.setup:
            tree.body.append(ast.copy_location(ast.Expr(self._call("finish_setup", last)), last))
        if self.setup or self.code.candidates:
            ast.fix_missing_locations(tree)

    def _call(self, function: str, place: ast.expr | ast.stmt, *arguments: int | ast.expr) -> ast.expr:
        """Builds a call of one of the functions below, on the line of `place`.

        It is spelled `__import__("nbsafe").notebook.recording.recorder.keep(...)`, which needs no name in the notebook.
        """
        callee: ast.expr = ast.Call(ast.Name("__import__", ast.Load()), [ast.Constant("nbsafe")], [])
        for attribute in ("notebook", "recording", "recorder", function):
            callee = ast.Attribute(callee, attribute, ast.Load())
        nodes = [ast.Constant(each) if isinstance(each, int) else each for each in (id(self), *arguments)]
        call = ast.copy_location(ast.Call(callee, nodes, []), place)
        if isinstance(place, ast.stmt):  # a debugger must not step through the whole body for it
            call.end_lineno, call.end_col_offset = place.lineno, place.col_offset
        return call

    def guarded(self) -> surviving:
        """Keeps a fault from the cell. In unmarked code one can only make `%portable add` refuse, and is not shown."""
        return surviving("recording a definition", "this definition may not be portable" if self.is_portable else "")

    def begin(self, index: int) -> None:
        """Makes the observer for a statement that is about to run. An ordinary call in unmarked code gets none."""
        candidate = self.code.candidates[index]
        self.observer = None  # an earlier statement may have failed half way
        self._runs[index] += 1
        if self.is_portable:
            from nbsafe.notebook.recording.publishing import Witness  # it needs the picklers

            self.observer = Witness(candidate, self.code.origin.namespace, self.setup)
        elif self._runs[index] <= _MOST_RUNS and is_worth_recording(candidate.statement, self.code.origin):
            self.observer = Recording(candidate, self._recordings)

    def finish(self, made: T) -> T:
        """Shows the observer what the statement made, and returns that unchanged."""
        observer, self.observer = self.observer, None
        if observer is not None:
            with self.guarded():
                observer.finish(made)
        return made


def _at_top_level(number: int) -> Recorder | None:
    """The recorder, if the code that called our caller binds globals. Under a `%time` in a function it does not."""
    recorder, frame = running.get(number), sys._getframe(2)
    if recorder is None or frame.f_code.co_flags & CO_OPTIMIZED or frame.f_locals is not recorder.code.origin.namespace:
        return None
    recorder.code.flags = frame.f_code.co_flags & __future__.annotations.compiler_flag  # it may be an earlier cell's
    return recorder


def define(number: int, index: int) -> Callable[[T], T]:
    """Called as a statement begins. What it returns is called with the finished object."""
    if (recorder := _at_top_level(number)) is None:
        return lambda made: made
    with recorder.guarded():
        recorder.begin(index)
    return recorder.finish


def keep(number: int, site: int, value: T) -> T:
    """Called with the value of each default, class attribute and computed argument of that statement."""
    if (recorder := running.get(number)) and recorder.observer:
        with recorder.guarded():
            recorder.observer.see_site(site, value)
    return value


def finish_setup(number: int, last_value: object = None) -> object:
    """Called at the end of a set-up cell, and so only if all of it has run."""
    if (recorder := _at_top_level(number)) and recorder.setup:
        with surviving("recording a set-up cell", "workers may not run it"):
            recorder.setup.finish()
    return last_value
