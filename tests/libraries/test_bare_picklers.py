"""Libraries that send tasks with a bare `pickle.dumps` give workers the notebook's present values, and files none."""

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
# Shared memory between the processes, and the loopback for their launcher.
ONLY_THIS_MACHINE = {
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "HYDRA_IFACE": "lo",
    "MPIR_CVAR_CH3_INTERFACE_HOSTNAME": "127.0.0.1",
}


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


@pytest.mark.slow
@needs("mpi4py")
def test_mpi4py(start_kernel):
    kernel = start_kernel(**ONLY_THIS_MACHINE)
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
