"""A file holds names. It opens with the opener's own definitions, or else with a saved module from the store."""

import re
import shutil

import pytest

from tests.kernel import run_script
from tests.libraries.notebooks import needs
from tests.notebooks import play
from tests.workers import with_workers

pytestmark = pytest.mark.core

DEFINING = """
    # %%
    UNIT = "kg"
    def rounded(x): return round(x, 1)
    # %% portable
    import enum
    class Kind(enum.Enum):
        NET = 1
    class Mass:
        def __init__(self, amount): self.amount, self.kind = amount, Kind.NET
        def __str__(self): return f"{rounded(self.amount)} {UNIT} {self.kind is Kind.NET}"
"""
SAVING = """
    import joblib, pickle
    for protocol in range(6):
        with open(f"mass{protocol}.pkl", "wb") as file:
            pickle.dump(Mass(3.14), file, protocol)
    joblib.dump(Mass(3.14), "mass.joblib");
"""
LOADING = """
import joblib, pickle
masses = [pickle.load(open(f"mass{protocol}.pkl", "rb")) for protocol in range(6)] + [joblib.load("mass.joblib")]
"""
EXPECTED = ["3.1 kg True"] * 7


@pytest.fixture
def saved(start_kernel, tmp_path):
    kernel = start_kernel()
    play(kernel, DEFINING)
    kernel.run(SAVING)
    kernel.close()
    return tmp_path


@pytest.fixture
def notebook(warm):
    return warm


def opened(kernel, saved, *expressions):
    """What each expression gives in a script that lacks the notebook, where `it` is what `saved` pickles."""
    script = f"""
        import pickle
        it = pickle.loads({kernel.value(f"__import__('pickle').dumps(({saved}))")!r})
        for expression in {expressions!r}:
            try:
                print(repr(eval(expression)))
            except Exception as error:
                print(type(error).__name__, error)
    """
    return run_script(kernel.folder, script).splitlines()


def test_it_opens_in_a_script_and_a_new_kernel_and_can_be_saved_and_sent_again(saved, start_kernel):
    again = "pickle.dump(masses, open('again.pkl', 'wb'), 2); joblib.dump(masses, 'again.joblib')"
    assert run_script(saved, f"{LOADING}print(list(map(str, masses))); {again}") == repr(EXPECTED)
    kernel = start_kernel()
    kernel.run(LOADING + "UNIT = 'this notebook has its own'")
    for masses in ("masses", "joblib.load('again.joblib')", "pickle.load(open('again.pkl', 'rb'))"):
        assert kernel.value(f"list(map(str, {masses}))") == EXPECTED
    shutil.rmtree(saved / "store")  # as for a worker on another machine
    assert with_workers(kernel).value("[remote(str, mass) for mass in masses]") == EXPECTED


def test_the_openers_own_class_wins_even_edited_and_without_the_store(saved, start_kernel):
    shutil.rmtree(saved / "store")
    script = (
        "import pickle\ntry: pickle.load(open('mass4.pkl', 'rb'))\nexcept ModuleNotFoundError as error: print(error)"
    )
    message = run_script(saved, script)
    assert "nbsafe.cells.mass_" in message and str(saved / "store") in message and "Run that cell" in message
    kernel = start_kernel()
    play(kernel, DEFINING.replace("{UNIT}", "{UNIT}s"))
    kernel.run(LOADING)
    assert kernel.value("[type(mass) is Mass and str(mass) for mass in masses]") == ["3.1 kgs True"] * 7


def test_exceptions_and_sentinels_open_without_nbsafe(notebook):
    cell = "class TooHeavy(OSError):\n    def __init__(self, mass): super().__init__(2, f'{mass} kg'); self.mass = mass"
    notebook.portable(f"{cell}\nimport copy, pickle\nUNSET = object()\ndef unset(): return UNSET")
    data = notebook.value(
        "remote(unset) is UNSET and copy.copy(TooHeavy(5)).mass and pickle.dumps([TooHeavy(5), UNSET])"
    )
    script = f"import pickle, sys; sys.modules['nbsafe'] = None\n{cell}\nerror, _ = pickle.loads({data!r})"
    assert run_script(notebook.folder, f"{script}\nprint(error, error.mass)") == "[Errno 2] 5 kg 5"


