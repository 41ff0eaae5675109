"""Memory, disk and descriptors stay flat."""

import sys

import pytest

from tests.notebooks import play
from tests.snapshot.test_large_values import spooled
from tests.workers import require, with_workers


def test_waiting_tasks_share_one_pickle_and_a_changing_global_keeps_few_files(start_kernel, tmp_path):
    (tmp_path / "tmp").mkdir()
    temporary = str(tmp_path / "tmp")
    kernel = with_workers(start_kernel(TMPDIR=temporary, TEMP=temporary, TMP=temporary))
    notebook = """
        # %% portable
        import glob, numpy, os, time, tracemalloc
        TABLE, WEIGHTS = {str(n): n for n in range(30_000)}, numpy.zeros(50_000)
        def wait(n):
            while not os.path.exists("go"): time.sleep(0.01)
            return TABLE[str(n)]
        def weigh(_): return WEIGHTS[0]
        # %%
        first = _pool.submit(wait, 0)
        tracemalloc.start()
        futures = [_pool.submit(wait, n) for n in range(100)]
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        open("go", "w").close()
        assert [future.result() for future in futures] == list(range(100)) and held < 2_000_000, held
        del TABLE, futures, first
        # %%
        most = 0
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            for step in range(1, 20):
                WEIGHTS += 1
                assert pool.map(weigh, range(2)) == [step] * 2
                most = max(most, sum(os.path.getsize(path) > 300_000 for path in glob.glob("tmp/nbsafe-values-*/*")))
        assert 1 <= most <= 3, most
    """
    play(kernel, notebook)
    kernel.run("del WEIGHTS")
    kernel.run("pass")
    assert spooled(tmp_path) == [] or sys.platform == "win32"


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on descriptors")
def test_a_worker_holds_no_descriptor_for_each_array(warm):
    notebook = """
        # %% portable
        import numpy, resource
        def limit(): resource.setrlimit(resource.RLIMIT_NOFILE, (100, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        # %%
        names = [f"array{n}" for n in range(120)]
        globals().update({name: numpy.ones(140_000) for name in names})
        get_ipython().run_cell(f"%%portable\\ndef total(): return sum(each[0] for each in [{', '.join(names)}])")
        remote(limit)
        assert remote(total) == 120
        # %%
        for name in names: del globals()[name]
    """
    play(warm, notebook)


@pytest.mark.slow
def test_a_cluster_gets_each_value_once_and_frees_it(start_kernel):
    require("distributed")
    notebook = """
        # %% portable
        import distributed, numpy, time
        FIELD = numpy.ones(500_000)
        def sample(n): return float(FIELD[n])
        class Probe:
            def sample(self, n): return float(FIELD[n])
        # %%
        client = distributed.Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        def values_on_workers():
            return sorted(client.run(lambda dask_worker: sum("nbsafe-value" in name for name in dask_worker.plugins)).values())
        import distributed.comm.tcp as tcp
        sizes, write = [], tcp.TCP.write
        async def counting(comm, *args, **named):
            sizes.append(await write(comm, *args, **named))
            return sizes[-1]
        tcp.TCP.write = counting
        assert [client.submit(task, n).result() for task in (sample, Probe().sample) for n in range(5)] == [1] * 10
        assert sum(size > 1_000_000 for size in sizes) == 2  # to the scheduler, and from there to the worker
        tcp.TCP.write = write
        # %%
        old = set(client.scheduler_info()["workers"])
        client.cluster.scale(2)
        client.wait_for_workers(2)
        late = list(set(client.nthreads()) - old)
        assert client.submit(sample, 7, workers=late).result() == 1
        gate = client.submit(distributed.Event("go").wait)
        waiting = client.submit(lambda function, _: function(0), sample, gate)
        FIELD += 1
        # %%
        assert client.submit(sample, 8, workers=[each for each in client.nthreads() if not client.processing()[each]]).result() == 2
        time.sleep(2.5)
        distributed.Event("go").set()
        assert waiting.result() == 1
        del waiting, gate
        deadline = time.monotonic() + 40
        while values_on_workers() != [1, 1]:
            assert time.monotonic() < deadline, values_on_workers()
            time.sleep(0.2)
        client.close()
    """
    play(start_kernel(), notebook)


@pytest.mark.slow
def test_clients_of_one_cluster_share_its_values(start_kernel):
    require("distributed")
    notebook = """
        # %% portable
        import distributed, numpy, time
        FIELD = numpy.ones(500_000)
        def sample(n): return float(FIELD[0])
        # %%
        cluster = distributed.LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None)
        first = distributed.Client(cluster)
        assert first.submit(sample, 0).result() == 1
        second = distributed.Client(cluster)
        FIELD += 1
        quick, waiting = second.map(sample, [1, second.submit(distributed.Event("go").wait)])
        assert quick.result() == 2
        FIELD += 1
        # %%
        assert second.submit(sample, 2).result() == 3
        time.sleep(2.5)
        distributed.Event("go").set()
        assert waiting.result() == 2
        del quick, waiting
        first.close()
        second.close()
        FIELD += 1
        # %%
        with distributed.Client(cluster) as third:
            assert third.submit(sample, 3).result() == 4
            deadline = time.monotonic() + 40
            while sum("nbsafe-value" in name for name in list(cluster.scheduler.worker_plugins)) > 1:
                assert time.monotonic() < deadline
                time.sleep(0.2)
        cluster.close()
    """
    play(start_kernel(), notebook)


@pytest.mark.slow
def test_a_value_is_freed_though_its_client_has_closed_or_no_search_found_its_reader(start_kernel):
    require("distributed")
    notebook = """
        # %% portable
        import distributed, gc, numpy, time
        FIELD = numpy.ones(500_000)
        def sample(): return float(FIELD[0])
        def one(): return 1
        # %%
        cluster = distributed.LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        with distributed.Client(cluster) as first:
            assert first.submit(sample).result() == 1
        class Hidden:
            def __reduce__(self): return tuple, ([sample],)
        second = distributed.Client(cluster)
        FIELD += 1
        # %%
        assert second.submit(lambda found: found[0](), Hidden()).result() == 2
        time.sleep(1.5)
        del FIELD
        # %%
        assert second.submit(one).result() == 1
        def is_kept():
            gc.collect()
            in_kernel = any(type(each).__name__ == "LargeBytes" and each.content for each in gc.get_objects())
            return in_kernel or any("nbsafe-value" in name for name in list(cluster.scheduler.worker_plugins))
        deadline = time.monotonic() + 20
        while is_kept():
            assert time.monotonic() < deadline
            time.sleep(0.2)
        second.close()
        cluster.close()
    """
    play(start_kernel(), notebook)


@pytest.mark.slow
def test_a_dask_worker_frees_superseded_classes(kernel):
    with_workers(kernel, "distributed")
    source = """
        import numpy
        def classes():
            import gc
            gc.collect()
            return sum(isinstance(each, type) and each.__name__ == "Edited" for each in gc.get_objects())
        for n in range(40):
            cell = f"%%portable\\nclass Edited:\\n    table = numpy.full(125_000, {n})\\ndef task(): return int(Edited.table[0])"
            get_ipython().run_cell(cell).raise_error()
            assert remote(task) == n
    """
    kernel.run(source)
    assert kernel.value("max(_client.run(classes).values())") <= 3
