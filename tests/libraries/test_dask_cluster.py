"""Dask past one machine: a scheduler and workers that share no store, folder or environment with the kernel."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from tests.kernel import kernels_in
from tests.libraries.notebooks import needs

pytestmark = needs("distributed")

# Each stands in for a machine that is set up differently. It runs in the worker before Dask starts.
WITHOUT_NBSAFE = """
import importlib.metadata
sys.modules["nbsafe"] = None
real_version = importlib.metadata.version
importlib.metadata.version = lambda name: real_version("not-installed" if name == "nbsafe" else name)
"""
OLDER = """
import distributed.versions
real_info = distributed.versions.get_package_info
distributed.versions.get_package_info = lambda names: {**real_info(names), "python": "3.9.1.final.0", "numba": "0.50.1"}
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.processes = {}
        file = folder / "scheduler.json"
        self.launch("scheduler", ["scheduler", "--port", "0", "--scheduler-file", str(file)])
        while True:
            assert self.processes["scheduler"].poll() is None, "the scheduler did not start"
            with contextlib.suppress(OSError, ValueError):
                self.address = json.loads(file.read_text(encoding="utf-8"))["address"]
                break
            time.sleep(0.05)

    def launch(self, name, arguments, prelude=""):
        home = self.folder / name
        home.mkdir(exist_ok=True)
        variables = {key: os.environ[key] for key in ("PATH", "SYSTEMROOT") if key in os.environ}
        variables |= dict.fromkeys(("HOME", "USERPROFILE", "TMPDIR", "TEMP"), str(home))
        variables["NBSAFE_DIR"] = str(home / "store")
        program = f"import sys\n{prelude}\nfrom dask.__main__ import main\nmain()"
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        with (home / "log").open("wb") as log:
            command = [sys.executable, "-c", program, *arguments, *local]
            self.processes[name] = psutil.Popen(command, cwd=home, env=variables, stdout=log, stderr=subprocess.STDOUT)

    def add_worker(self, name, prelude=""):
        options = ["--name", name, "--resources", f"{name}=1", "--nthreads", "1", "--no-nanny"]
        self.launch(name, ["worker", self.address, *options], prelude)

    def end(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.add_worker("first")
        cluster.add_worker("second")
        yield cluster
    finally:
        for name in list(cluster.processes):
            cluster.end(name)


@pytest.fixture(scope="module")
def kernel(cluster, tmp_path_factory):
    with kernels_in(tmp_path_factory.mktemp("notebook")) as start:
        kernel = start()
        kernel.run(f"""
            import os, time
            import numba, numpy as np
            from distributed import Client
            from joblib import Parallel, delayed, parallel_config
            from numba.experimental import jitclass

            client = Client({cluster.address!r})

            def wait_for(*names):
                while sorted(w["name"] for w in client.scheduler_info()["workers"].values()) != sorted(names):
                    time.sleep(0.05)

            wait_for("first", "second")
            TABLE = np.arange(500_000.0)  # large enough that a local pool would get it through a file
        """)
        kernel.portable("""
            def look_up(index):
                return float(TABLE[index]), os.path.basename(os.getcwd())

            @numba.guvectorize(["void(float64[:], float64[:])"], "(n)->()", target="parallel")
            def total(values, out):
                out[0] = values.sum()

            @jitclass([("count", numba.int64)])
            class Tally:
                def __init__(self, count):
                    self.count = count

            def bumped(tally):
                return Tally(tally.count + 1)

            def work_on(name):
                calls = [(look_up, 7), (total, np.ones(3)), (bumped, Tally(1))]
                found, summed, tally = client.gather([client.submit(*call, workers=name, pure=False) for call in calls])
                return found, float(summed), isinstance(tally, Tally) and tally.count
        """)
        yield kernel


@pytest.mark.slow
@pytest.mark.parametrize("name", ["first", "second"])
def test_functions_gufuncs_and_jitclass_instances(kernel, name):
    assert kernel.value(f"work_on({name!r})") == ((7, name), 3, 2)


def test_joblibs_dask_backend(kernel):
    kernel.run("""
        TABLE[7] = -1
        with parallel_config("dask"):
            found, summed, tally = Parallel(n_jobs=2)(
                [delayed(look_up)(7), delayed(total)(np.ones(1000)), delayed(bumped)(Tally(4))]
            )
        TABLE[7] = 7
    """)
    assert kernel.value("(found[0], float(summed), tally.count)") == (-1, 1000, 5)


@pytest.mark.slow
def test_a_worker_that_joins_late_or_restarts(cluster, kernel):
    kernel.run("waiting = client.submit(look_up, 9, resources={'late': 1})\nTABLE[9] = -1")
    cluster.add_worker("late")
    assert kernel.value("waiting.result()") == (9, "late")
    cluster.end("late")
    kernel.run("wait_for('first', 'second')")
    cluster.add_worker("late")
    kernel.run("wait_for('first', 'second', 'late')")  # or Dask takes the name for that of a host
    assert kernel.value("work_on('late')") == ((7, "late"), 3, 2)
    assert kernel.value("waiting.result()") == (9, "late")  # computed again, since its worker died
    cluster.end("late")
    kernel.run("wait_for('first', 'second')")


@pytest.mark.slow
def test_a_late_worker_without_nbsafe_is_reported(cluster, kernel):
    kernel.run("client.submit(look_up, 1).result()")
    cluster.add_worker("bare", WITHOUT_NBSAFE)
    try:
        request = kernel.send("wait_for('first', 'second', 'bare')\ntime.sleep(5)")
        (warning,) = kernel.collect(request).warnings
        assert (warning["code"], warning["message"]) == ("NB106", "a worker of this cluster does not have nbsafe")
        # These need no nbsafe, so there is no warning.
        assert kernel.value("client.submit(abs, -1, workers='bare').result()") == 1
        assert kernel.value("client.submit(len, [[n] for n in range(1000)]).result()") == 1000

        assert kernel.attempt("client.submit(look_up, 3).result()", timeout=30).error.startswith("ParallelCallError")
        chosen = kernel.attempt("client.submit(look_up, 3, workers='first').result()", timeout=30)
        assert (chosen.value, len(chosen.warnings)) == ("(3.0, 'first')", 1)
        kernel.run("import dask")
        for confined in (
            "with dask.annotate(workers=['first']):\n    future = client.submit(look_up, 4)",
            "with dask.annotate(workers=['first']):\n    task = dask.delayed(look_up)(5)\n"
            "future = client.compute(task, optimize_graph=False)",
        ):
            assert kernel.attempt(f"{confined}\nfuture.result()[1]", timeout=30).value == "'first'"
    finally:
        cluster.end("bare")
        kernel.run("wait_for('first', 'second')")


def test_another_python_or_numba_is_named_before_the_first_task(cluster, kernel):
    cluster.add_worker("older", OLDER)
    try:
        kernel.run(f"client.close()\nclient = Client({cluster.address!r})")
        kernel.run("wait_for('first', 'second', 'older')")
        (warning,) = kernel.attempt("future = client.submit(look_up, 2, workers='first')").warnings
        assert warning["code"] == "NB106"
        assert "a worker has 3.9" in warning["notes"][0] and "a worker has 0.50.1" in warning["notes"][1]
    finally:
        cluster.end("older")
        kernel.run("wait_for('first', 'second')")
