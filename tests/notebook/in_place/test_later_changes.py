"""Whatever has happened since a statement ran, a worker gives the kernel's result, or else nothing is added.

Each case defines `task`, which is added after its last cell.
"""

import pytest

from tests.notebooks import play

TIMES = "def times(k): return lambda function: (lambda: function() * k) if k != 7 else (lambda: function and 'seven')"

AGREES = {
    "a constant that a decorator read is rebound": f"""
        {TIMES}
        BASE = 3
        K = 2 * BASE + 1
        @times(K)
        def task(): return 1
        # %%
        K, BASE = 50, 0
    """,
    "a constant that a decorator read is deleted": f"""
        {TIMES}
        K = 7
        @times(K)
        def task(): return 1
        del K
    """,
    "a list that a decorator read is changed": f"""
        {TIMES}
        SIZES = [3, 4]
        @times(sum(SIZES))
        def task(): return 1
        # %%
        SIZES.append(1)
    """,
    "data that a decorator read is only read since": f"""
        import random
        {TIMES}
        DRAWN = [random.random()]
        @times(DRAWN[0])
        def task(): return 1
        # %%
        print(len(DRAWN), DRAWN[0] + 1, [x for x in DRAWN], sorted(DRAWN))
    """,
    "data is handed to functions that only read it": """
        import random
        def by_first(values): return lambda function: (lambda: function()) if values[0] else function
        def total(values): return sum(values)
        LEVELS = [random.random()]
        @by_first(LEVELS)
        def task(): return 1
        # %%
        total(LEVELS)
    """,
    "a wrapper reads a global only when it is called": """
        import random
        LOUD = random.random()
        def logged(function): return lambda: (function(), LOUD)
        @logged
        def task(): return 1
        # %%
        LOUD = random.random()
    """,
    "a decorator drops the function": """
        def constant(function): return lambda: "dropped"
        @constant
        def task(): pass
    """,
    "imports and a decorator's cell are run again": f"""
        from functools import cache
        {TIMES}
        @times(2)
        @cache
        def task(): return 1
        # %%
        from functools import cache
        {TIMES}
    """,
    "an imported name is taken by another import": """
        from math import floor as rounded
        def applying(f): return lambda function: (lambda: "floor") if f(1.5) == 1 else (lambda: "ceil")
        @applying(rounded)
        def task(): pass
        # %%
        from math import ceil as rounded
    """,
    "defaults and class attributes were drawn, and their names are gone": """
        import random
        SEED = random.random()
        class Noise:
            level = random.random()
            _ceiling = SEED + 1
            def draw(self, x=SEED, *, y=random.random()): return self.level, self._ceiling, x, y
        def task(): return Noise().draw()
        # %%
        SEED = None
    """,
    "defaults of dataclasses, named tuples and enums": """
        import dataclasses, enum, random, typing
        N = random.random()
        @dataclasses.dataclass(slots=True)
        class Row:
            a: float = N
            b: float = dataclasses.field(default=random.random(), repr=False)
        class Span(typing.NamedTuple):
            end: float = random.random()
        class Level(enum.Enum):
            LOW = N
        def task(): return repr(Row()), Row().b, Span().end, Level.LOW.value
        # %%
        N = 0
    """,
    "a class is changed in every way": """
        class Trainer:
            rate, _steps, gone, seen = 1, 1, 1, [1]
            def old(self): return "old"
            def unused(self): pass
            def step(self, x=1, *, y=1): return x, y
        def task():
            t = Trainer()
            gone = hasattr(t, "gone"), hasattr(t, "unused")
            return t.rate, t._steps, t._new, t.seen, t.old(), t.added(), t.step(), len(t), gone, t.made
        # %%
        def extend(cls):
            for name, value in {"made": 5, "__len__": lambda self: 3}.items(): setattr(cls, name, value)
        Trainer.rate, Trainer._steps, Trainer._new = 2, 3, 4
        Trainer.old, Trainer.added = lambda self: "new", lambda self: "added"
        Trainer.step.__defaults__, Trainer.step.__kwdefaults__["y"] = (8,), 9
        Trainer.seen.clear()
        del Trainer.gone, Trainer.unused
        extend(Trainer)
    """,
    "a method is wrapped later by the decorator that another has": """
        import functools
        def doubled(method): return functools.wraps(method)(lambda self: 2 * method(self))
        class Meter:
            @doubled
            def a(self): return 1
            def b(self): return 10
        def task(): return Meter().a(), Meter().b()
        # %%
        Meter.b = doubled(Meter.b)
    """,
    "a function has attributes, a closure and a default that have changed": """
        def counted(function):
            calls = 0
            def wrapper(memo=[]):
                return calls, list(memo), wrapper._unit, wrapper.helper()
            def bump():
                nonlocal calls
                calls += 1
            wrapper.bump = bump
            return wrapper
        @counted
        def inner(): pass
        def task(): return inner()
        # %%
        inner.bump(); inner.__defaults__[0].append(1)
        inner._unit, inner.helper = "m", lambda: 3
    """,
    "a base is defined again, and an old instance is kept": """
        class Base:
            def name(self): return "old"
        class Derived(Base): pass
        old = Base()
        def task(): return Derived().name(), old.name(), Base().name(), isinstance(Derived(), type(old))
        # %%
        class Base:
            def name(self): return "new"
    """,
    "a class in an annotation is defined again": """
        class Hint: pass
        def task(hint: Hint = None): return 1
        # %%
        class Hint: pass
    """,
    "a library's object decorates functions that call each other": """
        import joblib
        memory = joblib.Memory("cached", verbose=0)
        @memory.cache
        def inner(): return 1
        @memory.cache
        def task(): return inner() + 1
    """,
    "a name is given to its own wrapper": """
        import dataclasses, functools
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        fib = functools.cache(fib)
        class Point:
            x: int = 1
        Point = dataclasses.dataclass(Point)
        def task(): return fib(30), dataclasses.asdict(Point(2))
    """,
    "a registry object, filled by several cells": """
        class Registry:
            def __init__(self): self.table = {}
            def add(self, function):
                assert function.__name__ not in self.table
                self.table[function.__name__] = function
                return function
        models, NAMES = Registry(), []
        def named(function):
            NAMES.append(function.__name__)
            return function
        @models.add
        @named
        def task(): return sorted(models.table), NAMES, models.table["later"]()
        # %%
        @models.add
        @named
        def later(): return 2
    """,
    "registrations that nothing names": """
        import abc, functools
        class Solid(abc.ABC): pass
        class Brick: pass
        @functools.singledispatch
        def show(x): return "thing"
        def task(): return isinstance(Brick(), Solid), show(1), show("a"), show(1.5), show(None)
        # %%
        Solid.register(Brick)
        @show.register
        def _(x: int): return "int"
        @show.register
        def _(x: str): return "str"
        show.register(float, repr)
    """,
    "the branch that ran": """
        import sys
        if sys.maxsize < 0:
            class Unit: size = 1
            def task(): return "never"
        else:
            class Unit: size = 2
            def task(): return Unit.size
    """,
    "cells under magics": """
        %%time
        def helper(x=[1]): return x
        # %%
        %%capture
        class Quiet:
            def value(self): return helper()
        # %%
        %%time
        def task(): return Quiet().value()
    """,
    "a portable class was built on the class before it was added": """
        class Plain:
            def value(self): return 1
        # %% portable
        class Marked(Plain): pass
        def task(): return Marked().value(), isinstance(Marked(), Plain), isinstance(held, Plain)
        # %%
        held = Plain()
        assert remote(task) == task()
    """,
    "a helper that cannot be added goes by value": f"""
        import random
        {TIMES}
        @times(random.random())
        def helper(): return 1
        def task(): return helper()
    """,
    "a drawn argument": f"""
        import random
        {TIMES}
        @times(random.randrange(9))
        def task(): return 1
    """,
    "a drawn constant is rebound": f"""
        import random
        {TIMES}
        DRAW = random.randrange(9)
        @times(DRAW)
        def task(): return 1
        # %%
        DRAW = 7
    """,
    "a value is changed through another name": f"""
        {TIMES}
        OPTIONS = dict(sizes=[7])
        sizes = OPTIONS["sizes"]
        @times(OPTIONS["sizes"][0])
        def task(): return 1
        # %%
        sizes[0] = 1
    """,
    "a function changes a value": f"""
        {TIMES}
        LIMITS = [7]
        def reset():
            limits = LIMITS
            limits.clear()
        @times(LIMITS[0])
        def task(): return 1
        # %%
        reset()
    """,
    "the decorator uses its argument up": f"""
        {TIMES}
        def next_of(queue): return times(queue.pop())
        QUEUE = list((1, 7))
        @next_of(QUEUE)
        def task(): return 1
    """,
    "an iterator": f"""
        {TIMES}
        counts = iter([3, 4])
        @times(sum(counts))
        def task(): return 1
    """,
    "a function rebinds a constant": f"""
        {TIMES}
        GAIN = 7
        def tune():
            global GAIN
            GAIN = 1
        @times(GAIN)
        def task(): return 1
        tune()
    """,
    "a decorator's own code read a constant": """
        import os
        MODE = os.getpid()
        def chosen(function): return function if MODE else (lambda: "off")
        @chosen
        def task(): return 1
        # %%
        MODE = 0
    """,
    "the decorator is edited": """
        def marked(function): return lambda: "first"
        @marked
        def task(): pass
        # %%
        def marked(function): return lambda: "second"
    """,
    "an attribute of a class is assigned": f"""
        {TIMES}
        class Settings: k = 7
        @times(Settings.k)
        def task(): return 1
        # %%
        Settings.k = 1
    """,
    "a loop goes on": f"""
        {TIMES}
        for turn in (7, 1):
            if turn == 7:
                @times(turn)
                def task(): return 1
    """,
    "code that the log does not have": f"""
        {TIMES}
        HIDDEN = int("7")
        @times(HIDDEN)
        def task(): return 1
        # %%
        exec("HIDDEN = 1")
    """,
    "an array, a table and an instance that a base was made from are changed in place": """
        import numpy as np, pandas as pd
        class Options:
            def __init__(self): self.depth = 1
        W, TABLE, OPTIONS = np.ones(3), pd.DataFrame({"a": [1.0], "b": ["x"]}), Options()
        def base(*given):
            seen = float(given[0].sum()), given[1].to_dict(), given[2].depth
            return type("Base", (), {"seen": lambda self: seen})
        class Head(base(W, TABLE, OPTIONS)): pass
        def task(): return Head().seen()
        # %%
        np.multiply(W, 2, W)
        TABLE.loc[0, "a"], OPTIONS.depth = 5.0, 9
    """,
    "containers of the user's own classes, and slots, that a base was made from are changed in place": """
        import collections, dataclasses
        class Config(dict): pass
        @dataclasses.dataclass(slots=True)
        class Limits:
            most: int = 1
        Pair = collections.namedtuple("Pair", "rows name")
        CONFIG, LIMITS, PAIR = Config(depth=1), Limits(), Pair([1], "a")
        def seeing(config, limits, pair):
            return type("Base", (), {"seen": (config["depth"], limits.most, len(pair.rows))})
        class Leaf(seeing(CONFIG, LIMITS, PAIR)): pass
        def task(): return Leaf.seen
        # %%
        CONFIG["depth"], LIMITS.most = 2, 3
        PAIR.rows.append(2)
    """,
    "a base was made from an iterator, whose state cannot be kept": """
        numbers = iter([1, 2, 3])
        class Counted(type("Base", (), {"number": next(numbers)})): pass
        def task(): return Counted.number
    """,
    "a large array that a base was made from has changed, so the class goes by value": """
        import numpy as np
        LARGE = np.ones(1_000_000)
        class Summed(type("Base", (), {"total": float(LARGE.sum())})): pass
        def task(): return Summed.total
        # %%
        LARGE[-1] = 7
    """,
    "a large default is replaced, and a property gets a setter": """
        class Gauge:
            def read(self, table=bytearray(2_000_000)): return len(table)
            @property
            def level(self): return self._level
        def task():
            gauge = Gauge()
            gauge.level = 2
            return gauge.read(), gauge.level
        # %%
        Gauge.read.__defaults__ = (b"abc",)
        Gauge.level = Gauge.level.setter(lambda self, value: setattr(self, "_level", 10 * value))
    """,
    "the cell also opens a connection": """
        import functools, sqlite3
        connection = sqlite3.connect(":memory:")
        rows = connection.execute("select 3").fetchall()
        def task(): return rows
    """,
}


