"""What `%portable` shows, and the tooltip of a portable cell."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT, is_code, is_notebook_function, own_variables
from nbsafe.definitions.registry import Definition
from nbsafe.sending import inspection
from nbsafe.sending.origin import Origin


def current_definitions(origin: Origin) -> list[Definition]:
    """Those that the notebook still has a name for, in the order in which they were made."""
    found = {registry.definition_of(value) for name, value in list(origin.namespace.items()) if not _is_output(name)}
    return sorted((each for each in found if each and each.owner is origin), key=lambda each: each.recipe.serial)


def _is_output(name: object) -> bool:
    return not isinstance(name, str) or not name.strip("_0123456789")


def listing(origin: Origin, *, auto: bool) -> str:
    sizes = _Sizes(origin)
    rows = [("Name", "Kind", "Cell", "Module", "Takes along")]
    for definition in current_definitions(origin):
        taken = ", ".join(f"{name} ({sizes.of(name)})" for name in _globals_of([definition], origin))
        rows.append((definition.name, _kind(definition), definition.cell, definition.recipe.module, taken or "-"))
    rows += [(", ".join(setup.recipe.binds) or "-", "set-up cell", setup.cell, "-", "-") for setup in origin.setups]
    mode = "Every cell is portable; `%portable auto off` ends that.\n" if auto else ""
    if len(rows) == 1:
        return mode + "Nothing is portable yet." + ("" if auto else " Put %%portable on the first line of a cell.")
    return mode + table(rows)


def summarize(definitions: list[Definition]) -> dict[str, Any]:
    origin = definitions[0].owner if definitions else None
    if not isinstance(origin, Origin):
        return {"module": None, "definitions": [], "globals": []}
    sizes = _Sizes(origin)
    return {
        "module": definitions[0].recipe.module,
        "definitions": [definition.name for definition in definitions],
        "globals": [{"name": name, "size": sizes.of(name)} for name in _globals_of(definitions, origin)],
    }


def _globals_of(definitions: list[Definition], origin: Origin) -> list[str]:
    """The data that they read, themselves or through the notebook's other functions and classes."""
    names: dict[str, None] = {}
    seen: set[str] = set()
    readers: list[object] = list(definitions)
    for reader in readers:
        bases = getattr(reader.obj, "__mro__", ())[1:] if isinstance(reader, Definition) else ()
        readers += filter(None, map(registry.definition_of, bases[:1]))
        for name, value in inspection.reads_of(reader).items():
            if name not in seen:
                seen.add(name)
                readers.append(registry.definition_of(value) or registry.definition_of(type(value)) or value)
                is_unmarked_helper = is_notebook_function(value) and not registry.is_portable(value)
                if is_unmarked_helper or not (is_code(value) or origin.import_source(name, value)):
                    names[name] = None
    return sorted(names)


class _Sizes:
    """As pickled, which is what travels. Large arrays are measured without being copied."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._known: dict[str, str] = {}

    def of(self, name: str) -> str:
        if name not in self._known:
            value = self._origin.namespace.get(name, ABSENT)
            size = inspection.pickled_size(value)
            self._known[name] = "cannot be sent" if size is None else size_text(size)
        return self._known[name]


def _kind(definition: Definition) -> str:
    if "numba" in sys.modules:
        from nbsafe.compiled.kinds import kind_of

        if kind := kind_of(definition.obj):
            return str(kind.value)
    is_type = type(definition.obj).__module__ == "typing" and "__wrapped__" not in own_variables(definition.obj)
    return "type" if is_type else definition.kind


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5 or unit == "GB":
            break
        size /= 1000
    return f"{size:.3g} {unit}" if size < 999.5 else f"{size:.0f} {unit}"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
