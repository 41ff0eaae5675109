"""jitclass instances, structrefs and typed containers go to workers and come back, whatever they hold."""

import multiprocessing

import pytest

from tests.kernel import run_script

NODE = """
node_type = numba.deferred_type()

@jitclass([("value", int64), ("next", numba.optional(node_type))])
class Node:
    def __init__(self, value):
        self.value = value
        self.next = None

node_type.define(Node.class_type.instance_type)

@njit
def chain(length):
    head = Node(0)
    for value in range(1, length):
        node = Node(value)
        node.next = head
        head = node
    return head

def values(node, most):
    found = []
    while node is not None and len(found) < most:
        found.append(node.value)
        node = node.next
    return found

def bump(node):
    node.value += 100
    return node
"""
WALKER = """
@jitclass([("steps", int64), ("history", float64[:])])
class Walker:
    def __init__(self, history):
        self.steps = 0
        self.history = history

    def step(self, distance):
        self.history[self.steps] = distance
        self.steps += 1

    @property
    def last(self):
        return self.history[self.steps - 1]

def advance(walker, distance):
    walker.step(distance)
    return walker, walker.last
"""


@pytest.fixture
def notebook(notebook):
    notebook.portable("def echo(x): return x")
    return notebook


@pytest.mark.core
@pytest.mark.parametrize("size", [3, 300_000], ids=["small", "read-only memory map"])
def test_an_instance_goes_with_its_state_and_comes_back(notebook, size):
    notebook.portable(WALKER)
    notebook.run(f"walker = Walker(np.zeros({size})); advance(walker, 1.0)")
    with notebook.compilations() as compiled:
        notebook.run("""
            for moved, last in in_both(advance, walker, 2.0):
                assert isinstance(moved, Walker) and type(moved) is type(walker)
                moved.step(3.0)
                assert (last, moved.steps, moved.history[:3].tolist()) == (2, 3, [1, 2, 3])
            assert walker.steps == 1 and walker.history[1] == 0
        """)
    assert compiled.in_workers == []


@pytest.mark.core
def test_an_instances_type_is_named_as_its_class_is(notebook):
    notebook.portable(WALKER)
    notebook.run("""
        import cloudpickle
        box = type(Walker(np.zeros(1)))
        assert box.__module__ == Walker.__module__ and box.__module__.startswith("nbsafe.cells.")
        assert box.__qualname__ == box.__name__ == "Walker"
        assert [pickle.loads(module.dumps(box)) for module in (pickle, cloudpickle)] == in_both(echo, box) == [box, box]
    """)


def test_an_instance_is_a_global_that_warm_workers_keep_up_with(notebook):
    notebook.portable(WALKER + "\ndef steps(): return current.steps, alias.last")
    notebook.run("current = alias = Walker(np.zeros(3)); current.step(4.0)")
    assert notebook.value("in_both(steps)") == [(1, 4)] * 2
    notebook.run("current.step(5.0)")
    assert notebook.value("in_both(steps)") == [(2, 5)] * 2


def test_an_old_instance_keeps_its_old_class(notebook):
    source = """
        @jitclass([("x", int64)])
        class Dial:
            def __init__(self): self.x = 1
            def read(self): return self.x + {}
        def read_all(dials): return [dial.read() for dial in dials], dials
    """
    notebook.portable(source.format(1))
    notebook.run("old = Dial()")
    notebook.portable(source.format(2))
    notebook.run("""
        for readings, (first, second) in in_both(read_all, [old, Dial()]):
            assert readings == [2, 3] and type(first) is type(old) and isinstance(second, Dial)
    """)


