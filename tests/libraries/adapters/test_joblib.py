import itertools
import pickle
import threading

import numpy as np
import pytest
from joblib import Parallel, delayed, parallel_config

from tests.libraries.adapters import work

pytestmark = pytest.mark.core

BACKENDS = [("loky", "cloudpickle", False), ("multiprocessing", "pickle", True)]


@pytest.mark.parametrize(("backend", "pickler", "hangs"), BACKENDS)
def test_each_call_is_reported_once_with_the_users_first_task(heard, backend, pickler, hangs):
    with parallel_config(backend=backend, n_jobs=2), Parallel() as parallel:
        for base in (2, 3):
            heard.departures.clear()
            assert parallel(delayed(pow)(base, exp=n) for n in range(50)) == [base**n for n in range(50)]
            seen = heard.only_departure()
            assert seen.objects == {"task": pow, "args": (base,), "kwargs": {"exp": 0}}
            assert (seen.call, seen.pickler, seen.hangs) == ("joblib.Parallel", pickler, hangs)
            assert {pool for pool, _ in heard.started} == {seen.pool}

        assert parallel([delayed(work.type_name)(np.zeros(500_000))]) == ["memmap"]

        lock = threading.Lock()
        with pytest.raises((TypeError, pickle.PicklingError)):
            parallel(delayed(work.type_name)(value) for value in [*range(100), lock])
        assert [(seen.call, seen.objects["args"]) for seen, _ in heard.failures] == [("joblib.Parallel", (lock,))]


@pytest.mark.parametrize(
    "options", [{"n_jobs": 1}, {"n_jobs": 2, "prefer": "threads"}, {"n_jobs": 2, "require": "sharedmem"}]
)
def test_threads_and_single_jobs_are_not_reported(heard, options):
    assert Parallel(**options)(delayed(lambda n: n)(n) for n in range(3)) == [0, 1, 2]
    assert not heard.departures


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_generator_of_tasks_is_drawn_only_by_joblib(heard):
    drawn_when_reported = []
    heard.departing = lambda route, objects: drawn_when_reported.append(len(drawn))
    drawn = []

    def tasks():
        for n in itertools.count():
            drawn.append(n)
            yield delayed(abs)(-n)

    results = Parallel(n_jobs=2, batch_size=1, return_as="generator")(tasks())
    assert list(itertools.islice(results, 6)) == list(range(6))
    results.close()
    assert drawn_when_reported == [2]  # joblib draws a batch for each worker


def test_the_guard_can_stop_a_call_and_the_next_one_works(heard):
    parallel = Parallel(n_jobs=2)
    heard.departing = lambda route, objects: KeyError("stopped")
    with pytest.raises(KeyError, match="stopped"):
        parallel([delayed(abs)(-1)])
    del heard.departing
    assert parallel([delayed(abs)(-1)]) == [1]


def test_a_generator_of_results_has_the_values_of_the_call_for_a_function_that_is_drawn_late(kernel):
    kernel.portable("def early(): return A\ndef late(): return B")
    kernel.run("""
        from joblib import Parallel, delayed
        A = B = 1
        results = Parallel(2, return_as="generator", batch_size=1)(delayed(each)() for each in [early] * 12 + [late])
        A = B = 2
    """)
    assert kernel.value("list(results)") == [1] * 13
