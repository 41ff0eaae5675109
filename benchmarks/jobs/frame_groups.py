# 1,000 groups of a DataFrame as joblib arguments; the task reads the frame too
# peer: unmarked
# needs: joblib pandas
# %% portable
import numpy as np
import pandas as pd

COUNT = int(1000 * SCALE)
SALES = pd.DataFrame({"shop": np.arange(20 * COUNT) % COUNT, "amount": np.random.default_rng(0).random(20 * COUNT)})


def share(group):
    return group["amount"].sum() / len(SALES)


# %%
from joblib import Parallel, delayed


def job():
    return Parallel(n_jobs=2)(delayed(share)(group) for _, group in SALES.groupby("shop"))
