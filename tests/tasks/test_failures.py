"""A worker's traceback says where and on which item, and `%portable debug` runs that item again."""

import importlib
import re
import sys

import pytest

from nbsafe.tasks import tracebacks

PARSE = """
import json
def parse(text):
    record = json.loads(text)
    return record
"""
TEXTS = "texts = ['1'] * 7 + ['{pass' + 'word'] + ['2'] * 4"
BATCHES = "joblib.Parallel(2, {}, batch_size=3)(map(joblib.delayed(parse), texts))"
INNERMOST = "[frame.f_locals['text'] for frame, _ in traceback.walk_tb(sys.last_traceback) if 'text' in frame.f_locals"
INNERMOST += " and frame.f_code.co_name == 'parse']"


def debugged(kernel, command="%portable debug"):
    """The argument that `%debug` would show in `parse`."""
    result = kernel.attempt(command)
    assert result.error.startswith("JSONDecodeError"), result.stderr
    kernel.run("import sys, traceback")
    return kernel.value(INNERMOST)[0]


@pytest.mark.core
def test_a_traceback_names_the_cell_and_the_item(anywhere):
    anywhere.portable(PARSE)
    count = anywhere.value("len(In) - 2")
    anywhere.run(TEXTS)
    result = anywhere.attempt("each(parse, texts)")
    assert re.search(rf"In ?\[{count}\](, line 4| in parse)", result.traceback), result.traceback
    assert re.search(r"Item 7 of \S+ \(counting from 0\) failed", result.traceback), result.traceback
    assert "password" not in result.traceback, result.traceback
    if anywhere.value("__import__('IPython').version_info >= (8,)"):  # IPython 7 shows its own frames by their files
        assert not re.search(r"ipykernel_\d+", result.traceback), result.traceback
    assert debugged(anywhere) == "{password"


@pytest.mark.parametrize(
    ("workers", "call"),
    [
        ("spawn", "list(pool.imap(parse, iter(texts)))"),
        ("spawn", "list(pool.imap_unordered(parse, texts, 5))"),
        ("spawn", "pool.starmap(parse, zip(texts))"),
        ("forkserver", "list(pool.map(parse, texts))"),
        ("fork", BATCHES.format("'multiprocessing'")),
        ("dask", "with joblib.parallel_config('dask'): " + BATCHES.format("None")),
        ("dask", "client.gather(client.map(parse, client.scatter(texts, hash=False), batch_size=5))"),
    ],
)
def test_each_kind_of_map_counts_its_items(kernel_with, workers, call):
    kernel = kernel_with(workers)
    kernel.portable(PARSE)
    kernel.run(f"import joblib\n{TEXTS}")
    result = kernel.attempt(call)
    assert "Item 7 of" in result.traceback, result.traceback
    assert not re.search(r"ipykernel_\d+", result.traceback), result.traceback
    assert debugged(kernel) == "{password"


@pytest.mark.parametrize("workers", ["spawn", "forkserver", "dask"])
def test_debug_takes_the_failure_that_was_shown_or_one_by_number(kernel_with, workers):
    kernel = kernel_with(workers)
    kernel.portable(PARSE)
    kernel.run("waits = [start(parse, text) for text in ('{a', '{b', '{c')]")
    last = kernel.attempt("waits[2]()").traceback
    assert "A task of" in kernel.attempt("waits[1]()").traceback
    assert debugged(kernel) == "{b"
    assert debugged(kernel, re.search(r"%portable debug \d+", last)[0]) == "{c"


@pytest.mark.parametrize("workers", ["spawn", "forkserver", "joblib"])
def test_items_are_counted_when_they_are_part_of_a_global(kernel_with, workers):
    kernel = kernel_with(workers)
    kernel.portable("""
        ROWS = [[n] for n in range(9)]
        def invert(row):
            assert any(row is each for each in ROWS)
            return 1 / (row[0] - 4)
    """)
    result = kernel.attempt("each(invert, ROWS)")
    assert result.error.startswith("ZeroDivisionError")
    assert "Item 4 of" in result.traceback


def test_debug_runs_a_task_from_inside_a_dask_graph(kernel_with):
    kernel = kernel_with("dask")
    kernel.portable(PARSE)
    result = kernel.attempt("import dask\ndask.delayed(parse)(dask.delayed(str.lower)('{X')).compute()")
    assert "%portable debug" in result.traceback
    assert debugged(kernel) == "{x"


