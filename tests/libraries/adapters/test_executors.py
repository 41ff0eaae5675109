import importlib
import multiprocessing
import pickle
import threading
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import pytest

from tests.libraries.adapters import work

pytestmark = pytest.mark.core


@pytest.fixture(params=["concurrent.futures", "joblib.externals.loky", "loky"])
def executor(request, heard):
    pytest.importorskip(request.param)
    if request.param == "concurrent.futures":
        executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), work.remember, (7,))
    else:
        executor = importlib.import_module(request.param).ProcessPoolExecutor(
            1, initializer=work.remember, initargs=(7,)
        )
    with executor:
        yield executor


def test_a_map_is_reported_once_and_each_submit_by_itself(heard, executor):
    assert list(executor.map(pow, [2, 3, 4], [3, 2, 1], chunksize=2)) == [8, 9, 4]
    assert executor.submit(pow, 2, exp=2).result() == 4
    started, mapped, submitted = heard.departures
    assert mapped.call.endswith(".map") and mapped.objects == {"task": pow, "args": (2, 3), "kwargs": {}}
    assert submitted.call.endswith(".submit") and submitted.objects == {"task": pow, "args": (2,), "kwargs": {"exp": 2}}
    assert started.objects["initargs"] == (7,)
    expected = "pickle" if isinstance(executor, ProcessPoolExecutor) else "cloudpickle"
    assert {(seen.pickler, seen.start_method, seen.pool) for seen in heard.departures} == {
        (expected, "spawn", mapped.pool)
    }
    assert heard.started == [(mapped.pool, "spawn")]


def test_failures_are_reported_before_the_caller_hears_of_them(heard, executor):
    lock = threading.Lock()
    with pytest.raises((TypeError, pickle.PicklingError)):
        list(executor.map(work.type_name, [1, 2, 3, lock], chunksize=2))
    assert [departure.objects["args"] for departure, _ in heard.failures] == [(lock,)]

    with pytest.raises(TypeError, match="generator"):
        executor.submit(work.count_to, 1).result()
    with pytest.raises(ZeroDivisionError):
        executor.submit(divmod, 1, 0).result()
    assert [kind for kind, _, _ in heard.lost] == ["result"]
    if isinstance(executor, ProcessPoolExecutor):  # loky's worker dies of this
        with pytest.raises(TypeError, match="lock"):
            executor.submit(work.raise_holding_a_lock).result()
        assert heard.lost[-1][0] == "exception"

    with pytest.raises(BrokenExecutor):
        executor.submit(work.raise_picky, 2).result()
    assert heard.lost[-1] == ("exception", work.Picky, False)


def test_the_task_that_broke_the_pool_is_found(heard, stranded):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor, pytest.raises(BrokenExecutor):
        list(executor.map(work.type_name, [1, 2, stranded, 4]))
    assert [departure.objects["args"] for departure, _ in heard.failures] == [(stranded,)]
