"""NB310: workers repeat each other's random numbers.

## What it does
Finds tasks that draw from a generator of which several hold a copy:

    rng = np.random.default_rng(0)
    def draw(i): return rng.random()
    pool.map(draw, range(8))              # each worker starts from the same state

It finds them in two ways, and `../watch.py` calls both.

- `ObservedDraws`: a worker has looked at its first task (see `../look.py`), and a generator moved. That may be a
  global, part of one at any depth, or a library's own, such as `np.random`.
- `copied_generators`: the kernel sees that two tasks take the same generator along. This is for arguments, and for the
  globals of tasks at which no worker can look.

## Why is this bad?
Each copy gives the same numbers, so a simulation has far fewer samples than it seems to, and nothing fails.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections import Counter
from types import CodeType, MethodType
from typing import Any, NamedTuple

from nbsafe.definitions.source.bytecode import global_use, nested_code
from nbsafe.definitions.source.effects import changes
from nbsafe.diagnostics.wording import code_block
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.locating import calls_at
from nbsafe.guard.look import GeneratorMove, generator_kinds, generators_of, library_generators, state_of
from nbsafe.guard.objects import notebook
from nbsafe.guard.walk.findings import INITIALIZERS, Visit


class ObservedDraws:
    """Judges the generators that workers have seen one function's tasks move."""

    def __init__(self, call: CheckedCall) -> None:
        self._wording = _Wording(call)
        self._can_repeat = _has_copies(call) and not _task_seeds(call)
        # scikit-learn's SVMs draw a seed at every fit, and most never use it. Dask's event loop draws all the time.
        uses_svm = any(name.startswith("sklearn.svm") for name in call.found.modules)
        self._ignored = {"np.random"} if uses_svm and "random" not in call.found.names else set()
        self._ignored |= {"random"} if call.route.pickler == "dask" else set()
        self._moves: dict[int, GeneratorMove] = {}  # by the state that each started from
        self._waiting: list[Problem] = []  # for a second task

    def judge(self, moves: list[GeneratorMove], *, has_second_task: bool) -> list[Problem]:
        """Takes what one task moved, and gives what is to be reported now.

        Numbers are repeated if a task drew from the state that the kernel has, or if two tasks drew from one state. A
        single task repeats nothing, so problems are held back until there is a second.
        """
        for move in moves:
            other = self._moves.setdefault(move.start, move)
            if other is move:
                is_repeat = move.is_drawn and _is_as_in_kernel(move)
            else:  # two tasks left one state; if either may have been seeded, they must have ended alike too
                is_repeat = other.end == move.end or (other.is_drawn and move.is_drawn)
            if is_repeat and self._can_repeat and move.name not in self._ignored:
                self._waiting.append(self._wording.problem(move.kind, move.name, is_nested=move.is_nested))
        problems, self._waiting = (self._waiting, []) if has_second_task else ([], self._waiting)
        return problems


def _is_as_in_kernel(move: GeneratorMove) -> bool:
    """Whether the worker began with the kernel's state, and so every other worker does too.

    It is no proof for a global that holds several generators, since each task may pick its own: `streams[i].random()`.
    """
    held = [each for each in generators_of([notebook()], (move.name,)) if each.name == move.name]
    return [each.state.digest for each in held] == [move.start]


def _has_copies(call: CheckedCall) -> bool:
    """Whether the tasks have several copies of a global between them.

    One worker of multiprocessing has one copy. joblib and Dask give each task its own.
    """
    return call.route.workers != 1 or call.route.copies_globals


class CopiedGenerator(NamedTuple):
    """A generator that the first task takes along, with the problem to report if another task takes it too."""

    generator: Any
    key: tuple[int, int]  # its id and the digest of its state
    is_for_all: bool  # every task of the call has it; otherwise the next task may have been given another
    problem: Problem


