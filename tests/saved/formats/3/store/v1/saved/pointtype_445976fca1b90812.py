# nbsafe store format 1, sha256 445976fca1b908125dd87bdf55b53959d832ac8b2ed8cf3534efa8f413ce9905
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

from nbsafe.entry_points import left_out as _left_out
from numba.core import types
from numba.experimental import structref


@structref.register
class PointType(types.StructRef):
    pass


class Point(structref.StructRefProxy):
    pass


structref.define_proxy(Point, PointType, ["x", "y"])


Point._StructRefProxy__numba_ctor = _left_out('Point._StructRefProxy__numba_ctor')
