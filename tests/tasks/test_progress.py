"""A long map shows its progress, and one that fails, crashes or is stopped keeps what had finished."""

import re
import sys
import time

import pexpect
import pytest

from tests.kernel import environment
from tests.tasks.conftest import with_workers

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
JOBLIB = "joblib.Parallel(2, batch_size=3{})(joblib.delayed(step)(n) for n in range(8))"
MAPS = {
    "Pool.map": ("spawn", "pool.map(step, range(8), 3)"),
    "Pool.starmap": ("spawn", "pool.starmap(step, zip(range(8)), 3)"),
    "Pool.map_async": ("spawn", "pool.map_async(step, range(8), 3).get()"),
    "Pool.imap": ("spawn", "list(pool.imap(step, range(8)))"),
    "Pool.imap_unordered": ("spawn", "list(pool.imap_unordered(step, iter(range(8)), 3))"),
    "executor.map": ("forkserver", "list(pool.map(step, range(8), chunksize=3))"),
    "joblib": ("joblib", JOBLIB.format("")),
    "joblib's generator": ("joblib", f"""list({JOBLIB.format(", return_as='generator'")})"""),
    "joblib's Pool": ("fork", JOBLIB.format(", backend='multiprocessing'")),
}
# The last item waits until the kernel has all the results that come before its own chunk.
STEP = """
import glob, joblib, nbsafe, signal
class Square(int):
    pass
def step(n):
    if n == 7:
        while len(glob.glob("began*")) < 7:
            time.sleep(0.01)
        time.sleep(1)
        {ending}
    open(f"began{{n}}", "w").close()
    return Square(n * n)
"""


def define_slow(kernel, seconds, result):
    """Defines the task `slow`, and gives the file to which it adds a byte as each item starts."""
    log = kernel.folder / "started"
    log.write_bytes(b"")
    kernel.portable(f"""
        import multiprocessing, nbsafe
        def slow(n):
            with open("started", "a") as log:
                log.write("x")
            time.sleep({seconds})
            return {result}
    """)
    return log


def prepared(kernel, ending):
    for file in kernel.folder.glob("began*"):
        file.unlink()
    kernel.portable(STEP.format(ending=ending))
    return kernel


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=pytest.mark.core) if each == "Pool.map" else each for each in MAPS]
)
def test_the_results_before_a_failure_are_kept_by_position(kernel_with, name):
    workers, call = MAPS[name]
    kernel = prepared(kernel_with(workers), "raise ValueError('diverged')")
    result = kernel.attempt(call)
    assert result.error == "ValueError: diverged"
    assert (
        result.stdout == "7 items had finished. `import nbsafe; nbsafe.finished()` gives their results, by position.\n"
    )
    assert kernel.run("each(step, [1])\nprint('later')").stdout == "later\n"
    assert kernel.value("nbsafe.finished(), {type(each) is Square for each in nbsafe.finished().values()}") == (
        {n: n * n for n in range(7)},
        {True},
    )


@pytest.mark.parametrize("name", ["Pool.map", "Pool.imap", "executor.map", "joblib"])
def test_a_long_call_shows_a_line_that_goes_away(kernel_with, name):
    workers, call = MAPS[name]
    result = prepared(kernel_with(workers), "time.sleep(1.6)").run(f"_ = {call}")
    assert any(
        re.fullmatch(r"step  █{17}░{3}  7 of 8  0:\d\d so far, about 0:\d\d left", each) for each in result.statuses
    )
    assert (result.statuses[-1], result.stdout, result.displays) == ("", "", [])


def test_short_calls_unmarked_tasks_and_the_setting_show_none(kernel_with):
    kernel = kernel_with("spawn")
    kernel.portable("def nap(seconds):\n    time.sleep(seconds)")
    assert not kernel.run("for _ in range(50): pool.map(nap, [0.05] * 2)").statuses
    assert not kernel.run("pool.map(time.sleep, [2.3])").statuses
    kernel.run("%config NBSafe.progress = False")
    result = kernel.run("pool.map(nap, [2.3])")
    kernel.run("%config NBSafe.progress = True")
    assert not result.statuses


