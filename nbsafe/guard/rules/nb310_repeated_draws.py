"""NB310: workers repeat each other's random numbers.

## What it does
Finds tasks that draw from a generator of which several workers hold a copy: a global, an attribute of the object that
every task shares, or the state of `np.random` that a fork inherited. Tasks that seed themselves are left alone.

## Why is this bad?
Each copy gives the same numbers, so a simulation has far fewer samples than it seems to, and nothing fails.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator

from nbsafe.analysis.bytecode import chains_of, global_use
from nbsafe.guard.case import Case
from nbsafe.guard.objects import is_notebook_function
from nbsafe.guard.rules.problem import Problem
from nbsafe.guard.walk.draws import Draw, draws_in, is_numpys_own, is_pythons_own, reseeds, state_of
from nbsafe.runtime.state import ProcessState
from nbsafe.senders import pool_sizes

# Each of these sends one task, so it takes a second call to repeat anything.
_SINGLE_TASKS = (".submit", ".apply_async", ".start")
# The tasks of these share their function, and so the object that it is a method of.
_SHARE_THEIR_TASK = ("map", "DataLoader")
_SEED_NUMPY_THEMSELVES = ("DataLoader", "dask.", "Client.", "pm.", "pymc.")


class _SingleTasks(ProcessState):
    """The states that the single tasks of the running cell have been given."""

    def __init__(self) -> None:
        self._cell: weakref.ref[object] | None = None
        self._given: set[Hashable] = set()

    def is_repeat(self, case: Case, draw: Draw) -> bool:
        cell, key = case.sources.current, (draw.function.__code__, id(draw.generator), state_of(draw.generator))
        if cell is None:
            return False
        if self._cell is None or self._cell() is not cell:
            self._cell, self._given = weakref.ref(cell), set()
        was_given = key in self._given
        self._given.add(key)
        return was_given


def check(case: Case) -> Iterator[Problem]:
    draws = {id(draw.generator): draw for draw in list(draws_in(case.survey))[::-1] if _has_copies(case, draw)}
    if not draws or _seeds_itself(case):
        return
    assigned = case.pool.initializer_assigns.union(
        *(global_use(function.__code__).assigned for function, _ in case.survey.functions)
    )
    for draw in draws.values():
        is_replaced = draw.holder.key in assigned or _assigns_attribute(case, draw)
        if not is_replaced and (
            not case.route.call.endswith(_SINGLE_TASKS) or _SingleTasks.here().is_repeat(case, draw)
        ):
            yield _repeats(case, draw)


def _has_copies(case: Case, draw: Draw) -> bool:
    route = case.route
    is_sent_with_each_task = draw.means == "cloudpickle" or (draw.is_on_task and not route.starts_process)
    if draw.is_on_task and not (route.call.endswith(_SHARE_THEIR_TASK) and draw.trail.root in ("task", "dataset")):
        return False
    if pool_sizes.of(route.pool) == 1 and not is_sent_with_each_task:
        return False
    is_librarys = is_numpys_own(draw.generator) or is_pythons_own(draw.generator)
    if draw.means == "cloudpickle":
        return True
    if draw.means != "imported" and not is_librarys:
        return draw.means != "dill" or route.start_method == "fork"
    if route.start_method != "fork" or is_pythons_own(draw.generator):  # Python seeds that again at a fork
        return False
    if is_librarys and (route.call.startswith(_SEED_NUMPY_THEMSELVES) or route.pickler == "dask"):
        return False
    workers = case.pool.newest()
    home = "numpy.random" if is_librarys else draw.module
    return workers is None or home in workers.imported  # or else each worker imports it, and seeds it, for itself


def _seeds_itself(case: Case) -> bool:
    """The task, or what runs as a worker starts, calls something that moves a generator."""
    chains = (chain for function, _ in case.survey.functions for chain in chains_of(function.__code__))
    used = {name for chain in chains for name in chain.path[0 if chain.is_global else 1 :] if not name.isupper()}
    return any(map(reseeds, used | case.pool.initializer_mentions))


def _assigns_attribute(case: Case, draw: Draw) -> bool:
    """As `worker_init_fn` does in `dataset.rng = default_rng(...)`. A constructor runs in the kernel."""
    owner, _, attribute = draw.name.rpartition(".")
    codes = (function.__code__ for function, _ in case.survey.functions if function.__name__ != "__init__")
    is_assigned = any(attribute in global_use(code).attributes_assigned for code in codes)
    return bool(owner) and (is_assigned or attribute in case.pool.initializer_mentions)


def _repeats(case: Case, draw: Draw) -> Problem:
    reader = case.namer.name(draw.function)
    message = f"`{reader}` draws from `{draw.name}`, and workers will repeat each other's random numbers"
    if is_numpys_own(draw.generator) and draw.means != "cloudpickle":
        note = "every forked worker starts from the kernel's state of NumPy's global generator"
    else:
        note = f"every worker draws from its own copy of `{draw.name}`, and all the copies start alike"
    streams = "rng.spawn(n)"
    if hasattr(draw.generator, "bit_generator") and is_notebook_function(draw.function) and not draw.is_on_task:
        streams = f"{draw.name}.spawn(n)"
    else:
        streams = f"rng = np.random.default_rng(); {streams}"
    advice = f"make a generator for each of the `n` tasks with `{streams}`, and pass each task its own as an argument"
    if case.route.call == "DataLoader":
        advice = "in `worker_init_fn`, make the generator again from `torch.utils.data.get_worker_info().seed`"
    return Problem("NB310", (id(draw.generator),), message, [*case.namer.parts(draw.trail), draw.name], (note,), advice)
