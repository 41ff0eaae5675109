"""Dask on one machine."""

import pytest

from tests.libraries.notebooks import needs

pytestmark = needs("distributed")


@pytest.fixture(scope="module")
def kernel(shared_kernel):
    shared_kernel.run("""
        import threading, time
        import dask, dask.array as da, numba, numpy as np
        from distributed import Client
        from joblib import Parallel, delayed, parallel_config

        client = Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None)

        @numba.vectorize(["float64(float64)"], target="parallel")
        def unmarked(x):
            return -x
    """)
    shared_kernel.portable("""
        def scaled(x, *ignored):
            return x * SCALE

        class Gauge:
            def read(self):
                return SCALE
    """)
    return shared_kernel


def test_each_way_of_sending_takes_values_at_the_call(kernel):
    kernel.run("""
        gate = client.submit(time.sleep, 0.5, pure=False)
        SCALE = 2; submitted = client.submit(scaled, 1, gate)
        SCALE = 3; mapped = client.map(scaled, [1, 2], [gate, gate], batch_size=2)
        SCALE = 4; computed = client.compute(dask.delayed(scaled)(1, gate))
        SCALE = 99
        seen = client.gather([submitted, mapped, computed])
        SCALE = 5; seen += client.run(scaled, 1).values()
        SCALE = 6; seen += [client.run_on_scheduler(scaled, 1)]
    """)
    assert kernel.value("seen") == [2, [3, 6], 4, 5, 6]


@pytest.mark.parametrize(
    "task", ["Dial().direct", "Dial().by_helper", "Dial().attribute", "Dial().array", "Dial.cached", "turn"]
)
def test_a_class_sees_the_values_of_each_call_however_long_its_task_waits(kernel, task):
    kernel.portable("""
        import functools

        def helper():
            return LEVEL

        class Dial:
            level = 1

            def direct(self): return time.sleep(0.05) or LEVEL
            def by_helper(self): return time.sleep(0.05) or helper()
            def attribute(self): return time.sleep(0.05) or self.level
            def array(self): return time.sleep(0.05) or int(LEVELS[0])

            @staticmethod
            @functools.cache
            def cached(): return time.sleep(0.05) or LEVEL

        def turn():
            return Dial().direct()
    """)
    kernel.run(f"""
        futures, LEVELS = [], np.zeros(100_000)
        for LEVEL in range(1, 6):
            LEVELS[0] = LEVEL
            if LEVEL > 1:
                Dial.level = LEVEL
            futures.append(client.submit({task}, pure=False))
        LEVEL = LEVELS[0] = Dial.level = 99
    """)
    assert kernel.value("client.gather(futures)") == [1, 2, 3, 4, 5]


def test_what_a_method_keeps_in_a_global_lasts_for_its_task_alone(kernel):
    kernel.portable("""
        LOADS = 0
        class Loader:
            def load(self):
                global LOADS
                LOADS += 1
                return LOADS, SCALE
    """)
    counts = kernel.value("[client.submit(Loader().load, pure=False).result() for globals()['SCALE'] in (7, 8, 9)]")
    assert counts == [(1, 7), (1, 8), (1, 9)]


@pytest.mark.slow
def test_tasks_that_need_each_other_and_different_values_go_ahead_with_a_warning(kernel):
    kernel.portable("""
        from distributed import Event

        class Relay:
            def first(self): return Event("begun").set(), Event("answered").wait(60), SCALE
            def second(self): return Event("answered").set(), SCALE
    """)
    result = kernel.attempt("""
        SCALE = 1; first = client.submit(Relay().first)
        Event("begun").wait(60)
        SCALE = 2; second = client.submit(Relay().second)
        first.result()[1], second.result()[1]
    """)
    assert result.value == "(True, 2)"
    assert [(each["code"], each["path"]) for each in result.warnings] == [("NB309", "SCALE")]


def test_a_scattered_instance_is_not_taken_back_in_time(kernel):
    kernel.run("""
        gate = client.submit(time.sleep, 0.5, pure=False)
        SCALE = 3; earlier = client.submit(scaled, 1, gate)
        SCALE = 5; later = client.submit(lambda gauge, _: gauge.read(), client.scatter(Gauge()), earlier)
    """)
    assert kernel.value("client.gather([earlier, later])") == [3, 5]


def test_a_scattered_instance_follows_the_globals(kernel):
    kernel.portable("""
        class Meter:
            def read(self):
                return OFFSET

        def read(meter):
            return meter.read()
    """)
    kernel.run("OFFSET = 1\nmeter = client.scatter(Meter())\nOFFSET = 2")
    assert kernel.value("client.submit(read, meter).result()") == 2


def test_actors_plugins_and_tasks_that_submit_tasks(kernel):
    kernel.portable("""
        from distributed import WorkerPlugin, get_worker, worker_client

        class Calibrate(WorkerPlugin):
            def setup(self, worker):
                worker.calibration = SCALE

        def delegate(x):
            with worker_client() as inner:
                return inner.submit(scaled, x).result() + get_worker().calibration
    """)
    kernel.run("SCALE = 10\nclient.register_plugin(Calibrate())\nactor = client.submit(Gauge, actor=True).result()")
    assert kernel.value("(client.submit(delegate, 2).result(), actor.read().result())") == (30, 10)


