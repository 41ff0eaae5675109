"""What one process has compiled, the others load."""

import time

import psutil
import pytest

from tests.compiled.notebook import counting
from tests.kernel import run_script

PIPELINE = """
@njit
def scale(x): return 3 * x

@njit
def pipeline(x): return scale(x) + 1
"""
# A test's handle on a compilation: the first process to compile `pipeline` says who it is, then waits to be let go.
HOLD_FIRST_COMPILER = """
import os, time
from numba.core import event

class Hold(event.Listener):
    def on_start(self, started):
        if started.data["dispatcher"].py_func.__name__ == "pipeline" and not os.path.exists("holder"):
            with open("holder.new", "w") as file:
                file.write(str(os.getpid()))
            os.replace("holder.new", "holder")
            while not os.path.exists("go"):
                time.sleep(0.01)

    def on_end(self, ended): pass

def start():
    event.register("numba:compile", Hold())
"""


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def compile_pipeline(notebook):
    """What the kernel has to compile to run the pipeline."""
    notebook.portable(PIPELINE)
    with notebook.compilations() as compiled:
        assert notebook.value("pipeline(2)") == 7
    return sorted(compiled.in_kernel)


@pytest.mark.core
def test_new_workers_and_the_next_kernel_compile_nothing(open_notebook):
    first = open_notebook()
    assert compile_pipeline(first) == ["pipeline", "scale"]
    with first.compilations() as compiled:
        assert first.value("in_new_worker(pipeline, 2), in_pool(pipeline, 2.5)") == (7, 8.5)
    assert sorted(compiled.in_workers) == ["pipeline", "scale"]  # for floats alone
    first.close()
    second = open_notebook()
    with second.compilations() as compiled:
        assert compile_pipeline(second) == []
        assert second.value("pipeline(2.5), scale(1)") == (8.5, 3)
    assert compiled.in_kernel == []


LOAD_AND_THEN_COMPILE = """
import pickle, numba, numpy
from numba.core.runtime import nrtdynmod, rtsys

made, make = [], nrtdynmod.create_nrt_module
nrtdynmod.create_nrt_module = lambda context: made.append(1) or make(context)
doubled = pickle.load(open("doubled.pickle", "rb"))
assert doubled(numpy.arange(3)).tolist() == [0, 2, 4] and doubled.stats.cache_hits

@numba.njit
def down(n): return 0 if n == 0 else up(n)
@numba.njit
def up(n): return 0 if n < 0 else doubled(numpy.arange(3)).sum() + down(n - 1)

assert down(4) == 24
counts = rtsys.get_allocation_stats()
assert counts.alloc == counts.free > 8, counts
print(len(made))
"""


@pytest.mark.core
def test_numbas_runtime_is_compiled_once_and_serves_code_that_is_compiled_later(tmp_path, open_notebook):
    def runtimes_compiled():
        return int(run_script(tmp_path, LOAD_AND_THEN_COMPILE, NUMBA_NRT_STATS="1"))

    notebook = open_notebook(NUMBA_NRT_STATS="1")
    notebook.portable("@njit\ndef doubled(a): return 2 * a\ndoubled(np.arange(3))")
    notebook.run("with open('doubled.pickle', 'wb') as file: pickle.dump(doubled, file)")
    assert runtimes_compiled() == 0  # the kernel has left it
    (entry,) = notebook.entries()[0].parent.glob("*.runtime")
    entry.write_bytes(entry.read_bytes()[:-100])
    assert [runtimes_compiled(), runtimes_compiled()] == [1, 0]


def start_two_workers_with_one_held(notebook):
    (notebook.folder / "holding.py").write_text(HOLD_FIRST_COMPILER, encoding="utf-8")
    notebook.portable(
        PIPELINE
        + """
def announced(x):
    import holding
    holding.start()
    open(f"started-{x}", "w").close()
    return pipeline(x)
"""
    )
    notebook.run("pools = [new_pool(), new_pool()]; first = pools[0].submit(announced, 1)")
    wait_until((notebook.folder / "holder").exists)
    notebook.run("second = pools[1].submit(announced, 2)")
    wait_until((notebook.folder / "started-2").exists)
    notebook.run("from concurrent.futures import wait; assert not wait([second], timeout=2).done")
    return psutil.Process(int((notebook.folder / "holder").read_text(encoding="utf-8")))