FIELDS = {  # name: its type, and a value
    "flag": ("numba.boolean", "True"),
    "tiny": ("numba.int8", "-3"),
    "huge": ("numba.uint64", "2**64 - 1"),
    "minus_zero": ("numba.float32", "-0.0"),
    "wave": ("numba.complex128", "2j"),
    "text": ("types.unicode_type", "'é😀'"),
    "blank": ("types.unicode_type", "''"),
    "pair": ("types.Tuple([int64, float64[:]])", "(0, np.ones(2))"),
    "absent": ("numba.optional(float64[:])", "None"),
    "zero": ("numba.optional(int64)", "0"),
    "when": ("types.NPDatetime('D')", "np.datetime64('2020-01-02')"),
    "fortran": ("float64[::1, :]", "np.asfortranarray(np.arange(6.0).reshape(2, 3))"),
    "strided": ("int64[:]", "np.arange(6)[::-2]"),
    "empty": ("float64[::1]", "np.zeros(0)"),
    "records": ("numba.from_dtype(ROW)[:]", "np.ones(2, ROW)"),
    "reflected": ("types.List(int64)", "[1, 2]"),
    "colour": ("numba.typeof(Colour.RED)", "Colour.RED"),
    "point": ("numba.typeof(Point(1, 2.0))", "Point(1, 2.0)"),
}


def test_every_kind_of_field_set_and_unset(notebook):
    notebook.portable(f"""
        import collections, enum
        ROW = np.dtype([("a", "i4"), ("b", "f8")])
        Point = collections.namedtuple("Point", "x y")
        class Colour(enum.Enum):
            RED = 0

        @jitclass([{", ".join(f"({name!r}, {typ})" for name, (typ, _) in FIELDS.items())}])
        class Bag:
            def __init__(self): pass

        @njit
        def fill(bag, {", ".join(FIELDS)}):
            {"; ".join(f"bag.{name} = {name}" for name in FIELDS)}

        def show(bag): return [repr(getattr(bag, name)) for name in {list(FIELDS)}]
    """)
    notebook.run(f"""
        given = [{", ".join(value for _, value in FIELDS.values())}]
        bag = Bag()
        unset = in_pool(echo, bag)
        assert (unset.tiny, unset.absent, unset.zero) == (0, None, None)
        fill(bag, *given)
        assert in_both(show, bag) == [[repr(value) for value in given]] * 2
        assert show(in_pool(echo, bag)) == show(copy.deepcopy(bag)) == show(copy.copy(bag)) == show(bag)
    """)


def test_a_random_generator_field_keeps_its_state(notebook):
    notebook.portable("""
        @jitclass([("rng", numba.typeof(np.random.default_rng()))])
        class Dice:
            def __init__(self, rng): self.rng = rng
            def roll(self): return self.rng.random()
        def roll(dice):
            import gc
            gc.collect()
            return dice.roll()
    """)
    notebook.run("rng = np.random.default_rng(1); dice = Dice(rng); dice.roll()")
    first, second, third = notebook.value("[*in_both(roll, dice), dice.roll()]")
    assert first == second == third


def test_a_function_field_outlives_the_pickle(notebook):
    notebook.portable("""
        def times(n): return cfunc("f8(f8)")(lambda x: n * x)
        @jitclass([("callback", types.FunctionType(float64(float64)))])
        class Caller:
            def __init__(self, callback): self.callback = callback
            def call(self, x): return self.callback(x)
        def call(caller): return caller.call(2.0)
    """)
    assert notebook.value("in_both(call, Caller(times(4)))") == [8, 8]


@pytest.mark.exhaustive
def test_a_long_list_and_a_ring(notebook):
    notebook.portable(NODE)
    notebook.run("""
        for head in in_both(bump, chain(10_000)):
            assert values(head, 20_000) == [10_099, *range(9_998, -1, -1)]
        ring = chain(2)
        ring.next.next = ring
        for head in in_both(bump, ring):
            assert values(head, 5) == [101, 0, 101, 0, 101]
    """)


@pytest.mark.exhaustive
def test_a_linked_class_is_made_again_around_code_from_the_cache(notebook):
    reader = "self.next = None\n    def total(self): return self.value + BONUS"
    notebook.portable(NODE.replace("self.next = None", reader) + "def total(node): return node.total(), node")
    for bonus in (1, 2):
        notebook.run(f"""
            BONUS = {bonus}
            for found, head in in_both(total, chain(3)):
                assert found == 2 + BONUS and isinstance(head.next, Node)
        """)
    notebook.portable("def short(): return values(chain(2), 5), Node(0).value")
    assert notebook.value("in_both(short)") == [([1, 0], 0)] * 2


