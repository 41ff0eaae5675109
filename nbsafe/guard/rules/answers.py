"""What NB201 and NB202 share: reading why an answer did not come back."""

from __future__ import annotations

import re

# The worker's error arrives as text, which may hold values. Only these names are taken from it.
_UNPICKLABLE_TYPE = re.compile(r"(?:[cC]annot|[cC]an\\*'t) pickle \\*'([\w.]+)\\*' (?:object|instances)")
_LOCAL_OBJECT = re.compile(r"local object (?:\\*'|<(?:function|class) \\*'?)([\w.<>]+)|pickle <function (<lambda>)")


def why_unsent(error: BaseException) -> str:
    # MaybeEncodingError keeps the reason apart from the result's repr.
    reason = vars(error).get("exc")
    text = reason if isinstance(reason, str) else " ".join(part for part in error.args if type(part) is str)
    if match := _UNPICKLABLE_TYPE.search(text):
        held = "a generator" if match[1] == "generator" else f"an object of type `{match[1]}`"
    elif match := _LOCAL_OBJECT.search(text):
        name = match[1] or match[2]
        held = "a lambda" if name.endswith("<lambda>") else f"`{name.rpartition('.')[2]}`, from inside a function"
    else:
        held = "something"
    return f"it holds {held}{',' if held != 'something' else ''} which the worker cannot copy to the kernel"


def why_not_rebuilt(name: str) -> str:
    return f"an empty `{name}` is made and then filled in, and that failed"


def source_of(task: str | None) -> str:
    return f"`{task}`" if task else "the task"
