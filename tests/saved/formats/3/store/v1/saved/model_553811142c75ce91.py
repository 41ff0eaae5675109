# nbsafe store format 1, sha256 553811142c75ce91d7cd2d926a90d89bf31a9f1c46bc3af7bd7c9779b1ffb037
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from nbsafe.entry_points import left_out as _left_out


PADDING = _left_out('PADDING')
GAIN = 4


class Model:
    def predict(self): return GAIN, len(PADDING)
