"""Calls that wait for ever without nbsafe."""

import importlib.util
import sys

import pytest


def needs(library):
    return pytest.mark.skipif(importlib.util.find_spec(library) is None, reason=f"needs {library}")


posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

PRESS_STOP = """
import psutil, signal, time

def press_stop(workers):
    for worker in map(psutil.Process, workers):
        while worker.status() != psutil.STATUS_SLEEPING:
            time.sleep(0.05)
        worker.send_signal(signal.SIGINT)

def meet(barrier):
    global together
    together = barrier

def worker_id(_):
    together.wait(60)
    return os.getpid()

def nap(path):
    Path(path).touch()
    time.sleep(120)
"""


@posix
@pytest.mark.parametrize("make", ["fork.Pool(2, meet, barrier)", "ProcessPoolExecutor(2, fork, meet, barrier)"])
def test_the_stop_button_spares_idle_workers(notebook, make):
    notebook.run(f"{PRESS_STOP}\nbarrier = (fork.Barrier(2),)\npool = {make}")
    notebook.run(
        """
        with pool:
            workers = set(pool.map(worker_id, range(2)))
            for _ in range(3):
                time.sleep(0.1)
                press_stop(workers)
                assert set(pool.map(worker_id, range(2))) == workers
        """,
        timeout=60,
    )


@posix
def test_the_stop_button_still_stops_a_busy_worker(notebook, tmp_path):
    notebook.run(f"{PRESS_STOP}\npath = Path({str(tmp_path / 'busy')!r})")
    result = notebook.attempt("""
        with fork.Pool(1) as pool:
            worker, job = pool.apply(os.getpid), pool.apply_async(nap, (path,))
            while not path.exists():
                time.sleep(0.01)
            press_stop([worker])
            job.get(60)
    """)
    assert "worker ended" in result.error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("imports", "work"),
    [
        pytest.param(
            "import polars as pl",
            "pl.DataFrame({'a': [1, 2] * 5000}).lazy().group_by('a').len().collect().height",
            marks=[needs("polars"), linux],
            id="polars",
        ),
        pytest.param("import jax.numpy as jnp", "int(jnp.ones(2).sum())", marks=[needs("jax"), posix], id="jax"),
    ],
)
def test_a_fork_is_warned_of_only_after_threads_and_for_a_task_that_uses_them(new_notebook, imports, work):
    new_notebook.portable(f"{imports}\ndef count():\n    return {work}\ndef task():\n    return count()")
    new_notebook.run("early = fork.Pool(1); count(); late = fork.Pool(1)")
    assert new_notebook.value("early.apply(task), late.apply(abs, (-1,))") == (2, 1)
    (warning,) = new_notebook.attempt("late.apply_async(task)").warnings
    assert warning["code"] == "NB311"
    assert "task → count → " in warning["path"]
    assert warning["message"].startswith("`count` uses")


@pytest.mark.slow
@needs("mpire")
@pytest.mark.parametrize("options", ["", ", progress_bar=True"])
def test_mpire_fails_when_its_workers_cannot_load_the_task(new_notebook, options):
    new_notebook.run("from mpire import WorkerPool\ndef double(x):\n    return 2 * x")
    call = f"with WorkerPool(2, start_method='spawn') as pool:\n    assert pool.map(double, [1, 2]{options}) == [2, 4]"
    result = new_notebook.attempt(call, timeout=90)
    assert {warning["code"] for warning in result.warnings} == {"NB101"}
    assert result.error.startswith("ParallelCallError")
    new_notebook.run("%portable add double")
    new_notebook.run(call)
