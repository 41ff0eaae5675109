"""In a worker: runs a set-up cell, once, before the first task.

    %%portable --setup
    %matplotlib inline                  # passed over
    db = sqlite3.connect("runs.db")     # runs here, so each worker has its own
    class Row: ...                      # becomes `Row = __nbsafe_made__(serial)`

The cell runs whole, but for its definitions. Those are replayed as any others, and the cell only binds their names, so
that each class exists once. A worker has no IPython, so a stand-in answers the magics that such cells often have.
"""

from __future__ import annotations

import ast
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from nbsafe.definitions.source import statements
from nbsafe.definitions.statements import compile_quietly
from nbsafe.errors import NotPortableError
from nbsafe.snapshot.receiving.replay import overriding, remember_source
from nbsafe.snapshot.records import Recipe

_MADE = "__nbsafe_made__"
_CO_COROUTINE = 0x80  # `inspect` has this, and takes long to import
_FOR_THE_KERNEL_ALONE = frozenset(
    {
        "aimport",
        "autoreload",
        "cd",
        "conda",
        "config",
        "load_ext",
        "matplotlib",
        "pip",
        "portable",
        "reload_ext",
        "xmode",
    }
)


def run(
    recipe: Recipe,
    inputs: dict[str | int, object],
    namespaces: Sequence[dict[str, Any]],
    made: Callable[[int], object],
) -> None:
    """Run the cell in the first namespace, and copy the names that it binds to the others as it goes.

    `made` gives a definition's object by its serial.
    """
    remember_source(recipe)
    tree = statements.parse_quietly(recipe.source)
    # `recipe.inner` numbers the definitions by their place among the cell's candidates. Swap each for a look-up.
    serials = {id(each): recipe.inner.get(index) for index, each in enumerate(statements.candidates(tree))}
    for block in statements.blocks(tree.body):
        block[:] = [_lookup(each, serial) if (serial := serials.get(id(each))) else each for each in block]
    names: dict[str, object] = {name: value for name, value in inputs.items() if isinstance(name, str)}
    for namespace in namespaces:  # as in `LIMIT = LIMIT * 2`: the cell reads it, and then binds it
        namespace.update({name: names[name] for name in recipe.binds if name in names})
    temporary = {name: value for name, value in names.items() if name not in recipe.binds}
    flags = recipe.flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with overriding(namespaces, {**temporary, _MADE: made, "get_ipython": _NoShell}):
        for statement in tree.body:
            code = compile_quietly(ast.Module([statement], []), recipe.filename, flags)
            result = eval(code, namespaces[0])
            if code.co_flags & _CO_COROUTINE:  # it has an `await`
                import asyncio

                asyncio.run(result)
            for other in namespaces[1:]:
                other.update({name: namespaces[0][name] for name in recipe.binds if name in namespaces[0]})


def _lookup(statement: ast.stmt, serial: int) -> ast.stmt:
    """Make `name = made(serial)`, to stand in place of a definition's statement."""
    call = ast.Call(ast.Name(_MADE, ast.Load()), [ast.Constant(serial)], [])
    name = statements.name_of(statement)
    lookup = ast.Assign([ast.Name(name, ast.Store())], call) if name else ast.Expr(call)
    return ast.fix_missing_locations(ast.copy_location(lookup, statement))


class _NoShell:
    """Stands in for IPython in a set-up cell, which is often the one with `%matplotlib inline`."""

    def run_line_magic(self, magic: str, line: str) -> None:
        """Do `%env NAME=value`, and pass over what concerns only the kernel."""
        name, _, value = line.partition("=" if "=" in line else " ")
        if magic == "env" and not value and "=" not in line:
            return  # it only shows variables
        if magic in ("env", "set_env") and value and not any(sign in line for sign in "${"):
            os.environ[name.strip()] = value.strip()
        elif magic not in _FOR_THE_KERNEL_ALONE:
            raise NotPortableError(f"workers have no IPython, so move %{magic} out of the set-up cell")

    def __getattr__(self, name: str) -> NoReturn:
        raise NotPortableError("workers have no IPython, so move ! commands and `get_ipython()` out of the set-up cell")
