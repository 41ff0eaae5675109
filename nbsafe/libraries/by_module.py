"""Shows portable definitions as the notebook's own to the tools that go by `__module__`. It runs in the kernel.

`doctest.testmod()` would pass with no example tried, and unittest would not call `setUpModule`.

A tag that equalled `"__main__"` would be simpler, but cloudpickle and dill would then send the object by value.
"""

from __future__ import annotations

import re
from typing import Any

from nbsafe.definitions.module_names import PACKAGE, notebook_behind, unmarked_name
from nbsafe.libraries.hooks import Hooks, Proceed

_GENERATED = rf"{re.escape(PACKAGE)}\.\w+"
_BEFORE_EXCEPTION = rf"(?m)^({_GENERATED})\.(?=[\w.<>]+(?::|$))"


def _unmarked_text(text: str) -> str:
    return re.sub(_GENERATED, lambda found: unmarked_name(found[0]), text)


def hook_inspect(hooks: Hooks, inspect: Any) -> None:
    """doctest, pydoc and many others ask this what a module defines."""

    @hooks.around(inspect, "getmodule")
    def getmodule(proceed: Proceed, /, object: object, *args: Any, **named: Any) -> Any:
        found = proceed(object, *args, **named)
        return found if found is object else notebook_behind(getattr(found, "__name__", None)) or found


def hook_doctest(hooks: Hooks, doctest: Any) -> None:
    """An example may expect `<class '__main__.Point'>`, or an exception, which Python prints with no `__main__`."""

    @hooks.around(doctest.OutputChecker, "check_output")
    def check_output(proceed: Proceed, /, self: object, want: str, got: str, optionflags: int) -> Any:
        bare = re.sub(_BEFORE_EXCEPTION, lambda found: "" if notebook_behind(found[1]) else found[0], got)
        return proceed(self, want, got if PACKAGE in want else _unmarked_text(bare), optionflags)


def _with_unmarked_text(proceed: Proceed, /, *args: Any, **named: Any) -> str:
    return _unmarked_text(proceed(*args, **named))


def hook_pydoc(hooks: Hooks, pydoc: Any) -> None:
    """`help(Point)` shows `__main__`, and lists a base from another cell as a neighbour."""
    hooks.around(pydoc.Doc, "document")(_with_unmarked_text)
    # Each `repr` passes through here before it is cut short.
    hooks.around(pydoc, "stripid")(lambda proceed, text: proceed(_unmarked_text(text)))

    @hooks.around(pydoc, "classname")
    def classname(proceed: Proceed, /, object: type, modname: str) -> Any:
        is_neighbour = unmarked_name(object.__module__) == unmarked_name(modname)
        return proceed(object, object.__module__ if is_neighbour else modname)


def hook_unittest(hooks: Hooks, unittest: Any) -> None:
    """The notebook's tests share one `setUpModule` and `tearDownModule`, and have its name in their ids."""
    hooks.around(unittest.case, "strclass")(_with_unmarked_text)
    hooks.around(unittest.TestSuite, "_get_previous_module")(lambda proceed, *args: unmarked_name(proceed(*args)))
    # `-k` matches whole ids, and a generated module is named after a definition.
    hooks.around(unittest.loader, "fnmatchcase")(lambda proceed, name, pat: proceed(_unmarked_text(name), pat))

    @hooks.around(unittest.TestSuite, "_handleModuleFixture")
    def module_fixture(proceed: Proceed, /, self: object, test: object, result: object) -> Any:
        if notebook := notebook_behind(type(test).__module__):
            test = type(type(test).__name__, (), {"__module__": notebook.__name__})()  # only its module is read
        return proceed(self, test, result)
