"""The example notebooks. What the PyMC and GluonTS examples print is checked in those libraries' own files."""

import re

import nbformat
import pytest

from tests.kernel import run_script
from tests.libraries.notebooks import EXAMPLES, Executed, needs

# For each example: what it needs, the names that are its result, and a use of them.
RESULTS = {
    "tour": (
        "sklearn",
        "count_correct ink_per_row parts",
        "count_correct(range(1200, 1300)), ink_per_row(digits.images[:1]), parts[1].learn(digits.images[0], 0), "
        "parts[1].counts",
    ),
    "torch_data_loader": ("torch", "model data", "model(data[10_000][0])[0, :4].tolist(), len(data)"),
    "dask_cluster": ("distributed", "lyapunov exponents", "lyapunov(3.0, 3.9, [0, 1]), exponents[100, :3]"),
    "pymc_sampling": (
        "pymc",
        "colony trace Simulate",
        "colony.grow(float(trace.posterior['rate'].mean()), 200.0)[-3:], Simulate(colony).itypes",
    ),
    "gluonts_forecasting": (
        "gluonts",
        "predictor history daily_cost",
        "daily_cost(history[0]['target'][-14:], next(predictor.predict(history)).mean), predictor.quantile",
    ),
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem)
def test_examples_are_stored_valid_and_without_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.slow
@needs("sklearn", "matplotlib")
def test_tour(tmp_path):
    tour = Executed("tour", tmp_path)
    (warning,) = tour.warnings
    assert "ink_per_row" in warning["message"] and "%%portable" in warning["help"]
    assert "joblib says: A task has failed to un-serialize" in tour.printed
    assert tour.printed.count("agree with the kernel") == 2
    assert len(set(re.findall(r"right for (\S+)", tour.printed))) == 3
    assert "a worker is looking at 0 images of 10" in tour.printed
    assert "Running item 2 of joblib.Parallel in the kernel" in tour.printed
    assert re.search(r"ran [123] of 12 again", tour.printed)
    assert (tour.notes, tour.plots) == ([], 1)


@pytest.mark.exhaustive
@needs("torch", "matplotlib")
def test_torch_example(tmp_path):
    example = Executed("torch_data_loader", tmp_path)
    before, after = map(float, re.search(r"error: (\S+) before, (\S+) after", example.printed).groups())
    assert after < before / 2
    assert (example.warnings, example.plots) == ([], 1)


@pytest.mark.exhaustive
@needs("distributed", "matplotlib")
def test_dask_example(tmp_path):
    example = Executed("dask_cluster", tmp_path)
    assert "the workers agree with the kernel" in example.printed
    assert (example.warnings, example.plots) == ([], 1)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=needs(RESULTS[path.stem][0], "matplotlib"))
        for path in sorted(EXAMPLES.glob("*.ipynb"))
    ],
)
def test_the_result_ships_without_nbsafe(tmp_path, name):
    _, names, use = RESULTS[name]
    show = f"print('result', ({use}))"
    printed = Executed(name, tmp_path, then=[f"%portable export shipped.py {names}", show]).printed
    report, _, expected = printed.partition("Wrote ")[2].partition("result ")
    assert report.endswith("It imports without nbsafe.\n"), report
    # GluonTS adds these two to a class whenever an instance is made.
    missing = ["__getnewargs_ex__", "__repr__"] if name == "gluonts_forecasting" else []
    assert re.findall(r"(?m)^  (?:\w+\.)?(\w+):", report) == missing, report
    script = f"import sys; sys.modules['nbsafe'] = None; from shipped import *; {show}"
    assert run_script(tmp_path, script) == f"result {expected}".strip()