def copied_generators(call: CheckedCall, *, with_globals: bool) -> list[CopiedGenerator]:
    """The generators that the first task takes along, unless its code seeds them or picks one of several.

    Those in globals are included only `with_globals`, since a worker's look is otherwise to judge them.
    """
    is_seeded = _task_seeds(call) or any(map(_seeds, call.pool.initializer.mentions))
    spawns_one = any(map(_spawns_one_child, call.found.codes))
    if not call.found.functions or is_seeded or ("spawn" in call.found.names and not spawns_one):
        return []
    with_globals |= spawns_one  # spawning does not move a generator, so no worker sees it
    kind_of = generator_kinds()
    found = [each for each in call.found.instances if kind_of(each.obj) and each.path.root not in INITIALIZERS]
    shapes = Counter(map(_shape, found))
    named = []  # each generator, with the user's words for it and whether every task has it
    for visit in found:
        in_global = visit.path.nearest_global() is not None or visit.way == "imported"
        is_looked_at = in_global and not (with_globals and _has_copies(call))
        if (
            shapes[_shape(visit)] == 1
            and not is_looked_at
            and _is_copied(call, visit)
            and _may_be_drawn_from(call, visit)
        ):
            named.append((visit.obj, call.namer.parts(visit.path)[-1], in_global or visit.path.root == "dataset"))
    if not found and _forked_process_names_numpys_own(call):
        named.append((library_generators()["np.random"], "np.random", True))
    copied = []
    for generator, name, is_for_all in named:
        kind = kind_of(generator) or ""
        problem = _Wording(call).problem(kind, name, is_nested=not name.replace(".", "").isidentifier())
        copied.append(
            CopiedGenerator(generator, (id(generator), state_of(kind, generator).digest), is_for_all, problem)
        )
    return copied


def _spawns_one_child(code: CodeType) -> bool:
    """Every copy of a generator has the same next child, so `rng.spawn(1)` repeats where `rng.spawn(n)[i]` does not."""
    with contextlib.suppress(OSError):
        return "spawn" in code.co_names and ".spawn(1)" in inspect.getsource(code)
    return False


def _task_seeds(call: CheckedCall) -> bool:
    """Whether its code calls something that seeds. With the same seed in each task, it does in the kernel too."""
    names = {name for outer in call.found.codes for code in nested_code(outer) for name in code.co_names}
    data = {name for name in names & notebook().keys() if not callable(notebook()[name])}  # such as `seed = 0`
    return any(map(_seeds, names - data))


def _seeds(name: str) -> bool:
    """Whether a function or method of this name seeds a generator or sets its state.

    Libraries each have their own: `manual_seed`, `set_seed`, `seed_everything`.
    """
    return name in ("set_state", "setstate", "advance", "jumped", "reseed") or "seed" in name.split("_")


def _shape(visit: Visit) -> tuple[object, ...]:
    """The path without its indexes below the arguments. The generators in one list have the same."""
    steps = visit.path.downwards()
    return tuple(step.key for depth, step in enumerate(steps) if step.step != "item" or depth == 1)


def _is_copied(call: CheckedCall, visit: Visit) -> bool:
    """Whether workers start from the kernel's state. One that a spawned worker imports is seeded afresh there."""
    if any(visit.obj is each for each in library_generators().values()):
        return visit.way == "cloudpickle"  # as after `from numpy.random import rand`; otherwise it goes by name
    return visit.way != "imported" or call.is_forked


def _may_be_drawn_from(call: CheckedCall, visit: Visit) -> bool:
    """Whether the task's own code can get at it, and does not replace it first."""
    path, codes = visit.path, [code for code in call.found.codes if code.co_name != "__init__"]
    if path.step == "hidden":
        return path.parent is not None and (type(path.parent.obj) is MethodType or path.parent.step == "name")
    if path.step == "attribute":
        is_replaced = any(path.key in changes(code).attributes for code in codes)
        return path.key in call.found.names and not is_replaced and path.key not in call.pool.initializer.mentions
    assigned = call.pool.initializer.assigns.union(*(global_use(code).assigned for code in codes))
    return not (path.is_global and path.key in assigned)


def _forked_process_names_numpys_own(call: CheckedCall) -> bool:
    """Whether the call starts a forked `Process` whose code seems to draw from `np.random`.

    Such a process inherits that generator's state, and cannot look at it. Python's `random` reseeds itself.
    """
    if not (call.is_forked and call.route.call == "Process.start" and "np.random" in library_generators()):
        return False
    makes_its_own = not call.found.names.isdisjoint(("default_rng", "RandomState"))
    has_numpys = "numpy" in call.found.modules and "random" not in call.found.modules
    return "random" in call.found.names and has_numpys and not makes_its_own


