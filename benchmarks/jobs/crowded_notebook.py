# 10 short-lived forked pools, in a notebook with 18 large variables that no task reads
# peer: unmarked
# needs: pandas
# %% portable
def square(x):
    return x * x


# %%
import multiprocessing

import numpy as np
import pandas as pd

for n in range(6):
    globals()[f"table_{n}"] = pd.DataFrame(np.random.default_rng(n).random((int(100_000 * SCALE), 20)))
    globals()[f"image_{n}"] = np.random.default_rng(n).random(int(2_000_000 * SCALE))
    globals()[f"records_{n}"] = [{"id": k, "tags": [k]} for k in range(int(5000 * SCALE))]


def job():
    totals = []
    for _ in range(10):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            totals.append(sum(pool.map(square, range(100))))
    return totals
