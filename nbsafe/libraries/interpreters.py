"""The adapter for `InterpreterPoolExecutor`, from Python 3.14.

Each worker is an interpreter inside the kernel's process, with a `__main__` of its own. So it lacks the notebook's
code, just as a spawned process does.
"""

from __future__ import annotations

import builtins
import re
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from nbsafe.definitions import registry
from nbsafe.definitions.source.bytecode import global_use
from nbsafe.libraries import calls
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.libraries.listener import Objects
from nbsafe.snapshot.route import Route

# It pickles only what it cannot share as it is, so there is no trial, and a real worker decides.
_ROUTE = Route("InterpreterPoolExecutor.submit", reports=True)
_NOT_LOADED = "args not shareable"


def hook_executor(hooks: Hooks, module: Any) -> None:
    @hooks.around(module.InterpreterPoolExecutor, "submit")
    def submit(proceed: Proceed, executor: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = calls.begin(hooks, _ROUTE._replace(pool=executor), _pickled_parts(fn, args, kwargs))
        fn, args, kwargs = calls.send(call, (fn, args, kwargs))
        return proceed(executor, fn, *args, **kwargs)

    @hooks.around(module.WorkerContext, "run")
    def run(proceed: Proceed, context: Any, task: Any) -> Any:
        try:
            return proceed(context, task)
        except module.interpreters.NotShareableError as error:
            objects = _pickled_parts(*calls.unwrap(task))
            if str(error) == _NOT_LOADED:
                raised = re.match(r"\w+(?=: )", str(error.__cause__))  # only its text comes back
                hooks.cannot_load(_ROUTE, objects, raised[0] if raised else type(error).__name__)
            else:
                hooks.cannot_pickle(_ROUTE, objects, error)
            raise


def _pickled_parts(function: object, args: Iterable[object], kwargs: dict[str, object]) -> Objects:
    """Give the objects for the guard, without those that the executor does not pickle."""
    objects: Objects = {} if _goes_as_code(function) else {"task": function}
    return {**objects, "args": tuple(None if _goes_as_code(each) else each for each in args), "kwargs": kwargs}


def _goes_as_code(obj: object) -> bool:
    """A function that needs no globals is shared as it is, even from an unmarked cell."""
    if type(obj) is not FunctionType or obj.__closure__ or obj.__defaults__ or obj.__kwdefaults__:
        return False
    names = global_use(obj.__code__).names
    return not registry.is_portable(obj) and all(n in vars(builtins) and n not in obj.__globals__ for n in names)
