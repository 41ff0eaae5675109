"""NB310: workers repeat each other's random numbers.

## What it does
Finds tasks that draw from a generator of which several hold a copy: a global, an argument that they share, or the state
of `np.random` that a fork inherited. What the code shows is said as the second task goes. For a draw inside a library,
or a seed that every worker sets alike, the workers look, and it is said once two have drawn from one state. Tasks that
seed themselves are left alone.

## Why is this bad?
Each copy gives the same numbers, so a simulation has far fewer samples than it seems to, and nothing fails.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Hashable

from nbsafe.definitions.source.bytecode import chains_of, global_use
from nbsafe.guard.case import Case
from nbsafe.guard.objects import is_notebook_function
from nbsafe.guard.rules.problem import Problem
from nbsafe.guard.walk.draws import Draw, draws_in, holds, is_numpys_own, is_pythons_own, reseeds
from nbsafe.hooks.state import ProcessState
from nbsafe.libraries import pool_sizes
from nbsafe.snapshot.sending import inspection
from nbsafe.tasks import watched
from nbsafe.tasks.generators import state_of
from nbsafe.tasks.watched import Address, Move, Order

# Each of these sends one task, so it takes a second call to repeat anything.
_SINGLE_TASKS = (".submit", ".apply_async", ".start")
# The tasks of these share their function, and so the object that it is a method of.
_SHARE_THEIR_TASK = ("map", "DataLoader")
_SEED_NUMPY_THEMSELVES = ("DataLoader", "dask.", "Client.", "pm.", "pymc.")
_LIBRARIES = {
    ("numpy.random.mtrand", "_rand"): "np.random",
    ("torch", "default_generator"): "torch.default_generator",
    ("random", "_inst"): "random",
}
_MOVES_KEPT = 256
_SEEDS_OF_SVM = 200  # words: scikit-learn's SVMs draw a seed at every fit, and most never use it
Report = Callable[[Problem], object]


class Follower:
    """Sees the first tasks of one call, for what the very first could not show."""

    def __init__(self, pending: list[tuple[object, Problem]], report: Report, size: int = 2) -> None:
        """Each pending problem needs a second task, which must take its generator along unless that is None."""
        self._pending, self._report, self._seen = pending, report, 0
        self.size = size
        self.order: Order | None = None

    def see(self, objects: list[object]) -> None:
        self._seen += 1
        for generator, problem in self._pending if self._seen == 2 else ():
            if generator is None or holds(objects, generator):
                self._report(problem)


class _SingleTasks(ProcessState):
    """What the latest single tasks of the running cell were given."""

    def __init__(self) -> None:
        self._cell: weakref.ref[object] | None = None
        self._given: dict[Hashable, tuple[object, bytes]] = {}

    def is_repeat(self, case: Case, draw: Draw) -> bool:
        cell, key, state = case.sources.current, (draw.function.__code__, draw.name), state_of(draw.generator).data
        if cell is None:
            return False
        if self._cell is None or self._cell() is not cell:
            self._cell, self._given = weakref.ref(cell), {}
        generator, earlier = self._given.get(key, (None, b""))
        self._given[key] = draw.generator, state
        return generator is draw.generator and earlier == state


def check(case: Case, later: Callable[[], Report], *, strict: bool) -> tuple[list[Problem], Follower | None]:
    """What is certain now, and what is to see the call's next tasks. With `strict`, a second task is assumed."""
    draws = list({id(draw.generator): draw for draw in list(draws_in(case.survey, case.objects))[::-1]}.values())
    repeated = [draw for draw in draws if _has_copies(case, draw) and not _is_replaced(case, draw)]
    addresses = _worth_watching(case, draws) if all(draw.is_on_task for draw in repeated) else {}
    if not (repeated or addresses) or any(map(reseeds, _names_used(case))):
        return [], None
    problems, pending = [], list[tuple[object, Problem]]()
    for draw in repeated:
        is_for_all = not draw.is_on_task or (
            case.route.call.endswith(_SHARE_THEIR_TASK) and draw.holder.root in ("task", "dataset")
        )
        if case.route.call.endswith(_SINGLE_TASKS):
            problems += [_repeats(case, draw)] if _SingleTasks.here().is_repeat(case, draw) else []
        elif is_for_all and (strict or not _shows_its_tasks(case)):
            problems.append(_repeats(case, draw))
        elif _shows_its_tasks(case):
            pending.append((None if is_for_all else draw.generator, _repeats(case, draw)))
    if not (pending or addresses):
        return problems, None
    report = later()
    follower = Follower(pending, report)
    if addresses:
        follower.order = watched.listen(_Comparison(case, addresses, report)), tuple(addresses)
        follower.size = 4 * (pool_sizes.of(case.route.pool) or os.cpu_count() or 2)  # the chunks of a `Pool.map`
    return problems, follower


