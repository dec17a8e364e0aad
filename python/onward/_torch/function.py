"""ow_function, on PyTorch's tensors."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from ctypes import POINTER, Array, byref, c_bool, c_void_p

import onnx
import torch

from onward._arrays import BF16, DTYPES
from onward._library import Error, Handle, Log, call, encoded, library
from onward._options import as_struct
from onward._structs import MAX_RANK, Shape, ow_call, ow_tensor

Marks = Sequence[bool]

_DTYPES = {code: getattr(torch, name) for code, name in (DTYPES | {BF16: "bfloat16"}).items()}
CODES: dict[torch.dtype, int] = {dtype: code for code, dtype in _DTYPES.items()}  # ONNX's too.


def _address(x: torch.Tensor) -> int:
    """An empty tensor may have none, and any will do for it."""
    return x.data_ptr() or 1


def _addresses(tensors: Sequence[torch.Tensor | None]) -> "Array[c_void_p]":
    return (c_void_p * len(tensors))(*(None if x is None else _address(x) for x in tensors))


def _dense(x: torch.Tensor) -> torch.Tensor:
    return x.detach().to_dense().cpu().resolve_neg().contiguous()


def _described(name: str, x: torch.Tensor) -> ow_tensor:
    if x.dtype not in CODES or x.dim() > MAX_RANK:
        raise Error(
            f"{name!r} must be real numbers on at most {MAX_RANK} axes, "
            f"but is {x.dtype} of shape {tuple(x.shape)}",
            "invalid_data",
        )
    return ow_tensor(encoded(name), CODES[x.dtype], x.dim(), Shape(*x.shape), _address(x))


def _borrowed(tensor: ow_tensor) -> torch.Tensor:
    shape, dtype = tensor.shape[: tensor.rank], _DTYPES[tensor.dtype]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(tensor.data)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class Activations:
    """Holds a call that is swapped out of its function, with the inputs that it reads in place."""

    def __init__(self) -> None:
        self.handle = Handle("ow_activations", "ow_activations_create")
        self.inputs: dict[torch.Tensor, int] = {}  # With the addresses that the library knows.

    def clear(self) -> None:
        library().ow_activations_clear(self.handle)
        self.inputs = {}


class Function:
    """A graph whose weights are inputs. It holds one call's activations."""

    def __init__(self, graph: onnx.ModelProto, precision: str = "fp32") -> None:
        self._log = Log()
        self._places = {value.name: i for i, value in enumerate(graph.graph.input)}
        self._output_count = len(graph.graph.output)
        options = as_struct({"threads": torch.get_num_threads(), "precision": precision}, self._log)
        data = graph.SerializeToString()
        model = Handle("ow_model", "ow_model_load_memory", data, len(data))
        self._handle = Handle("ow_function", "ow_function_create", model, byref(options))
        self._inputs: dict[torch.Tensor, int] = {}

    def forward(
        self, inputs: Sequence[torch.Tensor], wanted: Marks, given: Marks, seed: int = 0
    ) -> tuple[list[torch.Tensor], dict[int, torch.Tensor]]:
        """The outputs, and the new running statistics by input. They last until the next use."""
        dense = [_dense(x) for x in inputs]
        self._inputs = {x: _address(x) for x in dense}
        described = itertools.starmap(_described, zip(self._places, dense, strict=True))
        request = ow_call(
            inputs=(ow_tensor * len(dense))(*described),
            input_count=len(dense),
            wanted=(c_bool * len(inputs))(*wanted),
            given=(c_bool * self._output_count)(*given),
            seed=seed,
        )
        outputs = POINTER(ow_tensor)()
        call("ow_function_forward", self._handle, byref(request), byref(outputs))
        self._log.flush()
        listed = list(
            itertools.takewhile(lambda x: x.name, (outputs[i] for i in itertools.count()))
        )
        tensors = [_borrowed(x) for x in listed]
        further = list(zip(listed, tensors, strict=True))[self._output_count :]
        statistics = {self._places[x.name.decode()]: tensor for x, tensor in further}
        return tensors[: self._output_count], statistics

    def backward(
        self, given: Sequence[torch.Tensor | None], wanted: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor | None]:
        """Fills the dense tensors of `wanted`, and returns those that a gradient has reached."""
        given = [None if x is None else _dense(x) for x in given]
        places = _addresses(wanted)
        call("ow_function_backward", self._handle, _addresses(given), places)
        self._inputs = {}
        return [x if place else None for x, place in zip(wanted, places, strict=True)]

    def swap(self, other: Activations) -> bool:
        """Exchanges what the two hold, and says whether a backward pass may follow."""
        is_halfway = c_bool()
        call("ow_function_swap", self._handle, other.handle, byref(is_halfway))
        self._inputs, other.inputs = other.inputs, self._inputs
        # Sharding and offloading free a weight's memory between the passes, and get other memory.
        return is_halfway.value and all(_address(x) == at for x, at in self._inputs.items())
