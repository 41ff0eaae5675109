"""Seeing "unchanged" in bulk: which reducers need not run again, and the changes that must be seen all the same."""

from collections import OrderedDict, defaultdict

import pytest

from nbsafe.snapshot.pickling.contents import Walk
from nbsafe.snapshot.pickling.states import Reader
from nbsafe.snapshot.records import POOL
from nbsafe.snapshot.sending.search import search

numpy = pytest.importorskip("numpy")
pytestmark = pytest.mark.core

ELSEWHERE = {}  # state that an object's reducer reads, and that the object does not hold


class Reducing:
    """Its `__getstate__` is whatever the test gives it."""

    state_of = None
    calls = 0

    def __init__(self):
        self.rows, self.key, self.cache = [1.5], 0, None

    def __getstate__(self):
        Reducing.calls += 1
        return Reducing.state_of(self)


def watch(value):
    contents = Walk([value], Reader("", POOL)).contents()
    return lambda: contents.is_current(Reader("", POOL))


@pytest.mark.parametrize(
    "state_of", [vars, lambda self: dict(vars(self)), lambda self: (self.rows, self.key, self.cache, numpy.empty(0))]
)
def test_a_reducer_that_passes_on_what_its_object_holds_is_not_run_again(monkeypatch, state_of):
    monkeypatch.setattr(Reducing, "state_of", state_of)
    for change in (lambda obj: obj.rows.append(2), lambda obj: setattr(obj, "key", 1)):
        objects = [Reducing(), Reducing()]
        is_current, calls = watch(objects), Reducing.calls
        assert is_current() and Reducing.calls == calls
        change(objects[1])
        assert not is_current()


@pytest.mark.parametrize(
    ("before", "after"), [(0, 1), (None, 1), ("a", "b"), ([], [1]), ({}, {"a": 1}), (b"model", b"other")]
)
@pytest.mark.parametrize("copy", [lambda value: value, lambda value: value.copy() if hasattr(value, "copy") else value])
def test_state_that_a_reducer_fetches_from_elsewhere_is_followed(monkeypatch, before, after, copy):
    monkeypatch.setattr(Reducing, "state_of", lambda self: {**vars(self), "more": copy(ELSEWHERE[self.key])})
    monkeypatch.setitem(ELSEWHERE, 0, before)
    is_current = watch(Reducing())
    assert is_current()
    ELSEWHERE[0] = after
    assert not is_current()


def test_what_a_reducer_leaves_out_is_no_change_and_what_it_copies_is(monkeypatch):
    monkeypatch.setattr(Reducing, "state_of", lambda self: {"rows": list(self.rows)})
    is_current = watch(obj := Reducing())
    obj.cache = {"filled": True}
    assert is_current()
    obj.rows.append(2.5)
    assert not is_current()


class Plain:
    pass


class Slotted:
    __slots__ = ("a", "b")


@pytest.mark.parametrize(
    "change",
    [
        "plain.a = True",
        "plain.c = plain.b; del plain.b",
        "plain.__dict__ = {'a': 1, 'b': 3}",
        "plain.__class__ = type('Other', (), {})",
        "slotted.a, slotted.b = slotted.b, slotted.a",
        "del slotted.b",
        "variables['a'] = 5",
        "rows[1].insert(0, rows[0].pop())",
        "table['c'] = table.pop('b')",
        "table['a'] = table.pop('a')",
        "table['b'] = -0.0",
        "numbered[1.0] = numbered.pop(1)",
        "ordered.move_to_end('a')",
        "defaults.default_factory = set",
    ],
)
def test_changes_that_leave_nearly_the_same_objects(change):
    plain, slotted = Plain(), Slotted()
    plain.a, plain.b = slotted.a, slotted.b = 1, 2
    names = {"plain": plain, "slotted": slotted, "rows": [[1, 1], [1, 1]], "table": {"a": 0.0, "b": 0.0}}
    names.update(numbered={1: 1}, ordered=OrderedDict(a=1, b=1), defaults=defaultdict(list))
    outside = Plain()
    outside.a = 1
    names["variables"] = vars(outside)
    is_current = watch(names)
    assert is_current()
    exec(change, dict(names))
    assert not is_current()


@pytest.mark.parametrize("size", [4, 40_000])
@pytest.mark.parametrize("dtype", ["f8", "M8[s]", "O", [("a", "i4"), ("b", "i4")]])
def test_any_change_to_an_array_in_place(size, dtype):
    def change_an_element(array):
        array[-1] = numpy.ones(1, dtype)[0]

    def reshape(array):
        array.resize((2, size // 2), refcheck=False)

    for change in (change_an_element, reshape, lambda array: array.setflags(write=False)):
        is_current = watch([(array := numpy.zeros(size, dtype),)])
        assert is_current()
        change(array)
        assert not is_current()


@pytest.mark.parametrize(
    "change",
    [
        "frame.loc[0, 'n'] = 5",
        "frame.loc[0, 'text'] = 'c'",
        "frame.loc[0, 'kind'] = 'y'",
        "frame.loc[0, 'rows'].append(1)",
        "frame.columns.name = 'name'",
        "frame.attrs['unit'] = 'm'",
        "del frame['text']",
    ],
)
def test_a_frame_shares_nothing_with_its_slices_and_any_change_to_it_is_seen(change):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"n": [1, 2], "text": ["a", "b"], "kind": pandas.Categorical(["x", "y"])})
    members, in_slice = Walk([frame], Reader("", POOL)).members, search([frame[frame.n > 1]]).objects
    assert [members[key] for key in members.keys() & in_slice.keys()] == []
    frame["rows"] = [[], []]
    is_current = watch(frame)
    frame.groupby("text").n.sum()  # fills caches
    assert is_current()
    exec(change, {"frame": frame})
    assert not is_current()


def test_splines_are_checked_without_their_reducers():
    interpolate = pytest.importorskip("scipy.interpolate")
    x = numpy.arange(6.0)
    splines = [interpolate.CubicSpline(x, x**2), interpolate.make_interp_spline(x, x**2)]
    contents = Walk([splines], Reader("", POOL)).contents()
    assert contents.reduced == [] and contents.is_current(Reader("", POOL))
    splines[1].c[0] += 1
    assert not contents.is_current(Reader("", POOL))
