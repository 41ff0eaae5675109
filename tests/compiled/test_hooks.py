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


# Every function of numba's that nbsafe wraps, or stands in for, is given a further parameter, and then taken away.
CHANGE_EACH_HOOKED_FUNCTION = """
    import inspect, os, sys
    import cloudpickle, numba
    from numba.core import caching
    from nbsafe import compiled
    from nbsafe.compiled import patching
    from nbsafe.hooks.patches import Patches

    table, fitting = [(caching.Cache, "load_overload"), (caching.Cache, "save_overload")], patching._fitting
    patching._fitting = lambda owner, name, handler: table.append((owner, name)) or fitting(owner, name, handler)
    patches = Patches()
    compiled.install(patches)
    patches.undo()
    patching._fitting = fitting
    assert len(table) > 25

    def with_another_parameter(function):
        def changed(*args, extra=None, **kwargs): return function(*args, **kwargs)
        signature = inspect.signature(function)
        parameters = [*signature.parameters.values(), inspect.Parameter("extra", inspect.Parameter.KEYWORD_ONLY)]
        changed.__signature__ = signature.replace(parameters=sorted(parameters, key=lambda each: each.kind))
        return changed

    def missing_parts():
        failed = []
        compiled.log_fault = lambda doing, error: failed.append(doing.removeprefix("installing nbsafe.compiled."))
        compiled.install(patches)
        return failed

    lost = set()
    for owner, name in dict.fromkeys(table):
        patches.set_attribute(owner, name, with_another_parameter(getattr(owner, name)))
        lost.update(missing_parts())
        patches.undo()
    print(sorted(lost))

    for owner, name in dict.fromkeys(table):
        if not owner.__name__.startswith("cloudpickle"):
            home = next(each for each in getattr(owner, "__mro__", [owner]) if name in vars(each))
            original = vars(home)[name]
            delattr(home, name)
            assert missing_parts() or hasattr(owner, name), name
            patches.undo()
            setattr(home, name, original)
"""


@pytest.mark.core
def test_a_changed_function_costs_only_the_cache_and_a_missing_one_is_noticed(tmp_path):
    assert run_script(tmp_path, CHANGE_EACH_HOOKED_FUNCTION) == "['cache.hooks']"


LATER_NUMBA = """
    from numba.core import dispatcher, ccallback
    from numba.np.ufunc import ufuncbuilder

    def add_parameter(cls, name):
        original = getattr(cls, name)
        setattr(cls, name, lambda self, *args, target=None: original(self, *args))

    add_parameter(dispatcher.Dispatcher, "compile")
    add_parameter(ccallback.CFunc, "compile")
    add_parameter(ufuncbuilder.UFuncDispatcher, "_compile_core")
"""


def test_a_numba_with_other_signatures_compiles_and_sends_as_usual(open_notebook):
    notebook = open_notebook()
    notebook.expects_faults = True
    notebook.run("%unload_ext nbsafe")
    notebook.run(LATER_NUMBA)
    notebook.run("%load_ext nbsafe")
    notebook.portable(f"{SOURCE}\n@vectorize\ndef g(x): return 2 * x\n@cfunc('f8(f8)')\ndef h(x): return -x")
    notebook.run("f.compile('f8(f8)', target='cpu'); f.disable_compile()")
    notebook.portable("def all_three(): return f(1), int(g(2)), h.ctypes(3)")
    assert notebook.entries() == [] and repr(notebook.value("all_three()")) == "(2.0, 4, -3.0)"
    notebook.run("assert pickle.loads(pickle.dumps(h)) is h")
    assert "nbsafe expects" in take_faults(notebook.folder)


def test_a_missing_part_is_reported_by_the_first_definition_that_needs_it(open_notebook):
    notebook = open_notebook()
    notebook.expects_faults = True
    notebook.run("import sys; del sys.modules['numba.experimental.jitclass.boxing']._cache_specialized_box")
    notebook.run("%reload_ext nbsafe")
    notebook.portable("def plain(): pass")
    assert [each["code"] for each in notebook.attempt(f"%%portable\n{SOURCE}").warnings] == ["NB308"]
    assert notebook.value("f(1)") == 2
    assert "_cache_specialized_box" in take_faults(notebook.folder)


def test_an_interrupt_while_compiling_leaves_no_lock_held(notebook):
    notebook.portable("@njit\ndef interrupted(x): return x + 77")
    notebook.run("""
        from unittest import mock
        from nbsafe.compiled.cache.files import CacheFile
        from nbsafe.hooks.locks import FileLock

        claim, claimed = CacheFile.claim, []
        def claim_and_interrupt(file):
            claim(file)
            claimed.append(file.path.with_suffix(".lock"))
            raise KeyboardInterrupt

        with mock.patch.object(CacheFile, "claim", claim_and_interrupt), pytest.raises(KeyboardInterrupt):
            interrupted(1)
        assert not numba.core.compiler_lock.global_compiler_lock.is_locked()
        assert (lock := FileLock(claimed[0])).acquire()
        lock.release()
        assert interrupted(1) == 78
    """)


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
