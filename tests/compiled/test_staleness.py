"""The compile cache never gives code for what the notebook no longer says."""

import random
import textwrap
from typing import NamedTuple

import pytest


class Edit(NamedTuple):
    source: str  # defines `f`; `@@` stands for the part that changes
    before: tuple[str, object]  # that part, and what `f()` then gives
    after: tuple[str, object]


def returning(expression, definitions):
    return f"{textwrap.dedent(definitions)}\n@njit\ndef f(): return {expression}"


ONE, TWO = ("1", 1), ("2", 2)
EDITS = {
    "constant": Edit(returning("@@", ""), ONE, TWO),
    "global": Edit(returning("X", "X = @@"), ONE, TWO),
    "type of a global": Edit(returning("X", "X = @@"), ("True", True), ("1.0", 1.0)),
    "sign of zero": Edit(returning("X", "X = @@"), ("0.0", 0.0), ("-0.0", -0.0)),
    "item of a tuple": Edit(returning("X[1][0]", "X = (0, (@@,))"), ONE, TWO),
    "item of an array": Edit(returning("X[5000]", "X = np.zeros(10_000, int); X[5000] = @@"), ONE, TWO),
    "order of an array": Edit(returning("X[0, 1]", "X = np.arange(4).reshape(2, 2)@@"), ("", 1), (".T", 2)),
    "global in a comprehension": Edit(returning("[X for _ in range(1)][0]", "X = @@"), ONE, TWO),
    "shadowed builtin": Edit(returning("pick(1, 2)", "pick = @@"), ("min", 1), ("max", 2)),
    "attribute of a module": Edit(
        returning("options.GAIN", "import types as t; options = t.ModuleType('options'); options.GAIN = @@"), ONE, TWO
    ),
    "global of generated code": Edit(
        returning("g()", "names = {**vars(np), 'X': @@}; exec('def g(): return X', names); g = njit(names['g'])"),
        ONE,
        TWO,
    ),
    "function as an argument of a callee": Edit(
        returning("g(@@)", "@njit\ndef g(pick): return pick(1, 2)"), ("min", 1), ("max", 2)
    ),
    "default": Edit(returning("g()", "@njit\ndef g(x=@@): return x"), ONE, TWO),
    "closure": Edit("def make(x): return njit(lambda: x)\nf = make(@@)", ONE, TWO),
    "callee": Edit(returning("g()", "@njit\ndef g(): return @@"), ONE, TWO),
    "global of a callee's callee": Edit(
        returning("g()", "X = @@\n@njit\ndef h(): return X\n@njit(inline='always')\ndef g(): return h()"), ONE, TWO
    ),
    "signature of a callee": Edit(returning("g(1.5)", "@njit('@@(f8)')\ndef g(x): return x"), ("i8", 1), ("f8", 1.5)),
    "ufunc": Edit(returning("g(0)", "@vectorize(['i8(i8)'])\ndef g(x): return x + @@"), ONE, TWO),
    "gufunc": Edit(
        "X = @@\n@guvectorize(['i8, i8[:]'], '()->()')\ndef g(x, out): out[0] = X\ndef f(): return int(g(0))", ONE, TWO
    ),
    "cfunc": Edit("X = @@\n@cfunc('i8()')\ndef g(): return X\ndef f(): return g.ctypes()", ONE, TWO),
    "overload": Edit(returning("g()", "def g(): pass\n@overload(g)\ndef _(): return lambda: @@"), ONE, TWO),
    "what an overload reads as it compiles": Edit(
        returning(
            "g()",
            """
            def g(): pass
            g.gain = @@
            @overload(g)
            def _():
                gain = g.gain
                return lambda: gain
            """,
        ),
        ONE,
        TWO,
    ),
    "intrinsic": Edit(
        returning("g()", "@intrinsic\ndef g(_): return int64(), lambda context, *_: context.get_constant(int64, @@)"),
        ONE,
        TWO,
    ),
    "enum": Edit(returning("Level.TOP.value", "import enum\nclass Level(enum.Enum): TOP = @@"), ONE, TWO),
    "named tuple": Edit(
        returning("P(1, 2).x", "import collections\nP = collections.namedtuple('P', '@@')"), ("x y", 1), ("y x", 2)
    ),
    "locals": Edit("@njit(locals={'x': @@})\ndef f():\n    x = 1\n    return x", ("int64", 1), ("float64", 1.0)),
    "error model": Edit(
        """
@njit(error_model=@@)
def g(x): return 1 / x
def f():
    try: return str(g(0.0))
    except ZeroDivisionError: return "raised"
""",
        ("'numpy'", "inf"),
        ("'python'", "raised"),
    ),
    "bounds check": Edit(
        """
@njit(boundscheck=@@)
def g(a): return a[1]
def f():
    try: return g(np.arange(2)[:1])
    except IndexError: return "raised"
""",
        ("False", 1),
        ("True", "raised"),
    ),
    "fastmath": Edit(
        "@njit(fastmath=@@)\ndef g(x): return x != x\ndef f(): return g(np.nan)", ("False", True), ("True", False)
    ),
}
CORE = ("global", "callee", "overload", "bounds check")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.core] * (name in CORE)) for name in EDITS])
def test_an_edit_is_compiled_and_no_edit_is_not(notebook, name):
    edit = EDITS[name]

    def check(part, expected):
        notebook.portable(edit.source.replace("@@", part))
        assert notebook.value("repr(f())") == repr(expected)

    check(*edit.before)
    check(*edit.after)
    with notebook.compilations() as compiled:
        check(*edit.before)
    # A second class of one name is compiled anew, and so is a function that passes on a builtin.
    if name not in ("enum", "named tuple", "function as an argument of a callee"):
        assert compiled.in_kernel == []


