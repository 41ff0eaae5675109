"""A task's writes last as long as they do unmarked."""

import pytest

from tests.kernel import kernels_in
from tests.notebooks import play
from tests.workers import require, with_workers

pytestmark = pytest.mark.core

# `each(task, xs)` gives each x a task to itself. On Dask, two run at a time in one worker.
EACH = {
    "joblib": """
        from joblib import Parallel, delayed
        def each(task, xs): return Parallel(n_jobs=2, batch_size=1)(delayed(task)(x) for x in xs)
    """,
    "distributed": "def each(task, xs): return _client.gather(_client.map(task, xs, pure=False))",
}


def _kernel_with(library, tmp_path_factory):
    require(library)
    with kernels_in(tmp_path_factory.mktemp(library)) as start:
        kernel = with_workers(start(), library)
        kernel.run(EACH[library])
        kernel.run("import functools, os, threading, time, types, numpy")
        yield kernel


@pytest.fixture(scope="module")
def joblib(tmp_path_factory):
    yield from _kernel_with("joblib", tmp_path_factory)


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    yield from _kernel_with("distributed", tmp_path_factory)


WHERE_GLOBALS_ARE_COPIED = {
    "a table, a large array and a rebinding": """
        # %% portable
        import pandas
        frame, large, calls = pandas.DataFrame({"price": [1.0, 2.0]}), numpy.zeros(600_000), 0
        def write(x):
            global calls, made
            frame["price"] *= x
            large[0] += x
            calls += 1
            was_made, made = "made" in globals(), True
            time.sleep(0.02)
            return frame["price"].sum(), large[0], calls, was_made
        # %%
        for _ in range(2):
            assert (got := each(write, range(1, 6))) == [(3 * x, x, 1, False) for x in range(1, 6)], got
    """,
    "a default, a closure and an attribute of a function": """
        # %% portable
        def counted(function):
            calls = 0
            @functools.wraps(function)
            def wrapper(x):
                nonlocal calls
                calls += 1
                return calls, function(x)
            return wrapper
        @counted
        def remember(x, seen=[]):
            seen.append(x)
            remember.last = getattr(remember, "last", 0) + x
            return seen, remember.last
        # %%
        assert (got := each(remember, range(6))) == [(1, ([x], x)) for x in range(6)], got
    """,
    "a function and a method share the globals, and a class attribute starts afresh": """
        # %% portable
        RATE, OPTIONS = 1, {"shift": 0}
        class Trial:
            runs, log = 0, []
            def score(self):
                Trial.runs += 1
                Trial.log.append(RATE)
                return RATE + OPTIONS["shift"], Trial.runs, list(Trial.log)
        def trial(x):
            global RATE
            RATE = x
            OPTIONS["shift"] += x
            return Trial().score()
        # %%
        assert (got := [remote(trial, x) for x in range(5)]) == [(2 * x, 1, [x]) for x in range(5)], got
    """,
    "a cache stays, and so does what a set-up cell made": """
        # %% setup
        visits = []
        # %% portable
        options = {"shift": 0, "path": "loads.txt"}
        @functools.cache
        def model():
            with open(options["path"], "a") as loads: loads.write("x")
            return 10
        def predict(x):
            options["shift"] += x
            visits.append(x)
            return model() + options["shift"], len(visits)
        # %%
        got = each(predict, range(12))
        assert [value for value, _ in got] == list(range(10, 22)) and max(count for _, count in got) >= 6, got
        with open("loads.txt") as loads: assert len(loads.read()) <= 2
        os.remove("loads.txt")
    """,
    "a global that a cached function binds stays with it": """
        # %% portable
        MODEL = None
        @functools.cache
        def load():
            global MODEL
            MODEL = "loaded"
        def use(x): return load() or MODEL
        # %%
        assert each(use, range(6)) == ["loaded"] * 6
    """,
    "what no task writes to is loaded once": """
        # %% portable
        class Table:
            def __setstate__(self, state):
                vars(self).update(state)
                with open("tables.txt", "a") as loads: loads.write("x")
        TABLE, notes = Table(), []
        TABLE.rows = [{"n": n} for n in range(20)]
        def look_up(x):
            notes.append(x)
            return TABLE.rows[x], len(notes)
        # %%
        assert each(look_up, range(20)) == [({"n": n}, 1) for n in range(20)]
        with open("tables.txt") as loads: assert len(loads.read()) <= 4
    """,
    "an unmarked task and its portable helper": """
        # %% portable
        fitted, SLOPE = types.SimpleNamespace(intercept=0), 0
        def evaluate(): return fitted.intercept, SLOPE
        # %%
        import xml.dom.minidom
        same = fitted
        def fit(x):
            global SLOPE
            same.intercept, SLOPE = fitted.intercept + x, -x
            time.sleep(0.02)
            return evaluate(), xml.dom.minidom.__name__[-7:]
        def with_offset(offset): return lambda x: fit(x + offset)
        for task in (fit, lambda x: fit(x), with_offset(0), functools.partial(fit)):
            assert (got := each(task, range(4))) == [((x, -x), "minidom") for x in range(4)], got
    """,
    "an unmarked class sees the present values": """
        # %%
        class Meter:
            def read(self): return LEVEL
        # %% portable
        def read(x): return time.sleep(0.02) or Meter().read()
        # %%
        for LEVEL in range(3):
            assert each(read, range(4)) == [LEVEL] * 4 and remote(read, 0) == LEVEL
    """,
    "results that hold the globals": """
        # %% portable
        settings, row, FITTED = {"depth": 0}, numpy.zeros(3), 0
        def report(x):
            if x % 2:
                settings["depth"] = row[0] = x
            return settings, row[:1]
        def fit(x):
            global FITTED
            FITTED = x
            return lambda: FITTED
        # %%
        got = [(settings["depth"], row[0]) for settings, row in each(report, range(8))]
        assert got == [(x % 2 * x, x % 2 * x) for x in range(8)], got
        assert [function() for function in each(fit, range(4))] == [0, 1, 2, 3]
    """,
    "results that are views of a global table": """
        # %% portable
        import pandas
        table = pandas.DataFrame({"depth": [0.0, 0.0]})
        def column(x):
            if x % 2:
                table.loc[0, "depth"] = x
            return table["depth"].to_numpy()
        # %%
        assert (got := [view[0] for view in each(column, range(8))]) == [x % 2 * x for x in range(8)], got
    """,
    "a class that a task makes belongs to the notebook": """
        # %% portable
        import dataclasses
        from typing import ClassVar
        def field_names():
            @dataclasses.dataclass
            class Local:
                seed: "int" = 0
                made: "ClassVar[int]" = 0
            return [field.name for field in dataclasses.fields(Local)]
        # %%
        assert remote(field_names) == ["seed"]
    """,
}


