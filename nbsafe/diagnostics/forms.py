"""Writes a diagnostic as one output with three forms: text, HTML without scripts, and JSON for JupyterLab's extension.

Names and lines of source come from the user, so each form escapes them.
"""

from __future__ import annotations

import html
from dataclasses import asdict
from typing import Any

from nbsafe.diagnostics.catalogue import CODES
from nbsafe.diagnostics.model import Diagnostic
from nbsafe.diagnostics.wording import printable, prose_and_code

MIME_TYPE = "application/vnd.nbsafe.diagnostic+json"
FORMAT = 1

# Text keeps the page's own colour and the tints are translucent, so one style suits light and dark themes.
_ACCENTS = {"error": "220, 60, 60", "warning": "225, 150, 20", "note": "60, 135, 220"}
_CODE_STYLE = "color: inherit; background: rgba(128, 128, 128, 0.16); font-family: monospace"


def as_bundle(diagnostic: Diagnostic) -> dict[str, Any]:
    """The three forms by MIME type, as IPython's `display_pub.publish` takes them. A front end shows one."""
    return {"text/plain": str(diagnostic), "text/html": as_html(diagnostic), MIME_TYPE: as_json(diagnostic)}


def as_html(diagnostic: Diagnostic) -> str:
    """The form for a front end that lacks the extension. Its styles are inline, so it needs no style sheet."""
    accent = _ACCENTS[diagnostic.severity]
    parts = [f"<div><strong>{diagnostic.severity}[{diagnostic.code}]: {_prose(diagnostic.message)}</strong></div>"]
    if location := diagnostic.location:
        before, marked, after = map(_escape, location.split_line())
        parts += [
            f"<div>{location}</div>",
            _block(f'{before}<u style="background: rgba({accent}, 0.3)">{marked}</u>{after}'),
        ]
    for label, text in diagnostic.remarks():
        parts.append(f"<div><strong>{label}:</strong> {_code(text) if label == 'path' else _prose(text)}</div>")
    pieces = prose_and_code(diagnostic.help)
    advice = [_block("\n".join(map(_escape, lines))) if is_code else _prose(lines[0]) for is_code, lines in pieces]
    parts.append(f"<div><strong>help:</strong> {''.join(advice)}</div>")
    style = f"border-left: 4px solid rgb({accent}); background: rgba({accent}, 0.1); padding: 6px 10px"
    # The two `ignore` classes stop MathJax 2 and 3 from reading a `$` in the user's source as mathematics.
    classes = "nbsafe-diagnostic tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="{style}; line-height: 1.5; text-align: left">{"".join(parts)}</div>'


def as_json(diagnostic: Diagnostic) -> dict[str, Any]:
    """The form that `labextension/src/diagnostic.ts` reads. It is saved in notebooks, with `FORMAT` as its version."""
    return {
        "format": FORMAT,
        "id": diagnostic.id,
        "severity": diagnostic.severity,
        "code": diagnostic.code,
        "message": printable(diagnostic.message),
        "path": printable(diagnostic.path),
        "notes": [printable(note) for note in diagnostic.notes],
        "help": "\n".join(map(printable, diagnostic.help.expandtabs(4).split("\n"))),
        "explanation": CODES[diagnostic.code],
        "text": str(diagnostic),
        "location": asdict(diagnostic.location) if diagnostic.location else None,
        "defined_in": [asdict(place) for place in diagnostic.defined_in],
        "fix": asdict(diagnostic.fix) if diagnostic.fix else None,
    }


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _block(content: str) -> str:
    return f'<pre style="{_CODE_STYLE}; margin: 4px 0; padding: 4px 8px; white-space: pre-wrap">{content}</pre>'


def _code(text: str) -> str:
    return f'<code style="{_CODE_STYLE}">{_escape(text)}</code>'


def _prose(text: str) -> str:
    """Text in which backticks mark code."""
    return "".join(_code(piece) if index % 2 else _escape(piece) for index, piece in enumerate(text.split("`")))
