"""Every cell is recorded as it runs. An unmarked one must not be able to tell."""

import sys

import pytest

from tests.notebooks import play

pytestmark = pytest.mark.core


@pytest.fixture(scope="module")
def notebook(_spawning):
    _spawning.portable("def something_portable(): pass")
    return _spawning


def test_none_of_the_users_code_runs(notebook):
    source = """
        calls = []
        class Spy:
            def __init__(self): self.rows = [1]
            def __getattribute__(self, name):
                calls.append(name)
                return object.__getattribute__(self, name)
            def __getstate__(self): calls.append("getstate")
            def __reduce_ex__(self, protocol): calls.append("reduce")
            def __eq__(self, other): calls.append("eq")
            def __hash__(self): calls.append("hash"); return 0
            def __len__(self): calls.append("len"); return 0
        spy = Spy()
        held = {"spies": [spy]}
        def using(*given): return lambda function: held and function
        @using(spy, held["spies"])
        def watched(first=spy, second=held): pass
        class Watched:
            attribute = spy
    """
    notebook.run(source)
    assert notebook.value("calls") == []


def test_nothing_is_kept_alive_or_copied_if_it_is_large(notebook):
    pytest.importorskip("numpy")
    source = """
        import gc, numpy as np, tracemalloc, weakref
        class Small: pass
        large, small = np.ones(4_000_000), Small()
        nested = {"rows": [large, small]}
        def ignoring(*given): return lambda function: function
        tracemalloc.start()
        @ignoring(large[::2], nested, small)
        def survivor(): pass
        class Holder:
            data = large
            def read(self, rows=nested): pass
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        references = list(map(weakref.ref, (large, small, Holder, Holder.read)))
        del large, small, nested, Holder
        gc.collect()
        alive = [each() is not None for each in references]
    """
    notebook.run(source)
    assert notebook.value("alive, peak < 8_000_000") == ([False] * 4, True)


def test_a_call_that_only_has_a_registrars_name_copies_nothing(notebook):
    pytest.importorskip("numpy")
    source = """
        import numpy as np, tracemalloc
        class Polygon: pass
        def box(x): return Polygon()
        xs, grid = np.ones(100_000), []
        tracemalloc.start()
        for i in range(50):
            square = box(xs[i])
            grid.append(square)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    """
    notebook.run(source)
    assert notebook.value("peak") < 8_000_000


def test_a_list_of_long_strings_is_not_kept_alive(notebook):
    notebook.run("import sys\nTEXTS = [str(n) * 600_000 for n in range(10)]\nfirst = TEXTS[0]")
    before = notebook.value("sys.getrefcount(first)")
    notebook.run("def count(n=len(TEXTS)): pass")
    assert notebook.value("sys.getrefcount(first)") == before


def test_the_bytecode_of_an_unmarked_function_is_untouched(notebook):
    source = "def resets(x=[1]):\n    global MEMO\n    MEMO = None\n    STATE['a'] = 1\n    STATE.clear()"
    notebook.run(source)
    notebook.run(f"plain = {{}}; exec({source!r}, plain)")
    assert notebook.value("resets.__code__.co_code == plain['resets'].__code__.co_code")


def test_a_loop_is_rewritten_only_where_it_stores_into_what_a_function_reads(notebook):
    notebook.portable("def reads(): return WATCHED")
    loop = "import sys\n{0} = {{}}\nfor n in range(3):\n    {0}[n] = len(sys._getframe().f_code.co_names)\n{0}[0]"
    assert int(notebook.run(loop.format("ignored")).value) < int(notebook.run(loop.format("WATCHED")).value)


RESETS = {
    "an item": ("STATE['model'] = None", True),
    "a slice": ("del SEEN[:]", True),
    "one of several targets": ("n, (STATE['model'], m) = 1, (None, 2)", True),
    "a loop's variable": ("for STATE in [STATE]: pass", True),
    "as the last expression": ("SEEN.clear()", True),
    "in a portable function": ("reset()", True),
    "in one that mentions a word of numba's": ("reset_and_vectorize()", True),
    "in a timed cell": ("%%time\nSEEN.clear()", True),
    "a branch that is not taken": ("if not STATE:\n    SEEN.clear()", False),
    "a local of the same name": ("shadowing()", False),
    "a library's function of the same name": ("import turtledemo as other; other.reset = int; other.reset()", False),
    "a statement that fails": ("try:\n    STATE['model'] = 1 / 0\nexcept ZeroDivisionError: pass", False),
}


@pytest.mark.parametrize("case", RESETS)
def test_a_reset_counts_if_and_only_if_it_runs(notebook, case):
    statement, is_reset = RESETS[case]
    source = """
        STATE, SEEN = {"model": None}, []
        def fill():
            was_filled = bool(STATE["model"] and SEEN)
            STATE["model"] = "built"
            SEEN.append(1)
            return was_filled
        def reset(): STATE["model"] = None
        def reset_and_vectorize(np=None):
            SEEN.clear()
            return np and np.vectorize(abs)
        def shadowing():
            SEEN = [1]
            SEEN.clear()
    """
    notebook.portable(source)
    assert notebook.value("remote(fill), remote(fill)") == (False, True)
    notebook.run(statement)
    assert notebook.value("remote(fill)") is not is_reset


