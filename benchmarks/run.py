"""Runs the benchmarks and prints a table for each group: `python -m benchmarks.run [GROUP or GROUP.PART ...]`"""

import argparse
import importlib
import json
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from pathlib import Path

GROUPS = ("compiling", "sending", "calling", "tasks", "guarding")
CHARTED = ("compiling", "sending", "calling")
HEADING = "| Work | Against | nbsafe | Peer | Ratio | Target | Met |\n" + "| --- " * 7 + "|"


def amount(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    if unit == "s" and value < 1:
        value, unit = value * 1000, "ms"
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def table_line(row: dict) -> str:
    unit = row.get("unit", "s")
    ratio = f"{row['ours'] / row['theirs']:.3g}" if row["theirs"] else ""
    cells = [row["work"], row["against"], amount(row["ours"], unit), amount(row["theirs"], unit), ratio, row["target"]]
    return "| " + " | ".join([*cells, "yes" if row["met"] else "**no**"]) + " |"


def draw(rows: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.55 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    for offset, key, label, colour in ((-0.2, "ours", "nbsafe", "#1565c0"), (0.2, "theirs", "the peer", "#b0b0b0")):
        bars = axes.barh([index + offset for index in range(len(rows))], [row[key] for row in rows], 0.38, color=colour)
        texts = [amount(row[key], "s") + ("" if key == "ours" else f": {row['against']}") for row in rows]
        axes.bar_label(bars, texts, padding=3, fontsize=8)
        bars.set_label(label)
    axes.set_yticks(range(len(rows)), [textwrap.fill(row["work"], 36) for row in rows], fontsize=9)
    times = [row[key] for row in rows for key in ("ours", "theirs")]
    axes.set(
        xscale="log", xlabel="seconds, on a log scale; shorter is better", xlim=(min(times) / 2, 200_000 * max(times))
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def parts_of(group: str) -> dict[str, Callable[[Path], list[dict]]]:
    return {f"{group}.{name}": part for name, part in importlib.import_module(f"benchmarks.{group}").PARTS.items()}


def run_part(name: str, part: Callable[[Path], list[dict]], saved: Path | None) -> list[dict]:
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        rows = part(Path(folder))
    if saved:
        saved.mkdir(parents=True, exist_ok=True)
        (saved / f"{name}.json").write_text(json.dumps(rows, indent=1), encoding="utf-8")
    print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
    return rows


def read_part(name: str, saved: Path) -> list[dict]:
    if not (file := saved / f"{name}.json").exists():
        print(f"{name} has no figures in {saved}", file=sys.stderr, flush=True)
        return []
    return json.loads(file.read_text(encoding="utf-8"))


def main() -> int:
    parts = {name: part for group in GROUPS for name, part in parts_of(group).items()}
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The parts are {', '.join(parts)}.")
    parser.add_argument("names", nargs="*", help=f"groups ({', '.join(GROUPS)}) or their parts; all by default")
    storage = parser.add_mutually_exclusive_group()
    storage.add_argument("--save", type=Path, metavar="FOLDER", help="keep each part's figures there, once it ends")
    storage.add_argument("--load", type=Path, metavar="FOLDER", help="measure nothing, and show the figures kept there")
    parser.add_argument("--chart", type=Path, help="also draw the comparisons with a peer, as a PNG file")
    options = parser.parse_args()
    if unknown := set(options.names) - {*GROUPS, *parts}:
        parser.error(f"there is no group or part {unknown.pop()!r}")
    wanted, rows = options.names or GROUPS, []
    for name, part in parts.items():
        group = name.partition(".")[0]
        if name in wanted or group in wanted:
            found = read_part(name, options.load) if options.load else run_part(name, part, options.save)
            if found and not (rows and rows[-1]["group"] == group):
                print(f"\n## {group}\n\n{HEADING}")
            for row in found:
                print(table_line(row), flush=True)
                rows.append({**row, "group": group})
    charted = [row for row in rows if row["theirs"] and row["group"] in CHARTED and ":" not in row["work"]]
    if options.chart and not charted:
        parser.error("none of these rows goes in the chart")
    if options.chart:
        draw(charted, options.chart)
    return 0 if rows and all(row["met"] for row in rows) else 1


if __name__ == "__main__":
    raise SystemExit(main())