def test_shared_instances_and_arrays_stay_shared(notebook):
    notebook.portable(
        WALKER
        + """
@jitclass
class Team:
    left: Walker
    right: Walker
    def __init__(self, left, right): self.left, self.right = left, right

def lead(team, walker, twin):
    team.left.step(7.0)
    return team.right.steps, walker.steps, twin.steps, float(twin.history[0])
"""
    )
    notebook.run("track = np.zeros(300_000); walker = Walker(track); team = Team(walker, walker)")
    assert notebook.value("in_both(lead, team, team.left, Walker(track))") == [(1, 1, 0, 7)] * 2


@pytest.mark.exhaustive
def test_typed_containers_as_fields_and_around_instances(notebook):
    notebook.portable(
        WALKER
        + """
walker_type = Walker.class_type.instance_type

@jitclass([("order", types.ListType(walker_type)), ("by_number", types.DictType(int64, walker_type))])
class Club:
    def __init__(self):
        self.order = typed.List.empty_list(walker_type)
        self.by_number = typed.Dict.empty(int64, walker_type)

    def join(self, number, walker):
        self.order.append(walker)
        self.by_number[number] = walker

    def lead(self):
        self.order[0].step(1.0)
        return self.by_number[7].steps

def lead(club): return club.lead(), club
"""
    )
    notebook.run("""
        club = Club()
        club.join(7, Walker(np.zeros(5)))
        assert club.lead() == 1
    """)
    with notebook.compilations() as compiled:
        notebook.run("""
            for steps, returned in in_both(lead, club):
                assert (steps, returned.lead()) == (2, 3)
            assert club.lead() == 2
        """)
    assert compiled.in_workers == []


CONTAINERS = {
    "numbers": "typed.List([1.5, 2.5])",
    "narrow numbers": "typed.Dict.empty(numba.uint8, numba.float32)",
    "not yet typed": "typed.List()",
    "text to arrays": "filled({'a': np.ones(2), 'é': np.zeros(1)})",
    "records": "typed.List([np.ones(2, 'i4,f8')[0]])",
    "nested": "typed.List([typed.List([(1, True)]), typed.List([(2, False)])])",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.core] * (name == "numbers")) for name in CONTAINERS]
)
def test_a_typed_container_comes_back_equal(notebook, name):
    notebook.run(f"""
        def filled(items):
            made = typed.Dict()
            made.update(items)
            return made

        sent = {CONTAINERS[name]}
        for back in in_both(echo, sent):
            assert back is not sent and repr(back) == repr(sent)
    """)


STRUCTREF = """
@structref.register
class TallyType(types.StructRef):
    def preprocess_fields(self, fields):
        return tuple((name, types.unliteral(typ)) for name, typ in fields)

class Tally(structref.StructRefProxy):
    def __new__(cls, count, marks):
        return structref.StructRefProxy.__new__(cls, count, marks)

structref.define_proxy(Tally, TallyType, ["count", "marks"])

@overload_method(TallyType, "add")
def _(tally, amount):
    def add(tally, amount):
        tally.count += amount
        tally.marks[0] += 1
    return add

@njit
def added(tally, amount):
    tally.add(amount)
    return tally, tally.count, tally.marks[0]
"""


@pytest.mark.core
def test_a_structref_goes_and_comes_back(notebook):
    notebook.portable(STRUCTREF)
    notebook.run("tally = Tally(1, np.zeros(300_000)); added(tally, 1)")
    with notebook.compilations() as compiled:
        notebook.run("""
            for back, *state in in_both(added, tally, 5):
                assert type(back) is Tally and state == [7, 2] and added(back, 1)[1:] == (8, 3)
        """)
    assert compiled.in_workers == []


@pytest.mark.core
def test_a_jitclass_from_a_factory(notebook):
    notebook.portable("""
        def cell_of(typ):
            @jitclass([("content", typ)])
            class Cell:
                def __init__(self, content): self.content = content
            return Cell
        Whole, Real = cell_of(int64), cell_of(float64)
        def both(x): return Whole(x), Real(x)
    """)
    notebook.run("""
        for whole, real in [*in_both(both, 2), *in_both(echo, both(2))]:
            assert isinstance(whole, Whole) and isinstance(real, Real)
            assert repr((whole.content, real.content)) == "(2, 2.0)"
    """)


