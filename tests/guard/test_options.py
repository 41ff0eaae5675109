"""Each documented setter is noticed, and only while its option is away from the default."""

import importlib.util
from pathlib import Path

import pytest

from nbsafe.tasks.settings import GROUPS

DOCS = Path(__file__).parents[2] / "docs" / "diagnostics.md"
EXAMPLES = {
    "sklearn": ("sklearn.set_config(transform_output={})", "'pandas'", "'default'"),
    "pandas": ("pandas.set_option('mode.sim_interactive', {})", "True", "False"),
    "numpy": ("numpy.seterr(divide={})", "'raise'", "'warn'"),
    "torch": ("torch.set_default_dtype({})", "torch.float64", "torch.float32"),
    "decimal": ("decimal.getcontext().prec = {}", "3", "28"),
    "mpmath": ("mpmath.mp.dps = {}", "50", "15"),
    "xarray": ("xarray.set_options(keep_attrs={})", "True", "'default'"),
}
LIBRARIES = [group.module for group in GROUPS.values() if group.set_by]
QUICK = ("numpy", "decimal", "pandas")


@pytest.mark.parametrize(
    "library", [pytest.param(each, marks=[] if each in QUICK else pytest.mark.slow) for each in LIBRARIES]
)
def test_setter(notebook, library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"needs {library}")
    statement, changed, default = EXAMPLES[library]
    call = "Parallel(n_jobs=2)([delayed(task)()])"
    notebook.run(f"import {library}\n{statement.format(changed)}\ndef task():\n    return {library}.__name__")
    [warning] = notebook.attempt(call).diagnostics
    assert (warning["code"], warning["notes"][0].split(", but")[0]) == ("NB306", "it was set in In [2], line 2")
    notebook.run("Parallel(n_jobs=2)([delayed(abs)(1)])")  # a task that does not use the library
    notebook.run(statement.format(default))
    assert notebook.run(call).value == f"['{library}']"


def test_the_docs_list_every_library():
    assert [each for each in LIBRARIES if f"| `{each}` |" not in DOCS.read_text(encoding="utf-8")] == []
