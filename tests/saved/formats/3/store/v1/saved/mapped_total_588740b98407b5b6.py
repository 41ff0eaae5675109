# nbsafe store format 1, sha256 588740b98407b5b65c978a52c578769eadef319d31a58b0f53a111f70989d5a4
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from nbsafe.cells.table_3d9cde872d317f9a import Table


def mapped_total(): return float(Table.values.sum())
