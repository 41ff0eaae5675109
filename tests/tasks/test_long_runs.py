"""In a long map or a loop of submits, each task still has its own values, settings, output and failure."""

import re

import pytest

from tests.snapshot.test_large_values import spooled
from tests.tasks.conftest import EXECUTOR, with_workers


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
        futures, expected = [], []
        for n in range(240):
            OFFSET += n % 120 == 29
            TABLE["deep"][0] += n % 120 == 59
            look.mark += n % 120 == 89
            decimal.getcontext().prec += n % 120 == 119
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
    kernel.run(EXECUTOR.format("spawn"))
    kernel.portable("def check(n, text):\n    if n == 650:\n        raise ValueError(n, text)\n    return n")
    result = kernel.attempt(LONG_CALLS[call])
    assert ("Item 650 of" if call == "map" else "A task of ProcessPoolExecutor.submit") in result.traceback
    assert kernel.attempt("%portable debug").error == "ValueError: (650, 'text')"
    kernel.run("pool.shutdown()")
    kernel.run("import gc, sys\nsys.last_value = sys.last_exc = sys.last_traceback = None\ngc.collect()")
    assert spooled(tmp_path) == []


def test_a_tight_loop_sends_each_tasks_output_where_it_belonged_at_its_submit(kernel):
    kernel.run(EXECUTOR.format("spawn"))
    kernel.portable("def say(n):\n    if n % 100 in (97, 98):\n        print(n)")
    result = kernel.run("""
        import contextlib, io
        aside = io.StringIO()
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
        futures = []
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


def test_ending_a_pool_after_unloading_gives_the_kernel_none_of_its_waiting_tasks_settings(kernel):
    kernel.portable("import time\ndef wait(n):\n    time.sleep(60 * (n == 150))")
    kernel.run("""
        import multiprocessing
        __import__("os").environ["STAGE"] = "before"
        pool = multiprocessing.get_context("spawn").Pool(1)
        results = pool.imap(wait, range(200))
        assert [next(results) for _ in range(150)] == [None] * 150
    """)
    kernel.run("%unload_ext nbsafe")
    kernel.run("import os\nos.environ['STAGE'] = 'after'\npool.terminate()\nassert os.environ['STAGE'] == 'after'")
