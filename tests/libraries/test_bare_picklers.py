"""Libraries that send tasks with a bare `pickle.dumps` give workers the notebook's present values, and files none."""

import shutil
import subprocess
import sys

import psutil
import pytest

from tests.libraries.notebooks import needs
from tests.notebooks import play

NOTEBOOK = """
    # %% setup
    import os
    os.environ["SET_UP_IN"] = str(os.getpid())
    # %% portable
    import dataclasses, pickle, secrets
    import numpy as np
    TABLE, TOKEN, loaded = np.arange(50_000), secrets.token_hex(8), None
    @dataclasses.dataclass
    class Answer:
        value: int
    def load(value):
        global loaded
        loaded = value
    def look_up(row): return Answer(int(TABLE[row]))
    def surroundings(): return os.environ["SET_UP_IN"] == str(os.getpid()), TOKEN, loaded
    def saved_and_opened(): return pickle.loads(pickle.dumps(Answer(1))) == Answer(1)
"""
# Runs pytest in a new network namespace, whose loopback interface starts out down.
IN_NAMESPACE = """
import fcntl, socket, struct, sys, pytest
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sh14x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
sys.exit(pytest.main(["-q", "-m", "slow", "-p", "no:cacheprovider", sys.argv[1]]))
"""


@needs("anyio")
def test_anyio(kernel):
    play(kernel, NOTEBOOK)
    kernel.run("""
        from anyio.to_process import run_sync
        assert await run_sync(look_up, 3) == Answer(3)
        TABLE[3] = 30
        assert await run_sync(look_up, 3) == Answer(30)
        assert await run_sync(surroundings) == (True, TOKEN, None)
        assert await run_sync(saved_and_opened) and await run_sync(abs, -1) == 1
    """)
    result = kernel.attempt("def unmarked(): pass\nawait run_sync(unmarked)")
    assert [warning["code"] for warning in result.warnings] == ["NB101"]
    kernel.run("%config NBSafe.guard = 'off'")
    assert "cannot pickle" in kernel.attempt("await run_sync(look_up, __import__('threading').Lock())").error
    assert kernel.value("TOKEN.encode() in pickle.dumps(surroundings)") is False  # the failed call has ended


@pytest.mark.slow
@needs("mpi4py")
def test_mpi4py(start_kernel, request):
    """MPI's launcher listens on every interface, so this runs only where there is none but the loopback."""
    if [name for name, status in psutil.net_if_stats().items() if status.isup] != ["lo"]:
        if not shutil.which("unshare") or subprocess.run(["unshare", "-rn", "true"]).returncode:
            pytest.skip("it needs a network namespace of its own")
        command = ["unshare", "-rn", sys.executable, "-c", IN_NAMESPACE, request.node.nodeid]
        done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
        return
    kernel = start_kernel(HYDRA_IFACE="lo")
    play(kernel, NOTEBOOK)
    kernel.run("""
        from mpi4py.futures import MPICommExecutor, MPIPoolExecutor
        with MPIPoolExecutor(1, initializer=load, initargs=[7]) as executor:
            assert executor.submit(surroundings).result(60) == (True, TOKEN, 7)
            before = executor.submit(look_up, 3)
            TABLE = TABLE * 10
            assert list(executor.map(look_up, [3, 4, 5], chunksize=2)) == [Answer(30), Answer(40), Answer(50)]
            assert before.result() == Answer(3)
        with MPICommExecutor() as threads:
            assert threads.submit(lambda: 1).result() == 1
    """)
