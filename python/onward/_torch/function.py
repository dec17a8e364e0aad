"""ow_function, on PyTorch's tensors."""

import itertools
from collections.abc import Sequence
from ctypes import POINTER, Array, byref, c_bool, c_void_p

import onnx
import torch

from onward._arrays import Tensors, borrowed
from onward._library import Handle, Log, call
from onward._options import as_struct
from onward._structs import ow_call, ow_tensor

Marks = Sequence[bool]


def _addresses(tensors: Sequence[torch.Tensor | None]) -> "Array[c_void_p]":
    """An empty tensor may have none, and any will do for it."""
    return (c_void_p * len(tensors))(*(None if x is None else x.data_ptr() or 1 for x in tensors))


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
        self._inputs: Tensors | None = None

    def forward(
        self, inputs: Sequence[torch.Tensor], wanted: Marks, given: Marks, seed: int = 0
    ) -> tuple[list[torch.Tensor], dict[int, torch.Tensor]]:
        """The outputs, and the new running statistics by input. They last until the next use."""
        self._inputs = Tensors(dict(zip(self._places, inputs, strict=True)))
        request = ow_call(
            inputs=self._inputs.items,
            input_count=self._inputs.count,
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
        tensors = [torch.from_numpy(borrowed(x)) for x in listed]
        further = list(zip(listed, tensors, strict=True))[self._output_count :]
        statistics = {self._places[x.name.decode()]: tensor for x, tensor in further}
        return tensors[: self._output_count], statistics

    def backward(
        self, given: Sequence[torch.Tensor | None], wanted: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor | None]:
        """Fills the dense tensors of `wanted`, and returns those that a gradient has reached."""
        given = [None if x is None else x.to_dense().contiguous() for x in given]
        places = _addresses(wanted)
        call("ow_function_backward", self._handle, _addresses(given), places)
        self._inputs = None
        return [x if place else None for x, place in zip(wanted, places, strict=True)]
