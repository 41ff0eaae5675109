"""After many like tasks, the rest share a stand-in and find the settings in a temporary file."""

import re

import pytest

from tests.snapshot.test_large_values import spooled
from tests.tasks.conftest import EXECUTOR, with_workers

LOOK = """
import decimal, os
def look(n):
    return decimal.getcontext().prec, os.environ.get("TOKEN")
"""
FILES = """
import pathlib
from nbsafe.tasks.kernel.dispatch import Dispatcher
def files():
    return [pathlib.Path(each) for each in Dispatcher.here().settings_files.paths.values()]
"""


def test_settings_follow_every_task_and_the_environment_is_in_no_file(kernel):
    with_workers(kernel, "spawn").portable(LOOK)
    kernel.run(FILES + "os.environ['TOKEN'] = 'hunter2'")
    for precision in (5, 28, 5):
        kernel.run(f"decimal.getcontext().prec = {precision}")
        assert kernel.value("set(pool.imap(look, range(300)))") == {(precision, "hunter2")}
    assert kernel.value("[b'hunter2' in file.read_bytes() for file in files()]") == [False, False]


def test_a_long_map_keeps_its_file_until_it_ends_and_no_password_is_in_it(start_kernel, tmp_path):
    kernel = start_kernel(**dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(tmp_path / "tmp")))
    kernel.portable(LOOK + "def wait(n):\n    while not os.path.exists('go'): time.sleep(0.01)\n    return look(n)")
    kernel.run("""
        import concurrent.futures, gc, multiprocessing, time
        os.environ["TOKEN"], decimal.getcontext().prec, spawn = "hunter2", 5, multiprocessing.get_context("spawn")
        pool, executor = spawn.Pool(1), concurrent.futures.ProcessPoolExecutor(1, spawn)
        results = [pool.imap(wait, range(300)), pool.map_async(wait, range(300), 1), executor.map(wait, range(300))]
        gc.collect()
    """)
    files = spooled(tmp_path)
    assert files and not any(b"hunter2" in file.read_bytes() for file in files)
    (tmp_path / "go").touch()
    assert kernel.value("{*results[0], *results[1].get(), *results[2]}") == {(5, "hunter2")}
    kernel.run("gc.collect()")
    assert spooled(tmp_path) == []


def test_a_file_that_has_gone_is_told_of_and_not_named_again(kernel):
    with_workers(kernel, "spawn").portable(LOOK)
    kernel.run(FILES + "decimal.getcontext().prec = 5")
    result = kernel.attempt("""
        list(pool.imap(look, range(300)))
        pool.map(abs, range(300), 1)
        files()[0].unlink()
        list(pool.imap(look, range(300)))
    """)
    assert result.error is None
    assert [warning["code"] for warning in result.warnings] == ["NB306"]
    assert kernel.value("set(pool.imap(look, range(300)))") == {(5, None)}


def test_each_late_failure_names_its_item_and_runs_again_with_it(kernel):
    with_workers(kernel, "spawn").portable("""
        def check(n):
            if n in (1250, 1251, 1699):
                print("at", n)
                raise ValueError(n)
            return n
    """)
    result = kernel.run("""
        items = [*range(1000, 1400), "a" * 5000, [1], *range(1402, 1700)]
        results, good, texts = pool.imap(check, items), [], []
        for _ in items:
            try:
                good.append(next(results))
            except ValueError as error:
                texts.append(error.__cause__.tb)
        assert good == [each for each in items if each not in (1250, 1251, 1699)]
    """)
    assert sorted(result.stdout.splitlines()) == ["at 1250", "at 1251", "at 1699"]
    for place, text in zip((250, 251, 699), kernel.value("texts"), strict=True):
        assert f"Item {place} of Pool.imap" in text
        assert kernel.attempt(re.search(r"%portable debug \d+", text)[0]).error == f"ValueError: {1000 + place}"


