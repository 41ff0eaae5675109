"""A hit in the compile cache leaves numba as compiling would have."""

import inspect

import pytest

from tests.compiled.programs import Program


def observed(notebook, program, calls, *, cache):
    notebook.run(f"%config NBSafe.compile_cache = {cache}\n{program.observer}")
    try:
        notebook.portable(program.source)
        with notebook.compilations() as compiled:
            return notebook.value(f"observe({calls})"), compiled.in_kernel
    finally:
        notebook.run("%config NBSafe.compile_cache = True")


def check_cold_warm_and_off(program, next_notebook):
    calls, other_calls = program.calls(), program.calls()
    off, _ = observed(next_notebook(), program, calls, cache=False)
    cold, compiled_cold = observed(next_notebook(), program, calls, cache=True)
    warm, compiled_warm = observed(next_notebook(), program, calls, cache=True)
    assert cold == off and warm == off, (program.source, calls)
    # These meet entries that were made in another order.
    others = [observed(next_notebook(), program, other_calls, cache=cache)[0] for cache in (True, False)]
    assert others[0] == others[1], (program.source, calls, other_calls)
    return len(compiled_cold) - len(compiled_warm)


@pytest.mark.core
def test_a_random_program_is_the_same_cold_warm_and_off(notebook):
    assert check_cold_warm_and_off(Program(0, 4, threads=False), lambda: notebook) > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(1, 21))
def test_more_random_programs(notebook, seed):
    check_cold_warm_and_off(Program(seed, 6, threads=False), lambda: notebook)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(21, 25))
def test_random_programs_with_threads_across_restarts(open_notebook, seed):
    opened = []

    def restart():
        for notebook in opened:
            notebook.close()
        opened.append(open_notebook())
        return opened[-1]

    check_cold_warm_and_off(Program(seed, 6, threads=True), restart)


def run_twice(notebook, source, expression):
    """The value of the expression, which must not change, and what had to be compiled the second time."""
    values = []
    for _ in range(2):
        with notebook.compilations() as compiled:
            notebook.portable(source)
            values.append(notebook.value(expression))
    assert values[0] == values[1]
    return values[1], compiled.in_kernel


@pytest.mark.core
def test_callees_get_the_types_and_flags_that_compiling_gives_them(notebook):
    source = """
        @vectorize
        def power(x): return x ** 30
        @njit
        def ratio(a, b=0.0): return a / b
        @register_jitable
        def through(x): return ratio(x)
        @njit(error_model="numpy")
        def outer(x): return power(x) + through(x)
    """
    expression = "str(outer(1.0)), len(ratio.signatures), power(np.array([10])).item(), str(ratio(1.0))"
    assert run_twice(notebook, source, expression) == (("inf", 1, pytest.approx(1e30), "inf"), [])


def test_an_overload_keeps_the_globals_that_it_had_for_its_first_caller(notebook):
    source = """
        GAIN = 1
        @register_jitable
        def amplified(x, offset=0): return GAIN * x + offset
        @njit
        def early(x): return amplified(x, offset=x)
        @njit
        def late(x): return amplified(x, offset=x) + 0
        early(1)
        GAIN = 5
    """
    assert run_twice(notebook, source, "late(1)") == (2, ["late"])


def test_an_entry_is_not_used_where_a_callee_has_other_flags(notebook):
    source = """
        @njit
        def reciprocal(x): return 1 / x
        @njit
        def between(x): return reciprocal(x)
        @njit(error_model="numpy")
        def forgiving(x): return between(x)
    """
    notebook.portable(source)
    assert notebook.value("str(forgiving(0.0))") == "inf"
    notebook.portable(source)
    assert notebook.attempt("reciprocal(1.0); forgiving(0.0)").error.startswith("ZeroDivisionError")
    notebook.portable(source)
    assert notebook.value("str(forgiving(0.0))") == "inf"


def test_a_callee_that_numba_asks_for_only_once_is_still_compiled(notebook):
    source = """
        @njit
        def tripled(x): return 3 * x
        @intrinsic
        def lowered(typing, x):
            def generate(context, builder, signature, arguments):
                return context.compile_internal(builder, lambda y: tripled(y), signature, arguments)
            return x(x), generate
        @njit
        def earlier(x): return lowered(x)
        @njit
        def later(x): return lowered(x) + 1
    """
    notebook.portable(source)
    assert notebook.value("earlier(1), later(1)") == (3, 4)
    notebook.run("del earlier, later")
    notebook.portable(source.replace("def earlier(x): return lowered(x)", "def earlier(x): return x"))
    notebook.run("numba.core.registry.cpu_target.target_context.cached_internal_func.clear()")  # as in a new process
    assert notebook.value("later(1), len(tripled.signatures)") == (4, 1)


def test_functions_as_arguments_and_methods_that_call_each_other_are_loaded(notebook):
    notebook.portable("""
        @njit
        def slope(x): return -x
        @njit
        def euler(f, x): return x + 0.5 * f(x)
        @jitclass([("x", float64)])
        class Body:
            def __init__(self): self.x = self.start()
            def start(self): return 4.0
        def simulated(): return euler(slope, Body().x), len(slope.signatures)
    """)
    assert notebook.value("simulated()") == (2.0, 1)
    with notebook.compilations() as compiled:
        assert notebook.value("in_pool(simulated)") == (2.0, 1)
    assert compiled.in_workers == []


