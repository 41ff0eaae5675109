"""The data that goes to workers with some code, and its size: for `%portable` and for a cell's tooltip.

It runs in the kernel, and sends nothing. Each value gets a trial pickle, which gives its size and shows what code it
holds. That code is followed in turn, so the table that a function reads counts even if the function sits in a dict.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from nbsafe.definitions import parts, registry
from nbsafe.definitions.registry import Definition
from nbsafe.notebook.magics.tables import size_text
from nbsafe.snapshot.sending import inspection
from nbsafe.snapshot.sending.origin import Origin

_WORTH_NAMING = 10_000  # bytes, for a default or an attribute; every global is named


class TakenAlong:
    """Finds and measures the data that some code takes along. One listing shares one, and pickles each value once."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._measured: dict[int, inspection.Measurement] = {}  # by id; the notebook keeps the values alive

    def by(self, code: Iterable[object]) -> dict[str, str]:
        """The size of each value that goes with these definitions or functions, by its name or its slot's."""
        sizes: dict[str, int | None] = {}
        pending = [("", each) for each in code]
        seen = set()
        for label, value in pending:  # the list grows as it is read
            if (label, id(value)) in seen:
                continue
            seen.add((label, id(value)))
            if type(value) is Definition:
                reads = value.recipe.inputs if value.kind == "setup" else inspection.reads_of(value)
                pending += [*self._globals(map(str, reads)), *_held_by(value)]
            elif found := registry.locate(value):
                pending.append(("", found[0]))
            else:
                measured = self._measured[id(value)] = self._measured.get(id(value)) or inspection.measure(value)
                pending += [*(("", each) for each in measured.definitions), *self._globals(measured.reads)]
                # An unmarked helper travels as a value, and so is listed. Imported code is not.
                is_global = label.isidentifier() and (not parts.is_code(value) or parts.is_notebook_function(value))
                if is_global or (label and (measured.size or 0) >= _WORTH_NAMING):
                    sizes[label] = measured.size
        return {name: "cannot be sent" if size is None else size_text(size) for name, size in sorted(sizes.items())}

    def _globals(self, names: Iterable[str]) -> list[tuple[str, object]]:
        """These globals with their values, but for those that workers import or make in a set-up cell."""
        origin = self._origin
        sent = [name for name in names if name in origin.namespace and not origin.is_own_in_workers(name)]
        return [(name, origin.namespace[name]) for name in sent if not origin.is_imported(name, origin.namespace[name])]


def _held_by(definition: Definition) -> Iterator[tuple[str, object]]:
    """A definition's bases and what it wraps; and its defaults, closures and attributes, each under its name."""
    yield from (("", base) for base in (definition.obj.__bases__ if isinstance(definition.obj, type) else ()))
    yield "", parts.own_variables(definition.obj).get("__wrapped__")  # as in `fast = njit(slow)`
    for path, part in definition.parts.items():
        for (how, which), value in parts.slots_of(part) if parts.is_instance(part, FunctionType | type) else ():
            if not str(which).startswith("__"):
                label = _variable_in(part, how, which) or definition.name + parts.label_of(path, (how, which))
                yield label, value.__func__ if parts.is_instance(value, staticmethod | classmethod) else value


def _variable_in(function: Any, how: str, which: Any) -> str | None:
    """Name a default or a closure's variable as the source does: "weights in average". None for any other slot."""
    if how == parts.DEFAULT:
        arguments = function.__code__.co_varnames[: function.__code__.co_argcount]
        which = dict(enumerate(arguments[-len(function.__defaults__) :])).get(which, "a default")
    elif how == parts.CELL:
        which = function.__code__.co_freevars[which]
    elif how != parts.KEYWORD:
        return None
    return f"{which} in {function.__name__}"
