import re

import pytest

from tests.libraries.notebooks import Executed, needs

pytestmark = needs("pymc")

MODEL = """
@numba.njit
def squared(x):
    return x * x

@jitclass([("centre", numba.float64)])
class Well:
    def __init__(self, centre):
        self.centre = centre

    def depth(self, x):
        return -squared(x - self.centre)

class Depth(Op):
    itypes, otypes = [pt.dscalar], [pt.dscalar]

    def perform(self, node, inputs, outputs):
        Path(f"pid-{os.getpid()}").touch()
        outputs[0][0] = np.asarray(Well(CENTRE).depth(float(inputs[0])))
"""


@pytest.fixture(scope="module")
def kernel(shared_kernel):
    shared_kernel.run("""
        import multiprocessing, os, threading
        from pathlib import Path
        import numba, numpy as np, pymc as pm, pytensor.tensor as pt
        from numba.experimental import jitclass
        from pytensor.graph import Op

        multiprocessing.set_start_method("spawn", force=True)
        CENTRE = 3.0

        def model(op):
            for path in Path().glob("pid-*"):
                path.unlink()
            with pm.Model() as made:
                pm.Potential("depth", op(pm.Normal("x", 0, 10)))
            return made

        def sample(op, cores, context="spawn", step=pm.Slice, chains=2):
            with model(op):
                trace = pm.sample(
                    30, tune=10, chains=chains, cores=cores, mp_ctx=context, step=step(), random_seed=0,
                    progressbar=False, compute_convergence_checks=False,
                )
            return trace.posterior["x"].values.tolist()

        def workers():
            return len({path.name for path in Path().glob("pid-*")} - {f"pid-{os.getpid()}"})
    """)
    return shared_kernel


def test_the_guard_says_why_pymc_drops_to_one_core_and_the_marker_fixes_it(kernel):
    kernel.run(MODEL)
    (warning,) = kernel.attempt("sample(Depth(), cores=2)").warnings
    assert "Well" in warning["path"] and "%%portable" in warning["help"]
    assert kernel.value("workers()") == 0

    kernel.portable(MODEL)
    kernel.run("parallel = sample(Depth(), cores=2)")
    assert kernel.value("workers()") == 2
    assert kernel.value("np.allclose(parallel, sample(Depth(), cores=1))")


def test_forked_chains_need_no_marker(kernel):
    kernel.run(MODEL)
    kernel.run("""
        if "fork" in multiprocessing.get_all_start_methods():
            sample(Depth(), cores=2, context="fork")
            assert workers() == 2
    """)


@pytest.mark.slow
def test_sequential_monte_carlo(kernel):
    call = "with model(Depth()): trace = pm.sample_smc(100, chains=2, cores=2, random_seed=0, progressbar=False)"
    kernel.run(MODEL)
    assert "Well" in kernel.attempt(call).warnings[0]["path"]
    kernel.portable(MODEL)
    kernel.run(call)
    assert kernel.value("workers()") == 2
    assert kernel.value("float(trace.posterior['x'].mean())") == pytest.approx(3, abs=0.5)


@pytest.mark.slow
def test_population_sampling(kernel):
    call = "sample(Depth(), cores=2, step=pm.DEMetropolis, chains=3)"
    kernel.run(MODEL)
    assert "Well" in kernel.attempt(call).warnings[0]["path"]
    kernel.portable(MODEL)
    kernel.run(call)
    assert kernel.value("workers()") == 3


def test_example(tmp_path):
    example = Executed("pymc_sampling", tmp_path)
    rate, capacity = map(float, re.findall(r": (\S+) ±", example.printed))
    assert (rate, capacity) == pytest.approx((0.25, 200), rel=0.1)
    assert (example.warnings, example.plots) == ([], 1)