def test_a_saved_class_uses_the_openers_own_enum(saved):
    script = f"import enum\nclass Kind(enum.Enum):\n    NET = 1\n{LOADING}print(list(map(str, masses)))"
    assert run_script(saved, script) == repr(EXPECTED)


def test_clean_keeps_what_saved_files_need_unless_told_otherwise(saved, start_kernel):
    def modules(folder):
        return sorted({path.name.partition("_")[0] for path in (saved / "store" / "v1" / folder).iterdir()})

    kernel = start_kernel()
    kernel.portable("def dropped(): pass")
    kernel.portable("def current(): pass\ndel dropped\nimport gc; gc.collect();")
    assert "Would free" in kernel.run("%portable clean --dry-run").stdout and "dropped" in modules("cells")
    report = kernel.run("%portable clean").stdout
    assert str(saved / "store") in report and "modules for saved files" in report and "dropped" not in modules("cells")
    assert run_script(saved, f"{LOADING}print(list(map(str, masses)))") == repr(EXPECTED)
    kernel.run("%portable clean --all")
    assert modules("cells") == ["current"] and not modules("saved")


CONSTANTS = """
    import dataclasses, datetime, enum, logging, math, pathlib, re, secrets, typing
    import numpy as np
    @dataclasses.dataclass
    class Settings:
        rate: float = 0.1
        name: str = "adam"
    class Side(enum.Enum):
        LEFT = "left"
    MEAN, EPSILON = float(np.arange(7).mean()) / 7, np.finfo("f4").eps
    COLUMNS = "height width".split()
    BOUNDS = (-1, 2 * math.pi)
    OPTIONS = dict(columns=COLUMNS, root=pathlib.Path("data") / "raw", side=Side.LEFT, loss=math.fabs, kind=np.float32)
    EDGES, WORD, WAIT = np.array([1, 2.5]), re.compile("[a-z]+", re.I), datetime.timedelta(hours=1)
    SETTINGS, LOG, Row = Settings(rate=0.5), logging.getLogger("fit"), typing.Optional[list[float]]
    TOKEN, KEY, DRAWS = secrets.token_hex(8), secrets.randbits(128) | 2**127, np.random.rand(3).tolist()
    HEADERS, max = {"user": "me", "token": TOKEN}, TOKEN
    class Reader:
        token = TOKEN.upper()
        def constants(self): return MEAN, EPSILON, COLUMNS, BOUNDS, OPTIONS, EDGES, WORD, WAIT, SETTINGS, LOG, Row
        def others(self, name, default=TOKEN[::-1]):
            if name == "default": return default + ""
            if name == "TOKEN": return TOKEN is None
            return KEY if name == "KEY" else DRAWS if name == "DRAWS" else HEADERS if name == "HEADERS" else max
    def saved_by_task(): return __import__("pickle").dumps(Reader())
"""


@pytest.mark.parametrize("saving", ["saved_by_task()", "remote(saved_by_task)"])
def test_constants_are_saved_and_other_values_are_named_when_used(notebook, saving):
    notebook.portable(CONSTANTS)
    names = ["TOKEN", "KEY", "DRAWS", "HEADERS", "max"]
    expressions = ["it.constants()", *(f"it.others({name!r})" for name in [*names, "default"]), "it.token.lower()"]
    constants, *errors = opened(notebook, saving, *(f"(lambda it: {each})(pickle.loads(it))" for each in expressions))
    assert constants == notebook.value("repr(Reader().constants())")
    for name, error in zip([*names, "TOKEN", "token"], errors, strict=True):
        assert error.startswith("NotPortableError") and name.lower() in error.lower() and "%portable export" in error
    token = notebook.value("TOKEN")
    stored = b"".join(path.read_bytes() for path in (notebook.folder / "store").rglob("*") if path.is_file())
    assert not any(each.encode() in stored for each in (token, token.upper(), token[::-1]))
    notebook.run("del max")


