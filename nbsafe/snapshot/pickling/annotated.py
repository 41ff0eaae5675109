"""Pickles an `Annotated` type whose metadata cannot be pickled, but can be made again from its own `repr`.

    Positive = Annotated[int, msgspec.Meta(gt=0)]
    pickle.dumps(Positive)  # TypeError: cannot pickle 'msgspec.Meta' object

A portable class that has a field of such a type needs it in every worker.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import operator
import pickle
from typing import Annotated, Any

from nbsafe.definitions.parts import is_importable
from nbsafe.on_load import OnLoad

ANNOTATED = type(Annotated[int, 0])


def reduce_annotated(alias: Any) -> tuple[Any, ...]:
    return operator.getitem, (Annotated, (alias.__origin__, *map(_sendable, alias.__metadata__)))


def _sendable(item: object) -> object:
    """Return the item, or a call with literal arguments that has been seen to make an equal one."""
    if not is_importable(type(item)):
        return item
    try:
        item.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except TypeError:
        with contextlib.suppress(Exception):  # then it goes as a placeholder
            call: Any = ast.parse(repr(item), mode="eval").body
            keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
            make = functools.partial(type(item), *map(ast.literal_eval, call.args), **keywords)
            if make() == item:
                return OnLoad(make)
    return item
