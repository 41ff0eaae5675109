"""Notes the notebook's imports as its cells run. What was imported is imported in a worker, and never copied."""

from __future__ import annotations

import ast

from nbsafe.definitions.source.statements import bound_names, in_scope
from nbsafe.snapshot.sending.origin import Origin


def note_imports(tree: ast.Module, origin: Origin) -> None:
    """Notes where each imported name comes from, before the cell runs, so that a worker can import it too."""
    imports = origin.imports
    for statement in in_scope(tree.body):
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                imports.expect(alias.name)
                _note_statement(ast.Import([alias]), origin)
                package, _, submodule = alias.name.rpartition(".")
                if package:
                    imports.submodules.add(alias.name)
                if package and alias.asname:
                    imports.names[alias.asname] = (package, submodule)
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            imports.expect(statement.module)
            for alias in statement.names:
                if alias.name != "*":
                    _note_statement(ast.ImportFrom(statement.module, [alias], 0), origin)
                    imports.names[alias.asname or alias.name] = (statement.module, alias.name)
                elif statement.module not in imports.stars:
                    imports.stars.insert(0, statement.module)  # the latest wins


def _note_statement(statement: ast.stmt, origin: Origin) -> None:
    [name] = bound_names(statement)
    origin.imports.bound.add(name)
    origin.import_statements[name] = ast.unparse(statement)