def test_an_unmarked_callee_that_was_compiled_first_is_saved_when_its_caller_is_next_loaded(notebook):
    for first in ("helper(1)", "", ""):
        notebook.run("@njit\ndef helper(x): return x + 41")
        with notebook.compilations() as compiled:
            notebook.run(first)
            notebook.portable("@njit\ndef helped(x): return helper(x)")
            assert notebook.value("helped(1), len(helper.signatures)") == (42, 1)
    assert compiled.in_kernel == []


@pytest.mark.slow
def test_threads_and_recursion_after_a_restart(open_notebook):
    source = """
        @njit(parallel=True)
        def without_a_loop(x): return x
        @njit(parallel=True)
        def threaded(a): return a + 1
        @njit
        def halvings(x):
            if x < 1: return 0
            return 1 + halvings(x / 2)
    """
    for padding in ("", "    def neighbour(): pass"):  # it changes the module's name, and so the symbols numba expects
        notebook = open_notebook(NUMBA_DISABLE_PERFORMANCE_WARNINGS="1")
        notebook.portable(source + padding)
        with notebook.compilations() as compiled:
            assert notebook.value("halvings(8.0), halvings(8), without_a_loop(1)") == (4, 4, 1)
            assert "not initialized" in notebook.attempt("numba.threading_layer()").error
            notebook.run("threaded.compile('(f8[::1],)'); numba.threading_layer()")
            assert notebook.value("threaded(np.ones(2)).tolist()") == [2, 2]
        notebook.close()
    assert compiled.in_kernel == ["halvings"]  # for an integer


@pytest.mark.slow
def test_numbas_own_cache_holds_a_caller_of_a_loaded_parallel_function(open_notebook, tmp_path):
    if "_reload_init" not in inspect.getsource(pytest.importorskip("numba.core.codegen")):
        pytest.skip("this numba crashes on such a caller even without nbsafe")
    source = """
        @njit(parallel=True)
        def total(a):
            s = 0.0
            for i in prange(len(a)): s += a[i]
            return s
    """
    caller = "from __main__ import njit, total\n@njit(cache=True)\ndef mean(a): return total(a) / len(a)"
    (tmp_path / "caller.py").write_text(caller, encoding="utf-8")
    for run in range(3):
        notebook = open_notebook()
        notebook.portable(source)
        if run < 2:
            assert notebook.value("total(np.ones(4))") == 4
        if run > 0:
            notebook.run("from caller import mean")
            assert notebook.value("mean(np.ones(4)), len(mean.stats.cache_hits)") == (1, run - 1)
        notebook.close()


CHANGE_CONSTANTS = """
from numba.core import compiler, compiler_machinery, ir, rewrites, untyped_passes

def change(blocks):
    found = [step for block in blocks for step in block.find_insts(ir.Assign) if is_marked(step.value)]
    for step in found:
        step.value = ir.Const(@@, step.loc)
    return bool(found)

def is_marked(value): return isinstance(value, ir.Const) and value.value == 1234
"""
PASS = """
@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class Change(compiler_machinery.FunctionPass):
    _name = "change"
    def __init__(self): compiler_machinery.FunctionPass.__init__(self)
    def run_pass(self, state): return change(state.func_ir.blocks.values())

def with_the_pass(self):
    passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
    passes.add_pass_after(Change, untyped_passes.IRProcessing)
    passes.finalize()
    return [passes]
"""
COMPILER_CHANGES = {
    "rewrite": """
@rewrites.register_rewrite("before-inference")
class Change(rewrites.Rewrite):
    def match(self, function, block, *types):
        self.block = block
        return change([block])
    def apply(self): return self.block
options = {}
""",
    "pipeline": PASS
    + """
class Pipeline(compiler.CompilerBase):
    define_pipelines = with_the_pass
options = {"pipeline_class": Pipeline}
""",
    "replaced method": PASS + "compiler.Compiler.define_pipelines = with_the_pass\noptions = {}",
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "rewrite")) for name in COMPILER_CHANGES]
)
def test_nothing_is_cached_under_a_changed_compiler(open_notebook, name):
    for constant in (1, 2):
        notebook = open_notebook()
        notebook.run(CHANGE_CONSTANTS.replace("@@", str(constant)) + COMPILER_CHANGES[name])
        notebook.portable("@njit(**options)\ndef marked(): return 1234")
        assert (notebook.value("marked()"), notebook.entries()) == (constant, [])
        notebook.close()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rewrite", "pipeline"])
def test_a_portable_change_to_the_compiler_reaches_workers(open_notebook, name):
    notebook = open_notebook()
    notebook.portable(CHANGE_CONSTANTS.replace("@@", "7") + COMPILER_CHANGES[name])
    notebook.portable("@njit(**options)\ndef marked(): return 1234")
    assert notebook.value("in_pool(marked), marked()") == (7, 7)
