"""A kernel whose compilations, and those of its workers, are counted."""

import contextlib
import os
from pathlib import Path

from tests.kernel import Kernel

PRELUDE = """
import copy, multiprocessing, os, pickle
from concurrent.futures import ProcessPoolExecutor

import joblib, numba, numpy as np, pytest
from numba import cfunc, float64, guvectorize, int64, njit, prange, typed, types, vectorize
from numba.experimental import jitclass, structref
from numba.extending import intrinsic, overload, overload_method, register_jitable

def new_pool(workers=1, method="spawn"):
    return ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context(method))

def in_new_worker(function, *arguments, method="spawn"):
    with new_pool(1, method) as pool:
        return pool.submit(function, *arguments).result()

def in_joblib(function, *arguments):
    return joblib.Parallel(n_jobs=2)([joblib.delayed(function)(*arguments)])[0]

warm_pool = new_pool()

def in_pool(function, *arguments):
    return warm_pool.submit(function, *arguments).result()

def in_both(function, *arguments):
    return [in_pool(function, *arguments), in_joblib(function, *arguments)]
"""


def counting(folder):
    """The environment variables under which processes log their compilations in `folder`."""
    paths = [str(Path(__file__).parent / "startup"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), "COMPILATION_LOGS": str(folder)}


class Notebook(Kernel):
    def __init__(self, folder, first="", **environment):
        super().__init__(folder, **counting(folder), **environment)
        self.log = folder / "compilations.log"
        self.log.touch()
        try:
            self.run(first)
            self.run("%load_ext nbsafe")
            self.run(PRELUDE)
            self.pid = self.value("os.getpid()")
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def compilations(self):
        """Yields an object that afterwards has the names of what was compiled: `.in_kernel` and `.in_workers`."""
        start, found = self.log.stat().st_size, Compilations()
        yield found
        for line in self.log.read_bytes()[start:].decode().splitlines():
            pid, _, name = line.partition(" ")
            (found.in_kernel if int(pid) == self.pid else found.in_workers).append(name)

    def value(self, expression):
        return super().value(f"({expression})")

    def take_remarks(self):
        """What nbsafe has logged since the last call: why it did not cache something, and faults that it hid."""
        log = self.folder / "nbsafe.log"
        log.touch()
        remarks = log.read_text(encoding="utf-8")
        log.write_bytes(b"")
        return remarks

    def entries(self):
        return sorted((self.folder / "store").glob("*/compiled/*.code"))


class Compilations:
    def __init__(self):
        self.in_kernel, self.in_workers = [], []
