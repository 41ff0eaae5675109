"""The hooks into numba come off cleanly, and give way on a numba that they do not fit."""

import sys

import pytest

from tests.kernel import run_script, take_faults

SOURCE = "@njit\ndef f(x): return x + 1"


@pytest.mark.core
def test_unloading_undoes_every_hook(tmp_path):
    script = """
        import copyreg, inspect, sys
        import cloudpickle, numba, numba.experimental.structref, numba.typed
        from IPython import InteractiveShell

        def surface():
            modules = [each for name, each in sys.modules.items() if name.startswith(("numba", "cloudpickle"))]
            classes = [each for module in modules for each in vars(module).values() if inspect.isclass(each)]
            members = {(id(owner), name): each for owner in modules + classes for name, each in vars(owner).items()}
            return {key: each for key, each in members.items() if callable(each)} | copyreg.dispatch_table

        before = surface()
        def changed():
            now = surface()
            return sum(now.get(key) is not each for key, each in before.items()) + sum(
                getattr(getattr(each, "__code__", None), "co_filename", "").count("nbsafe") for each in now.values()
            )

        shell = InteractiveShell.instance()
        shell.run_line_magic("load_ext", "nbsafe")
        loaded = changed()
        shell.run_line_magic("reload_ext", "nbsafe")
        reloaded = changed()
        shell.run_line_magic("unload_ext", "nbsafe")
        print(loaded > 10, reloaded == loaded, changed(), copyreg.dispatch_table.keys() <= before.keys())
    """
    assert run_script(tmp_path, script) == "True True 0 True"


# Taking these away leaves numba able to compile `f`, as a release that renamed them would.
MOVED = [
    "numba.core.dispatcher.Dispatcher, 'recompile'",
    "numba.core.codegen.CPUCodeLibrary, 'serialize_using_object_code'",
    "numba.core.codegen.CPUCodegen, 'magic_tuple'",
]


def test_code_compiles_as_usual_where_a_private_name_has_moved(open_notebook):
    notebook = open_notebook()
    notebook.expects_faults = True
    for moved in MOVED:
        notebook.run(f"moving = pytest.MonkeyPatch(); moving.delattr({moved})\n%reload_ext nbsafe")
        notebook.portable(SOURCE)
        with notebook.compilations() as compiled:
            assert notebook.value("f(1)") == 2
        assert compiled.in_kernel == ["f"] and notebook.entries() == [], moved
        assert "nbsafe failed" in take_faults(notebook.folder)
        notebook.run("moving.undo()")
    assert notebook.value("in_new_worker(f, 1)") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="forking a threaded process is safe enough on Linux alone")
def test_a_worker_forked_while_another_thread_compiles_can_compile(open_notebook):
    notebook = open_notebook()
    notebook.portable(SOURCE)
    notebook.run("""
        import threading, time
        from numba.core import event

        class Slow(event.Listener):  # by now the thread holds numba's lock, and the cache's
            def on_start(self, _):
                started.set()
                time.sleep(0.5)
            def on_end(self, _): pass

        started = threading.Event()
        event.register("numba:compile", Slow())
        threading.Thread(target=f, args=(1.5,)).start()
        started.wait()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(f, (1,)).get(60) == 2
        assert "filelock" not in __import__("sys").modules  # its fork hook deadlocks with ours
    """)


@pytest.mark.slow
def test_with_numba_switched_off(open_notebook):
    notebook = open_notebook(NUMBA_DISABLE_JIT="1")
    notebook.portable("""
        @njit(cache=True)
        def f(box): return box.x + 1
        @jitclass([("x", int64)])
        class Box:
            def __init__(self): self.x = 1
    """)
    assert notebook.value("in_new_worker(f, Box())") == 2