def notebook(text):
    return "        # %%" + text


@pytest.mark.core
@pytest.mark.parametrize("case", AGREES)
def test_a_worker_gives_the_kernel_s_result(warm, case):
    for library in {"joblib", "numpy", "pandas"}.intersection(AGREES[case].split()):
        pytest.importorskip(library)
    play(warm, notebook(AGREES[case]))
    warm.run("before, answer = task, task()")
    warm.run("%portable add task")
    assert warm.value("task is before and task() == answer")
    assert warm.value("repr(remote(task))") == warm.value("repr(answer)")


def test_what_can_neither_be_recalled_nor_go_by_value_is_refused_and_nothing_is_changed(warm):
    source = """
        import functools
        def sized(table): return functools.lru_cache(table[0])
        SIZES = bytearray(2_000_000)
        @sized(SIZES)
        def noisy(): return 1
    """
    warm.run(source)
    count = warm.value("len(In) - 2")
    warm.run("SIZES[0] = 5\ndef bystander(): pass")
    assert warm.attempt("%portable add bystander noisy").stderr.splitlines() == [
        "UsageError: Nothing was changed: `noisy` cannot be made portable where it stands.",
        f"Its statement in In [{count}] read `SIZES`, which could not be kept and may have changed since.",
        "To go on, run that statement again, alone, in a `%%portable` cell. That replaces `noisy`; other variables "
        "that hold it keep the old one.",
    ]
    assert warm.value("noisy.__module__, bystander.__module__") == ("__main__", "__main__")


