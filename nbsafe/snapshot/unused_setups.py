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
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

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
    kept = [key for key in always if key not in setups]
    while True:  # one set-up cell may use another
        reached = closure([*roots, *kept], nodes)
        # A name that a set-up cell bound is not sent, and so is among those that are read but have no node.
        names = {name for name in _names_read(reached, roots) if GLOBAL + name not in nodes}
        made = {key: set(recipe.binds) - set(_imports_in(trees[key])) for key, recipe in setups.items()}
        used = [key for key in setups if key not in kept and (key in reached or made[key] & names)]
        if not used:
            break
        kept += used
    reads_environment = any("environ" in each.source or "getenv" in each.source for each in _recipes(reached))
    # A cell that is needed only for its imports becomes a new, shorter one. Its serial comes from its text.
    for key, recipe in setups.items():
        imported = names & set(recipe.binds)
        if key not in kept and imported:
            source = _imports_and_options(trees[key], imported, reads_environment=reads_environment)
            serial = xxhash.xxh64_intdigest(source.encode(errors="replace")) >> 2
            rest = recipe._replace(serial=serial, source=source, inputs={}, inner={}, binds=tuple(sorted(imported)))
            reached[definition_key(serial)] = Node("", 0, (), (), rest)
            kept.append(definition_key(serial))
    return reached, kept


def _recipes(nodes: Mapping[str, Node]) -> list[Recipe]:
    return [node.body for node in nodes.values() if isinstance(node.body, Recipe)]


def _names_read(nodes: Mapping[str, Node], roots: Iterable[str]) -> Iterator[str]:
    """Yield the globals that these nodes look up, either when they are called or while their statements run."""
    keys = [*roots, *(key for node in nodes.values() for key in node.needs + node.reaches)]
    yield from (key.removeprefix(GLOBAL) for key in keys if key.startswith(GLOBAL))
    for recipe in _recipes(nodes):  # no node records that a statement read what a set-up cell made
        is_cell = recipe.kind == "setup"
        body = statements.parse_quietly(recipe.source).body if is_cell else [statements.parse_statement(recipe.source)]
        yield from (name for name in names_read_at_once(body) if name not in recipe.inputs)


def _imports_in(tree: ast.Module) -> dict[str, list[ast.stmt]]:
    """Give, for each name that the cell imports, statements that import it and nothing else."""
    found: dict[str, list[ast.stmt]] = {}
    for statement in (each for block in statements.blocks(tree.body) for each in block):
        for alias in statement.names if isinstance(statement, ast.Import | ast.ImportFrom) else ():
            is_from = isinstance(statement, ast.ImportFrom)
            alone = ast.ImportFrom(statement.module, [alias], 0) if is_from else ast.Import([alias])  # type: ignore[attr-defined]
            # `try: import cupy as xp` must keep its fallback.
            whole = next(each for each in tree.body if statement in ast.walk(each))
            is_choice = isinstance(whole, ast.Try | ast.If)
            found.setdefault(statements.bound_names(alone)[0], []).append(whole if is_choice else alone)
    return {name: [kept for each in lines for kept in _only_imports(each, found)] for name, lines in found.items()}


def _only_imports(statement: ast.stmt, imported: Collection[str]) -> list[ast.stmt]:
    """Give a statement with nothing in it but its branches, its imports, and fallbacks such as `xp = np`."""

    def keep(block: list[ast.stmt]) -> list[ast.stmt]:
        return [kept for each in block for kept in _only_imports(each, imported)] or [ast.Pass()]

    match statement:
        case ast.Import() | ast.ImportFrom():
            return [statement]
        case ast.Assign(targets=[ast.Name(name)]) if name in imported:
            return [statement]
        case ast.With(body=body):  # `with warnings.catch_warnings(): import noisy`
            return keep(body)
        case ast.If(test, body, otherwise):
            return [ast.copy_location(ast.If(test, keep(body), keep(otherwise)), statement)]
        case ast.Try(body, handlers, otherwise, finally_):
            handlers = [ast.ExceptHandler(each.type, each.name, keep(each.body)) for each in handlers]
            return [ast.copy_location(ast.Try(keep([*body, *otherwise]), handlers, [], keep(finally_)), statement)]
    return []


def _imports_and_options(tree: ast.Module, names: set[str], *, reads_environment: bool) -> str:
    """Write the lines of a cell that import these names, and those that set the options of what they import.

    An option is a top-level statement that reads only imported and built-in names, and has one of these forms:

        plt.rcParams["a"] = 1       an assignment into one of `names`
        os.environ["A"] = "1"       an assignment into `os`, only with `reads_environment`
        pd.set_option("a", 1)       a call into one of `names`, unless that is of the standard library
        sys.path.append("lib")      a call on `sys.path`
    """
    imports = _imports_in(tree)

    def is_option(statement: ast.stmt) -> bool:
        if not all(name in imports or hasattr(builtins, name) for name in names_read_at_once([statement])):
            return False
        match statement:
            case ast.Assign(targets=[ast.Attribute() | ast.Subscript() as target]):  # `plt.rcParams["a"] = 1`
                return reads_environment if first_name(target) == "os" else first_name(target) in names
            case ast.Expr(ast.Call() as call):  # `pd.set_option(...)`; the standard library's calls act on the world
                first = first_name(call)
                is_library = first in names and _package(imports[first][0]) not in sys.stdlib_module_names
                is_setter = re.search(_SETTER, ast.unparse(call.func)) is not None
                return (is_library and is_setter) or ast.unparse(call).startswith("sys.path.")
        return False

    options = list(filter(is_option, tree.body))
    wanted = names | {name for option in options for name in names_read_at_once([option])}
    lines = [(each, _line_of(each)) for name in sorted(wanted & imports.keys()) for each in imports[name]]
    lines += [(option, option.lineno) for option in options]
    return "".join(dict.fromkeys(ast.unparse(each) + "\n" for each, _ in sorted(lines, key=lambda pair: pair[1])))


def _line_of(statement: ast.stmt) -> int:
    """An import that was split off has no line of its own, but its alias has."""
    return int(next(node.lineno for node in ast.walk(statement) if hasattr(node, "lineno")))


def first_name(node: ast.AST) -> str:
    """Give `decimal` for `decimal.getcontext().prec`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _package(statement: ast.stmt) -> str:
    """Give the top-level package of the first import that is found in a statement."""
    found = next(node for node in ast.walk(statement) if isinstance(node, ast.Import | ast.ImportFrom))
    return (getattr(found, "module", None) or found.names[0].name).partition(".")[0]
