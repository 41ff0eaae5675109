"""A large global reaches each local worker once, through a private temporary file."""

import argparse
import mmap
import os
import stat
import sys

import pytest

from nbsafe.snapshot.files import large
from tests.kernel import run_script
from tests.notebooks import play
from tests.workers import WORKERS, with_workers

KINDS = {
    "numpy": ("numpy.zeros(500_000)", "BIG[7]", "BIG[7] = 5"),
    "pandas": ("pandas.DataFrame({'x': [0.0] * 500_000})", "BIG.x[7]", "BIG.loc[7, 'x'] = 5"),
    "torch": ("torch.zeros(500_000)", "BIG[7]", "BIG[7] = 5"),
    "builtins": ("bytearray(4_000_000)", "BIG[7]", "BIG[7] = 5"),
}


@pytest.mark.parametrize("library", KINDS)
def test_it_is_loaded_once_follows_changes_and_can_be_written_to(warm, library):
    pytest.importorskip(library) if library != "torch" else _require_without_importing(library)
    make, read, write = KINDS[library]
    notebook = f"""
        # %% portable
        import {library}
        BIG = {make}
        def read(_=None): return float({read}), id(BIG)
        def write():
            {write}
        # %%
        answers = set(_pool.map(read, range(20))) | {{remote(read)}}
        assert [value for value, _ in answers] == [0]
        remote(write)
        assert (read()[0], remote(read)[0]) == (0, 5)
        {write.replace("5", "9")}
        assert remote(read)[0] == 9
    """
    play(warm, notebook)


def _require_without_importing(library):
    import importlib.util

    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")


def test_a_task_does_not_carry_the_bytes(warm):
    warm.portable("BIG = bytes(5_000_000)\ndef length(): return len(BIG)")
    source = """
        import multiprocessing.connection as connection
        sizes, send = [], connection.Connection._send_bytes
        connection.Connection._send_bytes = lambda self, data: (sizes.append(len(data)), send(self, data))
        try:
            assert remote(length) == 5_000_000
        finally:
            connection.Connection._send_bytes = send
    """
    if sys.platform != "win32":
        warm.run(source)
        assert 0 < warm.value("max(sizes)") < 10_000


def test_a_memory_mapped_file_stays_shared(warm):
    notebook = """
        # %% portable
        import numpy
        OUT = numpy.memmap("out.bin", "f8", "w+", shape=100)
        def fill(i): OUT[i] = i
        # %%
        remote(fill, 3), remote(fill, 4)
        assert OUT[:5].tolist() == [0, 0, 0, 3, 4]
    """
    play(warm, notebook)


def test_copies_of_a_clusters_value_share_one_file_and_not_their_writes(monkeypatch):
    plugin = argparse.Namespace(content=bytes(2_000_000))
    monkeypatch.setattr(large, "_plugin_named", {"value": plugin}.get)
    holders = [large.named("value"), large.named("value")]
    first, file, second = holders[0].writable_copy(), plugin.file, holders[1].writable_copy()
    first[0] = 1
    assert (second[0], len(second), holders[0].writable_copy()[0]) == (0, 2_000_000, 0)
    assert isinstance(first.obj, mmap.mmap) and plugin.file is file


def spooled(folder):
    return [path for path in (folder / "tmp").glob("nbsafe-values-*/*") if path.is_file() and path.suffix != ".lock"]


@pytest.fixture
def sending(start_kernel, tmp_path):
    def start():
        temporary = str(tmp_path / "tmp")
        return start_kernel(TMPDIR=temporary, TEMP=temporary, TMP=temporary)

    kernel = with_workers(start())
    kernel.portable("BIG = bytes(1_000_000)\ndef length(): return len(BIG)")
    assert kernel.value("remote(length)") == 1_000_000
    return kernel, start


@pytest.mark.core
def test_files_are_private_and_go_with_their_value(sending, tmp_path):
    kernel, _ = sending
    [file] = spooled(tmp_path)
    if os.name == "posix":
        assert (stat.S_IMODE(file.stat().st_mode), stat.S_IMODE(file.parent.stat().st_mode)) == (0o600, 0o700)
    kernel.run("BIG = bytes(10)\nassert remote(length) == 10")
    kernel.run("pass")
    assert spooled(tmp_path) == []


