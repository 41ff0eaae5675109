# nbsafe store format 1, sha256 e44b279bf87ab491e24ede95dc7021c185f092cc41190937535add681d10785c
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""

import functools
import os
import pickle
import cloudpickle.cloudpickle


def shares_a_row(): return GRID["row"] is ROW, os.path.basename("a/b")


def takes_a_default(limit=dict(LIMITS)["most"], limits=LIMITS): return limit, limits["row"] is ROW


def wrapping(most, row): return lambda function: functools.wraps(function)(lambda: (most, row is ROW))


@wrapping(**LIMITS)
def was_decorated(): pass


class Inner:
    size = 4


class Envelope:
    def __reduce__(self): return pickle.loads, (cloudpickle.dumps(Inner()),)


def opens_an_envelope(): return ENVELOPE.size
