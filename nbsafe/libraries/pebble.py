"""pebble's `@concurrent.process`. It sends a function's name, for a spawned process to find by importing its module.

A portable function is sent itself instead, as under fork. For an unmarked one the guard is told.
This runs in the kernel.
"""

from __future__ import annotations

from typing import Any

from nbsafe.definitions import registry
from nbsafe.libraries.hooks import Hooks, Proceed
from nbsafe.libraries.multiprocessing.processes import start_method_named
from nbsafe.snapshot.pickling.by_value import goes_by_value
from nbsafe.snapshot.route import Route


def hook_decorator(hooks: Hooks, module: Any) -> None:
    @hooks.around(module, "maybe_install_trampoline")
    def choose_target(proceed: Proceed, function: Any, args: Any, start_method: str) -> Any:
        if start_method == "fork" or getattr(function, "__globals__", {}).get("__name__") != "__main__":
            return proceed(function, args, start_method)
        if registry.is_portable(function) or goes_by_value(function):
            return proceed(function, args, "fork")  # the function itself, which now needs no name
        route = Route("pebble", start_method=start_method_named(start_method), starts_process=True)
        hooks.sending_names(route, {function.__qualname__: function.__globals__.get(function.__qualname__, function)})
        return proceed(function, args, start_method)
