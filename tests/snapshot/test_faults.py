"""After each fault, the next call gives the right result or a clear error."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.kernel import environment, run_script
from tests.notebooks import play
from tests.workers import WORKERS, require, with_workers

posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX permissions or signals")
TRIPLE = "def triple(x): return 3 * x"


def cut_short(store):
    for path in filter(os.path.isfile, store.rglob("*")):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def replace_with_a_file(store):
    shutil.rmtree(store)
    store.write_text("in the way")


def import_error(folder, module):
    command = [sys.executable, "-c", f"from {module} import triple"]
    return subprocess.run(command, env=environment(folder), capture_output=True, text=True, timeout=60).stderr


@pytest.mark.core
@pytest.mark.parametrize(
    ("damage", "error"), [(shutil.rmtree, "cell before you open the file"), (cut_short, "is damaged or was edited")]
)
def test_a_damaged_store_is_reported_and_mended_by_running_the_cell(fresh, damage, error):
    fresh.portable(TRIPLE)
    module = fresh.value("str(triple.__module__)")
    damage(fresh.folder / "store")
    assert fresh.value("remote(triple, 2)") == 6
    assert error in import_error(fresh.folder, module)
    fresh.portable(TRIPLE)
    assert run_script(fresh.folder, f"from {module} import triple; print(triple(3))") == "9"


UNUSABLE = {
    "a file in its place": (replace_with_a_file, "cannot be made"),
    "writable by others": (lambda store: store.chmod(0o777), "other users can write to it"),
    "owned by another user": (lambda store: os.chown(store, 54321, -1), "another user owns it"),
    "read-only": (lambda store: (store / "v1" / "cells").chmod(0o500), "Permission denied"),
}


@posix_only
@pytest.mark.parametrize("case", UNUSABLE)
def test_an_unusable_store_is_refused_with_the_reason_and_workers_do_without(fresh, case):
    if case == ("read-only" if os.geteuid() == 0 else "owned by another user"):
        pytest.skip("this user cannot set that up")
    spoil, reason = UNUSABLE[case]
    fresh.portable(TRIPLE)
    module = fresh.value("str(triple.__module__)")
    spoil(fresh.folder / "store")
    [note] = fresh.portable("class Half:\n    def of(self, x): return x / 2").diagnostics
    assert note["code"] == "NB404" and reason in str(note["notes"])
    assert fresh.value("remote(Half().of, 5), remote(triple, 2)") == (2.5, 6)
    assert "x / 2" in fresh.value("__import__('inspect').getsource(Half)")
    if "user" in reason:
        assert reason in import_error(fresh.folder, module)


@posix_only
def test_a_full_disk_loses_nothing_and_leaves_nothing(fresh):
    fresh.portable("UNIT = 'kg'\ndef unit(): return UNIT\ndef length(): return len(BIG)")
    fresh.run("import pickle, resource\nname = pickle.dumps(unit)\nremote(abs, 1)")
    fresh.run("get_ipython().history_manager.enabled = False\nlimits = resource.getrlimit(resource.RLIMIT_FSIZE)")
    fresh.run("UNIT = 'lb'\nBIG = bytes(200_000)\nresource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))")
    notes = fresh.portable(f"{TRIPLE}\npickle.dumps(unit);").diagnostics
    assert any(note["code"] == "NB404" and "cannot be written" in str(note["notes"]) for note in notes)
    assert fresh.value("remote(triple, 2), remote(length)") == (6, 200_000)
    fresh.run("resource.setrlimit(resource.RLIMIT_FSIZE, limits)")
    assert run_script(fresh.folder, f"import pickle; print(pickle.loads({fresh.value('name')!r})())") == "kg"
    assert not list((fresh.folder / "store").rglob("*.partial"))


@pytest.mark.core
def test_a_store_at_an_awkward_path(start_kernel, tmp_path):
    store = str(tmp_path / "mes données 長" / "it's [here]")
    kernel = start_kernel(NBSAFE_DIR=store)
    kernel.portable("EINHEIT = 'é'\ndef größe(): return EINHEIT")
    name = kernel.value("__import__('pickle').dumps(größe, 3)")
    assert run_script(tmp_path, f"import pickle; print(pickle.loads({name!r})())", NBSAFE_DIR=store) == "é"


@pytest.mark.slow
def test_eight_kernels_share_one_store(start_kernel, tmp_path):
    with ThreadPoolExecutor(4) as threads:
        kernels = list(threads.map(lambda _: start_kernel(), range(8)))
    source = """%%portable