def test_a_small_array_and_table_are_recalled_so_that_the_definition_itself_is_published(warm):
    pytest.importorskip("numpy")
    source = """
        import functools, numpy as np
        def sizing(weights, spec): return functools.lru_cache(int(weights.sum()) + spec["more"][0])
        WEIGHTS, SPEC = np.ones(3), {"more": [1]}
        @sizing(WEIGHTS, SPEC)
        def sized(): return sized.cache_info().maxsize
    """
    warm.run(source)
    warm.run("np.multiply(WEIGHTS, 2, WEIGHTS)\nSPEC['more'][0] = 50\n%portable add sized")
    assert warm.value("remote(sized)") == 4


def test_statements_after_an_error_have_not_run(warm):
    warm.run(f"{TIMES}\nSTEP = int('7')\n@times(STEP)\ndef stepped(): return 1\nclass Kept: size = 1")
    assert warm.attempt("1 / 0\nSTEP = 1\nclass Kept: other = 2").error
    warm.run("%portable add stepped Kept\nassert remote(stepped) == 'seven'\nSTEP = 2")
    assert warm.value("remote(hasattr, Kept, 'other'), remote(getattr, Kept, 'size')") == (False, 1)


def test_none_of_the_notebook_s_code_runs(warm):
    source = """
        calls = []
        class Watching(type):
            def __getattr__(cls, name): calls.append(name); raise AttributeError(name)
            def __setattr__(cls, name, value): calls.append(name)
        class Spy(metaclass=Watching):
            def __init__(self): calls.append("init")
            def __getattr__(self, name): calls.append(name); raise AttributeError(name)
            def __eq__(self, other): calls.append("eq")
            def __hash__(self): calls.append("hash"); return 0
            def __bool__(self): calls.append("bool"); return True
            def __repr__(self): calls.append("repr"); return ""
            @property
            def costly(self): calls.append("costly")
        spy = Spy()
        def watched(x=calls.append("default")): return spy.costly
        calls.clear()
    """
    warm.run(source)
    warm.run("%portable add watched spy")
    assert [name for name in warm.value("calls") if not name.startswith("__")] == []
    assert warm.value("str(Spy.__module__)").startswith("nbsafe.cells.")
