"""Times this checkout side by side with an earlier commit: `python -m benchmarks.compare REVISION [NAME ...]`"""

import argparse
import compileall
import contextlib
import io
import statistics
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import compiling, guarding, sending, tasks
from benchmarks.run import amount
from benchmarks.timing import paired
from tests.kernel import Kernel, run_script

ROOT = Path(__file__).parents[1]
# Given a folder and a kernel's environment: something to call for each round's figures.
Rounds = Callable[..., contextlib.AbstractContextManager[Callable[[], list[float]]]]


@contextlib.contextmanager
def warm(cells: list[str], timed: str, folder: Path, **environment: str) -> Iterator[Callable[[], list[float]]]:
    with contextlib.closing(Kernel(folder, **environment)) as kernel:
        for cell in cells:
            kernel.run(cell, timeout=600)
        yield lambda: [kernel.value(timed)]


def notebook(cells: list[str], timed: str = "timed()") -> Rounds:
    return partial(warm, cells, timed)


def cold(once: Callable[..., list[float]], *args: object) -> Rounds:
    return lambda folder, **environment: contextlib.nullcontext(partial(once, folder, *args, **environment))


def cells(folder: Path, **environment: str) -> list[float]:
    scripts = [guarding.CELLS.format(first="%load_ext nbsafe", cell=cell) for cell in guarding.KINDS_OF_CELL.values()]
    return [float(run_script(folder, script, **environment).split()[-1]) for script in scripts]


def guarded(name: str) -> Rounds:
    return notebook(["%load_ext nbsafe", guarding.tasks_cell(name)], "with_new_workers()")


def portable(name: str) -> Rounds:
    return notebook(tasks.cells_for(name))


# By name: what each figure is, how to get them, and how many rounds one pair of kernels runs.
WORK: dict[str, tuple[list[str], Rounds, int]] = {
    "pipeline": (["a numba pipeline in new workers"], notebook(compiling.PORTABLE_PIPELINE, "timed()[0]"), 7),
    "gufunc": (["a gufunc as the task"], notebook(compiling.PORTABLE_GUFUNC), 40),
    "tiny": (["tiny tasks, `ProcessPoolExecutor.map`"], notebook(sending.PORTABLE_TINY), 5),
    "large_joblib": (["a 100 MB global, joblib"], notebook(sending.PORTABLE_LARGE_JOBLIB), 15),
    "large_executor": (["a 100 MB global, `ProcessPoolExecutor`"], notebook(sending.PORTABLE_LARGE_EXECUTOR), 15),
    "loading": (["`%load_ext nbsafe`", "a worker's first task"], cold(sending.load_once), 3),
    "definitions": (
        ["3,000 definitions: time", "3,000 definitions: memory"],
        cold(sending.grow_once, sending.DEFINITIONS.format(3000)),
        1,
    ),
    "data": (
        ["a global of 1,000 MB: time", "a global of 1,000 MB: memory"],
        cold(sending.grow_once, sending.DATA.format(1000)),
        1,
    ),
    "cells": ([*guarding.KINDS_OF_CELL], cold(cells), 2),
    **{f"guard_{part}": ([f"the guard, {name}"], guarded(name), 4) for part, name in guarding.NAMES.items()},
    **{f"tasks_{part}": ([f"settings and output, {name}"], portable(name), 8) for part, name in tasks.NAMES.items()},
}


def run_pair(rounds: Rounds, count: int, trees: list[Path]) -> list[list[list[float]]]:
    """For each round, each tree's figures. The trees take turns to go first."""
    with contextlib.ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in trees]
        sides = [
            stack.enter_context(rounds(folder, PYTHONPATH=str(tree), PYTHONDONTWRITEBYTECODE=""))
            for folder, tree in zip(folders, trees, strict=True)
        ]
        return [[side() for side in sides[::step]][::step] for step in ([1, -1] * count)[:count]]


def compare(name: str, earlier: Path, pairs: int) -> Iterator[str]:
    labels, rounds, count = WORK[name]
    steps = ([1, -1] * pairs)[:pairs]
    runs = [[figures[::step] for figures in run_pair(rounds, count, [ROOT, earlier][::step])] for step in steps]
    for index, label in enumerate(labels):
        by_pair = [paired([(ours[index], theirs[index]) for ours, theirs in run]) for run in runs]
        ours, theirs = paired(by_pair)
        ratios, unit = sorted(ours / theirs for ours, theirs in by_pair), "MB" if "memory" in label else "s"
        low, _, high = statistics.quantiles(ratios, method="inclusive")
        row = [label, amount(ours, unit), amount(theirs, unit), f"{ours / theirs:.2f}", f"{low:.2f} to {high:.2f}"]
        yield "| " + " | ".join(row) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", help="as git names it; what it depends on must be installed")
    parser.add_argument("names", nargs="*", help=f"of {', '.join(WORK)}; all by default")
    parser.add_argument("--pairs", type=int, default=6, help="of kernels, as two that are alike can differ by a tenth")
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - {*WORK}:
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    if options.pairs < 2:
        parser.error("--pairs must be 2 or more")
    archive = subprocess.run(
        ["git", "archive", "--format=zip", options.revision, "nbsafe"], cwd=ROOT, stdout=subprocess.PIPE, check=False
    )
    if archive.returncode:
        sys.exit(archive.returncode)
    with tempfile.TemporaryDirectory() as earlier:
        zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(earlier)
        for tree in (ROOT, Path(earlier)):
            compileall.compile_dir(tree / "nbsafe", quiet=1)  # as an install does
            with tempfile.TemporaryDirectory() as folder:
                found = run_script(Path(folder), "import nbsafe; print(nbsafe.__file__)", PYTHONPATH=str(tree))
            assert Path(found).parent.samefile(tree / "nbsafe"), f"{found} hides {tree}"
        print(f"| Work | Now | {options.revision} | Ratio | Middle half of the pairs |\n" + "| --- " * 5 + "|")
        for name in options.names or WORK:
            for line in compare(name, Path(earlier), options.pairs):
                print(line, flush=True)


if __name__ == "__main__":
    main()
