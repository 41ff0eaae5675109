# nbsafe store format 1, sha256 dbe0a5da996edb2ec2da2c3bc21b3724e33db136ba84e11b21b7727f3644b882
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from nbsafe.entry_points import left_out as _left_out


SHARED_LOCK = _left_out('SHARED_LOCK')


def uses_a_shared_lock(): return SHARED_LOCK.acquire()
