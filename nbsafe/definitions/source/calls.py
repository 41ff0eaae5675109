"""Finds, in a cell that has not run yet, the parallel calls that are sure to be made and sure to use processes.

It runs in the kernel, for `guard/upcoming_calls.py`, which can then stop a cell before any of it has run. It reads the
statements in order, and keeps track of what each name stands for:

    import multiprocessing as mp              mp    the module "multiprocessing"
    with mp.Pool() as pool:                   pool  a Pool with the default start method
        pool.map(square, items)               a planned call, whose task is `square`

In any doubt it finds nothing, and the call is checked when it is made. It runs nothing, and looks at no object.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import NamedTuple

from nbsafe.definitions.source.effects import effects_in
from nbsafe.definitions.source.statements import bound_names, imports_of

_SENDING_METHODS = {
    "Pool": {"map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered", "apply", "apply_async"},
    "ProcessPoolExecutor": {"map", "submit"},
}
# With any other argument, such as `initializer` or `backend`, the workers may have other names, or be threads.
_HARMLESS_KEYWORDS = {"processes", "maxtasksperchild", "max_workers", "mp_context"}
_HARMLESS_KEYWORDS |= {"n_jobs", "verbose", "batch_size", "pre_dispatch", "return_as", "timeout", "max_nbytes"}
# Any of these may change which workers a later call gets, or how it pickles.
_RECONFIGURING = {"parallel_config", "parallel_backend", "register_parallel_backend", "exec", "run_line_magic"}
_RECONFIGURING |= {
    "ForkingPickler",
    "_ForkingPickler",
    "reduction",
    "reducer",
    "copyreg",
    "set_loky_pickler",
    "__file__",
}
_NOT_SURE_TO_RUN = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)


class PlannedCall(NamedTuple):
    """A parallel call that the cell is going to make, whose task is given by a bare name."""

    call: str  # "joblib.Parallel", "Pool.map", "ProcessPoolExecutor.submit"
    start_method: str | None  # None for the default of `multiprocessing`
    task: ast.Name
    definition: ast.FunctionDef | None  # if this cell defines the task, by an undecorated `def`
    rebound: frozenset[str]  # the names that this cell binds before the call


class WorkerSource(NamedTuple):
    """An object that starts workers, or that makes one which does."""

    kind: str  # "context", "Pool", "ProcessPoolExecutor" or "Parallel"
    start_method: str | None = None


def planned_calls(tree: ast.Module, resolve: Callable[[str], object]) -> list[PlannedCall]:
    """The calls that the cell is sure to make, unless an error stops it first.

    `resolve` says what an earlier cell bound to a name: a dotted name ("multiprocessing" for `mp`), an integer, a
    `WorkerSource`, or None for anything else.
    """
    finder = _CallFinder(resolve)
    finder.follow(tree.body)
    mentioned = (getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(tree))
    return finder.planned if _RECONFIGURING.isdisjoint(mentioned) else []


class _CallFinder:
    """Follows one cell's statements, as far as it is certain that they run."""

    def __init__(self, resolve: Callable[[str], object]) -> None:
        self.planned: list[PlannedCall] = []
        self._resolve = resolve
        self._bound: dict[str, object] = {}  # as `resolve` gives them, or a plain `def`
        self._start_method: str | None = None

    def follow(self, statements: list[ast.stmt]) -> bool:
        """Notes what the statements bind, and plans their calls. False if one leaves the rest of the cell in doubt.

        It looks inside a `with` on a pool, and inside `if __name__ == "__main__"`. Of any other compound statement,
        such as a loop or a `try`, it only forgets the names.
        """
        for statement in statements:
            body: list[ast.stmt] = []
            match statement:
                case ast.Raise() | ast.ImportFrom(names=[ast.alias(name="*")]):
                    return False
                case ast.Import() | ast.ImportFrom():
                    self._bound.update(imports_of(statement))
                case ast.FunctionDef(name=name, decorator_list=[]):
                    self._bound[name] = statement
                case ast.With([ast.withitem(value, ast.Name(name))]) if workers := self._workers(value):
                    self._bound[name], body = workers, statement.body
                case ast.If(test) if ast.unparse(test) == "__name__ == '__main__'":
                    body = statement.body
                case ast.Assign([ast.Name(name)], value) if workers := self._workers(value):
                    self._bound[name] = workers
                case ast.Expr(ast.Call(function, [ast.Constant(str(method)), *_])) if (
                    self._meaning(function) == "multiprocessing.set_start_method"
                ):
                    self._start_method = method
                case _ if "set_start_method" in ast.dump(statement):
                    return False
                case _:
                    if isinstance(statement, ast.Assign | ast.Expr | ast.Assert):
                        self._plan_calls_in(statement)
                    changed = [effect.names[0] for effect in effects_in(statement) if effect.kind == "attribute"]
                    self._bound.update(dict.fromkeys([*bound_names(statement), *changed]))
            if body and not self.follow(body):
                return False
        return True

    def _plan_calls_in(self, node: ast.AST) -> None:
        """Looks for `pool.map(f, ...)` and its kin, and for `Parallel(2)(delayed(f)(x) for x in xs)`."""
        if isinstance(node, _NOT_SURE_TO_RUN):
            return
        for child in ast.iter_child_nodes(node):
            self._plan_calls_in(child)
        match node:
            case ast.Call(args=[_, ast.List([]) | ast.Tuple([])]):
                return  # a map over nothing sends nothing
            case ast.Call(ast.Attribute(pool, method), [ast.Name() as task, *_]) if workers := self._workers(pool):
                if method in _SENDING_METHODS.get(workers.kind, ()):
                    self._plan(f"{workers.kind}.{method}", workers, task)
            case ast.Call(parallel, [ast.GeneratorExp(item, loops) | ast.ListComp(item, loops)]):
                workers, loop_names = self._workers(parallel), [bound_names(loop.target) for loop in loops]
                match item:
                    case ast.Call(ast.Call(delayed, [ast.Name() as task])) if workers and workers.kind == "Parallel":
                        is_delayed = self._meaning(delayed) in ("joblib.delayed", "joblib.parallel.delayed")
                        if is_delayed and not any(task.id in names for names in loop_names):
                            self._plan("joblib.Parallel", workers, task)

    def _plan(self, call: str, workers: WorkerSource, task: ast.Name) -> None:
        """Plans a call whose task is a plain `def` in this cell, or a name that this cell has left alone."""
        binding = self._bound.get(task.id)
        definition = binding if isinstance(binding, ast.FunctionDef) else None
        if definition or task.id not in self._bound:
            self.planned.append(PlannedCall(call, workers.start_method, task, definition, frozenset(self._bound)))

    def _meaning(self, node: ast.expr | None) -> object:
        """What a dotted name or a number stands for, such as "multiprocessing.Pool" for `mp.Pool`."""
        match node:
            case ast.Name(name):
                return self._bound[name] if name in self._bound else self._resolve(name)
            case ast.Attribute(value, attribute) if isinstance(owner := self._meaning(value), str):
                return f"{owner}.{attribute}"
            case ast.Constant(int()) | ast.UnaryOp(ast.USub(), ast.Constant(int())):
                return ast.literal_eval(node)
        return None

    def _workers(self, node: ast.expr) -> WorkerSource | None:
        """The pool or context that this expression gives. None if it gives neither, or has a doubtful argument."""
        if not isinstance(node, ast.Call):
            return found if isinstance(found := self._meaning(node), WorkerSource) else None
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        if len(node.args) > 1 or not keywords.keys() <= _HARMLESS_KEYWORDS:
            return None
        match self._meaning(node.func), node:
            case "multiprocessing.get_context", ast.Call(args=[ast.Constant(str(method))]):
                return WorkerSource("context", method)
            case "multiprocessing.Pool", _:
                return WorkerSource("Pool", self._start_method)
            case _, ast.Call(ast.Attribute(owner, "Pool")) if context := self._workers(owner):
                return WorkerSource("Pool", context.start_method)
            case "concurrent.futures.ProcessPoolExecutor" | "concurrent.futures.process.ProcessPoolExecutor", _:
                given = keywords.get("mp_context")
                context = self._workers(given) if given else WorkerSource("context", self._start_method)
                return context and WorkerSource("ProcessPoolExecutor", context.start_method)
            case "joblib.Parallel" | "joblib.parallel.Parallel", _:
                jobs = self._meaning(node.args[0] if node.args else keywords.get("n_jobs"))
                if isinstance(jobs, int) and (jobs > 1 or jobs == -1):
                    return WorkerSource("Parallel", "spawn")
        return None
