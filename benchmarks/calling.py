"""What one small call costs when the globals that it reads have not changed."""

import statistics
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import marked, medians, row, side_by_side

ROUNDS = 15
SECONDS = """
import multiprocessing, pickle, statistics, time
def seconds(action, repeats=5):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
"""
SMALL_MAP = """
pool = multiprocessing.get_context("spawn").Pool(2)
def small_map():
    assert pool.map(look, range(4), chunksize=1) == expected
def timed():
    return seconds(small_map), seconds(lambda: {peer}, 3)
expected = list(map(look, range(4)))
for _ in range(8):
    small_map()
"""
PICKLING = ("one `pickle.dumps` of it", "pickle.dumps(BIG)")
# By name: the cell that makes BIG, what a task reads of it, the peer, and how many times faster than that it must be.
GLOBALS = {
    "a dict of a million entries, and a short list": (
        "BIG, SHORT = {f'key{n}': n for n in range(1_000_000 * SCALE)}, [1, 2]",
        "BIG[f'key{n}'] + len(SHORT)",
        PICKLING,
        4,
    ),
    "a DataFrame of a million Python strings": (
        "import pandas\nBIG = pandas.DataFrame({'name': [f'name{n}' for n in range(1_000_000 * SCALE)]}, dtype=object)",
        "BIG['name'].iat[n]",
        PICKLING,
        10,
    ),
    "a fitted forest of 50 MB": (
        "import numpy, sklearn.ensemble\nrows = numpy.random.default_rng(0).random((3500 * SCALE, 3))\n"
        "BIG = sklearn.ensemble.ExtraTreesRegressor(100, random_state=0).fit(rows, rows.sum(1))",
        "BIG.estimators_[n].tree_.node_count",
        PICKLING,
        1,
    ),
    "a torch module of 50 MB": (
        "import torch\nBIG = torch.nn.Sequential(*(torch.nn.Linear(500, 500) for _ in range(50 * SCALE)))",
        "BIG[n].bias[0].item()",
        PICKLING,
        1,
    ),
    "a 100 MB array": (
        "import numpy, xxhash\nBIG = numpy.arange(12_500_000 * SCALE, dtype=float)",
        "float(BIG[n])",
        ("one hash of it", "xxhash.xxh3_128_digest(BIG)"),
        0.5,
    ),
}
SPEEDS = {1: "no slower", 0.5: "at most twice as long"}


def small_map(folder: Path, name: str, scale: int = 1, rounds: int = 5) -> list[float]:
    make, read, (_, peer), _ = GLOBALS[name]
    cells = [
        f"SCALE = {scale}\n{make}",
        *marked(f"\ndef look(n): return {read}"),
        SECONDS + SMALL_MAP.format(peer=peer),
    ]
    return list(map(statistics.median, zip(*side_by_side(folder, {"": cells}, rounds)[""], strict=True)))


def unchanged_global(folder: Path, name: str) -> list[dict]:
    (against, _), faster = GLOBALS[name][2:]
    (ours, theirs), larger = small_map(folder, name), small_map(folder, name, 10, 1)[0]
    target, growth = SPEEDS.get(faster, f"{faster} times faster"), "about 10 times as much, at most 12"
    return [
        row(f"a small map that reads {name}", against, ours, theirs, target, faster * ours <= theirs),
        row(f"{name}: ten times the size", "the row above", larger, ours, growth, larger <= 12 * ours),
    ]


SUBMITTING = """
from concurrent.futures import ProcessPoolExecutor
executor = ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("fork"))
def loop():
    assert [future.result() for future in [executor.submit(task, n) for n in range(3000)]][-1] == task(2999)
def timed():
    return seconds(loop, 1)
loop()
"""
TASK = "\nFACTOR = 2\ndef task(n): return n * FACTOR"
MANY = "".join(f"\ndef f{n}(x): return x + {n}" for n in range(300))
MANY += f"\ndef task(n): return f0(n) if n >= 0 else [{', '.join(f'f{n}' for n in range(300))}]"
POINT = "\nimport dataclasses\n@dataclasses.dataclass\nclass Point:\n    x: int\n    y: int\n"
QUEUE = """
context = multiprocessing.get_context("fork")
inbox, outbox = context.Queue(), context.Queue()
def add_up():
    while True:
        outbox.put(sum(inbox.get().x for _ in range(5000)))
context.Process(target=add_up, daemon=True).start()
def loop():
    for n in range(5000):
        inbox.put(Point(n, 0))
    assert outbox.get() == sum(range(5000))
def timed():
    return seconds(loop, 1)
loop()
"""
ROUND_TRIP = """
point = Point(1, 2)
def loop():
    for _ in range(5000):
        copy = pickle.loads(pickle.dumps(point))
    assert copy == point
def timed():
    return seconds(loop, 1) / 5000
"""
CLUSTER = """
import distributed, numpy
client = distributed.Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
FIELD = numpy.arange(6_250_000, dtype=float)
def loop():
    assert [client.submit(task, n, pure=False).result() for n in range(10)] == list(range(10))
def timed():
    return seconds(loop, 1)
__import__("warnings").simplefilter("ignore")
loop()
"""
LIKELIHOOD = """
import numpy, pandas
x = numpy.linspace(0, 1, 100_000)
TABLE = pandas.DataFrame({"x": x, "y": 2 * x + 1, "site": pandas.array([f"site{n}" for n in range(100_000)], object)})
def log_probability(line):
    return -float(((TABLE["y"].to_numpy() - line[0] * TABLE["x"].to_numpy() - line[1]) ** 2).sum())
"""
SAMPLING = """
import emcee, numpy
pool = multiprocessing.get_context("spawn").Pool(2)
def loop():
    sampler = emcee.EnsembleSampler(16, 2, log_probability, pool=pool)
    sampler.run_mcmc([2, 1] + 1e-3 * numpy.random.default_rng(0).normal(size=(16, 2)), 100)
    assert numpy.allclose(sampler.get_chain()[-1].mean(0), [2, 1], atol=0.05)
def timed():
    return seconds(loop, 1)
loop()
"""
SHARING = """
shared = list(range(100_000))
globals().update({{f"g{{n}}": [shared] for n in range({0})}})
get_ipython().run_cell("%%portable\\ndef total(): return len([" + ", ".join(f"g{{n}}" for n in range({0})) + "])")
pool = multiprocessing.get_context("spawn").Pool(1)
def timed():
    shared[0] += 1
    started = time.perf_counter()
    assert pool.apply(total) == {0}
    return time.perf_counter() - started
timed()
"""


