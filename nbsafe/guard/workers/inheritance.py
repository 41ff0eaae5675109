"""What a worker that is forked now inherits, as fingerprints to compare with the kernel's later."""

from __future__ import annotations

import sys

from nbsafe.guard.objects import variables
from nbsafe.guard.sources import Sources
from nbsafe.guard.workers.assignments import changes_in
from nbsafe.guard.workers.fingerprints import fingerprint, of_attributes
from nbsafe.guard.workers.options import option_state


def kernel_state(sources: Sources) -> dict[object, int]:
    return {**_notebook_state(), **_assigned_state(sources), **option_state()}


def _notebook_state() -> dict[object, int]:
    state: dict[object, int] = {}
    for name, value in variables().items():
        state[name] = fingerprint(value)
        state.update({(name, attribute): each for attribute, each in of_attributes(value).items()})
    return state


def _assigned_state(sources: Sources) -> dict[object, int]:
    return {
        target: fingerprint(target.value())
        for target in {change.target for change in changes_in(sources, list(sys.modules))}
    }
