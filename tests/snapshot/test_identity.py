"""One object in the kernel is one object in a worker, and what was imported is the worker's own import."""

import pytest

from tests.libraries.adapters.work import METHODS
from tests.notebooks import play

pytestmark = pytest.mark.core

EVERYWHERE = {
    "a method that is an unmarked lambda, on an object that a global holds": """
        # %% portable
        class Box: pass
        def the_box(): return BOX
        # %%
        Box.is_it = lambda self: self is the_box()
        BOX = Box()
        assert remote(BOX.is_it)
    """,
    "a registration, and new code for a function, from an unmarked cell": """
        # %% portable
        import abc
        class Shape(abc.ABC): pass
        def is_shape(): return [isinstance(each, Shape) for each in (1, Circle(), "text")]
        def answer(): return 1
        # %%
        class Circle: pass
        assert remote(is_shape) == [False] * 3 and remote(answer) == 1
        Shape.register(int), Shape.register(Circle)
        LATER = 2
        answer.__code__ = (lambda: LATER).__code__
        assert remote(is_shape) == [True, True, False] and remote(answer) == 2
    """,
    "a change to the unmarked base of a portable class": """
        # %%
        class Base:
            levels = [0]
            def level(self): return self.levels[0] + STEP
        # %% portable
        class Derived(Base): pass
        def level(): return Derived().level()
        # %%
        STEP = 0
        assert remote(level) == 0
        Base.levels[0] = 5
        assert remote(level) == 5
        Base.levels, STEP = [7], 10
        assert remote(level) == 17
        STEP = 20
        assert remote(level) == 27
    """,
    "a string that is a marker": """
        # %% portable
        GUESS = "<guess it>"
        OPTIONS = {"columns": GUESS}
        def remember(marker):
            return lambda function: lambda: (function(), marker is GUESS)
        class Table:
            columns = GUESS
        @remember(GUESS)
        def marks(columns=GUESS, *, rows=GUESS):
            return [each is GUESS for each in (columns, rows, Table.columns, OPTIONS["columns"])]
        # %%
        assert remote(marks) == ([True] * 4, True)
    """,
    "a NaN, which only identity can find": """
        # %% portable
        import math, numpy
        LABELS, NO_VALUE = {numpy.nan: "missing"}, float("nan")
        COLUMN = numpy.array([*map(str, range(20_000)), numpy.nan, math.nan, float("nan")], dtype=object)
        def found(marker=NO_VALUE):
            ends = [[each is nan for each in COLUMN[-3:]] for nan in (numpy.nan, math.nan)]
            return LABELS.get(numpy.nan), ends, marker is NO_VALUE, COLUMN[-4]
        # %%
        for LABELS[1] in ("one", "changed"):
            assert remote(found) == ("missing", [[True, False, False], [False, True, False]], True, "19999")
    """,
    "an instance that is a marker while a class is made": """
        # %% portable
        class Missing:
            def __init__(self, why): self.why = why
        MISSING = Missing("no default")
        SEEN = [MISSING]
        class Field:
            def __init__(self, default=MISSING): self.default = default
        def record(cls):
            cls.__required__ = [n for n, f in vars(cls).items() if isinstance(f, Field) and f.default is MISSING]
            cls.__first__ = SEEN[0] is MISSING
            SEEN.append(cls)
            return cls
        @record
        class Sample:
            mass, colour = Field(), Field("grey")
        def required(): return Sample.__required__, Sample.__first__, Sample.mass.default is MISSING
        # %%
        assert remote(required) == (["mass"], True, True)
    """,
    "sharing that a later task reveals": """
        # %% portable
        tree = {"left": [1], "right": [2]}
        def grow():
            return len(tree)
        def shares():
            return leaf is tree["left"], pair[0] is tree["right"], pair[1] is leaf, list(leaf)
        # %%
        assert remote(grow) == 2
        leaf = tree["left"]
        pair = (tree["right"], leaf)
        assert remote(shares) == (True, True, True, [1])
        leaf.append(5)
        assert remote(shares) == (True, True, True, [1, 5])
    """,
    "an imported class and dict, under other names": """
        # %%
        import importlib, pathlib
        pathlib.Path("gauges.py").write_text(
            "import collections\\nReading = collections.namedtuple('Pair', 'low high')\\n"
            "SCALES = {'m': 1, 'yd': 0.9}\\nORDER = ['m']\\n"
            "def reading(): return Reading(0, 1)\\ndef scales(): return dict(SCALES), list(ORDER)\\n"
        )
        importlib.invalidate_caches()
        # %% portable
        import gauges
        from gauges import Reading as Span, SCALES as TABLE
        holder = {"order": gauges.ORDER}
        def is_own(): return isinstance(gauges.reading(), Span), TABLE is gauges.SCALES, holder["order"] is gauges.ORDER
        def seen(): return TABLE and holder and gauges.scales()
        # %%
        assert remote(is_own) == (True, True, True)
        TABLE["km"] = 1000
        del TABLE["yd"]
        holder["order"].append("km")
        assert remote(seen) == ({"m": 1, "km": 1000}, ["m", "km"])
        del TABLE["km"]
        assert remote(seen)[0] == {"m": 1}
    """,
    "the notebook as a module": """
        # %% portable
        import sys
        STEPS = [1, 2]
        def step_one(): return "one"
        def by_name(name):
            this = sys.modules[__name__]
            return getattr(this, "step_" + name)(), this.STEPS, vars(this)["STEPS"] is STEPS
        # %%
        assert remote(by_name, "one") == ("one", [1, 2], True)
    """,
    "a task's own pickle": """
        # %% portable
        import pickle
        trail = []
        class Hiker:
            def visit(self, place): trail.append(place)
        def hike():
            trail.clear()
            Hiker().visit("a")
            saved = pickle.dumps((Hiker(), hike))
            Hiker().visit("b")
            hiker, function = pickle.loads(saved)
            hiker.visit("c")
            return list(trail), type(hiker) is Hiker, function.__name__
        # %%
        assert remote(hike) == (["a", "b", "c"], True, "hike")
    """,
    "arguments that the globals hold too": """
        # %% portable
        import fractions, types
        class Order:
            def __init__(self, name, price): self.name, self.price = name, price
        BOOK = {"open": [Order("tea", 3), Order("rye", 2)]}
        UNIT, ANY = types.SimpleNamespace(name="kg"), "<any>"
        def sort(): BOOK["open"].sort(key=lambda order: order.price)
        def describe(order, quantity, label):
            return order.name, any(order is each for each in BOOK["open"]), quantity.units[0] is UNIT, label is ANY
        # %%
        remote(sort)
        quantity = types.SimpleNamespace(amount=fractions.Fraction(1, 2), units=(UNIT,))
        assert (got := remote(describe, BOOK["open"][0], quantity, ANY)) == ("tea", True, True, True), got
    """,
}


