"""NB310: workers repeat each other's random numbers.

## What it does
Finds tasks that draw from a generator of which several hold a copy, in two ways.

- `ObservedDraws`: a worker has looked at its first task (see `../look.py`), and a generator moved. That may be a
  global, part of one at any depth, or a library's own, such as `np.random`.
- `copied_generators`: the kernel sees that two tasks take the same generator along. This is for arguments, and for the
  globals of tasks at which no worker can look.

## Why is this bad?
Each copy gives the same numbers, so a simulation has far fewer samples than it seems to, and nothing fails.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple

from nbsafe.definitions.source.bytecode import global_use, nested_code
from nbsafe.definitions.source.effects import changes
from nbsafe.diagnostics.wording import code_block
from nbsafe.guard import generators
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.locating import CallSite, calls_at
from nbsafe.guard.look import GeneratorMove, generators_of
from nbsafe.guard.objects import notebook
from nbsafe.guard.walk.findings import INITIALIZERS, Visit
from nbsafe.libraries import pool_sizes

_SEEDS_OF_SVM = 200  # words: scikit-learn's SVMs draw a seed at every fit, and most never use it
_LIBRARY_NOTE = "a library draws from it whenever it is given no generator or `random_state` of its own"


class ObservedDraws:
    """Judges the generators that workers have seen one function's tasks move."""

    def __init__(self, call: CheckedCall) -> None:
        first = call.found.functions[0]
        self._task, self._path = call.namer.name(first.obj), call.namer.parts(first.path)
        self._advice = _Advice(call.route.call, call.sites, self._task)
        self._can_repeat = _has_copies(call) and not _task_seeds(call)
        self._is_dask = call.route.pickler == "dask"
        self._least = _SEEDS_OF_SVM if any(name.startswith("sklearn.svm") for name in call.found.modules) else 0
        self._spellings = _spellings_by_global(call)
        self._moves: dict[int, GeneratorMove] = {}  # by the state that each started from
        self._repeated: list[GeneratorMove] = []  # not yet reported

    def add(self, moves: list[GeneratorMove]) -> None:
        """Takes what one task moved."""
        for move in moves:
            if move.words_drawn is not None and move.words_drawn < self._least:
                continue
            if self._is_dask and move.name == "random":  # a worker's event loop draws from it all the time
                continue
            other = self._moves.setdefault(move.start, move)
            if other is move:
                is_repeat = move.words_drawn is not None and _is_as_in_kernel(move)
            else:  # from one state; if either may have been seeded since, they must have ended alike too
                is_repeat = other.end == move.end or None not in (other.words_drawn, move.words_drawn)
            if is_repeat and self._can_repeat:
                self._repeated.append(move)

    def problems(self, tasks_sent: int) -> list[Problem]:
        if tasks_sent < 2:
            return []
        repeated, self._repeated = self._repeated, []
        return [self._problem(move) for move in repeated]

    def _problem(self, move: GeneratorMove) -> Problem:
        spelling = self._spellings.get(move.name) if move.is_nested else move.name
        source = f"`{spelling}`" if spelling else f"a generator inside `{move.name}`"
        message = f"`{self._task}` draws from {source}, and workers repeat each other's random numbers"
        notes = [f"every worker draws from its own copy of `{move.name}`, and all the copies start alike"]
        notes += [_LIBRARY_NOTE] if move.name in generators.library_generators() else []
        advice = self._advice.text(move.kind, spelling, move.name)
        return Problem("NB310", (move.name,), message, [*self._path, spelling or move.name], tuple(notes), advice)


def _spellings_by_global(call: CheckedCall) -> dict[str, str]:
    """As in `{"walker": "walker.rng"}`, for each global in which the walk has met just one generator."""
    found: dict[str, list[str | None]] = {}
    for kind, visit in _generators(call):
        if kind != "SeedSequence" and (variable := visit.path.nearest_global()):
            found.setdefault(str(variable.key), []).append(_spelling(call, visit))
    return {name: only for name, (only, *others) in found.items() if only and not others}


def _is_as_in_kernel(move: GeneratorMove) -> bool:
    """Whether the worker began with the kernel's state, and so every other worker does too.

    It is no proof for a global that holds several generators, since each task may pick its own: `streams[i].random()`.
    """
    held = [each for each in generators_of([notebook()], (move.name,)) if each.name == move.name]
    return [each.state.digest for each in held] == [move.start]


def _has_copies(call: CheckedCall) -> bool:
    """One worker of multiprocessing has one copy of a global. joblib and Dask give each task its own."""
    return pool_sizes.of(call.route.pool) != 1 or call.route.pickler in ("cloudpickle", "dask")


class CopiedGenerator(NamedTuple):
    generator: Any
    state: int  # a digest
    is_for_all: bool  # every task of the call has it; otherwise the next task may have been given another
    problem: Problem


