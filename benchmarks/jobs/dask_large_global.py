# 20 Dask `submit` calls, one after another, that read a 50 MB array
# peer: unmarked
# needs: distributed
# %% portable
import numpy as np

FIELD = np.random.default_rng(0).random(int(6_250_000 * SCALE))


def sample(start):
    return FIELD[start::1000].mean()


# %%
from distributed import Client

client = Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def job():
    return [client.submit(sample, start, pure=False).result() for start in range(20)]
