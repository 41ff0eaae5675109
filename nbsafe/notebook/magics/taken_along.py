"""The data that goes to workers with some definitions, and its size: for `%portable` and for a cell's tooltip.

It runs in the kernel, and sends nothing. Each value gets a trial pickle, which gives its size and shows what code it
holds. That code is followed in turn, so the table that a function reads counts even if the function sits in a dict.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import FunctionType

from nbsafe.definitions import parts, registry
from nbsafe.definitions.parts import is_code, is_notebook_function
from nbsafe.definitions.registry import Definition
from nbsafe.notebook.magics.tables import size_text
from nbsafe.snapshot.sending import inspection
from nbsafe.snapshot.sending.origin import Origin

_WORTH_NAMING = 10_000  # bytes, for a default or an attribute; every global is named


class TakenAlong:
    """Finds and measures the data that some code takes along. One listing shares one, and pickles each value once."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        # By id. The value is kept, so that no other object can take its id.
        self._measured: dict[int, tuple[object, inspection.Measurement]] = {}

    def by(self, code: Iterable[object], names: Iterable[str] = ()) -> dict[str, str]:
        """The size of each value, by name, that goes with these definitions or functions, and with these globals."""
        namespace = self._origin.namespace
        sizes: dict[str, int | None] = {}
        pending_code, pending_names = list(code), list(names)
        seen_code: set[int] = set()
        seen_names: set[str] = set()

        def follow(value: object) -> int | None:
            """Queues the code that a value is or holds, and gives the value's size."""
            if definition := registry.definition_of(value):
                pending_code.append(definition)
                return 0
            measurement = self._measure(value)
            pending_code.extend(measurement.definitions)
            pending_names.extend(measurement.reads)
            return measurement.size

        # Code reads globals, and a global's value may hold more code, so each queue feeds the other.
        while pending_code or pending_names:
            if pending_names:
                name = pending_names.pop()
                if name in namespace and name not in seen_names and not self._workers_have_their_own(name):
                    size = follow(namespace[name])
                    if _is_worth_listing(namespace[name]):
                        sizes[name] = size
                seen_names.add(name)
            elif id(reader := pending_code.pop()) not in seen_code:
                seen_code.add(id(reader))
                pending_names.extend(inspection.reads_of(reader))
                pending_code.extend(_portable_bases(reader))
                for label, value in _held_by(reader):
                    if (size := follow(value) or 0) >= _WORTH_NAMING:
                        sizes[label] = size
        return {name: "cannot be sent" if size is None else size_text(size) for name, size in sorted(sizes.items())}

    def _workers_have_their_own(self, name: str) -> bool:
        """Whether workers import this global, or make it in a set-up cell."""
        origin = self._origin
        return origin.is_own_in_workers(name) or bool(origin.import_source(name, origin.namespace[name]))

    def _measure(self, value: object) -> inspection.Measurement:
        if id(value) not in self._measured:
            self._measured[id(value)] = value, inspection.measure(value)
        return self._measured[id(value)][1]


def read_by_setup(setup: Definition) -> list[str]:
    """The globals that a set-up cell reads."""
    return [name for name in setup.recipe.inputs if isinstance(name, str)]


def _is_worth_listing(value: object) -> bool:
    """Whether a global belongs under "Takes along".

    Data does, and so does an unmarked helper, which travels as a value. Portable and imported code do not.
    """
    return not is_code(value) or (is_notebook_function(value) and not registry.is_portable(value))


def _portable_bases(reader: object) -> Iterator[Definition]:
    if type(reader) is Definition and isinstance(reader.obj, type):
        yield from filter(None, map(registry.definition_of, reader.obj.__bases__))


def _held_by(reader: object) -> Iterator[tuple[str, object]]:
    """A definition's defaults, closures and class attributes, under the names that its source gives them."""
    pieces = reader.parts.values() if type(reader) is Definition else [reader]
    for part in [each for each in pieces if parts.is_instance(each, FunctionType | type)]:
        for (how, which), value in parts.slots_of(part):
            if how == parts.VARIABLE and not which.startswith("__"):
                is_wrapped = parts.is_instance(value, staticmethod | classmethod)
                yield f"{part.__qualname__}.{which}", value.__func__ if is_wrapped else value
            elif isinstance(part, FunctionType) and how in (parts.DEFAULT, parts.KEYWORD, parts.CELL):
                yield f"{_variable_name(part, how, which)} in {part.__name__}", value


def _variable_name(function: FunctionType, how: str, which: int | str) -> str:
    """The name of a function's default or closure cell. Only a keyword's default is known by name already."""
    code = function.__code__
    if isinstance(which, str):
        return which
    if how == parts.CELL:
        return code.co_freevars[which]
    first_with_default = code.co_argcount - len(function.__defaults__ or ())
    return code.co_varnames[max(first_with_default + which, 0)]