import pickle
def version(): return NUMBER
files = [pickle.dumps(version) for globals()["NUMBER"] in range(40)]
"""
    requests = [kernel.send(source) for kernel in kernels]
    results = [kernel.collect(request) for kernel, request in zip(kernels, requests, strict=True)]
    assert [(result.error, result.diagnostics) for result in results] == [(None, [])] * 8
    [files] = {kernel.value("tuple(files)") for kernel in kernels}
    script = f"import pickle; print([pickle.loads(file)() for file in {files!r}] == list(range(40)))"
    assert run_script(tmp_path, script) == "True"
    assert not list((tmp_path / "store").rglob("*.partial"))


@posix_only
def test_a_kernel_killed_while_it_writes_leaves_the_old_values_and_no_litter(start_kernel, tmp_path):
    cell = "import os, pickle\ndef unit(): return UNIT"
    kernel = start_kernel()
    kernel.portable(cell)
    kernel.run("UNIT = 'kg'")
    name = kernel.value("pickle.dumps(unit)")
    kernel.send("UNIT = 'lb'\nos.replace = lambda *paths: os.kill(os.getpid(), 9)\npickle.dumps(unit)")
    kernel.manager.provisioner.process.wait(60)
    [litter] = (tmp_path / "store").rglob("*.partial")
    assert run_script(tmp_path, f"import pickle; print(pickle.loads({name!r})())") == "kg"
    start_kernel().portable(cell)
    assert not litter.exists()


def test_a_killed_worker_is_replaced_by_one_that_catches_up(kernel):
    with_workers(kernel, "spawn")
    kernel.portable("import os\nBIG = bytes(500_000)\ndef length(): return len(BIG), os.getpid()")
    _, first = kernel.value("remote(length)")
    kernel.run(
        "_pool.apply_async(__import__('time').sleep, (60,));"
    )  # an idle worker would die holding the pool's lock
    time.sleep(1)
    psutil.Process(first).kill()
    size, second = kernel.value("remote(length)")
    assert size == 500_000 and second != first


SLOW_TO_PICKLE = """
import os, time
class Slow:
    def __getstate__(self):
        if os.path.exists("stall"):
            open("stalled", "w").close()
            time.sleep(100)
        return {"ready": True}
MODEL = Slow()
MODEL.ready = True
def predict(): return MODEL.ready
"""
INTERRUPTED = {
    "a cell": "%%portable\ndef predict(): return MODEL.ready\nclass Half:\n    x = MODEL.__getstate__()",
    "a definition being recorded": "%%portable\ndef other(model=MODEL): pass",
    "a capture": "remote(predict)",
    "a check": "%portable check predict",
}


@posix_only
@pytest.mark.parametrize("case", INTERRUPTED)
def test_an_interrupt(warm, case):
    stall, stalled = warm.folder / "stall", warm.folder / "stalled"
    warm.portable(SLOW_TO_PICKLE)
    warm.run("remote(abs, 1)")
    children = set(warm.process.children(recursive=True))
    stalled.unlink(missing_ok=True)
    stall.touch()
    request = warm.send(INTERRUPTED[case])
    deadline = time.monotonic() + 60
    while not stalled.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    stall.unlink()
    warm.process.send_signal(2)
    assert warm.collect(request).error.startswith("KeyboardInterrupt")
    warm.run("def unmarked(): pass")
    assert warm.value("remote(predict), unmarked.__module__") == (True, "__main__")
    assert set(warm.process.children(recursive=True)) == children


MISHAPS = {
    "submitting from eight threads": """
        # %% portable
        class Point:
            def __init__(self, x): self.x = x
        def moved(point): return Point(point.x + STEP + len(BIG))
        STEP, BIG = 1, bytes(100_000)
        # %%
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            points = list(threads.map(lambda x: remote(moved, Point(x)), range(200)))
        assert [(type(point), point.x) for point in points] == [(Point, x + 100_001) for x in range(200)]
    """,
    "a pool inside a worker": """
        # %% portable
        import joblib
        class Part:
            def __init__(self, x): self.x = x * SCALE + len(BIG)
        def outer(method):
            with concurrent.futures.ProcessPoolExecutor(1, mp_context=multiprocessing.get_context(method)) as inner:
                return list(inner.map(Part, [1, 2])) + list(inner.map(lambda x: Part(-x), [1]))
        BIG = bytes(100_000)
        # %%
        for SCALE, method in enumerate({"spawn", "fork"} & set(multiprocessing.get_all_start_methods()), 1):
            parts = remote(outer, method)
            assert [(type(part), part.x) for part in parts] == [(Part, x * SCALE + 100_000) for x in (1, 2, -1)]
    """,
    "os.chdir": """
        # %% portable
        import os, pathlib
        def note(): return pathlib.Path("note.txt").read_text()
        # %%
        for folder in ("one", "two"):
            os.mkdir(folder), os.chdir(folder), pathlib.Path("note.txt").write_text(folder)
            assert remote(note) == folder
        os.chdir("../..")
    """,
    "del": """
        # %% portable
        def helper(): return 1
        def task(): return helper()
        # %%
        assert remote(task) == 1
        del helper
        assert isinstance(_pool.submit(task).exception(), NameError)
    """,
    "%run": """
        # %%
        with open("script.py", "w") as file: file.write("RATE = 4\\ndef rated(x): return x * RATE")
        with open("cells.ipy", "w") as file: file.write("%%portable\\ndef task(x): return rated(x) + RATE")
        %run script.py
        %run cells.ipy
        assert remote(task, 2) == 12
    """,
    "%autoreload": """
        # %%
        %load_ext autoreload
        %autoreload 2
        # %% portable
        class Kept:
            def value(self): return VALUE
        # %%
        VALUE, kept = 1, Kept()
        # %% portable
        class Kept:
            def value(self): return -VALUE
        # %%
        import importlib, sys
        importlib.reload(sys.modules[Kept.__module__]);
        # %%
        assert [remote(each.value) for each in (kept, Kept())] == [kept.value(), Kept().value()] == [1, -1]
        %autoreload 0
    """,
    "a chain of 2,000 helpers": """
        # %%
        chain = ["def link0(): return END", *(f"def link{n}(): return link{n - 1}" for n in range(1, 2000))]
        get_ipython().run_cell("%%portable\\n" + "\\n".join(chain[:1500])).raise_error()
        get_ipython().run_cell("\\n".join(chain[1500:])).raise_error()
        # %% portable
        def follow():
            link = link1999
            while callable(link): link = link()
            return link
        # %%
        for END in (1, 2):
            assert remote(follow) == END
    """,
}


@pytest.mark.parametrize("case", MISHAPS)
def test_mishap(warm, case):
    play(warm, MISHAPS[case])


@pytest.mark.core
def test_reset(fresh):
    fresh.run("%%portable --setup\nOLD = 1")
    fresh.portable("KEPT = 1\ndef look(): return 'KEPT' in globals(), 'OLD' in globals()")
    assert fresh.value("remote(look)") == (True, True)
    fresh.run("import sys; sys.warm_pool = _pool\n%reset -f\n" + WORKERS["executor"] + "assert remote(abs, -1) == 1")
    fresh.portable("def look(): return 'KEPT' in globals()")
    assert fresh.value("remote(look), __import__('sys').warm_pool.submit(look).result()") == (False, False)


def test_a_fork_while_another_thread_pickles(warm):
    require("fork")
    warm.portable(SLOW_TO_PICKLE + "def reply(pipe): pipe.send(Slow)")
    source = """
        import cloudpickle, threading
        go_on, context = threading.Event(), multiprocessing.get_context("fork")
        Slow.__getstate__ = lambda self: (started.set(), go_on.wait(), {})[-1]
        started, (ours, theirs) = threading.Event(), context.Pipe()
        sender = threading.Thread(target=cloudpickle.dumps, args=(predict,))
        sender.start()
        started.wait()
        child = context.Process(target=lambda: (setattr(Slow, "__getstate__", lambda self: {}), reply(theirs)))
        child.start()
        answer = ours.poll(60) and ours.recv()
        go_on.set(), child.join(), sender.join()
    """
    warm.run(source)
    assert warm.value("answer is Slow")


MEMORY = """
import gc, tracemalloc
def held():
    gc.collect()
    return tracemalloc.get_traced_memory()[0]
