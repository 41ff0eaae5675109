"""Writes the files that pin a format: `python tests/saved/write_formats.py NUMBER` fills `formats/NUMBER`.

Each notebook below runs in its own process. A file that is there already is kept. Formats 1 and 2 were written by their
releases, from much the same notebooks, with plain pickle where these use cloudpickle.
Where a pickle holds a library's path, its start has been overwritten with "/home/user".
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FORMATS = Path(__file__).with_name("formats")
PRELUDE = """%load_ext nbsafe
%config NBSafe.compile_cache = False
def save(name, value, dumps=__import__("cloudpickle").dumps):
    with open(name + ".pickle", "wb") as file:
        file.write(dumps(value))
"""
CLASSES = [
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
import cloudpickle, functools
Mass.scale = 2
for protocol in (4, 5):
    save(f"protocol{protocol}", (Mass(1.75), TooHeavy(5, 3)), functools.partial(cloudpickle.dumps, protocol=protocol))
save("numba", (doubled, Sample(np.ones(3))))
step = lambda x: x + 1
def stepped(x): return step(x)
save("lambda", stepped)
with open("names.txt", "w") as file:
    file.write(f"{halved.__module__} {'%d.%d' % __import__('sys').version_info[:2]}")
""",
]
VALUES = [
    """%%portable --setup
import threading
GATE = threading.Lock()
""",
    """import multiprocessing, threading, xml.dom.minidom
from dataclasses import MISSING
from os import environ
from random import random as draw
from nbsafe import NotPortableError
HOLDER = {"gate": GATE}
SHARED_LOCK = multiprocessing.Lock()
LOCAL_LOCK = threading.Lock()
MARKERS = [MISSING]
""",
    """%%portable
import random

def holds_the_gate(): return HOLDER["gate"] is GATE and not GATE.locked()
def uses_a_shared_lock(): return SHARED_LOCK.acquire()
def has_the_marker(marker): return MARKERS[0] is marker and MISSING is marker
def reads_the_environment(): return environ["PINNED"]
def parses(text): return xml.dom.minidom.parseString(text).documentElement.tagName
def error_class(): return NotPortableError

def draws():
    random.seed(1)
    return draw()

def uses_a_default(lock=LOCAL_LOCK): return lock.acquire()
""",
    """for function in (holds_the_gate, uses_a_shared_lock, has_the_marker, reads_the_environment, parses, error_class,
                 draws, uses_a_default):
    save(function.__name__, function)
""",
]
FUNCTIONS = [
    """%%portable
OFFSET = 10

def adder(n): return lambda x: x + n + OFFSET
add_two = adder(2)
def added(x): return add_two(x)

class Scale:
    factor = 3
    def triple(self, x): return self.factor * x
""",
    """from multiprocessing.connection import Client, Listener
def as_message(value):
    with Listener(("127.0.0.1", 0)) as listener, Client(listener.address) as sender, listener.accept() as reader:
        sender.send(value)
        return reader.recv_bytes()
save("closure", added)
save("local_function", adder(5), as_message)
method = Scale().triple
Scale.triple = None
save("method", method, as_message)
""",
]
IN_A_WORKER = [
    """import numpy as np
np.arange(4.0).tofile("mapped.bin")
MAPPED = np.memmap("mapped.bin", "f8", "r")
MAPPED.filename = "mapped.bin"  # in place of this machine's path
""",
    """%%portable
import cloudpickle
class Table: pass
Table.values = MAPPED
def mapped_total(): return float(Table.values.sum())
def pickled_there(): return cloudpickle.dumps(mapped_total)
""",
    """import multiprocessing
with multiprocessing.get_context("spawn").Pool(1) as pool:
    save("from_a_worker", pool.apply(pickled_there), bytes)
""",
]
NUMBA = [
    """%%portable
import numba, numpy as np
from numba.core import types
from numba.experimental import jitclass, structref

@jitclass([("n", numba.int64)])
class Count:
    def __init__(self, n): self.n = n

@structref.register
class PointType(types.StructRef):
    pass

class Point(structref.StructRefProxy):
    pass

structref.define_proxy(Point, PointType, ["x", "y"])

@numba.njit
def length(point): return (point.x**2 + point.y**2) ** 0.5

@numba.vectorize
def lazy(x): return x + 1

def made(n):
    link = numba.deferred_type()

    @jitclass([("value", numba.int64), ("next", numba.optional(link))])
    class Link:
        def __init__(self, value, next): self.value, self.next = value, next
        def scaled(self): return n * self.value

    link.define(Link.class_type.instance_type)

    def fill(row, out): out[0] = n * row.sum()

    return {
        "link": link,
        "function": numba.njit(lambda x: n * x),
        "cfunc": numba.cfunc("f8(f8)")(lambda x: n * x),
        "stencil": numba.stencil(lambda a: a[-1] + a[1]),
        "ufunc": numba.vectorize(["f8(f8)"])(lambda x: n * x),
        "gufunc": numba.guvectorize(["f8[:], f8[:]"], "(n) -> ()")(fill),
        "parallel": numba.vectorize(["f8(f8)"], target="parallel")(lambda x: n * x),
        "links": Link(1, Link(2, None)),
    }
""",
    """lazy(np.ones(2))
save("numba_named", (type(Count(1)), Count(7), lazy))
save("numba_structref", (Point(3.0, 4.0), length))
save("numba_made", made(3))
""",
]
COMPILED = [
    "%config NBSafe.compile_cache = True",
    """%%portable
import numba

@numba.njit
def refuses(): raise ValueError("no")
""",
    r"""import os, re, shutil
# numba's own cache keeps this pickle, which machine code holds, for an unmarked caller with `cache=True`.
refuses.compile(())
shutil.rmtree(os.path.join(os.environ["NBSAFE_DIR"], "v1", "compiled"))
constants = refuses.overloads[()].library._final_module.global_variables
text = next(str(each) for each in constants if "numba_source_place" in str(each)).partition(' c"')[2].rpartition('"')[0]
escape = lambda found: b"\\" if found[1] == b"\\" else bytes.fromhex(found[1].decode())
save("raised_in_machine_code", re.sub(rb"\\(\\|..)", escape, text.encode()), bytes)
""",
]
LINKS = [
    """%%portable --setup
import os, shutil
open("unrelated_setup_ran.txt", "a").close()
""",
    """%%portable
import cloudpickle, functools, pickle
ROW = [1, 2]
GRID, LIMITS = {"row": ROW}, {"row": ROW, "most": 5}

def shares_a_row(): return GRID["row"] is ROW, os.path.basename("a/b")
def takes_a_default(limit=dict(LIMITS)["most"], limits=LIMITS): return limit, limits["row"] is ROW
def wrapping(most, row): return lambda function: functools.wraps(function)(lambda: (most, row is ROW))

@wrapping(**LIMITS)
def was_decorated(): pass

class Inner:
    size = 4

class Envelope:
    def __reduce__(self): return pickle.loads, (cloudpickle.dumps(Inner()),)

ENVELOPE = Envelope()
def opens_an_envelope(): return ENVELOPE.size
""",
    """LIMITS["most"] = 6
for function in (shares_a_row, takes_a_default, was_decorated, opens_an_envelope):
    save(function.__name__, function)
os.remove("unrelated_setup_ran.txt")
""",
]
MESSAGES = [
    """import mmap, numpy as np
np.arange(4.0).tofile("mapped.bin")
MAPPED = np.memmap("mapped.bin", "f8", "r")
MAPPED.filename = "mapped.bin"
SHARED = np.frombuffer(mmap.mmap(-1, 16), "f8")
SHARED[:] = 2
""",
    """%%portable
def totals(): return float(MAPPED.sum()), float(SHARED.sum())
""",
    """from multiprocessing.connection import Client, Listener
with Listener(("127.0.0.1", 0)) as listener, Client(listener.address) as sender, listener.accept() as reader:
    sender.send(totals)
    save("mapped_arrays", reader.recv_bytes(), bytes)
""",
]
IN_TASKS = [
    """open("rates.py", "w").write("RATES = {'a': 1}\\n")
import sys
sys.path.insert(0, "")
from rates import RATES
RATES["a"] = 10
""",
    """%%portable
import cloudpickle, sys
PADDING = bytes(70_000)

class Model:
    def predict(self): return GAIN, len(PADDING)

def rate(): return RATES["a"]
def by_name(): return sys.modules[__name__].GAIN

def write(where):
    with open(f"model_from_{where}.pickle", "wb") as file:
        cloudpickle.dump(Model(), file)

def write_functions():
    with open("functions_from_dask.pickle", "wb") as file:
        cloudpickle.dump((rate, by_name), file)
""",
    """import multiprocessing, distributed
for GAIN, method in enumerate(["spawn", "fork"], 1):
    with multiprocessing.get_context(method).Pool(1) as pool:
        pool.apply(write, [method])
with distributed.Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
    for GAIN in (3, 4):
        client.submit(write, f"dask{GAIN}").result()
    client.submit(write_functions).result()
""",
]
NAMES = [
    """%%portable
import enum, functools, joblib, os, pickle
GAIN, PASSWORD = 2, os.urandom(8).hex()

class Side(enum.Enum):
    LEFT = 1

class Amplifier:
    def __init__(self): self.side = Side.LEFT
    def gain(self): return GAIN, self.side is Side.LEFT
    def password(self): return PASSWORD

steps = [lambda x: GAIN * x]
""",
    """for protocol in (2, 5):
    save(f"by_name{protocol}", Amplifier(), functools.partial(pickle.dumps, protocol=protocol))
joblib.dump(steps, "joblibs_lambda.pickle")
data = pickle.dumps(Amplifier)
del Amplifier
save("opened_and_copied", pickle.loads(data))
""",
]
NOTEBOOKS = [CLASSES, VALUES, FUNCTIONS, IN_A_WORKER, NUMBA, COMPILED, LINKS, MESSAGES, IN_TASKS, NAMES]


def run_notebook(cells):
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    for cell in [PRELUDE, *cells]:
        shell.run_cell(cell, store_history=True).raise_error()


def write(target):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "files")
        folder.mkdir()
        variables = {**os.environ, "NBSAFE_DIR": str(folder / "store"), "IPYTHONDIR": str(Path(scratch, "ipython"))}
        for number in range(len(NOTEBOOKS)):
            subprocess.run([sys.executable, __file__, "--notebook", str(number)], cwd=folder, env=variables, check=True)
        for path in folder.rglob("*"):
            copy = target / path.relative_to(folder)
            if path.is_file() and path.parent.name not in ("__pycache__", "literals") and not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)


if __name__ == "__main__":
    if sys.argv[1] == "--notebook":
        run_notebook(NOTEBOOKS[int(sys.argv[2])])
    else:
        write(FORMATS / sys.argv[1])