def test_cold_workers_compile_once_between_them(open_notebook):
    notebook = open_notebook()
    with notebook.compilations() as compiled:
        start_two_workers_with_one_held(notebook)
        (notebook.folder / "go").touch()
        assert notebook.value("first.result(), second.result()") == (4, 7)
    assert sorted(compiled.in_workers) == ["pipeline", "scale"]


@pytest.mark.slow
def test_a_killed_holder_of_the_lock_blocks_nobody(open_notebook):
    notebook = open_notebook()
    start_two_workers_with_one_held(notebook).kill()
    assert notebook.value("second.result(timeout=60)") == 7  # well within the time that a live holder is given


@pytest.mark.slow
def test_closures_compiled_in_different_processes_do_not_share_a_symbol(open_notebook):
    notebook = open_notebook()
    notebook.portable("""
        def adder(n):
            @njit
            def add(x): return x + n
            return add
        def added(n): return adder(n)(1)
    """)
    assert notebook.value("in_new_worker(added, 10), in_new_worker(added, 20)") == (11, 21)
    with notebook.compilations() as compiled:
        assert notebook.value("added(10), added(20)") == (11, 21)
    assert compiled.in_kernel == []
    notebook.portable("ten, twenty = adder(10), adder(20)\n@njit\ndef both(x): return ten(x), twenty(x)")
    assert notebook.value("both(1)") == (11, 21)


