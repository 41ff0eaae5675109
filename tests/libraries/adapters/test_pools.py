import gc
import multiprocessing
import sys
import threading
import time
import weakref
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing.pool import MaybeEncodingError, ThreadPool

import psutil
import pytest

from nbsafe.definitions import registry
from nbsafe.libraries.hooks import unwatched
from tests.libraries.adapters import work

pytestmark = pytest.mark.core

SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture
def pool(heard):
    with SPAWN.Pool(1) as pool:
        yield pool


def test_every_method_is_reported_once_with_its_first_task(heard, pool):
    calls = [
        ("Pool.map", lambda: pool.map(abs, [-1, -2], chunksize=1)),
        ("Pool.map", lambda: pool.map_async(abs, (n for n in [-1, -2])).get()),
        ("Pool.starmap", lambda: pool.starmap(func=abs, iterable=[(-1,), (-2,)])),
        ("Pool.starmap", lambda: pool.starmap_async(abs, [(-1,), (-2,)]).get()),
        ("Pool.imap", lambda: list(pool.imap(abs, [-1, -2], 2))),
        ("Pool.imap_unordered", lambda: sorted(pool.imap_unordered(abs, range(-1, -3, -1)))),
        ("Pool.apply_async", lambda: [pool.apply(abs, (-1,)), 2]),
    ]
    for name, call in calls:
        heard.departures.clear()
        assert call() == [1, 2]
        seen = heard.only_departure()
        assert (seen.call, seen.objects["task"], seen.objects["args"]) == (name, abs, (-1,))
        assert (seen.pickler, seen.start_method, seen.hangs) == ("pickle", "spawn", True)
        assert heard.started == [(seen.pool, "spawn")]


def test_nothing_is_reported_when_nothing_goes(heard, pool):
    assert pool.map(lambda x: x, []) == list(pool.imap(lambda x: x, [])) == []
    with ThreadPool(1) as threads:
        assert threads.map(lambda x: x, [1]) == [1]
    assert not heard.departures


def test_only_the_pool_iterates_over_a_lazy_input(pool):
    class Counted:
        iterations = 0

        def __len__(self):
            return 2

        def __iter__(self):
            self.iterations += 1
            return iter([-1, -2])

    items = Counted()
    assert pool.map(abs, items) == list(pool.imap(abs, items)) == [1, 2]
    assert items.iterations == 2


def test_an_error_in_the_input_reaches_the_caller(pool):
    with pytest.raises(ZeroDivisionError):
        pool.map(abs, (1 / n for n in [1, 0, 1]))


def test_a_later_task_that_cannot_be_pickled_is_singled_out(heard, pool):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="lock") as caught:
        pool.map(work.type_name, [1, 2, 3, lock, 5], chunksize=5)
    ((departure, error),) = heard.failures
    assert (departure.objects["args"], error) == ((lock,), caught.value)


def test_a_later_task_that_workers_cannot_load_is_an_error_and_the_pool_lives(heard, pool, stranded):
    heard.refusal = RuntimeError("it would hang")
    with pytest.raises(RuntimeError, match="it would hang"):
        pool.map(work.type_name, [1, 2, 3, stranded], chunksize=2)
    assert [departure.objects["args"] for departure, _ in heard.failures] == [(stranded,)]
    results = pool.imap(work.type_name, iter([1, stranded, 2.0]))
    assert next(results) == "int"
    with pytest.raises(RuntimeError, match="it would hang"):
        next(results)
    assert next(results) == "float"
    assert len(heard.started) == 1


@pytest.mark.parametrize("method", work.METHODS)
def test_a_task_that_raises_as_it_loads_fails_alone(heard, method):
    brittle = work.Brittle()
    with multiprocessing.get_context(method).Pool(1) as pool:
        bad, good = pool.apply_async(id, (brittle,)), pool.apply_async(abs, (-1,))
        with pytest.raises(FileNotFoundError):
            bad.get()
        assert good.get() == 1
    assert [departure.objects["args"] for departure, _ in heard.failures] == [(brittle,)]
    assert len(heard.started) == 1


@pytest.mark.parametrize("method", work.METHODS)
def test_only_the_task_whose_worker_died_fails(heard, method):
    with multiprocessing.get_context(method).Pool(2) as pool:
        slow = pool.apply_async(time.sleep, (0.5,))
        for code in (3, 4, 5):
            with pytest.raises(RuntimeError, match=f"exit code {code}"):
                pool.map(work.exit_if_negative, [1, -code, 2])
        with pytest.raises(RuntimeError, match="exit code 0"):
            pool.apply(sys.exit)
        assert (slow.get(), pool.map(abs, [-1, -2])) == (None, [1, 2])


