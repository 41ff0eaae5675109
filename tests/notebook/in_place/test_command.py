"""`%portable add` as the user meets it."""

import multiprocessing

import pytest

pytestmark = pytest.mark.core

POOL = "import concurrent.futures as cf, multiprocessing as mp\npool = cf.ProcessPoolExecutor(1, mp.get_context({!r}))"


def test_the_objects_stay_and_it_says_which_cells_to_mark(warm):
    warm.run(
        "SCALE = 1\nclass Model:\n    slope = 1\n    def predict(self, x): return self.slope * scale(x)\nm = Model()"
    )
    warm.run("def scale(x): return SCALE * x\ndef unrelated(): pass")
    first = warm.value("len(In) - 3")
    warm.run("m.slope, SCALE, before = 7, 10, Model")
    assert warm.run("%portable add Model").stdout.splitlines() == [
        "Made portable: `Model` and `scale`. Nothing was run.",
        f"To keep this after a restart, put `%%portable` at the top of In [{first}] and In [{first + 1}]. "
        "You need not run them again.",
    ]
    assert warm.value("remote(m.predict, 2), Model is before, type(remote(Model)) is Model") == (140, True, True)
    assert warm.value("unrelated.__module__") == "__main__"
    again = warm.run("%portable add Model, m.predict  # again").stdout
    assert again.startswith("Nothing to add for `Model`") and f"In [{first}]" in again


def test_a_variable_stands_for_what_it_holds(warm):
    warm.run(
        "import functools, math\nclass Gain:\n    def __call__(self, x): return 2 * x\ndef power(a, b): return a**b"
    )
    warm.run("steps, LIMIT = [Gain(), functools.partial(power, 2), lambda x: -x], 3")
    said = warm.run("%portable add steps LIMIT math").stdout
    assert "Nothing to add for `LIMIT` and `math`" in said
    assert warm.value("[remote(step, 3) for step in steps]") == [6, 8, -3]


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ("cube cbue", "`cbue` is not defined. Did you mean `cube`?"),
        ("cube.nothing", "not defined"),
        ("cube()", "not a name"),
    ],
)
def test_a_wrong_name_changes_nothing(warm, names, said):
    warm.run("def cube(x): return x**3")
    result = warm.attempt(f"%portable add {names}")
    assert said in result.stderr and not result.traceback
    assert warm.value("cube.__module__") == "__main__"


def test_without_a_name_it_takes_the_latest_warning_s_and_says_that_the_pool_is_broken(start_kernel):
    kernel = start_kernel(load=False)
    kernel.run("def cube(x): return x**3")
    kernel.run("%load_ext nbsafe")
    kernel.run("def plain(x=[1]): return x\nclass Plain: pass")
    assert not [
        name for name in kernel.value("list(__import__('sys').modules)") if name.endswith(("adding", "publishing"))
    ]
    assert "no warning has named anything" in kernel.attempt("%portable add").stderr
    kernel.run(POOL.format("spawn"))
    [warning] = kernel.attempt("pool.submit(cube, 2).result()").warnings
    assert "%portable add cube" in warning["help"]
    said = kernel.run("%portable add").stdout
    assert "Made portable: `cube`" in said and "First move `%load_ext nbsafe` to a cell above In [1]" in said
    assert "`pool` is broken. Make a new pool" in said
    kernel.run(POOL.format("spawn"))
    assert kernel.value("pool.submit(cube, 2).result()") == 8


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this platform has no fork")
@pytest.mark.slow
def test_workers_that_were_forked_before_keep_their_instances_valid(kernel):
    kernel.run(
        "class Tile: pass\ntiles = [Tile()]\ndef fits(other): return isinstance(tiles[0], Tile), type(other) is Tile"
    )
    kernel.run(POOL.format("fork") + "\npool.submit(abs, 1).result()")
    kernel.run("%portable add fits")
    assert kernel.value("pool.submit(fits, Tile()).result(60)") == (True, True)


def test_a_wrapper_that_no_statement_made_and_that_cannot_travel_is_refused(warm):
    warm.run("import functools\ndef make(): return functools.cache(lambda: 1)\nmade = make()")
    assert "no statement was seen to make it" in warm.attempt("%portable add made").stderr


def test_a_class_that_a_portable_one_was_built_on_stays_one_class_in_warm_workers(warm):
    warm.run("class Root: pass")
    warm.portable("class Leaf(Root): pass\ndef belongs(cls): return isinstance(Leaf(), cls)")
    assert warm.value("remote(belongs, object)")
    warm.run("%portable add Root")
    assert warm.value("remote(belongs, Root), type(remote(Root)) is Root") == (True, True)
