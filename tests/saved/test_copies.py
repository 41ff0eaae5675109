"""A pickle of cloudpickle's or dill's is whole and repeatable, needs no store, and loads as it would unmarked."""

import pytest

from tests.kernel import run_script
from tests.libraries.notebooks import needs
from tests.notebooks import play
from tests.workers import with_workers

pytestmark = pytest.mark.core

CELL = """
    import dataclasses, enum
    from cloudpickle import dumps, loads
    STOP, UNSET, clip = {"the", "a", "of", "and"}, object(), lambda word: word[:WIDTH]
    WIDTH, SEEN = 2, []
    class Side(enum.Enum):
        LEFT = 1
        def width(self): return WIDTH
    @dataclasses.dataclass
    class Rule:
        limit: int = 1
        def width(self): return WIDTH
    def shorten(word, rule=Rule(), default=UNSET):
        SEEN.append(word)
        return [clip(word)] * (word not in STOP), len(SEEN)
"""


@pytest.fixture
def notebook(shared_kernel):
    shared_kernel.run("%reset -f")
    return shared_kernel


def elsewhere(kernel, script):
    return run_script(kernel.folder, script, NBSAFE_DIR=str(kernel.folder / "no store"))


def test_the_bytes_are_the_same_in_the_next_kernel_and_differ_after_an_edit(start_kernel):
    first, second = start_kernel(PYTHONHASHSEED="1"), start_kernel(PYTHONHASHSEED="2")
    second.portable("def other(): pass")
    second.portable(CELL)
    for kernel in (first, second):
        kernel.portable(CELL)
    before, rule = first.value("dumps(shorten), dumps(Rule())")
    assert before == second.value("dumps(shorten)") and second.value(f"loads({rule!r}) == Rule()")
    first.run("WIDTH = 3")
    second.portable(CELL.replace("[clip(word)]", "[word]"))
    assert len({before, first.value("dumps(shorten)"), second.value("dumps(shorten)")}) == 3


def test_each_load_elsewhere_has_fresh_values_and_each_file_its_own(notebook):
    notebook.portable(CELL)
    function, narrow = notebook.value("dumps(shorten), dumps(Rule())")
    wide = notebook.value("[dumps(Rule()) for globals()['WIDTH'] in [5]][0]")
    script = f"""
        from pickle import loads
        print([loads({function!r})("walnut") for _ in range(2)])
        a, b, c = map(loads, [{narrow!r}, {wide!r}, {narrow!r}])
        print(a.width(), b.width(), c.width(), a == c)
    """
    assert elsewhere(notebook, script).splitlines() == ["[(['wa'], 1), (['wa'], 1)]", "2 5 2 True"]


def test_the_kernel_loads_a_frozen_function_and_its_own_class_where_that_is_the_same(notebook):
    notebook.portable(CELL)
    notebook.run("""
        saved = [dumps((shorten, Rule(), Side.LEFT)) for globals()['WIDTH'] in (1, 2, 3)]
        loaded = list(map(loads, saved))
        WIDTH = 4
    """)
    assert notebook.value("[each[0]('walnut') for each in loaded], SEEN") == ([(["wal"[:n]], 1) for n in (1, 2, 3)], [])
    assert notebook.value("[rule.width() for _, rule, _ in loaded[:2]]") == [1, 2]
    assert notebook.value("type(loaded[2][1]) is Rule, [side is Side.LEFT for *_, side in loaded]") == (
        True,
        [True] * 3,
    )


@needs("dill")
def test_plain_dill_gives_the_kernel_its_own_function_and_only_recurse_copies_the_values(notebook):
    notebook.portable("WIDTH = 2\ndef shorten(word): return [word[:WIDTH]], 1")
    notebook.run("import dill\nlive, frozen = dill.dumps(shorten), dill.dumps(shorten, recurse=True)\nWIDTH = 3")
    assert notebook.value("[dill.loads(each)('walnut')[0] for each in (live, frozen)]") == [["wal"], ["wa"]]
    pickles = notebook.value("live, frozen")
    script = f"import dill; WIDTH = 4; print([dill.loads(each)('walnut')[0] for each in {pickles!r}])"
    assert elsewhere(notebook, script) == "[['waln'], ['wa']]"


