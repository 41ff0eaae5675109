"""A pickle that no adapter announced behaves as it would unmarked."""

import pytest

from tests.libraries.notebooks import needs
from tests.workers import require

CELL = """
import os, pickle, threading
from multiprocessing import Pipe

table, lock, gain = None, threading.Lock(), 1

def prepare():
    global table
    table = [7]

def look_up():
    with lock:
        return table

def amplified():
    return gain
"""
# As a library with processes of its own might: nbsafe sees neither the fork nor what the bytes are for.
FORK = """
ours, theirs = Pipe()
if not (child := os.fork()):
    try:
        prepare()
        theirs.send(pickle.loads(theirs.recv_bytes())())
    finally:
        os._exit(0)
theirs.close()

def in_child(data):
    ours.send_bytes(data)
    try:
        return ours.recv()
    finally:
        os.waitpid(child, 0)
"""
AMPLIFIER = """
GAIN = 1

def set_gain(gain):
    global GAIN
    GAIN = gain

def scaler(k):
    return lambda x: GAIN * k * x
"""


@pytest.fixture
def forked(shared_kernel):
    require("fork")
    shared_kernel.portable(CELL)
    shared_kernel.run(FORK)
    return shared_kernel


@pytest.mark.parametrize("pickler", ["pickle", pytest.param("dill", marks=needs("dill"))])
def test_a_fork_runs_a_named_function_in_its_own_globals(forked, pickler):
    assert forked.value(f"in_child(__import__({pickler!r}).dumps(look_up))") == [7]


@pytest.mark.parametrize(
    "data",
    [
        "__import__('cloudpickle').dumps(amplified)",
        pytest.param("__import__('dill').dumps(amplified, recurse=True)", marks=needs("dill")),
    ],
)
def test_a_pickler_that_copies_globals_brings_a_fork_the_kernels(forked, data):
    forked.run("gain = 2")
    assert forked.value(f"in_child({data})") == 2


@pytest.mark.parametrize(("pickler", "expected"), [("pickle", 1), ("cloudpickle", -1)])
def test_a_fork_gets_an_edit_only_from_a_pickler_that_copies(forked, pickler, expected):
    forked.portable("def amplified(): return -gain")
    assert forked.value(f"in_child(__import__({pickler!r}).dumps(amplified))") == expected


@needs("multiprocess")
def test_dill_sends_a_modules_closure_in_its_own_way(shared_kernel):
    (shared_kernel.folder / "amplifier.py").write_text(AMPLIFIER, encoding="utf-8")
    shared_kernel.portable("def unrelated(): pass")
    shared_kernel.run("""
        import amplifier, multiprocess
        with multiprocess.get_context("spawn").Pool(1, amplifier.set_gain, (100,)) as pool:
            got = pool.map(amplifier.scaler(2), [1, 2])
    """)
    assert shared_kernel.value("got") == [200, 400]


def test_an_object_whose_dict_is_a_method_can_be_read_by_a_definition(shared_kernel):
    """ipyparallel's results are such objects, and `@view.remote()` reads the view that holds them."""
    shared_kernel.run("class Odd:\n    def __dict__(self): return {}\nheld = [Odd()]")
    shared_kernel.portable("def counted(count=len(held)): return count, len(held)")
    assert shared_kernel.value("__import__('pickle').dumps(counted) and counted()") == (1, 1)
