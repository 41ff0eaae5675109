# nbsafe store format 1, sha256 d46ddc536a16203c74d8cbd442c1fc61d44648e1c1edfd131a93fea798308e7a
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""


def totals(): return float(MAPPED.sum()), float(SHARED.sum())
