"""The notebook's own variables, as opposed to IPython's, for the magics that list them or take their names."""

from __future__ import annotations

import difflib
import re

from nbsafe.definitions import registry
from nbsafe.definitions.parts import ABSENT, is_notebook_function
from nbsafe.snapshot.pickling.by_value import goes_by_value
from nbsafe.snapshot.sending.origin import Origin

_OUTPUT_OR_INPUT = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|__\w+__")


def user_variables(origin: Origin) -> dict[str, object]:
    """The namespace without `In`, `Out`, `_3` and the rest of what IPython puts there."""
    return {
        name: value
        for name, value in list(origin.namespace.items())
        if isinstance(name, str)
        and not _OUTPUT_OR_INPUT.fullmatch(name)
        and origin.shell_values.get(name, ABSENT) is not value
    }


def travels_as_code(value: object) -> bool:
    """Whether it is a portable definition, or a lambda or class that goes by value because portable code made it."""
    is_own = is_notebook_function(value) or (issubclass(type(value), type) and value.__module__ == "__main__")
    return registry.is_portable(value) or (is_own and goes_by_value(value))


def not_defined(name: str, origin: Origin) -> str:
    """What to tell a user who gave a name that does not exist."""
    similar = difflib.get_close_matches(name, user_variables(origin), n=1)
    return f"`{name}` is not defined." + (f" Did you mean `{similar[0]}`?" if similar else " Has its cell run?")
