"""Every ordinary kind of definition, in every kind of worker. The cases share their workers, which are always warm."""

import sys

import pytest

from tests.notebooks import play

CASES = {
    "decorated functions": """
        # %% portable
        import contextlib, functools
        def twice(function):
            @functools.wraps(function)
            def wrapper(x): return function(function(x))
            return wrapper
        def nameless(function):
            return lambda x: -function(x)
        class Offset:
            def __init__(self, function): self.function, self.by = function, 100
            def __call__(self, x): return self.function(x) + self.by
        @twice
        def triple(x): return 3 * x
        @nameless
        def negated(x): return x + 1
        @Offset
        def shifted(x): return x
        @contextlib.contextmanager
        def opened(): yield 7
        def use():
            with opened() as value: return value
        # %%
        assert [remote(f, 2) for f in (triple, negated, shifted)] == [18, -3, 102]
        shifted.by = 200
        assert remote(shifted, 2) == 202 and remote(use) == 7
        assert remote(triple.__wrapped__, 2) == 6
    """,
    "async functions and generators": """
        # %% portable
        import asyncio
        async def doubled(x):
            await asyncio.sleep(0)
            return 2 * x
        def counting(n): yield from range(n)
        def drive(coroutine, x): return asyncio.run(coroutine(x)), list(counting(x))
        # %%
        assert remote(drive, doubled, 3) == (6, [0, 1, 2])
    """,
    "nested classes and every kind of method": """
        # %% portable
        import functools
        class Outer:
            class Inner:
                __slots__ = ("x",)
                def __init__(self, x): self.x = x
            first = Inner(1)
            __hidden = 5
            @staticmethod
            def make(x): return Outer.Inner(x)
            @classmethod
            def kind(cls): return cls
            @property
            def hidden(self): return self.__hidden
            @functools.cached_property
            def cached(self): return 6
            @functools.lru_cache
            def remembered(self, x): return x + 1
            @functools.singledispatchmethod
            def size(self, x): return 0
            @size.register
            def _(self, x: str): return len(x)
            table = {"make": kind}
        class Child(Outer):
            def remembered(self, x): return super().remembered(x) * 2
        def probe(o): return o.hidden, o.cached, o.remembered(1), o.size("abc"), type(o.first) is Outer.Inner
        # %%
        assert type(remote(Outer.make, 4)) is Outer.Inner and remote(Outer.Inner, 4).x == 4
        assert remote(Child.kind) is Child
        assert remote(probe, Child()) == (5, 6, 4, 3, True)
        assert remote(Child().remembered, 2) == remote(Child.remembered, Child(), 2) == 6
    """,
    "dataclasses": """
        # %% portable
        import dataclasses, typing
        from dataclasses import KW_ONLY, InitVar, dataclass, field
        @dataclass(frozen=True, slots=True, order=True)
        class Cell:
            row: int
            tags: tuple = field(default_factory=tuple)
        @dataclass
        class Grid:
            cells: list[Cell] = field(default_factory=list)
            scale: InitVar[int] = 1
            unit: typing.ClassVar[str] = "m"
            _: KW_ONLY
            name: "str | None" = None
            def __post_init__(self, scale): self.area = scale * len(self.cells)
        Made = dataclasses.make_dataclass("Made", ["a"])
        def build(n): return Grid([Cell(i) for i in range(n)], 3, name="g"), Made(n), [f.name for f in dataclasses.fields(Grid)]
        # %%
        grid, made, names = remote(build, 2)
        assert (grid, grid.area, made, names) == (Grid([Cell(0), Cell(1)], name="g"), 6, Made(2), ["cells", "name"])
        assert remote(dataclasses.asdict, grid) == dataclasses.asdict(grid)
    """,
    "enums and named tuples": """
        # %% portable
        import collections, enum, random, typing
        class Colour(enum.Enum):
            RED = enum.auto()
            DRAWN = random.random()
            PAIR = (1, 2)
            def loud(self): return self.name * 2
        class Mode(enum.IntFlag):
            READ = 1
            WRITE = 2
            BOTH = READ | WRITE
        Size = enum.Enum("Size", "S M")
        Pair = collections.namedtuple("Pair", "left right", defaults=[9])
        Renamed = collections.namedtuple("other", "x")
        class Span(typing.NamedTuple):
            start: int
            end: int = 5
            def width(self): return self.end - self.start
        def echo(*things): return things
        # %%
        things = (*Colour, Mode.BOTH, Size.M, Pair(1), Renamed(2), Span(1))
        back = remote(echo, *things)
        assert back == things and list(map(type, back)) == list(map(type, things))
        Colour.RED.shade, Renamed.__new__.__defaults__ = "dark", (8,)
        assert (remote(getattr, Colour.RED, "shade"), remote(Renamed)) == ("dark", (8,))
        assert remote(Colour.RED.loud) == "REDRED" and remote(Span(1).width) == 4
    """,
    "ABCs, protocols, generics and metaclasses": """
        # %% portable
        import abc, collections.abc
        from typing import Generic, NewType, Protocol, TypedDict, TypeVar, runtime_checkable
        T = TypeVar("T")
        Metres = NewType("Metres", float)
        class Row(TypedDict):
            height: Metres
        class Shape(abc.ABC):
            @abc.abstractmethod
            def area(self): ...
        class Box(Shape, Generic[T]):
            def __init__(self, item: T): self.item = item
            def area(self): return self.item ** 2
        @runtime_checkable
        class HasArea(Protocol):
            def area(self): ...
        class Stranger: pass
        Shape.register(Stranger)
        collections.abc.Sized.register(Stranger)
        class Tagged(type):
            def __new__(mcs, name, bases, members, tag=""):
                return super().__new__(mcs, name, bases, {**members, "tag": tag + name})
        class Item(metaclass=Tagged, tag="x-"): pass
        def probe(box, stranger):
            kinds = isinstance(box, HasArea), isinstance(stranger, Shape), isinstance(stranger, collections.abc.Sized)
            return box.area(), kinds, Item.tag, Row(height=Metres(2.0)), Box[int](1)
        # %%
        *plain, box = remote(probe, Box[int](3), Stranger())
        assert plain == [9, (True, True, True), "x-Item", {"height": 2.0}] and type(box) is Box
        assert remote(repr, T) == "~T"
    """,
    "exceptions": """
        # %% portable
        class OverLimit(ValueError):
            def __init__(self, value, limit):
                super().__init__(f"{value} is over {limit}")
                self.limit = limit
        def check(x): raise OverLimit(x, 3)
        # %%
        try:
            remote(check, 5)
        except OverLimit as error:
            caught = str(error), error.limit
        assert caught == ("5 is over 3", 3)
    """,
    "exceptions with slots": """
        # %% portable
        class Refused(Exception):
            __slots__ = ("code",)
            def __init__(self, code):
                super().__init__(code)
                self.code = code
        def refuse(): return Refused(3)
        # %%
        import pickle
        assert remote(refuse).code == pickle.loads(pickle.dumps(refuse())).code == 3
    """,
    "subclasses that register themselves": """
        # %% portable
        class Reader:
            by_suffix = {}
            def __init_subclass__(cls, suffix): Reader.by_suffix[suffix] = cls
        def read(suffix): return Reader.by_suffix[suffix].__name__, sorted(c.__name__ for c in Reader.__subclasses__())
        # %% portable
        class Csv(Reader, suffix="csv"): pass
        # %%
        assert remote(read, "csv") == ("Csv", ["Csv"])
        # %% portable
        class Tsv(Reader, suffix="tsv"): pass
        # %%
        assert remote(read, "tsv") == ("Tsv", ["Csv", "Tsv"])
        # %% portable
        class Shape: pass
        def shapes(): return [shape.__name__ for shape in Shape.__subclasses__()]
        # %%
        class UnmarkedShape(Shape): pass
        found = remote(shapes)
        assert found == ["UnmarkedShape"], found
    """,
    "a decorator that fills a global": """
        # %% portable
        MODELS = {}
        def register(name):
            def add(function):
                assert name not in MODELS
                MODELS[name] = function
                return function
            return add
        @register("a")
        def first(): return 1
        def run_all(): return {name: model() for name, model in MODELS.items()}
        # %%
        assert remote(run_all) == {"a": 1}
        # %% portable
        @register("b")
        def second(): return 2
        # %%
        assert remote(run_all) == {"a": 1, "b": 2}
        del MODELS["a"]
        assert remote(run_all) == {"b": 2}
    """,
    "decorators and bases keep what they saw": """
        # %% portable
        FACTOR = 2
        def times(k): return lambda function: lambda x: function(x) * k
        class Base:
            def name(self): return "old"
        @times(FACTOR)
        def scaled(x, start=FACTOR): return x + start
        class Derived(Base): pass
        # %% portable
        FACTOR = 50
        class Base:
            def name(self): return "new"
        # %%
        assert remote(scaled, 1) == scaled(1) == 6
        assert (remote(Derived().name), remote(Base().name)) == ("old", "new")
    """,
    "a base that was made from data that changes": """
        # %% portable
        LEVELS = bytearray(2_000_000)
        def summing(levels): return type("Sum", (), {"total": sum(levels), "levels": levels})
        class Level(summing(LEVELS)): pass
        def level(): return Level.total, Level.levels[0]
        # %%
        assert remote(level) == (0, 0)
        LEVELS[0] = 5
        assert remote(level) == level() == (0, 5)
        # %% portable
        FEW = [0]
        class Few(summing(FEW)): pass
        def few(): return Few.total, Few.levels[0]
        # %%
        FEW[0] = 5
        assert remote(few) == few() == (0, 5)
        del LEVELS, Level
    """,
    "definitions in loops and branches": """
        # %% portable
        powers = []
        for n in range(3):
            def power(x, n=n): return x ** n
            powers.append(power)
        try:
            from no_such_module import fallback
        except ImportError:
            def fallback(): return '''a
            b'''
        # %%
        assert [remote(each, 3) for each in powers] == [1, 3, 9]
        assert remote(fallback) == fallback() == "a\\n    b"
    """,
    "lambdas, closures and local classes": """
        # %% portable
        import functools, random
        BIAS = 1
        add = lambda x: x + BIAS
        def fit():
            weight = random.random()
            return lambda x: x * weight
        def local():
            class Local:
                def value(self): return BIAS
            return Local()
        predict, instance, bound = fit(), local(), functools.partial(add, 5)
        # %%
        BIAS = 10
        assert (remote(add, 1), remote(predict, 2), remote(bound)) == (11, predict(2), 15)
        assert remote(instance.value) == 10
        assert 0 <= remote(fit)(1) < 1
    """,
    "a decorator that returns data is not run again": """
        # %% portable
        import random
        def now(function): return function()
        @now
        def SAMPLE(): return [random.random()]
        def sample(): return SAMPLE
        # %%
        assert remote(sample) == SAMPLE
    """,
    "objects as defaults and class attributes are not made again": """
        # %% portable
        import random, threading, types
        class Fitted:
            def __init__(self): self.weight = random.random()
        SHARED = []
        class Holder:
            model = Fitted()
            settings = types.SimpleNamespace(seed=random.random())
            shared = SHARED
            lock = threading.Lock()
            def read(self, other=Fitted(), *, rng=random.Random()):
                with self.lock:
                    return self.model.weight, self.settings.seed, other.weight, rng.getstate()[1][:3], self.shared is SHARED
        # %%
        assert remote(Holder().read) == Holder().read()
        Holder.model.weight = Holder.read.__defaults__[0].weight = 3
        assert remote(Holder().read) == Holder().read()
    """,
    "edits, rebinding, changes in place and deletion": """
        # %% portable
        def total(): return helper() + sum(ITEMS) + globals().get("EXTRA", 0)
        # %%
        def helper(): return 1
        ITEMS, EXTRA = [10], 1000
        assert remote(total) == 1011
        ITEMS.append(20)
        def helper(): return 2
        assert remote(total) == 1032
        del EXTRA
        before = total
        # %% portable
        def total(): return -helper()
        # %%
        assert (remote(before), remote(total)) == (32, -2)
    """,
    "a cache does not outlive what it read": """
        # %% portable
        import functools
        RATE = 2
        @functools.cache
        def priced(x): return x * RATE
        def plain(x): return x * RATE
        cached = functools.lru_cache(maxsize=4)(plain)
        # %%
        assert remote(priced, 1) == remote(cached, 1) == 2
        RATE = 3
        priced.cache_clear(), cached.cache_clear()
        assert remote(priced, 1) == remote(cached, 1) == 3
    """,
    "caches that the kernel empties, though its own are empty": """
        # %% portable
        import functools, pathlib
        MEMO = {}
        def source(): return pathlib.Path("source.txt").read_text()
        @functools.cache
        def cached(): return source()
        class Store:
            seen = {}
            @staticmethod
            @functools.cache
            def method(): return source()
        def read(): return MEMO.setdefault(0, source()), cached(), Store.seen.setdefault(0, source()), Store.method()
        # %%
        pathlib.Path("source.txt").write_text("old")
        assert [remote(read) for _ in range(3)] == [("old",) * 4] * 3
        pathlib.Path("source.txt").write_text("new")
        MEMO.clear()
        cached.cache_clear()
        Store.seen.clear()
        Store.method.cache_clear()
        assert [remote(read) for _ in range(3)] == [("new",) * 4] * 3
    """,
    "a library's own table, imported by name": """
        # %% portable
        import os
        from os import environ
        def through_the_library():
            environ["NBSAFE_SET_BY_TASK"] = "1"
            return os.getenv("NBSAFE_SET_BY_TASK")
        # %%
        assert remote(through_the_library) == "1"
    """,
    "state inside fields and descriptors": """
        # %% portable
        import dataclasses, random
        rng = random.Random(0)
        class Bounded:
            least = 1
            def __get__(self, instance, owner): return self.least
        @dataclasses.dataclass
        class Draw:
            value: float = dataclasses.field(default_factory=rng.random)
            floor = Bounded()
        # %%
        Draw()
        vars(Draw)["floor"].least = 5
        assert remote(Draw) == Draw() and remote(getattr, Draw, "floor") == 5
    """,
    "values that read other globals while they load": """
        # %% portable
        class Entry:
            def __init__(self, value): self.value = value
        class Handle:
            def __init__(self, key): self.key, self.entry = key, INDEX[key]
            def __reduce__(self): return Handle, (self.key,)
            def values(self): return self.entry.value, FIRST.entry.value, SECOND.entry.value
        def handles(): return FIRST.values()
        # %%
        for start in (0, 50):
            INDEX = {key: Entry(start + key) for key in range(100)}
            FIRST, SECOND = Handle(1), Handle(2)
            assert remote(handles) == (start + 1, start + 1, start + 2)
    """,
    "names that are computed": """
        # %% portable
        import math
        FORMULA, TERMS, size_2 = "sum(TERMS)", [1, 2], 5
        table_1, left_rows = [7], [8]
        def evaluate(text): return eval(text), eval(FORMULA), globals()["size_" + str(2)]
        def tables(n, side): return globals().get(f"table_{n}"), globals().get(side + "_rows")
        # %%
        assert remote(evaluate, "math.floor(2.5)") == (2, 3, 5)
        assert remote(tables, 1, "left") == ([7], [8])
        # %% portable
        odd = [1]
        def spelled(): return odd
        def unspelled(): return globals().get("ddo"[::-1])
        # %%
        assert remote(spelled) == [1]
        odd = [2]
        assert remote(unspelled) == [2]
    """,
    "singledispatch": """
        # %% portable
        import functools
        @functools.singledispatch
        def describe(x): return "thing"
        class Coin: pass
        @describe.register
        def _(x: Coin): return "coin"
        # %%
        assert [remote(describe, x) for x in (1, Coin())] == ["thing", "coin"]
        describe.register(int, lambda x: "int")
        # %% portable
        @describe.register
        def _(x: Coin): return "edited"
        # %%
        assert [remote(describe, x) for x in (1, Coin())] == ["int", "edited"]
    """,
    "sentinels and shared objects keep their identity": """
        # %% portable
        from dataclasses import MISSING as NO_DEFAULT
        import dataclasses
        UNSET = object()
        CONFIG = {"rows": []}
        ROWS = CONFIG["rows"]
        def probe(value=UNSET): return value is UNSET, ROWS is CONFIG["rows"], NO_DEFAULT is dataclasses.MISSING
        def unset(): return UNSET
        def library_markers(a=dataclasses.MISSING, b=NO_DEFAULT, c=[NO_DEFAULT]): return a is b is c[0] is NO_DEFAULT
        # %%
        assert remote(probe) == remote(probe, UNSET) == (True, True, True)
        assert remote(unset) is UNSET and remote(library_markers)
    """,
    "old instances keep their class": """
        # %% portable
        class Fee:
            def on(self, x): return x + 1
        def charge(*fees): return [fee.on(100) for fee in fees], fees
        # %%
        old = Fee()
        # %% portable
        class Fee:
            def on(self, x): return x * 2
        # %%
        amounts, fees = remote(charge, old, Fee())
        assert amounts == [101, 200] and [type(fee) for fee in fees] == [type(old), Fee]
    """,
    "changes to a class after its cell": """
        # %% portable
        class Trainer:
            rate, gone = 1, 1
            def step(self, x=1): return x * self.rate, hasattr(self, "gone"), hasattr(self, "added") and self.added()
        # %%
        assert remote(Trainer().step) == (1, True, False)
        Trainer.rate, Trainer.step.__defaults__, Trainer.added = 5, (2,), lambda self: "added"
        del Trainer.gone
        assert remote(Trainer().step) == (10, False, "added")
        del Trainer.added
        assert remote(Trainer().step) == (10, False, False)
    """,
    "a class from an unmarked cell as a base": """
        # %%
        class Plain:
            def greet(self): return GREETING
        GREETING = "hello"
        # %% portable
        class Marked(Plain):
            def both(self): return self.greet(), isinstance(self, Plain)
        # %%
        assert remote(Marked().both) == ("hello", True)
        GREETING = "again"
        assert remote(Marked().both) == ("again", True)
    """,
    "what portable code binds, though other code made it": """
        # %%
        import collections, functools
        def record_type(name): return collections.namedtuple(name, "x")
        def doubled(function): return functools.wraps(function)(lambda x: 2 * function(x))
        # %% portable
        Left, Right = record_type("Left"), record_type("Right")
        magnitude = doubled(abs)
        def swap(left): return Right(left.x), isinstance(left, Left)
        def succ(x): return x + 1
        # %%
        succ = doubled(succ)
        right, was_left = remote(swap, Left(1))
        assert (type(right), right, was_left, remote(magnitude, -2), remote(succ, 1)) == (Right, (1,), True, 4, 4)
    """,
    "the global random generator is the worker's own": """
        # %% portable
        import random as generator
        from random import random as draw
        def seeded(seed):
            generator.seed(seed)
            return draw()
        # %%
        assert remote(seeded, 5) == seeded(5)
    """,
    "classes that guard their attributes": """
        # %% portable
        import ctypes
        class Point(ctypes.Structure):
            _fields_ = [("x", ctypes.c_int)]
        class Frozen(type):
            def __setattr__(cls, name, value): raise AttributeError(name)
        class Limits(metaclass=Frozen):
            most = [3]
        def read(): return Point(4).x, Limits.most
        # %%
        Limits.most.append(4)
        assert remote(read) == (4, [3, 4])
    """,
    "reducers": """
        # %% portable
        import copyreg, pickle, threading
        class Guarded:
            def __init__(self, x): self.x, self.lock = x, threading.Lock()
        copyreg.pickle(Guarded, lambda each: (Guarded, (each.x,)))
        class Nothing:
            def __reduce__(self): return "NOTHING"
        NOTHING = Nothing()
        # %%
        assert remote(Guarded, 3).x == 3 and pickle.loads(pickle.dumps(NOTHING)) is NOTHING
    """,
    "large defaults and class attributes": """
        # %% portable
        import os
        LARGE = bytearray(2_000_000)
        class Table:
            shared, own = LARGE, bytearray(os.urandom(2_000_000))
            def at(self, i, weights=bytearray(os.urandom(2_000_000))):
                return self.shared[i], self.own[i : i + 9], weights[i : i + 9], self.shared is LARGE
        # %%
        assert remote(Table().at, 5) == Table().at(5)
        LARGE[5] = 7
        assert remote(Table().at, 5) == Table().at(5)
        del LARGE, Table
    """,
    "whatever a class body computes": """
        # %% portable
        import random
        class Drawn:
            for name in "ab": locals()[name] = random.random()
            first, second = [random.random()], {"k": random.random()}
            grown, _total = [], 0
            _total += random.random()
            grown.append(random.random())
            def __init_subclass__(cls): cls.salt = [random.random()]
        class Salted(Drawn): pass
        def noisy(function):
            function.noise = shared = [random.random()]
            return lambda: (function.noise, function.noise is shared)
        @noisy
        def noise(): pass
        def drawn(): return Drawn.a, Drawn.b, Drawn.first, Drawn.second, Drawn.grown, Drawn._total, Salted.salt, noise()
        # %%
        assert remote(drawn) == drawn()
    """,
    "type hints": """
        # %% portable
        from __future__ import annotations
        import decimal, typing
        from dataclasses import dataclass
        @dataclass
        class Tree:
            price: decimal.Decimal
            leaf: Leaf | None = None
        class Leaf: pass
        def hints(): return typing.get_type_hints(Tree)["leaf"] == (Leaf | None)
        # %%
        assert remote(hints) is True
        get_ipython().compile.reset_compiler_flags()
    """,
}

