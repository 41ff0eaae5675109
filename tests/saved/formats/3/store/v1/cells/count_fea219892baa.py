# nbsafe store format 1, sha256 262c39044053b76c4546b9292f18b5e5ac66a72f3d7afa10d766fc412414b632
"""Written by nbsafe from a %%portable cell. To change it, edit the cell."""

import numba
from numba.core import types
from numba.experimental import jitclass, structref


@jitclass([("n", numba.int64)])
class Count:
    def __init__(self, n): self.n = n


@structref.register
class PointType(types.StructRef):
    pass


class Point(structref.StructRefProxy):
    pass


structref.define_proxy(Point, PointType, ["x", "y"])


@numba.njit
def length(point): return (point.x**2 + point.y**2) ** 0.5


@numba.vectorize
def lazy(x): return x + 1


def made(n):
    link = numba.deferred_type()

    @jitclass([("value", numba.int64), ("next", numba.optional(link))])
    class Link:
        def __init__(self, value, next): self.value, self.next = value, next
        def scaled(self): return n * self.value

    link.define(Link.class_type.instance_type)

    def fill(row, out): out[0] = n * row.sum()

    return {
        "link": link,
        "function": numba.njit(lambda x: n * x),
        "cfunc": numba.cfunc("f8(f8)")(lambda x: n * x),
        "stencil": numba.stencil(lambda a: a[-1] + a[1]),
        "ufunc": numba.vectorize(["f8(f8)"])(lambda x: n * x),
        "gufunc": numba.guvectorize(["f8[:], f8[:]"], "(n) -> ()")(fill),
        "parallel": numba.vectorize(["f8(f8)"], target="parallel")(lambda x: n * x),
        "links": Link(1, Link(2, None)),
    }
