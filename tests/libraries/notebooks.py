"""What the tests of libraries share."""

import importlib.util
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.kernel import DIAGNOSTIC, environment

EXAMPLES = Path(__file__).parents[2] / "example_notebooks"


def needs(*names):
    """Skips without importing: only the kernel uses the library, and Dask would change how exceptions pickle here."""
    missing = [name for name in names if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


class Executed:
    """An example notebook, run as `jupyter execute` would, and `then` some more cells."""

    def __init__(self, name, folder, then=()):
        notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4)
        notebook.cells += map(nbformat.v4.new_code_cell, then)
        NotebookClient(notebook, timeout=200).execute(cwd=str(folder), env=environment(folder))
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        bundles = [output.data for output in outputs if "data" in output]
        self.printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
        self.plots = sum("image/png" in bundle for bundle in bundles)
        diagnostics = [bundle[DIAGNOSTIC] for bundle in bundles if DIAGNOSTIC in bundle]
        self.notes = [diagnostic["code"] for diagnostic in diagnostics if diagnostic["severity"] == "note"]
        self.warnings = [diagnostic for diagnostic in diagnostics if diagnostic["severity"] != "note"]
