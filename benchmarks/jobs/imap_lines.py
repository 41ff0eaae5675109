# A forked pool's `imap` parses 20,000 short lines, one in each task
# peer: unmarked
# %% portable
import json


def value_in(line):
    return json.loads(line)["value"]


# %%
import multiprocessing

LINES = [json.dumps({"value": n, "note": "x" * 50}) for n in range(int(20_000 * SCALE))]


def job():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return sum(pool.imap_unordered(value_in, LINES))
