"""`%portable withdraw N`: stops workers from running a set-up cell.

JupyterLab tells the kernel when a cell is edited or deleted. Front ends without cell ids cannot, and need this.
"""

from __future__ import annotations

from IPython.core.error import UsageError

from nbsafe.diagnostics.location import cell_label
from nbsafe.snapshot.sending.origin import Origin


def withdraw(origin: Origin, words: list[str]) -> str:
    """Withdraws the set-up cells with these numbers, or none if one is wrong. Returns what to tell the user."""
    setups = {setup.cell: setup for setup in origin.setups}
    labels = [cell_label(int(word)) if word.isdecimal() else word for word in words]
    if not labels or not setups.keys() >= set(labels):
        known = f"The set-up cells are {', '.join(setups)}." if setups else "There is none."
        raise UsageError(f"give the number of a set-up cell, as in `%portable withdraw 3` for In [3]. {known}")
    chosen = [label for label in setups if label in labels]
    for label in chosen:
        origin.setups.withdraw(setups[label])
    origin.revision += 1
    cells = ", ".join(chosen)
    return f"Workers will no longer run {cells}. What it has done in the kernel, and in running workers, stays."
