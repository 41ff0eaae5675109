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
from collections.abc import Callable, Iterator
from typing import NamedTuple

_POOL_METHODS = frozenset(
    {"map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered", "apply", "apply_async"}
)
_EXECUTOR_METHODS = frozenset({"map", "submit"})
# Any of these may change which workers a later call gets, or how it pickles.
_RECONFIGURING = frozenset(
    {"parallel_config", "parallel_backend", "register_parallel_backend", "exec", "run_line_magic"}
    | {"ForkingPickler", "_ForkingPickler", "reduction", "reducer", "copyreg", "set_loky_pickler", "__file__"}
)
_NOT_SURE_TO_RUN = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)

# Says what an earlier cell bound to a name: a dotted name ("multiprocessing" for `mp`), a number, or a pool.
Resolver = Callable[[str], "str | int | WorkerSource | None"]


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


def planned_calls(tree: ast.Module, resolve: Resolver) -> list[PlannedCall]:
    """The calls that the cell is sure to make, unless an error stops it first."""
    planned = list(_CallFinder(resolve).block(tree.body))
    mentioned = (getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(tree))
    return planned if planned and _RECONFIGURING.isdisjoint(mentioned) else []


class _CallFinder:
    """Follows one cell's statements, as far as it is certain that they run."""

    def __init__(self, resolve: Resolver) -> None:
        self.resolve = resolve
        self.bound: dict[str, str | WorkerSource | ast.FunctionDef | None] = {}  # None: to something unknown
        self.start_method: str | None = None
        self.is_lost = False  # after a statement whose effect on later calls cannot be told

    def block(self, statements: list[ast.stmt]) -> Iterator[PlannedCall]:
        for statement in statements:
            if self.is_lost:
                return
            yield from self.statement(statement)

    def statement(self, statement: ast.stmt) -> Iterator[PlannedCall]:
        """The planned calls in one statement. It also notes what the statement binds.

        It looks inside a `with` on a pool, and inside `if __name__ == "__main__"`. Of any other compound statement,
        such as a loop or a `try`, it only forgets the names.
        """
        match statement:
            case ast.Import(names=aliases):
                for alias in aliases:
                    package = alias.name.partition(".")[0]
                    self.bound[alias.asname or package] = alias.name if alias.asname else package
            case ast.ImportFrom(module=module, names=aliases):
                self.is_lost = aliases[0].name == "*"
                self.bound.update({alias.asname or alias.name: f"{module}.{alias.name}" for alias in aliases})
            case ast.FunctionDef(name=name, decorator_list=decorators):
                self.bound[name] = None if decorators else statement
            case ast.With(items=items, body=body):
                for item in items:
                    workers = self.workers(item.context_expr)
                    self.is_lost |= workers is None  # it may choose a backend, or swallow the error
                    self.forget(item)
                    if isinstance(item.optional_vars, ast.Name):
                        self.bound[item.optional_vars.id] = workers
                yield from self.block(body)
            case ast.If(test=test, body=body) if ast.unparse(test) == "__name__ == '__main__'":
                yield from self.block(body)
            case ast.Assign(value=value) | ast.Expr(value=value):
                yield from self.expression(value)
                workers = self.workers(value)
                self.forget(statement)
                if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
                    self.bound[statement.targets[0].id] = workers
            case ast.Assert(test=test):
                yield from self.expression(test)
            case _:
                self.is_lost = "set_start_method" in ast.dump(statement) or isinstance(statement, ast.Raise)
                self.forget(statement)

    def forget(self, parent: ast.AST) -> None:
        """Every name that `parent` may bind, or whose object it may change, now stands for something unknown."""
        for node in ast.walk(parent):
            match node:
                case (
                    ast.Name(id=name, ctx=ast.Store() | ast.Del())
                    | ast.FunctionDef(name=name)
                    | ast.ClassDef(name=name)
                ):
                    self.bound[name] = None
                case ast.Attribute(value=ast.Name(id=name), ctx=ast.Store()):
                    self.bound[name] = None
                case ast.alias():
                    self.bound[(node.asname or node.name).partition(".")[0]] = None

    def expression(self, node: ast.AST) -> Iterator[PlannedCall]:
        """The planned calls in an expression, in the order in which Python makes them."""
        if isinstance(node, _NOT_SURE_TO_RUN):
            return
        for child in ast.iter_child_nodes(node):
            yield from self.expression(child)
        if not isinstance(node, ast.Call):
            return
        if self.dotted(node.func) == "multiprocessing.set_start_method":
            self.start_method = _constant_argument(node, "method")
            self.is_lost = self.start_method is None
        name, workers, task = self.sending(node)
        if workers and isinstance(task, ast.Name):
            binding = self.bound.get(task.id)
            definition = binding if isinstance(binding, ast.FunctionDef) else None
            # The task must be a plain `def` in this cell, or a name that this cell has left alone.
            if definition or task.id not in self.bound:
                yield PlannedCall(name, workers.start_method, task, definition, frozenset(self.bound))

    def sending(self, call: ast.Call) -> tuple[str, WorkerSource | None, ast.expr | None]:
        """If this call hands a task to workers: its name as users know it, those workers, and the task.

        It knows `pool.map(f, ...)` and its kin, and `Parallel(2)(delayed(f)(x) for x in xs)`. The workers are None for
        any other call, and for a map over `[]`, which sends nothing.
        """
        first = call.args[0] if call.args else None
        if isinstance(call.func, ast.Attribute) and (workers := self.workers(call.func.value)):
            method = call.func.attr
            if method in {"Pool": _POOL_METHODS, "ProcessPoolExecutor": _EXECUTOR_METHODS}.get(workers.kind, ()):
                is_empty = len(call.args) > 1 and "map" in method and ast.unparse(call.args[1]) in ("[]", "()")
                return f"{workers.kind}.{method}", None if is_empty else workers, first
        workers = self.workers(call.func)
        if workers and workers.kind == "Parallel" and isinstance(first, ast.GeneratorExp | ast.ListComp):
            loop_names = {
                node.id for loop in first.generators for node in ast.walk(loop.target) if isinstance(node, ast.Name)
            }
            match first.elt:
                case ast.Call(func=ast.Call(func=delayed, args=[ast.Name(id=name) as task])):
                    if self.dotted(delayed) in ("joblib.delayed", "joblib.parallel.delayed") and name not in loop_names:
                        return "joblib.Parallel", workers, task
        return "", None, None

    def dotted(self, node: ast.expr) -> str | None:
        """The full name of what was imported, as "multiprocessing.Pool" for `mp.Pool`."""
        if isinstance(node, ast.Attribute):
            owner = self.dotted(node.value)
            return owner and f"{owner}.{node.attr}"
        found = self.meaning(node)
        return found if isinstance(found, str) else None

    def meaning(self, node: ast.expr | None) -> object:
        """What a name or a number stands for: by this cell if it has bound the name, or else by earlier ones."""
        match node:
            case ast.Name(id=name):
                return self.bound[name] if name in self.bound else self.resolve(name)
            case ast.Constant(value=int(number)):
                return number
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number))):
                return -number
        return None

    def workers(self, node: ast.expr) -> WorkerSource | None:
        """The pool or context that this expression gives.

        None if it gives neither, or if an argument such as `initializer`, `backend` or `**options` may change what the
        workers have or how they start.
        """
        if isinstance(node, ast.Name):
            found = self.meaning(node)
            return found if isinstance(found, WorkerSource) else None
        if not isinstance(node, ast.Call) or any(keyword.arg is None for keyword in node.keywords):
            return None
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        name, method = self.dotted(node.func), self.start_method
        if isinstance(node.func, ast.Attribute) and (context := self.workers(node.func.value)):
            name = f"multiprocessing.{node.func.attr}" if context.kind == "context" else None
            method = context.start_method
        match name:
            case "multiprocessing.get_context" if (method := _constant_argument(node, "method")) is not None:
                return WorkerSource("context", method)
            case "multiprocessing.Pool" if len(node.args) < 2 and "initializer" not in keywords:
                return WorkerSource("Pool", method)
            case "concurrent.futures.ProcessPoolExecutor" | "concurrent.futures.process.ProcessPoolExecutor":
                if len(node.args) > 1 or not keywords.keys() <= {"max_workers", "mp_context"}:
                    return None
                context = (
                    self.workers(keywords["mp_context"])
                    if "mp_context" in keywords
                    else WorkerSource("context", method)
                )
                return context and WorkerSource("ProcessPoolExecutor", context.start_method)
            case "joblib.Parallel" | "joblib.parallel.Parallel":
                jobs = self.meaning(node.args[0] if node.args else keywords.get("n_jobs"))
                is_plain = len(node.args) < 2 and not keywords.keys() & {"backend", "prefer", "require"}
                if is_plain and isinstance(jobs, int) and (jobs > 1 or jobs == -1):
                    return WorkerSource("Parallel", "spawn")
        return None


def _constant_argument(call: ast.Call, keyword: str) -> str | None:
    """The call's first argument, given by position or by this keyword, if that is a literal string."""
    given = [*call.args[:1], *(each.value for each in call.keywords if each.arg == keyword)]
    return given[0].value if given and isinstance(given[0], ast.Constant) and isinstance(given[0].value, str) else None
