"""Which rules run when."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from nbsafe.guard.case import Case
from nbsafe.guard.rules import nb101_named_in_text
from nbsafe.guard.rules import nb101_notebook_definition as nb101
from nbsafe.guard.rules import nb102_nameless_definition as nb102
from nbsafe.guard.rules import nb103_unsendable_object as nb103
from nbsafe.guard.rules import nb104_older_definition as nb104
from nbsafe.guard.rules import nb105_cannot_rebuild as nb105
from nbsafe.guard.rules import nb201_result as nb201
from nbsafe.guard.rules import nb301_forked_before_edit as nb301
from nbsafe.guard.rules import nb302_module_version as nb302
from nbsafe.guard.rules import nb303_module_state as nb303
from nbsafe.guard.rules import nb304_frozen_global as nb304
from nbsafe.guard.rules import nb305_initializer_unseen as nb305
from nbsafe.guard.rules import nb306_library_option as nb306
from nbsafe.guard.rules import nb311_forked_after_threads as nb311
from nbsafe.guard.rules import nb312_unfaithful_copy as nb312
from nbsafe.guard.rules import nb401_lost_write as nb401
from nbsafe.guard.rules import nb402_large_global as nb402
from nbsafe.guard.rules.problem import Problem
from nbsafe.hooks.faults import surviving

Check = Callable[[Case], Iterable[Problem]]

OBSTACLES: tuple[Check, ...] = (nb101.check, nb102.check, nb103.check, nb104.check, nb105.check)
FAILURES: tuple[Check, ...] = (*OBSTACLES, nb105.not_importable, nb301.check)
DIFFERENCES: tuple[Check, ...] = (
    nb201.check,
    nb304.check,
    nb305.check,
    nb302.check,
    nb302.unsaved_edit,
    nb303.check,
    nb303.environment_changed,
    nb306.check,
    nb312.check,
)
IN_A_NEW_PROCESS: tuple[Check, ...] = (*OBSTACLES, nb105.not_importable, nb304.check, nb303.check, nb306.check)
# For a call that nothing keeps from running. They keep notes or ask much, so each is run once for a call.
HAZARDS: tuple[Check, ...] = (nb101_named_in_text.check, nb306.environment_stays, nb311.check)
ADVISORIES: tuple[Check, ...] = (nb401.check, nb402.check)


def run(checks: Iterable[Check], case: Case) -> list[Problem]:
    problems: list[Problem] = []
    for check in checks:
        with surviving(f"checking {case.route.call}"):
            problems.extend(check(case))
    return problems
