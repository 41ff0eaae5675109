# nbsafe store format 1, sha256 3bd4db6f42a547180eea47d4254fd892c6d4c5172301c1cc16dab202d22a387a
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from nbsafe.entry_points import left_out as _left_out


LOCAL_LOCK = _left_out('LOCAL_LOCK')


def uses_a_default(lock=LOCAL_LOCK): return lock.acquire()
