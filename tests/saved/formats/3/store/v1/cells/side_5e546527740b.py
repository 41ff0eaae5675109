# nbsafe store format 1, sha256 ce717329895d808cd4765f23943ea6d4a6ccd3dedd7aafc24cf355b7d42e5045
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""

import enum


class Side(enum.Enum):
    LEFT = 1


class Amplifier:
    def __init__(self): self.side = Side.LEFT
    def gain(self): return GAIN, self.side is Side.LEFT
    def password(self): return PASSWORD


def version(): return 1
