"""Random object graphs, built in a kernel. test_random_graphs.py runs this text as cells, split at each `# %%`."""

# %%
import collections
import dataclasses
import datetime
import functools
import multiprocessing
import pickle
import random
import sqlite3
import threading
import types
import weakref
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
from joblib.externals.loky.backend import reduction as loky

from nbsafe.guard.checked_call import CheckedCall
from nbsafe.guard.rules import running
from nbsafe.guard.sources import ShellSources
from nbsafe.guard.walk import walker
from nbsafe.snapshot.route import Route

LOCK = threading.Lock()
Pair = collections.namedtuple("Pair", "left right")


class Plain:
    def __init__(self, item):
        self.item = item

    def get(self):
        return self.item


class Forgetful(Plain):
    def __getstate__(self):
        return {"item": None}


def reads_lock():
    return LOCK


def reads_nothing():
    return 1


@functools.cache
def cached():
    return 1


def closure(item):
    return lambda: item


# %%
# nbsafe: portable
@dataclasses.dataclass
class Record:
    item: object

    def get(self):
        return self.item


class Slotted:
    __slots__ = ("item",)

    def __init__(self, item):
        self.item = item


class PortableError(Exception):
    def __init__(self, item, limit):
        super().__init__(item)


def portable_function():
    return 1


def portable_closure(item):
    return lambda: item


# %%
def object_array(item):
    array = np.empty(1, object)
    array[0] = item
    return array


def ring(item):
    items = [item]
    items.append({"back": items})
    return items


HARMLESS = [1, "a", None, 2.5, len, np.ones(2), np.add, datetime.date.min, int, portable_function, Record, range(3)]
SUSPECT = [
    lambda: LOCK,
    lambda: (n for n in range(2)),
    lambda: sqlite3.connect(":memory:"),
    lambda: weakref.ref(Plain),
    lambda: memoryview(b""),
    lambda: {}.keys(),
    lambda: multiprocessing.get_context("spawn").Lock(),
    lambda: np,
    lambda: Plain,
    lambda: reads_lock,
    lambda: reads_nothing,
    lambda: cached,
]
WRAPPERS = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: {"a": a, 2: b},
    lambda a, b: collections.deque([a, b]),
    lambda a, b: collections.OrderedDict(a=a, b=b),
    lambda a, b: types.SimpleNamespace(a=a, b=b),
    lambda a, b: functools.partial(max, a, key=b),
    lambda a, b: ValueError(a, b),
    lambda a, b: iter([a, b]),
    lambda a, b: {Slotted(a), frozenset([Slotted(b)])},
    lambda a, b: ring(a),
    lambda a, b: object_array(a),
    lambda a, b: Record(a),
    lambda a, b: Record(a).get,
    lambda a, b: PortableError(a, b),
    lambda a, b: portable_closure(a),
]
RARE_WRAPPERS = [
    Pair,
    lambda a, b: Plain(a),
    lambda a, b: Plain(a).get,
    lambda a, b: Forgetful(a),
    lambda a, b: closure(a),
]


def graph(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(SUSPECT)() if rng.random() < 0.15 else rng.choice(HARMLESS)
    wrap = rng.choice(RARE_WRAPPERS if rng.random() < 0.1 else WRAPPERS)
    return wrap(graph(rng, depth - 1), graph(rng, depth - 1))


def guard_warns(obj, pickler):
    route = Route("test", pickler, "spawn", trial=loky.dumps if pickler == "cloudpickle" else ForkingPickler.dumps)
    objects = {"args": (obj,)}
    found = walker.walk(route, objects)
    # A bad global of portable code fails only when the task uses it, and these graphs are loaded but not run.
    found.obstacles = [obstacle for obstacle in found.obstacles if not obstacle.visit.in_global]
    return bool(running.failures(CheckedCall(route, ShellSources.here().sources, [], objects, found)))


def worker_fails(worker, obj, pickler):
    try:
        data = bytes(loky.dumps(obj) if pickler == "cloudpickle" else ForkingPickler.dumps(obj))
    except Exception:
        return True
    # As bytes, so that a failure to load is the task's own error and the worker lives on.
    return worker.submit(exec, "loads(data)", {"loads": pickle.loads, "data": data}).exception() is not None


def verdicts(pickler, seeds):
    """For each seed: whether the guard warns, and whether a spawned worker really fails to load the graph."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as worker:
        graphs = {seed: graph(random.Random(seed), depth=1 + seed % 4) for seed in seeds}
        return {seed: (guard_warns(obj, pickler), worker_fails(worker, obj, pickler)) for seed, obj in graphs.items()}
