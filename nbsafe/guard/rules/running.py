"""Says which rules run when, and runs them so that a fault in one does not stop the others.

Before a call, `guard.py` runs `FAILURES` and `DIFFERENCES`; then `HAZARDS`, unless workers will fail to load the task;
then `NOTES`, if there is no warning. After a failure it runs `FAILURES` alone.

Some codes are not listed. NB201, NB202 and `nb105.explain` word a failure that an adapter has reported. NB310 and NB401
need more than the first task, so `watch.py` runs them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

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

# The task will not get to the worker.
OBSTACLES: tuple[Rule, ...] = (nb101.check, nb102.check, nb103.check, nb104.check)
FAILURES: tuple[Rule, ...] = (*OBSTACLES, nb105.not_importable, nb301.check)
# It will run, but not as it does in the kernel.
DIFFERENCES: tuple[Rule, ...] = (
    nb304.check,
    nb305.check,
    nb302.check,
    nb303.check,
    nb303.environment_changed,
    nb306.check,
    nb312.check,
    nb314.check,
)
# The same, but these cost more or keep count, so they are run only for a task that workers will get to run.
HAZARDS: tuple[Rule, ...] = (nb101.named_in_text, nb306.environment_stays, nb311.check, nb313.check)
NOTES: tuple[Rule, ...] = (nb402.check,)
# For `%portable check` and `assume_spawn`, where there are no running workers to compare with.
IN_A_NEW_PROCESS: tuple[Rule, ...] = (
    *OBSTACLES,
    nb105.not_importable,
    nb304.check,
    nb303.check,
    nb306.check,
    nb314.check,
)


def run(rules: Iterable[Rule], call: CheckedCall) -> list[Problem]:
    problems: list[Problem] = []
    for rule in rules:
        with surviving(f"checking {call.route.call}"):
            problems.extend(rule(call))
    return problems
