# A forked pool maps over 5,000 dicts, whose list the task reads too
# peer: unmarked
# %% portable
TRIALS = [{"rate": n / 1000, "layers": [n, n + 1]} for n in range(1, int(5000 * SCALE) + 1)]


def relative_rate(trial):
    return trial["rate"] / TRIALS[0]["rate"]


# %%
import multiprocessing


def job():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return sum(pool.map(relative_rate, TRIALS))
