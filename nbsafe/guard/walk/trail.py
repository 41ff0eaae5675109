"""The way from a call to an object, and how it reads: `task → fetch → DATABASE`, `args[0].config["sources"][0]`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from nbsafe.guard.objects import ATOMS, is_a, is_from_notebook, is_one_of, own_name, variables

# A "hidden" step is a detail of pickling that the user could not type, such as an argument of `__reduce__`.
# A "key" is a member of a set or a key of a dict.
Step = Literal["root", "name", "attribute", "item", "key", "hidden"]

# Keys are data and may be secret, so only those that look like field names are shown.
_FIELD_NAME = re.compile(r"[^\W\d](?:[^\W\d]|[ .-]){0,29}\d{0,2}")
_ITEMS_SEARCHED = 2000
_MOST_PARTS = 12
_LONGEST_PART = 160


class Trail(NamedTuple):
    obj: object
    step: Step
    key: object
    parent: Trail | None = None

    def to(self, obj: object, step: Step, key: object = None) -> Trail:
        return Trail(obj, step, key, self)

    def upwards(self) -> Iterator[Trail]:
        trail: Trail | None = self
        while trail is not None:
            yield trail
            trail = trail.parent

    def downwards(self) -> list[Trail]:
        return list(self.upwards())[::-1]

    @property
    def root(self) -> str:
        return str(self.downwards()[0].key)


class Namer:
    """Words trails with the names that the notebook has for the objects on them."""

    def __init__(self) -> None:
        self._variables = variables()
        self._names: dict[int, str] = {}
        for name, value in self._variables.items():
            is_shared_constant = is_one_of(value, ATOMS) or (type(value) is tuple and not value)
            if not is_shared_constant and (id(value) not in self._names or name == own_name(value)):
                self._names[id(value)] = name

    def variable(self, obj: object) -> str | None:
        return self._names.get(id(obj))

    def name(self, obj: object) -> str:
        """What to call a function or class."""
        qualified = own_name(obj) or type(obj).__name__
        return self.variable(obj) or qualified.rpartition("<locals>.")[2].replace("<lambda>", "lambda")

    def parts(self, trail: Trail) -> list[str]:
        parts: list[str] = []
        is_internal = False
        for each in trail.downwards():
            is_internal = each.step == "hidden" or (is_internal and each.step in ("item", "key"))
            if each.step in ("root", "name"):
                parts.append(str(each.key))
            elif each.step == "attribute":
                parts[-1] += f".{each.key}"
            elif not is_internal:
                parts[-1] += _subscript(each.key)
            label = None if each.step == "name" else self._label(each, is_named=len(parts) > 1)
            if each.step == "attribute" and len(parts) == 1 and each.parent and _is_argument(each.parent):
                parts = [parts[0].rpartition(".")[0], f"{type(each.parent.obj).__name__}(…).{each.key}"]
            if label and parts[-1] == f"{label}(…)":
                parts[-1] = label
            elif label and label.rpartition(".")[2] != parts[-1].rpartition(".")[2]:
                parts.append(label)
        if len(parts) > _MOST_PARTS:
            parts[_MOST_PARTS // 2 : -_MOST_PARTS // 2] = ["…"]
        return [part if len(part) <= _LONGEST_PART else _shortened(part) for part in parts]

    def _label(self, trail: Trail, is_named: bool) -> str | None:
        obj = trail.obj
        if variable := self.variable(obj):
            return variable
        if is_from_notebook(obj) and (name := own_name(obj)):
            if "<" not in name:
                return self.name(obj)
            return (
                None if trail.step == "attribute" else (not is_named and self.place_in_variable(obj)) or self.name(obj)
            )
        if is_named or is_one_of(obj, ATOMS) or is_a(obj, type):
            return None
        return self.place_in_variable(obj) or (f"{type(obj).__name__}(…)" if is_from_notebook(obj) else None)

    def place_in_variable(self, obj: object) -> str | None:
        """`jobs[199]`, for an argument that was taken from the notebook's list `jobs`."""
        if type(obj) is tuple and not obj:
            return None
        for name, value in self._variables.items():
            if is_one_of(value, (list, tuple, dict)):
                items = value.items() if type(value) is dict else enumerate(value)
                for key, item in list(islice(items, _ITEMS_SEARCHED)):
                    if item is obj:
                        return name + _subscript(key)
        return None


def _is_argument(trail: Trail) -> bool:
    return trail.step == "item" and trail.parent is not None and trail.parent.step == "root"


def _shortened(part: str) -> str:
    return f"{part[: _LONGEST_PART // 4]} … {part[-_LONGEST_PART // 4 :]}"


def _subscript(key: object) -> str:
    if type(key) is int and abs(key) < 100_000:
        return f"[{key}]"
    return f'["{key}"]' if type(key) is str and _FIELD_NAME.fullmatch(key) else "[…]"