def test_a_column_of_labels_is_no_constant_though_cells_spell_out_each_label(notebook):
    notebook.portable(f"""
        import pickle, random
        KERNEL = {[[1, 0, 1, 0, 0]] * 5}
        WIDTHS = [64] * 10 + [32] * 10
        SICK = [random.random() < 0.5 for _ in range(300)]
        WARDS = [random.choice(["left", "right"]) for _ in range(300)]
        def constants(): return sum(map(sum, KERNEL)), sum(WIDTHS)
        def sick(): return len(SICK)
        def wards(): return len(WARDS)
    """)
    calls = [f"pickle.loads(it)[{index}]()" for index in range(3)]
    constants, sick, wards = opened(notebook, "pickle.dumps((constants, sick, wards))", *calls)
    assert constants == "(10, 960)"
    assert sick.startswith("NotPortableError") and wards.startswith("NotPortableError")


def test_dates_and_decimals_are_constants_only_as_other_numbers_are(notebook):
    notebook.portable("""
        import datetime, decimal, pickle
        SPAN = [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]
        ROOTS = [1j, 2j]
        PRICES = [decimal.Decimal(n) / 8 for n in range(50)]
        def span(): return (SPAN[1] - SPAN[0]).days, ROOTS
        def prices(): return len(PRICES)
    """)
    span, prices = opened(notebook, "pickle.dumps((span, prices))", "pickle.loads(it)[0]()", "pickle.loads(it)[1]()")
    assert span == "(366, [1j, 2j])" and prices.startswith("NotPortableError") and "PRICES" in prices


def test_each_file_keeps_its_constants_and_unchanged_classes_stay_one(notebook):
    notebook.portable("""
        import enum, pickle, random
        class Tone(enum.Enum):
            LOW = 1
        GAIN, STEPS = 1, [1]
        class Amplifier:
            scale = 1
            def __init__(self): self.tone = Tone.LOW
            def gain(self, salt=random.random()): return GAIN, STEPS, self.scale, self.tone is Tone.LOW, salt
        files, expected = [], []
        for change in ("GAIN = 2", "STEPS.append(2)", "Amplifier.scale = 3", "pass"):
            exec(change)
            files.append(pickle.dumps(Amplifier()))
            expected.append(repr(Amplifier().gain()))
    """)
    each = "[repr(pickle.loads(file).gain()) for file in it]"
    found = opened(notebook, "files", each, "len({pickle.loads(file).tone for file in it})")
    assert found == [repr(notebook.value("expected")), "1"] and notebook.value("files[2] == files[3]")


def test_a_task_names_the_same_module_as_the_kernel_with_nothing_unrelated_in_it(notebook):
    notebook.portable("""
        import dataclasses, enum, pickle, random
        RATE, NAMES = 0.5, ["a"]
        class Mode(enum.Enum):
            FAST = "fast"
        @dataclasses.dataclass
        class Trial:
            "One run."
            rate: float = RATE
            seed: int = random.randrange(10**9)
            name: str = "first"
            mode: Mode = Mode.FAST
            def names(self, given=NAMES, *, mode=Mode.FAST): return list(given)
        def unrelated(): return list(NAMES)
    """)
    files = notebook.value("remote(pickle.dumps, Trial()), pickle.dumps(Trial())")
    [name] = {re.search(rb"trial_[0-9a-f]{16}", file)[0].decode() for file in files}
    assert "unrelated" not in (notebook.folder / "store" / "v1" / "saved" / f"{name}.py").read_text(encoding="utf-8")


def test_classes_that_share_a_changing_variable_or_a_sentinel_share_it_when_opened(notebook):
    notebook.portable("""
        LOG, UNSET = [], object()
        class Writer:
            def write(self, line=UNSET): LOG.append(line)
        class Counter:
            def count(self): return len(LOG), LOG[0] is UNSET
        def cleared(): return LOG.clear() or len(LOG)
    """)
    found = opened(
        notebook, "Writer(), Counter(), cleared", "it[0].write() or it[1].count()", "it[2]()", "it[1].count()"
    )
    assert found[:2] == ["(1, True)", "0"] and found[2].startswith("IndexError")


def test_a_replaced_or_wrapped_function_is_refused_and_an_older_base_is_saved(notebook):
    notebook.portable("""
        import functools, pickle
        class Timed:
            def __init__(self, function): self.function = functools.update_wrapper(self, function).__wrapped__
            def __call__(self): return self.function() + 1
        @Timed
        def timed(): return 10
        def version(): return 1
        first = version
        class Base:
            def name(self): return "base"
    """)
    notebook.portable("def version(): return 2\nclass Base(Base):\n    def name(self): return super().name() + '!'")
    assert opened(notebook, "version, Base()", "it[0](), it[1].name()") == ["(2, 'base!')"]
    for name in ("first", "timed"):
        assert "not the same object as __main__" in notebook.attempt(f"pickle.dumps({name})").error
    assert opened(notebook, "pickle.dumps(first, 2)", "pickle.loads(it)()") == ["1"]


