# `differential_evolution`; a 1 ms objective reads a dict of 50,000 small dicts
# peer: unmarked
# needs: scipy
# %% portable
SITES = {n: {"x": n % 97 / 97, "y": n % 89 / 89} for n in range(int(50_000 * SCALE))}


def cost(point):
    x, y = map(float, point)
    return sum((SITES[n]["x"] - x) ** 2 + (SITES[n]["y"] - y) ** 2 for n in range(min(7000, len(SITES))))


# %%
import multiprocessing

from scipy.optimize import differential_evolution


def job():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        options = {"maxiter": 50, "tol": 0, "polish": False, "seed": 0, "updating": "deferred"}
        return differential_evolution(cost, [(0, 1)] * 2, workers=pool.map, **options).x
