# nbsafe store format 1, sha256 e65b330a161014afa925ec866d3932e0865b20c399a7d62d80bee04ebe5bee3f
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from nbsafe.entry_points import left_out as _left_out


PADDING = _left_out('PADDING')
GAIN = 2


class Model:
    def predict(self): return GAIN, len(PADDING)