@pytest.mark.core
def test_files_go_when_the_kernel_ends(sending, tmp_path):
    kernel, start = sending
    kernel.client.shutdown(reply=True, timeout=60)  # a server kills the kernel a few seconds after this
    assert spooled(tmp_path) == []
    if sys.platform == "win32":  # the files that carry workers' output are still open, so the folder goes later
        kernel.close()
        for folder in (tmp_path / "tmp").glob("nbsafe-values-*"):
            os.utime(folder, (10**9, 10**9))  # one without a lock is spared for a minute, as it may be new
        start()
    assert not list((tmp_path / "tmp").glob("nbsafe-values-*"))


@pytest.mark.core
def test_files_of_a_killed_kernel_go_at_the_next_start_but_a_live_ones_stay(sending, tmp_path):
    kernel, start = sending
    start()
    assert len(spooled(tmp_path)) == 1
    kernel.close()
    assert len(spooled(tmp_path)) == 1
    start()
    assert spooled(tmp_path) == []


@pytest.mark.skipif(sys.platform == "win32", reason="it deletes no file that is open")
@pytest.mark.parametrize("lost", ["files", "folder"])
def test_what_the_system_deletes_is_written_again_and_is_safe_from_other_kernels(sending, tmp_path, lost):
    kernel, start = sending
    [folder] = (tmp_path / "tmp").glob("nbsafe-values-*")
    delete = "[os.remove(each) for each in glob.glob(f'{0}/*') if os.path.isfile(each)]"
    delete = (delete if lost == "files" else "shutil.rmtree('{0}', ignore_errors=True)").format(folder)
    source = f"""
        import glob, os, shutil
        for _ in range(2):  # the second time, the snapshot is one that this cell has taken
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.apply(length) == 1_000_000
            {delete}
        assert remote(length) == 1_000_000
    """
    kernel.run(source)
    [file] = spooled(tmp_path)
    os.utime(file.parent, (10**9, 10**9))
    start()
    assert file.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="it always has locks")
def test_without_locks_a_folder_goes_only_once_its_process_has(tmp_path):
    program = """
        import errno, fcntl, os
        from nbsafe.snapshot.files import spool
        def refuse(*args): raise OSError(errno.ENOLCK, "No locks available")
        fcntl.flock = refuse
        large = spool.write(b"value")
        os.utime(os.path.dirname(large.path), (10**9, 10**9))
        spool.remove_abandoned()
        print(os.path.basename(os.path.dirname(large.path)), bytes(large.read()), flush=True)
        os._exit(0)
    """
    for _ in range(2):
        folder, content = run_script(tmp_path, program, TMPDIR=str(tmp_path / "tmp")).split()
        assert content == "b'value'"
        assert [path.name for path in (tmp_path / "tmp").iterdir()] == [folder]


def test_without_a_temporary_folder_the_value_goes_in_the_task(kernel):
    kernel.run(WORKERS["executor"] + "remote(abs, 1)\nimport tempfile\ntempfile.tempdir = 'no such folder'")
    kernel.portable("BIG = bytes(1_000_000)\ndef length(): return len(BIG)")
    assert kernel.value("remote(length)") == 1_000_000


@pytest.mark.slow
def test_a_note_names_a_global_that_slows_a_loop_of_submissions(fresh):
    fresh.portable("""
        import time
        class Slow:
            def __getstate__(self):  # it gives what is not in `__dict__`, so each check must call it
                time.sleep(0.5)
                return {"rows": [1, 2]}
        INDEX = Slow()
        def look(i): return INDEX and i
    """)
    [note] = fresh.run("assert [remote(look, i) for i in range(12)] == list(range(12))").diagnostics
    assert (note["code"], note["severity"], note["path"]) == ("NB402", "note", "INDEX")
    assert not fresh.run("assert list(_pool.map(look, range(12))) == list(range(12))").diagnostics
