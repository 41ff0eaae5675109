"""The guard warns and stops only on evidence, explains every task that a worker cannot load, and has no effects."""

import importlib.util
import multiprocessing

import pytest

needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
SQUARE = "def square(x):\n    return x * x"


def needs(library):
    return pytest.mark.skipif(importlib.util.find_spec(library) is None, reason=f"needs {library}")


def shown(result):
    return [(each["severity"], each["code"]) for each in result.diagnostics]


WORKING = [
    "import inspect\ngiven = inspect.signature(lambda width, *, height=2: 0)",
    """
    import copyreg
    class Meta(type): pass
    class given(metaclass=Meta): pass
    copyreg.pickle(Meta, lambda cls: (str, (cls.__name__,)))
    """,
    """
    from multiprocessing.reduction import ForkingPickler
    class Local(threading.local): pass
    ForkingPickler.register(Local, lambda local: (dict, ()))
    given = Local()
    """,
    # networkx's `Graph` has such a default, for a keyword that it does not take.
    """
    source = "class Graph:\\n    def __new__(cls, *, backend=None): return object.__new__(cls)\\n"
    with open("graphs.py", "w") as file:
        file.write(source + "Graph.__new__.__kwdefaults__['other'] = None")
    import graphs
    given = graphs.Graph()
    """,
]


@pytest.mark.core
def test_what_the_real_pickler_sends_is_no_alarm(notebook):
    notebook.run('%config NBSafe.guard = "raise"\npool = spawn.Pool(1)')
    for source in WORKING:
        notebook.run(source)
        assert notebook.value("pool.map(bool, [[given]])") == [True]
    notebook.run("pool.terminate()")


@pytest.mark.core
def test_a_wrong_model_neither_warns_nor_stops(notebook):
    notebook.run("""
        from unittest import mock
        from types import SimpleNamespace
        with mock.patch("nbsafe.guard.walk.walker.travels_only_at_start", return_value=True) as model:
            assert Parallel(n_jobs=2)([delayed(bool)(SimpleNamespace(x=1))]) == [True]
            queue = spawn.SimpleQueue()
            process = spawn.Process(target=type(queue).put, args=(queue, SimpleNamespace(x=1)))
            process.start()
            assert queue.get().x == 1
            process.join()
        assert model.call_count >= 2
    """)


@pytest.mark.core
def test_a_replaced_pickler_is_used_once_for_every_task(notebook):
    notebook.run(SQUARE)
    notebook.run("""
        import cloudpickle
        from multiprocessing.reduction import ForkingPickler
        stock, sent = vars(ForkingPickler)["dumps"], []
        @functools.wraps(ForkingPickler.dumps)
        def dumps(obj, protocol=None):
            sent.append(obj)
            return cloudpickle.dumps(obj)
        ForkingPickler.dumps = staticmethod(dumps)
    """)
    try:
        notebook.run("""
            with spawn.Pool(1) as pool:
                assert pool.map(square, [1, 2], chunksize=1) == [1, 4]
                assert [pool.apply(abs, (-n,)) for n in range(3)] == [0, 1, 2]
            with ProcessPoolExecutor(1, spawn) as executor:
                assert executor.submit(square, 3).result() == 9
        """)
        sent = notebook.value("[type(each).__name__ for each in sent if each not in (None, sys)]")
        assert sent == [*["tuple"] * 5, "_CallItem"]
    finally:
        notebook.run("ForkingPickler.dumps = stock")


@pytest.mark.core
def test_workers_that_have_run_code_may_have_any_name(notebook):
    notebook.run(f"define = 'import __main__; exec(%r, vars(__main__))' % {SQUARE!r}\n{SQUARE}")
    notebook.run("""
        for prepare in (dict(initializer=exec, initargs=(define, {})), {}):
            with spawn.Pool(1, **prepare) as pool:
                if not prepare:
                    pool.apply(exec, (define, {}))
                assert pool.map(square, [3]) == [9]
    """)


@pytest.mark.core
def test_a_pool_that_has_run_code_is_still_kept_from_hanging(notebook):
    notebook.run(f"{SQUARE}\npools = [spawn.Pool(1)]\npools[0].map(abs, [1])")
    result = notebook.attempt("with pools[0]:\n    pools[0].map(square, range(50), chunksize=1)")
    assert (shown(result), result.error[:26]) == ([("error", "NB101")], "ParallelCallError: [NB101]")
    assert result.diagnostics[0]["location"]["line"] == 2


@pytest.mark.core
def test_a_saved_script_is_trusted_for_what_it_holds(notebook):
    notebook.run(f"Path('script.py').write_text({SQUARE!r})\n__file__ = str(Path('script.py').resolve())")
    call = "with spawn.Pool(1) as pool:\n    print(pool.map({}, [3]))"
    try:
        notebook.run(f"# as it was saved\n{SQUARE}\ndef cube(x):\n    return x**3")
        assert notebook.run(call.format("square")).stdout == "[9]\n"
        assert shown(notebook.attempt(call.format("cube"))) == [("error", "NB101")]
    finally:
        notebook.run("del __file__")


