"""Follows a setting that holds the notebook's code, whose effect can change while it stays the same object.

pd.options.display.float_format = lambda x: f"{x:.{DIGITS}f}"
"""

from __future__ import annotations

import contextlib
import sys
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from nbsafe.analysis.bytecode import usage_of
from nbsafe.definitions.parts import is_importable
from nbsafe.tasks.kernel.readings import Reading
from nbsafe.tasks.settings import GROUPS, Check


def watch(reading: Reading) -> Check:
    """A check that all such code would be pickled as it would now."""
    values = [value for name, part in reading.items() if not GROUPS[name].is_plain for value in part.values.values()]
    values += [each for value in values if type(value) is dict for each in value.values()]
    return Check.of_all([Check.of_result(_pickle_of, each) for each in filter(callable, values) if _has_state(each)])


def _has_state(code: Any) -> bool:
    cls = type(code)
    if cls is not FunctionType:
        return cls in (MethodType, partial) or not (cls.__module__ == "builtins" or is_importable(cls))
    read = (code.__globals__.get(name, sys) for name in usage_of(code.__code__).reads)
    return not is_importable(code) and bool(code.__closure__ or any(type(each) is not ModuleType for each in read))


def _pickle_of(code: object) -> bytes | None:
    import cloudpickle

    with contextlib.suppress(Exception):  # the user is told when it is to be sent
        return bytes(cloudpickle.dumps(code))
    return None
