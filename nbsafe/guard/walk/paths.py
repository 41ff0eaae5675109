"""The path from a call to an object, and the words for it: `task → fetch → DATABASE`, `args[0].config["sources"]`.

The walk makes a `Visit` for every object that it meets, so a path is only a link to its parent. It is put into words
when a rule needs them. Those words never show a value, other than a key that looks like a field's name.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal, NamedTuple

from nbsafe.guard.objects import is_constant, is_from_notebook, name_of, notebook, own_name, variable_of, variables

Step = Literal[
    "root",  # one of the call's own objects, such as "task" or "args"
    "name",  # a global, a default or a closure's variable, which a function reads
    "attribute",
    "item",  # of a container
    "hidden",  # a detail that the user could not type, such as an argument of `__reduce__`
]

# The way by which an object comes to be in the worker:
#
#   pickle, cloudpickle, dill   by the library's pickler
#   snapshot                    pickled by nbsafe, as a global of portable code
#   replayed                    made again in the worker, as part of a portable definition
#   kept                        a global of portable code that a forked worker has, and that nbsafe keeps up to date
#   inherited                   a forked worker has it as it was at the fork
#   imported                    part of a module that the worker imports
Way = Literal["pickle", "cloudpickle", "dill", "snapshot", "replayed", "kept", "inherited", "imported"]
PICKLED = frozenset({"pickle", "cloudpickle", "dill", "snapshot"})
BY_NBSAFE = frozenset({"snapshot", "replayed", "kept"})

# The roots of paths that run once in each worker, before its tasks.
INITIALIZERS = frozenset({"initializer", "initargs", "worker_init_fn"})

# Keys are data and may be secret, so only those that look like field names are shown.
_FIELD_NAME = re.compile(r"[^\W\d](?:[^\W\d]|[ .-]){0,29}\d{0,2}")
_ITEMS_SEARCHED = 2000
_LONGEST_PART = 160


class Visit(NamedTuple):
    """One object as the walk meets it: the step that led to it, and the way by which it gets to the worker."""

    obj: Any
    key: Any = None  # the name, attribute or index of that step
    step: Step = "root"
    parent: Visit | None = None
    way: Way = "pickle"
    used: bool = True  # False for what is sent only because its class is, such as a method that the task never calls
    in_global: str = ""  # the global of portable code that it is part of
    depth: int = 0  # the steps from the root

    def to(self, obj: object, step: Step = "hidden", key: object = None) -> Visit:
        """The visit to a part of this object, which travels in the same way."""
        return Visit(obj, key, step, self, self.way, self.used, self.in_global, self.depth + 1)

    def by(self, way: Way) -> Visit:
        return self._replace(way=way)

    def upwards(self) -> Iterator[Visit]:
        """This visit, its parent, and so on to the root."""
        visit: Visit | None = self
        while visit is not None:
            yield visit
            visit = visit.parent

    @property
    def holder(self) -> Any:
        """The object that led to this one, such as the function that reads a global. None at a root."""
        return self.parent.obj if self.parent else None

    @property
    def root(self) -> Any:
        """Which of the call's own objects the path starts from: "task", "args", "initializer" and so on."""
        return list(self.upwards())[-1].key

    @property
    def is_global(self) -> bool:
        """Whether this step reads a variable of the notebook."""
        return self.step == "name" and notebook().get(self.key) is self.obj

    def nearest_global(self) -> Visit | None:
        """The visit to the variable of the notebook that the object is, or is part of."""
        return next((visit for visit in self.upwards() if visit.is_global), None)

    def words(self, last: str = "") -> list[str]:
        """The expressions that a diagnostic joins with arrows. `last` is added, unless they end in it already.

        An attribute or an item lengthens the last expression. A name starts a new one, and so does any object that
        the user would know by a name of its own.
        """
        parts: list[str] = []
        is_hidden = False  # an item of something hidden is hidden too
        for visit in list(self.upwards())[::-1]:
            is_hidden = visit.step == "hidden" or (is_hidden and visit.step == "item")
            if visit.step in ("root", "name"):
                parts.append(visit.key)
            elif not is_hidden:
                parts[-1] += f".{visit.key}" if visit.step == "attribute" else _subscript(visit.key)
            label = "" if visit.step == "name" else _label(visit, follows_a_name=len(parts) > 1)
            if parts[-1] == f"{label}(…)":  # the step from an instance to its class
                parts[-1] = label
            elif label and label.rpartition(".")[2] != parts[-1].rpartition(".")[2]:
                parts.append(label)
        parts += [last] if last and parts[-1] != last else []
        return [part if len(part) <= _LONGEST_PART else f"{part[:_LONGEST_PART]}…" for part in parts]


def _label(visit: Visit, follows_a_name: bool) -> str:
    """What the user would call the object, if that says more than the steps to it do; otherwise "".

    In order of preference: a variable that holds it, its own name, its place in one of the notebook's containers
    (`jobs[199]`), the function that made a lambda, or its class (`Model(…)`). The last three are not used if it
    `follows_a_name` on the path.
    """
    obj = visit.obj
    name = own_name(obj) if is_from_notebook(obj) else ""
    if variable_of(obj) or (name and "<" not in name):  # neither a lambda nor local
        return name_of(obj)
    if follows_a_name:
        return name_of(obj) if name else ""
    if item := item_of_variable(obj):
        return "".join(item)
    if name.endswith(".<locals>.<lambda>"):
        return f"lambda in {name.partition('.<locals>')[0]}"
    if name:
        return name_of(obj)
    return f"{type(obj).__name__}(…)" if is_from_notebook(obj) else ""


def item_of_variable(obj: object) -> tuple[str, str] | None:
    """`("jobs", "[199]")`, for an object that was taken from the notebook's list `jobs`. None for any other."""
    for name, value in () if is_constant(obj) else variables().items():
        if any(type(value) is cls for cls in (list, tuple, dict)):
            items = list(islice(value.items() if type(value) is dict else enumerate(value), _ITEMS_SEARCHED))
            if keys := [key for key, item in items if item is obj]:
                return name, _subscript(keys[0])
    return None


def _subscript(key: object) -> str:
    if type(key) is int and abs(key) < 100_000:
        return f"[{key}]"
    return f'["{key}"]' if type(key) is str and _FIELD_NAME.fullmatch(key) else "[…]"
