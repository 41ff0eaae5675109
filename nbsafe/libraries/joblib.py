"""The adapter for joblib, in the kernel.

joblib starts no workers itself: it hands batches to loky, a `Pool` or Dask, whose adapters do the sending. This one
makes the `Call` that all the batches of one `Parallel` call share, and follows that call to its end.
"""

from __future__ import annotations

import dis
import operator
import weakref
from types import GeneratorType
from typing import Any

from nbsafe.hooks.state import ProcessState
from nbsafe.libraries import calls
from nbsafe.libraries.hooks import Hooks, Proceed, setting
from nbsafe.snapshot.call import Call
from nbsafe.snapshot.pickling import by_value
from nbsafe.snapshot.route import Route
from nbsafe.tasks.progress import Sweep

NAME = "joblib.Parallel"


class _OpenCalls(ProcessState):
    """The call that each `Parallel` object is running. They outlive `%reload_ext`, as a generator of results may."""

    def __init__(self) -> None:
        self.by_parallel: weakref.WeakKeyDictionary[Any, Call] = weakref.WeakKeyDictionary()


def hook_parallel(hooks: Hooks, module: Any) -> None:
    open_calls = _OpenCalls.here().by_parallel

    @hooks.around(module.Parallel, "__call__")
    def run(proceed: Proceed, parallel: Any, /, iterable: Any) -> Any:
        if getattr(parallel, "_running", False):  # joblib refuses this
            return proceed(parallel, iterable)
        is_lazy = parallel.return_generator  # the notebook then goes on running while later tasks wait
        sweep, length, reference = Sweep(is_lazy=is_lazy), _length_of(iterable), weakref.ref(parallel)
        sweep.total = lambda: length
        sweep.is_abandoned = lambda: reference() is None  # with the generator of its results
        call = open_calls[parallel] = Call(Route(NAME), sweep)
        call.must_search_arguments, call.later_work = is_lazy, iterable if is_lazy else None
        if is_lazy:
            results = proceed(parallel, iterable)
            return sweep.follow(results) if call.is_portable else results
        with sweep:
            return proceed(parallel, iterable)

    # By now the backend is chosen, and joblib has drawn the tasks itself. `n_jobs=1` never gets here.
    @hooks.around(module.Parallel, "_dispatch")
    def dispatch(proceed: Proceed, parallel: Any, batch: Any) -> Any:
        """Offer the call, as `outer_call`, to the adapter of whichever pool gets this batch. Threads need none."""
        call = None if getattr(parallel._backend, "uses_threads", False) else open_calls.get(parallel)
        if call is not None and not call.has_begun:
            options = getattr(parallel, "_backend_kwargs", None) or getattr(parallel, "_backend_args", {})
            call.route = Route(NAME, maps_arrays_over=options.get("max_nbytes") if options.get("mmap_mode") else None)
        with setting(calls.outer_call, call):
            return proceed(parallel, batch)

    @hooks.around(module.Parallel, "_terminate_and_reset")
    def finish(proceed: Proceed, parallel: Any) -> Any:
        """A `Parallel` object may be kept, and its call's temporary files should not be."""
        call = open_calls.pop(parallel, None)
        if call is not None and not parallel._exception:
            call.sweep.all_sent(call.items_sent)
        return proceed(parallel)


def _length_of(tasks: Any) -> int | None:
    """Give the number of tasks, if it can be known without drawing them.

    That includes the usual `delayed(f)(x) for x in items`: with one `for` and no `if`, it gives a task for each item.
    """
    if type(tasks) is GeneratorType and tasks.gi_code.co_name == "<genexpr>" and tasks.gi_frame is not None:
        steps = [each.opname for each in dis.get_instructions(tasks.gi_code)]
        is_one_for_each = steps.count("FOR_ITER") == 1 and not any("JUMP" in each and "IF" in each for each in steps)
        return _length_of(tasks.gi_frame.f_locals.get(".0")) if is_one_for_each else None
    return operator.length_hint(tasks) or None if type(tasks).__module__ == "builtins" else None


def hook_pool_pickler(hooks: Hooks, module: Any) -> None:
    """The "multiprocessing" backend has a pickler class of its own."""
    by_value.extend(hooks.patches, module.CustomizablePickler)
