"""`%portable export`. The test of an export is that it gives the kernel's answer where there is no nbsafe."""

import itertools

import pytest

from tests.kernel import run_script
from tests.libraries.notebooks import needs
from tests.notebooks import play

IMPORTS = "It imports without nbsafe."
_numbers = itertools.count()


class Export:
    def __init__(self, kernel, names=""):
        self.kernel, self.name = kernel, f"export_{next(_numbers)}"
        result = kernel.run(f"%portable export {self.name}.py {names}")
        self.report = result.stdout
        self.text = (kernel.folder / f"{self.name}.py").read_text(encoding="utf-8")
        self.values = kernel.folder / f"{self.name}.values.pickle"

    def gives(self, expression):
        blocked = "sys.modules['nbsafe'] = sys.modules['IPython'] = None; "
        script = f"import sys; {blocked}import {self.name} as m; print(repr(eval({expression!r}, vars(m))))"
        return run_script(self.kernel.folder, script)

    def assert_agrees(self, expression):
        assert "missing" not in self.report and "fails" not in self.report, self.report + self.text
        assert "nbsafe" not in self.text and not (self.values.exists() and b"nbsafe" in self.values.read_bytes())
        theirs = self.gives(expression)
        assert theirs == self.kernel.run(f"print(repr(({expression})))").stdout.strip(), self.text


@pytest.fixture
def notebook(shared_kernel):
    shared_kernel.run("%reset -f")
    return shared_kernel


