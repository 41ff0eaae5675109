import importlib.util
import multiprocessing

import pytest

from tests.conftest import kernels_in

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


@pytest.fixture(scope="module", params=["spawn", "forkserver", "fork", "joblib", "distributed"])
def _each_kind_of_worker(request, tmp_path_factory):
    require(request.param)
    with kernels_in(tmp_path_factory.mktemp(request.param)) as start:
        kernel = with_workers(start(), request.param)
        kernel.workers = request.param
        yield kernel


@pytest.fixture
def anywhere(_each_kind_of_worker):
    """A kernel with warm workers, once for each start method and library."""
    return _each_kind_of_worker


@pytest.fixture(scope="module")
def _spawning(shared_kernel):
    return with_workers(shared_kernel)


@pytest.fixture
def warm(_spawning):
    """A kernel with one warm spawned worker, shared by the file's tests."""
    return _spawning


@pytest.fixture
def fresh(kernel):
    """The same, for one test alone."""
    return with_workers(kernel)