def test_a_tight_loop_of_submits_sees_each_change_at_once(kernel):
    kernel.run(EXECUTOR.format("spawn"))
    kernel.portable("""
        import decimal
        OFFSET, TABLE = 0, {"deep": [0]}
        def look(n):
            return n, OFFSET, TABLE["deep"][0], look.mark, decimal.getcontext().prec
        look.mark = 0
    """)
    kernel.run("""
        from nbsafe.libraries.calls import TightLoop
        TightLoop._GAP = 60
        futures, expected = [], []
        for n in range(2400):  # between two changes, there is room for a series to begin
            OFFSET += n % 1200 == 299
            TABLE["deep"][0] += n % 1200 == 599
            look.mark += n % 1200 == 899
            decimal.getcontext().prec += n % 1200 == 1199
            futures.append(pool.submit(look, n))
            expected.append(look(n))
        assert [future.result() for future in futures] == expected
    """)


LONG_CALLS = {
    "submit": "[each.result() for each in [pool.submit(check, n, 'text') for n in range(700)]]",
    "map": "list(pool.map(check, range(700), ['text'] * 700))",
}


@pytest.mark.core
@pytest.mark.parametrize("call", LONG_CALLS)
def test_a_late_failure_in_an_executor_runs_again_with_its_arguments(start_kernel, tmp_path, call):
    kernel = start_kernel(**dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(tmp_path / "tmp")))
    kernel.run(EXECUTOR.format("spawn") + "from nbsafe.libraries.calls import TightLoop\nTightLoop._GAP = 60")
    kernel.portable("def check(n, text):\n    if n == 650:\n        raise ValueError(n, text)\n    return n")
    result = kernel.attempt(LONG_CALLS[call])
    assert ("Item 650 of" if call == "map" else "A task of ProcessPoolExecutor.submit") in result.traceback
    assert kernel.attempt("%portable debug").error == "ValueError: (650, 'text')"
    kernel.run("pool.shutdown()")
    kernel.run("import gc, sys\nsys.last_value = sys.last_exc = sys.last_traceback = None\ngc.collect()")
    assert spooled(tmp_path) == []


def test_a_tight_loop_sends_each_tasks_output_where_it_belonged_at_its_submit(kernel):
    kernel.run(EXECUTOR.format("spawn"))
    kernel.portable("def say(n):\n    if n % 100 in (97, 98):\n        print(n, end='')")
    result = kernel.run("""
        import contextlib, io
        from nbsafe.libraries.calls import TightLoop
        TightLoop._GAP, aside = 60, io.StringIO()
        futures = [pool.submit(say, n) for n in range(300)]
        with contextlib.redirect_stdout(aside):
            futures += [pool.submit(say, n) for n in range(300, 600)]
        futures += [pool.submit(say, n) for n in range(600, 900)]
        assert {future.result() for future in futures} == {None}
    """)
    said = [n for n in range(900) if n % 100 in (97, 98)]
    assert sorted(map(int, kernel.value("aside.getvalue()").split())) == said[6:12]
    assert sorted(map(int, result.stdout.split())) == said[:6] + said[12:]


LEVEL = "import logging\ndef level(n): return logging.getLogger('survey').getEffectiveLevel()"


def test_a_tight_loop_keeps_a_new_log_level(kernel):
    """The check that a level is unchanged must not hold again once the new one has been read."""
    kernel.run(EXECUTOR.format("spawn"))
    kernel.portable(LEVEL)
    kernel.run("""
        from nbsafe.libraries.calls import TightLoop
        TightLoop._GAP, futures = 60, []
        for n in range(900):
            if n % 300 == 0:
                logging.getLogger("survey").setLevel(10 + n // 30)
            futures.append(pool.submit(level, n))
        assert [future.result() for future in futures] == [10] * 300 + [20] * 300 + [30] * 300
    """)


def test_each_new_pool_in_a_cell_has_the_log_level_of_its_time(kernel):
    kernel.portable(LEVEL)
    kernel.run("""
        import multiprocessing
        for wanted in (40, 10):
            logging.getLogger("survey").setLevel(wanted)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.map(level, [0]) == [wanted]
    """)


def test_ending_a_pool_after_unloading_loads_none_of_its_waiting_tasks_in_the_kernel(kernel):
    kernel.portable("import time\ndef wait(n):\n    time.sleep(60 * (n == 150))")
    kernel.run("""
        import multiprocessing
        from nbsafe.snapshot.receiving.process import state
        pool = multiprocessing.get_context("spawn").Pool(1)
        results = pool.imap(wait, range(200))
        assert [next(results) for _ in range(150)] == [None] * 150
    """)
    kernel.run("%unload_ext nbsafe")
    kernel.run("pool.terminate()\nassert not state.is_in_task")