def test_debug_keeps_a_keyword_that_only_another_of_dasks_methods_takes(kernel_with):
    kernel = kernel_with("dask")
    kernel.portable("def load(batch_size):\n    raise ValueError(batch_size)")
    kernel.attempt("client.submit(load, batch_size=32, pure=False).result()")
    assert kernel.attempt("%portable debug").error == "ValueError: 32"


def test_a_dask_traceback_points_at_the_line_that_failed(kernel_with):
    kernel = kernel_with("dask")
    kernel.portable("def invert(x):\n    y = x + 0\n    z = 1 / y\n    return z")
    traceback = kernel.attempt("remote(invert, 0)").traceback
    assert re.search(r"-> 4 +z = 1 / y", traceback), traceback
    assert "nbsafe" not in traceback.replace("nbsafe-", "") or sys.version_info < (3, 11), traceback


def test_a_finished_dask_task_does_not_keep_its_arguments(kernel_with):
    kernel = kernel_with("dask")
    kernel.portable(PARSE)
    kernel.run(
        """
        import gc, weakref
        given = client.scatter("[1]", hash=False)
        done, reference = client.submit(parse, given), weakref.ref(given)
        del given
        done.result()
        deadline = time.monotonic() + 30
        while reference() is not None and time.monotonic() < deadline:
            gc.collect()
    """,
        timeout=60,
    )
    assert kernel.value("done.result(), reference()") == ([1], None)


def test_debug_gives_the_result_of_a_task_that_fails_only_in_workers(kernel_with):
    kernel = kernel_with("spawn")
    kernel.portable("def picky(pid):\n    assert pid == os.getpid()\n    return 42")
    assert kernel.attempt("remote(picky, os.getpid())").error.startswith("AssertionError")
    kernel.portable("def picky(pid):\n    return 0")
    result = kernel.run("%portable debug")
    assert result.value == "42"
    assert "redefined" in result.stdout
    assert "did not fail" in result.stdout


def test_debug_leaves_the_notebooks_data_alone(kernel_with):
    kernel = kernel_with("spawn")
    kernel.portable("""
        UNSET, rows = object(), [[1, 2], [5, 0]]
        def invert(row, default):
            return 1 / row.pop() if default is UNSET else default
    """)
    kernel.attempt("pool.starmap(invert, [(row, UNSET) for row in rows], 1)")
    for _ in range(2):
        assert kernel.attempt("%portable debug").error.startswith("ZeroDivisionError")
    assert kernel.value("rows") == [[1, 2], [5, 0]]


def test_a_task_that_calls_exit_is_named(kernel):
    kernel.portable("import multiprocessing, sys\ndef check(n): return n < 2 or sys.exit('bad input')")
    result = kernel.attempt("with multiprocessing.get_context('spawn').Pool(1) as pool: pool.map(check, range(3))")
    assert "item 2 of Pool.map (counting from 0) ended with exit code 1" in result.error
    assert "Running item 2 of Pool.map" in kernel.attempt("%portable debug").stdout


def test_a_pool_raises_the_exception_as_the_task_did(kernel_with):
    kernel = kernel_with("spawn")
    kernel.portable("def fail():\n    raise ValueError('bad') from KeyError('key')")
    kernel.run("try:\n    remote(fail)\nexcept ValueError as error:\n    caught = error")
    assert kernel.value("caught.args, vars(caught)") == (("bad",), {})
    assert "KeyError: 'key'" in kernel.value("str(caught.__cause__)")


def test_an_unmarked_tasks_failure_is_left_alone(kernel):
    kernel.portable(PARSE)
    result = kernel.attempt("import joblib\njoblib.Parallel(2)([joblib.delayed(int)('x')])")
    assert result.error.startswith("ValueError")
    assert "%portable" not in result.traceback
    assert "No portable task has failed" in kernel.attempt("%portable debug").stderr
    assert "not among the latest" in kernel.attempt("%portable debug 99").stderr
    assert "takes nothing, or the number" in kernel.attempt("%portable debug parse").stderr


@pytest.mark.parametrize("module", tracebacks.HOLDERS)
def test_each_library_still_keeps_a_tracebacks_text_where_it_did(module):
    holder = getattr(pytest.importorskip(module), tracebacks.HOLDERS[module])
    assert "text" in holder("text").tb


def test_dasks_worker_still_has_the_function_that_runs_a_task():
    from nbsafe.libraries.dask.running import task_runner_name

    pytest.importorskip("distributed")
    assert task_runner_name(importlib.import_module("distributed.worker"))
