# nbsafe store format 1, sha256 4e66f53efa46b870b2cd2e0c056e13fca2e9899c437b5c3eb4372d80810ccb33
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""

import numba
from numba.experimental import jitclass


@numba.vectorize(["f8(f8)"], target="parallel")
def doubled(x): return 2 * x


@jitclass([("values", numba.float64[:]), ("names", numba.types.DictType(numba.types.unicode_type, numba.int64))])
class Sample:
    def __init__(self, values):
        self.values, self.names = values, {"first": 1}

    def total(self): return self.values.sum() + self.names["first"]
