# mpire's `WorkerPool` scores 50,000 lines against a dict of 100,000 words
# peer: unmarked
# needs: mpire
# %% portable
SCORES = {f"word{n}": n % 7 for n in range(int(100_000 * SCALE))}


def score(line):
    return sum(SCORES.get(word, 0) for word in line.split())


# %%
from mpire import WorkerPool

lines = [" ".join(f"word{n * step % 100_000}" for step in range(1, 20)) for n in range(int(50_000 * SCALE))]


def job():
    with WorkerPool(2, start_method="fork") as pool:
        return sum(pool.map(score, lines))
