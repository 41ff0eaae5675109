"""A diagnostic as one output: its text, script-free HTML, and JSON for the JupyterLab extension."""

from __future__ import annotations

import html
from dataclasses import asdict
from typing import Any

from nbsafe.diagnostics.catalogue import CODES
from nbsafe.diagnostics.model import Diagnostic
from nbsafe.diagnostics.wording import printable

MIME_TYPE = "application/vnd.nbsafe.diagnostic+json"
FORMAT = 1

# Text keeps the page's own colour and the tints are translucent, so one style suits light and dark themes.
_ACCENTS = {"error": "220, 60, 60", "warning": "225, 150, 20", "note": "60, 135, 220"}
_CODE_STYLE = "color: inherit; background: rgba(128, 128, 128, 0.16); font-family: monospace"


def as_bundle(diagnostic: Diagnostic) -> dict[str, Any]:
    return {"text/plain": str(diagnostic), "text/html": as_html(diagnostic), MIME_TYPE: as_json(diagnostic)}


def as_html(diagnostic: Diagnostic) -> str:
    accent = _ACCENTS[diagnostic.severity]
    parts = [f"<div><strong>{diagnostic.severity}[{diagnostic.code}]: {_prose(diagnostic.message)}</strong></div>"]
    if location := diagnostic.location:
        before, marked, after = map(_escape, location.split_line())
        parts += [
            f"<div>{location}</div>",
            f'<pre style="{_CODE_STYLE}; margin: 4px 0; padding: 4px 8px; white-space: pre-wrap">{before}'
            f'<u style="background: rgba({accent}, 0.3)">{marked}</u>{after}</pre>',
        ]
    for label, text in diagnostic.remarks():
        parts.append(f"<div><strong>{label}:</strong> {_code(text) if label == 'path' else _prose(text)}</div>")
    style = f"border-left: 4px solid rgb({accent}); background: rgba({accent}, 0.1); padding: 6px 10px"
    # The two `ignore` classes stop MathJax 2 and 3 from reading a `$` in the user's source as mathematics.
    classes = "nbsafe-diagnostic tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="{style}; line-height: 1.5; text-align: left">{"".join(parts)}</div>'


def as_json(diagnostic: Diagnostic) -> dict[str, Any]:
    fix = diagnostic.fix
    return {
        "format": FORMAT,
        "id": diagnostic.id,
        "severity": diagnostic.severity,
        "code": diagnostic.code,
        "message": printable(diagnostic.message),
        "path": printable(diagnostic.path),
        "notes": [printable(note) for note in diagnostic.notes],
        "help": printable(diagnostic.help),
        "explanation": CODES[diagnostic.code].explanation,
        "text": str(diagnostic),
        "location": asdict(diagnostic.location) if diagnostic.location else None,
        "defined_in": [asdict(place) for place in diagnostic.defined_in],
        "fix": fix
        and {
            "mark": [asdict(cell) for cell in fix.mark],
            "rerun": asdict(fix.rerun) if fix.rerun else None,
            "remake": list(fix.remake),
            "add": list(fix.add),
            "new_pool": fix.new_pool,
        },
    }


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _code(text: str) -> str:
    return f'<code style="{_CODE_STYLE}">{_escape(text)}</code>'


def _prose(text: str) -> str:
    return "".join(_code(piece) if index % 2 else _escape(piece) for index, piece in enumerate(text.split("`")))
