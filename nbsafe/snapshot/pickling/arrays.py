"""NumPy arrays and torch tensors: reading their memory in the kernel, and making them again in a worker.

Neither library is imported here unless it is in use already.

Memory that several processes share must stay shared where it can. A task that writes to a `numpy.memmap` writes to the
notebook's file under joblib, and must do so when its cell is portable too.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import mmap
import sys
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from nbsafe.entry_points import entry_point
from nbsafe.snapshot.files.large import MappedPickle

Span = tuple[int, int]  # the address of a first byte, and the one after the last


def is_array_type(kind: type) -> bool:
    """Whether it is `numpy.ndarray` or a subclass. False if NumPy has not been imported."""
    return issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_array(obj: object) -> bool:
    return is_array_type(type(obj))


def raw_bytes(array: Any) -> Any:
    """Return an array's content as one flat buffer, which is its own memory unless that has gaps.

    An array of objects stays one, so the buffer holds their addresses.
    """
    numpy = sys.modules["numpy"]
    plain = numpy.ndarray.view(array, numpy.ndarray)
    flat = numpy.ascontiguousarray(plain.T if plain.flags.f_contiguous else plain).reshape(-1)
    return flat if flat.dtype.hasobject else flat.view("u1")


def place_of(array: Any) -> tuple[int, int]:
    """Return the address and length of a contiguous array's memory."""
    return array.__array_interface__["data"][0], array.nbytes


def spans_among(objects: Mapping[int, Any]) -> dict[int, Span]:
    """Return, by id, the memory that each array or dense tensor among these objects lies in."""
    torch = sys.modules.get("torch")
    kinds = set(map(type, objects.values()))
    of_arrays = set(filter(is_array_type, kinds))
    of_tensors = {kind for kind in kinds if issubclass(kind, getattr(torch, "Tensor", ()))}
    spans = {}
    for key, obj in objects.items() if of_arrays or of_tensors else ():
        if type(obj) in of_arrays and obj.size:
            first = obj.__array_interface__["data"][0]
            reaches = [(size - 1) * stride for size, stride in zip(obj.shape, obj.strides, strict=True)]
            backward = sum(each for each in reaches if each < 0)  # as in `array[::-1]`
            spans[key] = first + backward, first + sum(reaches) - backward + obj.itemsize
        elif torch and type(obj) in of_tensors and obj.layout is torch.strided:
            with contextlib.suppress(RuntimeError):  # a subclass that only wraps other tensors has no storage
                storage = obj.untyped_storage()
                spans[key] = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    return spans


def overlapping(spans: Mapping[int, Span], others: Iterable[Span]) -> list[int]:
    """Return the keys of the spans that have a byte in common with one of the others."""
    in_order = sorted(others)
    starts = [start for start, _ in in_order]
    furthest = [0, *itertools.accumulate((end for _, end in in_order), max)]  # of the ends of the first so many
    return [key for key, (start, end) in spans.items() if furthest[bisect.bisect_left(starts, end)] > start]


def shares_memory(array: Any) -> bool:
    """Whether other processes may write to it: a view of a memory map, `SharedMemory` or `multiprocessing.Array`."""
    owner = array
    while (inner := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)) is not None:
        owner = inner
    is_ctypes_buffer = hasattr(owner, "_b_needsfree_")
    return is_ctypes_buffer or (isinstance(owner, mmap.mmap) and not isinstance(owner, MappedPickle))


def reduce_mapped_file(array: Any) -> tuple[Any, ...] | None:
    """Reduce a view of a `numpy.memmap` to its file's name. Return None for any other array.

    Local workers open the same file, so that what they write reaches the notebook, as it does under joblib.
    """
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
    """In a worker: map the same file, and make a view of it like the kernel's.

    `offset` and `size` give the mapped part of the file, and `start` the view's first byte within that.
    """
    import numpy

    whole = numpy.memmap(filename, "u1", mode, offset, (size,))
    array = numpy.ndarray.__new__(numpy.memmap if is_memmap else numpy.ndarray, shape, dtype, whole, start, strides)
    if is_memmap:
        array.__array_finalize__(whole)  # gives it `flush` and `filename`
    return array


def is_tensor_type(kind: type) -> bool:
    """Whether it is `torch.Tensor` itself. A subclass, such as `Parameter`, reduces to a plain tensor by itself."""
    return kind is getattr(sys.modules.get("torch"), "Tensor", None)


def is_shared_tensor(tensor: Any) -> bool:
    """Whether it is on a GPU or in shared memory. torch's own reducers pass those between processes without a copy."""
    return bool(not tensor.is_cpu or (tensor.layout is sys.modules["torch"].strided and tensor.is_shared()))


def reduce_tensor(tensor: Any) -> tuple[Any, ...] | None:
    """Reduce an ordinary tensor to its memory, which can then be hashed or written as it is. None for any other.

    torch's own reducer copies the whole storage twice, and would do so at each check for a change.
    """
    is_dense = tensor.layout is sys.modules["torch"].strided and not (tensor.is_quantized or tensor.is_nested)
    has_more_state = tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or vars(tensor)
    if not (tensor.is_cpu and is_dense and "numpy" in sys.modules) or has_more_state or not tensor.numel():
        return None
    shape, strides, width = tuple(tensor.shape), tensor.stride(), tensor.element_size()
    # The elements from its first to its last. An expanded tensor has fewer of those than its shape says.
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = _memory_of(tensor, span * width)
    if span <= tensor.numel():
        return make_tensor, (memory, tensor.dtype, shape, strides)
    # It has gaps, as a column does. They are left behind.
    numpy = sys.modules["numpy"]
    elements = numpy.ndarray(shape, f"V{width}", memory, strides=[stride * width for stride in strides]).copy()
    return make_tensor, (raw_bytes(elements), tensor.dtype, shape, [step // width for step in elements.strides])


@entry_point
def make_tensor(memory: Any, dtype: Any, shape: Any, strides: Any) -> Any:
    """Copy the bytes into storage of torch's own. That of `torch.from_numpy` cannot be resized, as `out=` needs."""
    import torch

    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    _memory_of(tensor, len(memory))[:] = memory
    return tensor


def _memory_of(tensor: Any, size: int) -> Any:
    """Return `size` bytes from a tensor's first element on, as an array that keeps the tensor alive.

    `Tensor.numpy` would change the notebook's tensor for good:

        t = torch.zeros(2); t.numpy(); t.resize_(100)  # RuntimeError: Trying to resize storage that is not resizable
    """
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (tensor.data_ptr(), False)}
    return sys.modules["numpy"].asarray(SimpleNamespace(__array_interface__=interface, tensor=tensor))
