"""Random notebooks whose tasks write to globals. Wherever the unmarked notebook is right, the marked one agrees.

What is right comes from a model that runs the same source in plain dicts. Under joblib and Dask each task starts from a
copy of the kernel's values. In a pool the worker keeps its own, until the kernel changes or resets that global.
"""

import copy
import random

import pytest

from tests.kernel import kernels_in
from tests.workers import require

SEEDS = [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(3, 25))]
STEPS = 10
HELPERS, TASKS = 3, 3

IMPORTS = "import time, types, numpy"
VALUES = {
    "count": "1",
    "items": "[1, 2]",
    "config": "{'rate': 1, 'nested': {'depth': 2}}",
    "weights": "numpy.ones(20_000, int)",
    "model": "types.SimpleNamespace(bias=3)",
}
READS = ["count", "sum(items)", "config['rate']", "config['nested']['depth']", "int(weights[-1])", "model.bias"]
TASK_WRITES = [
    "count += x",
    "count = x",
    "items.append(x)",
    "items = [x]",
    "config.update(rate=x)",
    "config['nested']['depth'] += x",
    "weights[-1] += x",
    "model.bias += x",
]
# By global: changes in place, some of which leave it as it was and so are only resets.
KERNEL_CHANGES = {
    "items": ["items.append(7)", "items[:] = [1, 2]"],
    "config": ["config['rate'] = 1", "config['nested']['depth'] += 1"],
    "weights": ["weights[:] = 1", "weights[-1] += 1"],
    "model": ["model.bias = 3", "model.bias += 1"],
}
# An initializer's statement, and the name that it binds.
INITIALIZERS = [("pass", None), ("count = 50", "count"), ("items = [40]", "items"), ("config['rate'] = 30", None)]

# Each has a cell that makes the workers, and one for each notebook that defines `run(task, xs)`.
LIBRARIES = {
    "joblib": (
        "from joblib import Parallel, delayed",
        "def run(task, xs): return Parallel(n_jobs=2, batch_size=1)(delayed(task)(x) for x in xs)",
    ),
    "distributed": (
        "import distributed\n"
        "client = distributed.Client(n_workers=1, threads_per_worker=2, host='127.0.0.1', dashboard_address=None)",
        "def run(task, xs): return client.gather(client.map(task, xs, pure=False))",
    ),
    "fork": (
        "import multiprocessing\npool = None",
        "pool and pool.terminate()\npool = multiprocessing.get_context('fork').Pool(1, prepare)\n"
        "def run(task, xs): return pool.map(task, xs)",
    ),
}


def function(rng, name, helpers):
    """It writes, waits so that tasks on threads overlap, calls some helpers, and returns what it then sees."""
    default = ", seen=[]" if rng.random() < 0.3 else ""
    lines = ["global count, items", *rng.sample(TASK_WRITES, rng.randrange(3)), "time.sleep(0.005)"]
    lines += ["seen.append(x)"] if default else []
    terms = [f"{helper}(x)" for helper in helpers if rng.random() < 0.5]
    terms += [*rng.sample(READS, 3), *(["len(seen)"] if default else [])]
    body = "".join(f"\n    {line}" for line in [*lines, f"return [{', '.join(terms)}]"])
    return f"def {name}(x{default}):{body}"


class Model:
    """The kernel and its workers, as dicts."""

    def __init__(self, definitions, *, writes_last, bound_by_initializer):
        self._definitions, self._bound_by_initializer = definitions, bound_by_initializer
        self._kernel, self._worker = {}, None
        exec(IMPORTS + "".join(f"\n{name} = {value}" for name, value in VALUES.items()), self._kernel)
        if writes_last:
            self._worker = self._copy_of_kernel()
            self._worker["prepare"]()

    def _copy_of_kernel(self):
        names = copy.deepcopy({name: self._kernel[name] for name in VALUES})
        exec("\n".join([IMPORTS, *self._definitions]), names)
        return names

    def change(self, name, statement):
        exec(statement, self._kernel)
        if name == self._bound_by_initializer:
            if not statement.startswith(f"{name} = "):
                return
            self._bound_by_initializer = None
        if self._worker is not None:
            self._worker[name] = copy.deepcopy(self._kernel[name])

    def run(self, task, xs):
        return [(self._worker or self._copy_of_kernel())[task](x) for x in xs]


@pytest.fixture(scope="module", params=LIBRARIES)
def kernels(request, tmp_path_factory):
    """A library's name, a kernel with nbsafe, and one without."""
    require(request.param)
    with kernels_in(tmp_path_factory.mktemp(request.param)) as start:
        pair = start(), start(load=False)
        for kernel in pair:
            kernel.run(f"{IMPORTS}\n{LIBRARIES[request.param][0]}")
        yield request.param, *pair


@pytest.mark.parametrize("seed", SEEDS)
def test_marking_changes_no_right_result(kernels, seed):
    library, marked, unmarked = kernels
    rng, story = random.Random(f"{library} {seed}"), []

    def in_both(cell, *, is_portable=False):
        story.append("%%portable\n" * is_portable + cell)
        marked.run(story[-1])
        unmarked.run(cell)

    helpers = [f"helper{number}" for number in range(HELPERS)]
    tasks = [f"task{number}" for number in range(TASKS)]
    statement, bound = rng.choice(INITIALIZERS) if library == "fork" else ("pass", None)
    definitions = {name: function(rng, name, helpers[:number]) for number, name in enumerate([*helpers, *tasks])}
    definitions["prepare"] = f"def prepare():\n    global count, items\n    {statement}"
    model = Model(definitions.values(), writes_last=library == "fork", bound_by_initializer=bound)
    in_both("\n".join(f"{name} = {value}" for name, value in VALUES.items()))
    for name, source in definitions.items():
        # A pool sends an unmarked task by its name, and nbsafe adds nothing to that.
        in_both(source, is_portable=(library == "fork" and name in tasks) or rng.random() < 0.6)
    in_both(LIBRARIES[library][1])

    right_unmarked = 0
    for step in range(STEPS):
        if step > 2 and rng.random() < 0.6:
            name = rng.choice(list(VALUES))
            statement = rng.choice([f"{name} = {VALUES[name]}", *KERNEL_CHANGES.get(name, [])])
            model.change(name, statement)
            in_both(statement)
        task, xs = rng.choice(tasks), [rng.randrange(1, 9) for _ in range(4)]
        story.append(call := f"run({task}, {xs})")
        expected = model.run(task, xs)
        right_unmarked += unmarked.value(call) == expected
        assert marked.value(call) == expected, "\n\n".join(story)
    # An unmarked forked worker falls behind at the kernel's first change. Otherwise the model is the unmarked notebook.
    assert right_unmarked >= (3 if library == "fork" else STEPS)
