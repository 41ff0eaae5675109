# Two spawned processes serve 5,000 dataclass instances through queues
# peer: module
# %% portable
from dataclasses import dataclass


@dataclass
class Order:
    number: int
    total: int = 0


def serve(inbox, outbox):
    for order in iter(inbox.get, None):
        outbox.put(Order(order.number, sum(range(order.number % 5000))))


# %%
import multiprocessing


def job():
    spawn, count = multiprocessing.get_context("spawn"), int(5000 * SCALE)
    inbox, outbox = spawn.Queue(), spawn.Queue()
    workers = [spawn.Process(target=serve, args=(inbox, outbox)) for _ in range(2)]
    for worker in workers:
        worker.start()
    for order in [*map(Order, range(count)), None, None]:
        inbox.put(order)
    total = sum(outbox.get().total for _ in range(count))
    for worker in workers:
        worker.join()
    return total
