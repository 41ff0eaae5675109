"""No two files import each other, even inside a function or for a type. `lint-imports` checks the folders' order."""

import ast
import graphlib
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "nbsafe"


def imports_in(source):
    names = {path: ".".join(path.relative_to(source.parent).with_suffix("").parts) for path in source.rglob("*.py")}
    modules = {name.removesuffix(".__init__"): path for path, name in names.items()}
    graph = {}
    for module, path in modules.items():
        graph[module] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[module].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module].update(name if name in modules else node.module for name in inner)
    return {module: (imported & modules.keys()) - {module} for module, imported in graph.items()}


def test_there_is_no_circle():
    graph = imports_in(SOURCE)
    assert len(graph) > 100
    graphlib.TopologicalSorter(graph).prepare()


def test_a_circle_inside_a_function_would_be_found(tmp_path):
    (tmp_path / "a.py").write_text(f"from {tmp_path.name} import b", encoding="utf-8")
    (tmp_path / "b.py").write_text(f"def late():\n    from {tmp_path.name}.a import name", encoding="utf-8")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports_in(tmp_path)).prepare()