def test_an_answer_is_kept_though_its_worker_then_dies(heard):
    with SPAWN.Pool(1) as pool:
        replaced = threading.Event()
        # The callback holds up the pool's reader, so the next answer is still in the pipe when its worker dies.
        pool.apply_async(abs, (0,), callback=lambda _: replaced.wait(60))
        answered = pool.imap(work.answer_then_exit, [7])
        while len(heard.started) < 2:
            time.sleep(0.01)
        replaced.set()
        assert list(answered) == [7]


def test_an_initializer_that_always_fails_is_an_error_not_a_hang(heard):
    with SPAWN.Pool(2, divmod, (1, 0)) as pool, pytest.raises(RuntimeError, match=r"initializer.*ZeroDivisionError"):
        pool.map(abs, [-1, -2])


def test_an_initializer_may_succeed_at_its_second_try(heard, tmp_path):
    with SPAWN.Pool(1, work.fail_at_first, (tmp_path,)) as pool:
        assert pool.map(abs, [-1]) == [1]


def test_the_one_bad_task_of_a_long_loop_is_found(heard, pool, stranded, monkeypatch):
    monkeypatch.setattr(registry.Registry.here(), "files", {})  # whatever earlier tests made portable in this process
    heard.refusal = RuntimeError("it would hang")
    results = [pool.apply_async(len, ([stranded if n == 300 else n],)) for n in range(600)]
    with pytest.raises(RuntimeError, match="it would hang"):
        results.pop(300).get()
    assert {result.get() for result in results} == {1}


def test_an_answer_that_the_kernel_cannot_load_fails_only_its_own_task(heard, pool):
    bad, good = pool.apply_async(work.raise_picky, (2,)), pool.apply_async(work.raise_picky, (1,))
    with pytest.raises(TypeError, match="limit"):
        bad.get()
    assert good.get() == 1
    assert heard.lost == [("exception", work.Picky, True)]
    heard.refusal = RuntimeError("explained")
    with pytest.raises(RuntimeError, match="explained"):
        pool.starmap(work.Picky, [(2, 1)])


def test_a_result_that_the_worker_cannot_pickle_is_reported(heard, pool):
    with pytest.raises(MaybeEncodingError):
        pool.map(work.count_to, [1])
    assert heard.lost == [("result", None, False)]


@pytest.mark.parametrize("method", work.METHODS)
def test_the_initializer_is_reported_once_however_many_workers_start(heard, method):
    with multiprocessing.get_context(method).Pool(1, work.remember, (7,), maxtasksperchild=1) as pool:
        assert pool.map(abs, [-1, -2], chunksize=1) == [1, 2]
    start, task = heard.departures
    assert start.objects == {"initializer": work.remember, "initargs": (7,)}
    assert (start.inherited, start.start_method) == (method == "fork", method)
    assert start.starts_process and start.pool is task.pool
    assert set(heard.started) == {(task.pool, method)}


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_forgotten_pool_is_freed_at_once(heard):
    pool = SPAWN.Pool(1)
    assert pool.map(abs, [-1]) == [1]
    alive, terminate = weakref.ref(pool), pool._terminate
    pool.close()
    pool.join()
    gc.disable()
    try:
        del pool
        assert alive() is None
    finally:
        gc.enable()
        terminate()


def test_an_initializer_that_no_worker_can_load_is_an_error_not_a_hang(heard):
    with (
        SPAWN.Pool(1, id, (work.Brittle(),)) as pool,
        pytest.raises(RuntimeError, match=r"initializer fails in every worker"),
    ):
        pool.map(abs, [-1])
    assert heard.failures[0][1] == "FileNotFoundError"


@pytest.mark.skipif(sys.platform == "win32", reason="counts descriptors")
@pytest.mark.parametrize("keeps_pool", [False, True])
@pytest.mark.parametrize("kind", ["Pool", "executor"])
def test_a_closed_pool_holds_no_more_descriptors_than_without_the_hooks(heard, kind, keeps_pool):
    context = multiprocessing.get_context(work.METHODS[-1])
    make = context.Pool if kind == "Pool" else partial(ProcessPoolExecutor, mp_context=context)

    def leaked():
        before, kept = psutil.Process().num_fds(), []
        with make(1) as pool:
            assert list(pool.map(abs, [-1, -2])) == [1, 2]
        kept += [pool] * keeps_pool
        del pool, heard.departures[:], heard.started[:]
        return psutil.Process().num_fds() - before

    leaked()  # the first starts helper processes
    gc.collect()
    gc.disable()
    try:
        with unwatched():
            plain = leaked()
        assert leaked() <= plain
    finally:
        gc.enable()


def test_each_task_of_a_map_is_pickled_afresh_even_after_one_has_failed(pool):
    shared = [1]

    def items():
        for item in (shared, shared, [shared, bytes(200_000), threading.Lock()], shared, shared):
            shared[0] += 1
            yield item

    results = pool.imap(list, items())
    assert [next(results), next(results)] == [[2], [3]]
    with pytest.raises(TypeError, match="lock"):
        next(results)
    assert list(results) == [[5], [6]]