@needs_fork
@needs("multiprocess")
def test_dill_sends_an_instance_of_a_notebook_class(new_notebook):
    new_notebook.run("import multiprocess\nclass Clipper:\n    def __call__(self, word):\n        return word[-2:]")
    for method in ("fork", "spawn"):
        call = f"with multiprocess.get_context({method!r}).Pool(1) as pool:\n    print(pool.map(Clipper(), ['nut']))"
        assert new_notebook.run(call).stdout == "['ut']\n"


@needs_fork
@needs("distributed")
@pytest.mark.slow
def test_forked_dask_workers_have_the_names_of_their_start(new_notebook):
    new_notebook.run("""
        import dask, distributed
        @functools.cache
        def cube(x):
            return x**3
        with dask.config.set({"distributed.worker.multiprocessing-method": "fork"}):
            client = distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None)
        assert client.submit(cube, 2).result(timeout=60) == 8
    """)
    result = new_notebook.attempt("@functools.cache\ndef late(x):\n    return x\nclient.submit(late, 2).result(60)")
    assert shown(result) == [("error", "NB301")]


@pytest.mark.core
def test_looking_leaves_no_end_of_a_pipe_open(notebook):
    """The guard tries the pickler on a suspect first task, and on each task of a chunk that has failed."""
    notebook.run("reader, writer = spawn.Pipe(False)\npool = spawn.Pool(1)")
    assert notebook.attempt("pool.map(id, [1, threading.Lock(), writer], 3)").warnings
    notebook.run("""
        from unittest import mock
        with mock.patch("nbsafe.guard.walk.walker.travels_only_at_start", return_value=True):
            pool.apply(len, ([writer, Path()],))
        pool.terminate(), writer.close()
    """)
    assert notebook.attempt("assert reader.poll(30)\nreader.recv()").error.startswith(("EOFError", "BrokenPipeError"))


BRITTLE = """
Path("brittle.py").write_text('''
class Brittle:
    def __init__(self):
        self.path = "gone"
    def __setstate__(self, state):
        open(state["path"])
''')
__import__("importlib").invalidate_caches()
import brittle
model = brittle.Brittle()
"""


@pytest.mark.core
@pytest.mark.parametrize(
    "call",
    [
        "Parallel(n_jobs=2)(delayed(bool)(each) for each in [1, 2, model])",
        "with spawn.Pool(1) as pool: pool.map(bool, [1, 2, model])",
        "with ProcessPoolExecutor(1, spawn) as pool: list(pool.map(bool, [1, 2, model]))",
    ],
    ids=["joblib", "Pool", "executor"],
)
def test_a_task_that_a_worker_cannot_load_is_explained_though_nothing_was_foreseen(notebook, call):
    notebook.run(BRITTLE)
    result = notebook.attempt(call)
    [warning] = result.diagnostics
    assert (warning["code"], warning["path"].split(" → ")[-1]) == ("NB105", "model")
    assert "`FileNotFoundError`" in warning["notes"][0] and "`Brittle.__setstate__`" in warning["notes"][1]
    assert "FileNotFoundError" in result.traceback


@pytest.mark.core
@pytest.mark.parametrize(
    "call", ["with spawn.Pool(1) as pool: pool.map({}, [1])", "spawn.Process(target={}, args=(spawn.Queue(),)).start()"]
)
def test_a_stopped_call_has_one_heading_for_a_function_and_a_method(notebook, call):
    notebook.run(f"{SQUARE}\nclass Model:\n    def predict(self, x): pass\nmodel = Model()")
    for task in ("square", "model.predict"):
        assert shown(notebook.attempt(call.format(task))) == [("error", "NB101")]


def test_a_lock_that_a_default_or_a_class_attribute_names_is_warned_of_and_one_made_there_is_not(notebook):
    notebook.portable("""
        turn = threading.Lock()
        def named(turn=turn):
            with turn: pass
        def made(turn=threading.Lock()):
            with turn: pass
        class Desk:
            lock = turn
            def use(self):
                with self.lock: pass
    """)
    notebook.run("Parallel(2)([delayed(made)()])")
    for task in ("named", "Desk().use"):
        result = notebook.attempt(f"Parallel(2)([delayed({task})()])")
        assert result.error and [each["path"].split(" → ")[-1] for each in result.warnings] == ["turn"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "use"),
    [
        pytest.param("from loguru import logger", "logger.info('a') or 1", marks=needs("loguru")),
        pytest.param("import pint\nunits = pint.UnitRegistry()", "(100 * units.cm).to('m').m", marks=needs("pint")),
    ],
)
def test_a_librarys_object_that_nbsafe_can_send_is_no_alarm(new_notebook, cell, use):
    new_notebook.portable(f"{cell}\ndef task():\n    return {use}")
    assert new_notebook.value("Parallel(2)([delayed(task)()])") == [1]
