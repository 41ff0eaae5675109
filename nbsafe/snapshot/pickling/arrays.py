"""Arrays and tensors that need more than their own pickling. Neither library is imported unless it is in use."""

from __future__ import annotations

import mmap
import sys
from typing import Any

from nbsafe.entry_points import entry_point


def is_array(obj: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(obj), getattr(numpy, "ndarray", ()))


def raw_bytes(array: Any) -> Any:
    """Its content as one buffer, which is the array's own memory unless that has gaps."""
    numpy = sys.modules["numpy"]
    plain = numpy.ndarray.view(array, numpy.ndarray)
    flat = numpy.ascontiguousarray(plain.T if plain.flags.f_contiguous else plain).reshape(-1)
    return flat if flat.dtype.hasobject else flat.view("u1")


def place_of(array: Any) -> tuple[int, int]:
    """The address and length of a contiguous array's memory."""
    return array.__array_interface__["data"][0], array.nbytes


def is_tensor(obj: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and type(obj) is getattr(torch, "Tensor", None)


def shares_memory(array: Any) -> bool:
    """Whether other processes may write to it: a view of a memory map, `SharedMemory` or `multiprocessing.Array`."""
    owner = array
    while (inner := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)) is not None:
        owner = inner
    return isinstance(owner, mmap.mmap) or hasattr(owner, "_b_needsfree_")  # the latter is a ctypes buffer


def reduce_mapped_file(array: Any) -> tuple[Any, ...] | None:
    """Local workers open the same file, so that what they write reaches the notebook, as under joblib."""
    whole = array
    while is_array(whole.base):
        whole = whole.base
    if not isinstance(whole.base, mmap.mmap) or getattr(whole, "filename", None) is None or whole.mode == "c":
        return None
    start = array.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    mapping = (str(whole.filename), "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes)
    return open_mapped_file, (*mapping, start, array.dtype, array.shape, array.strides, hasattr(array, "flush"))


@entry_point
def open_mapped_file(
    filename: str, mode: Any, offset: int, size: int, start: int, dtype: Any, shape: Any, strides: Any, is_memmap: bool
) -> Any:
    import numpy

    whole = numpy.memmap(filename, "u1", mode, offset, (size,))
    array = numpy.ndarray.__new__(numpy.memmap if is_memmap else numpy.ndarray, shape, dtype, whole, start, strides)
    if is_memmap:
        array.__array_finalize__(whole)  # gives it `flush` and `filename`
    return array


def is_tensor_leaf(tensor: Any) -> bool:
    """torch's own reducers pass these between processes without a copy."""
    return bool(tensor.device.type != "cpu" or (not tensor.is_sparse and tensor.is_shared()))


def reduce_tensor(tensor: Any) -> tuple[Any, ...] | None:
    """As a NumPy array, whose memory pickle can hand over as it is. torch's own reducer copies it twice."""
    try:
        return None if vars(tensor) else (sys.modules["torch"].from_numpy, (tensor.numpy(),))
    except (RuntimeError, TypeError):  # it needs gradients, or NumPy has no such type
        return None
