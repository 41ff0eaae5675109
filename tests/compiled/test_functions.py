"""Each kind of numba function gives the kernel's result in workers, as the task and as a global of the task."""

from typing import NamedTuple

import pytest


class Case(NamedTuple):
    source: str  # defines `f`
    arguments: str
    expected: object
    is_cached: bool = True


ROWS = "np.arange(6.0).reshape(2, 3)"
CASES = {
    "njit": Case("@njit\ndef f(x): return x + 1", "2", 3),
    "eager njit": Case("@njit('f8(f8)')\ndef f(x): return x + 2", "2", 4.0),
    "cache=True": Case("@njit(cache=True)\ndef f(x): return x + 3", "2", 5),
    "by assignment": Case("def slow(x): return x + 4\nf = njit(cache=True)(slow)", "2", 6),
    "default argument": Case("@njit\ndef f(x, step=0.5): return x + step", "2", 2.5),
    "recursive": Case("@njit\ndef f(n): return 1 if n < 2 else n * f(n - 1)", "5", 120),
    "prange": Case(
        """
@njit(parallel=True)
def f(n):
    total = 0
    for i in prange(n):
        total += i
    return total
""",
        "100",
        4950,
    ),
    "seeded random numbers": Case(
        "@njit\ndef f(seed):\n    np.random.seed(seed)\n    return np.random.random()", "0", 0.5488135039273248
    ),
    "factory": Case(
        """
def make(n):
    @njit
    def power(x): return x**n
    return power
f = make(3)
""",
        "2",
        8,
    ),
    "vectorize": Case("@vectorize(['f8(f8, f8)'])\ndef f(a, b): return a - b", "np.ones(2), 3", [-2.0, -2.0]),
    "lazy vectorize": Case("@vectorize\ndef f(a, b): return a * b", "np.ones(2), 3.0", [3.0, 3.0]),
    "parallel vectorize": Case(
        "@vectorize(['f8(f8)'], target='parallel', cache=True)\ndef f(a): return -a", "np.ones(2)", [-1.0, -1.0]
    ),
    "guvectorize": Case(
        "@guvectorize(['f8[:], f8[:]'], '(n)->()', cache=True)\ndef f(row, out): out[0] = row[0] + row[2]",
        ROWS,
        [2.0, 8.0],
    ),
    "parallel guvectorize": Case(
        "@guvectorize(['f8[:], f8[:]'], '(n)->()', target='parallel')\ndef f(row, out): out[0] = row[1]",
        ROWS,
        [1.0, 4.0],
    ),
    "parallel gufunc from a factory": Case(
        """
def make(column):
    @guvectorize(['f8[:], f8[:]'], '(n)->()', target='parallel')
    def pick(row, out): out[0] = row[column]
    return pick
f = make(2)
""",
        ROWS,
        [2.0, 5.0],
    ),
    "gufunc from a factory": Case(
        """
def make(column):
    @guvectorize(['f8[:], f8[:]'], '(n)->()', cache=True)
    def choose(row, out): out[0] = row[column]
    return choose
f = make(0)
""",
        ROWS,
        [0.0, 3.0],
    ),
    "ufunc from a factory": Case("def make(n): return vectorize(lambda a: a + n)\nf = make(8)", "1.0", 9.0),
    "bare ufunc inside a ufunc": Case("@vectorize(['f8(f8)'])\ndef g(a): return a - 4\nf = g.ufunc", "1.0", -3.0),
    "ufunc called from njit": Case(
        "@vectorize(['f8(f8)'])\ndef half(a): return a / 2\n@njit\ndef f(x): return half(x) + 1", "3.0", 2.5
    ),
    "cfunc": Case("@cfunc('f8(f8)')\ndef c(x): return 2 * x\ndef f(x): return c.ctypes(x)", "2.0", 4.0),
    "cfunc from a factory": Case(
        "def make(n): return cfunc('f8(f8)')(lambda x: n * x)\nc = make(5).ctypes\ndef f(x): return c(x)", "2.0", 10.0
    ),
    "cfunc called from njit": Case(
        "@cfunc('f8(f8)')\ndef c(x): return 3 * x\npointer = c.ctypes\n@njit\ndef f(x): return c(x) + pointer(x)",
        "2.0",
        12.0,
        is_cached=False,
    ),
    "stencil": Case("@numba.stencil\ndef f(a): return a[-1] + a[1]", "np.arange(3.0)", [0, 2, 0], is_cached=False),
    "stencil called from njit": Case(
        "@numba.stencil(cval=7.0)\ndef s(a): return a[1] - a[-1]\n@njit\ndef f(a): return s(a)",
        "np.arange(3.0)",
        [7, 2, 7],
    ),
    "intrinsic": Case(
        """
@intrinsic
def bits(typing_context, x):
    return int64(int64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])
@njit
def f(x): return bits(x)
""",
        "7",
        3,
    ),
    "overload": Case(
        """
def clamp(x): raise NotImplementedError
@overload(clamp)
def _(x): return lambda x: min(x, 10)
@njit
def f(x): return clamp(x)
""",
        "20",
        10,
    ),
    "new type": Case(
        """
from numba.extending import NativeValue, make_attribute_wrapper, models, register_model, typeof_impl, unbox

class Length:
    metres = 2.0

class LengthType(types.Type):
    def __init__(self): super().__init__("Length")

@typeof_impl.register(Length)
def _(value, context): return LengthType()

@register_model(LengthType)
class LengthModel(models.StructModel):
    def __init__(self, manager, typ): super().__init__(manager, typ, [("metres", float64)])

make_attribute_wrapper(LengthType, "metres", "metres")

@unbox(LengthType)
def _(typ, obj, c):
    length = c.context.make_helper(c.builder, typ)
    length.metres = c.pyapi.float_as_double(c.pyapi.object_getattr_string(obj, "metres"))
    return NativeValue(length._getvalue())

@njit
def f(length): return length.metres
""",
        "Length()",
        2.0,
    ),
    "register_jitable": Case("@register_jitable\ndef g(x): return x - 9\n@njit\ndef f(x): return g(x)", "10", 1),
    "enum and named tuple": Case(
        """
import collections, enum
Point = collections.namedtuple("Point", "x y")
class Side(enum.Enum):
    LEFT = 1
@njit
def g(x): return Point(x, 2), Side.LEFT
def f(x):
    point, side = g(x)
    return [type(point) is Point, side is Side.LEFT, point.x]
""",
        "1",
        [True, True, 1],
    ),
    "dispatcher as an argument": Case(
        "@njit\ndef g(x): return x + 7\n@njit\ndef f(callback, x): return callback(x)", "g, 1", 8, is_cached=False
    ),
    "large global array": Case(
        "LARGE = np.arange(200_000)\n@njit\ndef f(i): return LARGE[i]", "199_999", 199_999, is_cached=False
    ),
    "generator": Case(
        "@njit\ndef g(n):\n    for i in range(n): yield i\ndef f(n): return list(g(n))", "2", [0, 1], is_cached=False
    ),
    "object mode": Case(
        "from fractions import Fraction\n@numba.jit(forceobj=True)\ndef f(n): return float(Fraction(n, 4))",
        "1",
        0.25,
        is_cached=False,
    ),
    "objmode block": Case(
        """
def outside(x): return float(len(str(x)))
@njit
def f(x):
    with numba.objmode(y="float64"):
        y = outside(x)
    return y
""",
        "123",
        3.0,
        is_cached=False,
    ),
}
CORE = ("njit", "cache=True", "parallel guvectorize", "cfunc", "overload", "enum and named tuple")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.core] * (name in CORE)) for name in CASES])
def test_workers_give_the_kernels_result(notebook, name):
    case = CASES[name]
    notebook.portable(case.source + f"\ndef task(): return f({case.arguments})")
    assert notebook.value(f"np.asarray(f({case.arguments})).tolist()") == case.expected
    with notebook.compilations() as compiled:
        results = notebook.value(f"np.asarray(in_both(f, {case.arguments}) + in_both(task)).tolist()")
    assert results == [case.expected] * 4
    if case.is_cached:
        assert compiled.in_workers == []


