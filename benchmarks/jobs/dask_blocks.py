# A Dask graph of 400 blocks, whose function reads a table
# peer: unmarked
# needs: distributed
# %% portable
import numpy as np

TABLE = np.random.default_rng(0).random(200_000)


def calibrate(block):
    return TABLE[block % len(TABLE)]


# %%
import dask.array
from distributed import Client

client = Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def job():
    counts = dask.array.arange(int(400 * SCALE) * 1000, chunks=1000)
    return counts.map_blocks(calibrate, dtype=float).sum().compute()
