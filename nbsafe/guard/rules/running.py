"""Chooses the rules that concern a call, and runs them so that a fault in one does not stop the others.

A call is looked at only by the rules for what the walk has found in it. So a plain portable task in a spawned pool runs
almost none.

Some codes are not listed. NB201, NB202 and `nb105.explain` word a failure that an adapter has reported. NB310 and NB401
need more than the first task, so `watch.py` runs them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from nbsafe.definitions.source.effects import ENVIRONMENT
from nbsafe.guard.checked_call import CheckedCall, Problem
from nbsafe.guard.rules import nb101_notebook_definition as nb101
from nbsafe.guard.rules import nb102_nameless_definition as nb102
from nbsafe.guard.rules import nb103_unsendable_object as nb103
from nbsafe.guard.rules import nb104_older_definition as nb104
from nbsafe.guard.rules import nb105_cannot_rebuild as nb105
from nbsafe.guard.rules import nb301_forked_before_edit as nb301
from nbsafe.guard.rules import nb302_module_version as nb302
from nbsafe.guard.rules import nb303_module_state as nb303
from nbsafe.guard.rules import nb304_frozen_global as nb304
from nbsafe.guard.rules import nb305_initializer_unseen as nb305
from nbsafe.guard.rules import nb306_library_option as nb306
from nbsafe.guard.rules import nb311_forked_after_threads as nb311
from nbsafe.guard.rules import nb312_unfaithful_copy as nb312
from nbsafe.guard.rules import nb313_shared_handle as nb313
from nbsafe.guard.rules import nb314_setup_object_changed as nb314
from nbsafe.guard.rules import nb402_large_global as nb402
from nbsafe.hooks.faults import surviving

Rule = Callable[[CheckedCall], Iterable[Problem]]


def failures(call: CheckedCall) -> list[Problem]:
    """The reasons why the task may not get to its worker."""
    return _run(
        call,
        (call.found.obstacles, [nb101.check, nb102.check, nb103.check, nb104.check]),
        # Forked workers and those of a cluster have other ways to get a module.
        (call.found.imports and call.route.start_method in ("spawn", "forkserver"), [nb105.not_importable]),
        (call.is_forked, [nb301.check]),
    )


def differences(call: CheckedCall) -> list[Problem]:
    """The ways in which the task will run, but not as it does in the kernel."""
    found, is_task = call.found, "initializer" not in call.objects
    return _run(
        call,
        (found.compiled, [nb304.check]),
        (call.pool.initializer.setters, [nb305.check]),
        (found.modules, [nb302.check, nb303.check]),
        (found.names & ENVIRONMENT, [nb303.environment_changed, nb306.environment_stays]),
        # A forked worker has inherited the options.
        (found.modules and not (call.is_forked or call.settings_follow), [nb306.check]),
        (found.instances and found.has_portable, [nb312.check]),
        (call.setup_source, [nb314.check]),
        (is_task, [nb101.named_in_text]),
        (is_task and call.is_forked, [nb311.check]),
        (call.is_forked, [nb313.check]),
        (found.sizes and not call.route.starts_process, [nb402.check]),
    )


def _run(call: CheckedCall, *table: tuple[object, list[Rule]]) -> list[Problem]:
    """Runs the rules of each row whose condition is true."""
    problems: list[Problem] = []
    for rule in (rule for applies, rules in table if applies for rule in rules):
        with surviving(f"checking {call.route.call}"):
            problems.extend(rule(call))
    return problems