def _shows_its_tasks(case: Case) -> bool:
    """Its adapter has the tasks in hand one by one, and so can use a `Follower`."""
    return case.route.takes_settings and "task" in case.objects


def _has_copies(case: Case, draw: Draw) -> bool:
    route = case.route
    is_sent_with_each_task = draw.means == "cloudpickle" or (draw.is_on_task and not route.starts_process)
    if not draw.is_copied or (pool_sizes.of(route.pool) == 1 and not is_sent_with_each_task):
        return False
    is_librarys = is_numpys_own(draw.generator) or is_pythons_own(draw.generator)
    if draw.means == "cloudpickle":
        return True
    if draw.means != "imported" and not is_librarys:
        return draw.means != "dill" or draw.is_on_task or route.start_method == "fork"
    if route.start_method != "fork" or is_pythons_own(draw.generator):  # Python seeds that again at a fork
        return False
    if is_librarys and (route.call.startswith(_SEED_NUMPY_THEMSELVES) or route.pickler == "dask"):
        return False
    workers = case.pool.newest()
    home = "numpy.random" if is_librarys else draw.module
    return workers is None or home in workers.imported  # or else each worker imports it, and seeds it, for itself


def _names_used(case: Case) -> set[str]:
    """The globals and attributes that the task's code may call."""
    chains = (chain for function, _ in case.survey.functions for chain in chains_of(function.__code__))
    return {name for chain in chains for name in chain.path[0 if chain.is_global else 1 :] if not name.isupper()}


def _is_replaced(case: Case, draw: Draw) -> bool:
    """Or seeded, in the worker, before the task draws from it."""
    functions = [function for function, _ in case.survey.functions]
    if draw.holder.root == "args":
        chains = (chain for function in functions for chain in chains_of(function.__code__))
        picks_a_child = any(chain.path[-1] == "spawn" and chain.number != 1 for chain in chains)  # `rng.spawn(n)[i]`
        return picks_a_child or _assigns_attribute(case, draw)
    assigned = case.pool.initializer_assigns.union(*(global_use(each.__code__).assigned for each in functions))
    is_seeded = any(map(reseeds, case.pool.initializer_mentions))
    return is_seeded or draw.holder.key in assigned or _assigns_attribute(case, draw)


def _assigns_attribute(case: Case, draw: Draw) -> bool:
    """As `worker_init_fn` does in `dataset.rng = default_rng(...)`. A constructor runs in the kernel."""
    owner, _, attribute = draw.name.rpartition(".")
    codes = (function.__code__ for function, _ in case.survey.functions if function.__name__ != "__init__")
    is_assigned = any(attribute in global_use(code).attributes_assigned for code in codes)
    return bool(owner) and (is_assigned or attribute in case.pool.initializer_mentions)


