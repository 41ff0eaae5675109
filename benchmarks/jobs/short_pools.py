# 20 short-lived forked pools, whose task reads a list of 100,000 dicts
# peer: unmarked
# %% portable
RECORDS = [{"id": n, "name": f"item {n}", "price": n * 0.25} for n in range(int(100_000 * SCALE))]


def revenue(start):
    return sum(record["price"] for record in RECORDS[start::16])


# %%
import multiprocessing


def job():
    totals = []
    for _ in range(20):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            totals.append(sum(pool.map(revenue, range(16))))
    return totals