@posix_only
def test_a_terminal_gets_the_line_as_text_and_is_left_clean(tmp_path):
    cells = [
        "%load_ext nbsafe",
        "%%portable\nimport time\ndef nap(seconds): time.sleep(seconds)",
        "import multiprocessing\nwith multiprocessing.get_context('spawn').Pool(1) as pool: pool.map(nap, [0, 3], 1)",
    ]
    source = f"import IPython\nfor cell in {cells}: IPython.InteractiveShell.instance().run_cell(cell).raise_error()"
    (tmp_path / "script.py").write_text(f"if __name__ == '__main__':\n    exec({source!r})", "utf-8")
    shown, status = pexpect.run(sys.executable + " script.py", 120, True, cwd=tmp_path, env=environment(tmp_path))
    assert status == 0 and b"1 of 2" in shown and re.search(rb"\r +\r$", shown), shown


def test_a_call_that_succeeds_holds_nothing_and_a_streamed_one_holds_little(kernel_with):
    kernel = kernel_with("spawn")
    kernel.portable("class Block(list):\n    pass\ndef block(size):\n    return Block([bytes(size)])")
    kernel.run("""
        import threading, weakref
        first = weakref.ref(pool.map(block, [1, 2])[0])
        turns, seen, most = threading.Semaphore(2), [], 0
        for each_block in pool.imap(block, (2**23 for _ in range(30) if turns.acquire())):
            seen.append(weakref.ref(each_block))
            most = max(most, sum(each() is not None for each in seen))
            turns.release()
        del each_block
    """)
    assert kernel.value("first() is None, most < 15, sum(each() is not None for each in seen) <= 1") == (True,) * 3


@posix_only
@pytest.mark.parametrize("name", ["Pool.map", "executor.map", "joblib"])
def test_a_dead_workers_error_names_its_item_and_debug_asks_first(kernel, name):
    workers, call = MAPS[name]
    with_workers(kernel, workers).run("KERNEL = os.getpid()")
    prepared(kernel, "os.getpid() == KERNEL or os.kill(os.getpid(), signal.SIGKILL)").attempt("each(step, ['older'])")
    result = kernel.attempt(call)
    assert re.search(r"item 7 of \S+ \(counting from 0\) was killed by SIGKILL. .* memory", result.traceback)
    assert kernel.value("nbsafe.finished()").items() >= {n: n * n for n in range(6)}.items()
    question = kernel.attempt("%portable debug").stderr
    assert "item 7" in question and "may kill the kernel" in question
    assert kernel.run(re.search(r"%portable debug \d+ --yes", question)[0]).value == "49"


@pytest.mark.parametrize("workers", ["spawn", "forkserver", "dask"])
def test_debug_does_not_run_an_older_failure_for_an_unmarked_tasks(kernel_with, workers):
    kernel = kernel_with(workers)
    kernel.portable("def fail():\n    raise ValueError('older')")
    kernel.attempt("remote(fail)")
    kernel.attempt("remote(int, 'x')")
    result = kernel.attempt("%portable debug")
    assert result.error is None and "not raised by a portable task" in result.stderr


@posix_only
@pytest.mark.parametrize(
    ("workers", "call"),
    [
        ("spawn", "pool.map(slow, range(200), 1)"),
        ("spawn", "pool.map(slow, range(200), 50)"),
        ("spawn", "for _ in pool.imap(slow, __import__('itertools').count()): pass"),
        ("forkserver", "list(pool.map(slow, range(200), chunksize=50))"),
    ],
)
@pytest.mark.parametrize("whole_group", [False, True], ids=["as on Windows", "as on POSIX"])
def test_after_the_stop_button_no_waiting_item_starts(kernel_with, workers, call, whole_group):
    kernel = kernel_with(workers)
    log = define_slow(kernel, seconds=0.2, result="n")
    kernel.run("each(slow, range(4))\nopen('started', 'w').close()")
    request = kernel.send(call)
    while len(log.read_bytes()) < 8:
        time.sleep(0.01)
    kernel.manager.interrupt_kernel() if whole_group else kernel.process.send_signal(2)
    assert kernel.collect(request).error.startswith("KeyboardInterrupt")
    at_stop = len(log.read_bytes())
    assert kernel.value("each(abs, [-1])") == [1]
    assert len(log.read_bytes()) <= at_stop + 2
    finished = kernel.value("time.sleep(0.5) or nbsafe.finished()")
    assert len(finished) >= 4 and all(position == result for position, result in finished.items())


