"""What differs on Windows: files in use, the length and letters of paths, and code pages. It all runs elsewhere too."""

import subprocess
import sys

import pytest

from tests.kernel import environment, kernels_in, run_script
from tests.snapshot.test_large_values import spooled
from tests.workers import with_workers

pytestmark = pytest.mark.core

# Windows' limit, unless an administrator lifts it, and the default store of a user with the longest name that it allows.
MAX_PATH = 259
LONGEST_STORE = rf"C:\Users\{'u' * 20}.{'d' * 15}\AppData\Local\nbsafe"


def with_own_temporary_folder(start, folder):
    return start(**dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(folder / "tmp")))


def test_a_file_that_a_worker_has_mapped_goes_once_it_can(start_kernel, tmp_path):
    kernel = with_workers(with_own_temporary_folder(start_kernel, tmp_path))
    kernel.portable(
        "import numpy\nBIG, KEPT = numpy.zeros(10**6), []\ndef keep(): return KEPT.append(BIG) or BIG.sum()"
    )
    assert kernel.value("float(remote(keep))") == 0
    [mapped] = spooled(tmp_path)
    if sys.platform == "win32":
        with pytest.raises(PermissionError):
            mapped.unlink()

    kernel.run("BIG = numpy.ones(10**6)")
    assert kernel.value("float(remote(keep))") == 10**6
    kernel.run("BIG = None\n_pool.shutdown()")
    kernel.run("pass")
    assert spooled(tmp_path) == []


def test_readers_of_one_file_neither_fail_nor_leave_their_links(start_kernel, tmp_path):
    """Each message has a link to the file, and Windows locks all the links while one is being read or deleted."""
    kernel = with_own_temporary_folder(start_kernel, tmp_path)
    kernel.portable("""
        import multiprocessing
        FACTOR = 2
        def double(x): return FACTOR * x
        def serve(inbox, outbox):
            for function in iter(inbox.get, None):
                outbox.put(function(1))
    """)
    kernel.run("""
        spawn = multiprocessing.get_context("spawn")
        outbox, pipes = spawn.Queue(), [spawn.SimpleQueue() for _ in range(3)]
        workers = [spawn.Process(target=serve, args=(pipe, outbox)) for pipe in pipes]
        for worker in workers: worker.start()
        def ask(pipes):
            for pipe in pipes: pipe.put(double)
            return sum(outbox.get(timeout=60) for _ in pipes)
    """)
    kernel.run("for FACTOR in range(150):\n    assert ask(pipes) == 3 * FACTOR")
    assert kernel.value("{ask([pipe]) for pipe in pipes for _ in range(50)}") == {149}
    kernel.run("for pipe in pipes: pipe.put(None)\nfor worker in workers: worker.join()")
    assert [path for path in spooled(tmp_path) if "." in path.name] == []


def test_paths_and_names_that_no_code_page_holds(tmp_path):
    folder = tmp_path / "Zoë's 研究 (ü)"
    folder.mkdir()
    name = "größe_日本語_" + "very_long_" * 30
    cell = f"""
        import numba, numpy
        LABEL, BIG = "温度 → °C", numpy.ones(10**5)
        @numba.njit
        def {name}(x): return x + 1
        class con:  # the name of a device on Windows
            def __call__(self): return LABEL, {name}(len(BIG))
    """
    with kernels_in(folder) as start:
        kernel = with_workers(with_own_temporary_folder(start, folder))
        kernel.portable(cell)
        expected = ("温度 → °C", 10**5 + 1)
        assert kernel.value("remote(con())") == expected
        kernel.run("import cloudpickle\nwith open('模型.pickle', 'wb') as file: cloudpickle.dump(con(), file)")
        assert "It imports without nbsafe" in kernel.run("%portable export 模型.py con").stdout
    assert run_script(folder, "import pickle; print(pickle.load(open('模型.pickle', 'rb'))())") == str(expected)

    stored = [path.relative_to(folder / "store") for path in (folder / "store").rglob("*") if path.is_file()]
    assert {"cells", "compiled"} <= {part for path in stored for part in path.parts}
    assert max(len(f"{LONGEST_STORE}\\{path}") for path in stored) <= MAX_PATH


def test_output_in_a_code_page(tmp_path):
    """Python on Windows writes to a pipe or a file in the code page, which lacks the arrow in a warning's path."""
    cells = [
        "import concurrent.futures as cf, multiprocessing as mp\ndef unmarked(): pass",
        "%%portable\ndef größe(): pass",
        "%portable",
        "cf.ProcessPoolExecutor(1, mp.get_context('spawn')).submit(unmarked).exception()",
        "%portable export größe.py",
    ]
    program = (
        "".join(f"assert get_ipython().run_cell({cell!a}, True).success\n" for cell in cells) + "print('finished')"
    )
    done = subprocess.run(
        [sys.executable, "-m", "IPython", "--ext=nbsafe", "-c", program],
        cwd=tmp_path,
        env=environment(tmp_path, PYTHONIOENCODING="cp437", PYTHONUTF8="0"),
        capture_output=True,
        encoding="cp437",
        timeout=200,
    )
    printed = done.stdout + done.stderr
    assert "finished" in done.stdout and "warning[NB101]" in printed and "Wrote 1 definition" in printed, printed
    assert (tmp_path / "größe.py").exists()
