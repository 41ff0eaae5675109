# nbsafe store format 1, sha256 eaf0ad169ae0be18fddf7bbbed5b96e5b36e1c4e6a901411c93be175d0801684
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from nbsafe.entry_points import left_out as _left_out


add_two = _left_out('add_two')


def added(x): return add_two(x)
