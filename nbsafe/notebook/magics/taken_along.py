"""What goes to workers along with some definitions, and how large it is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import FunctionType

from nbsafe.definitions import parts, registry
from nbsafe.definitions.parts import ABSENT, is_code, is_notebook_function
from nbsafe.definitions.registry import Definition
from nbsafe.notebook.magics.tables import size_text
from nbsafe.snapshot.sending import inspection
from nbsafe.snapshot.sending.origin import Origin

_WORTH_NAMING = 10_000  # bytes, for a default or an attribute; every global is named


class TakenAlong:
    """Sizes are as pickled, which is what travels. Large arrays are measured without being copied."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._sizes: dict[int, int | None] = {}

    def by(self, senders: Sequence[object], names: Sequence[str] = ()) -> dict[str, str]:
        """Names and sizes, for some definitions or functions, and for these globals."""
        found: dict[str, object] = {}
        seen: set[str] = set()
        namespace = self._origin.namespace
        readers: list[object] = [None, *senders]
        for reader in readers:
            bases = getattr(reader.obj, "__mro__", ())[1:] if type(reader) is Definition else ()
            readers += filter(None, map(registry.definition_of, bases[:1]))
            found.update((label, value) for label, value in _held_by(reader) if self._is_worth_naming(value))
            reads = inspection.reads_of(reader) if reader is not None else {n: namespace.get(n, ABSENT) for n in names}
            for name, value in reads.items():
                if name not in seen and value is not ABSENT and value is not None:
                    readers.append(registry.definition_of(value) or registry.definition_of(type(value)) or value)
                if name not in seen and value is not ABSENT and self._is_data(name, value):
                    found[name] = value
                seen.add(name)
        sizes = {name: self._size(found[name]) for name in sorted(found)}
        return {name: "cannot be sent" if size is None else size_text(size) for name, size in sizes.items()}

    def _is_data(self, name: str, value: object) -> bool:
        is_unmarked_helper = is_notebook_function(value) and not registry.is_portable(value)
        return is_unmarked_helper or not (is_code(value) or self._origin.import_source(name, value))

    def _is_worth_naming(self, value: object) -> bool:
        return not is_code(value) and not hasattr(type(value), "__get__") and (self._size(value) or 0) >= _WORTH_NAMING

    def _size(self, value: object) -> int | None:
        if id(value) not in self._sizes:
            self._sizes[id(value)] = inspection.pickled_size(value)
        return self._sizes[id(value)]


def _held_by(sender: object) -> Iterator[tuple[str, object]]:
    """Its defaults, closures and class attributes, under the names that its source gives them."""
    pieces = sender.parts.values() if type(sender) is Definition else [sender]
    for part in [each for each in pieces if parts.is_instance(each, FunctionType | type)]:
        for (how, which), value in parts.slots_of(part):
            if how == parts.VARIABLE and not which.startswith("__"):
                yield f"{part.__qualname__}.{which}", value
            elif isinstance(part, FunctionType) and how in (parts.DEFAULT, parts.KEYWORD, parts.CELL):
                yield f"{_variable_name(part, how, which)} in {part.__name__}", value


def _variable_name(function: FunctionType, how: str, which: int | str) -> str:
    code = function.__code__
    if isinstance(which, str):
        return which
    if how == parts.CELL:
        return code.co_freevars[which]
    return code.co_varnames[max(code.co_argcount - len(function.__defaults__ or ()) + which, 0)]
