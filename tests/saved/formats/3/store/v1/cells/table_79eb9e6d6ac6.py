# nbsafe store format 1, sha256 33601cf9fb58a2883cff8450b7a882df7a488f8ea8232dc2fdb3f584d97a16a4
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""

import cloudpickle.cloudpickle


class Table: pass


def mapped_total(): return float(Table.values.sum())


def pickled_there(): return cloudpickle.dumps(mapped_total)
