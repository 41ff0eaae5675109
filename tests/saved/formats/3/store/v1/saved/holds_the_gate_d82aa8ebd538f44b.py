# nbsafe store format 1, sha256 d82aa8ebd538f44b92fccc0766cacd1c2f99b4901e2c98ff51c8267f44d96576
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from nbsafe.entry_points import left_out as _left_out


GATE = _left_out('GATE')
HOLDER = _left_out('HOLDER')


def holds_the_gate(): return HOLDER["gate"] is GATE and not GATE.locked()
