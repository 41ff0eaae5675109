# Three epochs of a spawned `DataLoader` with persistent workers, over 60 MB of tensors
# peer: module
# needs: torch
# %% portable
import torch

IMAGES = torch.rand(int(5000 * SCALE), 3, 32, 32, generator=torch.Generator().manual_seed(0))


class Flipped(torch.utils.data.Dataset):
    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return IMAGES[index].flip(-1)


# %%
def job():
    options = {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True}
    loader = torch.utils.data.DataLoader(Flipped(), 100, **options)
    return [sum(float(batch[:, 0, 0, 0].sum()) for batch in loader) for _ in range(3)]
