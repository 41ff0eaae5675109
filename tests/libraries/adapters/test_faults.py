"""With a fault injected into each adapter, the call loses nothing, and the user is told if its result may differ."""

import importlib.util

import pytest

from tests.kernel import take_faults

PREPARE = """
import multiprocessing, operator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock
from joblib import Parallel, delayed
spawn = multiprocessing.get_context("spawn")

def numbers():
    yield from (1, 2, 3)

def in_process():
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=operator.methodcaller("send", [2, 4, 6]), args=(theirs,))
    process.start()
    process.join()
    return ours.recv()

def through_queue():
    queue = spawn.Queue()
    queue.put([double, 2, 4, 6])
    return queue.get()[1:]
"""
DOUBLE = "FACTOR = 2\ndef double(x):\n    return FACTOR * x"
CALLS = {
    "Pool.map": "pool.map(double, numbers())",
    "Pool.starmap": "pool.starmap(double, zip(numbers()))",
    "Pool.imap": "list(pool.imap(double, numbers()))",
    "Pool.apply": "[pool.apply(double, (n,)) for n in numbers()]",
    "executor.map": "list(executor.map(double, numbers()))",
    "executor.submit": "[executor.submit(double, n).result() for n in numbers()]",
    "joblib": "Parallel(n_jobs=2)(delayed(double)(n) for n in numbers())",
    "joblib's generator": "list(Parallel(n_jobs=2, return_as='generator')(delayed(double)(n) for n in numbers()))",
    "Process": "in_process()",
}
# Every adapter makes a `Call`, and takes the values through it.
FAULTS = {
    "call": "nbsafe.snapshot.call.Call.__init__",
    "values": " ".join(f"nbsafe.snapshot.call.Call.{name}" for name in ("take_values", "task")),
}


@pytest.fixture(scope="module")
def notebook(shared_kernel):
    shared_kernel.run(PREPARE)
    shared_kernel.portable(DOUBLE)
    shared_kernel.run("pool, executor = spawn.Pool(1), ProcessPoolExecutor(1, spawn)")
    return shared_kernel


def survives(notebook, call, fault):
    """The codes that it shows."""
    notebook.expects_faults = True
    patches = ", ".join(f"mock.patch({each!r}, side_effect=ZeroDivisionError)" for each in fault.split())
    result = notebook.attempt(f"with {patches}:\n    print({call})")
    assert "ZeroDivisionError" in take_faults(notebook.folder), result
    assert (result.error, result.stdout) == (None, "[2, 4, 6]\n"), result.traceback
    return {each["code"] for each in result.warnings}


@pytest.mark.core
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("call", CALLS)
def test_a_fault_in_taking_values_is_told(notebook, call, fault):
    assert survives(notebook, CALLS[call], FAULTS[fault]) == {"NB308"}


@pytest.mark.core
@pytest.mark.parametrize("call", CALLS)
def test_a_fault_in_the_guard_changes_no_result_and_is_only_logged(notebook, call):
    assert survives(notebook, CALLS[call], "nbsafe.guard.guard.Guard.departing") == set()


@pytest.mark.core
def test_a_fault_in_putting_on_a_queue(notebook):
    assert survives(notebook, "through_queue()", "nbsafe.libraries.calls.search") == {"NB308"}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("library", "prepare", "call"),
    [
        ("dask", "import dask", "list(dask.compute(*map(dask.delayed(double), numbers()), scheduler='processes'))"),
        (
            "distributed",
            "from distributed import Client\nclient = Client(n_workers=1, host='127.0.0.1', dashboard_address=None)",
            "client.gather(client.map(double, [1, 2]) + [client.submit(double, 3)])",
        ),
        (
            "torch",
            "from torch.utils.data import DataLoader",
            "list(DataLoader([1, 2, 3], None, collate_fn=double, num_workers=1, multiprocessing_context=spawn))",
        ),
    ],
    ids=["dask", "distributed", "torch"],
)
def test_a_fault_in_a_librarys_adapter(kernel, library, prepare, call, fault):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"needs {library}")
    kernel.run(f"{PREPARE}\n{prepare}")
    kernel.portable(DOUBLE)
    assert survives(kernel, call, FAULTS[fault]) == {"NB308"}