"""


@pytest.mark.exhaustive
def test_a_thousand_edits_and_values_leave_memory_flat(fresh):
    """Each round holds 200 kB in a default, a class attribute and a global; 1,000 rounds would be 600 MB."""
    fresh.portable(MEMORY)
    source = """
        def rounds(numbers):
            for n in numbers:
                cell = f"%%portable\\nVALUE = b'%d' % {n} + bytes(200_000)\\n"
                cell += "class Edited:\\n    data = VALUE + b'a'\\n"
                cell += "def edited(x=VALUE + b'b'): return int(VALUE.rstrip(bytes(1))), len(x + Edited.data) > 0"
                get_ipython().run_cell(cell).raise_error()
                assert remote(edited) == (n, True)
        rounds(range(20))
        remote(tracemalloc.start), tracemalloc.start()
        rounds(range(20, 1020))
        remote(held)  # a worker drops what has been collected when its next task arrives
        grown = held(), remote(held)
        tracemalloc.stop()
    """
    fresh.run(source, timeout=230)
    kernel_bytes, worker_bytes = fresh.value("grown")
    # IPython keeps the source of every cell, and a worker its latest compiled statements and a few rounds' values.
    assert kernel_bytes < 10_000_000 and worker_bytes < 10_000_000


def test_deleted_data_is_freed_in_the_kernel_and_the_worker(fresh):
    fresh.portable(MEMORY)
    fresh.run("remote(tracemalloc.start), tracemalloc.start()\nRAW = bytearray(50_000_000)")
    fresh.portable("def size(n=len(RAW)): return n\nclass Layout:\n    size = len(RAW)\ndef read(): return RAW[0]")
    assert fresh.value("remote(read), remote(held) > 50e6") == (0, True)
    fresh.run("del RAW")
    assert fresh.value("remote(size), remote(getattr, Layout, 'size')") == (50_000_000, 50_000_000)
    assert max(fresh.value("held(), remote(held)")) < 5_000_000
    assert fresh.value("len(__import__('pickle').dumps((size, Layout)))") < 10_000
