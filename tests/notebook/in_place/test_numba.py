"""numba's objects, added where they stand. numba freezes the globals that it compiles in, so those matter too."""

import pytest

pytest.importorskip("numba")

IMPORTS = "import numba, numpy as np\nfrom numba.experimental import jitclass"
GUFUNC = """
    @numba.guvectorize(["f8[:], f8[:]"], "(n)->()", target="parallel")
    def {0}(row, out):
        out[0] = (row * weights).sum()
"""
KINDS = {
    "a parallel gufunc": (
        "    weights = np.random.rand(2)" + GUFUNC.format("weighed"),
        "weighed(np.ones((1, 2))).tolist()",
    ),
    "a function that calls another, has run, and took its name": (
        """
        @numba.njit("i8(i8)")
        def steps(n): return 0 if n < 1 else 1 + steps(n - 1)
        def twice(n): return 2 * steps(n)
        twice = numba.njit(twice)
        twice(1)
        """,
        "twice(4)",
    ),
    "jitclasses that share the name of their spec": (
        """
        spec = [("size", numba.float64)]
        @jitclass(spec)
        class Tank:
            def __init__(self, size): self.size = size
        spec = [("size", numba.int64)]
        @jitclass(spec)
        class Crate:
            def __init__(self, size): self.size = size
        tank = Tank(2.5)
        """,
        "tank.size, Tank(1.5).size, Crate(3).size",
    ),
    "an overload whose name has been taken": (
        """
        def clamp(x): raise NotImplementedError
        @numba.extending.overload(clamp)
        def _(x): return lambda x: min(x, 3)
        def _(): pass
        @numba.njit
        def clamped(x): return clamp(x)
        """,
        "clamped(9)",
    ),
    "a cfunc, a stencil and a ufunc": (
        """
        @numba.cfunc(numba.float64(numba.float64))
        def half(x): return x / 2
        @numba.stencil
        def ahead(a): return a[1]
        @numba.vectorize
        def plus(a, b): return a + b
        """,
        "half.ctypes(3.0), ahead(np.arange(3.0)).tolist(), int(plus(1, 2))",
    ),
}


@pytest.mark.parametrize(
    "kind", [name if index < 1 else pytest.param(name, marks=pytest.mark.slow) for index, name in enumerate(KINDS)]
)
def test_kind(warm, kind):
    source, call = KINDS[kind]
    warm.run(IMPORTS)
    warm.run(source)
    warm.run(f"def task(): return {call}")
    warm.run("%portable add task")
    assert warm.value("remote(task)") == warm.value("task()")


@pytest.mark.slow
def test_a_global_that_changed_after_it_was_compiled_in_is_refused(warm):
    warm.run(f"{IMPORTS}\nweights = np.ones(2)")
    warm.run(GUFUNC.format("frozen"))
    warm.run("weights *= 2\ndef uses(): return frozen(np.ones((1, 2)))")
    said = warm.attempt("%portable add uses").stderr
    assert "Nothing was changed: `frozen`" in said and "a value of `weights` that has changed since" in said
    assert warm.value("uses.__module__") == "__main__"


@pytest.mark.slow
def test_adding_a_function_leaves_the_gufunc_beside_it_as_it_was(warm):
    warm.run(f"{IMPORTS}\nweights = np.ones(2)")
    warm.run(GUFUNC.format("beside") + "    def neighbour(): pass")
    warm.run("%portable add neighbour")
    assert [each["code"] for each in warm.attempt("%portable check beside").warnings] == ["NB101"]


@pytest.mark.slow
def test_what_was_compiled_before_nbsafe_was_loaded_is_refused(start_kernel):
    kernel = start_kernel(load=False)
    kernel.run(f'{IMPORTS}\nweights = np.ones(1)\n@numba.njit("f8()")\ndef early(): return weights[0]')
    kernel.run(GUFUNC.format("bare"))
    kernel.run("%load_ext nbsafe")
    for name in ("early", "bare"):
        assert "no statement was seen to make it" in kernel.attempt(f"%portable add {name}").stderr
