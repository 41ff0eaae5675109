"""NB311: workers were forked after a library had started threads.

## What it does
Finds a task that uses polars, JAX or GNU OpenMP in workers that were forked while that library's threads were running.
numba's parallel functions count too, when numba runs them on OpenMP.

## Why is this bad?
The worker's copy of the library hands its work to threads that do not exist there, and waits for ever. Not every
operation uses the threads, so the call goes on.
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import attributes, is_users_own, own_name
from nbsafe.guard.walk.paths import ObjectPath
from nbsafe.guard.workers.threads import KernelThreads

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


def check(call: CheckedCall) -> Iterator[Problem]:
    uses = _libraries_with_threads(call) if call.is_forked else {}
    if not uses:
        return
    # The newest workers are the likeliest to have been forked after the threads started. If none is running, they are
    # about to be forked from the kernel as it is.
    newest = call.pool.groups[-1].at_fork if call.pool.oldest() else None
    threads = newest.threads if newest else KernelThreads.now()
    for package, path in uses.items():
        if package == "polars":
            had_started = threads.polars_had_started()
        elif package == "jax":
            had_started = threads.jax_had_started
        elif package == "numba":
            had_started = threads.numba_had_started_openmp
        else:  # with one thread, OpenMP waits for no others; and a `DataLoader` sees to that itself
            has_limit = not _THREAD_LIMITS.isdisjoint(call.found.names | call.pool.initializer.mentions)
            had_started = not has_limit and call.route.call != "DataLoader" and threads.openmp_had_started(package)
        if had_started:
            yield _may_hang(call, package, path)


def _libraries_with_threads(call: CheckedCall) -> dict[str, ObjectPath]:
    """The packages that the task uses and that may have threads, each with the path to its first use."""
    uses: dict[str, ObjectPath] = {}
    for module, path in call.found.modules.items():
        package = module.partition(".")[0].replace("jaxlib", "jax")
        if package in ("polars", "jax") or f"{module}.".startswith(_OPENMP_USERS):
            uses.setdefault(package, path)
    for visit in call.found.compiled:
        # Only `target="parallel"` makes a real NumPy ufunc. The others are numba's own classes.
        if type(visit.obj).__name__ == "ufunc" or attributes(visit.obj).get("targetoptions", {}).get("parallel"):
            uses.setdefault("numba", visit.path)
    return uses


def _may_hang(call: CheckedCall, package: str, path: ObjectPath) -> Problem:
    library = "JAX" if package == "jax" else package
    user = next((each.obj for each in path.upwards() if own_name(each.obj) and is_users_own(each.obj)), None)
    subject = f"`{call.namer.name(user)}`" if user is not None else "the task"
    whose = library if package in ("polars", "jax") else f"{library}'s OpenMP"
    note = f"{whose} had started threads before the fork; workers lack them, and {library} may wait for them for ever"
    if call.route.call == "DataLoader":
        advice = 'give the DataLoader `multiprocessing_context="spawn"`'
    elif call.route.call.startswith("joblib") and call.route.pickler != "dask":
        advice = 'use joblib\'s default backend, "loky"'
    else:
        advice = 'start the workers from `multiprocessing.get_context("spawn")`'
    advice += "" if call.found.has_portable else ", and define the task in a `%%portable` cell"
    message = f"{subject} uses {library}, and may hang in forked workers"
    return Problem("NB311", (library,), message, call.path_to_module(path, package), (note,), advice)
