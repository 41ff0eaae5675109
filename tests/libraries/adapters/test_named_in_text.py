"""What a task uses though its code does not spell the name out, and libraries that send functions in their own way."""

import importlib.util

import pytest

PREPARE = """
import multiprocessing, operator, threading
spawn = multiprocessing.get_context("spawn")
"""


def needs(library):
    return pytest.mark.skipif(importlib.util.find_spec(library) is None, reason=f"needs {library}")


@pytest.fixture(scope="module")
def notebook(shared_kernel):
    shared_kernel.run(PREPARE + "pool = spawn.Pool(1)")
    return shared_kernel


def test_an_entry_point_in_main(notebook):
    notebook.portable("""
        import pkgutil
        SIZE, CONFIG = 3, {"game": {"target": "__main__.Cave"}}
        class Maze:
            def size(self):
                return SIZE
        class Cave(Maze):
            pass
        def by_literal():
            return pkgutil.resolve_name("__main__:Maze")().size()
        def by_config():
            return type(pkgutil.resolve_name(CONFIG["game"]["target"])()).__name__
    """)
    assert notebook.value("pool.apply(by_config), pool.apply(by_literal)") == ("Cave", 3)


def test_an_entry_point_that_is_only_an_argument_is_warned_of(notebook):
    notebook.portable("""
        import pkgutil
        class Tunnel:
            pass
        def make(name):
            return pkgutil.resolve_name(name).__name__
    """)
    result = notebook.attempt("pool.apply(make, ('__main__:Tunnel',))")
    assert result.error
    assert [each["message"] for each in result.warnings] == ["workers will not have the kernel's `Tunnel`"]


@needs("pandas")
def test_a_query_that_is_only_an_argument(notebook):
    notebook.portable("""
        import pandas as pd
        LEAST, WANTED = 2, [1, 3, 4]
        def count(query, most=3):
            return len(pd.DataFrame({"x": range(5)}).query(query))
        def count_unless_prose(text):
            return count(text) if "<" in text else -1
    """)
    for prose in ("me@LEAST.org", "@LEAST said so"):
        assert notebook.value(f"pool.apply(count_unless_prose, ({prose!r},))") == -1
    assert notebook.value("pool.apply(count, ('x <= @most',))") == 4
    assert notebook.value("pool.map(count, ['x > 0', 'x in @WANTED', f'{2} < x <= @WANTED[1]'])") == [4, 3, 1]
    result = notebook.attempt("pool.apply(count, ('x > @' + 'least'.upper(),))")
    assert result.error
    assert [each["message"] for each in result.warnings] == ["workers will not have the kernel's `LEAST`"]


def test_a_method_that_only_a_library_names_and_an_alias_that_does_not_pickle(notebook):
    notebook.portable("""
        from typing import Annotated
        Guarded, RATE = Annotated[int, threading.Lock()], 5
        class Model:
            def fit(self, start: Guarded) -> Guarded:
                return start * RATE
        def parse(text):
            return Guarded.__origin__(text)
    """)
    assert notebook.value("pool.apply(parse, ('7',))") == 7
    assert notebook.value("pool.apply(operator.methodcaller('fit', 2), (Model(),))") == 10


def test_an_alias_whose_metadata_only_its_repr_can_make_again(notebook):
    (notebook.folder / "bounds.py").write_text(
        "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass Above:\n    least: int\n"
        "    def __reduce_ex__(self, protocol): raise TypeError('cannot pickle')",
        encoding="utf-8",
    )
    notebook.portable("""
        import bounds, typing
        Grams = typing.Annotated[int, bounds.Above(3)]
        class Parcel:
            grams: Grams
        def least(): return Parcel.__annotations__["grams"].__metadata__[0].least
    """)
    assert notebook.value("pool.apply(least)") == 3


def test_prose_and_paths_are_not_formulas(notebook):
    notebook.portable('''
        gate = threading.Lock()
        def documented():
            """Takes ~2 s at the gate."""
            return "~/gate"
    ''')
    notebook.run("from nbsafe.definitions.source.bytecode import usage_of")
    assert notebook.value("usage_of(documented.__code__).reads") == ()