@pytest.mark.parametrize("case", WHERE_GLOBALS_ARE_COPIED)
@pytest.mark.parametrize("library", ["joblib", "dask"])
def test_each_task_starts_from_the_kernels_values(request, library, case):
    if "pandas" in WHERE_GLOBALS_ARE_COPIED[case]:
        pytest.importorskip("pandas")
    play(request.getfixturevalue(library), WHERE_GLOBALS_ARE_COPIED[case])


@pytest.mark.slow
@pytest.mark.parametrize("library", ["joblib", "dask"])
def test_each_fold_trains_the_kernels_network(request, library):
    pytest.importorskip("torch")
    notebook = """
        # %% portable
        import torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(600, 600)
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.5)
        def train(fold):
            start = net.layer.bias[0].item()
            net.layer(torch.ones(600)).sum().backward()
            optimizer.step()
            return start, round(start - net.layer.bias[0].item(), 3)
        # %%
        assert (got := each(train, range(6))) == [(net.layer.bias[0].item(), 0.5)] * 6, got
    """
    play(request.getfixturevalue(library), notebook)


def test_a_global_at_the_end_of_a_long_result_outlasts_a_later_write(dask):
    notebook = """
        # %% portable
        options, grid = {"depth": 0}, numpy.zeros(4)
        def trace(): return [*([step] for step in range(3000)), options, grid[::-1]]
        def deepen(): options["depth"] = grid[0] = 1
        # %%
        future = _client.submit(trace)
        distributed.wait(future)
        each(lambda _: deepen(), range(4))
        *_, held, view = future.result()
        assert (held["depth"], view[-1]) == (0, 0)
    """
    play(dask, notebook)


@pytest.mark.slow
def test_a_result_that_views_a_global_tensor_outlasts_a_later_write(dask):
    pytest.importorskip("torch")
    notebook = """
        # %% portable
        import torch
        layer = torch.nn.Linear(2, 2)
        def weights(): return layer.state_dict(), layer.bias[:1].detach().numpy()
        def clear(): layer.bias.data.zero_()
        # %%
        future = _client.submit(weights)
        distributed.wait(future)
        each(lambda _: clear(), range(4))
        state, first = future.result()
        assert state["bias"].tolist() == layer.bias.tolist() and first[0] == layer.bias[0].item()
    """
    play(dask, notebook)


