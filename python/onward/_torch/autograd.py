"""Runs a traced graph as one node of PyTorch's autograd."""

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import onnx
import torch

from onward._arrays import Array
from onward._torch.function import Function, Marks
from onward._torch.tracing import nodes_of

MOST_FUNCTIONS = 4  # With more calls awaiting their backward pass, the oldest is computed again.
SMALL_BYTES = 1 << 18
ALIGNMENT = 64

# ruff: noqa: ANN401


class _Recycler:
    """Hands out a place's memory again once PyTorch has let go of it.

    Touching fresh pages in every step would cost more than writing the gradients does.
    """

    def __init__(self) -> None:
        self.spare: dict[object, Array] = {}

    def empty_like(self, like: torch.Tensor, place: object) -> torch.Tensor:
        if like.nbytes <= SMALL_BYTES:
            return torch.empty(like.shape, dtype=like.dtype)
        memory = self.spare.pop(place, None)
        if memory is None or memory.size < like.nbytes + ALIGNMENT:
            memory = np.empty(like.nbytes + ALIGNMENT, np.uint8)
        dtype = torch.empty(0, dtype=like.dtype).numpy().dtype
        array = np.ndarray(like.shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)
        weakref.finalize(array, self.spare.__setitem__, place, memory)
        return torch.from_numpy(array)


class _Call:
    """What a forward pass was asked, so that it can be repeated with the same dropout masks."""

    def __init__(self, wanted: Marks, given: Marks, seed: int) -> None:
        self.wanted, self.given, self.seed = wanted, given, seed
        self.function: Function | None = None  # The one that holds its activations.


class Program:
    """A graph, and the functions that run it: one for each call that awaits its backward pass."""

    _all: ClassVar["weakref.WeakSet[Program]"] = weakref.WeakSet()

    def __init__(self, graph: onnx.ModelProto, has_gradient: Marks, precision: str) -> None:
        self._graph, self._precision, self.has_gradient = graph, precision, has_gradient
        self._draws = any(node.op_type == "Dropout" for node in nodes_of(graph.graph))
        # Each with the call that used it last, and the least recent first.
        self._functions: list[tuple[Function, weakref.ref[_Call]]] = []
        self._memory = _Recycler()
        # A backward pass is compiled with its forward pass, for the outputs that got a gradient
        # the last time. At first that is taken to be the loss.
        shapes = [value.type.tensor_type.shape.dim for value in graph.graph.output]
        losses = [has and not shape for has, shape in zip(has_gradient, shapes, strict=True)]
        self._given = losses if any(losses) else has_gradient
        for other in list(Program._all):  # One that this supersedes would hold memory for ever.
            other._release_idle()
        Program._all.add(self)

    def _is_idle(self, function: Function, user: "weakref.ref[_Call]") -> bool:
        return getattr(user(), "function", None) is not function

    def _release_idle(self) -> None:
        self._functions = [entry for entry in self._functions if not self._is_idle(*entry)]
        self._memory = _Recycler()

    def _lend(self, call: _Call) -> Function:
        idle = [i for i, entry in enumerate(self._functions) if self._is_idle(*entry)]
        if idle or len(self._functions) == MOST_FUNCTIONS:
            function, user = self._functions.pop(idle[-1] if idle else 0)
            if (last := user()) is not None and last.function is function:
                last.function = None
        else:
            function = Function(self._graph, self._precision)
        self._functions.append((function, weakref.ref(call)))
        call.function = function
        return function

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[_Call, list[Any], list[Any]]:
        """Gives the call, what its backward pass needs of the inputs, and the outputs."""
        wanted = [any(self.has_gradient) and x.requires_grad for x in inputs]
        kept = list(inputs)
        if any(wanted):  # A loop may overwrite an input that PyTorch itself would not have kept.
            kept = [x if x.requires_grad or x.nbytes > SMALL_BYTES else x.clone() for x in inputs]
        seed = int(torch.randint(2**62, ())) if self._draws else 0
        call = _Call(wanted, self._given if any(wanted) else [], seed)
        outputs, statistics = self._lend(call).forward(kept, wanted, call.given, seed)
        for i, value in statistics.items():
            inputs[i].data.copy_(value)
        copies = [self._memory.empty_like(y, -1 - i).copy_(y) for i, y in enumerate(outputs)]
        return call, kept, copies

    def backward(
        self, call: _Call, inputs: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor | None]:
        given = [x is not None and has for x, has in zip(gradients, self.has_gradient, strict=True)]
        function, call.function = call.function, None
        if not any(given):
            return [None] * len(inputs)
        if function is None or given != call.given:
            self._given = given
            function = self._lend(call)
            call.function = None
            function.forward(inputs, call.wanted, given, call.seed)
        places = [
            self._memory.empty_like(x, i) if call.wanted[i] else None for i, x in enumerate(inputs)
        ]
        return function.backward(gradients, places)


class OnwardFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, program: Program, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.program = program
        context.call, kept, outputs = program.forward(inputs)
        context.save_for_backward(*kept)
        context.set_materialize_grads(False)
        plain = [y for y, has in zip(outputs, program.has_gradient, strict=True) if not has]
        context.mark_non_differentiable(*plain)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("Onward has no gradients of gradients; drop create_graph=True")
        return None, *context.program.backward(context.call, context.saved_tensors, gradients)
