"""Times whole jobs with nbsafe and without it: `python -m benchmarks.run [JOB ...]`.

Each file in `jobs/` is a notebook of two cells, with a header:

    # What the job does, for the table.
    # peer: unmarked            the same notebook without nbsafe; or `module`, with the first cell as a real module
    # needs: joblib numpy       it is skipped without these
    # %% portable
    ...                         definitions and data; it runs again before each round, so no round has a head start
    # %%
    def job(): ...              what is timed; it returns numbers, which must equal the peer's
    def prepare(): ...          optional, and not timed; it runs before each round

The two notebooks take turns, each in a kernel of its own. `SCALE` is defined in both, and multiplies the job's size.
"""

import argparse
import compileall
import contextlib
import importlib.util
import json
import re
import statistics
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.kernel import Kernel

HERE = Path(__file__).parent
RESULTS = HERE / "results.json"
PAGE = HERE.parent / "docs" / "performance.md"
CHART = HERE.parent / "docs" / "images" / "performance.png"
PEERS = {"unmarked": "unmarked", "module": "a module"}

ONE_ROUND = """
import gc as _gc, json as _json, time as _time, numpy as _numpy
globals().get("prepare", list)()
_gc.collect()
_started = _time.perf_counter()
_result = job()
_seconds = _time.perf_counter() - _started
print(_json.dumps([_seconds, _numpy.asarray(_result, float).ravel().tolist()]))
"""


class Job(NamedTuple):
    name: str
    title: str
    peer: str
    needs: list[str]
    definitions: str
    work: str


def read_job(path: Path) -> Job:
    header, definitions, work = re.split(r"^# %%.*\n", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
    title, *lines = (line.removeprefix("# ") for line in header.splitlines())
    fields = dict(line.split(": ") for line in lines)
    return Job(path.stem, title, fields["peer"], fields.get("needs", "").split(), definitions, work)


def measure(job: Job, rounds: int, scale: float) -> dict:
    """Return the median seconds of both notebooks, and the megabytes that each kernel ends with."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        sizing = f"SCALE = {scale}\n"
        Path(folder, "by_hand.py").write_text(sizing + job.definitions, encoding="utf-8")
        first_cells = {
            "nbsafe": "%%portable\n" + job.definitions,
            "peer": "from by_hand import *" if job.peer == "module" else job.definitions,
        }
        kernels = {side: stack.enter_context(contextlib.closing(Kernel(Path(folder)))) for side in first_cells}
        kernels["nbsafe"].run("%load_ext nbsafe")
        seconds = {side: [] for side in kernels}
        for number in range(rounds):
            results = {}
            for side, kernel in kernels.items():
                for cell in [sizing, first_cells[side], *([job.work] if number == 0 else [])]:
                    kernel.run(cell, timeout=600)
                taken, results[side] = json.loads(kernel.run(ONE_ROUND, timeout=1200).stdout.splitlines()[-1])
                seconds[side].append(taken)
            assert results["peer"], f"{job.name} has no result to check"
            np.testing.assert_allclose(results["nbsafe"], results["peer"], rtol=1e-9, err_msg=job.name)
        return {
            "seconds": {side: round(statistics.median(each), 4) for side, each in seconds.items()},
            "megabytes": {side: kernel.process.memory_info().rss // 10**6 for side, kernel in kernels.items()},
        }


def ratio_of(result: dict) -> float:
    return result["seconds"]["nbsafe"] / result["seconds"]["peer"]


def table_row(job: Job, result: dict) -> str:
    times = [f"{each:.3g} s" if each >= 1 else f"{each * 1000:.0f} ms" for each in result["seconds"].values()]
    ratio = ratio_of(result)
    cells = [f"`{job.name}`", job.title, PEERS[job.peer], *times, f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.3f}"]
    return f"| {' | '.join(cells)} |"


def write_page(jobs: dict[str, Job], results: dict[str, dict]) -> None:
    """Replace the rows of the page's table, and draw its chart."""
    from matplotlib.figure import Figure

    names = sorted(results, key=lambda name: ratio_of(results[name]))
    rows = "".join(table_row(jobs[name], results[name]) + "\n" for name in names)
    page = re.sub(r"(?m)^(\| ---.*\n)(\|.*\n)*", lambda found: found[1] + rows, PAGE.read_text("utf-8"), count=1)
    PAGE.write_text(page, encoding="utf-8")

    ratios = np.array([ratio_of(results[name]) for name in names])
    figure = Figure(figsize=(10, 0.4 * len(names) + 1), layout="constrained")
    axes = figure.subplots()
    labels = [textwrap.fill(jobs[name].title.replace("`", ""), 62) for name in names]
    bars = axes.barh(labels, ratios - 1, left=1, color=np.where(ratios < 1, "#1565c0", "#ef6c00"))
    axes.bar_label(bars, [f"{ratio:.2g}" if ratio < 1 else f"{ratio:.2f}" for ratio in ratios], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(*ratios, 1) / 2, max(*ratios, 1) * 2), ylim=(len(names) - 0.5, -0.5))
    axes.set_xlabel("time with nbsafe / time without; left of the line is faster")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(axis="y", labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(CHART, dpi=110)


def main() -> None:
    jobs = {path.stem: read_job(path) for path in sorted((HERE / "jobs").glob("*.py"))}
    parser = argparse.ArgumentParser(description="Time whole jobs with nbsafe and without it.")
    parser.add_argument("names", nargs="*", metavar="JOB", help=f"all by default: {', '.join(jobs)}")
    parser.add_argument("--rounds", type=int, default=3, help="the median of this many is shown")
    parser.add_argument("--scale", type=float, default=1, help="multiply each job's size")
    parser.add_argument("--write", action="store_true", help="update these jobs in docs/performance.md and its chart")
    options = parser.parse_args()
    if unknown := set(options.names) - jobs.keys():
        parser.error(f"there is no job {unknown.pop()!r}")
    if options.rounds < 1 or options.scale <= 0 or (options.write and options.scale != 1):
        parser.error("--rounds and --scale must be positive, and the page is for --scale 1")

    # As pip does. Under PYTHONDONTWRITEBYTECODE, every worker would otherwise compile a checkout's source again.
    compileall.compile_dir(HERE.parent / "nbsafe", quiet=1)
    stored = json.loads(RESULTS.read_text(encoding="utf-8")) if RESULTS.exists() else {}
    for job in map(jobs.get, options.names or jobs):
        if missing := [name for name in job.needs if importlib.util.find_spec(name) is None]:
            print(f"{job.name} is skipped, as it needs {' and '.join(missing)}", file=sys.stderr)
            continue
        result = stored[job.name] = measure(job, options.rounds, options.scale)
        print(table_row(job, result), "kernel: {nbsafe} MB against {peer}".format(**result["megabytes"]), flush=True)
        if options.write:
            stored = {name: stored[name] for name in jobs if name in stored}
            RESULTS.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")
            write_page(jobs, stored)


if __name__ == "__main__":
    main()
