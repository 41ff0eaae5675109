"""A task that only a real worker fails to load is explained, and nothing waits for it."""

import pytest

FUSSY = """
class Fussy:
    def __init__(self):
        self.home = os.getpid()
    def __setstate__(self, state):
        if state["home"] != os.getpid():
            raise ValueError("only at home")
        vars(self).update(state)
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return index

def answer(channel, *ignored):
    for name in ("put", "send"):
        if hasattr(channel, name):
            return getattr(channel, name)(1)
    channel.set()
"""


def assert_explained(result):
    assert [(each["code"], each["message"]) for each in result.warnings] == [
        ("NB105", "a worker could not load this task")
    ]
    assert "ValueError" in result.warnings[0]["text"]


@pytest.mark.parametrize("size", [0, 1_000_000])
def test_a_process_is_explained_before_it_ends(notebook, size):
    notebook.portable(FUSSY)
    result = notebook.attempt(
        f"process = spawn.Process(target=print, args=(Fussy(), bytes({size})))\n"
        "process.start(); process.join(); process.exitcode",
        timeout=60,
    )
    assert_explained(result)
    assert result.value == "1" or "BrokenPipeError" in result.error  # Windows may fail the write
    assert "Fussy.__setstate__" in result.warnings[0]["text"]


@pytest.mark.parametrize(
    ("make", "wait"),
    [
        ("ours = theirs = spawn.Queue()", "get"),
        pytest.param("ours = theirs = spawn.SimpleQueue()", "get", marks=pytest.mark.slow),
        pytest.param("ours = theirs = spawn.Event()", "wait", marks=pytest.mark.slow),
        ("ours, theirs = spawn.Pipe()", "recv"),
    ],
)
def test_a_wait_for_its_answer_ends(notebook, make, wait):
    notebook.portable(FUSSY)
    start = "spawn.Process(target=answer, args=(theirs, {})).start()\n"
    result = notebook.attempt(f"{make}\n{start.format('Fussy()')}ours.{wait}()", timeout=60)
    assert_explained(result)
    assert result.error == "RuntimeError: a new process could not load its task: that raised ValueError"

    result = notebook.attempt(f"{start.format('Fussy()')}{start.format(None)}int(ours.{wait}())", timeout=60)
    assert (result.value, result.error) == ("1", None)  # another process may still answer
    notebook.attempt("for child in multiprocessing.active_children(): child.join(0.5)")


@pytest.mark.slow
def test_a_loader_is_explained(new_notebook):
    pytest.importorskip("torch")
    new_notebook.portable(FUSSY)
    new_notebook.run("from torch.utils.data import DataLoader")
    result = new_notebook.attempt("list(DataLoader(Fussy(), num_workers=1, multiprocessing_context='spawn'))")
    assert_explained(result)
    assert "exited unexpectedly" in result.error


@pytest.mark.slow
def test_a_dask_task_fails_and_its_worker_lives(new_notebook):
    pytest.importorskip("distributed")
    new_notebook.run(FUSSY + "from distributed import Client")
    new_notebook.run("client = Client(n_workers=1, host='127.0.0.1', dashboard_address=None)")
    worker = new_notebook.value("client.submit(os.getpid).result()")
    result = new_notebook.attempt("client.submit(len, Fussy()).result(60)")
    assert_explained(result)
    assert "only at home" in result.traceback
    assert new_notebook.value("client.submit(os.getpid, pure=False).result(60)") == worker
