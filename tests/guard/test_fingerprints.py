"""A fingerprint changes with the ordinary edits of a notebook, and not when a cell is only run again."""

import functools

import numpy as np
import pytest

from nbsafe.guard.workers.fingerprints import fingerprint

pd = pytest.importorskip("pandas")


def frame():
    return pd.DataFrame({"a": [1, 2], "b": [3, 4]})


EDITS = {
    "transposed": (lambda: np.arange(4.0).reshape(2, 2), np.transpose),
    "another dtype": (lambda: np.zeros(3), lambda zeros: zeros.astype("i8")),
    "columns renamed": (frame, lambda table: table.rename(columns={"a": "b", "b": "a"})),
    "another index": (frame, lambda table: table.set_axis([5, 6])),
    "a set of pairs": (lambda: {(1, 2)}, lambda _: {(3, 4)}),
    "one of 300 numbers": (lambda: [0] * 300, lambda row: [0, 1, *row[2:]]),
    "the last of many short rows": (lambda: [[0] * 200] * 10, lambda rows: [*rows[:-1], [1] * 200]),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_changes_the_fingerprint(name):
    make, edit = EDITS[name]
    assert fingerprint(make()) == fingerprint(make()) != fingerprint(edit(make()))


def test_equal_sets_agree_whatever_order_they_were_filled_in():
    one, other = set(range(0, 24, 8)), set(range(16, -8, -8))
    assert list(one) != list(other) and fingerprint(one) == fingerprint(other) != fingerprint({0, 8, 24})


def test_calling_a_singledispatch_function_does_not_change_it():
    describe = functools.singledispatch(lambda value: "any")
    before = fingerprint(describe, inside_libraries=True)
    assert describe(1) == "any"
    assert fingerprint(describe, inside_libraries=True) == before
    describe.register(int, lambda value: "int")
    assert fingerprint(describe, inside_libraries=True) != before
