# 3,000 `submit` calls to a spawned executor, each a test for a prime
# peer: module
# %% portable
import math


def is_prime(number):
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


# %%
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed


def job():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        futures = [executor.submit(is_prime, 10**9 + n) for n in range(int(3000 * SCALE))]
        return sum(future.result() for future in as_completed(futures))
