"""NB312: a worker's copy of a global behaves differently.

## What it does
Finds a portable task that writes through memory which the kernel's array shares, or reads an attribute that pandas or
PyTorch leaves out of a pickle, or reads on in an open text file.

    ROW = GRID[0]                 # in a worker, a write to `ROW` does not show in `GRID`
    TABLE.units = "m"             # in a worker, the DataFrame has no `units`
    LINES = open("runs.txt")      # each worker's `LINES.readline()` gives the same first line

## Why is this bad?
The worker's copy has lost that, so the task gives another result, and nothing fails.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from typing import Any

from nbsafe.definitions.source.bytecode import lookups_of
from nbsafe.definitions.source.effects import changes
from nbsafe.diagnostics.wording import SETUP_CELL
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.objects import has_class, is_users_own, name_of
from nbsafe.guard.rules.nb313_shared_handle import is_only_named
from nbsafe.guard.walk.paths import BY_NBSAFE, INITIALIZERS, Visit
from nbsafe.snapshot.pickling import arrays
from nbsafe.snapshot.sending import inspection


def check(call: CheckedCall) -> Iterator[Problem]:
    """Looks at each global that nbsafe copies, and at what the source of the function that reads it does with it."""
    reads = [
        read for read in call.found.reads if read.way in BY_NBSAFE and read.key not in call.pool.initializer.setters
    ]
    copied = [read for read in reads if not inspection.is_made_by_setup(read.obj)]
    for read in copied:
        code = read.holder.__code__
        if arrays.is_array(read.obj) and read.key in changes(code).changed and read.root not in INITIALIZERS:
            yield from _lost_sharing(call, read, [other for other in copied if arrays.is_array(other.obj)])
        if type(read.obj) is io.TextIOWrapper and _reads_on(call, read) and _is_copy(call, read):
            message = f"each worker reads its own copy of the open file `{read.key}`, from the same place"
            advice = "read it in the notebook, and give each task its lines as an argument"
            yield Problem("NB312", message, read.words(), ["so tasks may all get the same lines"], advice)
        if has_class(read.obj, r"pint\.(.*\.)?UnitRegistry$") and not call.is_forked:
            yield from _foreign_quantities(call, read)
        for attribute in sorted(left_out_of_pickle(read.obj)):
            is_read = any(lookup.path[:2] == (read.key, attribute) for lookup in lookups_of(code))
            if is_read and attribute not in changes(code).attributes and _is_copy(call, read):
                message = f"`{name_of(read.holder)}` reads `{read.key}.{attribute}`, which will not reach workers"
                note = f"a pickle of a {type(read.obj).__name__} leaves it out"
                yield Problem("NB312", message, read.words(), [note], "keep it in a variable of its own, and read that")


def _is_copy(call: CheckedCall, read: Visit) -> bool:
    """Whether workers get a copy of a global. Forked ones keep what they inherit, until the notebook changes it."""
    if not call.is_forked:
        return True
    if (at_fork := call.pool.at_fork()) is None:  # they are about to be forked
        return False
    return not at_fork.has_current(read.key) or at_fork.resets.get(read.key) != inspection.resets().get(read.key)


def _reads_on(call: CheckedCall, read: Visit) -> bool:
    """Whether the task takes a file's next line. cloudpickle sends the text of an open file, and gives no error."""
    takes_next = not call.found.names.isdisjoint({"readline", "next", "islice"}) and not is_only_named(call, read)
    return takes_next and "seek" not in call.found.names and not read.obj.closed and not read.obj.writable()


def _foreign_quantities(call: CheckedCall, registry: Visit) -> Iterator[Problem]:
    """Reports a copy of a pint registry, if quantities travel too: pint loads those into a registry of its own."""
    if any(has_class(each.obj, r"pint\.(.*\.)?(Quantity|Unit)$") for each in call.found.instances):
        message = f"in a worker, the notebook's quantities will not belong to `{registry.key}`"
        note = "pint then refuses to combine them with its units"
        advice = (
            f"move only the lines that make `{registry.key}` and define its units to {SETUP_CELL}; end that with "
            f"`pint.set_application_registry({registry.key})`, and make the quantities again after it"
        )
        yield Problem("NB312", message, registry.words(), [note], advice)


def _lost_sharing(call: CheckedCall, read: Visit, views: list[Visit]) -> Iterator[Problem]:
    """Reports an array that the task writes to, if it is in shared memory or overlaps another that the task reads.

    Each array is pickled by itself, so its copy shares memory with nothing. Only a mapped file stays shared.
    """
    writer, name = name_of(read.holder), read.key
    if arrays.shares_memory(read.obj):
        if arrays.reduce_mapped_file(read.obj) is None and not call.is_forked:
            message = f"`{writer}` writes to `{name}`, which is in shared memory only in the kernel"
            advice = f"keep the shared buffer in a global, and make the array from it inside `{writer}`"
            yield Problem("NB312", message, read.words(), [f"each worker gets a private copy of `{name}`"], advice)
        return
    others = [other for other in views if other.obj is not read.obj and overlap(read.obj, other.obj)]
    if others and any(_is_copy(call, each) for each in (read, *others)):
        message = f"in a worker, `{others[0].key}` will not show what `{writer}` writes to `{name}`"
        advice = "keep one of them in a global, and take the other from it in the task"
        yield Problem("NB312", message, read.words(), ["they are views of one array, and arrive apart"], advice)


def overlap(first: Any, second: Any) -> bool:
    """Whether two arrays have an element in common."""
    try:
        return bool(sys.modules["numpy"].shares_memory(first, second, max_work=10_000))
    except RuntimeError:  # NumPy gave up, on arrays whose bounds do overlap
        return True


def left_out_of_pickle(value: Any) -> set[str]:
    """The attributes that it has, and that its copy will not. A subclass may have its own way to keep them."""
    if str(type(value).__module__).partition(".")[0] == "pandas" and type(value).__name__ in ("DataFrame", "Series"):
        return {name for name in vars(value) if not name.startswith("_")}
    is_tensor = has_class(value, r"torch\.Tensor$") and not is_users_own(value)
    return {"grad"} if is_tensor and value.is_leaf and value.grad is not None else set()