# Each is a notebook, the names to export, and an expression.
CASES = {
    "a fitted model": (
        """
        # %% portable
        import numpy as np
        EDGES = np.array([1.0, 2.0, 4.0])
        widen = lambda x: 2 * x
        class Binner:
            def fit(self, values):
                self.mean_, self.edges, self.shift = np.mean(values), EDGES, lambda x: x - self.mean_
                return self
            def predict(self, x): return int(np.searchsorted(EDGES, widen(self.shift(x))))
        # %%
        model = Binner().fit([9, 11])
        """,
        "model",
        "model.predict(11.5), model.edges is EDGES, type(model) is Binner",
    ),
    "lambdas, partials, closures and wrappers": (
        """
        # %% portable
        import functools, math
        import numpy as np
        square, cube = lambda x: x**2, lambda x, *, by=3: [x**by for _ in "a"]
        def power(x, by): return x**by
        root, rounded = functools.partial(power, by=0.5), functools.partial(round, ndigits=1)
        def counter(start):
            def up(step: "int" = start):
                nonlocal start
                start += step
                return start
            def factorial(n: int) -> int: return n * factorial(n - 1) if n else start
            return up, factorial
        up, factorial = counter(2)
        def step(x): return 1 if x > 0 else 0
        step = np.vectorize(step)
        same = power
        # %%
        up()
        """,
        "",
        "square(3), cube(2), root(9), rounded(1.26), up(), factorial(3), step([-1, 1]), same is power",
    ),
    "values at the time of a definition": (
        """
        # %% portable
        import enum, math, random, threading
        from dataclasses import dataclass, field
        STEP, TABLE, UNSET = 2, {"a": 1}, object()
        class Side(enum.Enum):
            LEFT = 1
        def show(step=STEP, table=TABLE, salt=random.random(), seen=[], other=UNSET, *, side=Side.LEFT, größe=math.pi):
            seen.append(step)
            return seen, table is TABLE, salt, other is UNSET, side is Side.LEFT, größe, STEP
        @dataclass
        class Settings:
            seed: int = random.randrange(10**9)
            names: list = field(default_factory=list)
            draws = bytearray(random.randbytes(4))
            lock = threading.Lock()
            doomed = 1
            @property
            def twice(self, by=[2]): return by[0] * self.seed
        def stamped(function):
            calls, stamp = 0, random.random()
            def wrapper():
                nonlocal calls
                calls += 1
                return calls, stamp, function()
            return wrapper
        @stamped
        def stamp(): return "inner"
        # %%
        STEP, TABLE["b"] = 10, 2
        show(), stamp()
        Settings.draws[0] = 7
        Settings.extra = staticmethod(lambda: STEP)
        setattr(Settings, "odd ' name", 1)
        del Settings.doomed
        Settings.twice.fget.__defaults__[0][0] = 3
        """,
        "show Settings stamp",
        """show(), TABLE, Settings(), Settings.draws, Settings().extra(), getattr(Settings, "odd ' name"), """
        "hasattr(Settings, 'doomed'), Settings.lock.locked(), Settings().twice, stamp()",
    ),
    "registries": (
        """
        # %% portable
        import functools
        STAGES, EMPTIED = [], {}
        def stage(function):
            STAGES.append(function)
            EMPTIED[function.__name__] = len(STAGES)
            return function
        @stage
        def first(): return 1
        @stage
        def removed(): return 2
        @stage
        def third(): return 3
        @functools.singledispatch
        def kind(x): return "thing"
        @kind.register
        def _(x: int): return "int"
        class Plugin:
            known = {}
            def __init_subclass__(cls): Plugin.known[cls.__name__] = cls
        class One(Plugin): pass
        class Shape: pass
        class Disc(Shape): pass
        def run():
            return [each() for each in STAGES], EMPTIED, kind(1), kind(""), list(Plugin.known), len(Shape.__subclasses__())
        # %%
        STAGES.remove(removed)
        EMPTIED.clear()
        kind.register(str, lambda x: "text")
        """,
        "run",
        "run()",
    ),
    "one object stays one": (
        """
        # %% portable
        import math, pathlib, re
        from dataclasses import MISSING
        ROW = [0]
        GRID, ALIAS, TWICE, LOOP = {"row": ROW}, ROW, [[1]] * 2, []
        LOOP.append(LOOP)
        SMALL = {"f": (math.sin, len), "most": math.inf, pathlib.Path("a/b"): re.compile("a", re.I), 1: {range(2)}}
        class Holder:
            def __init__(self): self.marker, self.module = MISSING, math
            def __setstate__(self, state): vars(self).update(state, late=LATE)
        holder = Holder()
        LATE = Holder.__name__
        """,
        "GRID, ALIAS, TWICE, LOOP, ROW, SMALL, holder, MISSING",
        "GRID['row'] is ROW is ALIAS, TWICE[0] is TWICE[1], LOOP[0] is LOOP, SMALL, holder.marker is MISSING",
    ),
    "an object of an older class": (
        """
        # %% portable
        class Model:
            def predict(self): return "old"
        old = Model()
        # %% portable
        class Model:
            def predict(self): return "new"
        class Model(Model):
            def predict(self): return super().predict() + "er"
        new = Model()
        """,
        "old new Model",
        "old.predict(), new.predict(), type(new) is Model",
    ),
    "unmarked functions": (
        '''
        # %%
        import functools, os.path
        from fractions import Fraction as Ratio
        from math import *
        def helper(x: Ratio, by=Ratio(1, 2)): return floor(x + by), os.path.basename("a/b")
        @functools.cache
        def cached(x): return x and cached(x - 1) + 1
        def outer():
            def sum(x): return """a
                b"""
            return sum
        inner = outer()
        # %% portable
        if True:
            class Text:
                def body(self): return helper(1), cached(3), inner(0), sum([1]), """a
            b"""
        ''',
        "Text",
        "Text().body()",
    ),
}


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.core] * (n < 3)) for n, name in enumerate(CASES)]
)
def test_the_module_gives_the_kernels_answer(notebook, case):
    cells, names, expression = CASES[case]
    play(notebook, cells)
    export = Export(notebook, names)
    assert export.report.splitlines()[-1] == IMPORTS, export.report + export.text
    export.assert_agrees(expression)