@pytest.mark.parametrize(("state", "expected"), [("VISITS", [("NB309", "VISITS")]), ("self.VISITS", [])])
def test_an_actor_that_keeps_its_state_in_a_global_is_warned_of(kernel, state, expected):
    kernel.portable(f"""
        VISITS = []
        class Counter:
            def __init__(self): self.VISITS = []
            def add(self, x):
                {state}.append(x)
                return len({state})
    """)
    kernel.run("actor = client.submit(Counter, actor=True).result()")
    result = kernel.attempt("[actor.add(x).result() for x in range(3)]")
    assert (result.value, [(each["code"], each["path"]) for each in result.warnings]) == ("[1, 2, 3]", expected)


def test_a_result_that_cannot_come_back_is_explained(kernel):
    result = kernel.attempt("client.submit(lambda: (n for n in [1])).result()")
    assert result.error and [warning["code"] for warning in result.warnings] == ["NB201"]


def test_keys_keep_their_names_and_follow_the_values(kernel):
    kernel.run("""
        futures = []
        for SCALE in (7, 7, 8):
            futures.append(client.submit(scaled, 1))
    """)
    first, same, other = kernel.value("[future.key for future in futures]")
    assert first.startswith("scaled-") and first == same != other
    assert kernel.value("client.gather(futures)") == [7, 7, 8]


@pytest.mark.parametrize(
    "call",
    [
        "client.submit(unmarked, 1.0).result()",
        "client.gather(client.map(id, [1, 2, unmarked]))",
        "client.scatter({'f': unmarked})",
        "da.ones(4, chunks=2).map_blocks(unmarked).compute()",
        "with parallel_config('dask'): Parallel(n_jobs=2)(delayed(unmarked)(1.0) for _ in range(2))",
        "with parallel_config('dask'): Parallel(n_jobs=2)(delayed(id)(x) for x in [*range(20), unmarked])",
    ],
)
def test_what_workers_cannot_load_is_an_error_not_a_hang(kernel, call):
    result = kernel.attempt(call, timeout=60)
    assert result.error.startswith("ParallelCallError")
    assert "unmarked" in result.warnings[0]["message"]


@pytest.mark.parametrize(
    "call",
    [
        "client.map(id, [1, {'guard': threading.Lock()}])",
        "with parallel_config('dask'): Parallel(n_jobs=2)(delayed(id)(x) for x in [*range(20), {'guard': lock}])",
    ],
)
def test_a_later_task_that_cannot_be_pickled_is_named(kernel, call):
    result = kernel.attempt(f"lock = threading.Lock()\n{call}", timeout=60)
    assert result.error and "guard" in result.warnings[0]["path"]


def test_a_joblib_batch_that_keeps_killing_its_worker_is_an_error_not_a_hang(start_kernel):
    kernel = start_kernel()
    kernel.run("""
        import dask, distributed, joblib, os
        dask.config.set({"distributed.scheduler.allowed-failures": 0})
        client = distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None)
    """)
    result = kernel.attempt("with joblib.parallel_config('dask'): joblib.Parallel(2)([joblib.delayed(os._exit)(1)])")
    assert result.error.startswith("KilledWorker")
    kernel.run("client.close()")


def test_unmarked_functions_that_dask_sends_by_value_are_no_alarm(kernel):
    kernel.run("class Box: size = 3\ndef size_of(box): return box.size")
    assert kernel.value("client.submit(size_of, Box()).result()") == 3


def test_workers_that_are_threads_of_the_kernel_are_no_alarm(kernel):
    kernel.run("""
        options = dict(protocol="tcp://", host="127.0.0.1", dashboard_address=None, set_as_default=False)
        with Client(processes=False, n_workers=1, **options) as threads:
            assert threads.submit(unmarked, 1.0).result() == -1
    """)


def test_the_local_process_scheduler(kernel):
    kernel.run("SCALE = 9\nseen = dask.delayed(scaled)(2).compute(scheduler='processes', num_workers=1)")
    assert kernel.value("seen") == 18
    result = kernel.attempt("dask.delayed(unmarked)(2.0).compute(scheduler='processes', num_workers=1)")
    assert result.error and "unmarked" in result.warnings[0]["message"]


@pytest.mark.slow
@needs("xarray")
def test_xarray(kernel):
    kernel.portable("""
        import xarray as xr

        @numba.guvectorize(["void(float64[:], float64[:])"], "(n)->()", target="parallel")
        def spread(values, out):
            out[0] = values.max() - values.min()

        @xr.register_dataarray_accessor("units")
        class Units:
            def __init__(self, array):
                self.array = array

            def doubled(self):
                return self.array * 2
    """)
    kernel.portable("def double(block):\n    return block.units.doubled()")
    kernel.run("""
        field = xr.DataArray(np.arange(8.0).reshape(2, 4) ** 2, dims=["site", "time"]).chunk(site=1)
        spreads = xr.apply_ufunc(spread, field, input_core_dims=[["time"]], dask="parallelized", output_dtypes=[float])
    """)
    assert kernel.value("spreads.map_blocks(double, template=spreads).values.tolist()") == [18, 66]


def test_a_token_follows_what_the_code_reads_and_outlasts_the_kernel(start_kernel):
    cell = "import numpy\nfrom dask.base import tokenize\nTABLE = numpy.zeros(100_000)\ndef look(i): return TABLE[i]"
    first, second = start_kernel(), start_kernel()
    first.portable(cell)
    second.portable(cell)
    token = first.value("tokenize(look)")
    assert token == first.value("tokenize(look)") == second.value("tokenize(look)")
    first.run("TABLE[7] = 1")
    assert first.value("tokenize(look)") != token
    first.run("TABLE[7] = 0")
    assert first.value("tokenize(look)") == token
