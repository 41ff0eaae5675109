"""Makes loading a function do to its callees and overloads what compiling it would have done.

    @vectorize
    def power(x): return x ** 30
    @register_jitable
    def gain(): return GAIN
    @njit
    def outer(x): return gain() * power(x)

Compiling `outer(1.0)` gives `power` a loop for floats, so that `power(10)` is a float from then on. It also makes code
for `gain`, with the `GAIN` of that moment, which numba gives to every later caller.

An entry therefore lists what its compilation asked for. Loading asks for the same, in order and under the same flags,
and mostly finds that in the cache too. The entry holds copies of its callees' code, so it is used only if this
process's callees turn out to have the same flags as those.

Another process has other objects, so an entry names each by its position among the dependencies. The key covers their
order.
"""

from __future__ import annotations

import pickle
from collections.abc import Collection
from typing import Any, NamedTuple

from numba.core import errors, types
from numba.core.registry import cpu_target
from numba.core.targetconfig import ConfigStack
from numba.core.typing import templates

from nbsafe.compiled import kinds, numba_types, patching
from nbsafe.compiled.cache import class_tokens, compilations
from nbsafe.compiled.cache.compilations import Arguments, Compilation, NotCacheable, OverloadUse
from nbsafe.compiled.cache.dependencies import Dependencies
from nbsafe.compiled.cache.descriptions import ValueDescriber, digest
from nbsafe.compiled.kinds import Kind
from nbsafe.hooks.patches import Patches

IN_A_CYCLE = "it calls itself through another function, or with other types"


# Functions


class Callee(NamedTuple):
    """One function that an entry's compilation asked for, in a form that another process can ask for again."""

    position: int
    arguments: bytes
    flags: dict[str, object] | None  # to ask under; None if its code must be there already
    lineage: str  # see `_lineage`


def list_callees(compilation: Compilation, dependencies: Dependencies, tokens: Collection[str]) -> list[Callee]:
    """What the entry for a finished compilation says of the functions that it asked for."""
    listed = []
    for callee, flags in _direct_callees(compilation, dependencies, {}).items():
        if any(each.compiler() is compilation.compiler() for each in _with_all_callees(callee, dependencies)):
            raise NotCacheable(IN_A_CYCLE)
        compiler = callee.compiler()
        arguments = _dump_types(callee.arguments, compiler, dependencies, tokens)
        plain_flags = None if flags is None else compilations.plain_flags(flags)
        listed.append(
            Callee(dependencies.position_of(compiler), arguments, plain_flags, _lineage(callee, dependencies))
        )
    return listed


def request_again(callees: list[Callee], caller: Compilation, dependencies: Dependencies) -> None:
    """Compiles or loads an entry's callees, in order, and records them as `caller`'s.

    Raises NotCacheable at the first that does not come out as the entry says. The earlier ones need no undoing, since
    compiling the caller would have asked for them too.
    """
    for callee in callees:
        compiler = dependencies.objects[callee.position]
        arguments = _load_types(callee.arguments, compiler, dependencies)
        flags = None if callee.flags is None else compilations.flags_from(callee.flags)
        if flags is not None and arguments not in compilations.of(compiler):
            try:
                with ConfigStack().enter(flags):
                    _compile(compiler, arguments, dependencies)
            except errors.NumbaError:  # compiling the caller will report it
                raise NotCacheable("a callee no longer compiles") from None
        present = compilations.of(compiler).get(arguments)
        if present is None or _lineage(present, dependencies) != callee.lineage:
            raise NotCacheable("a callee has other flags here than in the process that compiled it")
        caller.requests.setdefault(present, flags)


def _compile(compiler: Any, arguments: Arguments, dependencies: Dependencies) -> None:
    """Has a callee compiled for these types, unless it takes no new ones. That goes through the cache in its turn."""
    if kinds.kind_of(compiler) is Kind.FUNCTION:
        if kinds.is_lazy(compiler):
            compiler.compile(arguments)
        return
    for ufunc in dependencies.objects:  # it is a ufunc's kernel, and only the ufunc can add the loop around it
        if kinds.kind_of(ufunc) in kinds.UFUNCS and kinds.dispatcher_of(ufunc) is compiler and kinds.is_lazy(ufunc):
            item_types = tuple(each.dtype if isinstance(each, types.Array) else each for each in arguments)
            getattr(ufunc, kinds.ADD_LOOP)(item_types)


def _lineage(root: Compilation, dependencies: Dependencies) -> str:
    """A digest of the signature and flags of a compilation, and of all that it calls.

    The key cannot cover those flags, since they depend on who called each function first:

        @njit
        def reciprocal(x): return 1 / x
        @njit(error_model="numpy")
        def forgiving(x): return reciprocal(x)

    `forgiving(0.0)` gives inf in a new process, but raises ZeroDivisionError after `reciprocal(1.0)`.
    """
    describer = ValueDescriber(lambda obj: dependencies.position_of(obj) if obj in dependencies else None)
    outlines = {
        digest(describer.describe((each.compiler(), each.arguments, each.flags and each.flags.values())))
        for each in _with_all_callees(root, dependencies)
    }
    return digest(sorted(outlines))


def note_linked(compilation: Compilation, dependencies: Dependencies, symbols: set[str]) -> None:
    """Adds the callees that only the symbols in its code show.

    numba keeps the code that it makes for a stencil or inside an intrinsic. So only the first function that uses one
    asks for the functions that it calls.
    """
    known = _with_all_callees(compilation, dependencies)
    for compiler in dependencies.compilers():
        for other in compilations.of(compiler).values():
            if other not in known and (result := other.result()) is not None and result.fndesc.env_name in symbols:
                compilation.requests[other] = None