def test_a_function_that_logs_resets_runs_in_a_process_that_has_no_log(notebook):
    notebook.portable(
        "def make():\n    def counts():\n        global COUNT\n        COUNT = 5\n        return COUNT\n    return counts"
    )
    assert notebook.value("remote(make())") == 5


def test_what_stands_below_load_ext_in_its_own_cell_is_recorded(start_kernel):
    kernel = start_kernel(load=False)
    kernel.run("%load_ext nbsafe\nimport functools\n@functools.cache\ndef cube(x): return x**3\ncube(2)")
    kernel.run("%portable add cube")
    kernel.run("import multiprocessing\npool = multiprocessing.get_context('spawn').Pool(1)")
    assert kernel.value("pool.apply(cube, (3,)), '__call__' in vars(type(get_ipython().compile).__mro__[1])") == (
        27,
        False,
    )


def test_a_workers_traceback_names_a_timed_cell_and_the_editors_line(notebook):
    notebook.run("%%portable\n%%time\ndef fails():\n    raise KeyError('here')")
    count = notebook.value("len(In) - 2")
    assert f"In [{count}], line 4" in notebook.attempt("remote(fails)").traceback.replace("In[", "In [")


def test_auto_covers_the_rest_of_a_cell(notebook):
    notebook.run("def above(): pass\n%portable auto\ndef below(): return 2\n%portable auto off")
    assert notebook.value("above.__module__, remote(below)") == ("__main__", 2)


def test_a_large_table_as_a_default_is_not_read(notebook):
    pytest.importorskip("pandas")
    notebook.run("import pandas as pd, time\ntable = pd.DataFrame({'a': range(10**6), 'b': pd.Series([None] * 10**6)})")
    notebook.run("start = time.process_time(); table.copy(); one_copy = time.process_time() - start")
    notebook.portable(
        "start = time.thread_time()\ndef look(rows=table): return len(rows)\ntook = time.thread_time() - start"
    )
    assert notebook.value("took < one_copy + 0.03, remote(look)") == (True, 10**6)
    notebook.run("del table, look")


def test_only_strings_that_are_evaluated_name_globals(notebook):
    source = '''
        # %%
        token, rows = "secret", [1]
        # %% portable
        import sys
        class Net:
            """Needs no token."""
            def eval(self): return self
        def eval(net): return net.eval()
        def score(net):
            """Switch to eval mode: token ~ rows"""
            eval(net), str("takes ~5 s on these rows"), str("token"), str("mail me@token.org")
            return sorted({"tok" "en", "ro" "ws"} & sys._getframe().f_globals.keys())
        # %%
        assert remote(score, Net()) == []
        del eval
    '''
    play(notebook, source)


def test_a_module_goes_by_the_name_under_which_it_was_imported(notebook):
    notebook.portable(
        "import _pydecimal, decimal\ndef is_python(): return hasattr(_pydecimal.Decimal.sqrt, '__code__')"
    )
    assert notebook.value("remote(is_python)") is True


@pytest.mark.skipif(sys.version_info < (3, 15), reason="the syntax is new in Python 3.15")
def test_a_lazy_import_stays_lazy_in_the_kernel_and_works_in_a_worker(notebook):
    source = """
        lazy import colorsys, no_such_module
        lazy from functools import cache as remembered
        lazy from graphlib import TopologicalSorter as Sorter
        @remembered
        def lazily(optional=False):
            return colorsys.ONE_THIRD, Sorter.__name__, optional and no_such_module.anything
    """
    notebook.portable(source)
    assert notebook.value("remote(lazily)") == (1 / 3, "TopologicalSorter", False)
    assert notebook.value("type(globals()['colorsys']).__name__") == "lazy_import"
    notebook.run("lazy from functools import lru_cache\n@lru_cache\ndef added(): return colorsys.ONE_SIXTH")
    notebook.run("%portable add added")
    assert notebook.value("remote(added)") == 1 / 6


def test_workers_stop_running_a_set_up_cell_that_was_deleted(notebook):
    notebook.run("%%portable --setup\nimport os\nOWNER = os.getpid()", cell_id="doomed")
    notebook.portable("def is_own(): return OWNER == os.getpid()")
    assert notebook.value("remote(is_own)") is True
    content = {"code": "pass", "silent": False}
    request = notebook.client.session.msg("execute_request", content, metadata={"deletedCells": ["unknown", "doomed"]})
    notebook.client.shell_channel.send(request)
    assert "no longer run the set-up cell" in notebook.collect(request["header"]["msg_id"]).stdout
    assert notebook.value("remote(is_own)") is False
