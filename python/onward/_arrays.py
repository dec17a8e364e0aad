"""Passes arrays to and from the library."""

import ctypes
import math
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from onward._library import Error, Handle, encoded, library
from onward._structs import MAX_RANK, Shape, ow_tensor

Array: TypeAlias = "np.ndarray[Any, Any]"

BF16, F32 = 16, 1
DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
}
_CODES = {np.dtype(name): code for code, name in DTYPES.items()}


def as_array(value: object) -> Array:
    """Shares the memory of whatever lies densely on the host, in a type that NumPy has."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    elif not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        value = np.from_dlpack(value)
    array = np.asarray(value, order="C")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class Tensors:
    """An array of ow_tensor, which keeps alive what it points to."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._arrays = {name: as_array(value) for name, value in values.items()}
        self.count = len(values)
        self._as_parameter_ = self.items = (ow_tensor * self.count)()
        for index, (name, array) in enumerate(self._arrays.items()):
            if array.dtype not in _CODES or array.ndim > MAX_RANK:
                raise Error(
                    f"{name!r} must be real numbers on at most {MAX_RANK} axes, "
                    f"but is {array.dtype} of shape {array.shape}",
                    "invalid_data",
                )
            self.items[index] = ow_tensor(
                encoded(name),
                _CODES[array.dtype],
                array.ndim,
                Shape(*array.shape),
                array.ctypes.data,
            )


def borrowed(tensor: ow_tensor) -> Array:
    """Lasts as long as the tensor does. NumPy has no bfloat16, so that comes as float32."""
    shape = tensor.shape[: tensor.rank]
    dtype = np.dtype("uint16" if tensor.dtype == BF16 else DTYPES[tensor.dtype])
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(tensor.data or 0)
    array = np.ndarray(shape, dtype, memory)
    return (array.astype("uint32") << 16).view("float32") if tensor.dtype == BF16 else array


def copied(tensors: Handle) -> dict[str, Array]:
    items = library().ow_tensors_items(tensors)[: library().ow_tensors_count(tensors)]
    return {tensor.name.decode(): borrowed(tensor).copy() for tensor in items}
