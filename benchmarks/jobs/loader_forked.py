# Five epochs of a forked `DataLoader`, whose dataset reads 100,000 tuples
# peer: unmarked
# needs: torch
# %% portable
import torch

SAMPLES = [(n * 0.5, n % 10) for n in range(int(100_000 * SCALE))]


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        return SAMPLES[index]


# %%
def job():
    loader = torch.utils.data.DataLoader(Samples(), 1000, num_workers=2, multiprocessing_context="fork")
    return [sum(float(x.sum() + y.sum()) for x, y in loader) for _ in range(5)]
