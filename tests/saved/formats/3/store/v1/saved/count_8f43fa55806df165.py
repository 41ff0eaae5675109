# nbsafe store format 1, sha256 8f43fa55806df1654639d0aab42f7172d1fc6265da696d5613f3bb697157b4fc
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

import numba
from numba.experimental import jitclass


@jitclass([("n", numba.int64)])
class Count:
    def __init__(self, n): self.n = n
