"""What it costs to send tasks and the globals that they read, and to load nbsafe."""

import contextlib
import statistics
from pathlib import Path

from benchmarks.timing import marked, medians, row
from tests.kernel import Kernel, run_script

EXECUTOR = """
import functools, multiprocessing, time
from concurrent.futures import ProcessPoolExecutor
executor = ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn"))
"""
TIMED = """
def timed():
    {before}
    start = time.perf_counter()
    results = list({call})
    seconds = time.perf_counter() - start
    assert results == {expected}
    return seconds

timed()
"""
SQUARE = "\ndef square(x):\n    return x * x\n"
SIGNAL = "import time, numpy as np\nSIGNAL = np.arange(12_500_000, dtype=float)"
SAMPLE = "\ndef sample(i):\n    return float(SIGNAL[i])\n"
NEW_VALUE = "SIGNAL[-1] += 1"  # so that each round has to send the array afresh
TINY = EXECUTOR + TIMED.format(
    before="", call="executor.map(square, range(10_000))", expected="[x * x for x in range(10_000)]"
)
LARGE_JOBLIB = "from joblib import Parallel, delayed" + TIMED.format(
    before=NEW_VALUE, call="Parallel(n_jobs=2)(delayed(sample)(i) for i in range(200))", expected="[*range(200)]"
)
LARGE_EXECUTOR = EXECUTOR + TIMED.format(
    before=NEW_VALUE, call="executor.map(TASK, range(50))", expected="[*range(50)]"
)
PORTABLE_TINY = [*marked(SQUARE), TINY]
PORTABLE_LARGE_JOBLIB = [SIGNAL, *marked(SAMPLE), LARGE_JOBLIB]
PORTABLE_LARGE_EXECUTOR = [SIGNAL, *marked(SAMPLE), LARGE_EXECUTOR.replace("TASK", "sample")]


def tiny_tasks(folder: Path) -> dict:
    (folder / "squares.py").write_text(SQUARE, encoding="utf-8")
    ours, theirs = medians(folder, {"ours": PORTABLE_TINY, "module": ["from squares import square", TINY]}, 25)
    work = "10,000 tiny tasks, ProcessPoolExecutor.map"
    return row(work, "the function in a real module", ours, theirs, "at most 1.25 times as long", ours <= 1.25 * theirs)


def large_global_in_joblib(folder: Path) -> dict:
    ours, theirs = medians(folder, {"ours": PORTABLE_LARGE_JOBLIB, "unmarked": [SIGNAL, SAMPLE, LARGE_JOBLIB]}, 9)
    work = "200 joblib tasks that read a 100 MB global"
    return row(work, "the same, unmarked", ours, theirs, "at most 1.2 times as long", ours <= 1.2 * theirs)


def large_global_in_executor(folder: Path) -> dict:
    (folder / "samples.py").write_text("def sample(signal, i):\n    return float(signal[i])\n", encoding="utf-8")
    module = [SIGNAL, "from samples import sample", LARGE_EXECUTOR.replace("TASK", "functools.partial(sample, SIGNAL)")]
    ours, theirs = medians(folder, {"ours": PORTABLE_LARGE_EXECUTOR, "module": module}, 3)
    work = "50 tasks in one ProcessPoolExecutor.map that read a 100 MB global"
    return row(
        work, "a real module, the array bound with partial", ours, theirs, "10 times faster", 10 * ours <= theirs
    )


def load_once(folder: Path, **environment: str) -> list[float]:
    """The seconds for a new kernel, and for a new worker."""
    timer = "import time\nstart = time.perf_counter()\n{}\nprint(time.perf_counter() - start)"
    with contextlib.closing(Kernel(folder, **environment)) as kernel:
        in_kernel = float(kernel.run(timer.format("%load_ext nbsafe")).stdout.split()[-1])
        kernel.portable(SQUARE)
        task = kernel.value("__import__('pickle').dumps(square)")
    worker = "import concurrent.futures.process, pickle\n" + timer.format(f"assert pickle.loads({task!r})(3) == 9")
    return [in_kernel, statistics.median(float(run_script(folder, worker, **environment)) for _ in range(3))]


def loading(folder: Path) -> list[dict]:
    rounds = [load_once(folder, PYTHONDONTWRITEBYTECODE="") for _ in range(6)]
    load, imports = map(statistics.median, zip(*rounds[1:], strict=True))  # the first writes bytecode, as pip would
    return [
        row("%load_ext nbsafe", "", load, None, "100 ms", load <= 0.1),
        row("a worker imports nbsafe and loads its first task", "", imports, None, "30 ms", imports <= 0.03),
    ]


GROWTH = """
import psutil
def memory():
    processes = [psutil.Process(), *psutil.Process().children()]
    return sum(getattr(usage := each.memory_full_info(), "pss", usage.uss) for each in processes)

executor.submit(square, 1).result()
np.ones(400_000_000)  # a virtual machine is many times slower with memory that it has not used lately
before, start = memory(), time.perf_counter()
{work}
print(time.perf_counter() - start, (memory() - before) / 1e6)
"""
DEFINITIONS = """
cell = "".join(f"def f{{n}}(x):\\n    return x + {{n}}\\n" for n in range({0}))
cell += "def total(x):\\n    return sum([" + ", ".join(f"f{{n}}(x)" for n in range({0})) + "])"
get_ipython().run_cell("%%portable\\n" + cell).raise_error()
assert executor.submit(total, 0).result() == sum(range({0}))
"""
DATA = """
SIGNAL = np.ones({0} * 125_000)
assert executor.submit(lambda: SIGNAL.sum()).result() == {0} * 125_000
"""


def grow_once(folder: Path, work: str, **environment: str) -> list[float]:
    """Its seconds and megabytes, in a new kernel."""
    with contextlib.closing(Kernel(folder, **environment)) as kernel:
        for cell in [*marked(SQUARE), "import numpy as np" + EXECUTOR, "executor.submit(np.sum, 1).result()"]:
            kernel.run(cell)
        return [float(word) for word in kernel.portable(GROWTH.format(work=work)).stdout.split()]


def growth(folder: Path, work: str, small: int, name: str) -> list[dict]:
    rounds = [grow_once(folder, work.format(small)) + grow_once(folder, work.format(10 * small)) for _ in range(3)]
    small_time, small_memory, time, memory = map(statistics.median, zip(*rounds, strict=True))
    large, against, target = name.format(10 * small), name.format(small), "about 10 times as much, at most 12"
    return [
        row(f"{large}: time", against, time, small_time, target, time <= 12 * small_time),
        row(f"{large}: memory", against, memory, small_memory, target, memory <= 12 * small_memory, "MB"),
    ]


PARTS = {
    "tiny": lambda folder: [tiny_tasks(folder)],
    "large": lambda folder: [large_global_in_joblib(folder), large_global_in_executor(folder)],
    "loading": loading,
    "definitions": lambda folder: growth(folder, DEFINITIONS, 300, "{:,} definitions"),
    "data": lambda folder: growth(folder, DATA, 100, "a global of {:,} MB"),
}
