"""Portable code through each way of sending, in a real kernel."""

import pytest

from tests.libraries.adapters.work import METHODS

pytestmark = pytest.mark.core


@pytest.fixture(scope="module")
def kernel(shared_kernel):
    shared_kernel.portable("""
        import multiprocessing, time
        from concurrent.futures import ProcessPoolExecutor
        from operator import methodcaller
        import numpy as np
        from joblib import Parallel, delayed

        def scaled(x):
            return x * SCALE

        def shifted(x):
            return x + SHIFT

        class Reading:
            def value(self):
                return SCALE

        def adder(n):
            return lambda x: x + n + SCALE

        def relay(inbox, pipe):
            pipe.send((inbox.get().value(), Reading()))

        def hand_on(inbox, pipe):
            pipe.send(inbox.get().value())

        def kind_of(array):
            return type(array).__name__, SCALE

        def prepare():
            global prepared
            prepared = SCALE

        def read_prepared():
            return prepared
    """)
    return shared_kernel


@pytest.mark.parametrize("method", METHODS)
def test_every_pool_method_takes_values_at_the_call(kernel, method):
    kernel.run(f"""
        SCALE = 1
        with multiprocessing.get_context({method!r}).Pool(1, prepare) as pool:
            pool.apply_async(id, (bytes(1_000_000),))
            pool.apply_async(time.sleep, (0.3,))
            pool.apply_async(id, (bytes(1_000_000),))  # fills the pipe, so what follows is pickled late
            SCALE = 2; applied = pool.apply_async(scaled, (1,))
            SCALE = 3; mapped = pool.map_async(scaled, [1, 1], chunksize=1)
            SCALE = 4; starred = pool.starmap_async(scaled, [(1,)])
            SCALE = 5; lazy = pool.imap(scaled, iter([1, 1]))
            SCALE = 6; unordered = pool.imap_unordered(scaled, [1, 1], 2)
            SCALE = 7; in_arguments = pool.map_async(methodcaller("value"), [Reading()])
            SCALE = 8; closure = pool.apply_async(adder(100), (10,))
            SCALE = 99
            seen = [applied.get(), mapped.get(), starred.get(), list(lazy), list(unordered), in_arguments.get()]
            seen += [closure.get(), pool.apply(read_prepared)]
    """)
    assert kernel.value("seen") == [2, [3, 3], [4], [5, 5], [6, 6], [7], 118, 1]


@pytest.mark.parametrize(
    "make", ["ProcessPoolExecutor(1, multiprocessing.get_context('spawn'))", "loky.ProcessPoolExecutor(1)"]
)
def test_executors_take_values_at_the_call(kernel, make):
    kernel.run(f"""
        from joblib.externals import loky
        with {make} as executor:
            SCALE = 2; mapped = executor.map(scaled, [1] * 10)
            SCALE = 3; submitted = executor.submit(scaled, x=1)
            SCALE = 4; in_arguments = executor.map(methodcaller("value"), [Reading()])
            SCALE = 99
            seen = [set(mapped), submitted.result(), list(in_arguments)]
    """)
    assert kernel.value("seen") == [{2}, 3, [4]]


def test_imap_takes_the_values_that_its_generator_will_need(kernel):
    kernel.run("""
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            SCALE = 1
            results = pool.imap(methodcaller("value"), (time.sleep(0.2) or Reading() for _ in range(1)))
            SCALE = 99
            seen = list(results)
    """)
    assert kernel.value("seen") == [1]


@pytest.mark.parametrize("tasks", ["tasks", "(delayed(shifted if n > 8 else scaled)(1) for n in range(10))"])
def test_joblib_keeps_the_values_of_the_call_while_its_generator_waits(kernel, tasks):
    kernel.run(f"""
        SCALE, SHIFT = 2, 10
        tasks = [delayed(time.sleep)(0.05)] * 8 + [delayed(scaled)(1), delayed(shifted)(1)]
        results = Parallel(n_jobs=2, batch_size=1, return_as="generator")({tasks})
        SCALE = SHIFT = 99
    """)
    assert kernel.value("list(results)[-2:]") == [2, 11]


@pytest.mark.parametrize("backend", ["'loky'", "multiprocessing.get_context('spawn')"])
def test_joblib_still_memory_maps_arguments(kernel, backend):
    kernel.run(f"SCALE = 5\nseen = Parallel(n_jobs=2, backend={backend})([delayed(kind_of)(np.zeros(500_000))])")
    assert kernel.value("seen") == [("memmap", 5)]


def test_joblib_sends_a_bound_method_whose_name_now_means_another(kernel):
    kernel.portable("""
        class Dial:
            def turn(self):
                return "old"

        bound = Dial().turn
        Dial.turn = lambda self: "new"
    """)
    assert kernel.value("Parallel(n_jobs=2)([delayed(bound)(), delayed(Dial().turn)()])") == ["old", "new"]


def test_queues_and_pipes_carry_portable_objects(kernel):
    kernel.run("""
        SCALE = 3
        context = multiprocessing.get_context("spawn")
        inbox, (ours, theirs) = context.Queue(), context.Pipe()
        process = context.Process(target=relay, args=(inbox, theirs))
        process.start()
        inbox.put(Reading())
        value, reading = ours.recv()
        process.join()
    """)
    assert kernel.value("(value, type(reading) is Reading)") == (3, True)


@pytest.mark.parametrize("kind", ["Queue", "JoinableQueue"])
def test_a_queue_takes_values_at_the_put(kernel, kind):
    kernel.run(f"""
        context = multiprocessing.get_context("spawn")
        inbox, (ours, theirs) = context.{kind}(), context.Pipe()
        inbox.put(bytes(1_000_000))  # fills the pipe, so what follows is pickled late
        SCALE = 3; inbox.put(Reading())
        SCALE = 99
        inbox.get()
        process = context.Process(target=hand_on, args=(inbox, theirs))
        process.start()
        value = ours.recv()
        process.join()
    """)
    assert kernel.value("value") == 3


def test_an_unmarked_class_in_a_late_task_is_an_error_not_a_hang(kernel):
    kernel.run("class Unmarked: pass")
    result = kernel.attempt("""
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.map(id, [*range(50), {"late": Unmarked()}])
    """)
    assert result.error.startswith("ParallelCallError")
    assert "late" in result.warnings[0]["path"]
