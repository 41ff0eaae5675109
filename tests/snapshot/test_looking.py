"""Sending a value changes nothing in the kernel, keeps nothing alive, and writes no secret to disk."""

import importlib.util

import pytest

from tests.notebooks import play
from tests.snapshot.test_large_values import spooled
from tests.workers import require, with_workers

TENSORS = """
    # %% portable
    import torch
    grid = torch.arange(24.0).reshape(4, 6)
    TENSORS = {
        "plain": torch.zeros(2), "scalar": torch.tensor(3), "empty": torch.empty(0), "transposed": grid.T,
        "row": grid[2], "column": grid[:, 1], "expanded": torch.ones(1).expand(10**6, 10**6),
        "windows": torch.arange(9).unfold(0, 3, 1), "half": grid.bfloat16(), "mask": grid > 5,
        "conjugate": torch.tensor([1 + 2j]).conj(), "large": torch.arange(100_000),
        "parameter": torch.nn.Parameter(torch.ones(3)),
    }
    def describe():
        corners = {name: each[:3, :3] if name == "expanded" else each for name, each in TENSORS.items()}
        strides = {name: each.stride() for name, each in TENSORS.items() if name != "column"}
        return strides, {name: (each.dtype, each.shape, each.tolist()) for name, each in corners.items()}
    def grow():
        return torch.arange(50.0, out=TENSORS["plain"].resize_(0)).sum().item()
    # %%
    assert remote(describe) == describe()
    grid[2, 1] = -1
    assert remote(describe) == describe()
    assert remote(grow) == grow() == 1225
"""


@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="torch is not installed")
def test_tensors_arrive_as_they_are_and_stay_resizable(warm):
    play(warm, TENSORS)


@pytest.mark.parametrize(
    ("holder", "read", "drop"),
    [
        ("{'train': numpy.ones(10**5)}", "HOLDER['train']", "del HOLDER['train']"),
        ("[[numpy.ones(10**5)]]", "HOLDER[0][0]", "HOLDER[0].clear()"),
        ("Cached(numpy.ones(10**5))", "HOLDER.data", "HOLDER.data = None"),
    ],
)
def test_what_is_dropped_from_a_global_is_freed_when_the_cell_ends(warm, holder, read, drop):
    notebook = f"""
        # %% portable
        import numpy, weakref
        class Cached:
            def __init__(self, data): self.data, self.cache = data, {{}}
            def __getstate__(self): return {{"data": self.data}}
        HOLDER = {holder}
        def total(): return {read}.sum()
        # %%
        assert remote(total) == 10**5
        dropped = weakref.ref({read})
        # %%
        {drop}
        # %%
        assert dropped() is None
    """
    play(warm, notebook)


def test_the_environment_never_goes_to_a_file(start_kernel, tmp_path):
    folders = dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(tmp_path / "tmp"))
    kernel = with_workers(start_kernel(MADE_UP_SECRET="made-up-secret", **folders))
    notebook = """
        # %% portable
        import os
        from os import environ
        CONFIG = {"environment": os.environ, "look up": os.environ.get, "padding": bytes(100_000)}
        def read(name, table=os.environ):
            return {environ[name], CONFIG["environment"][name], CONFIG["look up"](name), table[name]}
        # %%
        for mode in ("fast", "slow"):
            environ["MODE"] = mode
            assert remote(read, "MODE") == {mode}
    """
    play(kernel, notebook)
    files = spooled(tmp_path)
    assert files and not any(b"made-up-secret" in path.read_bytes() for path in files)


@pytest.mark.parametrize("edit", ["del state['connection']", "state['connection'] = None"])
def test_a_getstate_that_edits_its_own_object_harms_neither_the_kernel_nor_a_fork(kernel, edit):
    require("fork")
    kernel.portable(f"""
        import multiprocessing, sqlite3
        class Database:
            def __init__(self): self.connection = sqlite3.connect(":memory:")
            def __getstate__(self):
                state = self.__dict__
                {edit}
                return state
        database, fork = Database(), multiprocessing.get_context("fork")
        def ask(n): return database.connection.execute("select ?", (n,)).fetchone()[0]
    """)
    kernel.run("with fork.Pool(1) as pool:\n    got = [pool.apply(ask, [n]) for n in (1, 2)]")
    assert kernel.value("got, ask(3)") == ([1, 2], 3)
