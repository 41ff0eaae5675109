# `pool.map(len, …)` over 200,000 small tuples, with one unrelated portable function
# peer: unmarked
# %% portable
def unrelated(x):
    return x + 1


# %%
import multiprocessing

ROWS = [(n, n + 1, "row") for n in range(int(200_000 * SCALE))]


def job():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return sum(pool.map(len, ROWS))