def test_plain_code_reads_as_it_was_typed(notebook):
    cells = """
        # %% portable
        def scaled(x): return "superseded"
        # %% portable
        import json, math
        GAIN, UNUSED = 2.5, 1
        halve = lambda x: x / 2
        def scaled(x, gain=GAIN):  # a comment
            return math.floor(halve(x) * gain)
        def other(): return json, UNUSED
    """
    play(notebook, cells)
    export = Export(notebook, "scaled")
    assert export.text == (
        "import math\n\n\nGAIN = 2.5\n\n\n"
        "def scaled(x, gain=GAIN):  # a comment\n    return math.floor(halve(x) * gain)\n\n\n"
        "halve = lambda x: x / 2\n"
    )
    assert export.report == f"Wrote 2 definitions to {export.name}.py.\n{IMPORTS}\n" and not export.values.exists()
    assert Export(notebook).text.count("def scaled") == 1


@pytest.mark.slow
def test_numba(notebook):
    cells = """
        # %% portable
        import numba
        import numpy as np
        from numba.experimental import jitclass
        from numba.typed import Dict, List
        SCALE = 2
        @numba.njit
        def scaled(x): return SCALE * x
        @numba.njit("int64(int64)")
        def frozen(x): return SCALE * x
        def adder(n): return numba.njit(fastmath=True)(lambda x: x + n)
        add = adder(3)
        @jitclass([("sums", numba.float64[:]), ("seen", numba.types.ListType(numba.int32))])
        class Tally:
            def __init__(self, size):
                self.sums, self.seen = np.zeros(size), List.empty_list(numba.int32)
            def learn(self, x):
                self.sums += scaled(x)
                self.seen.append(np.int32(x))
        # %%
        SCALE = 5
        tally = Tally(2)
        tally.learn(4)
        tallies, table = List([tally, tally]), Dict()
        table["a"] = 1.5
    """
    play(notebook, cells)
    export = Export(notebook, "tally tallies table frozen add Tally")
    assert "numba compiled `frozen` before SCALE changed" in export.report and IMPORTS in export.report
    export.assert_agrees(
        "tally.learn(1), tallies[1].sums, list(tallies[0].seen), dict(table), frozen(1), add(1), Tally(1).sums"
    )


@pytest.mark.slow
@needs("sklearn")
def test_a_pipeline_with_lambdas(notebook):
    cell = """
        import numpy as np
        from sklearn.linear_model import LinearRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import FunctionTransformer
        POWER, X = 2, np.arange(5.0)[:, None]
        steps = FunctionTransformer(lambda X: np.abs(X)), FunctionTransformer(lambda X: X**POWER), LinearRegression()
        model = make_pipeline(*steps).fit(X, 3 * X[:, 0] ** 2)
    """
    notebook.portable(cell)
    export = Export(notebook, "model")
    assert f"{export.values.name} must stay beside it, and holds: model.\nIt needs numpy, sklearn.\n" in export.report
    export.assert_agrees("model.predict([[-20.0]]).round()")


@pytest.mark.core
def test_set_up_cells(notebook):
    cells = """
        # %% setup
        import decimal
        %config NBSafe.check_timeout = 60
        if True:
            %pwd
        decimal.getcontext().prec = 3
        # %% setup
        import sqlite3
        DATABASE = sqlite3.connect(":memory:")
        with open("ran.txt", "a") as file: file.write("x")
        # %% portable
        def third(): return str(decimal.Decimal(1) / 3)
        class Store:
            def __init__(self): self.connection = DATABASE
        store = Store()
    """
    play(notebook, cells)
    export = Export(notebook, "third")
    assert "'config', 'NBSafe.check_timeout = 60'" in export.report and "'pwd'" in export.report
    assert "is left out, as nothing here uses" in export.report and "sqlite3" not in export.text
    export.assert_agrees("third()")

    export = Export(notebook, "store")
    assert "has not been tried" in export.report and (notebook.folder / "ran.txt").read_text() == "x"
    export.assert_agrees("store.connection is DATABASE, store.connection.execute('select 1').fetchall()")