@pytest.mark.slow
@needs("statsmodels")
@pytest.mark.parametrize(
    ("formula", "given"),
    [
        ('"y ~ hinge{n}(x, KNOTS{n}[0])"', None),
        ("f\"y ~ {{'x'}} - x + hinge{n}(x, KNOTS{n}[0])\"", None),
        ('FORMULAS{n}["bent"]', None),
        ("given", "y ~ hinge{n}(x, KNOTS{n}[0])"),
        ('"y ~ " + given', "hinge{n}(x, KNEE{n})"),
    ],
)
def test_a_formula(notebook, request, formula, given):
    n = request.node.callspec.indices["formula"]  # new names, which no earlier task has brought to the worker
    notebook.portable(f"""
        import numpy as np, pandas as pd
        from statsmodels.formula.api import ols
        KNEE{n}, KNOTS{n}, FORMULAS{n} = 4, [4], {{"bent": "y ~ hinge{n}(x, KNOTS{n}[0])"}}
        def hinge{n}(x, at):
            return np.maximum(x - at, 0)
        def slope(table, given):
            return round(float(ols({formula.format(n=n)}, table).fit().params.iloc[1]), 6)
    """)
    notebook.run(f"table = pd.DataFrame({{'x': np.arange(9.0), 'y': 2 * hinge{n}(np.arange(9.0), 4)}})")
    assert notebook.value(f"pool.apply(slope, (table, {given and given.format(n=n)!r}))") == 2


def test_a_key_for_globals_that_is_only_an_argument(notebook):
    notebook.portable("WEIGHTS, BIAS = [1, 2], 3\ndef look_up(name):\n    return globals().get(name)")
    assert notebook.value("pool.apply(look_up, ('BIAS',))") == 3
    (warning,) = notebook.attempt("pool.apply(look_up, ('WEIGHTS',))").warnings
    assert (warning["code"], warning["message"]) == ("NB101", "workers will not have the kernel's `WEIGHTS`")


@pytest.mark.slow
@needs("pebble")
def test_pebbles_decorator(notebook):
    source = """
        import pebble.concurrent
        @pebble.concurrent.process(context=spawn)
        def far(x):
            return GAIN * x
    """
    notebook.portable("def unrelated(): pass")
    notebook.run(source)
    result = notebook.attempt("GAIN = 2; far(2).result(60)")
    assert result.error
    assert [(each["code"], each["message"]) for each in result.warnings] == [("NB101", "workers cannot load `far`")]
    notebook.run("%portable add far")
    assert notebook.value("far(3).result(60)") == 6
    notebook.portable(source)
    assert notebook.value("far(2).result(60)") == 4


@pytest.mark.slow
@needs("pandarallel")
def test_pandarallel_as_on_windows(notebook):
    if notebook.attempt("import pandarallel.core, pandas as pd").error:
        pytest.skip("this pandarallel does not work with this pandas")
    notebook.run("pandarallel.core.CONTEXT = spawn; pandarallel.pandarallel.initialize(nb_workers=1, verbose=0)")
    notebook.portable("OFFSET = 1\ndef shifted(x):\n    return x + OFFSET")
    call = "assert pd.Series([1, 2]).parallel_apply(lambda x: 2 * shifted(x)).tolist() == [4, 6]"
    result = notebook.attempt(call)
    assert "NameError" in result.error
    assert [each["code"] for each in result.warnings] == ["NB101"]
    notebook.portable(call)


@pytest.mark.slow
@needs("Cython")
def test_a_function_from_a_cython_cell(notebook):
    notebook.run("%load_ext Cython")
    if notebook.attempt("%%cython\ndef triple(long n):\n    return 3 * n").error or notebook.attempt("triple").error:
        pytest.skip("needs a C compiler")
    notebook.portable("def task(n):\n    return triple(n)")
    result = notebook.attempt("pool.apply(task, (1,))")
    (warning,) = result.warnings
    assert result.error
    assert "task → triple" in warning["path"]
    notebook.run(warning["help"].split("`")[1])
    assert notebook.value("pool.apply(task, (1,))") == 3
