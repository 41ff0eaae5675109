"""The PyMC and GluonTS examples are run by those libraries' own test files."""

import re

import nbformat
import pytest

from tests.libraries.notebooks import EXAMPLES, Executed, needs


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem)
def test_examples_are_stored_valid_and_without_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@needs("sklearn", "matplotlib")
def test_tour(tmp_path):
    tour = Executed("tour", tmp_path)
    (warning,) = tour.warnings
    assert "ink_per_row" in warning["message"] and "%%portable" in warning["help"]
    assert "joblib says: A task has failed to un-serialize" in tour.printed
    assert tour.printed.count("agree with the kernel") == 2
    assert len(set(re.findall(r"right for (\S+)", tour.printed))) == 3
    assert (tour.notes, tour.plots) == ([], 1)


@pytest.mark.slow
@needs("torch", "matplotlib")
def test_torch_example(tmp_path):
    example = Executed("torch_data_loader", tmp_path)
    before, after = map(float, re.search(r"error: (\S+) before, (\S+) after", example.printed).groups())
    assert after < before / 2
    assert (example.warnings, example.plots) == ([], 1)


@pytest.mark.slow
@needs("distributed", "matplotlib")
def test_dask_example(tmp_path):
    example = Executed("dask_cluster", tmp_path)
    assert "the workers agree with the kernel" in example.printed
    assert (example.warnings, example.plots) == ([], 1)
