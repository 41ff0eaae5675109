"""A pickle that no adapter announced is whole and repeatable, and keeps its own values wherever it is opened."""

import pytest

from tests.kernel import run_script

pytestmark = pytest.mark.core

CELL = """
    import cloudpickle, dataclasses, pickle
    STOP, UNSET, clip = {"the", "a", "of", "and"}, object(), lambda word: word[:WIDTH]
    WIDTH, SEEN = 2, []
    @dataclasses.dataclass
    class Rule:
        limit: int = 1
        def width(self): return WIDTH
    def shorten(word, rule=Rule(), default=UNSET):
        SEEN.append(word)
        return [clip(word)] * (word not in STOP), len(SEEN)
"""


def test_the_bytes_are_the_same_in_the_next_kernel_and_differ_after_an_edit(start_kernel):
    first, second = start_kernel(PYTHONHASHSEED="1"), start_kernel(PYTHONHASHSEED="2")
    second.portable("def other(): pass")
    second.portable(CELL)
    for kernel in (first, second):
        kernel.portable(CELL)
    dumps = "[dumps(shorten) for dumps in (pickle.dumps, cloudpickle.dumps)]"
    before = first.value(dumps)
    assert before == second.value(dumps)
    first.run("WIDTH = 3")
    second.portable(CELL.replace("[clip(word)]", "[word]"))
    assert len({tuple(each) for each in (before, first.value(dumps), second.value(dumps))}) == 3


def test_each_load_elsewhere_has_fresh_values_and_each_file_its_own(kernel):
    kernel.portable(CELL)
    function, narrow = kernel.value("pickle.dumps(shorten), pickle.dumps(Rule())")
    wide = kernel.value("[pickle.dumps(Rule()) for globals()['WIDTH'] in [5]][0]")
    script = f"""
        from pickle import loads
        print([loads({function!r})("walnut") for _ in range(2)])
        a, b, c = map(loads, [{narrow!r}, {wide!r}, {narrow!r}])
        print(a.width(), b.width(), c.width(), a == c)
    """
    assert run_script(kernel.folder, script).splitlines() == ["[(['wa'], 1), (['wa'], 1)]", "2 5 2 True"]
    result = kernel.run(f"rule = pickle.loads({narrow!r})\nassert type(rule) is Rule and rule.width() == WIDTH == 5")
    assert [(note["code"], note["path"]) for note in result.diagnostics] == [("NB406", "Rule → WIDTH")]
    assert not kernel.run(f"rule = pickle.loads({wide!r})").diagnostics


def test_an_opened_file_is_freed_with_its_objects(kernel):
    kernel.portable("import numpy, pickle\nTABLE = numpy.ones(9)\nclass Model:\n    def table(self): return TABLE")
    script = f"""
        import gc, pickle, weakref
        table = weakref.ref(pickle.loads({kernel.value("pickle.dumps(Model())")!r}).table())
        gc.collect()
        print(table())
    """
    assert run_script(kernel.folder, script) == "None"


def test_a_look_up_stores_no_value_and_any_save_does(kernel):
    def has_password():
        return any(b"hunter2" in path.read_bytes() for path in (kernel.folder / "store").rglob("*") if path.is_file())

    kernel.portable(
        "import importlib, pickle, pydoc, sys\nKEY = 'hunter' + '2'\nclass Client:\n    def key(self): return KEY"
    )
    looking = """
        module = sys.modules[Client.__module__]
        assert getattr(sys.modules[Client.__module__], Client.__name__) is module.Client is Client
        assert hasattr(importlib.import_module(Client.__module__), "Client")
        assert pydoc.locate(f"{Client.__module__}.Client") is Client
        exec(f"from {Client.__module__} import Client")
    """
    assert not kernel.run(looking).diagnostics and not has_password()
    result = kernel.run("client = Client()\n%store client")
    assert [note["code"] for note in result.diagnostics] == ["NB403"] and has_password()


def test_a_librarys_own_cache_brings_no_note(kernel):
    kernel.portable(
        "import joblib\nUNIT = 'kg'\nclass Mass:\n    def unit(self): return UNIT\ndef weigh(): return Mass()"
    )
    assert not kernel.run("joblib.Memory('cache', verbose=0).cache(weigh)();").diagnostics
