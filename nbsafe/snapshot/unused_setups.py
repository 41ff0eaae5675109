"""Takes out of a snapshot the set-up cells that its code does not use.

Every worker runs every set-up cell. Someone who opens a file has not asked for that: a cell may hold a password, or
empty a folder of results. So a pickle that may be a file keeps a cell only if its code reads something that the cell
made. Of any other cell it keeps the imports that the code needs, and the lines that configure those modules:

    import decimal, os, shutil          kept as `import decimal`, if that is what the code reads
    decimal.getcontext().prec = 3       kept
    shutil.rmtree("results")            dropped
"""

from __future__ import annotations

import ast
import builtins
import re
import sys
from collections.abc import Collection, Mapping, Sequence

import xxhash

from nbsafe.definitions.source import statements
from nbsafe.definitions.source.inputs import names_read_at_once
from nbsafe.snapshot.records import GLOBAL, Node, Recipe, closure, definition_key

# In the name of a call that sets an option, as `pd.set_option` and `plt.style.use` do, and `wandb.login` does not.
_SETTER = r"[._](?:set|use|rc|seed|config|enable|register)"


def without_unused_setups(
    nodes: Mapping[str, Node], always: Sequence[str], roots: Sequence[str]
) -> tuple[dict[str, Node], list[str]]:
    """Give the nodes that `roots` need, and those of `always` that stay.

    `always` are the keys of the nodes that would go with every task. A set-up cell among them stays whole if the code
    uses what it made, is cut down if the code uses only what it imported, and is otherwise dropped.
    """
    setups = {key: body for key in always if isinstance(body := nodes[key].body, Recipe) and body.kind == "setup"}
    trees = {key: statements.parse_quietly(recipe.source) for key, recipe in setups.items()}
    made = {key: set(recipe.binds).difference(_imports_in(trees[key].body)) for key, recipe in setups.items()}
    kept = [key for key in always if key not in setups]
    while True:  # one set-up cell may use another
        reached = closure([*roots, *kept], nodes)
        recipes = [node.body for node in reached.values() if isinstance(node.body, Recipe)]
        # A name that a set-up cell bound is not sent, and so is among those that are read but have no node.
        read = {*roots, *(key for node in reached.values() for key in node.needs + node.reaches)}
        read.update(GLOBAL + name for recipe in recipes for name in _names_read_by_statement(recipe))
        names = {key.removeprefix(GLOBAL) for key in read - nodes.keys() if key.startswith(GLOBAL)}
        used = [key for key in setups if key not in kept and (key in reached or made[key] & names)]
        if not used:
            break
        kept += used
    reads_environment = any("environ" in each.source or "getenv" in each.source for each in recipes)
    # A cell that is needed only for its imports becomes a new, shorter one. Its serial comes from its text.
    for key, recipe in setups.items():
        if key not in kept and (imported := names.intersection(recipe.binds)):
            source = _imports_and_options(trees[key], imported, reads_environment=reads_environment)
            serial = xxhash.xxh64_intdigest(source.encode(errors="replace")) >> 2
            rest = recipe._replace(serial=serial, source=source, inputs={}, inner={}, binds=tuple(sorted(imported)))
            reached[definition_key(serial)] = Node("", 0, (), (), rest)
            kept.append(definition_key(serial))
    return reached, kept


def _names_read_by_statement(recipe: Recipe) -> list[str]:
    """No node records that a statement, as it ran, read what a set-up cell made."""
    is_cell = recipe.kind == "setup"
    body = statements.parse_quietly(recipe.source).body if is_cell else [statements.parse_statement(recipe.source)]
    return [name for name in names_read_at_once(body) if name not in recipe.inputs]


def _imports_in(block: list[ast.stmt]) -> dict[str, str]:
    """Give, for each name that these statements import, the module that it comes from."""
    found = (each for each in statements.in_scope(block) if isinstance(each, ast.Import | ast.ImportFrom))
    return {_bound_by(alias): getattr(each, "module", None) or alias.name for each in found for alias in each.names}


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _only_imports(block: list[ast.stmt], names: Collection[str], *, is_choice: bool = False) -> list[ast.stmt]:
    """Cut some statements down, in place, to the imports of these names and the branches that lead to them.

    Within such a branch all the imports stay, and so do fallbacks: `try: import cupy as xp` may have `xp = np`.
    """
    kept: list[ast.stmt] = []
    for statement in block:
        match statement:
            case ast.Import() | ast.ImportFrom():
                statement.names = [alias for alias in statement.names if is_choice or _bound_by(alias) in names]
                kept += [statement] if statement.names else []
            case ast.Assign(targets=[ast.Name(name)]) if is_choice and name in names:
                kept.append(statement)
            case ast.If() | ast.Try() if is_choice or not _imports_in([statement]).keys().isdisjoint(names):
                handlers = [each.body for each in getattr(statement, "handlers", ())]
                finally_ = getattr(statement, "finalbody", [])
                for inner in filter(None, [statement.body, statement.orelse, finally_, *handlers]):
                    inner[:] = _only_imports(inner, names, is_choice=True) or [ast.Pass()]
                kept.append(statement)
            case ast.With(body=body) | ast.For(body=body):  # as in `with warnings.catch_warnings(): import noisy`
                kept += _only_imports(body, names, is_choice=is_choice)
    return kept


def _imports_and_options(tree: ast.Module, names: set[str], *, reads_environment: bool) -> str:
    """Write the lines of a cell that import these names, and those that set the options of what they import.

    An option is a top-level statement that reads only imported and built-in names, and has one of these forms:

        plt.rcParams["a"] = 1       an assignment into one of `names`
        os.environ["A"] = "1"       an assignment into `os`, only with `reads_environment`
        pd.set_option("a", 1)       a call into one of `names`, unless that is of the standard library
        sys.path.append("lib")      a call on `sys.path`
    """
    imports = _imports_in(tree.body)

    def is_option(statement: ast.stmt) -> bool:
        if not all(name in imports or hasattr(builtins, name) for name in names_read_at_once([statement])):
            return False
        match statement:
            case ast.Assign(targets=[ast.Attribute() | ast.Subscript() as target]):  # `plt.rcParams["a"] = 1`
                return reads_environment if first_name(target) == "os" else first_name(target) in names
            case ast.Expr(ast.Call() as call):  # `pd.set_option(...)`; the standard library's calls act on the world
                first = first_name(call)
                is_library = first in names and imports[first].partition(".")[0] not in sys.stdlib_module_names
                is_setter = re.search(_SETTER, ast.unparse(call.func)) is not None
                return (is_library and is_setter) or ast.unparse(call).startswith("sys.path.")
        return False

    options = list(filter(is_option, tree.body))
    wanted = names | {name for option in options for name in names_read_at_once([option])}
    kept = [each for line in tree.body for each in ([line] if line in options else _only_imports([line], wanted))]
    return "".join(ast.unparse(each) + "\n" for each in kept)


def first_name(node: ast.AST) -> str:
    """Give `decimal` for `decimal.getcontext().prec`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""
