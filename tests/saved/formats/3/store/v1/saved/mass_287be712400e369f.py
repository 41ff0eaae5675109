# nbsafe store format 1, sha256 287be712400e369fbd635a52d7df8b2aee0fd662dccbd4d32636c5c253c967cc
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

import dataclasses
import decimal
import functools
from math import floor
from nbsafe.entry_points import left_out as _left_out


PADDING = _left_out('PADDING')
UNSET = object()
UNIT = 'kg'


from nbsafe.cells.kind_6b1ee03c6d5444d9 import Kind


@functools.singledispatch
def shown(value): return str(value)


@shown.register
def _(value: float): return str(floor(value))


@dataclasses.dataclass
class Mass:
    amount: float
    kind: Kind = Kind.NET
    scale = 1

    def describe(self, note=UNSET, salt=17):
        third = decimal.Decimal(1) / 3
        return f"{shown(self.amount * self.scale)} {UNIT} {self.kind.name} {note is UNSET} {salt} {len(PADDING)} {third}"


Mass.scale = 2
