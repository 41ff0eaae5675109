"""Notebooks timed side by side, each in a kernel of its own."""

import contextlib
import statistics
from pathlib import Path

from tests.kernel import Kernel


def marked(source: str) -> list[str]:
    return ["%load_ext nbsafe", "%%portable" + source]


def side_by_side(folder: Path, notebooks: dict[str, list[str]], rounds: int = 5) -> dict[str, list]:
    """What each notebook's `timed()` gave in each round. They take turns, so that noise falls on all of them."""
    with contextlib.ExitStack() as stack:
        kernels = {name: stack.enter_context(contextlib.closing(Kernel(folder))) for name in notebooks}
        for name, cells in notebooks.items():
            for cell in cells:
                kernels[name].run(cell, timeout=600)
        results = [{name: kernel.value("timed()") for name, kernel in kernels.items()} for _ in range(rounds)]
    return {name: [each[name] for each in results] for name in notebooks}


def medians(folder: Path, notebooks: dict[str, list[str]], rounds: int = 5) -> list[float]:
    return [statistics.median(seconds) for seconds in side_by_side(folder, notebooks, rounds).values()]


def paired(rounds: list) -> tuple[float, float]:
    """Our figure and the peer's. Ours is scaled from the rounds' own ratios, so that the machine's drift cancels."""
    theirs = statistics.median(peer for _, peer in rounds)
    return theirs * statistics.median(ours / peer for ours, peer in rounds), theirs


def row(work: str, against: str, ours: float, theirs: float | None, target: str, met: bool, unit: str = "s") -> dict:
    return {
        "work": work,
        "against": against,
        "ours": ours,
        "theirs": theirs,
        "target": target,
        "met": met,
        "unit": unit,
    }