def test_what_lokys_initializer_made_stays(joblib):
    notebook = """
        # %% portable
        from joblib.externals.loky import ProcessPoolExecutor
        offset, STATE, shard = 0, {"calls": 0, "sums": numpy.zeros(600_000)}, [1, 2]
        def prepare():
            global offset, shard
            offset, shard, STATE["lock"] = 100, [5], threading.Lock()
        def use():
            global offset
            with STATE["lock"]:
                offset, STATE["calls"] = offset + 1, STATE["calls"] + 1
                STATE["sums"][0] += 1
            return offset, STATE["calls"], STATE["sums"][0], shard
        # %%
        with ProcessPoolExecutor(1, initializer=prepare) as executor:
            for _ in range(3):
                assert (got := executor.submit(use).result()) == (101, 1, 1, [5]), got
                shard.append(3)
    """
    play(joblib, notebook)


@pytest.mark.parametrize("argument", ["GRID", "HOLDER"])
def test_an_argument_that_is_a_global_keeps_joblibs_memory_mapping(joblib, argument):
    notebook = f"""
        # %% portable
        GRID = numpy.zeros(300_000)
        HOLDER = [GRID]
        def grid_in(given): return given[0] if type(given) is list else given
        def fill(given, i):
            grid_in(given)[i] = len(GRID)
            return given is {argument}, grid_in(given) is GRID
        def head(given): return grid_in(given)[:2].tolist()
        def own_head(): return GRID[:2].tolist()
        # %%
        with Parallel(n_jobs=2, mmap_mode="r+") as parallel:
            assert parallel(delayed(fill)({argument}, i) for i in range(2)) == [(True, True)] * 2
            assert parallel([delayed(head)({argument})]) == [[300_000] * 2]
        assert each(lambda _: own_head(), range(4)) == [[0, 0]] * 4
    """
    play(joblib, notebook)


def test_what_client_run_bound_stays(dask):
    notebook = """
        # %% portable
        SESSION, POOLS = None, {}
        def connect():
            global SESSION
            SESSION, POOLS["lock"] = "open", threading.Lock()
        def use(x):
            with POOLS["lock"]:
                return time.sleep(0.02) or SESSION
        # %%
        _client.run(connect)
        assert each(use, range(4)) == ["open"] * 4
        SESSION = "closed"
        assert each(use, range(4)) == ["closed"] * 4
    """
    play(dask, notebook)


def test_tasks_of_a_graph_have_their_own_globals(dask):
    notebook = """
        # %% portable
        import dask, dask.array
        params = {"depth": 0}
        def deepen(block):
            params["depth"] += 1
            time.sleep(0.02)
            return block + params["depth"]
        # %%
        assert dask.compute(*map(dask.delayed(deepen), range(4))) == (1, 2, 3, 4)
        blocks = dask.array.arange(8, chunks=2)
        assert blocks.map_blocks(deepen, meta=numpy.zeros(0, int)).compute().tolist() == list(range(1, 9))
        tasks = [dask.delayed(deepen)(x) for x in range(8)]
        assert dask.compute(*tasks, scheduler="processes", num_workers=1) == tuple(range(1, 9))
        import joblib
        with joblib.parallel_config("dask"):
            assert joblib.Parallel(batch_size=1)(map(joblib.delayed(deepen), range(6))) == list(range(1, 7))
    """
    play(dask, notebook)


def test_methods_that_overlap_and_write_are_warned_of(dask):
    dask.portable("""
        from distributed import Event
        depths = {"now": 0}
        class Search:
            def run(self, depth):
                depths["now"] = depth
                Event(f"depth {depth}").set(), Event(f"depth {1 - depth}").wait(60)
                return depths["now"]
    """)
    result = dask.attempt("each(Search().run, [0, 1])")
    assert result.value == "[0, 1]"
    assert {(each["code"], each["path"]) for each in result.warnings} == {("NB309", "depths")}


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_an_initializers_name_outlasts_a_change_in_place_and_not_a_rebinding(warm, method):
    require(method)
    notebook = f"""
        # %% portable
        data = list(range(10))
        def prepare(shard):
            global data
            data = shard
        def total(): return sum(data)
        # %%
        with multiprocessing.get_context({method!r}).Pool(1, prepare, ([1, 2],)) as pool:
            data.append(10)
            assert pool.apply(total) == 3
            data[0] = 100
            assert pool.apply(total) == 3
            data = data
            assert pool.apply(total) == 155
    """
    play(warm, notebook)