@pytest.mark.parametrize("case", EVERYWHERE)
def test_identity(anywhere, case):
    play(anywhere, EVERYWHERE[case])


def test_an_argument_has_the_kernels_content_whatever_tasks_did_to_the_workers_own(warm):
    notebook = """
        # %% portable
        JOBS = [{"tries": 0}, {"tries": 0}]
        def attempt(job):
            job["tries"] += 1
            return job["tries"], JOBS[0] is job
        def spoil(): JOBS[0]["tries"] = 50
        def tries(): return JOBS[0]["tries"]
        # %%
        remote(spoil)
        assert [remote(attempt, JOBS[0]) for _ in range(3)] == [(1, True)] * 3
        assert remote(tries) == 0
    """
    play(warm, notebook)


@pytest.mark.parametrize("method", METHODS)
def test_a_dict_that_another_module_imported_first_loses_what_the_kernel_deletes(warm, method):
    source = "import threading\nOPTIONS = {'tol': 1, 'old': 2, 'lock': threading.Lock()}\n"
    (warm.folder / f"conf_{method}.py").write_text(source, encoding="utf-8")
    notebook = f"""
        # %%
        import importlib
        importlib.invalidate_caches()
        importlib.import_module("conf_{method}")
        # %% portable
        from conf_{method} import OPTIONS
        def options(): return sorted(OPTIONS)
        # %%
        del OPTIONS["old"]
        OPTIONS["early"] = OPTIONS["late"] = 1
        pool = multiprocessing.get_context({method!r}).Pool(1)
    """
    play(warm, notebook)
    result = warm.attempt("""
        with pool:
            del OPTIONS["early"]
            print(pool.apply(options))
            del OPTIONS["late"]
            print(pool.apply(options))
    """)
    assert result.stdout == "['late', 'lock', 'tol']\n['lock', 'tol']\n"
    # Nothing saw the import, so the lock may be the notebook's, which only a forked worker would have.
    assert [warning["code"] for warning in result.warnings] == ([] if method == "fork" else ["NB103"])


def test_a_lock_that_a_modules_dict_began_with_is_not_warned_of_and_one_that_the_kernel_added_is(warm):
    source = "import threading\nLOCKS = {'own': threading.Lock()}\n"
    (warm.folder / "locking.py").write_text(source, encoding="utf-8")
    warm.run("import importlib, threading; importlib.invalidate_caches()")
    warm.portable("from locking import LOCKS\ndef is_free(name): return not LOCKS[name].locked()")
    call = "with multiprocessing.get_context('spawn').Pool(1) as pool: assert pool.apply(is_free, [{!r}])"
    warm.run(call.format("own"))
    result = warm.attempt("LOCKS['added'] = threading.Lock()\n" + call.format("added"))
    assert [(each["code"], each["path"]) for each in result.warnings] == [("NB103", 'task → is_free → LOCKS["added"]')]