class _Wording:
    """Words the problem for one call. Its help shows the user's own call, with a generator or a seed for each task."""

    def __init__(self, call: CheckedCall) -> None:
        first = call.found.functions[0]
        self.task, self.path = call.namer.name(first.obj), call.namer.parts(first.path)
        self.library, self.sites = call.route.call, call.sites

    def problem(self, kind: str, name: str, *, is_nested: bool) -> Problem:
        """`name` is that of the generator; or, if it `is_nested`, of what holds it."""
        source = f"a generator inside `{name}`" if is_nested else f"`{name}`"
        message = f"`{self.task}` draws from {source}, and workers repeat each other's random numbers"
        notes = [f"every worker draws from its own copy of `{name}`, and all the copies start alike"]
        if name in library_generators():
            notes.append("a library draws from it whenever it is given no generator or `random_state` of its own")
        return Problem("NB310", (name,), message, [*self.path, name], tuple(notes), self._help(kind, name, is_nested))

    def _help(self, kind: str, name: str, is_nested: bool) -> str:
        if self.library == "DataLoader":
            return "in `worker_init_fn`, make the generator again from `torch.utils.data.get_worker_info().seed`"
        if kind == "Generator" and name.isidentifier() and not is_nested:
            call = self._call(name, f"{name}.spawn(len({{}}))")
            return f"give each task its own: have `{self.task}` take `{name}` as an argument, and call it as{call}"
        if is_nested:
            first = f"have it make its own `{name}` from that"
        elif kind == "Generator":
            first = f"begin it with `{name} = np.random.default_rng(seed)`"
        elif kind == "torch":
            first = f"begin it with `{name.removesuffix('.default_generator')}.manual_seed(seed)`"
        else:
            first = f"begin it with `{name}.seed(seed)`"
        call = self._call("seed", "range(len({}))")
        return (
            f"give each task a seed of its own: have `{self.task}` take `seed` as an argument, {first}, "
            f"and call it as{call}with other seeds for each further call"
        )

    def _call(self, parameter: str, one_for_each: str) -> str:
        """A block of code: the user's call, rewritten so that each task gets its own value of `parameter`.

            pool.map(draw, items)     becomes     pool.starmap(draw, zip(items, rng.spawn(len(items))))

        It can rewrite a `map` and a `Parallel(...)(... for ...)`. If the user's call is neither, an example is used.
        `one_for_each` makes the parameter's values, once the items are put in its braces.
        """
        name = self.task if self.task.isidentifier() and self.task != "lambda" else "task"
        if self.library == "joblib.Parallel":
            example = f"Parallel(n_jobs=-1)(delayed({name})(item) for item in items)"
        elif self.library.endswith((".submit", ".apply_async", ".start")):
            streams = one_for_each.format("items")
            return code_block([f"for item, {parameter} in zip(items, {streams}):", f"    ...  # pass both to {name}"])
        else:
            example = f"pool.map({name}, items)"
        for node in [*calls_at(self.sites), ast.parse(example, mode="eval").body]:
            match node:
                case ast.Call(ast.Attribute(pool, "map" | "imap" | "imap_unordered"), [task, items]):
                    pool_, task_, items_ = map(ast.unparse, (pool, task, items))
                    both = f"{items_}, {one_for_each.format(items_)}"
                    is_pool = self.library.startswith("Pool.")
                    return code_block(
                        [f"{pool_}.starmap({task_}, zip({both}))" if is_pool else f"{pool_}.map({task_}, {both})"]
                    )
                case ast.Call(parallel, [ast.GeneratorExp(ast.Call(delayed, args, keywords), [loop])]) if not loop.ifs:
                    given = [ast.unparse(each) for each in (*args, *keywords)]
                    if not any(each.rpartition("=")[2] == parameter for each in given):
                        given.append(f"{parameter}={parameter}")
                    items_ = ast.unparse(loop.iter)
                    each = f"{ast.unparse(loop.target)}, {parameter} in zip({items_}, {one_for_each.format(items_)})"
                    return code_block(
                        [f"{ast.unparse(parallel)}({ast.unparse(delayed)}({', '.join(given)}) for {each})"]
                    )
        raise AssertionError("the example has one of those forms")
