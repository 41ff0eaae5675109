"""NB311: workers were forked after a library had started threads.

## What it does
Finds a task that uses polars, JAX or GNU OpenMP in workers that were forked while that library's threads were running.

## Why is this bad?
The worker's copy of the library hands its work to threads that do not exist there, and waits for ever. Not every
operation uses the threads, so the call goes on.
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.guard.case import Case
from nbsafe.guard.objects import is_users_own, own_name
from nbsafe.guard.rules.problem import Problem
from nbsafe.guard.walk.trail import Trail
from nbsafe.guard.workers.threads import Threads, openmp_files_of

_LIBRARIES = {"polars": "polars", "jax": "JAX", "jaxlib": "JAX"}
_OPENMP_USERS = (
    "torch.",
    "lightgbm.",
    "xgboost.",
    "faiss.",
    "sklearn.cluster._kmeans.",
    "sklearn.cluster._bisect_k_means.",
    "sklearn.ensemble._hist_gradient_boosting.",
    "sklearn.manifold._t_sne.",
)
_THREAD_LIMITS = frozenset({"set_num_threads", "omp_set_num_threads", "threadpool_limits"})


def check(case: Case) -> Iterator[Problem]:
    if case.route.start_method != "fork":
        return
    uses: dict[str, tuple[str, Trail]] = {}
    for module, trail in case.survey.modules.items():
        package = module.partition(".")[0]
        if package in _LIBRARIES or f"{module}.".startswith(_OPENMP_USERS):
            uses.setdefault(_LIBRARIES.get(package, package), (package, trail))
    workers = case.pool.newest()
    for library, (package, trail) in uses.items():
        threads = workers.threads if workers else Threads.now()
        if threads is not None and _had_started(case, library, threads):
            yield _may_hang(case, library, package, trail)


def _had_started(case: Case, library: str, threads: Threads) -> bool:
    if library in _LIBRARIES.values():
        return threads.jax_had_started if library == "JAX" else threads.polars_had_started()
    # With one thread, OpenMP waits for no others. A `DataLoader` sees to that itself.
    has_limit = not _THREAD_LIMITS.isdisjoint(case.survey.names | case.pool.initializer_mentions)
    return not has_limit and case.route.call != "DataLoader" and threads.openmp_had_started(openmp_files_of(library))


def _may_hang(case: Case, library: str, package: str, trail: Trail) -> Problem:
    user = next((each.obj for each in trail.upwards() if own_name(each.obj) and is_users_own(each.obj)), None)
    subject = f"`{case.namer.name(user)}`" if user else "the task"
    whose = library if library in _LIBRARIES.values() else f"{library}'s OpenMP"
    note = f"{whose} had started threads before the fork; workers lack them, and {library} may wait for them for ever"
    if case.route.call == "DataLoader":
        advice = 'give the DataLoader `multiprocessing_context="spawn"`'
    elif case.route.call.startswith("joblib") and case.route.pickler != "dask":
        advice = 'use joblib\'s default backend, "loky"'
    else:
        advice = 'start the workers from `multiprocessing.get_context("spawn")`'
    advice += "" if case.survey.has_portable else ", and define the task in a `%%portable` cell"
    message = f"{subject} uses {library}, and may hang in forked workers"
    return Problem("NB311", (library,), message, case.path_to_module(trail, package), (note,), advice)
