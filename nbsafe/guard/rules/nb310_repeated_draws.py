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
import re
from collections import Counter
from types import CodeType, MethodType
from typing import Any, NamedTuple

from nbsafe.definitions.source.bytecode import nested_code
from nbsafe.definitions.source.effects import changes
from nbsafe.diagnostics.wording import code_block
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import class_attribute, name_of, notebook
from nbsafe.guard.walk.paths import INITIALIZERS, Visit
from nbsafe.guard.workers import generators
from nbsafe.guard.workers.generators import LIBRARIES_OWN, GeneratorMove, NamedGenerator, state_of


class ObservedDraws:
    """Judges the generators that workers have seen one function's tasks move. Any thread may call it."""

    def __init__(self, call: CheckedCall) -> None:
        self._wording = _Wording(call)
        self._can_repeat = _has_copies(call) and not _task_seeds(call)
        # scikit-learn's SVMs draw a seed at every fit, and most never use it. Dask's event loop draws all the time.
        uses_svm = any(name.startswith("sklearn.svm") for name in call.found.modules)
        self._ignored = {"np.random"} if uses_svm and "random" not in call.found.names else set()
        self._ignored |= {"random"} if call.route.pickler == "dask" else set()
        self._moves: dict[int, GeneratorMove] = {}  # by the state that each started from
        self.repeats: list[Problem] = []

    def judge(self, moves: list[GeneratorMove]) -> None:
        """Takes what one task moved, and adds to `repeats`.

        Numbers are repeated if a task drew from the state that the kernel has, or if two tasks drew from one state. The
        former is no proof for a global that holds several generators: each task may pick its own, as in `streams[i]`.
        """
        for move in moves:
            other = self._moves.setdefault(move.start, move)
            if other is move:
                held = [each for each in generators.generators_in([notebook()], [move.name]) if each.name == move.name]
                is_repeat = move.is_drawn and [state_of(each.generator).digest for each in held] == [move.start]
            else:  # two tasks left one state; if either may have been seeded, they must have ended alike too
                is_repeat = other.end == move.end or (other.is_drawn and move.is_drawn)
            if is_repeat and self._can_repeat and move.name not in self._ignored:
                self.repeats.append(self._wording.problem(move.name, move.seeder))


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
    found, copied = call.found, []
    ids = set(map(id, generators.only_generators(visit.obj for visit in found.instances)))
    visits = [visit for visit in found.instances if id(visit.obj) in ids and visit.root not in INITIALIZERS]
    visits = visits or _numpys_own_in_forked_process(call)
    if not visits or _task_seeds(call) or any(map(_seeds, call.pool.initializer.mentions)):
        return []
    if "spawn" in found.names:
        # Every copy has the same next child, so `rng.spawn(1)` repeats where `rng.spawn(n)[i]` does not. Spawning does
        # not move a generator, so no worker sees it.
        if not any(map(_spawns_one_child, found.codes)):
            return []
        with_globals = True
    shapes = Counter(map(_shape, visits))
    for visit in visits:
        in_global = visit.nearest_global() is not None or visit.way == "imported"
        is_judged_here = not in_global or (with_globals and _has_copies(call))
        if is_judged_here and shapes[_shape(visit)] == 1 and _may_be_drawn_from(call, visit):
            name = visit.words()[-1]
            seeder = NamedGenerator(visit.obj, name, is_nested=not name.replace(".", "").isidentifier()).seeder
            problem = _Wording(call).problem(name, seeder)
            key, is_for_all = (id(visit.obj), state_of(visit.obj).digest), in_global or visit.root == "dataset"
            copied.append(CopiedGenerator(visit.obj, key, is_for_all, problem))
    return copied


def _spawns_one_child(code: CodeType) -> bool:
    with contextlib.suppress(OSError):  # it has no source, as in a `%%time` cell
        return "spawn" in code.co_names and ".spawn(1)" in inspect.getsource(code)
    return False


def _numpys_own_in_forked_process(call: CheckedCall) -> list[Visit]:
    """A visit to the generator behind `np.random`, if the call forks a `Process` whose code seems to draw from that.

    Such a process inherits that generator's state, and cannot look at it. Python's `random` reseeds itself.
    """
    found, generator = call.found, generators.imported(*LIBRARIES_OWN["np.random"])
    names_it = "random" in found.names and "numpy" in found.modules and "random" not in found.modules
    is_drawn = generator and names_it and found.names.isdisjoint(("default_rng", "RandomState"))
    return [Visit(generator, "np.random")] if is_drawn and call.is_forked and call.route.call == "Process.start" else []


def _has_copies(call: CheckedCall) -> bool:
    """Whether the tasks have several copies of a global. One worker has one, but joblib and Dask copy for each task."""
    return call.route.workers != 1 or call.route.copies_globals


def _task_seeds(call: CheckedCall) -> bool:
    """Whether its code calls something that seeds. With the same seed in each task, it does in the kernel too."""
    names = {name for outer in call.found.codes for code in nested_code(outer) for name in code.co_names}
    return any(_seeds(name) and (name not in notebook() or callable(notebook()[name])) for name in names)


def _seeds(name: str) -> bool:
    """Whether a function or method of this name seeds a generator or sets its state.

    Libraries each have their own: `manual_seed`, `set_seed`, `seed_everything`.
    """
    return name in ("set_state", "setstate", "advance", "jumped", "reseed") or "seed" in name.split("_")


