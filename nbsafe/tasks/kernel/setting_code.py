"""Follows a setting that holds the notebook's code, whose effect can change while it stays the same object.

pd.options.display.float_format = lambda x: f"{x:.{DIGITS}f}"
"""

from __future__ import annotations

import contextlib
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from nbsafe.definitions.parts import ATOMS, is_importable
from nbsafe.definitions.source.bytecode import usage_of
from nbsafe.tasks.kernel.readings import Reading
from nbsafe.tasks.settings import GROUPS, Check


def watch(reading: Reading) -> Check:
    """A check that all such code would be pickled as it would now."""
    values = [value for name, part in reading.items() if not GROUPS[name].is_plain for value in part.values.values()]
    values += [each for value in values if type(value) is dict for each in value.values()]
    return Check.of_all([check for each in filter(callable, values) for check in _checks_of(each)])


def _checks_of(code: Any) -> list[Check]:
    cls = type(code)
    if cls is not FunctionType:
        if cls not in (MethodType, partial) and (cls.__module__ == "builtins" or is_importable(cls)):
            return []
    elif is_importable(code):
        return []
    elif not code.__closure__:  # the usual kind needs no pickle at each `submit`
        checks = [Check.of_result(code.__globals__.get, name) for name in usage_of(code.__code__).reads]
        if all(type(each.first) in (*ATOMS, ModuleType) or is_importable(each.first) for each in checks):
            return checks
    return [Check.of_result(_pickle_of, code)]


def _pickle_of(code: object) -> bytes | None:
    import cloudpickle

    with contextlib.suppress(Exception):  # the user is told when it is to be sent
        return bytes(cloudpickle.dumps(code))
    return None
