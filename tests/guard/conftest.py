import pytest

IMPORTS = """
import functools, multiprocessing, os, sqlite3, sys, threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
import numpy as np
from joblib import Parallel, delayed
spawn = multiprocessing.get_context("spawn")
fork = multiprocessing.get_context("fork") if "fork" in multiprocessing.get_all_start_methods() else None
"""

START_AGAIN = """
import os, nbsafe.notebook.history
os.chdir({folder!r})
%config NBSafe.guard = "warn"
%config NBSafe.ignore = []
%config NBSafe.assume_spawn = False
%config NBSafe.check_timeout = 60
nbsafe.notebook.history.history_of(get_ipython()).cells.clear()
get_ipython().reset(new_session=True)
"""


def emptied(kernel):
    kernel.run(START_AGAIN.format(folder=str(kernel.folder)))
    # After a reset, old versions of IPython go on with In [2] and new ones with In [1].
    count = kernel.collect(kernel.client.execute("print(get_ipython().execution_count)", store_history=False)).stdout
    assert not kernel.collect(kernel.client.execute(IMPORTS, store_history=int(count) == 1)).error
    return kernel


@pytest.fixture
def notebook(shared_kernel):
    """An empty notebook whose next cell is In [2]. Its kernel is used again, since starting one takes a second."""
    return emptied(shared_kernel)


@pytest.fixture
def new_notebook(kernel):
    """The same in a kernel of its own, for a test that leaves traces: a set-up cell, or a library's reducers."""
    return emptied(kernel)
