"""Turns what numba has compiled into bytes, and back, where that is safe.

This does the job of numba's `CompileResult._reduce` and `_rebuild`, with two differences. Classes are written as
tokens. And loading does not start numba's compiler, which takes longer than importing numba does.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import pickle
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any, NamedTuple

from llvmlite import binding
from numba.core import compiler, environment, typed_passes, typing, utils
from numba.core.runtime import nrtdynmod, rtsys
from numba.np.ufunc import parallel

from nbsafe.compiled.cache import class_tokens, files, symbols
from nbsafe.compiled.cache.compilations import Arguments, NotCacheable
from nbsafe.compiled.cache.files import CacheFile
from nbsafe.hooks.patches import Patches
from nbsafe.hooks.state import InheritedState

# The C functions that exist only once numba has started its threads.
_NEED_THREADS = frozenset({"numba_parallel_for", "get_num_threads", "get_thread_id", "get_parallel_chunksize"})


class _Environments(InheritedState):
    """Keeps alive the environments of loaded code. numba's `Environment` holds one function's Python constants.

    numba's table of them is weak, but machine code points at them, and outlives the function that loaded it.
    """

    def __init__(self) -> None:
        self.loaded: list[object] = []


class _MachineCode(NamedTuple):
    """All that `load` needs of a `CompileResult`, apart from the function and its argument types."""

    library: tuple[Any, ...]  # object code to run, and bitcode for callers to link to
    descriptor: Any  # numba's `FunctionDescriptor`
    return_type: Any
    starters: list[Callable[[], object]]  # numba's `reload_init`: what it runs before it loads code
    environments: dict[str, list[object]]  # by symbol: the Python constants of the function, and of each callee
    variables: list[str]
    # What the code needs the process to have, such as numba's C helpers; then what its bitcode defines.
    external_symbols: list[str]
    own_symbols: list[str]


def variables_of(result: Any) -> set[str]:
    """The names of the global variables in a compiled function, including those that came with its callees."""
    return {variable.name for variable in result.library._final_module.global_variables}


def dump(result: Any, arguments: Arguments, tokens: Collection[str]) -> bytes:
    """Saves a `CompileResult`, or raises NotCacheable. `tokens` are the classes that the key covers."""
    if result.objectmode or result.lifted or result.type_annotation.func_id.is_generator:
        raise NotCacheable("it needs Python objects that only compiling makes")
    if not tuple(result.signature.args) == tuple(result.fndesc.argtypes) == arguments:
        raise NotCacheable("numba compiled it for other types than were asked for")
    variables = sorted(variables_of(result))
    for name in variables:
        class_tokens.check_symbol(name, tokens)
        symbols.check_symbol(name)

    # Whoever loads it has the argument types, and a copy of a default's type would be another type.
    descriptor = copy.copy(result.fndesc)
    descriptor.typemap = descriptor.calltypes = descriptor.global_dict = descriptor.modname = descriptor.argtypes = None
    library = result.library
    environments = [environment.lookup_environment(name) for name in variables if name.startswith(symbols.ENVIRONMENT)]
    declared = [each.name for each in _symbols_in(library._final_module) if each.is_declaration]
    saved = _MachineCode(
        library=library.serialize_using_object_code(),
        descriptor=descriptor,
        return_type=result.signature.return_type,
        starters=list(dict.fromkeys([*result.reload_init, *getattr(library, "_reload_init", ())])),
        environments={each.env_name: each.consts for each in (result.environment, *environments) if each is not None},
        variables=variables,
        external_symbols=[name for name in declared if binding.address_of_symbol(name)],
        own_symbols=[each.name for each in _symbols_in(library._get_module_for_linking()) if not each.is_declaration],
    )
    return class_tokens.dumps(saved, tokens)


def _symbols_in(module: Any) -> list[Any]:
    return [*module.functions, *module.global_variables]


def load(data: bytes, function: FunctionType, arguments: Arguments, context: Any) -> Any:
    """Makes the `CompileResult` again. `start_runtime` must have been called."""
    saved: _MachineCode = pickle.loads(data)
    class_tokens.bind_boxes(saved.variables)
    _run_starters(saved)
    _require_symbols(saved.external_symbols, context)

    descriptor = saved.descriptor
    descriptor.argtypes = arguments
    descriptor.modname = utils._dynamic_modname if function.__module__ is None else str(function.__module__)
    environments = {name: _environment(name, constants, function) for name, constants in saved.environments.items()}
    own_environment = environments[descriptor.env_name]
    library = _load_library(saved, context.codegen())
    if hasattr(library, "_reload_init"):  # newer releases of numba pass these on to its callers
        library._reload_init.update(saved.starters)
    entry_point = context.get_executable(library, descriptor, own_environment)
    for name, each in environments.items():
        library.codegen.set_env(name, each)

    result = compiler.compile_result(
        typing_context=context.typing_context,
        target_context=context,
        entry_point=entry_point,
        signature=typing.signature(saved.return_type, *arguments),
        objectmode=False,
        lifted=(),
        fndesc=descriptor,
        library=library,
        environment=own_environment,
        referenced_envs=tuple(environments.values()),
        reload_init=saved.starters,
    )
    symbols.note_loaded(result)
    return result


def _run_starters(saved: _MachineCode) -> None:
    """Starts numba's threads just when compiling would have, and runs what extensions have asked for.

    numba's own starter goes with all `parallel=True` code, even if it has no parallel loop. Threads that were started
    for nothing can make a later fork unsafe.
    """
    if _NEED_THREADS.intersection(saved.external_symbols):
        parallel._launch_threads()
    for start in saved.starters:
        if start is not typed_passes._reload_parfors:
            start()


def _require_symbols(names: list[str], context: Any) -> None:
    """Raises NotCacheable unless this process has all these symbols. LLVM would end the process for a missing one."""
    if not all(map(binding.address_of_symbol, names)):
        context.refresh()  # starts the compiler, some of whose modules add symbols as they are imported
        if not all(map(binding.address_of_symbol, names)):
            raise NotCacheable("it calls a C function that this process has not loaded")


def _environment(name: str, constants: list[object], function: FunctionType) -> Any:
    """The environment for this symbol. One is made from the saved constants only if the process has none."""
    found = environment.lookup_environment(name)
    if found is None:
        found = environment.Environment({"__name__": str(function.__module__)})  # only object mode reads its globals
        found.consts[:], found.env_name = constants, name
        environment.Environment._memo[name] = found
        _Environments.here().loaded.append(found)
    return found


def _load_library(saved: _MachineCode, codegen: Any) -> Any:
    """Loads the object code, and leaves the bitcode unparsed until a caller is compiled.

    numba would parse it at once and list its symbols, which doubles the time of a load. So it is given empty bitcode,
    and told the symbols. If the private names for that have moved, it loads in the usual way.
    """
    name, form, (object_code, bitcode) = saved.library
    defined = getattr(codegen._engine, "_defined_symbols", None)
    if type(defined) is not set or not hasattr(codegen._library_class, "_get_module_for_linking"):
        return codegen.unserialize_library(saved.library)
    library = codegen.unserialize_library((name, form, (object_code, binding.parse_assembly("").as_bitcode())))
    library._shared_module = None
    library._get_module_for_linking = functools.cache(functools.partial(binding.parse_bitcode, bitcode))
    defined.update(saved.own_symbols)
    return library


def start_runtime(context: Any) -> None:
    """Starts numba's runtime, which counts references, from the cache. It does nothing if that has started.

    Each new worker would otherwise compile it, which takes longer than loading most functions.
    """
    patches = Patches()
    try:
        if hasattr(nrtdynmod, "create_nrt_module") and hasattr(nrtdynmod, "compile_nrt_functions"):
            patches.set_attribute(nrtdynmod, "compile_nrt_functions", _runtime_library)
        rtsys.initialize(context)
    finally:
        patches.undo()


def _runtime_library(context: Any) -> Any:
    """Does what `compile_nrt_functions` does, by way of the cache."""
    file = CacheFile(files.surroundings(context), ".runtime")
    if data := file.read():
        return context.codegen().unserialize_library(pickle.loads(data))
    module, library = nrtdynmod.create_nrt_module(context)
    library.enable_object_caching()
    library.add_ir_module(module)
    library.finalize()
    with contextlib.suppress(OSError):
        file.write(pickle.dumps(library.serialize_using_object_code()))
    return library