@pytest.mark.core
def test_a_function_comes_back_as_itself(notebook):
    notebook.portable("""
        @njit
        def plain(x): return x
        @vectorize(["f8(f8)"], target="parallel")
        def bare(x): return x
        def echo(x): return x
    """)
    assert notebook.value("[each is f for f in (plain, bare) for each in in_both(echo, f)]") == [True] * 4


def test_a_low_level_callable_is_an_argument_and_a_global(notebook):
    notebook.portable("""
        from scipy import LowLevelCallable
        from scipy.integrate import quad

        @cfunc("float64(float64)")
        def slope(x): return 3 * x * x

        INTEGRAND = LowLevelCallable(slope.ctypes)

        def areas(given): return [round(quad(each, 0, 2)[0], 9) for each in (given, INTEGRAND)]
    """)
    assert notebook.value("in_both(areas, LowLevelCallable(slope.ctypes))") == [[8, 8]] * 2


@pytest.mark.core
def test_an_exception_is_of_the_notebooks_class(notebook):
    notebook.portable("""
        class Negative(ValueError): pass

        @njit
        def root(x):
            if x < 0:
                raise Negative("below zero:", x)
            return x**0.5
    """)
    notebook.run("""
        for call in (lambda f, x: f(x), in_pool, in_joblib):
            assert pytest.raises(Negative, call, root, -1.0).value.args == ("below zero:", -1.0)
    """)


