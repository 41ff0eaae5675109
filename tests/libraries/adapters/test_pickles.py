import collections
import copyreg
import datetime
import decimal
import pickle

import cloudpickle
import numpy as np
import pytest

from nbsafe.libraries import pickles
from tests.libraries.adapters.work import Picky

pytestmark = pytest.mark.core

Pair = collections.namedtuple("Pair", "left right")
COMPANY = [
    None,
    "__main__",  # the module's name is then fetched from the pickle's memo
    {"stranded": 1},
    np.arange(100_000),
    [bytes(100_000), "x" * 100_000, 1, bytearray(100_000)],  # each is written between two frames
    [collections.OrderedDict(a=1), collections.deque([1]), {2}, Pair(1, 2), decimal.Decimal(1), datetime.date.min],
    [str(n) for n in range(20_000)],  # several frames, and a memo past one byte
]


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("company", COMPANY, ids=lambda company: type(company).__name__)
def test_a_reference_is_found_wherever_it_is(stranded, company, protocol):
    data = pickle.dumps([company, {"deep": [stranded]}], protocol)
    assert pickles.notebook_objects(memoryview(data)) == {"stranded": stranded}


def test_what_only_mentions_main_is_no_reference(stranded):
    assert pickles.main_references(pickle.dumps(["__main__", "stranded"])) == []
    assert pickles.main_references(pickle.dumps(pickle.dumps(stranded))) == []
    assert pickles.main_references(cloudpickle.dumps(stranded)) == []


def test_looking_runs_nothing(tmp_path, stranded):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    assert pickles.main_references(pickle.dumps([Touches(), stranded])) == ["stranded"]
    assert not list(tmp_path.iterdir())


def test_an_answer_that_cannot_be_loaded_still_tells_its_job_and_its_culprit(monkeypatch):
    monkeypatch.delitem(copyreg.dispatch_table, Picky, raising=False)  # importing Dask makes every exception load
    data = pickle.dumps((70_000, 3, (True, [Pair(1, 2), Picky(2, 1), ValueError()])))
    assert pickles.leading_integers(data, 2) == [70_000, 3]
    assert pickles.class_that_fails(data) is Picky
