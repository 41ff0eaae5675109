"""Workers that were handed code once, or have imported a module, follow the kernel's later changes."""

import importlib.util
import multiprocessing

import pytest

METHODS = [each for each in ("spawn", "fork") if each in multiprocessing.get_all_start_methods()]

LIBRARY = """
def keep(function):
    global kept
    kept = function

def call(x):
    return kept(x)
"""


@pytest.mark.parametrize("method", METHODS)
def test_a_librarys_own_tasks_call_what_its_initializer_kept(notebook, method):
    (notebook.folder / "sampler.py").write_text(LIBRARY)
    notebook.portable("GAIN = 2\ndef scaled(x):\n    return GAIN * x")
    notebook.portable(f"""
        import sampler
        for function in (scaled, lambda x, unit=1: GAIN * x * unit):
            GAIN = 2
            with {method}.Pool(1, sampler.keep, (function,)) as pool:
                assert pool.map(sampler.call, [1, 2]) == [2, 4]
                GAIN = 3
                assert pool.map(sampler.call, [1, 2]) == [3, 6]
                GAIN = 4
                assert pool.apply(sampler.call, (1,)) == 4
    """)


@pytest.mark.parametrize("method", METHODS)
def test_a_managers_server_follows_the_globals_and_keeps_its_own_state(notebook, method):
    lock = "threading.Lock()" if method == "fork" else "contextlib.nullcontext()"  # a fork needs no pickle of it
    notebook.portable(f"""
        import contextlib
        from multiprocessing.managers import BaseManager
        POINTS, seen, lock = 3, [], {lock}
        class Board:
            def points(self):
                with lock:
                    seen.append(1)
                return POINTS, len(seen)
        class League(BaseManager):
            pass
        League.register("Board", Board)
        def ask(board):
            return board.points()
    """)
    notebook.run(f"""
        with League(ctx={method}) as league, {method}.Pool(1) as pool:
            board = league.Board()
            assert board.points() == (3, 1)
            POINTS = 2
            assert (got := board.points()) == (2, 2), got
            POINTS = 1
            assert (got := pool.apply(ask, (board,))) == (1, 3), got
    """)


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("mpire") is None, reason="needs mpire")
@pytest.mark.parametrize("method", METHODS)
def test_mpire_with_keep_alive(new_notebook, method):
    new_notebook.portable("""
        GAIN = 2
        def count_starts(state):
            state["starts"] = state.get("starts", 0) + 1
        def scaled(state, x):
            return GAIN * x, state["starts"]
    """)
    new_notebook.run(f"""
        from mpire import WorkerPool
        with WorkerPool(1, start_method="{method}", keep_alive=True, use_worker_state=True) as pool:
            assert pool.map(scaled, [1], worker_init=count_starts) == [(2, 1)]
            GAIN = 3
            assert (got := pool.map(scaled, [1], worker_init=count_starts)) == [(3, 1)], got
    """)


def edit(notebook, factor):
    (notebook.folder / "physics.py").write_text(f"def force(x):\n    return {factor} * x\n")
    notebook.run("import importlib, physics; importlib.reload(physics)")


@pytest.mark.slow
@pytest.mark.parametrize("marker", ["", "%%portable --setup\n"], ids=["plain_import", "setup_cell"])
def test_after_a_reload_joblib_gets_new_workers_and_a_pool_is_warned_of(new_notebook, marker):
    notebook = new_notebook
    (notebook.folder / "physics.py").write_text("def force(x):\n    return x\n")
    notebook.run(marker + "import physics")
    notebook.portable("def task(x):\n    return physics.force(x)")
    in_joblib = "Parallel(2)(delayed(task)(x) for x in (1, 2))"
    notebook.run("pool = spawn.Pool(1)\nfrom joblib.externals.loky import reusable_executor as loky")
    assert notebook.value(f"{in_joblib}, pool.apply(task, (1,))") == ([1, 2], 1)

    notebook.run("%reload_ext nbsafe")  # which must not forget what the workers have
    edit(notebook, 100)
    assert notebook.value(in_joblib) == [100, 200]
    workers = notebook.value("sorted(loky._executor._processes)")
    assert notebook.value(f"{in_joblib}, sorted(loky._executor._processes)") == ([100, 200], workers)
    assert len(workers) == 2
    assert [each["code"] for each in notebook.attempt("pool.apply(task, (1,))").warnings] == ["NB302"]

    edit(notebook, 10_000)
    unmarked = notebook.attempt("Parallel(2)(delayed(physics.force)(x) for x in (1, 2))")
    assert [each["code"] for each in unmarked.warnings] == ["NB302"]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_workers_views_part_only_once_the_kernel_resets_one(notebook):
    notebook.portable("""
        grid = np.zeros(4)
        inner = grid[1:3]
        def fill(level):
            inner[:] = level
            return float(grid.sum())
    """)
    result = notebook.attempt("pool = fork.Pool(1)\npool.apply(fill, [1])")
    assert (result.value, result.warnings) == ("2.0", [])
    result = notebook.attempt("grid[:] = 0\nwith pool: pool.apply(fill, [2])")
    assert [each["code"] for each in result.warnings] == ["NB312"]


@pytest.mark.skipif("fork" not in METHODS, reason="needs fork")
def test_one_changed_element_of_a_large_global_that_a_function_reads_is_seen_after_a_fork(notebook):
    notebook.run("field, other = np.zeros(1_000_000), np.zeros(1_000_000)\ndef total(): return field.sum()")
    notebook.run("pool = fork.Pool(1)\nother[7] = 1\npool.apply(total)")
    result = notebook.attempt("field[7] = 1\nwith pool: pool.apply(total)")
    assert [each["code"] for each in result.warnings] == ["NB301"]