@pytest.mark.exhaustive
def test_a_jitclass_from_a_factory_follows_its_globals_in_warm_workers(notebook):
    notebook.portable("""
        def make_probe():
            @jitclass([("x", int64)])
            class Probe:
                def __init__(self): self.x = 1
                def read(self): return self.shifted(self.doubled)
                @property
                def doubled(self): return 2 * self.x
                @staticmethod
                def shifted(x): return x + 1
                def offset(self): return self.read() + OFFSET
            return Probe()
        def offset(probe): return probe.offset()
    """)
    notebook.run("probe, OFFSET = make_probe(), 10")
    assert notebook.value("in_pool(offset, probe)") == 13
    notebook.run("OFFSET = 20")
    assert notebook.value("in_pool(offset, probe), offset(probe)") == (23, 23)


def test_a_jitclass_from_a_module(notebook):
    imports = "from numba import float64, int64\nfrom numba.experimental import jitclass\n"
    (notebook.folder / "walkers.py").write_text(imports + WALKER, encoding="utf-8")
    notebook.run("""
        import importlib
        importlib.invalidate_caches()
        import walkers
        for moved, last in in_both(walkers.advance, walkers.Walker(np.zeros(2)), 2.0):
            assert isinstance(moved, walkers.Walker) and (moved.steps, last) == (1, 2)
    """)


def test_dill_takes_an_instance_without_copying_its_class(notebook):
    pytest.importorskip("dill")
    notebook.portable(WALKER)
    result = notebook.run("import dill; assert isinstance(dill.loads(dill.dumps(Walker(np.zeros(1)))), Walker)")
    assert result.stderr == ""


def test_an_address_is_refused(notebook):
    notebook.portable("""
        @jitclass([("address", types.voidptr)])
        class Handle:
            def __init__(self): pass
    """)
    assert "an address in this process" in notebook.attempt("pickle.dumps(Handle())").error


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_other_start_methods(open_notebook, method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"no {method} here")
    notebook = open_notebook()
    notebook.portable(WALKER)
    notebook.run(f"""
        with new_pool(1, {method!r}) as pool:
            moved, last = pool.submit(advance, Walker(np.zeros(2)), 2.0).result()
            assert isinstance(moved, Walker) and pool.submit(advance, moved, 3.0).result()[0].history.tolist() == [2, 3]
    """)


def test_a_saved_instance_opens_in_a_script(notebook):
    notebook.portable(WALKER)
    notebook.run("joblib.dump(advance(Walker(np.zeros(2)), 2.0)[0], 'walker.joblib')")
    script = (
        "import joblib; walker = joblib.load('walker.joblib', mmap_mode='r'); walker.step(3.0); print(walker.history)"
    )
    assert run_script(notebook.folder, script) == "[2. 3.]"


def test_dask_uses_a_serializer_registered_for_the_class(notebook):
    pytest.importorskip("distributed")
    notebook.portable("""
        from distributed.protocol import dask_deserialize, dask_serialize, deserialize, serialize

        @jitclass([("level", float64)])
        class Gauge:
            def __init__(self, level): self.level = level

        @dask_serialize.register(Gauge)
        def write_gauge(gauge): return {"level": gauge.level}, []

        @dask_deserialize.register(Gauge)
        def read_gauge(header, frames): return Gauge(header["level"] + 1)

        def receive(header, frames): return deserialize(header, frames).level
    """)
    assert notebook.value("in_pool(receive, *serialize(Gauge(2.5)))") == 3.5


def test_a_linked_jitclass_from_a_factory(notebook):
    notebook.portable("""
        def two_links():
            link = numba.deferred_type()
            @jitclass([("value", int64), ("next", numba.optional(link))])
            class Link:
                def __init__(self, value, next): self.value, self.next = value, next
            link.define(Link.class_type.instance_type)
            return Link(1, Link(2, None))
        def second(links): return links.next.value
    """)
    assert notebook.value("in_pool(second, two_links())") == 2


def test_a_saved_structref_holds_no_bytecode(notebook):
    """So that it opens on another version of Python."""
    notebook.portable(STRUCTREF + "def started(): return added(Tally(2, np.zeros(1)), 1)[1]")
    assert notebook.value("started(), b'CodeType' in pickle.dumps(started), in_pool(started)") == (3, False, 3)
