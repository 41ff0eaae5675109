"""Carries a plan out: records each statement as a portable cell would have, with what it saw then."""

from __future__ import annotations

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT, ATOMS, is_code
from nbsafe.definitions.source.bytecode import nested_code
from nbsafe.definitions.source.inputs import names_read_at_once
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.in_place.plan import Addition, Plan
from nbsafe.notebook.recording import makers
from nbsafe.notebook.recording.candidates import Candidate
from nbsafe.notebook.recording.module_files import ModuleFile
from nbsafe.notebook.recording.recorder import Altered, PortableCell
from nbsafe.snapshot.sending.origin import Origin


def carry_out(plan: Plan, cells: Cells) -> None:
    cells.module_files()  # the first portable code of a notebook sets these up, even if it is only a lambda
    for function in plan.by_value:
        lines = [code.co_firstlineno for code in nested_code(function.__code__)]
        registry.add_portable_file(function.__code__.co_filename, range(min(lines), max(lines) + 1))
    cells.origin.portable_names.update(cls.__name__ for cls in plan.classes_by_value)
    waiting = {id(each.made) for each in plan.additions if each.name}
    for addition in plan.additions:
        _record(addition, cells, _names_as_seen(addition, cells.origin, waiting))
        waiting.discard(id(addition.made))
    cells.origin.revision += 1


def _record(addition: Addition, cells: Cells, names: dict[str, object]) -> None:
    source, alterations = addition.step.source, addition.alterations
    registry.add_portable_file(source.filename, addition.step.lines)
    candidate = Candidate(addition.step.node, source.lines)
    # Each gets a module to itself. Caches go by a module's name, so that must depend on what the statement saw.
    constants = sorted((name, repr(value)) for name, value in addition.names.items() if type(value) in ATOMS)
    file = ModuleFile(cells.module_files(), f"{candidate.source}{constants}", [candidate], set(dict(constants)))
    cell = PortableCell(cells.origin, source.cell, file, source.text, source.filename, {0: candidate})
    altered = Altered(alterations.foreign, lambda part: alterations.steps.get(id(part), ()))
    definition = cell.record_existing(0, addition.made, addition.flags, addition.sites, names, altered)
    inputs = definition.record.inputs if definition and definition.record else {}
    for name, value in addition.names.items():
        is_earlier = value is not cells.origin.namespace.get(name) and not is_code(value)
        if is_earlier and name in inputs and inputs[name].dump is not None:
            # It then travels as its pickle, so a worker that runs the statement twice gets a fresh registry each time.
            inputs[name].has_changed, inputs[name].contents = True, None


def _names_as_seen(addition: Addition, origin: Origin, waiting: set[int]) -> dict[str, object]:
    """Hides what the statement cannot have seen, and what only its wrappers read, which goes with its present value."""
    is_compiled = makers.uses_numba(addition.step.node, origin)  # numba reads a function's globals at once
    named = set(names_read_at_once([addition.step.node]))
    variables = list(origin.namespace.items())
    hidden = [name for name, value in variables if id(value) in waiting or not (is_compiled or name in named)]
    return {**dict.fromkeys(hidden, ABSENT), **addition.names}
