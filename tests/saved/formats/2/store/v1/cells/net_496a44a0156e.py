# nbsafe store format 1, sha256 eb08aebd56bed2a9d254587177b2832c6fa0b2cac0ea171030d9f0ee8f58e8d1
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""

import torch.nn


class Net(torch.nn.Module):
    def forward(self, x): return x * SCALE
