# nbsafe store format 1, sha256 feb932cbf377ef9c18e78dd56a2ea4a429bc257c6d645b2082802947202f8b48
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""

import enum


class Side(enum.Enum):
    LEFT = 1


class Amplifier:
    def __init__(self): self.side = Side.LEFT
    def gain(self): return GAIN, self.side is Side.LEFT
    def password(self): return PASSWORD
