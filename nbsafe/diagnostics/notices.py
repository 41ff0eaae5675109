"""The diagnostics that layers below the guard raise. None of these functions raises an exception."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping

from nbsafe.diagnostics.model import Diagnostic
from nbsafe.diagnostics.output import Policy, show
from nbsafe.diagnostics.wording import listed


def cluster_differs(
    missing_nbsafe: bool = False, versions: Mapping[str, tuple[str, str]] | None = None, machine: str = "a worker"
) -> Diagnostic | None:
    """`versions` gives the kernel's and the machine's version of each package in which they differ.

    Gives the diagnostic, for a caller that has to stop the call; or None if the user has silenced it.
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


def saved_file(names: Iterable[str], definition: str, *, needs_store: bool) -> None:
    """`names` are the globals that go into the file, because `definition` reads them."""
    names, policy = sorted(set(names)), Policy.here()
    if not names and policy.has_mentioned_saving:
        return
    policy.has_mentioned_saving = True
    needs = "nbsafe, and its store on this computer" if needs_store else "nbsafe"
    reader = f"`{definition}`" if definition else "the saved code"
    advice = "for someone without nbsafe, write a module with `%portable export FILE.py NAME`"
    if not names:
        note = f"it holds {reader}, from a portable cell"
        return _show(Diagnostic("NB403", f"opening the saved file needs {needs}", definition, advice, (note,)))
    every_name = ", ".join(f"`{name}`" for name in names)  # not cut short: the secret may be the last
    message = f"the saved file holds the {'value' if len(names) == 1 else 'values'} of {every_name}"
    notes = (
        f"what {reader} reads from the notebook is saved with it, so that it works when loaded",
        f"opening the file needs {needs}; {advice}",
    )
    advice = "before you share the file, check for passwords and keys; read those from `os.environ` inside the function"
    return _show(Diagnostic("NB403", message, " → ".join(filter(None, [definition, ", ".join(names)])), advice, notes))


def earlier_files_changed(name: str) -> None:
    note = f"this pickle holds only the name `{name}`, as did an earlier one that was saved with other values"
    advice = "use protocol 4 or later, as in `pickle.dump(obj, file, 4)`, so that each file keeps its own values"
    message = f"files saved earlier now give `{name}` the values of this save"
    _show(Diagnostic("NB409", message, name, advice, (note,)))


def older_class(name: str) -> None:
    note = f"its objects behave as when they were saved, so `isinstance` and `==` do not match the notebook's `{name}`"
    advice = f"make the objects again, or copy their fields into the present class, as in `{name}(**vars(old))`"
    _show(Diagnostic("NB405", f"the file holds an older `{name}`", name, advice, (note,)))


def other_values(definition: str, names: list[str]) -> None:
    message = f"the file was saved with another {listed(f'`{name}`' for name in names)}"
    note = f"it has opened as the notebook's own `{definition}`, which reads the notebook's present values"
    advice = "set those as they were, or open the file in another process, where it keeps its own"
    _show(Diagnostic("NB406", message, f"{definition} → {', '.join(names)}", advice, (note,)))


def registration_not_sent(call: str, definition: str) -> None:
    message = f"workers will not have what `{call}` registered"
    note = f"it was handed `{definition}`, and nbsafe cannot see where the library keeps that"
    advice = "if tasks need it, move this call, and only this call, to a cell that starts with `%%portable --setup`"
    _show(Diagnostic("NB307", message, f"{call} → {definition}", advice, (note,)))


def setup_runs_in_workers() -> None:
    advice = "keep to lines that are safe to repeat, and move any that write, delete or take long to another cell"
    _show(Diagnostic("NB407", "every worker will run all of this cell, once", "", advice))


def slow_global(name: str) -> None:
    message = f"`{name}` is checked for changes at every call, and that is slow"
    note = "each `submit` or `apply_async` looks for changes in the globals that its task reads; a `map` does so once"
    advice = "send all the tasks with one `map`, or pass each task only the part that it needs as an argument"
    _show(Diagnostic("NB402", message, name, advice, (note,)))


def store_unusable(error: BaseException) -> None:
    if str(error) in Policy.here().store_problems_shown:
        return
    Policy.here().store_problems_shown.add(str(error))
    notes = (str(error), "workers do not need it, but the compile cache and files saved by `torch.save` do")
    advice = "set the environment variable `NBSAFE_DIR` to a folder that only you can write to, then restart the kernel"
    _show(Diagnostic("NB404", "nbsafe cannot use its folder", "", advice, notes))


def fault(doing: str, risk: str, error: BaseException) -> None:
    advice = "check the result against a serial call, and report this fault to nbsafe"
    _show(Diagnostic("NB308", f"nbsafe failed while {doing}", "", advice, (risk, f"{type(error).__name__}: {error}")))


def _show(diagnostic: Diagnostic) -> None:
    with contextlib.suppress(Exception):  # a closed stream must not break the call that is being described
        show(diagnostic)
