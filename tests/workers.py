"""Cells that give a kernel a warm worker of each kind."""

import importlib.util
import multiprocessing

import pytest

POOL = """
import multiprocessing
_pool = multiprocessing.get_context({0!r}).Pool(1)
def remote(function, *args):
    return _pool.apply_async(function, args).get(60)
"""
EXECUTOR = """
import concurrent.futures, multiprocessing
_pool = concurrent.futures.ProcessPoolExecutor(1, mp_context=multiprocessing.get_context({0!r}))
def remote(function, *args):
    return _pool.submit(function, *args).result(60)
"""
# Each defines `remote(function, *args)`, which runs a call in a worker that stays warm.
WORKERS = {
    "spawn": POOL.format("spawn"),
    "forkserver": EXECUTOR.format("forkserver"),
    "fork": POOL.format("fork"),
    "executor": EXECUTOR.format("spawn"),
    "joblib": """
import joblib
def remote(function, *args):
    return joblib.Parallel(n_jobs=2, timeout=60)([joblib.delayed(function)(*args)])[0]
""",
    "distributed": """
import distributed
_client = distributed.Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None)
def remote(function, *args):
    return _client.submit(function, *args, pure=False).result(60)
""",
}


def require(workers):
    if workers in ("fork", "forkserver") and workers not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this platform has no {workers}")
    if workers == "distributed" and importlib.util.find_spec("distributed") is None:
        pytest.skip("Dask is not installed")


def with_workers(kernel, workers="executor"):
    require(workers)
    kernel.run(WORKERS[workers])
    return kernel
