# Dask's `Client.map` over 1,000 small tasks
# peer: unmarked
# needs: distributed
# %% portable
def collatz(number):
    steps = 0
    while number != 1:
        number, steps = 3 * number + 1 if number % 2 else number // 2, steps + 1
    return steps


# %%
from distributed import Client

client = Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def job():
    return client.gather(client.map(collatz, range(1, int(1000 * SCALE) + 1), pure=False))