def test_a_lazy_ufunc_keeps_the_kernels_loops(notebook):
    notebook.portable("""
        @vectorize
        def square(x): return x * x
        def task(x): return square(x)
    """)
    notebook.run("square(1.0)")  # from now on it casts integers to floats, which do not overflow
    assert (
        notebook.value("[float(x) for x in (square(2**40), *in_both(square, 2**40), *in_both(task, 2**40))]")
        == [2.0**80] * 5
    )


def test_a_lazy_gufunc_compiles_once(notebook):
    notebook.portable("""
        @guvectorize("(n)->()")
        def last(row, out): out[0] = row[-1]
        def task(rows): return last(rows, np.empty(len(rows))).tolist()
    """)
    assert notebook.value(f"task({ROWS})") == [2, 5]
    with notebook.compilations() as compiled:
        assert notebook.value(f"in_both(task, {ROWS})") == [[2, 5]] * 2
    assert compiled.in_workers == []


def test_signatures_fixed_after_the_definition_travel(notebook):
    notebook.portable("@njit\ndef double(x): return x + x")
    assert notebook.value("in_pool(double, 2**62)") == -(2**63)
    notebook.run("double(1.0); double.disable_compile()")
    assert notebook.value("[double(2**62), *in_both(double, 2**62)]") == [2.0**63] * 3
    notebook.run("double.disable_compile(False); double(np.ones(2)); double.disable_compile()")
    assert notebook.value("[double(2**62), *in_both(double, 2**62)]") == [2.0**63] * 3


def test_an_unmarked_helper_follows_a_large_array_that_is_transposed(notebook):
    notebook.run("TABLE = np.arange(250_000.0).reshape(500, 500)\ncorner = njit(lambda: TABLE[0, 1])")
    notebook.portable("def read(): return corner()")
    assert notebook.value("in_both(read)") == [1, 1]
    notebook.run("TABLE = TABLE.T")
    assert notebook.value("in_both(read)") == [500, 500]


def test_an_overload_from_a_later_cell_reaches_warm_workers(notebook):
    notebook.portable("""
        def width(x): raise NotImplementedError
        @overload(width)
        def for_numbers(x):
            if isinstance(x, types.Number):
                return lambda x: 1
        @njit
        def measured(x): return width(x)
    """)
    assert notebook.value("in_both(measured, 5)") == [1, 1]
    notebook.portable("""
        @overload(width)
        def for_tuples(x):
            if isinstance(x, types.BaseTuple):
                return lambda x: len(x)
    """)
    assert notebook.value("in_both(measured, (5, 6))") == [2, 2]