WITH_LIBRARIES = {
    "pydantic": """
        # %% portable
        import pydantic
        LIMIT = 10
        class Part(pydantic.BaseModel):
            weight: float = pydantic.Field(1.0, gt=0)
            @pydantic.field_validator("weight")
            @classmethod
            def capped(cls, value): return min(value, LIMIT)
        class Kit(pydantic.BaseModel):
            parts: list[Part] = []
        def parse(weight): return Kit(parts=[{"weight": weight}, {}])
        # %%
        assert remote(parse, 50) == Kit(parts=[Part(weight=10), Part()])
        LIMIT = 20
        assert remote(parse, 50).parts[0].weight == 20
    """,
    "attrs": """
        # %% portable
        import attrs
        @attrs.define
        class Sample:
            size: int = attrs.field(default=1, converter=int)
            tags: list = attrs.Factory(list)
            def grown(self): return attrs.evolve(self, size=str(self.size + 1))
        # %%
        assert remote(Sample(2).grown) == Sample(3)
    """,
    "sympy": """
        # %% portable
        import sympy
        x = sympy.Symbol("x")
        UNKNOWN, OTHERS = sympy.Function("g")(x) + 1, []
        def at(value): return str(UNKNOWN.subs(x, value)), OTHERS
        # %%
        assert remote(at, 0) == ("g(0) + 1", [])
    """,
    "pandas": """
        # %% portable
        import pandas as pd
        @pd.api.extensions.register_series_accessor("money")
        class Money:
            def __init__(self, series): self.series = series
            def total(self): return int(self.series.sum())
        # %% portable
        def tall(frame): return frame.query("height > @LEAST").height.money.total()
        # %%
        LEAST = 1
        assert remote(tall, pd.DataFrame({"height": [1, 2, 3]})) == 5
    """,
}


@pytest.mark.core
@pytest.mark.parametrize("case", CASES)
def test_kind(anywhere, case):
    play(anywhere, CASES[case])


@pytest.mark.core
@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is new in Python 3.12")
def test_type_parameters(anywhere):
    notebook = """
        # %% portable
        type Pair[T] = tuple[T, T]
        class Stack[T]:
            def __init__(self, *items: T): self.items = items
            def top[U](self, default: U = None) -> Pair[T]: return self.items[-2:], Pair.__name__
        # %%
        assert remote(Stack[int](1, 2, 3).top) == ((2, 3), "Pair")
    """
    play(anywhere, notebook)


@pytest.mark.parametrize("library", WITH_LIBRARIES)
def test_classes_that_a_library_builds(warm, library):
    pytest.importorskip(library)
    play(warm, WITH_LIBRARIES[library])