@pytest.mark.core
def test_loaded_code_is_parsed_only_when_a_new_caller_links_to_it(notebook):
    """That rests on numba's private names. If they move, loading still works, but takes twice as long."""
    source = "@njit\ndef ranked(x): return np.sort(x)[0] + 0.125"
    for _ in range(2):
        notebook.portable(source)
        assert notebook.value("float(ranked(np.ones(2)))") == 1.125
    parsed = "[each.library._get_module_for_linking.cache_info().currsize for each in ranked.overloads.values()]"
    assert notebook.value(parsed) == [0]
    assert notebook.value("njit(lambda: 2 * ranked(np.ones(2)))()") == 2.25
    assert notebook.value(parsed) == [1]


@pytest.mark.slow
def test_a_jitclass_follows_its_globals_across_kernels(open_notebook):
    source = """
        @jitclass([("x", int64)])
        class Meter:
            def __init__(self): self.x = START
            def read(self): return self.x + offset()
        @njit
        def reading(meter): return meter.read()
    """
    for start, offset, is_cached in [(1, 10, False), (2, 10, False), (1, 20, False), (1, 10, True)]:
        notebook = open_notebook()
        notebook.run(f"START = {start}\n@njit\ndef offset(): return {offset}")
        notebook.portable(source)
        with notebook.compilations() as compiled:
            assert notebook.value("reading(Meter()), Meter().read(), Meter().x") == (start + offset,) * 2 + (start,)
        assert (compiled.in_kernel == []) == is_cached
        notebook.close()


POISONERS = {
    "rebound global": (
        "FROZEN = 1\n@njit\ndef g(): return FROZEN",
        "FROZEN = 2",
        "FROZEN = 2\n@njit\ndef g(): return FROZEN",
    ),
    "array changed in place": (
        "FROZEN = np.array([1])\n@njit\ndef g(): return FROZEN[0]",
        "FROZEN[0] = 2",
        "FROZEN = np.array([2])\n@njit\ndef g(): return FROZEN[0]",
    ),
    "code replaced, as autoreload does": (
        "def g(): return 1\nfirst = g\ng = njit(g)",
        "def g(): return 2\nfirst.__code__ = g.__code__\ng = kept",
        "def g(): return 2\ng = njit(g)",
    ),
}


@pytest.mark.parametrize("name", POISONERS)
def test_a_caller_of_outdated_code_is_not_cached(notebook, name):
    first, change, afresh = POISONERS[name]
    caller = "@njit\ndef f(): return g()"
    notebook.portable(first + "\nkept = g; g()")
    notebook.portable(change)
    notebook.portable(caller)
    assert notebook.value("f()") == 1  # numba links to what it compiled before
    notebook.portable(afresh)
    notebook.portable(caller)
    assert notebook.value("f()") == 2


