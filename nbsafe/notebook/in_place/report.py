"""What the user is told about a plan, or about why there can be none."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

from nbsafe.definitions.parts import is_code
from nbsafe.definitions.source import statements
from nbsafe.diagnostics.location import cell_label
from nbsafe.diagnostics.wording import listed, quoted
from nbsafe.notebook.in_place.contents import contents
from nbsafe.notebook.in_place.plan import Refusal
from nbsafe.notebook.in_place.timeline import Step, Timeline

_OBJECTS_SEARCHED = 10_000  # in each variable; the search only makes a message more complete


def refusal_text(refusal: Refusal, timeline: Timeline, variables: Mapping[str, object]) -> str:
    step, made = refusal.step, refusal.made
    name = statements.name_of(step.node)
    holders = [
        other for other, value in variables.items() if other != name and made is not None and _holds(value, made)
    ]
    cell = step.source.cell
    bound = (each for other in timeline.steps if other.source.cell is cell for each in sorted(other.binds))
    data = [each for each in dict.fromkeys(bound) if each != name and not is_code(variables.get(each, len))]
    lines = [
        f"Nothing was changed: {f'`{name}`' if name else 'a registration'} cannot be made portable where it stands.",
        f"Its statement in {step.place} {refusal.reason}.",
        "To go on, run that statement again, alone, in a `%%portable` cell."
        + (f" That replaces `{name}`" if name else "")
        + (f", and {quoted(holders)} would still hold the old one." if name and holders else "." if name else ""),
    ]
    if data:
        lines.append(f"Running all of {cell_label(cell.count)} again would also replace {quoted(data)}.")
    return "\n".join(lines)


def how_to_keep(steps: Iterable[Step]) -> list[str]:
    """Which cells to mark, so that the next kernel needs no fix."""
    sources = {step.source.cell: step.source for step in sorted(steps, key=lambda step: step.index)}
    if not sources:
        return []
    labels = listed(list(dict.fromkeys(cell_label(cell.count) for cell in sources)))
    them = "it" if len(sources) == 1 else "them"
    lines = [f"To keep this after a restart, put `%%portable` at the top of {labels}. You need not run {them} again."]
    early = [cell for cell, source in sources.items() if not source.is_watched]
    if early:
        lines.append(f"First move `%load_ext nbsafe` to a cell above {cell_label(early[0].count)}.")
    return lines


def _holds(value: object, made: object) -> bool:
    return any(each is made for each in itertools.islice(contents(value), _OBJECTS_SEARCHED))
