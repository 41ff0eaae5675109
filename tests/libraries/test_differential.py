"""A notebook that works without nbsafe gives the same results with it, and no warning.

Each notebook in `differential.txt` runs in three kernels: plain, with nbsafe loaded, and with every cell portable.
"""

import contextlib
import importlib.util
import multiprocessing
import re
import shutil
from pathlib import Path

import pytest

from tests.kernel import kernels_in

pytestmark = [pytest.mark.slow, pytest.mark.differential, pytest.mark.timeout(600)]

MODES = {"plain": [], "loaded": ["%load_ext nbsafe"], "auto": ["%load_ext nbsafe", "%portable auto"]}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": "hf"}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def is_available(need):
    if need == "fork":
        return multiprocessing.get_all_start_methods()[0] == "fork"
    return bool(shutil.which(need) if need == "java" else importlib.util.find_spec(need))


def read_notebooks():
    text = Path(__file__).with_name("differential.txt").read_text(encoding="utf-8")
    parts = re.split(r"(?m)^=== (\w+): (.*)\n", text)[1:]
    for name, needs, cells in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        missing = [need for need in needs.split() if not is_available(need)]
        skip = pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")
        yield pytest.param(cells.split("# %%\n"), id=name, marks=skip)


def python_warnings(result):
    return set(re.findall(r"\b\w+Warning\b", result.stderr))


def run_everywhere(kernels, cell):
    if cell.startswith("# one kernel at a time"):
        return {mode: kernel.attempt(cell) for mode, kernel in kernels.items()}
    requests = {mode: kernel.send(cell) for mode, kernel in kernels.items()}
    return {mode: kernels[mode].collect(request) for mode, request in requests.items()}


@pytest.mark.parametrize("cells", list(read_notebooks()))
def test_the_results_are_the_same(cells, tmp_path):
    with contextlib.ExitStack() as stack:
        kernels = {}
        for mode, preamble in MODES.items():
            (tmp_path / mode).mkdir()
            kernels[mode] = stack.enter_context(kernels_in(tmp_path / mode))(load=False, **OFFLINE, **ONE_THREAD)
            for line in preamble:
                kernels[mode].run(line)
        values = []
        for cell in cells:
            results = run_everywhere(kernels, cell)
            for mode, result in results.items():
                where = f"{mode}:\n{cell}"
                assert result.error is None, f"{where}\n{result.traceback}"
                assert not result.warnings, where
                assert result.value == results["plain"].value, where
                assert python_warnings(result) <= python_warnings(results["plain"]), f"{where}\n{result.stderr}"
            values.append(results["plain"].value)
        assert any(values), "the notebook shows no result"