def test_flags_that_a_callee_took_from_another_caller_are_not_cached(notebook):
    source = """
        @njit
        def inverse(x): return 1 / x
        @njit(error_model="numpy")
        def lenient(x): return inverse(x)
        @njit
        def strict(x): return inverse(x)
    """
    notebook.portable(source)
    assert notebook.value("str(lenient(0.0)), str(strict(0.0))") == ("inf", "inf")
    notebook.portable(source)
    assert notebook.attempt("strict(0.0)").error.startswith("ZeroDivisionError")


@pytest.mark.slow
def test_a_traceback_names_the_line_where_the_code_is_now(open_notebook):
    source = "@njit\ndef check(x):\n    if x < 0:\n        raise ValueError('negative')\n"
    last_frame = """
        import traceback
        frame = traceback.extract_tb(pytest.raises(ValueError, check, -1).tb)[-1]
    """
    for padding in (0, 5):
        notebook = open_notebook()
        notebook.portable("pass\n" * padding + source)
        with notebook.compilations() as compiled:
            notebook.run(last_frame)
        assert compiled.in_kernel == ([] if padding else ["check"])
        assert notebook.value("frame.lineno, frame.line") == (5 + padding, "raise ValueError('negative')")
        notebook.close()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 6))])
def test_random_edits_never_meet_stale_code(notebook, seed):
    """Few values, so that states recur and hits are common. Plain Python says what each result should be."""
    choose = random.Random(seed).choice
    decorators = ["@njit", "@njit(inline='always')", "@register_jitable", "@njit('i8(i8)')"]
    state = {"A": 1, "B": 1, "leaf": "x + A", "middle": "leaf(x) * 2", "decorator": "@njit"}
    options = {
        "A": [1, 2],
        "B": [1, 3],
        "leaf": ["x + A", "x * B[0] - A"],
        "middle": ["leaf(x) * 2", "leaf(x + B[0])"],
        "decorator": decorators,
    }
    for _ in range(12):
        key = choose(list(options))
        state[key] = choose(options[key])
        definitions = "{decorator}\ndef leaf(x): return {leaf}\n@njit\ndef middle(x): return {middle}\n".format(**state)
        definitions += "@njit\ndef top(x): return middle(x) + leaf(x)"
        plain = {"A": state["A"], "B": [state["B"]]}
        exec("\n".join(line for line in definitions.splitlines() if not line.startswith("@")), plain)
        notebook.run(f"A, B = {state['A']}, np.array([{state['B']}])")
        notebook.portable(definitions)
        calls = choose([["top(5)", "in_pool(top, 5)"], ["in_pool(top, 5)", "top(5)"], ["in_joblib(top, 5)"]])
        assert [notebook.value(call) for call in calls] == [plain["top"](5)] * len(calls), state


def test_code_loaded_twice_meets_the_classes_of_a_reloaded_module(notebook):
    (notebook.folder / "faults.py").write_text("class Fault(Exception): pass", encoding="utf-8")
    notebook.run("import importlib; importlib.invalidate_caches(); import faults")
    for _ in range(3):
        notebook.run("importlib.reload(faults)")
        notebook.portable("@njit\ndef failing(): raise faults.Fault('no')")
        notebook.run("pytest.raises(faults.Fault, failing)")


def test_code_loaded_again_outlives_its_first_function(notebook):
    for _ in range(3):
        notebook.run("import gc; zeros = None; gc.collect()")
        notebook.portable("@njit\ndef zeros(like): return like[:2]")
        assert notebook.value("gc.collect() * 0, zeros(np.zeros(3, 'i4,f8')).tolist()") == (0, [(0, 0.0)] * 2)


def test_a_traceback_follows_a_function_that_moves_in_one_kernel(notebook):
    for padding in (0, 2, 4):
        notebook.portable("pass\n" * padding + "@njit\ndef moving(): raise ValueError('here')")
        line = notebook.value("pytest.raises(ValueError, moving).traceback[-1].lineno + 1")
        assert line == 3 + padding
