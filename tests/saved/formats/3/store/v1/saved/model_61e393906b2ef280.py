# nbsafe store format 1, sha256 61e393906b2ef280510c6928e43486b2866ac788e8082b2d199818879557f5c3
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from nbsafe.entry_points import left_out as _left_out


PADDING = _left_out('PADDING')
GAIN = 3


class Model:
    def predict(self): return GAIN, len(PADDING)
