"""`Pool.terminate` returns, wherever the workers' results fall among its steps."""

import pytest

# Each delay stands for a thread that is slow to get its turn.
POOL = """
import multiprocessing, threading, time

pool = multiprocessing.get_context("spawn").Pool(2)
pool.map(time.sleep, [0.3, 0.3], 1)

def delay(owner, name, seconds, on_main_thread=True):
    action = getattr(owner, name)
    def delayed(*args):
        if (threading.current_thread() is threading.main_thread()) == on_main_thread:
            time.sleep(seconds)
        return action(*args)
    setattr(owner, name, delayed)

def answer(after, size, **options):
    pool.apply_async(eval, (f"__import__('time').sleep({after}) or bytes({size})",), **options)
"""
RACES = {
    "a result fills the pipe before terminate writes to it": """
        delay(pool._outqueue, "put", 1.2)
        answer(0.4, 1)
        answer(0.8, 10**6)
    """,
    "a writer is killed before the thread of tasks writes": """
        delay(pool._outqueue, "put", 1.2, on_main_thread=False)
        delay(pool._pool[0], "terminate", 0.8)
        answer(0.5, 10**6)
        answer(0.5, 10**6)
    """,
    "a writer is killed before its result is read": """
        delay(pool._pool[0], "terminate", 0.8)
        answer(0, 1, callback=lambda _: time.sleep(1.4))
        answer(0.5, 10**6)
        answer(0.5, 10**6)
    """,
}


@pytest.mark.parametrize("race", RACES)
def test_terminate_returns(shared_kernel, race):
    shared_kernel.run(POOL)
    shared_kernel.run(RACES[race])
    shared_kernel.run("time.sleep(0.2)\npool.terminate()", timeout=60)
    assert shared_kernel.value("[each.is_alive() for each in (pool._result_handler, *pool._pool)]") == [False] * 3


def test_a_callback_can_terminate_its_own_pool(shared_kernel):
    shared_kernel.run(POOL)
    shared_kernel.run("answer(30, 1)\nanswer(0, 1, callback=lambda _: pool.terminate())")
    shared_kernel.run("pool._result_handler.join()", timeout=60)
    assert shared_kernel.value("[each.is_alive() for each in pool._pool]") == [False] * 2


def test_a_closed_pool_still_gives_every_result(shared_kernel):
    shared_kernel.run(POOL)
    shared_kernel.run("results = pool.imap(bytes, [10**6] * 8)\npool.close()\npool.join()", timeout=60)
    assert shared_kernel.value("list(map(len, results))") == [10**6] * 8


@pytest.mark.parametrize("meanwhile", ["pass", "%unload_ext nbsafe"])
def test_the_tasks_that_it_discards_do_nothing_to_the_kernel(kernel, meanwhile):
    kernel.portable("import time\nDELAYS = [0.05]\ndef nap(n): time.sleep(DELAYS[0])")
    kernel.run("""
        import decimal, multiprocessing, sys
        decimal.getcontext().prec, streams = 5, (sys.stdout, sys.stderr)
        pool = multiprocessing.get_context("spawn").Pool(1)
        next(pool.imap(nap, range(100_000)))
        decimal.getcontext().prec, DELAYS[0] = 7, 1
    """)
    kernel.run(meanwhile)
    kernel.run("pool.terminate()", timeout=60)
    assert kernel.value("decimal.getcontext().prec, DELAYS, streams == (sys.stdout, sys.stderr)") == (7, [1], True)
