"""After any one change in place to a random graph of values, a warm worker sees it."""

import pytest

GRAPHS = '''
import array, collections, dataclasses, datetime, functools, random, types
import numpy as np, pandas as pd

class Plain: pass
class Slotted: __slots__ = ("a", "b")
class OwnState:
    def __init__(self, content): self.content, self.cache = content, None
    def __getstate__(self): return {"content": self.content}
class Tagged(list): pass
Pair = collections.namedtuple("Pair", "left right")

def shown(value, seen=None):
    """Everything that a task could tell about it, with types, order and sharing."""
    seen = {} if seen is None else seen
    kind = type(value).__name__
    if isinstance(value, (int, float, str, bytes, type(None), datetime.date, np.generic)):
        return kind, repr(value)
    if not isinstance(value, tuple):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, pd.DataFrame):
        return kind, [(name, str(value[name].dtype), [shown(each) for each in value[name]]) for name in value], list(value.index)
    if isinstance(value, np.ndarray):
        return kind, value.shape, str(value.dtype), [shown(each, seen) for each in value.flat] if value.dtype == object else value.tobytes()
    if isinstance(value, (bytearray, array.array, set)):
        return kind, repr(sorted(value) if kind == "set" else value)
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, functools.partial):
        return shown(value.keywords, seen)
    items = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, (list, tuple, collections.deque)) else ()
    names = [name for name in ("a", "b", "content") if hasattr(value, name)]
    return kind, [shown(each, seen) for each in items], [(name, shown(getattr(value, name), seen)) for name in names]

def in_a_worker(): return shown((FIRST, SECOND))
'''

CHANGES = """
def atom(rng):
    return rng.choice([0, 1, 1.0, True, -0.0, 0.0, None, "a", b"a", rng.random(), 10**20 + rng.randrange(9), str(rng.random()),
                       datetime.date(2020, 1, rng.randrange(1, 9)), np.float64(rng.randrange(2))])

def with_attributes(obj, **attributes):
    for name, value in attributes.items(): setattr(obj, name, value)
    return obj

def graph(rng, made, depth):
    if made and rng.random() < 0.15: return rng.choice(made)
    if not depth: return atom(rng)
    inner = lambda: graph(rng, made, depth - rng.randrange(1, depth + 1))
    value = rng.choice([
        lambda: [inner(), inner()], lambda: {"a": inner(), "b": inner()}, lambda: (inner(), inner()), lambda: Pair(inner(), 1),
        lambda: collections.OrderedDict(a=inner(), b=inner()), lambda: collections.deque([inner(), inner()]),
        lambda: collections.defaultdict(list, a=inner()), lambda: with_attributes(Tagged([inner()]), a=inner()),
        lambda: with_attributes(Plain(), a=inner()), lambda: with_attributes(Slotted(), a=inner(), b=inner()),
        lambda: with_attributes(Slotted(), a=inner()), lambda: types.SimpleNamespace(a=inner()), lambda: OwnState(inner()),
        lambda: functools.partial(dict, a=inner()), lambda: {1, 2}, lambda: bytearray(4), lambda: array.array("i", [1, 2]),
        lambda: random.Random(1), lambda: np.zeros(rng.choice([4, 6000])), lambda: np.zeros((4, 4))[:, ::2],
        lambda: np.array([None, {"a": inner()}], dtype=object), lambda: pd.DataFrame({"n": [1.0, 2.0], "s": ["x" * 9, "y" * 9]}),
    ])()
    made.append(value)
    return value

def replace_at_a_freed_address(container, key):
    container[key] = None
    container[key] = [random.random()]

def change(rng, value):
    new = rng.choice([atom(rng), [atom(rng)]])
    if isinstance(value, pd.DataFrame):
        edits = [lambda: value.iat.__setitem__((0, 0), rng.random()), lambda: value.iat.__setitem__((1, 1), str(rng.random())),
                 lambda: setattr(value, "index", [rng.random(), 1]), lambda: value.__setitem__("m", rng.random())]
    elif isinstance(value, np.ndarray):
        edits = [lambda: value.flat.__setitem__(0, rng.random()), lambda: value.flat.__setitem__(0, -value.flat[0] if value.dtype != object else 0)]
    elif isinstance(value, (bytearray, array.array)):
        edits = [lambda: value.__setitem__(0, rng.randrange(99))]
    elif isinstance(value, set):
        edits = [lambda: value.add(rng.randrange(99)), lambda: (value.discard(1), value.add(1.0))]
    elif isinstance(value, random.Random):
        edits = [value.random]
    elif isinstance(value, functools.partial):
        edits = [lambda: value.keywords.update(a=new)]
    elif isinstance(value, dict):
        first = next(iter(value))
        edits = [lambda: value.update({first: new}), lambda: value.update({first: value.pop(first)}),
                 lambda: value.update({first + "x": value.pop(first)}), lambda: replace_at_a_freed_address(value, first)]
    elif isinstance(value, (list, collections.deque)):
        edits = [lambda: value.append(new), value.reverse, lambda: value.__setitem__(0, new), lambda: replace_at_a_freed_address(value, 0)]
    elif isinstance(value, OwnState):
        edits = [lambda: setattr(value, "content", new)]
    elif hasattr(value, "a") and not isinstance(value, tuple):
        edits = [lambda: setattr(value, "a", new), lambda: (setattr(value, "b", value.a), delattr(value, "a"))]
    else:
        return
    rng.choice(edits)()

def changes_seen(seed, graphs):
    global FIRST, SECOND
    rng, seen = random.Random(seed), 0
    for number in range(graphs):
        made = []
        FIRST, SECOND = [graph(rng, made, 4)], {"a": graph(rng, made, 3)}
        made += [FIRST, SECOND]
        before = in_a_worker()
        assert remote(in_a_worker) == before, (number, before)
        for step in range(8):
            change(rng, rng.choice(made))
            after = in_a_worker()
            assert remote(in_a_worker) == after, (number, step, before, after)
            seen, before = seen + (after != before), after
    return seen
"""


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (1, 2))])
def test_a_worker_sees_any_one_change(anywhere, seed):
    pytest.importorskip("pandas")
    anywhere.portable(GRAPHS)
    anywhere.run(CHANGES)
    graphs = 3 if anywhere.workers in ("joblib", "distributed") else 12
    assert anywhere.value(f"changes_seen('{anywhere.workers} {seed}', {graphs * (1 + 2 * bool(seed))})") >= 2 * graphs


@pytest.mark.core
def test_a_write_by_another_thread_while_an_array_is_sent_spoils_no_later_call(warm):
    warm.portable("import numpy\nFRAME = numpy.zeros(100_000)\ndef total(): return float(FRAME.sum())")
    source = """
        from nbsafe.snapshot.files import spool
        def write_while_it_changes(*args, write=spool.fill):
            FRAME[:] = -1
            try:
                return write(*args)
            finally:
                FRAME[:], spool.fill = 0, write
        spool.fill = write_while_it_changes
        assert (remote(total), remote(total)) == (-100_000, 0)
    """
    warm.run(source)