def _worth_watching(case: Case, draws: list[Draw]) -> dict[Address, str]:
    """The generators that might start alike in the workers, each with its name."""
    route, pool = case.route, case.pool
    is_forked = route.start_method == "fork"
    if route.pickler == "dask":
        can_look = case.settings_follow
    else:
        can_look = _shows_its_tasks(case) and (is_forked or case.survey.has_portable)
    if not (can_look and case.survey.functions) or pool_sizes.of(route.pool) == 1:
        return {}
    may_be_seeded = pool.has_initializer or bool(case.survey.has_portable and inspection.setup_sources())
    is_inherited = is_forked and not sys.modules.keys().isdisjoint(("numpy.random", "torch"))
    found = dict(_LIBRARIES) if may_be_seeded or is_inherited else {}
    found.update({("", name): name for name in pool.initializer_assigns & case.survey.names})
    for draw in draws:
        if not (draw.is_on_task or is_numpys_own(draw.generator) or is_pythons_own(draw.generator)):
            home = "" if is_notebook_function(draw.function) else str(draw.function.__globals__.get("__name__"))
            found[home, draw.name] = draw.name
    return found


class _Comparison:
    """Hears what one call's tasks moved. It outlives the call, and so holds none of the user's objects."""

    def __init__(self, case: Case, names: dict[Address, str], report: Report) -> None:
        function, visit = case.survey.functions[0]
        self._task, self._path = case.namer.name(function), case.namer.parts(visit.trail)
        self._names, self._report, self._earlier = names, report, case.pool.moves
        self._is_forked = case.route.start_method == "fork"
        self._least = _SEEDS_OF_SVM if any(name.startswith("sklearn.svm") for name in case.survey.modules) else 0

    def __call__(self, move: Move) -> None:
        if move.distance is not None and move.distance < self._least:
            return
        if len(self._earlier) > _MOVES_KEPT:
            self._earlier.clear()
        other = self._earlier.setdefault((move.address, move.start), move)
        may_be_seeded = other.end != move.end and None in (other.distance, move.distance)
        if other.process == move.process or may_be_seeded:
            return
        name = self._names[move.address]
        message = f"`{self._task}` draws from `{name}`, and workers have repeated each other's random numbers"
        cause = "was forked with the kernel's state, or " if self._is_forked else ""
        notes = [f"two workers drew from one state: each {cause}set the same seed as it started"]
        advice = _advice("rng = np.random.default_rng(); rng")
        if move.address in _LIBRARIES:
            notes.append("a library draws from it whenever it is given no generator or `random_state` of its own")
        if move.address[0] == "torch":
            advice = "pass each task a seed of its own, and begin the task with `torch.manual_seed(seed)`"
        self._report(Problem("NB310", (name,), message, [*self._path, name], tuple(notes), advice))


def _advice(generator: str) -> str:
    streams = f"{generator}.spawn(n)"
    return f"make a generator for each of the `n` tasks with `{streams}`, and pass each task its own as an argument"


def _repeats(case: Case, draw: Draw) -> Problem:
    reader = case.namer.name(draw.function)
    message = f"`{reader}` draws from `{draw.name}`, and workers will repeat each other's random numbers"
    if is_numpys_own(draw.generator) and draw.means != "cloudpickle":
        note = "every forked worker starts from the kernel's state of NumPy's global generator"
    elif draw.holder.root == "args":
        note = f"the tasks are given one generator as `{draw.name}`; each gets a copy, and all the copies start alike"
    else:
        note = f"every worker draws from its own copy of `{draw.name}`, and all the copies start alike"
    variable = case.namer.variable(draw.generator) if draw.is_on_task else draw.name
    can_spawn = variable and hasattr(draw.generator, "bit_generator") and is_notebook_function(draw.function)
    advice = _advice(str(variable) if can_spawn else "rng = np.random.default_rng(); rng")
    if case.route.call == "DataLoader":
        advice = "in `worker_init_fn`, make the generator again from `torch.utils.data.get_worker_info().seed`"
    return Problem("NB310", (id(draw.generator),), message, [*case.namer.parts(draw.trail), draw.name], (note,), advice)
