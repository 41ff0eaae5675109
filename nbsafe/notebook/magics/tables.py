"""Tables and sizes, as the magics show them."""

from __future__ import annotations

import html
from collections.abc import Sequence

_ENTRY_STYLE = "text-align: left; vertical-align: top"
# JupyterLab's fixed layout would give every column one width. The classes keep MathJax away from a `$`.
_TABLE_ATTRIBUTES = 'class="nbsafe-table tex2jax_ignore mathjax_ignore" style="table-layout: auto; margin-left: 0"'


def size_text(size: float) -> str:
    """A number of bytes to three figures, as in "2.5 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5 or unit == "GB":
            break
        size /= 1000
    return f"{size:.3g} {unit}" if size < 999.5 else f"{size:.0f} {unit}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Plain text, with the columns lined up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def table_bundle(rows: Sequence[Sequence[str]]) -> dict[str, str]:
    """One output that has the table both as text and as HTML. Its first row holds the headings."""
    rows = [[entry or "-" for entry in row] for row in rows]
    head, body = _html_row("th", rows[0]), "".join(_html_row("td", row) for row in rows[1:])
    markup = f"<table {_TABLE_ATTRIBUTES}><thead>{head}</thead><tbody>{body}</tbody></table>"
    return {"text/plain": table(rows), "text/html": markup}


def _html_row(tag: str, row: Sequence[str]) -> str:
    return "<tr>" + "".join(f'<{tag} style="{_ENTRY_STYLE}">{_unbroken(entry)}</{tag}>' for entry in row) + "</tr>"


def _unbroken(entry: str) -> str:
    """HTML in which a line breaks only after a comma, so that a name stays beside its size."""
    return ", ".join(f'<span style="white-space: nowrap">{html.escape(item)}</span>' for item in entry.split(", "))
