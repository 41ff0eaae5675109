# nbsafe store format 1, sha256 8201ea82a7cf2d4fbfab86f395e5b9f6e15924843c089a06dd5dcb06f198eb7d
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""


def adder(n): return lambda x: x + n + OFFSET


def added(x): return add_two(x)


class Scale:
    factor = 3
    def triple(self, x): return self.factor * x
