"""The path from a call to an object, and the words for it: `task → fetch → DATABASE`, `args[0].config["sources"]`.

The walk makes an `ObjectPath` for every object that it meets, so a path is only a link to its parent. A `Namer` puts
one into words when a rule needs them. Those words never show a value, other than a key that looks like a field's name.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal, NamedTuple

from nbsafe.guard.objects import ATOMS, is_a, is_from_notebook, is_one_of, notebook, own_name, variables

Step = Literal[
    "root",  # one of the call's own objects, such as "task" or "args"
    "name",  # a global, a default or a closure's variable, which a function reads
    "attribute",
    "item",  # of a list, a tuple or a dict
    "key",  # a member of a set, or a key of a dict
    "hidden",  # a detail that the user could not type, such as an argument of `__reduce__`
]

# Keys are data and may be secret, so only those that look like field names are shown.
_FIELD_NAME = re.compile(r"[^\W\d](?:[^\W\d]|[ .-]){0,29}\d{0,2}")
_ITEMS_SEARCHED = 2000
_MOST_PARTS = 12
_LONGEST_PART = 160


class ObjectPath(NamedTuple):
    """An object, and the step by which the walk came to it from its parent."""

    obj: Any
    step: Step
    key: object  # the name, attribute or index of that step
    parent: ObjectPath | None = None

    def to(self, obj: object, step: Step, key: object = None) -> ObjectPath:
        return ObjectPath(obj, step, key, self)

    def upwards(self) -> Iterator[ObjectPath]:
        """This path, its parent's, and so on to the root."""
        path: ObjectPath | None = self
        while path is not None:
            yield path
            path = path.parent

    def downwards(self) -> list[ObjectPath]:
        return list(self.upwards())[::-1]

    @property
    def root(self) -> str:
        """Which of the call's own objects it starts from: "task", "args", "initializer" and so on."""
        return str(self.downwards()[0].key)

    @property
    def is_global(self) -> bool:
        """Whether its last step reads a variable of the notebook."""
        return self.step == "name" and notebook().get(str(self.key)) is self.obj

    def nearest_global(self) -> ObjectPath | None:
        """The path to the variable of the notebook that the object is, or is part of."""
        return next((path for path in self.upwards() if path.is_global), None)


class Namer:
    """Puts paths into words, using the names that the notebook has for the objects along them."""

    def __init__(self) -> None:
        self._variables = variables()
        self._names: dict[int, str] = {}
        for name, value in self._variables.items():
            # Python shares such objects, so after `n = 1` any other 1 would be called `n`. Where two variables hold
            # one object, the first wins, unless a later one is the object's own name.
            is_shared_constant = is_one_of(value, ATOMS) or (type(value) is tuple and not value)
            if not is_shared_constant and (id(value) not in self._names or name == own_name(value)):
                self._names[id(value)] = name

    def variable(self, obj: object) -> str | None:
        """A variable that holds this very object."""
        return self._names.get(id(obj))

    def name(self, obj: object) -> str:
        """What to call a function or class."""
        qualified = own_name(obj) or type(obj).__name__
        return self.variable(obj) or qualified.rpartition(">.")[2].replace("<lambda>", "lambda")

    def item_of_variable(self, obj: object) -> tuple[str, str] | None:
        """`("jobs", "[199]")`, for an object that was taken from the notebook's list `jobs`."""
        if type(obj) is tuple and not obj:
            return None
        for name, value in self._variables.items():
            if is_one_of(value, (list, tuple, dict)):
                items = value.items() if type(value) is dict else enumerate(value)
                for key, item in list(islice(items, _ITEMS_SEARCHED)):
                    if item is obj:
                        return name, _subscript(key)
        return None

    def parts(self, path: ObjectPath) -> list[str]:
        """The expressions that a diagnostic joins with arrows.

        An attribute or an item lengthens the last expression. A name starts a new one, and so does any object that
        the user would know by a name of its own.
        """
        parts: list[str] = []
        is_hidden = False  # an item of something hidden is hidden too
        for each in path.downwards():
            is_hidden = each.step == "hidden" or (is_hidden and each.step in ("item", "key"))
            if each.step in ("root", "name"):
                parts.append(str(each.key))
            elif each.step == "attribute":
                parts[-1] += f".{each.key}"
            elif not is_hidden:
                parts[-1] += _subscript(each.key)
            label = None if each.step == "name" else self._label(each, follows_a_name=len(parts) > 1)
            if each.step == "attribute" and len(parts) == 1 and each.parent and _is_argument(each.parent):
                # `args[0].lock` says too little, so it becomes `args[0] → Model(…).lock`.
                parts = [parts[0].rpartition(".")[0], f"{type(each.parent.obj).__name__}(…).{each.key}"]
            # A label starts a new expression, unless the last one ends in that name already.
            if label and parts[-1] == f"{label}(…)":
                parts[-1] = label
            elif label and label.rpartition(".")[2] != parts[-1].rpartition(".")[2]:
                parts.append(label)
        if len(parts) > _MOST_PARTS:
            parts[_MOST_PARTS // 2 : -_MOST_PARTS // 2] = ["…"]
        return [part if len(part) <= _LONGEST_PART else _shortened(part) for part in parts]

    def _label(self, path: ObjectPath, follows_a_name: bool) -> str | None:
        """What the user would call the object, if that says more than the steps to it do; otherwise None.

        In order of preference: a variable that holds it, its own name, its place in one of the notebook's containers
        (`jobs[199]`), or its class (`Model(…)`). The last two are not used if it `follows_a_name` on the path.
        """
        obj = path.obj
        if variable := self.variable(obj):
            return variable
        name = own_name(obj) if is_from_notebook(obj) else None
        if name and "<" not in name:  # neither a lambda nor local
            return self.name(obj)
        if name and path.step == "attribute":
            return None
        if not (follows_a_name or is_one_of(obj, ATOMS) or (is_a(obj, type) and not name)):
            if item := self.item_of_variable(obj):
                return "".join(item)
            if not name and is_from_notebook(obj):
                return f"{type(obj).__name__}(…)"
        return self.name(obj) if name else None


def _is_argument(path: ObjectPath) -> bool:
    return path.step == "item" and path.parent is not None and path.parent.step == "root"


def _shortened(part: str) -> str:
    return f"{part[: _LONGEST_PART // 4]} … {part[-_LONGEST_PART // 4 :]}"


def _subscript(key: object) -> str:
    if type(key) is int and abs(key) < 100_000:
        return f"[{key}]"
    return f'["{key}"]' if type(key) is str and _FIELD_NAME.fullmatch(key) else "[…]"
