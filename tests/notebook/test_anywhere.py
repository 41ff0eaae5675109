"""One notebook for every reader: with nbsafe or without, in a kernel or as a script."""

import subprocess
import sys

import nbformat
import pytest

from tests.kernel import environment, run_script
from tests.libraries.notebooks import needs
from tests.workers import with_workers

FIRST_CELL = """\
try:
    import nbsafe
except ImportError:
    pass
else:
    nbsafe.load()
"""
CELLS = [
    FIRST_CELL,
    "# nbsafe: portable\ndef double(x):\n    return 2 * x",
    "from joblib import Parallel, delayed\nprint(Parallel(n_jobs=2)(delayed(double)(n) for n in (1, 2)))",
]
WITHOUT_NBSAFE = "import sys; sys.modules['nbsafe'] = None\n"


@pytest.mark.core
def test_load_does_what_the_magic_does(start_kernel):
    kernel = start_kernel(load=False)
    assert [kernel.run(cell).stdout for cell in [FIRST_CELL, *CELLS[:2]]] == ["", "", ""]
    assert with_workers(kernel).value("remote(double, 2)") == 4
    assert "already loaded" in kernel.run("%load_ext nbsafe").stdout

    assert kernel.run("nbsafe.load(auto=True)").stdout == ""
    kernel.run(FIRST_CELL)  # running the first cell again does not turn it off
    kernel.run("def triple(x): return 3 * x")
    assert kernel.value("remote(triple, 2)") == 6

    kernel.run("%unload_ext nbsafe")
    assert "not found" in kernel.attempt("%portable").stderr


@pytest.mark.core
def test_outside_ipython_load_does_nothing(tmp_path):
    script = "import sys, nbsafe; nbsafe.load(auto=True); print([name for name in sys.modules if 'nbsafe' in name])"
    assert run_script(tmp_path, script) == "['nbsafe']"
    assert run_script(tmp_path, "import IPython; " + script) == "['nbsafe']"


@pytest.mark.core
def test_a_configuration_file_turns_it_on_for_every_notebook(start_kernel, tmp_path):
    profile = tmp_path / "ipython" / "profile_default"
    profile.mkdir(parents=True)
    configuration = 'c.InteractiveShellApp.extensions.append("nbsafe")\nc.NBSafe.auto = True\n'
    (profile / "ipython_config.py").write_text(configuration, encoding="utf-8")
    kernel = start_kernel(load=False)
    kernel.run("def cube(x): return x**3")
    assert with_workers(kernel).value("remote(cube, 2)") == 8

    def is_on():
        kernel.run("def probe(): pass")
        on = kernel.value("probe.__module__ != '__main__'")
        assert kernel.run("%config NBSafe.auto").value == str(on)
        return on

    for line, expected in [
        ("%portable auto off", False),
        ("%config NBSafe.guard = 'raise'", False),
        ("%config NBSafe.auto = True", True),
        ("%config NBSafe.auto = 'no'", True),  # refused
        ("%config NBSafe.auto = False", False),
    ]:
        kernel.attempt(line)
        assert is_on() == expected, line


@pytest.mark.slow
@pytest.mark.parametrize(
    "converter",
    [
        pytest.param(["nbconvert", "--to", "python"], marks=needs("nbconvert"), id="nbconvert"),
        pytest.param(["jupytext", "--to", "py:percent"], marks=needs("jupytext"), id="jupytext"),
    ],
)
def test_the_notebook_runs_as_a_script_with_nbsafe_and_without(tmp_path, converter):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS])
    nbformat.write(notebook, tmp_path / "shared.ipynb")
    command = [sys.executable, "-m", *converter, "shared.ipynb"]
    subprocess.run(command, cwd=tmp_path, env=environment(tmp_path), capture_output=True, timeout=120, check=True)
    for prefix in ("", WITHOUT_NBSAFE):
        assert run_script(tmp_path, prefix + "import runpy; runpy.run_path('shared.py', None, '__main__')") == "[2, 4]"


@pytest.mark.slow
def test_the_notebook_runs_in_a_kernel_without_nbsafe(start_kernel):
    kernel = start_kernel(load=False)
    assert [kernel.run(cell).stdout for cell in [WITHOUT_NBSAFE, *CELLS]][-1] == "[2, 4]\n"
