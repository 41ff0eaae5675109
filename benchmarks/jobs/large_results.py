# A spawned pool's `imap` returns 100 images of 4 MB
# peer: module
# %% portable
import numpy as np

AXIS = np.linspace(-1, 1, 700)


def render(frame):
    return np.hypot(AXIS[:, None], AXIS + frame / 100)


# %%
import multiprocessing


def job():
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        return [image[::50].sum() for image in pool.imap(render, range(int(100 * SCALE)))]
