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

# The guard swallows its own faults, so the tests collect them from its log, under a name that a reset keeps.
WATCH_FOR_FAULTS = """
import logging.handlers, sys
sys.faults = logging.handlers.BufferingHandler(100)
logging.getLogger("nbsafe").addHandler(sys.faults)
logging.getLogger("nbsafe").setLevel("DEBUG")
"""

START_AGAIN = """
import os, nbsafe.guard.sources
os.chdir({folder!r})
%config NBSafe.guard = "warn"
%config NBSafe.ignore = []
%config NBSafe.assume_spawn = False
%config NBSafe.check_timeout = 60
nbsafe.guard.sources.CellLog.active.cells.clear()
get_ipython().reset(new_session=True)
"""


def emptied(kernel):
    kernel.run(START_AGAIN.format(folder=str(kernel.folder)))
    # After a reset, old versions of IPython go on with In [2] and new ones with In [1].
    count = kernel.collect(kernel.client.execute("print(get_ipython().execution_count)", store_history=False)).stdout
    assert not kernel.collect(kernel.client.execute(IMPORTS, store_history=int(count) == 1)).error
    yield kernel
    describe = "__import__('logging').Formatter().format"
    faults = kernel.value(f"list(map({describe}, __import__('sys').faults.buffer))")
    kernel.run("__import__('sys').faults.flush()")
    assert not faults, "\n".join(faults)


@pytest.fixture(scope="module")
def watched_kernel(shared_kernel):
    shared_kernel.run(WATCH_FOR_FAULTS)
    return shared_kernel


@pytest.fixture
def notebook(watched_kernel):
    """An empty notebook whose next cell is In [2]. Its kernel is used again, since starting one takes a second."""
    yield from emptied(watched_kernel)


@pytest.fixture
def new_notebook(kernel):
    """The same in a kernel of its own, for a test that leaves traces: a set-up cell, or a library's reducers."""
    kernel.run(WATCH_FOR_FAULTS)
    yield from emptied(kernel)
