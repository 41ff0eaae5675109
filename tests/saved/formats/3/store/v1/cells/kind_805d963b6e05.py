# nbsafe store format 1, sha256 50d73e691409bb338f18b6c6a102bf00b2f6d39c921bf62d19b7b7d58d5bf88a
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""

import dataclasses
import decimal
import enum
import functools
import random
from math import floor


class Kind(enum.Enum):
    NET = 1


class TooHeavy(ValueError):
    def __init__(self, amount, limit):
        super().__init__(f"{amount} > {limit}")


@functools.singledispatch
def shown(value): return str(value)


@shown.register
def _(value: float): return str(floor(value))


@dataclasses.dataclass
class Mass:
    amount: float
    kind: Kind = Kind.NET
    scale = 1

    def describe(self, note=UNSET, salt=random.Random(1).randrange(100)):
        third = decimal.Decimal(1) / 3
        return f"{shown(self.amount * self.scale)} {UNIT} {self.kind.name} {note is UNSET} {salt} {len(PADDING)} {third}"


def halved(x): return x / 2
