# nbsafe store format 1, sha256 2319fa9e21c0e2baf969c7c070061fd7b36ee09c6427b892d720edd8de8ba358
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""


def stepped(x): return step(x)
