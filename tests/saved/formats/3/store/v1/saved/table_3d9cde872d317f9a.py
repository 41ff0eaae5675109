# nbsafe store format 1, sha256 3d9cde872d317f9a2b5f4d6f03f40299cc3fcb3cf81abe0f47b61258947f5ac7
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from nbsafe.entry_points import left_out as _left_out


class Table: pass


Table.values = _left_out('Table.values')
