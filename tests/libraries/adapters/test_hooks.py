import inspect
import multiprocessing
import multiprocessing.pool
import os
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import ClassVar

import pytest

from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import PROCESS, ProcessState
from nbsafe.libraries import adapters
from nbsafe.libraries.hooks import Hooks, Stop, unwatched
from tests.kernel import run_script
from tests.libraries.adapters.conftest import Recorder

pytestmark = pytest.mark.core


def hooked(handler):
    calls = []

    def invert(number):
        calls.append(number)
        return 1 / number

    library = SimpleNamespace(invert=invert)
    Hooks(Patches(), Recorder).around(library, "invert")(handler)
    return library.invert, calls


def test_a_fault_before_the_call_lets_it_go_on(faults):
    invert, calls = hooked(lambda proceed, number: number.missing)
    assert (invert(4), calls) == (0.25, [4])
    assert "missing" in faults()[0]


def test_a_fault_after_the_call_keeps_its_result_and_does_not_repeat_it():
    invert, calls = hooked(lambda proceed, number: proceed(number).missing)
    assert (invert(4), calls) == (0.25, [4])


def test_a_fault_while_explaining_an_error_keeps_the_error():
    def handler(proceed, number):
        try:
            proceed(number)
        except ZeroDivisionError:
            return number.missing

    invert, calls = hooked(handler)
    with pytest.raises(ZeroDivisionError):
        invert(0)
    assert calls == [0]


@pytest.mark.parametrize("where", ["before", "in the library", "after"])
def test_an_interrupt_stays_an_interrupt_even_if_tidying_up_then_fails(where):
    def interrupt(number):
        if number == where:
            raise KeyboardInterrupt

    def handler(proceed, number):
        interrupt("before")
        try:
            proceed(number)
        except KeyboardInterrupt:
            return number.missing
        interrupt("after")

    library = SimpleNamespace(call=interrupt)
    Hooks(Patches(), Recorder).around(library, "call")(handler)
    with pytest.raises(KeyboardInterrupt):
        library.call("in the library")


def test_stop_raises_its_error_instead_of_calling():
    def handler(proceed, number):
        raise Stop(KeyError("no"))

    invert, calls = hooked(handler)
    with pytest.raises(KeyError) as caught:
        invert(4)
    assert (calls, caught.value.__context__) == ([], None)


def test_tracebacks_show_no_adapter(heard):
    executor = ProcessPoolExecutor(1)
    executor.shutdown()
    with pytest.raises(RuntimeError) as caught:
        executor.submit(abs, 1)
    frames = [frame for frame, _ in traceback.walk_tb(caught.tb) if "nbsafe.libraries" in frame.f_globals["__name__"]]
    # Python 3.10 puts the hook's frame back; IPython and pytest hide it.
    assert len(frames) <= (sys.version_info < (3, 11))
    assert all(frame.f_locals["__tracebackhide__"] for frame in frames)


def test_signatures_stay_and_undo_restores_everything():
    owners = [multiprocessing.pool.Pool, multiprocessing.process.BaseProcess, ProcessPoolExecutor, subprocess.Popen]
    before = [dict(vars(owner)) for owner in owners]
    signature = inspect.signature(ProcessPoolExecutor.submit)
    recorder = Recorder()
    adapters.install(recorder.patches, lambda: recorder)
    try:
        assert ProcessPoolExecutor.submit is not before[2]["submit"]
        assert inspect.signature(ProcessPoolExecutor.submit) == signature
    finally:
        recorder.patches.undo()
    assert [dict(vars(owner)) for owner in owners] == before


def test_a_pool_outlives_the_hooks_that_watched_it(heard):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        heard.patches.undo()
        assert pool.map(abs, [-1]) == [1]
    assert not heard.departures


def test_unwatched_calls_are_not_reported(heard):
    with unwatched(), ProcessPoolExecutor(1) as executor:
        assert executor.submit(abs, -1).result() == 1
    assert not heard.departures and not heard.started


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_child_reports_nothing(heard):
    context = multiprocessing.get_context("fork")

    def child():
        before = len(heard.departures)
        with context.Pool(1) as pool:
            sys.exit(pool.apply(abs, (0,)) + len(heard.departures) - before)

    process = context.Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_installing_imports_no_library(tmp_path):
    imported = run_script(
        tmp_path,
        """
        import sys
        from nbsafe.libraries import adapters
        from nbsafe.hooks.patches import Patches

        before = set(sys.modules)
        adapters.install(Patches(), lambda: None)
        print(sorted(set(adapters.ADAPTERS) & set(sys.modules) - before - {"subprocess"}))
        """,
    )
    assert imported == "[]"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::DeprecationWarning")
def test_an_interrupt_in_a_fork_hook_leaves_no_lock_held_in_the_child():
    class Locked(ProcessState):
        interrupts: ClassVar = []

        def __init__(self):
            if self.interrupts:
                signal.raise_signal(self.interrupts.pop())
            self.lock = threading.Lock()

    with Locked.here().lock:
        Locked.interrupts.append(signal.SIGINT)
        if (child := os.fork()) == 0:
            os._exit(len(Locked.interrupts) + Locked.here().lock.locked())
    del PROCESS.parts[Locked]
    assert os.waitpid(child, 0)[1] == 0


def test_a_task_may_have_any_keyword(kernel):
    kernel.portable("def names(**keywords): return sorted(keywords)")
    kernel.run("""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        from joblib import Parallel, delayed
        keywords = dict.fromkeys(["args", "executor", "fn", "function", "proceed", "self"])
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            assert executor.submit(names, **keywords).result() == list(keywords)
        assert Parallel(2)([delayed(names)(**keywords)]) == [list(keywords)]
    """)