# Following the requests. A caller asks for a dependency either itself, or through implementations of overloads.


def _direct_callees(
    caller: Compilation, dependencies: Dependencies, passed: dict[Compilation, None]
) -> dict[Compilation, Any]:
    """The compilations of dependencies that `caller` asked for, each with the flags of the first request for it.

    An overload's implementation is not a dependency, so what it asked for counts as the caller's own. `passed` gets the
    caller, and the implementations on the way.
    """
    passed[caller] = None
    found: dict[Compilation, Any] = {}
    for callee, flags in caller.requests.items():
        if callee.compiler() in dependencies:
            found.setdefault(callee, flags)
        elif callee not in passed:
            for further, its_flags in _direct_callees(callee, dependencies, passed).items():
                found.setdefault(further, its_flags)
    return found


def _with_all_callees(root: Compilation, dependencies: Dependencies) -> list[Compilation]:
    """`root`, and every compilation of a dependency that it leads to, at any depth."""
    found = [root]
    for each in found:  # it grows
        found += [callee for callee in _direct_callees(each, dependencies, {}) if callee not in found]
    return found


# Overloads


class Overload(NamedTuple):
    """An entry's form of an `OverloadUse`, from which another process can ask for the same implementation."""

    position: int  # of the function that `@overload` decorates
    decoration: int  # which of its decorators, if it has several
    arguments: bytes
    keywords: tuple[str, ...]  # the names of the last arguments
    flags: bytes  # numba keeps one implementation for each set of them


def install(patches: Patches) -> None:
    """Records each use of one of the notebook's overloads, against the compilation in progress.

    numba keeps the implementations that it has made, so only the first use compiles. But every use calls `_get_impl`.
    """

    @patching.after(patches, templates._OverloadFunctionTemplate, "_get_impl")
    def note_overload(found: Any, self: Any, args: Any, kws: Any) -> None:
        implementation, _ = found
        if implementation is None or not compilations.in_progress():
            return
        if kinds.is_from_the_notebook(implementation.py_func) or kinds.is_from_the_notebook(self._overload_func):
            use = OverloadUse(type(self), (*args, *kws.values()), tuple(kws), ConfigStack.top_or_none())
            compilations.in_progress()[-1].overloads.append(use)


def list_overloads(compilation: Compilation, dependencies: Dependencies, tokens: Collection[str]) -> list[Overload]:
    """What the entry for a finished compilation says of the notebook's overloads that it used."""
    listed = []
    users: dict[Compilation, None] = {}
    _direct_callees(compilation, dependencies, users)
    uses = [use for user in users for use in user.overloads]
    for use in dict.fromkeys(uses):
        function, flags = use.template._overload_func, class_tokens.dumps(use.flags, tokens)
        if function not in dependencies or pickle.loads(flags) != use.flags:
            raise NotCacheable("it uses an overload that could not be found again")
        decoration = _templates_of(function).index(use.template)
        arguments = _dump_types(use.arguments, None, dependencies, tokens)
        listed.append(Overload(dependencies.position_of(function), decoration, arguments, use.keywords, flags))
    return listed


def request_overloads_again(overloads: list[Overload], dependencies: Dependencies) -> None:
    """Has numba make the implementations that an entry used, so that they freeze their globals now, as on a miss."""
    for overload in overloads:
        template = _templates_of(dependencies.objects[overload.position])[overload.decoration]
        arguments = _load_types(overload.arguments, None, dependencies)
        positional = len(arguments) - len(overload.keywords)
        named = dict(zip(overload.keywords, arguments[positional:], strict=True))
        try:
            with ConfigStack().enter(pickle.loads(overload.flags)):
                template(cpu_target.typing_context)._get_impl(arguments[:positional], named)
        except errors.NumbaError:  # compiling the caller will report it
            raise NotCacheable("an overload that it uses no longer compiles") from None


def _templates_of(function: object) -> list[Any]:
    """The classes that numba has made for `function`: one for each `@overload` that decorates it."""
    overloads = (each for each in templates.builtin_registry.functions if hasattr(each, "_get_impl"))
    return [each for each in overloads if each._overload_func is function]


# Argument types. That of a default, or of a function, goes by the object's identity, which a plain pickle would lose.


def _dump_types(arguments: Arguments, callee: Any, dependencies: Dependencies, tokens: Collection[str]) -> bytes:
    """Pickles the types of a call's arguments, or raises NotCacheable if they would not load as the same types.

    An argument that was left out is saved as "the default", to be read from `callee`. A numba function is saved as its
    position. `callee` is None for an overload.
    """

    def form_of(typ: Any) -> tuple[str, object]:
        if isinstance(typ, types.Omitted):
            return "default", None
        if isinstance(typ, types.Dispatcher) and typ.dispatcher in dependencies:
            return "function", dependencies.position_of(typ.dispatcher)
        return "type", typ  # that of any other function, such as `max`, is refused

    pickled = class_tokens.dumps([form_of(each) for each in arguments], tokens)
    if _load_types(pickled, callee, dependencies) != arguments:
        raise NotCacheable("it passes a type that would not be the same in another process")
    return pickled


def _load_types(pickled: bytes, callee: Any, dependencies: Dependencies) -> Arguments:
    def type_of(position: int, form: str, content: Any) -> Any:
        if form == "type":
            return content
        if form == "default":
            return numba_types.omitted(callee, position) if kinds.kind_of(callee) is Kind.FUNCTION else None
        return types.Dispatcher(dependencies.objects[content])

    return tuple(type_of(position, form, content) for position, (form, content) in enumerate(pickle.loads(pickled)))
