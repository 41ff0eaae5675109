# nbsafe store format 1, sha256 b7ff1340f1811b301be67f64320f7cdc99f8ef5d2cfa8ad178c79746bf75711b
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from nbsafe.entry_points import left_out as _left_out


PASSWORD = _left_out('PASSWORD')
GAIN = 2


from nbsafe.cells.side_69a2861342f69d38 import Side


class Amplifier:
    def __init__(self): self.side = Side.LEFT
    def gain(self): return GAIN, self.side is Side.LEFT
    def password(self): return PASSWORD