@needs("dill")
def test_a_file_of_plain_dills_has_the_code_and_reads_the_openers_variables(notebook):
    notebook.portable("""
        import math
        PASSWORD, WIDTH = "hunter2", 2
        def root(x): return math.sqrt(x)
        class Model:
            def log_in(self): return PASSWORD
            def size(self): return root(WIDTH)
    """)
    notebook.run("import dill\nwith open('model.dill', 'wb') as file: dill.dump(Model(), file)")
    assert b"hunter2" not in (notebook.folder / "model.dill").read_bytes() + notebook.value("dill.dumps(Model())")
    assert notebook.value("type(dill.loads(open('model.dill', 'rb').read())) is Model")
    script = """
        import dill
        model = dill.loads(open("model.dill", "rb").read())
        print([model.size() for globals()["WIDTH"] in (4, 9)])
        try: model.log_in()
        except NameError as error: print(error)
    """
    assert elsewhere(notebook, script).splitlines() == ["[2.0, 3.0]", "name 'PASSWORD' is not defined"]


def test_of_an_unused_set_up_cell_it_holds_only_imports_and_options(notebook):
    pytest.importorskip("numpy")
    cells = """
        # %% setup
        import numpy as np
        try:
            open("made_by_setup.txt", "w").write("hunter2")
            import absent as maths
        except ImportError:
            import math as maths
        np.set_printoptions(precision=2)
        np.save("made_by_setup.npy", [])
        # %% portable
        def shown(): return str(np.array([maths.pi]))
    """
    play(notebook, cells)
    data = notebook.value("__import__('cloudpickle').dumps(shown)")
    assert b"hunter2" not in data and b"made_by_setup" not in data
    assert elsewhere(notebook, f"import pickle; print(pickle.loads({data!r})())") == "[3.14]"


def test_it_holds_only_the_set_up_that_its_code_uses(notebook):
    cells = """
        # %% setup
        import decimal, os, shutil
        decimal.getcontext().prec = 3
        os.environ["KEY"] = "hunter2"
        os.makedirs("made_by_setup", exist_ok=True)
        # %% setup
        import sqlite3
        DATABASE = sqlite3.connect(":memory:")
        # %% portable
        def third(): return str(decimal.Decimal(1) / 3), os.path.basename("a/b")
        def query(): return DATABASE.execute("select 1").fetchall()
    """
    play(notebook, cells)
    third, query = notebook.value("list(map(__import__('cloudpickle').dumps, (third, query)))")
    assert b"hunter2" not in third + query and b"sqlite3" not in third
    (notebook.folder / "made_by_setup").rmdir()
    script = f"import pickle; print(pickle.loads({third!r})(), pickle.loads({query!r})())"
    assert elsewhere(notebook, script) == "('0.333', 'b') [(1,)]"
    assert not (notebook.folder / "made_by_setup").exists()


def test_an_opened_file_is_freed_with_its_objects(notebook):
    notebook.portable(
        "import numpy, cloudpickle\nTABLE = numpy.ones(9)\nclass Model:\n    def table(self): return TABLE"
    )
    script = f"""
        import gc, pickle, weakref
        table = weakref.ref(pickle.loads({notebook.value("cloudpickle.dumps(Model())")!r}).table())
        gc.collect()
        print(table())
    """
    assert elsewhere(notebook, script) == "None"


@pytest.mark.parametrize("workers", ["fork", "joblib"])
def test_a_task_opens_and_writes_files_as_the_kernel_does(kernel, workers):
    notebook = """
        # %% portable
        import cloudpickle, dataclasses, pathlib, pickle
        GAIN = 1
        @dataclasses.dataclass
        class Model:
            scale = 1
            def predict(self): return GAIN * self.scale
        def save(name): pathlib.Path(name).write_bytes(cloudpickle.dumps(Model()))
        def load(name):
            model = pickle.loads(pathlib.Path(name).read_bytes())
            return model.predict(), type(model) is Model
        # %%
        save("first")
        GAIN = 2
        save("second")
        Model.scale = 10
        remote(save, "third")
        expected = {"first": (1, False), "second": (2, False), "third": (20, True)}
        assert {name: load(name) for name in expected} == expected
        assert {name: remote(load, name) for name in expected} == expected
        GAIN = 3
        assert [remote(load, "third") for _ in range(3)] == [(20, False)] * 3
    """
    play(with_workers(kernel, workers), notebook)


@needs("dill")
def test_what_dill_saved_reads_the_next_kernels_variables_in_workers_too(start_kernel):
    first = start_kernel()
    first.portable("BACKGROUND, counts = 1, [4]\ndef signal(x): return x + BACKGROUND")
    first.run("import dill, pathlib\npathlib.Path('signal').write_bytes(dill.dumps(signal))")
    first.run("dill.dump_module('session', refimported=True)")
    second = with_workers(start_kernel(), "joblib")
    second.run("import dill, pathlib\nBACKGROUND = 5\nopened = dill.loads(pathlib.Path('signal').read_bytes())")
    assert second.value("opened(1), remote(opened, 1)") == (6, 6)
    second.run("dill.load_module('session')")
    assert second.value("counts, signal(1)") == ([4], 2)
