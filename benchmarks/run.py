"""Runs the benchmarks and prints a table: `python -m benchmarks.run [GROUP ...] [--chart FILE]`"""

import argparse
import importlib
import tempfile
import textwrap
from pathlib import Path

GROUPS = ("compiling", "sending", "calling", "tasks", "guarding")
CHARTED = ("compiling", "sending", "calling")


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
    return "| " + " | ".join([*cells, "yes" if row["met"] else "NO"]) + " |"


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
        xscale="log", xlabel="seconds, on a log scale; shorter is better", xlim=(min(times) / 2, 30_000 * max(times))
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; all of them by default")
    parser.add_argument("--chart", type=Path, help="also draw the comparisons with a peer, as a PNG file")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()!r}")
    print("| Work | Against | nbsafe | Peer | Ratio | Target | Met |\n" + "| --- " * 7 + "|", flush=True)
    rows = []
    for group in options.groups or GROUPS:
        with tempfile.TemporaryDirectory() as folder:
            measured = importlib.import_module(f"benchmarks.{group}").measure(Path(folder))
        print(*map(table_line, measured), sep="\n", flush=True)
        rows += [{**row, "group": group} for row in measured]
    if options.chart:
        draw(
            [row for row in rows if row["theirs"] and row["group"] in CHARTED and ":" not in row["work"]],
            options.chart,
        )
    return 0 if all(row["met"] for row in rows) else 1


if __name__ == "__main__":
    raise SystemExit(main())
