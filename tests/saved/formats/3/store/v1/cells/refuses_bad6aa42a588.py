# nbsafe store format 1, sha256 009d8671ec990fcdb234cc2e4d62c9d52e33351449377c75820c9efb499b0815
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""

import numba


@numba.njit
def refuses(): raise ValueError("no")
