# nbsafe store format 1, sha256 f38d21908398916150f42a1c482d0fba2350df4bc45800fc19516fd65dafcfeb
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""

import numba


@numba.njit
def released(): return 1


@numba.njit
def refuses(): raise ValueError("no")
