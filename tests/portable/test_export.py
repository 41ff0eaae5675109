"""`%portable export`"""

import pytest

from tests.kernel import run_script
from tests.portable.notebooks import play

pytestmark = pytest.mark.core

NOTEBOOK = '''
    # %%
    import os.path, threading
    from math import *
    from fractions import Fraction as Ratio
    STEP, NAMES, LOCK = 2, {"größe": ["a'b"]}, threading.Lock()
    def helper(x): return x + STEP
    # %% setup
    import decimal
    decimal.getcontext().prec = 3
    # %% portable
    def superseded(): return "old"
    # %% portable
    import functools
    STAGES, UNSET = [], object()
    def stage(function):
        STAGES.append(function)
        return function
    @stage
    def first(x=STEP): return floor(x), Ratio(1, 2), os.path.basename("a/b")
    if True:
        class Text:
            size = 1
            def body(self, other=UNSET): return """a
        b""", other is UNSET, self.size
    @functools.singledispatch
    def kind(x): return "thing"
    def superseded(): return "new"
    superseded = functools.cache(superseded)
    # %% portable
    @kind.register
    def _(x: int): return "int"
    def locked(): return LOCK
    def everything():
        third = str(decimal.Decimal(1) / 3)
        return [each() for each in STAGES], Text().body(), kind(1), superseded(), helper(1), NAMES, third
    # %%
    STEP, Text.size = 10, 7
'''


def test_the_module_does_what_the_notebook_does_without_nbsafe(kernel):
    play(kernel, NOTEBOOK)
    report = kernel.run("%portable export 'my module.py'").stdout
    assert report.splitlines()[1:] == [
        "These could not be written as source. Add them to the file yourself:",
        "  LOCK: a value of type lock",
    ]
    text = (kernel.folder / "my module.py").read_text(encoding="utf-8")
    assert "nbsafe" not in text and '"old"' not in text and "\nclass Text:" in text
    script = "import sys; sys.modules['nbsafe'] = None; print(__import__('my module').everything())"
    assert run_script(kernel.folder, script) == kernel.run("print(everything())").stdout.strip()
    assert kernel.value("everything()[1:5]") == (("a\n    b", True, 7), "int", "new", 11)


def test_what_the_source_would_not_restore_is_named(kernel):
    notebook = """
        # %% portable
        import array
        DATA, STEPS, square = array.array("b"), [], lambda x: x * x
        def step(function):
            STEPS.append(function)
            return function
        @step
        def kept(): return DATA, square, STEPS
        @step
        def removed(): pass
        class Model: pass
        # %%
        STEPS.remove(removed)
        Model.weights = DATA
    """
    play(kernel, notebook)
    named = [line.split(":")[0].strip() for line in kernel.run("%portable export out.py").stdout.splitlines()[2:]]
    assert sorted(named) == ["DATA", "Model.weights", "square"]
    assert "STEPS = [kept]" in (kernel.folder / "out.py").read_text(encoding="utf-8")


def test_constants_beyond_literals_and_what_is_drawn_again(kernel):
    cell = """
        import enum, math, os.path as osp, pathlib, random, re
        class Side(enum.Enum):
            LEFT = 1
        def half(x): return x / 2
        SIDE, TABLE = Side.LEFT, {"f": (half, math.sin, len), "most": math.inf, pathlib.Path("a/b"): re.compile("a", re.I)}
        def show(side=SIDE, salt=random.random()):
            return side.name, [f(0.0) for f in TABLE["f"][:2]], str(list(TABLE.items())[1:]), osp.basename("a/b")
    """
    kernel.portable(cell)
    assert kernel.run("%portable export out.py").stdout.splitlines()[1:] == [
        "These are computed again on each import, and may then differ from the notebook's:",
        "  show: random.random()",
    ]
    assert "posixpath" not in (kernel.folder / "out.py").read_text(encoding="utf-8")
    assert run_script(kernel.folder, "import out; print(out.show())") == kernel.run("print(show())").stdout.strip()


def test_it_overwrites_nothing_unasked(kernel):
    path = kernel.folder / "out.py"
    assert "nothing is portable" in kernel.attempt("%portable export out.py").stderr and not path.exists()
    kernel.portable("def f(): pass")
    path.write_text("mine")
    assert "--force" in kernel.attempt("%portable export out.py").stderr
    assert "ends in .py" in kernel.attempt("%portable export").stderr
    assert "ends in .py" in kernel.attempt("%portable export notebook.ipynb").stderr
    assert "cannot be written" in kernel.attempt("%portable export no/such/folder.py").stderr
    assert path.read_text() == "mine"
    kernel.run("%portable export --force out.py")
    assert path.read_text() == "def f(): pass\n" and not list(kernel.folder.glob(".*.partial"))
