import contextlib

import pytest

from tests.compiled.notebook import Notebook


@pytest.fixture
def open_notebook(tmp_path):
    """Starts kernels that share one store."""
    with contextlib.ExitStack() as stack:
        yield lambda *first, **variables: stack.enter_context(
            contextlib.closing(Notebook(tmp_path, *first, **variables))
        )


@pytest.fixture(scope="package")
def _package_notebook(tmp_path_factory):
    """Starting numba in a kernel and three workers takes longer than most tests."""
    opened = []

    def current():
        if opened and not opened[0].manager.is_alive():
            opened.pop().close()
        if not opened:
            opened.append(Notebook(tmp_path_factory.mktemp("numba")))
        return opened[0]

    yield current
    for each in opened:
        each.close()


@pytest.fixture
def notebook(_package_notebook):
    """A kernel with warm workers, which other tests have used."""
    notebook = _package_notebook()
    notebook.run("if warm_pool._broken: warm_pool = new_pool()")  # so that one crash fails one test
    yield notebook
    remarks = notebook.take_remarks()
    print(remarks)
    assert "nbsafe failed" not in remarks
