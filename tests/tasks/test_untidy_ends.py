"""Calls that are stopped, outlive their workers or outlive a reload leave nothing wrong behind."""

import sys
import time

import pytest

from tests.tasks.conftest import EXECUTOR, with_workers

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it signals a process, or asks if one is running")
LOOK = """
import decimal, os, time
def look(n=0):
    return os.environ.get("A"), os.environ.get("B"), decimal.getcontext().prec
"""
INTERRUPT_AFTER_WRITES = """
def interrupt_after(writes):
    import traceback
    from nbsafe.tasks.settings import Environment
    write, left = Environment.write, [writes]
    def interrupted(*args):
        write(*args)
        left[0] -= any(frame.f_code.co_name == "_settle" for frame, _ in traceback.walk_stack(None))
        if not left[0]:
            Environment.write = write
            raise KeyboardInterrupt
    Environment.write = interrupted
"""


@pytest.mark.parametrize("writes", [1, 2], ids=["undoing", "applying"])
def test_an_interrupt_between_two_settings(kernel, writes):
    kernel.run(EXECUTOR.format("spawn").replace("Executor(2", "Executor(1"))
    kernel.portable(LOOK + INTERRUPT_AFTER_WRITES)
    kernel.run(f"start(interrupt_after, {writes})()")
    kernel.run("%%portable --setup\nos.environ['A'] = 'from loading the task, so that its settings are applied again'")
    kernel.run("os.environ.update(A='1', B='2')")
    assert kernel.value("type(pool.submit(look).exception()).__name__") == "KeyboardInterrupt"
    kernel.run("del os.environ['A'], os.environ['B']")
    assert kernel.value("start(look)()") == (None, None, 28)


@pytest.mark.parametrize("method", ["spawn", pytest.param("fork", marks=posix_only)])
def test_a_worker_that_starts_after_the_call_has_the_settings_of_the_call(kernel, method):
    kernel.portable(LOOK + "def wait(n):\n    while not os.path.exists('go'): time.sleep(0.01)\n    return look()")
    kernel.run(f"""
        import multiprocessing
        os.environ["A"] = "before"
        pool = multiprocessing.get_context({method!r}).Pool(1, maxtasksperchild=1)
        results = pool.map_async(wait, range(3), 1)
    """)
    kernel.run("os.environ.update(A='after', B='new')\nopen('go', 'w').close()")
    assert kernel.value("results.get()") == [("before", None, 28)] * 3
    assert kernel.value("pool.apply(look), pool.apply(os.getenv, 'B')") == (("after", "new", 28), "new")


def test_a_generator_of_results_keeps_its_values_across_a_reload(kernel):
    kernel.portable(LOOK + "def slow(n):\n    time.sleep(0.02)\n    return FACTOR, look()")
    kernel.run("""
        from joblib import Parallel, delayed
        FACTOR, decimal.getcontext().prec = 1, 5
        def wait():
            while not os.path.exists("go"): time.sleep(0.01)
        tasks = [delayed(wait)()] * 4 + [delayed(slow)(n) for n in range(8)]
        results = Parallel(2, batch_size=1, return_as="generator")(tasks)
        FACTOR, decimal.getcontext().prec = 2, 9
    """)
    kernel.run("%reload_ext nbsafe")
    assert kernel.value("open('go', 'w').close() or set(results)") == {None, (1, (None, None, 5))}


@posix_only
def test_the_stop_button_is_not_taken_for_a_task_that_idle_workers_could_not_load(kernel):
    with_workers(kernel, "joblib").portable(LOOK)
    kernel.run("each(look, range(9))")
    request = kernel.send("open('waiting', 'w').close()\ntime.sleep(60)")
    while not (kernel.folder / "waiting").exists():
        time.sleep(0.01)
    kernel.manager.interrupt_kernel()
    stopped = kernel.collect(request)
    assert stopped.error.startswith("KeyboardInterrupt") and not stopped.diagnostics
    assert not kernel.run("time.sleep(1)").diagnostics


def test_the_stop_button_is_not_taken_for_a_result_that_cannot_be_sent(kernel):
    kernel.run(EXECUTOR.format("spawn"))
    kernel.portable("class Stopped:\n    def __reduce__(self): raise KeyboardInterrupt")
    assert kernel.value("type(pool.submit(Stopped).exception()).__name__") == "KeyboardInterrupt"


@posix_only
def test_an_interrupt_at_any_line_of_a_fork_leaves_output_working(kernel):
    with_workers(kernel, "spawn").portable("def say():\n    print('said')")
    kernel.run("remote(say)")
    kernel.run("""
        import itertools, sys
        def fork_interrupted_at(step):
            lines, parent = itertools.count(), os.getpid()
            def trace(frame, event, argument):
                if "nbsafe" in frame.f_code.co_filename and os.getpid() == parent and next(lines) == step:
                    raise KeyboardInterrupt
                return trace
            sys.settrace(trace)
            child = os.fork()
            if not child:
                os._exit(0)
            sys.settrace(None)
            os.waitpid(child, 0)
            return next(lines) > step
        steps = next(step for step in itertools.count() if not fork_interrupted_at(step))
    """)
    assert kernel.value("steps") > 5
    assert kernel.run("remote(say)", timeout=60).stdout == "said\n"


@posix_only
def test_the_output_files_of_killed_workers_do_not_pile_up(kernel):
    kernel.portable("import time\ndef talk(seconds):\n    print('started')\n    time.sleep(seconds)")
    result = kernel.run("""
        import multiprocessing, os
        from nbsafe.tasks import mailbox
        for _ in range(4):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.apply_async(talk, [60])
                pool.apply(talk, [0.3])
    """)
    assert result.stdout.count("started") >= 4
    assert len(kernel.value("[name for *_, names in os.walk(mailbox.open_folder()) for name in names]")) <= 2
