# nbsafe store format 1, sha256 3c5145222f6725a4a8e18b437e1dff06c48cece4ddf03c705ae3b36464a1e4f6
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""


def version(): return 2
