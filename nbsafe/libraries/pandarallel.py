"""pandarallel. It pickles the function with dill, which leaves out its globals, and gives a `Pool` only the bytes.

The pool's adapter cannot see into those, so the call is announced where they are made. This runs in the kernel.
"""

from __future__ import annotations

import io
from types import SimpleNamespace
from typing import Any

from nbsafe.libraries import calls
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.libraries.multiprocessing.processes import start_method_named
from nbsafe.snapshot.pickling import by_value
from nbsafe.snapshot.route import Route


def hook_function_pickling(hooks: Hooks, module: Any) -> None:
    dill = module.dill
    # Only pandarallel's own name for dill is replaced.
    stand_in = SimpleNamespace(dumps=dill.dumps, loads=dill.loads, latest_call=None)
    hooks.patches.set_attribute(module, "dill", stand_in)

    class Pickler(dill.Pickler):  # type: ignore[name-defined, misc]
        pass

    by_value.extend(hooks.patches, Pickler)

    def pickled(obj: object) -> bytes:
        Pickler(file := io.BytesIO()).dump(obj)
        return file.getvalue()

    @hooks.around(stand_in, "dumps")
    def dumps(proceed: Proceed, function: object) -> Any:
        method = start_method_named(module.CONTEXT.get_start_method())
        call = calls.begin(hooks, Route("pandarallel", "dill", method, trial=pickled), {"task": function})
        if method == "fork" or not call.take_values(function):  # it forks new workers for each call
            return proceed(function)
        stand_in.latest_call = call  # its files must last until the workers have read them
        with call:
            return pickled(function)