def test_a_task_that_changes_its_row_does_not_load_the_table_again(warm):
    notebook = """
        # %% portable
        import numpy
        LOADS = []
        class Row:
            __slots__ = ("tags", "weights", "__dict__")
            def __init__(self): self.tags, self.weights, self.score = set(), numpy.zeros(2), 0
        class Stamp:
            def __reduce__(self): return stamp, ()
        def stamp():
            LOADS.append(1)
            return Stamp()
        ROWS = [*(Row() for _ in range(20)), Stamp()]
        def process(row):
            row.score += 1
            row.weights += 1
            row.tags = {*row.tags, "seen"}
            return sum(each.score + each.weights[0] + len(each.tags) for each in ROWS[:-1]), len(LOADS)
        # %%
        assert (got := list(_pool.map(process, ROWS[:-1] * 2))) == [(3, 1)] * 40, got
    """
    play(warm, notebook)


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize(
    ("read", "reset"),
    [
        ("kept()", "KEPT.pop('text', None)"),
        ("kept()", "old = KEPT.pop('text', None)"),
        ("load()", "load.cache_clear()"),
    ],
)
def test_pop_and_a_hand_written_cache_clear_reach_a_workers_cache(warm, method, read, reset):
    require(method)
    notebook = f"""
        # %% portable
        import pathlib
        FILE, KEPT = pathlib.Path("version.txt"), {{}}
        def memoized(function):
            results = []
            def wrapper():
                results[:] = results or [function()]
                return results[0]
            wrapper.cache_clear = results.clear
            return wrapper
        @memoized
        def load(): return FILE.read_text()
        def kept(): return KEPT.setdefault("text", FILE.read_text())
        def task(): return {read}
        # %%
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            for text in ("old", "new"):
                FILE.write_text(text)
                {reset}
                assert pool.apply(task) == text
    """
    play(warm, notebook)


@pytest.mark.parametrize("library", ["joblib", "dask"])
def test_a_returned_function_keeps_the_globals_that_its_task_set(request, library):
    notebook = """
        # %% portable
        SETTINGS, OFFSET = {"power": 1}, 0
        def feature(x): return x ** SETTINGS["power"] + OFFSET
        def fit(power):
            SETTINGS["power"] = power
            return feature, lambda x: feature(x)
        def shift(offset):
            global OFFSET
            OFFSET = offset
            return feature
        def unchanged(_): return feature
        # %%
        assert each(unchanged, [0]) == [feature]
        assert [(direct(2), wrapped(2)) for direct, wrapped in each(fit, [2, 3, 4])] == [(4, 4), (8, 8), (16, 16)]
        assert [shifted(2) for shifted in each(shift, [10, 20])] == [12, 22] and feature(2) == 2
    """
    play(request.getfixturevalue(library), notebook)


def test_overlapping_tasks_write_to_their_own_dataclass_though_a_class_reads_it(dask):
    dask.portable("""
        import dataclasses
        @dataclasses.dataclass
        class Config:
            depth: int = 1
            rate: float = 0.1
        config = Config()
        class Tree:
            def __init__(self, depth): self.depth, self.rate = depth, config.rate
        def trial(depth):
            config.depth = depth
            time.sleep(0.3)
            return Tree(config.depth).depth
    """)
    assert dask.attempt("each(trial, [2, 3, 4, 5])").value == "[2, 3, 4, 5]"


def test_lokys_limit_on_growth_leaves_room_for_a_large_global(joblib):
    notebook = """
        # %% portable
        import sys
        FIELD = numpy.ones(1_000_000)
        def limit(_): return FIELD.size and sys.modules["joblib.externals.loky.process_executor"]._MAX_MEMORY_LEAK_SIZE
        # %%
        assert each(limit, [0])[0] >= limit(0) + FIELD.nbytes
    """
    play(joblib, notebook)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_an_initializers_name_outlasts_a_value_that_could_not_replace_it(warm, method):
    require(method)
    cell = """
        import multiprocessing, numpy, sqlite3
        from multiprocessing.shared_memory import SharedMemory
        rows, db = [1, 2, 3], None
        def start(shard, name):
            global rows, db, block, grid
            rows, db, block = shard, sqlite3.connect(":memory:"), SharedMemory(name)
            grid = numpy.ndarray(1, buffer=block.buf)
        def use():
            grid[0] += 1
            return sum(rows), db.execute("select 5").fetchone()[0]
    """
    warm.portable(cell)
    result = warm.attempt(f"""
        results = SharedMemory(create=True, size=8)
        with multiprocessing.get_context({method!r}).Pool(1, start, (rows[:2], results.name)) as pool:
            first = pool.apply(use)
            del rows
            db, grid = sqlite3.connect(":memory:"), numpy.ndarray(1, buffer=results.buf)
            print(first, pool.apply(use), grid[0])
        del grid
        results.close(); results.unlink()
    """)
    assert (result.stdout, result.error) == ("(3, 5) (3, 5) 2.0\n", None)


def test_a_worker_lets_go_of_joblibs_memory_map_as_its_task_ends(joblib):
    """Otherwise joblib waits a second at the end of each call, and then leaves the file behind."""
    notebook = """
        # %% portable
        GRID = numpy.ones(300_000)
        def file_of(grid): return grid is GRID and grid.filename
        # %%
        [name] = set(each(file_of, [GRID] * 4))
        deadline = time.monotonic() + 20
        while os.path.exists(name):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    """
    play(joblib, notebook)
