"""Tables and sizes, as the magics show them."""

from __future__ import annotations

import html
from collections.abc import Sequence

_CELL_STYLE = "text-align: left; vertical-align: top"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5 or unit == "GB":
            break
        size /= 1000
    return f"{size:.3g} {unit}" if size < 999.5 else f"{size:.0f} {unit}"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def table_bundle(headings: Sequence[str], rows: Sequence[Sequence[Sequence[str]]], only_in_text: str) -> dict[str, str]:
    """As text and as HTML. Each entry is a list of items, and a line breaks only between two of them.

    The column `only_in_text` would push the others off a notebook's page.
    """

    def items(entry: Sequence[str]) -> str:
        return ", ".join(f'<span style="white-space: nowrap">{html.escape(each)}</span>' for each in entry) or "-"

    def markup(tag: str, entries: Sequence[Sequence[str]]) -> str:
        shown = (entry for heading, entry in zip(headings, entries, strict=True) if heading != only_in_text)
        return "<tr>" + "".join(f'<{tag} style="{_CELL_STYLE}">{items(entry)}</{tag}>' for entry in shown) + "</tr>"

    head, body = markup("th", [[each] for each in headings]), "".join(markup("td", row) for row in rows)
    # JupyterLab's fixed layout gives every column one width. The classes keep MathJax away from a `$`.
    attributes = 'class="nbsafe-table tex2jax_ignore mathjax_ignore" style="table-layout: auto; margin-left: 0"'
    return {
        "text/plain": table([headings, *([", ".join(entry) or "-" for entry in row] for row in rows)]),
        "text/html": f"<table {attributes}><thead>{head}</thead><tbody>{body}</tbody></table>",
    }