def test_a_damaged_entry_is_compiled_again(open_notebook):
    notebook = open_notebook()
    compile_pipeline(notebook)
    one, other = notebook.entries()
    damages = [
        lambda data, _: data[: len(data) // 2],
        lambda data, _: b"",
        lambda data, _: data[:-900] + bytes([data[-900] ^ 1]) + data[-899:],
        lambda _, others: others,
    ]
    for damage in damages:
        sound = one.read_bytes(), other.read_bytes()
        one.write_bytes(damage(*sound))
        other.write_bytes(damage(*reversed(sound)))
        assert compile_pipeline(notebook) == ["pipeline", "scale"]
        assert compile_pipeline(notebook) == []


SURROUNDINGS = {
    "bounds check": ("", {"NUMBA_BOUNDSCHECK": "1"}),
    "processor": ("", {"NUMBA_CPU_NAME": "generic"}),
    "numba version": ("import numba; numba.__version__ += '.post1'", {}),
    "processor of the host": ("from llvmlite import binding; binding.get_host_cpu_features = binding.FeatureMap", {}),
}


@pytest.mark.exhaustive
def test_other_surroundings_have_their_own_entries(tmp_path, open_notebook):
    def compiled_in_a_script(first="", **variables):
        log = tmp_path / "compilations.log"
        log.write_bytes(b"")
        script = f"{first}\nimport pickle; print(pickle.load(open('pipeline.pickle', 'rb'))(2))"
        assert run_script(tmp_path, script, **counting(tmp_path), **variables) == "7"
        return sorted(log.read_text(encoding="utf-8").split()[1::2])

    notebook = open_notebook()
    compile_pipeline(notebook)
    notebook.run("with open('pipeline.pickle', 'wb') as file: pickle.dump(pipeline, file)")
    assert compiled_in_a_script(NUMBA_NUM_THREADS="1") == []
    for name, (first, variables) in SURROUNDINGS.items():
        assert compiled_in_a_script(first, **variables) == ["pipeline", "scale"], name


@pytest.mark.exhaustive
def test_a_setting_changed_in_a_running_kernel_takes_effect(open_notebook):
    notebook = open_notebook()
    source = "@njit\ndef second(a): return a[1]"
    notebook.portable(source)
    assert notebook.value("second(np.arange(2)[:1])") == 1
    notebook.run("os.environ['NUMBA_BOUNDSCHECK'] = '1'")
    notebook.portable(source)
    assert notebook.attempt("second(np.arange(2)[:1])").error.startswith("IndexError")


@pytest.mark.slow
def test_code_compiled_before_loading_is_not_built_into_an_entry(open_notebook):
    callee = "from numba import njit\nX = {}\n@njit\ndef g(): return X\n"
    notebook = open_notebook(callee.format(1) + "g(); X = 2")
    notebook.portable("@njit\ndef f(): return g()")
    assert notebook.value("f()") == 1
    notebook.run(callee.format(2))
    notebook.portable("@njit\ndef f(): return g()")
    assert notebook.value("f()") == 2


@pytest.mark.exhaustive
def test_the_off_switch_and_the_size_limit(open_notebook):
    notebook = open_notebook()
    notebook.run("%config NBSafe.compile_cache = False")
    assert compile_pipeline(notebook) == compile_pipeline(notebook) == ["pipeline", "scale"]
    assert notebook.value("in_new_worker(pipeline, 2)") == 7
    assert notebook.entries() == []
    notebook.run("%config NBSafe.compile_cache = True\n%config NBSafe.compile_cache_mb = 1")
    notebook.portable("""
        def reader(table): return njit(lambda i: table[i])
        assert [reader(np.arange(10_000) + n)(1) for n in range(8)] == list(range(1, 9))
    """)
    assert 2 <= len(notebook.entries()) < 8
    assert sum(entry.stat().st_size for entry in notebook.entries()) <= 2**20
    with notebook.compilations() as compiled:
        notebook.run("reader(np.arange(10_000) + 7)(1)")  # the latest stays
    assert compiled.in_kernel == []


@pytest.mark.exhaustive
def test_a_store_that_cannot_hold_the_cache_only_costs_time(open_notebook):
    notebook = open_notebook()
    notebook.portable("def anything(): pass")
    (next((notebook.folder / "store").glob("v*")) / "compiled").write_bytes(b"not a folder")
    assert compile_pipeline(notebook) == ["pipeline", "scale"]


def test_unmarked_code_is_left_alone(notebook):
    notebook.portable("def anything(): pass")
    before = notebook.entries()
    for _ in range(2):
        with notebook.compilations() as compiled:
            notebook.run("@njit\ndef unmarked(x): return x + 1\nunmarked(1)")
        assert compiled.in_kernel == ["unmarked"]
    (notebook.folder / "library.py").write_text(
        "from numba import njit\n@njit(cache=True)\ndef cached(x): return x + 1", encoding="utf-8"
    )
    notebook.portable("import importlib; importlib.invalidate_caches(); import library; library.cached(1)")
    assert notebook.entries() == before
    assert list(notebook.folder.glob("__pycache__/library.cached-*.nbc"))


def test_loaded_code_can_be_inspected_and_recompiled(notebook):
    for _ in range(2):
        notebook.portable("STEP = 1\n@njit\ndef stepped(x): return x + STEP\nstepped(1)")
    assert notebook.value("sum(stepped.stats.cache_hits.values())") == 1
    assert "return x + STEP" in notebook.run("stepped.inspect_types()").stdout
    assert notebook.value("'stepped' in stepped.inspect_llvm(stepped.signatures[0])")
    for _ in range(2):
        notebook.portable("@cfunc('f8(f8)')\ndef callback(x): return x")
    assert notebook.value("callback.cache_hits, 'callback' in callback.inspect_llvm()") == (1, True)
    notebook.run("STEP = 2; stepped.recompile()")
    assert notebook.value("[stepped(1), *in_both(stepped, 1)]") == [3] * 3


@pytest.mark.exhaustive
def test_threaded_dask_workers_keep_each_tasks_values_while_entries_are_evicted(open_notebook):
    pytest.importorskip("distributed")
    notebook = open_notebook()
    notebook.run("%config NBSafe.compile_cache_mb = 1")
    notebook.portable("""
        @njit
        def entry(i): return TABLE[i]

        @jitclass([("position", int64)])
        class Cursor:
            def __init__(self, position): self.position = position
            def advance(self): self.position += 1

        def task(cursor):
            cursor.advance()
            return entry(cursor.position), cursor
    """)
    notebook.run("""
        from distributed import Client

        with Client(n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
            futures = {}
            for shift in [*range(8), *range(8)]:
                TABLE = np.arange(10_000) + shift
                futures |= {client.submit(task, Cursor(i), pure=False): (i + 1 + shift, i + 1) for i in range(3)}
            for future, expected in futures.items():
                found, cursor = future.result()
                assert (found, cursor.position) == expected and isinstance(cursor, Cursor)
    """)