@posix_only
@pytest.mark.parametrize(
    "call",
    [
        "own.map(slow, items, 50)",
        "own.map_async(slow, items, 50).get()",
        "own.map_async(slow, items, 1).get()",
        "list(own.imap_unordered(slow, items, 50))",
    ],
)
def test_a_map_that_is_stopped_inside_with_keeps_its_own_results(kernel_with, call):
    kernel = kernel_with("spawn")
    log = define_slow(kernel, seconds=0.05, result="-n")
    kernel.attempt("pool.map(slow, [1, 'older'], 1)")
    log.write_bytes(b"")
    request = kernel.send(f"items = range(100, 900)\nwith multiprocessing.get_context('spawn').Pool(2) as own: {call}")
    while len(log.read_bytes()) < 12:
        time.sleep(0.01)
    kernel.process.send_signal(2)
    result = kernel.collect(request)
    assert result.error.startswith("KeyboardInterrupt") and "items had finished" in result.stdout
    finished = kernel.value("nbsafe.finished()")
    assert len(finished) >= 8 and all(result == -100 - position for position, result in finished.items())


@pytest.mark.parametrize(
    "call",
    [
        "for result in pool.map(negate, range(100, 110)):\n    if result == -102: raise KeyboardInterrupt",
        "list(pool.map(negate, (n if n < 103 else time.sleep(1) or 1 / 0 for n in range(100, 110))))",
        "results = pool.map(negate, [100, 101, 102, threading.Lock()]); time.sleep(1); list(results)",
    ],
    ids=["stopped in the loop's body", "the items raise", "an item cannot be pickled"],
)
def test_an_executors_map_that_ends_oddly_is_the_latest_failure(kernel_with, call):
    kernel = kernel_with("forkserver")
    kernel.portable("import nbsafe, threading\ndef negate(n):\n    time.sleep(n == 109)\n    return -n")
    kernel.attempt("list(pool.map(negate, [1, 'older']))")
    assert kernel.attempt(call).error
    assert kernel.value("nbsafe.finished()").items() >= {0: -100, 1: -101, 2: -102}.items()
    assert not kernel.run("time.sleep(2.2)").statuses


def test_a_cell_does_not_keep_its_maps_values(kernel_with):
    kernel = kernel_with("forkserver")
    kernel.portable("def size(_):\n    return len(DATA)")
    for _ in range(3):
        assert kernel.value("(DATA := os.urandom(2**21)) and list(pool.map(size, [1]))") == [2**21]
    kernel.run("import gc; from nbsafe.snapshot.call import Call; pool.submit(int).result(); gc.collect()")
    assert kernel.value("sum(type(each) is Call and each.route.call.endswith('map') for each in gc.get_objects())") <= 1


@pytest.mark.parametrize(
    "cell",
    [
        "own = spawn.Pool(1)\nresults = own.imap(slow, items)\ntry: stop(results)\nfinally: own.close(); own.join()",
        "with ProcessPoolExecutor(1, spawn) as own:\n    results = own.map(slow, items)\n    stop(results)",
        "try: stop(pool.imap(slow, items))\nfinally: assert nbsafe.finished()[0] == -100\n",
    ],
    ids=["join", "shutdown", "finished"],
)
def test_a_lazy_map_is_stopped_before_its_cell_tidies_up(kernel_with, cell):
    kernel = kernel_with("spawn")
    log = define_slow(kernel, seconds=0.1, result="-n")
    kernel.run("""
        from concurrent.futures import ProcessPoolExecutor
        spawn, items = multiprocessing.get_context("spawn"), range(100, 500)
        def stop(results):
            next(results)
            raise KeyboardInterrupt
    """)
    assert kernel.attempt(cell).error.startswith("KeyboardInterrupt")
    assert len(log.read_bytes()) < 200 and kernel.value("nbsafe.finished()[0]") == -100


def test_debug_goes_by_the_latest_map_that_failed(kernel_with):
    kernel = kernel_with("spawn")
    kernel.portable("def fail(text): raise ValueError(text)\ndef lazy(n): return (n for _ in range(2))")
    kernel.run("for text in ('older', 'newer'):\n    try: pool.map(fail, [text])\n    except ValueError: pass")
    assert kernel.attempt("%portable debug").error == "ValueError: newer"
    kernel.attempt("pool.map(lazy, [1])")
    assert "not raised by a portable task" in kernel.attempt("%portable debug").stderr
