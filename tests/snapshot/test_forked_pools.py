"""A forked pool needs no pickle of what it inherits, and gets the rest of a value that it cannot be sent whole."""

import pytest

from tests.notebooks import play
from tests.workers import require

pytestmark = pytest.mark.core

# Before the cell that uses it, so that the kernel cannot know at the fork what its tasks will read; or in that cell.
POOLS = {"earlier cell": "pool = fork.Pool(2)\n        # %%", "same cell": "pool = fork.Pool(2)"}


@pytest.fixture
def forking(shared_kernel):
    require("fork")
    shared_kernel.run("import multiprocessing, sys, threading, time\nfork = multiprocessing.get_context('fork')")
    yield shared_kernel
    shared_kernel.run("pool.terminate()")


@pytest.mark.parametrize("made", POOLS)
def test_a_deep_global(forking, made):
    notebook = f"""
        # %% portable
        sys.setrecursionlimit(10**6)
        class Link:
            def __init__(self, value, next): self.value, self.next = value, next
        def first(): return HEAD.value
        HEAD = None
        for n in range(30_000): HEAD = Link(n, HEAD)
        # %%
        {POOLS[made]}
        assert pool.apply(first) == 29_999
        sys.setrecursionlimit(3000)
    """
    play(forking, notebook)


@pytest.mark.parametrize("made", POOLS)
def test_a_changed_value_keeps_the_parts_that_only_a_fork_can_have(forking, made):
    notebook = f"""
        # %% portable
        box = {{"count": fork.Value("i", 0), "lock": threading.Lock(), "step": 1}}
        def count(_):
            with box["lock"], box["count"].get_lock():
                box["count"].value += box["step"]
        def use_the_pool(): return box["map"](abs, [1])
        # %%
        {POOLS[made]}
        pool.map(count, range(4))
        box.update(step=10, map=pool.map)
        pool.map(count, range(4))
        assert box["count"].value == 44
    """
    play(forking, notebook)
    assert "part of the global `box` could not be sent" in forking.attempt("pool.apply(use_the_pool)").error


def test_nothing_is_pickled_until_it_changes(forking):
    notebook = """
        # %% portable
        class Loaded:
            def __setstate__(self, state): vars(self).update(state, is_copy=True)
        DATA = Loaded()
        DATA.is_copy = False
        def is_copy(): return DATA.is_copy
        # %%
        import multiprocessing.connection, numpy
        DATA.rows = numpy.zeros(500_000)
        from nbsafe.snapshot.files import spool
        write, written = spool.fill, []
        spool.fill = lambda *args: written.append(1) or write(*args)
        try:
            pool = fork.Pool(1)
            assert (pool.apply(is_copy), written) == (False, [])
            DATA.rows[-1] = 1
            assert (pool.apply(is_copy), written) == (True, [1])
        finally:
            spool.fill = write
    """
    play(forking, notebook)


def test_an_object_with_getattr_that_changes_after_the_fork(forking):
    """pint's registry is one: using it fills a cache, and its `__getattr__` recurses on an empty instance."""
    notebook = """
        # %% portable
        class Proxy:
            def __init__(self, inner): self.inner = inner
            def __getattr__(self, name): return getattr(self.inner, name)
        UNITS = Proxy({"m": 1})
        def look(key): return UNITS.get(key)
        # %%
        pool = fork.Pool(1)
        UNITS.update(km=1000)
        assert pool.map(look, ["m", "km"]) == [1, 1000]
    """
    play(forking, notebook)


def test_a_dict_that_a_thread_is_filling(forking):
    notebook = """
        # %% portable
        class Reading:
            def __init__(self, value): self.value = value
        def look(key): return CACHE[key].value
        # %%
        CACHE, stop = {n: Reading(n) for n in range(20_000)}, threading.Event()
        def feed():
            while not stop.wait(0.001):
                CACHE[len(CACHE)] = Reading(len(CACHE))
        pool = fork.Pool(2)
        threading.Thread(target=feed).start()
        try:
            for _ in range(3):
                newest = len(CACHE) - 1
                assert pool.map(look, [1, newest]) == [1, newest]
        finally:
            stop.set()
    """
    play(forking, notebook)


def test_a_task_that_changes_its_argument_has_a_copy_as_it_does_unmarked(forking):
    notebook = """
        # %% portable
        import numpy
        class Kind: pass
        RAW = Kind()
        TRACES = [{"kind": RAW, "data": numpy.full(2, float(n))} for n in range(1, 9)]
        def level(trace):
            trace["data"] -= TRACES[0]["data"]
            return float(trace["data"][0]), trace["kind"] == RAW
        # %%
        pool = fork.Pool(2)
        assert pool.map(level, TRACES, 4) == [(n, True) for n in range(8)]
    """
    play(forking, notebook)


def test_a_change_to_an_argument_that_is_the_global_does_not_reach_a_later_call(forking):
    notebook = """
        # %% portable
        PRICES = [1, 2]
        def total(): return sum(PRICES)
        def extend(prices):
            prices.append(10)
            return prices is PRICES
        # %%
        pool = fork.Pool(1)
        assert [pool.apply(total), pool.apply(extend, [PRICES]), pool.apply(total)] == [3, True, 3]
    """
    play(forking, notebook)
