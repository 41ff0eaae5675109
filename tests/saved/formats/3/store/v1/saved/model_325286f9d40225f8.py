# nbsafe store format 1, sha256 325286f9d40225f8d6d109cd44da27a970293eeba82d292c98c83f3e752d20f9
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from nbsafe.entry_points import left_out as _left_out


PADDING = _left_out('PADDING')
GAIN = 1


class Model:
    def predict(self): return GAIN, len(PADDING)
