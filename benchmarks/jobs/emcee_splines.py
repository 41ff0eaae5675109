# emcee on a forked pool; a 1 ms likelihood reads a list of 1,000 SciPy splines
# peer: unmarked
# needs: emcee scipy
# %% portable
import numpy as np
from scipy.interpolate import CubicSpline

GRID = np.linspace(-10, 10, 20)
SPLINES = [CubicSpline(GRID, np.sin(GRID + n)) for n in range(int(1000 * SCALE))]


def log_probability(theta):
    return -theta @ theta - sum(float(spline(theta[0])) ** 2 for spline in SPLINES[:200]) / 200


# %%
import multiprocessing

import emcee


def job():
    start = emcee.State(np.random.default_rng(0).normal(size=(32, 2)))
    start.random_state = np.random.RandomState(0).get_state()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        sampler = emcee.EnsembleSampler(32, 2, log_probability, pool=pool)
        sampler.run_mcmc(start, 60)
    return sampler.get_chain().mean(axis=(0, 1))
