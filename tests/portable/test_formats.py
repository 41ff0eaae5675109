"""What earlier releases stored must go on opening.

`formats/N` holds a store and pickles of format N. They are never written again: a new format gets a new folder, from
`python -m tests.portable.test_formats`.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest

from nbsafe.wire.records import FORMAT
from tests.kernel import run_script

pytestmark = pytest.mark.core

FORMATS = Path(__file__).with_name("formats")
CELLS = [
    """%%portable --setup
import decimal
decimal.getcontext().prec = 3
""",
    """%%portable
import dataclasses, enum, functools, random
from math import floor
UNIT, UNSET, PADDING = "kg", object(), bytes(70_000)

class Kind(enum.Enum):
    NET = 1

class TooHeavy(ValueError):
    def __init__(self, amount, limit):
        super().__init__(f"{amount} > {limit}")

@functools.singledispatch
def shown(value): return str(value)

@shown.register
def _(value: float): return str(floor(value))

@dataclasses.dataclass
class Mass:
    amount: float
    kind: Kind = Kind.NET
    scale = 1

    def describe(self, note=UNSET, salt=random.Random(1).randrange(100)):
        third = decimal.Decimal(1) / 3
        return f"{shown(self.amount * self.scale)} {UNIT} {self.kind.name} {note is UNSET} {salt} {len(PADDING)} {third}"

def halved(x): return x / 2
""",
    """%%portable
import numba, numpy as np
from numba.experimental import jitclass

@numba.vectorize(["f8(f8)"], target="parallel")
def doubled(x): return 2 * x

@jitclass([("values", numba.float64[:]), ("names", numba.types.DictType(numba.types.unicode_type, numba.int64))])
class Sample:
    def __init__(self, values):
        self.values, self.names = values, {"first": 1}

    def total(self): return self.values.sum() + self.names["first"]
""",
    """%%portable
import joblib, pickle
Mass.scale = 2
for protocol in (2, 4, 5):
    with open(f"protocol{protocol}.pickle", "wb") as file:
        pickle.dump((Mass(1.75), TooHeavy(5, 3)), file, protocol)
joblib.dump((Mass(1.75), TooHeavy(5, 3)), "saved.joblib", compress=True)
with open("numba.pickle", "wb") as file:
    pickle.dump((doubled, Sample(np.ones(3))), file)
step = lambda x: x + 1
def stepped(x): return step(x)
with open("lambda.pickle", "wb") as file:
    pickle.dump(stepped, file)
with open("names.txt", "w") as file:
    file.write(f"{halved.__module__} {'%d.%d' % __import__('sys').version_info[:2]}")
""",
]


@pytest.fixture(params=sorted(path.name for path in FORMATS.glob("*")))
def folder(request, tmp_path):
    shutil.copytree(FORMATS / request.param, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*"):
        path.chmod(0o700)
    return tmp_path


def test_the_present_format_has_its_fixture():
    assert (FORMATS / str(FORMAT) / "store").is_dir()


@pytest.mark.parametrize("name", ["protocol2.pickle", "protocol4.pickle", "protocol5.pickle", "saved.joblib"])
def test_saved_objects(folder, name):
    load = f"joblib.load({name!r})" if name.endswith("joblib") else f"pickle.load(open({name!r}, 'rb'))"
    script = f"import joblib, pickle; mass, error = {load}; print(mass.describe(), repr(error))"
    assert run_script(folder, script) == "3 kg NET True 17 70000 0.333 TooHeavy('5 > 3')"


def test_saved_numba_objects(folder):
    script = "import pickle; doubled, sample = pickle.load(open('numba.pickle', 'rb')); print(doubled(sample.total()))"
    assert run_script(folder, script) == "8.0"


def test_a_stored_module(folder):
    module = (folder / "names.txt").read_text(encoding="utf-8").split()[0]
    assert run_script(folder, f"from {module} import halved; print(halved(3))") == "1.5"


def test_a_saved_lambda_opens_on_its_own_python_and_says_so_on_another(folder):
    python = (folder / "names.txt").read_text(encoding="utf-8").split()[1]
    script = """
        import nbsafe, pickle
        try:
            print(pickle.load(open("lambda.pickle", "rb"))(1))
        except nbsafe.NotPortableError as error:
            print(error)
    """
    answer = run_script(folder, script)
    assert answer == "2" if python == "{}.{}".format(*sys.version_info) else f"pickled by Python {python}" in answer


def test_a_newer_format_is_refused_by_name():
    from nbsafe import NotPortableError
    from nbsafe.pickling.entry_points import restore_object

    with pytest.raises(NotPortableError, match="pickled by a newer nbsafe"):
        restore_object(FORMAT + 1, (), None)


if __name__ == "__main__":
    from IPython.core.interactiveshell import InteractiveShell

    target = FORMATS / str(FORMAT)
    target.mkdir(parents=True)
    os.chdir(target)
    os.environ["NBSAFE_DIR"] = str(target / "store")
    shell = InteractiveShell.instance()
    for cell in ["%load_ext nbsafe\n%config NBSafe.compile_cache = False", *CELLS]:
        shell.run_cell(cell, store_history=True).raise_error()
