import contextlib
import functools
import importlib.util
import multiprocessing

import pytest

from tests.kernel import kernels_in

POOL = """
import multiprocessing
pool = multiprocessing.get_context({0!r}).Pool(2)
def start(function, *args):
    return pool.apply_async(function, args).get
def each(function, items):
    return pool.map(function, items, chunksize=3)
"""
EXECUTOR = """
import concurrent.futures, multiprocessing
pool = concurrent.futures.ProcessPoolExecutor(2, mp_context=multiprocessing.get_context({0!r}))
def start(function, *args):
    return pool.submit(function, *args).result
def each(function, items):
    return list(pool.map(function, items, chunksize=3))
"""
JOBLIB = """
import joblib
def start(function, *args):
    results = joblib.Parallel(2, return_as="generator")([joblib.delayed(function)(*args)])
    return lambda: list(results)[0]
def each(function, items):
    return joblib.Parallel(2, batch_size=3)(joblib.delayed(function)(item) for item in items)
"""
DASK = """
import distributed, logging
client = distributed.Client(
    n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None, silence_logs=logging.CRITICAL
)
def start(function, *args):
    return client.submit(function, *args, pure=False).result
def each(function, items):
    return client.gather(client.map(function, items, pure=False))
"""
# Each defines `each(function, items)`, and `start(function, *args)`, which gives a function that waits for the result.
WORKERS = {
    "spawn": POOL.format("spawn"),
    "fork": POOL.format("fork"),
    "forkserver": EXECUTOR.format("forkserver"),
    "joblib": JOBLIB,
    "dask": DASK,
}
REMOTE = """
import os, time
def remote(function, *args):
    return start(function, *args)()
remote(abs, 1)
"""


def with_workers(kernel, workers):
    if workers in ("fork", "forkserver") and workers not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this platform has no {workers}")
    if workers == "dask" and importlib.util.find_spec("distributed") is None:
        pytest.skip("Dask is not installed")
    kernel.run(WORKERS[workers] + REMOTE)
    kernel.workers = workers
    return kernel


@pytest.fixture(scope="package")
def kernel_with(tmp_path_factory):
    """Gives the package's one kernel for a kind of worker. Tests must put back what they change in it."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def get(workers):
            start = stack.enter_context(kernels_in(tmp_path_factory.mktemp(workers)))
            return with_workers(start(), workers)

        yield get


@pytest.fixture(params=list(WORKERS))
def anywhere(request, kernel_with):
    """A kernel with warm workers, once for each start method and library."""
    return kernel_with(request.param)