def test_a_definition_that_cannot_be_made_spoils_only_itself(notebook):
    notebook.portable("""
        import joblib
        memory = joblib.Memory(None)
        @memory.cache
        def slow(x): return x
        class Model:
            def fit(self): return slow(1)
            def predict(self): return 2
    """)
    predicted, error = opened(notebook, "Model()", "it.predict()", "it.fit()")
    assert predicted == "2" and "`slow`" in error and "`memory`" in error


def test_registries_are_saved_and_an_unmarked_class_is_named(notebook):
    notebook.run("class Unmarked: pass")
    notebook.portable("""
        import functools
        class Plugin:
            known = {}
            def __init_subclass__(cls): Plugin.known[cls.__name__] = cls
            def other(self): return Unmarked()
            def describe(self): return describe(1)
        class First(Plugin): pass
        class Second(Plugin): pass
        @functools.singledispatch
        def describe(x): return "thing"
        @describe.register
        def _(x: int): return "int"
    """)
    found = opened(notebook, "First(), Second", "it[0].known['Second'] is it[1], it[0].describe()", "it[0].other()")
    assert found[0] == "(True, 'int')" and "`Unmarked` was not saved, as its cell is not portable" in found[1]


def test_below_protocol_4_a_name_that_had_two_meanings_is_refused(notebook):
    notebook.portable("import pickle\nFACTOR = 2\ndef amplify(x): return FACTOR * x")
    data = notebook.value("pickle.dumps(amplify, 2)")
    assert opened(notebook, repr(data), "pickle.loads(it)(1)") == ["2"]
    notebook.run("FACTOR = 3\npickle.dumps(amplify, 3);")
    assert "saved with different constants" in opened(notebook, repr(data), "pickle.loads(it)(1)")[0]


def test_joblib_saves_the_lambdas_and_closures_of_a_portable_cell(notebook):
    notebook.portable("""
        import joblib, secrets
        SECRET = secrets.token_hex(8)
        def shifter(by): return lambda x: x + by + POWER
        steps = [lambda x: x**POWER, shifter(10), lambda x: SECRET]
    """)
    notebook.run("for POWER in (2, 3): joblib.dump(steps, f'{POWER}.joblib')")
    script = """
        import joblib
        joblib.dump(joblib.load("3.joblib"), "again.joblib")
        print([[f(2) for f in steps[:2]] for steps in map(joblib.load, ["2.joblib", "again.joblib"])])
    """
    assert run_script(notebook.folder, script) == "[[4, 14], [8, 15]]"
    assert notebook.value("SECRET.encode() in open('2.joblib', 'rb').read()") is False
    assert notebook.value("joblib.load('2.joblib')[2](0) == SECRET") is True
    assert "PicklingError" in notebook.attempt("joblib.dump(lambda: 1, 'unmarked')").error


def test_a_cells_module_imports_by_name_with_the_cells_that_it_calls(notebook):
    notebook.portable("import math\ndef is_even(n): return n == 0 or is_odd(math.floor(n) - 1)")
    notebook.portable("def is_odd(n): return n != 0 and is_even(n - 1)")
    module = notebook.value("str(is_even.__module__)")
    assert run_script(notebook.folder, f"from {module} import is_even; print(is_even(4), is_even(3))") == "True False"


@pytest.mark.parametrize(
    "opening", ["joblib.load('edited.pkl')", "load(open('edited.pkl', 'rb'))", "opener.load_model('edited.pkl')"]
)
def test_a_task_that_never_names_the_class_opens_a_file_with_the_present_one(fresh, opening):
    (fresh.folder / "opener.py").write_text("from joblib import load as load_model", encoding="utf-8")
    cell = "FACTOR = {}\nclass Model:\n    def predict(self, x): return FACTOR * x + {}"
    fresh.portable(cell.format(1, 0))
    fresh.run("import joblib, opener\nfrom pickle import load\njoblib.dump(Model(), 'edited.pkl');")
    fresh.portable(f"def score(x): return {opening}.predict(x)")
    for factor, offset in [(10, 0), (10, 1)]:
        fresh.portable(cell.format(factor, offset))
        assert fresh.value("remote(score, 2)") == 20 + offset


