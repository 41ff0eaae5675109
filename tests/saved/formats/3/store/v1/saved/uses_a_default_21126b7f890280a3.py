# nbsafe store format 1, sha256 21126b7f890280a371d53940e33b6576625ec69f4cbf1dadb9c800e6d8590722
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from nbsafe.entry_points import left_out as _left_out


LOCAL_LOCK = _left_out('LOCAL_LOCK')


def uses_a_default(lock=LOCAL_LOCK): return lock.acquire()


uses_a_default.__defaults__ = (*uses_a_default.__defaults__[:0], _left_out('uses_a_default.__defaults__[0]'), *uses_a_default.__defaults__[1:])