def copied_generators(call: CheckedCall, *, with_globals: bool) -> list[CopiedGenerator]:
    """The generators that the first task takes along, unless its code seeds them or picks one of several."""
    is_seeded = _task_seeds(call) or any(map(_seeds, call.pool.initializer.mentions))
    if not call.found.functions or is_seeded or "spawn" in call.found.names:
        return []
    found = [(kind, visit) for kind, visit in _generators(call) if kind != "SeedSequence"]
    shapes = Counter(_shape(visit) for _, visit in found)
    copied = []
    for kind, visit in found:
        in_global = visit.path.nearest_global() is not None or visit.way == "imported"
        if shapes[_shape(visit)] > 1 or (in_global and not (with_globals and _has_copies(call))):
            continue
        if _is_copied(call, visit) and _may_be_drawn_from(call, visit):
            is_for_all = in_global or visit.path.root == "dataset"
            spelling = _spelling(call, visit)
            copied.append(_copied(call, kind, visit.obj, spelling, call.namer.parts(visit.path), is_for_all))
    return [*copied, *_numpys_own_in_a_process(call)]


def _generators(call: CheckedCall) -> Iterator[tuple[str, Visit]]:
    classes = generators.generator_classes()
    kinds = {id(type(visit.obj)): visit.obj for visit in call.found.instances}
    by_class = {key: generators.kind_of(example, classes) for key, example in kinds.items()}
    for visit in call.found.instances:
        if (kind := by_class[id(type(visit.obj))]) and visit.path.root not in INITIALIZERS:
            yield kind, visit


def _task_seeds(call: CheckedCall) -> bool:
    """Whether its code calls something that seeds. With the same seed in each task, it does in the kernel too."""
    names = {name for outer in call.found.codes for code in nested_code(outer) for name in code.co_names}
    data = {name for name in names & notebook().keys() if not callable(notebook()[name])}  # such as `seed = 0`
    return any(map(_seeds, names - data))


def _seeds(name: str) -> bool:
    """For a function or method. Libraries each have their own: `manual_seed`, `set_seed`, `seed_everything`."""
    return name in ("set_state", "setstate", "advance", "jumped", "reseed") or "seed" in name.split("_")


def _shape(visit: Visit) -> tuple[object, ...]:
    """The path without its indexes below the arguments. The generators in one list have the same."""
    steps = visit.path.downwards()
    return tuple(step.key for depth, step in enumerate(steps) if step.step != "item" or depth == 1)


def _is_copied(call: CheckedCall, visit: Visit) -> bool:
    if any(visit.obj is each for each in generators.library_generators().values()):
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


def _numpys_own_in_a_process(call: CheckedCall) -> list[CopiedGenerator]:
    """A forked `Process` inherits the state of `np.random`, and cannot look at it. Python's `random` reseeds itself."""
    generator = generators.library_generators().get("np.random")
    if generator is None or not (call.is_forked and call.route.call == "Process.start"):
        return []
    names, packages = call.found.names, {module.partition(".")[0] for module in call.found.modules}
    if (
        "random" not in names
        or "numpy" not in packages
        or "random" in packages
        or names & {"default_rng", "RandomState"}
    ):
        return []
    if any(True for _ in _generators(call)):  # then `.random()` is most likely that one's method
        return []
    path = [*call.namer.parts(call.found.functions[0].path), "np.random"]
    return [_copied(call, "RandomState", generator, "np.random", path, True)]


def _spelling(call: CheckedCall, visit: Visit) -> str | None:
    """An expression for the generator, such as `rng` or `walker.rng`. None if it is a library's private business."""
    words = call.namer.parts(visit.path)[-1]
    is_plain = visit.path.step != "hidden" and all(part.isidentifier() and part[0] != "_" for part in words.split("."))
    return words if is_plain else None


def _copied(
    call: CheckedCall, kind: str, generator: object, spelling: str | None, path: list[str], is_for_all: bool
) -> CopiedGenerator:
    task, name = call.namer.name(call.found.functions[0].obj), spelling or path[-1]
    message = f"`{task}` draws from `{name}`, and workers repeat each other's random numbers"
    who = "worker" if is_for_all else "task"
    note = f"every {who} draws from its own copy of `{name}`, and all the copies start alike"
    advice = _Advice(call.route.call, call.sites, task).text(kind, spelling, name)
    problem = Problem("NB310", (name,), message, path, (note,), advice)
    return CopiedGenerator(generator, generators.state_of(kind, generator).digest, is_for_all, problem)


class _Advice(NamedTuple):
    """Shows the user's own call, changed so that each task gets a generator or a seed of its own."""

    library: str
    sites: Sequence[CallSite]
    task: str

    def text(self, kind: str, spelling: str | None, holder: str) -> str:
        if self.library == "DataLoader":
            return "in `worker_init_fn`, make the generator again from `torch.utils.data.get_worker_info().seed`"
        if kind in ("Generator", "SeedSequence") and spelling and spelling.isidentifier():
            call = self._call(spelling, f"{spelling}.spawn(len({{}}))")
            return f"give each task its own: have `{self.task}` take `{spelling}` as an argument, and call it as{call}"
        if spelling is None or kind == "SeedSequence":
            first = f"have it make its own `{holder}` from that"
        elif kind == "Generator":
            first = f"begin it with `{spelling} = np.random.default_rng(seed)`"
        elif kind == "torch":
            first = f"begin it with `{spelling.removesuffix('.default_generator')}.manual_seed(seed)`"
        else:
            first = f"begin it with `{spelling}.seed(seed)`"
        call = self._call("seed", "range(len({}))")
        return (
            f"give each task a seed of its own: have `{self.task}` take `seed` as an argument, {first}, "
            f"and call it as{call}with other seeds for each further call"
        )

    def _call(self, parameter: str, one_for_each: str) -> str:
        """`one_for_each` makes the parameter's values, once the items are put in its braces."""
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
