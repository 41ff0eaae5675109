"""`%portable withdraw N`: stops workers from running a set-up cell."""

from __future__ import annotations

from IPython.core.error import UsageError

from nbsafe.snapshot.sending.origin import Origin


def withdraw(origin: Origin, words: list[str]) -> str:
    setups = {setup.cell.removeprefix("In [").removesuffix("]"): setup for setup in origin.setups}
    if not words or not set(words) <= setups.keys():
        known = (
            f"The set-up cells are {', '.join(setup.cell for setup in origin.setups)}." if setups else "There is none."
        )
        raise UsageError(f"give the number of a set-up cell, as in `%portable withdraw 3` for In [3]. {known}")
    for number in dict.fromkeys(words):
        origin.setups.withdraw(setups[number])
    origin.revision += 1
    cells = ", ".join(setups[number].cell for number in dict.fromkeys(words))
    return f"Workers will no longer run {cells}. What it has done in the kernel, and in running workers, stays."
