"""`%portable add`: makes existing definitions portable where they stand."""

from __future__ import annotations

from IPython.core.error import UsageError

from nbsafe.diagnostics import issued
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.history import History
from nbsafe.notebook.in_place.pools import unusable_pools
from nbsafe.notebook.in_place.request import CannotAdd, Request
from nbsafe.notebook.in_place.timeline import Timeline


def add(names: list[str], history: History, cells: Cells) -> str:
    warning = None if names else issued.latest_fix()
    fix = warning.fix if warning else None
    if not names and not (fix and fix.add):
        raise UsageError("no warning has named anything to add. Say what, as in `%portable add my_function`.")
    try:
        lines = Request(fix.add if fix else names, Timeline(history), cells).carry_out()
    except CannotAdd as error:
        raise UsageError(str(error)) from None
    namespace = cells.origin.namespace
    broken = [name for name, state in unusable_pools(list(namespace), namespace).items() if state == "broken"]
    lines += [f"`{name}` is broken. Make a new pool before you use it again." for name in broken]
    if fix and fix.new_pool and not broken:
        lines.append("The pool's workers are out of date. Make a new pool.")
    return "\n".join(lines)
