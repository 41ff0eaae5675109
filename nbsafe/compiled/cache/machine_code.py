"""Turning what numba compiled into bytes, and back, where that is safe."""

from __future__ import annotations

import copy
import functools
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from llvmlite import binding
from numba.core import compiler, environment, typing, utils

from nbsafe.compiled.cache import class_tokens, recursion, runtime, symbols, threads
from nbsafe.hooks.state import InheritedState

_ENVIRONMENT = "_ZN08NumbaEnv"  # every function has one such symbol, which stays even when it is inlined


class _Loaded(InheritedState):
    def __init__(self) -> None:
        self.environments: list[object] = []  # machine code points at them, and several dispatchers may load it


class Unsafe(Exception):
    """This code would not work, or would do something else, in another process."""


class _Saved(NamedTuple):
    library: tuple[Any, ...]
    descriptor: Any
    return_type: Any
    starters: list[Callable[[], object]]  # what numba runs before it loads code, such as to start its threads
    environments: dict[str, list[object]]  # the constants of each
    boxes: list[str]
    external_symbols: list[str]
    own_symbols: list[str]


def linker(tokens: set[str]) -> Callable[[Any], str]:
    """Gives the token of a class, provided that it is one of those that the cache key vouches for."""

    def link(obj: object) -> str:
        if (token := class_tokens.token_of(obj)) not in tokens:
            raise Unsafe("a signature holds a class that the key does not cover")
        return token

    return link


def variables_of(result: Any) -> set[str]:
    return {variable.name for variable in result.library._final_module.global_variables}


def dump(result: Any, arguments: tuple[Any, ...], tokens: set[str]) -> bytes:
    """The argument types are left out: whoever loads it has them, and a copy of a default's type would be another."""
    if result.objectmode or result.lifted or result.type_annotation.func_id.is_generator:
        raise Unsafe("it needs Python objects that only compiling makes")
    if not tuple(result.signature.args) == tuple(result.fndesc.argtypes) == arguments:
        raise Unsafe("numba compiled it for other types than were asked for")
    module, variables = result.library._final_module, sorted(variables_of(result))
    for name in variables:
        _check_symbol(name, tokens)
    descriptor = copy.copy(result.fndesc)
    descriptor.typemap = descriptor.calltypes = descriptor.global_dict = descriptor.modname = descriptor.argtypes = None
    found = [environment.lookup_environment(name) for name in variables if name.startswith(_ENVIRONMENT)]
    declared = [each.name for each in (*module.functions, *module.global_variables) if each.is_declaration]
    linked = result.library._get_module_for_linking()
    saved = _Saved(
        result.library.serialize_using_object_code(),
        descriptor,
        result.signature.return_type,
        list(dict.fromkeys([*result.reload_init, *getattr(result.library, "_reload_init", ())])),
        {each.env_name: each.consts for each in (result.environment, *found) if each is not None},
        [name.removeprefix(class_tokens.BOX_SYMBOL) for name in variables if name.startswith(class_tokens.BOX_SYMBOL)],
        [name for name in declared if binding.address_of_symbol(name)],
        [each.name for each in (*linked.functions, *linked.global_variables) if not each.is_declaration],
    )
    try:
        return class_tokens.dumps(saved, linker(tokens))
    except class_tokens.Unlinkable as held:
        raise Unsafe(f"its signature holds {held}, an object of this process") from None


def _check_symbol(name: str, tokens: set[str]) -> None:
    if name.startswith((class_tokens.BOX_SYMBOL, class_tokens.TOKEN_SYMBOL)):
        if name.removeprefix(class_tokens.BOX_SYMBOL).removeprefix(class_tokens.TOKEN_SYMBOL) not in tokens:
            raise Unsafe("it holds a class that the key does not cover")
    elif name.startswith(("numba.dynamic.globals", class_tokens.UNLINKED_SYMBOL)):
        raise Unsafe("it holds an object of this process")
    elif name.startswith(".numba.unresolved$"):
        raise Unsafe("it calls itself through another function or with other types, which only compiling links")
    elif name.startswith(_ENVIRONMENT) and symbols.may_clash(name):
        raise Unsafe("it holds code that was compiled before nbsafe was loaded")


def load(data: bytes, function: FunctionType, arguments: tuple[Any, ...], context: Any) -> Any:
    """Unlike numba's own cache, this does not start the compiler, which takes longer than importing numba."""
    runtime.start(context)
    saved: _Saved = pickle.loads(data)
    for token in saved.boxes:
        class_tokens.bind_box(token)
    threads.start_for(saved.external_symbols, saved.starters)
    _require(saved.external_symbols, context)
    descriptor = saved.descriptor
    descriptor.argtypes = arguments
    descriptor.modname = utils._dynamic_modname if function.__module__ is None else str(function.__module__)
    environments = {name: _environment(name, constants, function) for name, constants in saved.environments.items()}
    library = _library(saved, context.codegen())
    if hasattr(library, "_reload_init"):  # newer releases of numba pass these on to its callers
        library._reload_init.update(saved.starters)
    own = environments[descriptor.env_name]
    entry_point = context.get_executable(library, descriptor, own)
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
        environment=own,
        referenced_envs=tuple(environments.values()),
        reload_init=saved.starters,
    )
    recursion.announce(result)
    return result


def _library(saved: _Saved, codegen: Any) -> Any:
    """numba would parse the bitcode and list its symbols, which is most of a load. Only compiling a caller needs it."""
    name, form, (object_code, bitcode) = saved.library
    known = getattr(codegen._engine, "_defined_symbols", None)
    if type(known) is not set or not hasattr(codegen._library_class, "_get_module_for_linking"):
        return codegen.unserialize_library(saved.library)
    library = codegen.unserialize_library((name, form, (object_code, binding.parse_assembly("").as_bitcode())))
    library._shared_module = None
    library._get_module_for_linking = functools.cache(functools.partial(binding.parse_bitcode, bitcode))
    known.update(saved.own_symbols)
    return library


def _require(names: list[str], context: Any) -> None:
    """LLVM ends the process if it loads code that needs a symbol it cannot find."""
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
