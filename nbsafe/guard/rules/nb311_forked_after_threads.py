"""NB311: workers were forked after a library had started threads.

## What it does
Finds a task that uses polars, JAX or GNU OpenMP in workers that were forked while that library's threads were running.
numba's parallel functions count too, when numba runs them on OpenMP.

## Why is this bad?
The worker's copy of the library hands its work to threads that do not exist there, and waits for ever. Not every
operation uses the threads, so the call goes on.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbsafe.definitions.parts import own_variables
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import is_users_own, name_of, own_name
from nbsafe.guard.walk.paths import Visit
from nbsafe.guard.workers.threads import KernelThreads

_OWN_THREADS = re.compile(r"(polars|jax)(lib)?\b")
_OPENMP_USERS = re.compile(
    r"(torch|lightgbm|xgboost|faiss)\b|sklearn\.(cluster\._(kmeans|bisect)|ensemble\._hist_gradient|manifold\._t_sne)"
)
_THREAD_LIMITS = frozenset({"set_num_threads", "omp_set_num_threads", "threadpool_limits"})


def check(call: CheckedCall) -> Iterator[Problem]:
    """Reports each library that the task uses, if its threads were running at the fork.

    The newest workers are the likeliest to have been forked after the threads started. If none is running, they are
    about to be forked from the kernel as it is.
    """
    for package, visit in _libraries_with_threads(call).items():
        newest = groups[-1].at_fork if (groups := call.pool.groups) else None
        if not (newest.threads if newest else KernelThreads()).had_started(package):
            continue
        users = [f"`{name_of(each.obj)}`" for each in visit.upwards() if own_name(each.obj) and is_users_own(each.obj)]
        message = f"{users[0] if users else 'the task'} uses {package}, and may hang in forked workers"
        note = f"{package} had started threads before the fork; workers lack them, and it may wait for them for ever"
        advice = 'start the workers from `multiprocessing.get_context("spawn")`'
        if call.route.call == "DataLoader":
            advice = 'give the DataLoader `multiprocessing_context="spawn"`'
        elif call.uses_joblibs_workers:
            advice = 'use joblib\'s default backend, "loky"'
        advice += "" if call.found.has_portable else ", and define the task in a `%%portable` cell"
        yield Problem("NB311", message, visit.words(package), [note], advice)


def _libraries_with_threads(call: CheckedCall) -> dict[str, Visit]:
    """The packages that the task uses and that may have threads, each with its first use.

    With one thread, OpenMP waits for no others. So it does not count if the task or its initializer sets a limit, or in
    a `DataLoader`, which sees to that itself.
    """
    has_limit = _THREAD_LIMITS & (call.found.names | call.pool.initializer.mentions) or call.route.call == "DataLoader"
    uses: dict[str, Visit] = {}
    for module, visit in call.found.modules.items():
        if _OWN_THREADS.match(module) or (_OPENMP_USERS.match(module) and not has_limit):
            uses.setdefault(module.partition(".")[0].replace("jaxlib", "jax"), visit)
    for visit in call.found.compiled:
        # Only `target="parallel"` makes a real NumPy ufunc. The others are numba's own classes.
        if type(visit.obj).__name__ == "ufunc" or own_variables(visit.obj).get("targetoptions", {}).get("parallel"):
            uses.setdefault("numba", visit)
    return uses
