"""The walk survives whatever it is given, and stops at its limits."""

import collections
import threading
import types
import weakref

import pytest

from nbsafe.guard.walk import walker
from nbsafe.snapshot.route import Route

pytestmark = pytest.mark.core


def paths(obj, thorough=False):
    found = walker.walk(Route("test", "pickle", "spawn"), {"args": (obj,)}, thorough=thorough)
    return [" → ".join(obstacle.visit.words()) for obstacle in found.obstacles]


def nested(obj, depth):
    for _ in range(depth):
        obj = [obj]
    return obj


class Endless:
    def __reduce__(self):
        return list, ([Endless(), Endless()],)


class Counted:
    calls = collections.Counter()  # noqa: RUF012

    def __init__(self):
        self.lock = threading.Lock()

    def _count(name):
        def method(self, *args):
            self.calls[name] += 1
            raise RuntimeError(name)

        return method

    __repr__, __eq__, __len__, __bool__, __iter__, __hash__ = map(_count, "repr eq len bool iter hash".split())  # noqa: SIM905


def test_a_cycle_is_walked_once_and_the_shortest_path_is_given():
    lock = threading.Lock()
    ring = {"far": [[lock]], "near": lock}
    ring["self"] = ring
    assert paths(ring) == ['args[0]["near"]']


def test_a_long_path_is_cut():
    [path] = paths(nested(threading.Lock(), 500))
    assert len(path) < 200


def test_size_limit():
    assert paths([0] * 999 + [threading.Lock()]) == ["args[0][999]"]
    assert paths([0] * 1000 + [threading.Lock()]) == []
    assert paths([0] * 50_000 + [threading.Lock()], thorough=True) == ["args[0][50000]"]


def test_only_the_first_of_many_like_objects_are_walked_before_a_call():
    rows = [types.SimpleNamespace(held=None) for _ in range(200)]
    rows[10].held, rows[150].held = threading.Lock(), threading.Lock()
    assert (len(paths(rows)), len(paths(rows, thorough=True))) == (1, 2)


def test_an_object_that_never_ends():
    assert paths(Endless()) == []


def test_a_chain_that_never_ends_is_not_followed_much_further_than_pickle_would():
    made = []

    class Link:
        def __reduce__(self):
            made.append(self)
            return list, ([Link()],)

    assert paths(Link(), thorough=True) == []
    assert len(made) <= 1000


def test_containers_that_hold_the_same_objects_count_towards_the_limit():
    rows = [[min, ()] * 500 for _ in range(110)]
    assert (paths([*rows[:90], [threading.Lock()]]), paths([[*rows[:60]], [*rows[60:], [threading.Lock()]]])) == (
        ["args[0][90][0]"],
        [],
    )


def test_the_objects_own_methods_are_not_called():
    assert paths(Counted()) == ["args[0].lock"]
    assert not Counted.calls


def test_an_iterator_is_not_advanced():
    items = iter([1, 2])
    assert (paths(items), list(items)) == ([], [1, 2])


def test_nothing_is_kept_alive():
    data = collections.UserList([threading.Lock()])
    reference = weakref.ref(data)
    assert len(paths(data)) == 1
    del data
    assert reference() is None


@pytest.mark.parametrize(
    ("method", "use"),
    [("__init__(self)", "Child()"), ("__add__(self, other)", "child + 1"), ("load(self)", "child.load()")],
)
def test_a_bad_global_is_found_behind_an_inherited_method(notebook, method, use):
    notebook.portable(f"""
        DB = sqlite3.connect(":memory:")

        class Base:
            def {method}:
                DB.execute("select 1")

        class Child(Base):
            pass

        def task(child):
            {use}
    """)
    result = notebook.attempt("Parallel(n_jobs=2)([delayed(task)(Child())])")
    assert [diagnostic["path"].split(" → ")[-1] for diagnostic in result.diagnostics] == ["DB"]
    assert result.error.startswith("NotPortableError")


HOSTILE = """
class Meta(type):
    def __getattr__(cls, name):
        raise RuntimeError(name)

    def __eq__(cls, other):
        raise RuntimeError("eq")

class Odd(metaclass=Meta):
    pass

class Hostile:
    def __getattribute__(self, name):
        raise RuntimeError(name)

    def __repr__(self):
        raise RuntimeError("repr")

class Agreeable:
    def __getattr__(self, name):
        return Agreeable()

class Liar:
    __class__ = dict

bystanders = odd, hostile, agreeable, liar = Odd(), Hostile(), Agreeable(), Liar()
"""


def test_hostile_bystanders_do_not_hide_a_real_problem(notebook):
    notebook.run(HOSTILE)
    result = notebook.attempt("Parallel(n_jobs=2)([delayed(len)([threading.Lock()])])")
    assert [diagnostic["path"] for diagnostic in result.diagnostics] == ["args[0][0]"]
    if notebook.value("fork is not None"):
        notebook.run("def shift(x):\n    return x + STEP\nSTEP = 1\npool = fork.Pool(1)")
        result = notebook.attempt("STEP = 2\nwith pool:\n    pool.map(shift, [0])")
        assert [diagnostic["code"] for diagnostic in result.diagnostics] == ["NB301"]


def test_a_hostile_argument_is_named_and_the_library_gives_its_own_error(notebook):
    notebook.run(HOSTILE)
    result = notebook.attempt("Parallel(n_jobs=2)([delayed(id)(hostile)])")
    assert [diagnostic["path"] for diagnostic in result.diagnostics] == ["args[0] → hostile"]
    assert result.error.startswith("PicklingError")


def test_an_annotation_does_not_hide_a_class_that_the_task_uses():
    names = {"__name__": "__main__", "LOCK": threading.Lock()}
    exec("class Model:\n    def run(self): LOCK.acquire()\ndef task(model: Model): model.run()", names)
    found = walker.walk(Route("test", "cloudpickle"), {"task": names["task"], "args": (names["Model"](),)})
    assert [obstacle.visit.used for obstacle in found.obstacles] == [True]