@needs("yaml")
def test_yaml_writes_what_it_does_unmarked(notebook):
    notebook.portable("""
        import yaml
        class Options: pass
        def opened(text): return type(yaml.unsafe_load(text)[0]) is Options
    """)
    text = notebook.value("yaml.dump([Options(), Options])")
    assert text == "- !!python/object:__main__.Options {}\n- !!python/name:__main__.Options ''\n"
    assert notebook.value(f"opened({text!r}), remote(opened, {text!r})") == (True, True)


def test_a_task_opens_a_file_with_the_class_that_it_was_sent(notebook):
    notebook.portable("""
        import pickle
        import numpy as np
        TABLE = np.arange(1000)
        class Row:
            def value(self): return int(TABLE[7])
        def reopened(data): return [type(each) is Row and each.value() for each in map(pickle.loads, data)]
    """)
    assert notebook.value(r"remote(reopened, [pickle.dumps(Row()), b'c__main__\nRow\n)R.'])") == [7, 7]


AS_UNMARKED = """
import dataclasses, joblib
@dataclasses.dataclass
class Params:
    rate: float = 0.5
def simulate(params): return params.rate
"""
MEASURING = """
    import os, pathlib
    listed = [Params()]
    %store listed
    stored = (pathlib.Path(get_ipython().db.root) / "autorestore" / "listed").read_bytes()
    joblib.Memory("cache", verbose=0).cache(simulate)(Params())
    folders = {path.name.partition("ipykernel")[0] for path in pathlib.Path("cache", "joblib").iterdir()}
    found = [stored, joblib.hash([Params(), simulate]), folders]
"""


def test_store_and_joblibs_keys_are_as_unmarked(notebook):
    notebook.run(AS_UNMARKED)
    notebook.run(MEASURING)
    unmarked = notebook.value("found")
    notebook.portable(AS_UNMARKED)
    notebook.run(MEASURING)
    assert notebook.value("found") == unmarked
    assert notebook.value("remote(joblib.hash, [Params(), simulate])") == unmarked[1]


@pytest.mark.slow
@needs("torch")
def test_torch_writes_the_same_bytes_as_unmarked_here_and_in_a_task(notebook):
    cell = "import io, torch\nclass Config: pass\ndef saved():\n    torch.save([Config(), torch.ones(2)], file := io.BytesIO())"
    cell += "\n    return __import__('zipfile').ZipFile(file).read('archive/data.pkl'), file.getvalue()"
    notebook.run(cell)
    unmarked = notebook.value("saved()[0]")
    notebook.portable(cell)
    assert notebook.value("saved()[0], remote(saved)[0]") == (unmarked, unmarked)
    notebook.run("with torch.serialization.safe_globals([Config]): assert torch.load(io.BytesIO(saved()[1]))")


@pytest.mark.slow
def test_numba_objects_open_from_a_plain_pickle(notebook):
    notebook.portable("""
        import copy, numba
        from numba.experimental import jitclass
        SCALE = 3
        @numba.njit
        def scaled(x): return SCALE * x
        @numba.vectorize(["f8(f8)"], target="parallel")
        def tripled(x): return SCALE * x
        @jitclass([("n", numba.int64)])
        class Count:
            def __init__(self, n): self.n = n
    """)
    assert opened(notebook, "scaled, tripled, Count(7)", "it[0](2), float(it[1](2.0)), it[2].n") == ["(6, 6.0, 7)"]
    assert (
        notebook.value("[copy.copy(each) is copy.deepcopy(each) is each for each in (scaled, tripled)]") == [True] * 2
    )


def test_postponed_annotations_are_resolved_in_a_worker_and_from_a_file(fresh):
    fresh.portable("""
        from __future__ import annotations
        import dataclasses
        from typing import ClassVar
        @dataclasses.dataclass
        class Run:
            size: int = 1
            made: ClassVar[int] = 0
    """)
    assert [fresh.value("remote(repr, Run())"), *opened(fresh, "Run()", "it")] == ["Run(size=1)"] * 2
