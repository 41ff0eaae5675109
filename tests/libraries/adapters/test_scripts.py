"""A notebook run as a script by IPython. Its spawned workers would run the file again, and die for ever."""

import subprocess
import sys

import nbformat
import psutil
import pytest

from tests.kernel import environment

DEFINITION = "import multiprocessing as mp\ndef cube(x): return x**3\n"
CALL = "with mp.get_context('spawn').Pool(1, maxtasksperchild=1) as pool: print('got', pool.map(cube, [2, 3], 1))\n"
LOAD = "import nbsafe\nnbsafe.load()\n"
FROM_NBCONVERT = "get_ipython().run_line_magic('load_ext', 'nbsafe')\n"
GOT = "got [8, 27]"


def ipython(folder, *arguments):
    """What it prints. If it hangs, its workers are ended with it."""
    command = [sys.executable, "-m", "IPython", "--colors=nocolor", *arguments]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, env=environment(folder), text=True, **options) as process:
        try:
            printed = process.communicate(timeout=180)[0]
        except subprocess.TimeoutExpired:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
            raise
    return printed


def run(folder, text, name="script.py"):
    (folder / name).write_text(text, encoding="utf-8")
    return ipython(folder, name)


@pytest.mark.core
def test_a_script_from_nbconvert_works(tmp_path):
    cell = f"get_ipython().run_cell_magic('portable', '', {DEFINITION!r})\n"
    printed = run(tmp_path, FROM_NBCONVERT + "print('top')\n" + cell + CALL)
    assert printed.endswith(f"top\n{GOT}\n") and printed.count("top\n") == 1, printed


@pytest.mark.core
def test_a_script_without_cells_gives_one_clear_error(tmp_path):
    printed = run(tmp_path, LOAD + "# nbsafe: portable\n" + DEFINITION + CALL)
    assert printed.count("RuntimeError: ") == 1 and "running script.py from the top" in printed, printed
    assert "got [" not in printed.replace("print('got'", "")


@pytest.mark.slow
def test_an_unmarked_function_in_a_script_from_nbconvert_is_explained(tmp_path):
    printed = run(tmp_path, FROM_NBCONVERT + DEFINITION + CALL)
    assert "cube" in printed.partition("[NB10")[2] and GOT not in printed, printed


@pytest.mark.slow
def test_a_notebook_file_works(tmp_path):
    cells = ["%load_ext nbsafe", "%%portable\n" + DEFINITION, CALL]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    assert GOT in run(tmp_path, nbformat.writes(notebook), "notebook.ipynb")


@pytest.mark.slow
@pytest.mark.parametrize("condition", ["__name__ == '__main__'", "'IPython' in __import__('sys').modules"])
def test_a_script_that_workers_can_run_is_left_to_them(tmp_path, condition):
    printed = run(tmp_path, f"{LOAD}{DEFINITION}if {condition}:\n    {CALL}")
    assert GOT in printed, printed


@pytest.mark.slow
def test_an_editor_that_runs_a_files_cells(kernel):
    """VS Code's interactive window sets `__file__`."""
    script = kernel.folder / "script.py"
    kernel.run(f"__file__ = {str(script)!r}")
    script.write_text(DEFINITION, encoding="utf-8")
    kernel.run(DEFINITION)
    assert GOT in kernel.run(CALL).stdout  # typed at the prompt, so workers take `cube` from the file

    script.write_text(f"{LOAD}# %%\n# nbsafe: portable\n{DEFINITION}# %%\n{CALL}", encoding="utf-8")
    kernel.run("# nbsafe: portable\n" + DEFINITION)
    assert GOT in kernel.run(CALL).stdout