def test_what_is_missing_is_named_and_the_rest_works(notebook):
    cells = """
        # %%
        class Unmarked: pass
        # %% portable
        import threading
        LOCK, thing = threading.Lock(), Unmarked()
        def locked(): return LOCK
        class Child(Unmarked): pass
        child = Child()
        def listing():
            !ls
        def by_name(name): return globals()[name]
        def fine(): return 1
    """
    play(notebook, cells)
    export = Export(notebook, "locked thing child listing by_name fine")
    missing = dict(line.strip().split(": ", 1) for line in export.report.splitlines() if line.startswith("  "))
    assert sorted(missing) == ["Child", "LOCK", "child", "get_ipython", "thing"], export.report
    assert "%portable add Unmarked" in missing["thing"] and "%portable add Unmarked" in missing["Child"]
    assert "`globals()`" in export.report and export.text.startswith("# Missing from this export:\n")
    assert IMPORTS in export.report and export.gives("fine()") == "1"
    assert "nothing was written" in notebook.attempt("%portable export none.py thing").stderr
    assert not (notebook.folder / "none.py").exists()


def test_a_module_that_cannot_be_imported_says_why(notebook):
    cell = """
        class Fragile:
            def __init__(self): self.size = 1
            def __setstate__(self, state): raise ValueError("it needs a licence")
        fragile = Fragile()
    """
    notebook.portable(cell)
    report = Export(notebook, "fragile").report
    assert "importing it without nbsafe fails" in report and report.endswith("ValueError: it needs a licence\n")


def test_values_from_another_export_are_refused(notebook):
    notebook.run("data = bytearray(b'a')")
    first = Export(notebook, "data")
    notebook.run("data = bytearray(b'b')")
    first.values.write_bytes(Export(notebook, "data").values.read_bytes())
    assert "was not exported together" in notebook.attempt(f"import {first.name}").error


@pytest.mark.core
def test_bad_arguments_and_existing_files(notebook):
    path, values = notebook.folder / "my_modèle.py", notebook.folder / "my_modèle.values.pickle"
    assert "nothing is portable" in notebook.attempt("%portable export out.py").stderr
    notebook.portable("def f(): pass\ndata = bytearray(1)")
    path.write_text("mine")
    for arguments, complaint in [
        ("'my_modèle.py'", "--force"),
        ("", "ends in .py"),
        ("notebook.ipynb", "ends in .py"),
        ("out.py --fast", "ends in .py"),
        ("out.py g", "`g` is not a variable"),
        ("out.py f.attribute", "not a variable"),
        ("my-model.py", "cannot import a module named `my-model`. Choose a name such as my_model.py"),
        ("class.py", "cannot import a module named `class`"),
        ("random.py", "would hide the module"),
        ("no/such/folder.py", "cannot be written"),
    ]:
        assert complaint in notebook.attempt(f"%portable export {arguments}").stderr
    assert path.read_text() == "mine" and not (notebook.folder / "out.py").exists()
    path.rename(values)
    assert "--force" in notebook.attempt("%portable export 'my_modèle.py' data").stderr
    assert values.read_text() == "mine" and not path.exists()
    assert IMPORTS in notebook.run("%portable export --force 'my_modèle.py' data").stdout
    assert not list(notebook.folder.glob(".*.partial"))


def test_it_names_what_a_copy_loses(notebook):
    pytest.importorskip("pandas")
    notebook.portable("""
        import numpy, pandas
        whole, table = numpy.zeros(6), pandas.DataFrame({"a": [1]})
        part, table.unit = whole[:3], "m"
        def fill():
            whole[:] = 1
            return part.sum(), table.unit
        def read(): return whole.sum() + part.sum() + len(table)
    """)
    report = Export(notebook, "fill").report
    assert "share memory only in the notebook" in report and "`table.unit` is left out" in report
    assert "left out" not in Export(notebook, "read").report


def test_a_complex_number_keeps_the_signs_of_its_zeros(notebook):
    notebook.run("CUTS = [complex(0, -0.0), complex(-1, -0.0), complex(0, -1), 1 + 2j]")
    Export(notebook, "CUTS").assert_agrees("CUTS")
