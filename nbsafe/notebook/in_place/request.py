"""One request to make some names portable, from `%portable add` or from JupyterLab's button."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from nbsafe.definitions.parts import ABSENT, is_code, is_importable, is_notebook_function
from nbsafe.diagnostics.wording import quoted
from nbsafe.notebook.cells import Cells
from nbsafe.notebook.in_place import report
from nbsafe.notebook.in_place.adding import carry_out
from nbsafe.notebook.in_place.contents import is_notebook_class, look_up
from nbsafe.notebook.in_place.plan import NoStatement, Plan, Refusal
from nbsafe.notebook.in_place.timeline import Timeline
from nbsafe.notebook.variables import not_defined, travels_as_code, user_variables


class CannotAdd(Exception):
    """Says why, in words for the user. Nothing has been changed."""


class Request:
    def __init__(self, names: Sequence[str], timeline: Timeline, cells: Cells) -> None:
        self.timeline, self._cells, self._origin = timeline, cells, cells.origin
        self.values = {name: self._value(name) for name in names}
        try:
            self.plan = Plan(list(self.values.values()), timeline, self._origin)
        except Refusal as refusal:
            raise CannotAdd(report.refusal_text(refusal, timeline, user_variables(self._origin))) from None
        except NoStatement as missing:
            name = next(name for name, value in self.values.items() if value is missing.made)
            raise CannotAdd(
                f"Nothing was changed: `{name}` cannot be sent by value, and no statement is known to have made it.\n"
                "Define it with `def` and its decorators at the top level of a `%%portable` cell."
            ) from None

    def _value(self, name: str) -> object:
        parts = name.split(".")
        if not all(map(str.isidentifier, parts)):
            raise CannotAdd(
                f"`{name}` is not a name. Give the name of a function or class, or of a variable that holds one."
            )
        value = look_up(parts, self._origin.namespace)
        if value is ABSENT:
            raise CannotAdd(f"Nothing was changed: {not_defined(name, self._origin)}")
        return value

    def carry_out(self) -> list[str]:
        """Returns the lines that say what was done."""
        was_portable = [name for name, value in self.values.items() if travels_as_code(value)]
        added = [each.name for each in self.plan.additions if each.name]
        carry_out(self.plan, self._cells)
        own = {name: value for name, value in self.values.items() if self.plan.holds_code(value)}
        for name, value in own.items():
            if is_notebook_function(value) or is_notebook_class(value):
                self._origin.portable_names.add(name)  # if no statement made it, it goes by value
        added = list(dict.fromkeys([*(name for name in own if name not in was_portable), *added]))
        lines = [f"Made portable: {quoted(added)}. Nothing was run."] if added else []
        lines += [f"Portable already: {quoted(was_portable)}."] if was_portable else []
        lines += [_why_not_needed(name, value) for name, value in self.values.items() if name not in own]
        return lines + report.how_to_keep(self.plan.unmarked)

    def add_neighbours(self) -> None:
        """A cell that gets the marker promises all its definitions. One that cannot be added has its own warning."""
        cells = {step.source.cell for step in self.plan.unmarked}
        variables = user_variables(self._origin)
        latest = {name: binders[-1].source.cell for name in variables if (binders := self.timeline.binders_of(name))}
        names = [name for name, cell in latest.items() if cell in cells and callable(variables[name])]
        try:
            Request(names, self.timeline, self._cells).carry_out()
        except CannotAdd:
            for name in names:
                with contextlib.suppress(CannotAdd):
                    Request([name], self.timeline, self._cells).carry_out()


def _why_not_needed(name: str, value: object) -> str:
    if is_code(value) or is_importable(value):
        return f"`{name}` needs nothing: workers import it."
    return f"`{name}` needs nothing: it is data, which goes along with any portable function that reads it."
