"""Turning what numba compiled into bytes, and back, where that is safe."""

from __future__ import annotations

import copy
import pickle
from types import FunctionType
from typing import Any, NamedTuple

from llvmlite import binding
from numba.core import compiler, environment, utils
from numba.core.runtime import rtsys
from numba.np.ufunc import parallel

from nbsafe.compiled.cache import class_tokens, symbols
from nbsafe.runtime.state import InheritedState

_ENVIRONMENT = "_ZN08NumbaEnv"  # every function has one such symbol, which stays even when it is inlined
_THREAD_SYMBOLS = {"numba_parallel_for", "get_num_threads", "get_thread_id", "get_parallel_chunksize"}


class _Loaded(InheritedState):
    def __init__(self) -> None:
        self.environments: list[object] = []  # machine code points at them, and several dispatchers may load it


class Unsafe(Exception):
    """This code would not work, or would do something else, in another process."""


class _Saved(NamedTuple):
    library: tuple[Any, ...]
    descriptor: Any
    signature: Any
    environments: dict[str, list[object]]  # the constants of each
    boxes: list[str]
    external_symbols: list[str]


def dump(result: Any, tokens: set[str]) -> bytes:
    """`tokens` are those that the cache key vouches for."""
    if result.objectmode or result.lifted or result.type_annotation.func_id.is_generator:
        raise Unsafe("it needs Python objects that only compiling makes")
    module = result.library._final_module
    variables = [variable.name for variable in module.global_variables]
    for name in variables:
        _check_symbol(name, tokens)

    def link(obj: object) -> str:
        if (token := class_tokens.token_of(obj)) not in tokens:
            raise Unsafe("its signature holds a class that the key does not cover")
        return token

    descriptor = copy.copy(result.fndesc)
    descriptor.typemap = descriptor.calltypes = descriptor.global_dict = descriptor.modname = None
    found = [environment.lookup_environment(name) for name in variables if name.startswith(_ENVIRONMENT)]
    declared = [each.name for each in (*module.functions, *module.global_variables) if each.is_declaration]
    saved = _Saved(
        result.library.serialize_using_object_code(),
        descriptor,
        result.signature.replace(pysig=None),
        {each.env_name: each.consts for each in (result.environment, *found) if each is not None},
        [name.removeprefix(class_tokens.BOX_SYMBOL) for name in variables if name.startswith(class_tokens.BOX_SYMBOL)],
        [name for name in declared if binding.address_of_symbol(name)],
    )
    try:
        return class_tokens.dumps(saved, link)
    except class_tokens.Unlinkable as held:
        raise Unsafe(f"its signature holds {held}, an object of this process") from None


def _check_symbol(name: str, tokens: set[str]) -> None:
    if name.startswith((class_tokens.BOX_SYMBOL, class_tokens.TOKEN_SYMBOL)):
        if name.removeprefix(class_tokens.BOX_SYMBOL).removeprefix(class_tokens.TOKEN_SYMBOL) not in tokens:
            raise Unsafe("it holds a class that the key does not cover")
    elif name.startswith(("numba.dynamic.globals", class_tokens.UNLINKED_SYMBOL)):
        raise Unsafe("it holds an object of this process")
    elif name.startswith(".numba.unresolved$"):
        raise Unsafe("it is mutually recursive, and numba links that only as it compiles")
    elif name.startswith(_ENVIRONMENT) and symbols.may_clash(name):
        raise Unsafe("it holds code that was compiled before nbsafe was loaded")


def load(data: bytes, function: FunctionType, context: Any) -> Any:
    """Unlike numba's own cache, this does not start the compiler, which takes longer than importing numba."""
    rtsys.initialize(context)
    saved: _Saved = pickle.loads(data)
    for token in saved.boxes:
        class_tokens.bind_box(token)
    _require(saved.external_symbols, context)
    descriptor = saved.descriptor
    descriptor.modname = utils._dynamic_modname if function.__module__ is None else str(function.__module__)
    environments = {name: _environment(name, constants, function) for name, constants in saved.environments.items()}
    library = context.codegen().unserialize_library(saved.library)
    own = environments[descriptor.env_name]
    entry_point = context.get_executable(library, descriptor, own)
    for name, each in environments.items():
        library.codegen.set_env(name, each)
    return compiler.compile_result(
        typing_context=context.typing_context,
        target_context=context,
        entry_point=entry_point,
        signature=saved.signature,
        objectmode=False,
        lifted=(),
        fndesc=descriptor,
        library=library,
        environment=own,
        referenced_envs=tuple(environments.values()),
        reload_init=[],
    )


def _require(names: list[str], context: Any) -> None:
    """LLVM ends the process if it loads code that needs a symbol it cannot find."""
    if _THREAD_SYMBOLS.intersection(names):
        parallel._launch_threads()
    if not all(map(binding.address_of_symbol, names)):
        context.refresh()
        if not all(map(binding.address_of_symbol, names)):
            raise Unsafe("it calls a C function that this process has not loaded")


def _environment(name: str, constants: list[object], function: FunctionType) -> Any:
    found = environment.lookup_environment(name)
    if found is None:
        found = environment.Environment({"__name__": str(function.__module__)})  # only object mode reads its globals
        found.consts[:], found.env_name = constants, name
        environment.Environment._memo[name] = found
        _Loaded.here().environments.append(found)
    return found