def _shape(visit: Visit) -> tuple[object, ...]:
    """The path without its indexes below the arguments. The generators in one list have the same."""
    return tuple(
        each.key for each in visit.upwards() if each.step != "item" or (each.parent and not each.parent.parent)
    )


def _may_be_drawn_from(call: CheckedCall, visit: Visit) -> bool:
    """Whether workers start from the kernel's state of it, and the task's code gets at it without replacing it first.

    One that a spawned worker imports is seeded afresh there. A library's own goes by name, unless cloudpickle copies it
    along with a method, as after `from numpy.random import rand`.
    """
    is_librarys = any(visit.obj is generators.imported(*place) for place in LIBRARIES_OWN.values())
    if (is_librarys and visit.parent and visit.way != "cloudpickle") or (
        visit.way == "imported" and not call.is_forked
    ):
        return False
    if visit.step == "hidden":
        return visit.parent is not None and (type(visit.holder) is MethodType or visit.parent.step == "name")
    if visit.step == "attribute":
        is_replaced = any(
            visit.key in changes(code).attributes for code in call.found.codes if code.co_name != "__init__"
        )
        return visit.key in call.found.names - call.pool.initializer.mentions and not is_replaced
    return not (visit.is_global and visit.key in call.pool.initializer.assigns | call.found.assigned)


class _Wording:
    """Words the problem for one call. It keeps none of the user's objects, since workers answer after the check."""

    def __init__(self, call: CheckedCall) -> None:
        self.library, self.task, self.sites = call.route.call, name_of(call.found.functions[0].obj), call.sites
        if self.library == "DataLoader" and "dataset" in call.objects:  # its first function may be `__len__`
            self.task = type(call.objects["dataset"]).__name__
        self.readers = {read.key: name_of(read.holder) for read in call.found.reads}  # by global

    def problem(self, name: str, seeder: str) -> Problem:
        """`name` is that of the generator; or, if there is no `seeder` to call, of what holds it."""
        task, source = self.task, f"`{name}`" if seeder else f"a generator inside `{name}`"
        message = f"`{task}` draws from {source}, and workers repeat each other's random numbers"
        notes = [f"every worker draws from its own copy of `{name}`, and all the copies start alike"]
        if name in LIBRARIES_OWN:
            notes.append("a library draws from it whenever it is given no generator or `random_state` of its own")
        if self.library == "DataLoader":
            advice = "in `worker_init_fn`, make the generator again from `torch.utils.data.get_worker_info().seed`"
        elif seeder == "spawn" and name.isidentifier():
            call, reader = code_block(self._call_with(name, f"{name}.spawn")), self.readers.get(name, task)
            onward = "" if reader == task else f" and pass it on to `{reader}`"
            advice = f"give each task its own: have `{task}` take `{name}` as an argument{onward}, and call it as{call}"
        else:
            line = f"{name} = np.random.default_rng(seed)" if seeder == "spawn" else f"{name}.{seeder}(seed)"
            first = f"begin it with `{line}`" if seeder else f"have it make its own `{name}` from that"
            call = code_block(self._call_with("seed", "range"))
            advice = f"give each task a seed of its own: have `{task}` take `seed` as an argument, {first}, "
            advice += f"and call it as{call}with other seeds for each further call"
        return Problem("NB310", message, ["task", task, name], notes, advice, subjects=[name])

    def _call_with(self, parameter: str, make_values: str) -> list[str]:
        """The user's call, rewritten so that each item gets its own `parameter`. Failing that, an outline of one.

        pool.map(draw, items)     becomes     pool.starmap(draw, zip(items, rng.spawn(len(items))))
        """

        first: list[str] = []

        def with_values(items: ast.expr) -> str:
            text = ast.unparse(items)
            if not _has_length(items):
                first.append(f"all_items = list({text})")
                text = "all_items"
            return f"{text}, {make_values}(len({text}))"

        for site in self.sites:
            lines = site.statement()
            for node in (each for each in ast.walk(site.cell.tree) if getattr(each, "lineno", 0) in lines):
                match node:
                    case ast.Call(ast.Attribute(pool, "map" | "imap" | "imap_unordered"), [task, items]):
                        form = "{}.starmap({}, zip({}))" if self.library.startswith("Pool.") else "{}.map({}, {})"
                        line = form.format(ast.unparse(pool), ast.unparse(task), with_values(items))
                        return [*first, line]
                    case ast.Call(run, [ast.GeneratorExp(ast.Call(task, args, named), [over])]) if not over.ifs:
                        given = ", ".join([*map(ast.unparse, [*args, *named]), f"{parameter}={parameter}"])
                        loop = f"{ast.unparse(over.target)}, {parameter} in zip({with_values(over.iter)})"
                        if self.library == "joblib.Parallel" and not re.search(rf"\b{parameter}\b", ast.unparse(node)):
                            return [*first, f"{ast.unparse(run)}({ast.unparse(task)}({given}) for {loop})"]
        loop = f"for item, {parameter} in zip(items, {make_values}(len(items))):"
        return [loop, f"    ...  # pass both to {self.task}"]


def _has_length(items: ast.expr) -> bool:
    """False for `enumerate(...)`, `itertools.product(...)` and whatever else may be an iterator."""
    match items:
        case ast.Name(name):
            return not class_attribute(type(notebook().get(name)), "__next__")
        case ast.Call(function):
            return ast.unparse(function) in ("range", "list", "sorted")
    return not isinstance(items, ast.GeneratorExp)