def test_a_method_added_to_numbas_own_type_goes_with_every_task(open_notebook):
    notebook = open_notebook()
    notebook.portable("""
        @overload_method(types.Array, "ends")
        def _(array): return lambda array: array[0] + array[-1]
    """)
    notebook.portable("@njit\ndef f(array): return array.ends()")
    assert notebook.value("in_new_worker(f, np.arange(4))") == 3


@pytest.mark.core
def test_warm_workers_follow_edits_and_values(notebook):
    notebook.portable("GAIN = 2\n@njit\ndef inner(x): return x * GAIN")
    notebook.portable("@njit\ndef outer(x): return inner(x) + 1")
    assert notebook.value("in_both(outer, 1)") == [3, 3]
    notebook.run("GAIN = 5")
    assert notebook.value("in_both(outer, 1)") == [6, 6]
    notebook.portable("@njit\ndef inner(x): return x - GAIN")
    assert notebook.value("[*in_both(outer, 1), outer(1)]") == [-3] * 3


def test_an_unmarked_helper_follows_values_in_warm_workers(notebook):
    notebook.run("SHIFT = 1\n@njit\ndef helper(x): return x + SHIFT")
    notebook.portable("@njit\ndef compiled(x): return helper(x)\ndef plain(x): return helper(x)")
    assert notebook.value("in_both(compiled, 1) + in_both(plain, 1)") == [2] * 4
    notebook.run("SHIFT = 2")
    assert notebook.value("in_both(compiled, 1) + in_both(plain, 1)") == [3] * 4


@pytest.mark.parametrize("decorator", ["njit", "vectorize", "guvectorize('()->()')"])
def test_what_a_factory_made_follows_its_globals_in_warm_workers(notebook, decorator):
    is_gufunc = decorator.startswith("guvectorize")
    notebook.portable(f"""
        STEP = 1
        def make():
            def step(x{", out" * is_gufunc}): {"out[0] =" if is_gufunc else "return"} x + STEP
            return {decorator}(step)
        made = make()
        def task(): return made(np.zeros(1){", np.empty(1)" * is_gufunc}).tolist()
    """)
    assert notebook.value("in_pool(task)") == [1]
    notebook.run("STEP = 2")
    assert notebook.value("in_pool(task), task()") == ([2], [2])


def test_a_large_global_changed_in_place_arrives(notebook):
    notebook.portable("TABLE = np.zeros(200_000)\n@njit\ndef entry(i): return TABLE[i]")
    assert notebook.value("[entry(5), *in_both(entry, 5)]") == [0] * 3
    notebook.run("TABLE[5] = 4")
    assert notebook.value("[entry(5), *in_both(entry, 5)]") == [4] * 3


@pytest.mark.parametrize("reader", ["frozen", "calling", "Holder().get", "smoothed"])
def test_a_global_that_changed_after_compiling_is_reported(notebook, reader):
    notebook.portable("""
        LEVEL = 1
        @njit
        def frozen(): return LEVEL
        @njit
        def calling(): return frozen()
        @numba.stencil
        def smooth(a): return a[0] + LEVEL
        def smoothed(): return smooth(np.zeros(1))
        @jitclass([("unused", int64)])
        class Holder:
            def __init__(self): self.unused = 0
            def get(self): return LEVEL
    """)
    notebook.portable(f"def task(): return {reader}()")
    notebook.run("task(); LEVEL = 2")
    [warning] = notebook.attempt("in_pool(task)").warnings
    assert "LEVEL" in warning["path"]


@pytest.mark.parametrize(("first", "expected"), [("lenient(1.0)", "inf"), ("inverse(1.0); lenient(1.0)", "raised")])
def test_a_worker_has_the_flags_that_a_function_took_from_its_first_caller(notebook, first, expected):
    notebook.portable("""
        @njit
        def inverse(x, top=1.5): return top / x
        @njit(error_model="numpy")
        def lenient(x): return inverse(x)
        def outcome(function):
            try: return str(function(0.0))
            except ZeroDivisionError: return "raised"
    """)
    notebook.run(first)
    order = "(inverse, lenient)" if expected == "inf" else "(lenient, inverse)"  # the other way round
    assert notebook.value(f"[in_pool(outcome, each) for each in {order}] + [outcome(inverse)]") == [expected] * 3
