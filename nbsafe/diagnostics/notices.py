"""Words and shows the diagnostics that need no check by the guard: one function for each thing that may happen.

They have no location in the notebook. None of these functions raises an exception.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from nbsafe.diagnostics.model import Diagnostic
from nbsafe.diagnostics.output import Policy, show
from nbsafe.diagnostics.wording import SETUP_CELL, listed, quoted


def cluster_differs(
    missing_nbsafe: bool = False, versions: Mapping[str, tuple[str, str]] | None = None, machine: str = "a worker"
) -> Diagnostic | None:
    """NB106: a machine of a cluster lacks nbsafe, or has other versions than the kernel.

    `versions` gives the kernel's and the machine's version of each package in which they differ. Gives the
    diagnostic, for a caller that has to stop the call; or None if the user has silenced it.
    """
    versions = versions or {}
    notes = [f"the kernel has {name} {ours}; {machine} has {theirs}" for name, (ours, theirs) in versions.items()]
    wanted = [f"{name} {ours}" for name, (ours, _) in versions.items()]
    if missing_nbsafe:
        message = f"{machine} of this cluster does not have nbsafe"
        notes.insert(0, "workers need nbsafe to load what a portable cell defines")
        wanted.insert(0, "nbsafe")
    else:
        message = f"{machine} of this cluster has another version of {listed(versions)}"
    advice = f"install {listed(wanted)} on every machine of the cluster, then restart its workers"
    diagnostic = Diagnostic("NB106", message, "", advice, tuple(notes))
    _show(diagnostic)
    return None if Policy.here().silences(diagnostic.code) else diagnostic


def registration_not_sent(call: str, definition: str) -> None:
    """A portable cell handed `definition` to the library's function `call`, which left no trace that can be sent."""
    message = f"workers will not have what `{call}` registered"
    note = f"it was handed `{definition}`, and nbsafe cannot see where the library keeps that"
    advice = f"if tasks need it, move this call, and only this call, to {SETUP_CELL}"
    _show(Diagnostic("NB307", message, f"{call} → {definition}", advice, (note,)))


def actor_changes_globals(actor: str, names: list[str]) -> None:
    """A Dask actor's methods write to globals, which it shares with the other tasks on its worker."""
    message = f"the actor `{actor}` changes the global {quoted(names)}"
    note = "other tasks on its worker see those changes, and may undo them"
    advice = f"keep what changes in an attribute of the actor, such as `self.{names[0]}`"
    _show(Diagnostic("NB309", message, ", ".join(names), advice, (note,)))


def setup_runs_in_workers() -> None:
    advice = "keep to lines that are safe to repeat, and move any that write, delete or take long to another cell"
    _show(Diagnostic("NB407", "every worker will run all of this cell, once", "", advice))


def slow_global(name: str) -> None:
    """A loop of calls has spent most of its time on seeing that this global is unchanged."""
    message = f"`{name}` is checked for changes at every call, and that is slow"
    note = "each `map` or `submit` looks for changes in the globals that its task reads, and a sampler makes very many"
    advice = (
        f"if `{name}` stays as it is, move only the lines that make it to {SETUP_CELL}, whose values are not checked; "
        "or, in a loop of your own, send all the tasks with one `map`"
    )
    _show(Diagnostic("NB402", message, name, advice, (note,)))


def store_unusable(error: BaseException) -> None:
    """NB404: nbsafe cannot use its folder. It is shown once for each error, however many cells meet it."""
    if str(error) in Policy.here().store_problems_shown:
        return
    Policy.here().store_problems_shown.add(str(error))
    who = "workers do not need it; the compile cache does, and so do saved files that are opened without their cell"
    advice = "set the environment variable `NBSAFE_DIR` to a folder that only you can write to, then restart the kernel"
    _show(Diagnostic("NB404", "nbsafe cannot use its folder", "", advice, (str(error), who)))


def fault(doing: str, risk: str, error: BaseException) -> None:
    """nbsafe has survived a fault of its own. `risk` says how a result may differ."""
    advice = "check the result against a serial call, and report this fault to nbsafe"
    _show(Diagnostic("NB308", f"nbsafe failed while {doing}", "", advice, (risk, f"{type(error).__name__}: {error}")))


def _show(diagnostic: Diagnostic) -> None:
    with contextlib.suppress(Exception):  # a closed stream must not break the call that is being described
        show(diagnostic)
