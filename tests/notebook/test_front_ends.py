"""Outside a plain kernel: nbclient, terminal IPython, and a configuration file."""

import os
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests.kernel import environment, run_script

pytestmark = pytest.mark.core

CALL = (
    "import concurrent.futures as cf, multiprocessing as mp; "
    "print('got', cf.ProcessPoolExecutor(1, mp_context=mp.get_context('spawn')).submit(cube, 3).result())"
)


def test_nbclient(tmp_path):
    cells = ["%load_ext nbsafe", "%%portable\ndef cube(x): return x**3", CALL]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    client = NotebookClient(notebook, timeout=120)
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    client.execute(cwd=str(tmp_path), env=environment(tmp_path), cleanup_kc=True)
    assert [output.text for output in notebook.cells[-1].outputs] == ["got 27\n"]


@pytest.mark.skipif(os.name != "posix", reason="it types into a pseudo-terminal")
def test_terminal_ipython(tmp_path):
    import pexpect

    arguments = ["-m", "IPython", "--simple-prompt", "--colors=nocolor", "--no-banner", "--no-confirm-exit"]
    with pexpect.spawn(
        sys.executable, arguments, cwd=tmp_path, env=environment(tmp_path), timeout=60, encoding="utf-8"
    ) as terminal:
        for line in ["%load_ext nbsafe", "%%portable", "def cube(x):", "    return x**3", "", "", CALL]:
            terminal.expect([r"In \[\d+\]: ", r"\.\.\.: "])
            terminal.sendline(line)
        terminal.expect("got 27")
        terminal.sendline("exit")
        terminal.expect(pexpect.EOF)


def test_loading_and_settings_from_the_command_line(tmp_path):
    (tmp_path / "script.ipy").write_text("# nbsafe: portable\ndef cube(x): return x**3")
    cell = f"%run script.ipy\n{CALL}\n%config NBSafe"
    command = [sys.executable, "-m", "IPython", "--ext=nbsafe", "--NBSafe.guard=raise", "-c", cell]
    done = subprocess.run(command, cwd=tmp_path, env=environment(tmp_path), capture_output=True, text=True, timeout=120)
    assert "got 27" in done.stdout and "Current: 'raise'" in done.stdout, done.stdout + done.stderr


def test_loading_imports_no_optional_library(kernel):
    kernel.portable("def f(): pass")
    libraries = {"dask", "joblib", "numba", "numpy", "torch"}
    assert not libraries & set(kernel.value("list(__import__('sys').modules)"))


HEAVY = {"IPython", "cloudpickle", "numpy", "traitlets", "nbsafe.notebook", "nbsafe.compiled"}


def test_a_worker_imports_neither_ipython_nor_cloudpickle(kernel):
    kernel.portable("def modules():\n    import sys\n    return list(sys.modules)")  # a global would need cloudpickle
    kernel.run("import concurrent.futures as cf, multiprocessing as mp")
    loaded = set(kernel.value("cf.ProcessPoolExecutor(1, mp.get_context('spawn')).submit(modules).result()"))
    assert not loaded & HEAVY
    assert "nbsafe.definitions.source.statements" not in loaded  # it imports `ast`


def test_nor_does_a_script_that_opens_a_saved_function(kernel):
    kernel.portable("def f(): return 1")
    kernel.run("import pickle\nwith open('f.pkl', 'wb') as file: pickle.dump(f, file)")
    script = "import pickle, sys; assert pickle.load(open('f.pkl', 'rb'))() == 1; print(*sys.modules)"
    assert not set(run_script(kernel.folder, script).split()) & HEAVY
