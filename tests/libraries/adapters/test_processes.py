import multiprocessing
import threading

import pytest

from tests.libraries.adapters import work

pytestmark = pytest.mark.core

SPAWN = multiprocessing.get_context("spawn")


@pytest.mark.parametrize("method", work.METHODS)
def test_a_process_is_reported_with_its_start_method(heard, method):
    process = multiprocessing.get_context(method).Process(target=work.remember, args=(1,))
    process.start()
    process.join()
    seen = heard.only_departure()
    assert seen.objects == {"task": work.remember, "args": (1,), "kwargs": {}}
    assert (seen.inherited, seen.start_method) == (method == "fork", method)
    assert (seen.starts_process, seen.pool, seen.hangs, process.exitcode) == (True, None, False, 0)


def test_a_subclass_is_reported_with_its_own_attributes(heard):
    ours, theirs = SPAWN.Pipe()
    process = work.Reporter(theirs)
    process.start()
    assert ours.recv() == "ran"
    process.join()
    assert heard.only_departure().objects == {"process": work.Reporter, "process.pipe": theirs}


@pytest.mark.parametrize("make", [SPAWN.Queue, SPAWN.Event, lambda: SPAWN.Pipe()[0]])
def test_a_process_that_must_answer_would_leave_the_notebook_waiting(heard, make):
    channel = make()
    process = SPAWN.Process(target=work.remember, args=(channel,))
    process.start()
    process.join()
    assert heard.only_departure().hangs


def test_a_pickling_error_is_reported_and_raised(heard):
    with pytest.raises(TypeError, match="lock") as caught:
        SPAWN.Process(target=work.remember, args=(threading.Lock(),)).start()
    assert [error for _, error in heard.failures] == [caught.value]


def test_a_start_does_not_block_on_a_full_pipe(heard, stranded):
    process = SPAWN.Process(target=stranded, args=(bytes(1_000_000),))
    process.start()
    process.join()
    ((departure, raised),) = heard.failures
    assert (departure.objects["task"], raised, process.exitcode) == (stranded, "AttributeError", 1)


def test_a_closure_that_a_library_cloudpickles_brings_the_set_up_cells(kernel):
    (kernel.folder / "vector.py").write_text(
        "import cloudpickle, pickle\nREGISTRY = {}\n"
        "class Wrapper:\n"
        "    def __init__(self, make): self.make = make\n"
        "    def __getstate__(self): return cloudpickle.dumps(self.make)\n"
        "    def __setstate__(self, data): self.make = pickle.loads(data)\n"
        "    def __call__(self, pipe): pipe.send(self.make())\n",
        "utf-8",
    )
    kernel.run("%%portable --setup\nimport vector\nvector.REGISTRY['Lane-v0'] = 3")
    kernel.portable("def maker(name):\n    return lambda: vector.REGISTRY.get(name)")
    kernel.run("""
        import multiprocessing
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=vector.Wrapper(maker("Lane-v0")), args=[theirs])
        process.start()
        process.join()
    """)
    assert kernel.value("ours.recv()") == 3