class Floor(NamedTuple):
    """The peer, paying only to send as much as nbsafe does, and as early. It looks at no global and no setting."""

    name: str
    cell: str
    change: tuple[str, str]  # in the timed cell


SUBMITTING_FLOOR = Floor(
    "the same without nbsafe, but with the working directory and 1,000 more bytes in each task",
    "import os\nPAYLOAD = bytes(1000)\ndef carrying(payload, directory, function, n): return function(n)",
    ("submit(task, n)", "submit(carrying, PAYLOAD, os.getcwd(), task, n)"),
)
QUEUE_FLOOR = Floor(
    "the same without nbsafe, but pickled at `put` and with 550 more bytes in each message",
    """
import pickle
from multiprocessing.reduction import ForkingPickler
PAYLOAD = bytes(550)
class Pickled:
    def __init__(self, obj):
        self.data = bytes(ForkingPickler.dumps(obj)) + PAYLOAD
    def __reduce__(self):
        return pickle.loads, (self.data,)
""",
    ("put(Point(n, 0))", "put(Pickled(Point(n, 0)))"),
)
ROUND_TRIP_FLOOR = Floor(
    "a class in a module, with a reducer that adds 670 bytes",
    """
import copyreg
PAYLOAD = bytes(670)
def restore(payload, x, y): return Point(x, y)
copyreg.pickle(Point, lambda point: (restore, (PAYLOAD, point.x, point.y)))
""",
    ("", ""),
)
CLUSTER_FLOOR = Floor(
    "the same without nbsafe, but hashing the array at each submit and not sending it",
    "import xxhash\ndef hashed(n): return xxhash.xxh3_128_digest(FIELD) and n",
    ("submit(task, n,", "submit(abs, hashed(n),"),
)


def beside(
    folder: Path,
    work: str,
    cell: str,
    timed: str,
    against: str,
    most: float,
    peer: str = "",
    floor: Floor | None = None,
) -> list[dict]:
    """`cell` is portable on one side. On the other it is unmarked, or in a module that gives `peer`."""
    if peer:
        (folder / f"{peer.lower()}_module.py").write_text(cell, encoding="utf-8")
    plain = f"from {peer.lower()}_module import {peer}" if peer else cell
    notebooks = {"ours": [*marked(cell), SECONDS + timed], "theirs": [plain, SECONDS + timed]}
    if floor:
        notebooks["floor"] = [plain, floor.cell, SECONDS + timed.replace(*floor.change)]
    ours, theirs, *least = medians(folder, notebooks, ROUNDS)
    target = f"{1 / most:g} times faster" if most < 1 else f"at most {most:g} times as long"
    rows = [row(work, against, ours, theirs, target if most < 100 else "none: a peer", ours <= most * theirs)]
    return [*rows, row("the row above: its floor", floor.name, ours, *least, "none: a floor", True)] if floor else rows


def sharing(folder: Path) -> dict:
    notebooks = {size: ["%load_ext nbsafe", SECONDS + SHARING.format(size)] for size in (3000, 300)}
    ours, theirs = medians(folder, notebooks)
    work, target = "3,000 globals that share one changing list: time", "about 10 times as much, at most 12"
    return row(work, "300 such globals", ours, theirs, target, ours <= 12 * theirs)


def loops(folder: Path) -> list[dict]:
    forked, queued = "the same without nbsafe, on a forked pool", "5,000 instances of a dataclass through a Queue"
    pickled = "pickle.dumps and loads of one such instance"
    return [
        *beside(folder, "a loop of 3,000 submits", TASK, SUBMITTING, forked, 1.5, floor=SUBMITTING_FLOOR),
        *beside(folder, "3,000 submits of a task that reaches 300 definitions", MANY, SUBMITTING, forked, 4),
        *beside(folder, queued, POINT, QUEUE, "the same without nbsafe", 3, floor=QUEUE_FLOOR),
        *beside(folder, pickled, POINT, ROUND_TRIP, "a class in a module", 10, "Point", ROUND_TRIP_FLOOR),
    ]


def on_dask(folder: Path) -> list[dict]:
    work, cell = "10 Dask submits that read an unchanged 50 MB global", "\ndef task(n): return FIELD[n]"
    return beside(folder, work, cell, CLUSTER, "the same, unmarked", 0.25, floor=CLUSTER_FLOOR)


def sampling(folder: Path) -> list[dict]:
    work = "emcee, 100 steps over a DataFrame of 100,000 rows"
    return beside(folder, work, LIKELIHOOD, SAMPLING, "a real module", 100, "log_probability")


PARTS = {
    **{
        part: partial(unchanged_global, name=name)
        for part, name in zip(("dict", "frame", "forest", "torch", "array"), GLOBALS, strict=True)
    },
    "loops": loops,
    "dask": on_dask,
    "emcee": sampling,
    "sharing": lambda folder: [sharing(folder)],
}