def test_an_imported_dicts_entry_that_stays_behind_for_a_lock_inside_it_is_warned_of(warm):
    source = "import threading\nCONFIG = {'db': {'host': 'a', 'lock': threading.Lock()}}\n"
    (warm.folder / "servers.py").write_text(source, encoding="utf-8")
    warm.run("import importlib; importlib.invalidate_caches()")
    warm.portable("from servers import CONFIG\ndef host(): return CONFIG['db']['host']")
    warm.run("CONFIG['db']['host'] = 'b'")
    result = warm.attempt("with multiprocessing.get_context('spawn').Pool(1) as pool: pool.apply(host)")
    assert [each["code"] for each in result.warnings] == ["NB103"]


@pytest.mark.parametrize("method", METHODS)
def test_keys_that_came_and_went_between_calls_leave_no_trace(warm, method):
    (warm.folder / f"table_{method}.py").write_text("TABLE = {'own': 1}\n", encoding="utf-8")
    notebook = f"""
        # %%
        import importlib, threading
        importlib.invalidate_caches()
        importlib.import_module("table_{method}")
        # %% portable
        from table_{method} import TABLE
        def keys(): return list(map(str, TABLE))
        # %%
        assert remote(keys) == ["own"]
        # %%
        TABLE["early"] = TABLE[threading.Lock()] = 1
        # %%
        pool = multiprocessing.get_context({method!r}).Pool(1)
        # %%
        TABLE.clear()
        TABLE["own"] = 1
        with pool:
            assert "early" not in pool.apply(keys)
    """
    play(warm, notebook)


@pytest.mark.parametrize("method", METHODS)
def test_an_object_that_raises_when_asked_its_class_stops_no_task_that_leaves_it_alone(warm, method):
    warm.run("import weakref\ngone = weakref.proxy(set())\nNODE = {'parent': gone, 'size': 3}")
    warm.portable("""
        class Tree:
            root, parent = NODE, gone
        def size(n, node=NODE, parent=gone):
            return n + node["size"] + Tree.root["size"] if n else gone
    """)
    result = warm.attempt(f"with multiprocessing.get_context({method!r}).Pool(1) as pool: print(pool.map(size, [1]))")
    assert (result.stdout, result.error) == ("[7]\n", None)
    warm.run("%portable")
    warm.run("del gone, NODE, Tree, size")


def test_what_an_initializer_put_in_an_imported_dict_stays(warm):
    notebook = """
        # %%
        import importlib, pathlib
        pathlib.Path("shelf.py").write_text("STOCK = {'open': False}\\ndef fill(): STOCK.update(open=True, jam=1)\\n")
        importlib.invalidate_caches()
        # %% portable
        from shelf import STOCK, fill
        def stock(): return dict(STOCK)
        # %%
        STOCK["tea"] = 2
        with multiprocessing.get_context("spawn").Pool(1, fill) as pool:
            assert pool.apply(stock) == {"open": True, "jam": 1, "tea": 2}
    """
    play(warm, notebook)


@pytest.mark.parametrize(
    "argument",
    [
        "[abs] * 500 + [scaled]",
        "{n: [[n]] for n in range(300)} | {'last': scaled}",
        "[numpy.array([None] * 99 + [scaled])]",
        "functools.reduce(lambda inner, _: [inner], range(100), scaled)",
    ],
)
def test_a_function_anywhere_in_an_argument_has_the_values_of_its_submission(warm, argument):
    notebook = f"""
        # %% portable
        import functools, numpy, time
        def scaled(): return GAIN
        def run_last(steps):
            while not callable(steps):
                steps = steps["last"] if type(steps) is dict else steps[-1]
            return steps()
        # %%
        waiting = [_pool.submit(time.sleep, 0.05) for _ in range(4)]
        GAIN = 1
        future = _pool.submit(run_last, {argument})
        GAIN = 2
        assert future.result() == 1
    """
    play(warm, notebook)


def test_an_argument_of_a_process(warm):
    notebook = """
        # %% portable
        class Colour: pass
        RED = Colour()
        def is_red(answers, colour): answers.put(colour is RED)
        # %%
        context = multiprocessing.get_context("spawn")
        answers = context.Queue()
        process = context.Process(target=is_red, args=(answers,), kwargs={"colour": RED})
        process.start()
        assert answers.get(timeout=120) is True
        process.join()
    """
    play(warm, notebook)


def test_a_worker_frees_a_tasks_arguments_without_the_cycle_collector(anywhere):
    """joblib waits a second, at the end of each call, for workers to let go of its memory maps."""
    notebook = """
        # %% portable
        import gc, sys, weakref
        class Argument: pass
        ROWS = [[1]]
        def count_alive(argument, row):
            gc.disable()
            earlier = vars(sys).setdefault("earlier_arguments", [])
            earlier.append(weakref.ref(argument))
            return sum(each() is not None for each in earlier), row is ROWS[0]
        # %%
        counts = [remote(count_alive, Argument(), row)[0] for row in [ROWS[0], [2]] * 5]
        for _ in range(4): remote(gc.enable)
        assert max(counts) <= 2, counts
    """
    play(anywhere, notebook)
