"""How Python spells the way to a part of a definition, and a change to one of its slots."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from nbsafe.definitions import parts
from nbsafe.definitions.parts import ABSENT
from nbsafe.definitions.registry import Definition
from nbsafe.notebook.magics.export.recorded import Slot
from nbsafe.notebook.magics.export.source_text import is_name
from nbsafe.snapshot.records import Path


def spelled(name: str, definition: Definition, path: Path) -> str:
    """An expression for one part of the definition that has this name."""
    text = name
    for depth, (how, which) in enumerate(path, 1):
        part = definition.parts.get(path[:depth])
        if how == parts.DISPATCH:
            kinds = list(definition.parts[path[: depth - 1]].registry.values())
            text = f"[*{text}.registry.values()][{kinds.index(part)}]"
        elif how == parts.VARIABLE and not (isinstance(part, FunctionType | type) and is_name(which)):
            text += f".__dict__[{which!r}]"  # a descriptor, such as a property
        else:
            text = _step(text, how, which)
    return text


def _step(text: str, how: str, which: Any) -> str:
    if how == parts.CELL:
        return f"{text}.__closure__[{which}].cell_contents"
    if how == parts.DEFAULT:
        return f"{text}.__defaults__[{which}]"
    if how == parts.KEYWORD:
        return f"{text}.__kwdefaults__[{which!r}]"
    return f"{text}.{which}" if is_name(which) else f"getattr({text}, {which!r})"


def assignment(part: str, slot: Slot, value: str) -> str:
    """The statement that gives the slot its present value. `part` and `value` are expressions."""
    how, which = slot.step
    if how == parts.DISPATCH:
        return f"(lambda generic, case, kinds: [generic.register(kind, case) for kind in kinds])({part}, *{value})"
    if how == parts.VIRTUAL:
        return f"{part}.register({value})"
    if how == parts.DEFAULT:
        defaults = f"{part}.__defaults__"
        return f"{defaults} = (*{defaults}[:{which}], {value}, *{defaults}[{which + 1}:])"
    if how in (parts.VARIABLE, parts.ATTRIBUTE) and not is_name(which):
        return f"delattr({part}, {which!r})" if slot.value is ABSENT else f"setattr({part}, {which!r}, {value})"
    return f"del {_step(part, how, which)}" if slot.value is ABSENT else f"{_step(part, how, which)} = {value}"


def label_of(slot: Slot) -> str:
    return slot.definition.name + parts.label_of(slot.path, slot.step)
