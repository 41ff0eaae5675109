"""Makes loading a function freeze the notebook's overloads, as compiling it would have.

    @register_jitable
    def gain(): return GAIN

numba keeps the code that it makes for `gain`, with the `GAIN` of that moment, and gives it to later callers. So an
entry lists the overloads that it used, and loading has numba take them again. Their code is cached too.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from numba.core import errors
from numba.core.registry import cpu_target
from numba.core.targetconfig import ConfigStack
from numba.core.typing import templates

from nbsafe.compiled.cache import argument_types, class_tokens
from nbsafe.compiled.cache.compilations import Compilation
from nbsafe.compiled.cache.inputs import Inputs
from nbsafe.compiled.cache.machine_code import Unsafe


class Overload(NamedTuple):
    position: int  # of the decorated function, among the inputs
    decoration: int  # which of them, for one that has several
    arguments: bytes
    keywords: tuple[str, ...]  # the names of the last arguments
    flags: bytes  # numba keeps one implementation for each set of them


def listed(users: list[Compilation], inputs: Inputs, link: Callable[[Any], str]) -> Iterator[Overload]:
    for use in dict.fromkeys(use for user in users for use in user.overloads):
        function = use.template._overload_func
        try:
            flags = class_tokens.dumps(use.flags, link)
        except class_tokens.Unlinkable:
            raise Unsafe("its options hold an object of this process") from None
        if id(function) not in inputs.nodes or pickle.loads(flags) != use.flags:
            raise Unsafe("it uses an overload that could not be found again")
        arguments = argument_types.dumps(use.arguments, None, inputs, link)
        decoration = _templates_of(function).index(use.template)
        yield Overload(inputs.position_of(function), decoration, arguments, use.keywords, flags)


def request_again(overloads: list[Overload], inputs: Inputs) -> bool:
    for overload in overloads:
        template = _templates_of(inputs.objects[overload.position])[overload.decoration]
        arguments = argument_types.loads(overload.arguments, None, inputs)
        count = len(arguments) - len(overload.keywords)
        named = dict(zip(overload.keywords, arguments[count:], strict=True))
        try:
            with ConfigStack().enter(pickle.loads(overload.flags)):
                template(cpu_target.typing_context)._get_impl(arguments[:count], named)
        except errors.NumbaError:  # compiling the caller will report it
            return False
    return True


def _templates_of(function: object) -> list[Any]:
    is_overload = (each for each in templates.builtin_registry.functions if hasattr(each, "_get_impl"))
    return [each for each in is_overload if each._overload_func is function]
