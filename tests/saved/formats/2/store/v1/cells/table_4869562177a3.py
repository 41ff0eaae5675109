# nbsafe store format 1, sha256 aeea0fd5fb8fd9ac75413c96c2486745bc532d9f30e8876d554bc2f8761b768b
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""

import pickle


class Table: pass


def mapped_total(): return float(Table.values.sum())


def pickled_there(): return pickle.dumps(mapped_total)
