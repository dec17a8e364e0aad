"""Runs a graph as one node of PyTorch's autograd.

A call's activations live exactly as long as a small tensor, its ticket, which is saved for the
backward pass like any other. So they go when PyTorch's own would: after the backward pass, with the
graph, or at once under gradient checkpointing, whose second forward pass brings a new ticket.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import torch

from onward._torch import share
from onward._torch.function import Activations, Function, Marks
from onward._torch.graphs import nodes_of

SMALL_BYTES = 1 << 18
HUGE_BYTES = 1 << 22  # From this size on NumPy asks for huge pages, which are quicker to touch.
ALIGNMENT = 64

# ruff: noqa: ANN401

_spare: deque[Activations] = deque(maxlen=1)
_serials = itertools.count()
_deferred_hooks: ContextVar[Any] = ContextVar("deferred_hooks", default=None)
_recomputes = ContextVar("recomputes", default=False)


def saved_tensors_hooks() -> Any:
    """The pair that is in force, as under gradient checkpointing, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@contextmanager
def hooks_deferred() -> Iterator[None]:
    """Only Onward's node meets the caller's hooks, which would count what a trial run saves."""
    with ExitStack() as stack:
        token = _deferred_hooks.set(saved_tensors_hooks() or _deferred_hooks.get())
        stack.callback(_deferred_hooks.reset, token)
        while hooks := saved_tensors_hooks():
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


@contextmanager
def recomputing(is_on: bool = True) -> Iterator[None]:
    """Onward's nodes keep only their inputs, and repeat their forward pass for the backward pass.

    A checkpoint around them then has nothing of theirs to restore. So it does not matter if its
    second pass takes other graphs, as when a hook collects outputs only in the first.
    """
    token = _recomputes.set(is_on)
    try:
        yield
    finally:
        _recomputes.reset(token)


def _empty_like(like: torch.Tensor) -> torch.Tensor:
    if like.nbytes < HUGE_BYTES:
        return torch.empty(like.shape, dtype=like.dtype)
    memory = np.empty(like.nbytes + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    storage = torch.from_numpy(memory[start : start + like.nbytes]).untyped_storage()
    return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape)


def _take_spare() -> Activations:
    try:
        return _spare.pop()
    except IndexError:
        return Activations()


def _retire(activations: Activations) -> None:
    activations.clear()
    _spare.append(activations)


@dataclass(frozen=True)
class _Call:
    """What a forward pass was asked, so that it can be repeated with the same dropout masks."""

    wanted: Marks
    given: Marks
    seed: int


class Program:
    """A graph, and the calls of it that await their backward pass."""

    def __init__(self, graph: onnx.ModelProto, has_gradient: Marks, precision: str) -> None:
        share.note_preparation()
        self._function, self._lock = Function(graph, precision), threading.Lock()
        self.has_gradient, self._serial = has_gradient, next(_serials)
        self._draws = any(node.op_type == "Dropout" for node in nodes_of(graph.graph))
        self._waiting: dict[int, tuple[_Call, Activations]] = {}  # By their tickets' numbers.
        # A backward pass is compiled with its forward pass, for the outputs that got a gradient
        # the last time. At first that is taken to be the loss.
        types = [value.type.tensor_type for value in graph.graph.output]
        scalars = [x.HasField("shape") and not x.shape.dim for x in types]
        losses = [has and is_scalar for has, is_scalar in zip(has_gradient, scalars, strict=True)]
        self._given = losses if any(losses) else list(has_gradient)

    @contextmanager
    def _holding(self, activations: Activations) -> Iterator[bool]:
        with self._lock, share.running():
            is_halfway = self._function.swap(activations)
            try:
                yield is_halfway
            finally:
                self._function.swap(activations)

    def _ticket_for(self, call: _Call, activations: Activations) -> torch.Tensor:
        serial = next(_serials)
        numbers = np.array([self._serial, serial])
        if any(call.given):
            self._waiting[serial] = call, activations
            weakref.finalize(numbers, self._forget, serial).atexit = False
        else:
            _retire(activations)
        return torch.from_numpy(numbers)

    def _forget(self, serial: int) -> None:
        if waiting := self._waiting.pop(serial, None):
            _retire(waiting[1])

    def forward(
        self, inputs: Sequence[torch.Tensor], wanted: Marks
    ) -> tuple[_Call, list[torch.Tensor], list[torch.Tensor]]:
        """Gives the call, what its backward pass needs, and the outputs."""
        kept = list(inputs)
        if any(wanted):  # A loop may overwrite an input that PyTorch itself would not have kept.
            kept = [x if x.requires_grad or x.nbytes > SMALL_BYTES else x.clone() for x in inputs]
        seed = int(torch.randint(2**62, ())) if self._draws else 0
        given = self._given if any(wanted) and not _recomputes.get() else []
        call, activations = _Call(wanted, given, seed), _take_spare()
        with self._holding(activations):
            outputs, statistics = self._function.forward(kept, wanted, given, seed)
            for i, value in statistics.items():
                inputs[i].data.copy_(value)
            copies = [_empty_like(y).copy_(y) for y in outputs]
        return call, [self._ticket_for(call, activations), *kept], copies

    def backward(
        self, call: _Call, saved: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor | None]:
        (issuer, serial), inputs = saved[0].tolist(), saved[1:]
        if issuer != self._serial:  # The inputs may then be others too.
            raise RuntimeError(
                "a checkpoint took another path the second time; use use_reentrant=True, or put "
                "the checkpoint inside the block's forward method"
            )
        given = [x is not None and has for x, has in zip(gradients, self.has_gradient, strict=True)]
        if not any(given):
            return [None] * len(inputs)
        self._given, call = given, replace(call, given=given)
        done, activations = self._waiting.pop(serial, None) or (None, _take_spare())
        with self._holding(activations) as is_halfway:
            if not is_halfway or done != call:
                self._function.forward(inputs, call.wanted, given, call.seed)
            places = [_empty_like(x) if call.wanted[i] else None for i, x in enumerate(inputs)]
            found = self._function.backward(gradients, places)
        _retire(activations)
        return found


class OnwardFunction(torch.autograd.Function):
    @classmethod
    def apply(cls, program: Program, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        trains = torch.is_grad_enabled() and any(program.has_gradient)
        with ExitStack() as stack:
            if (hooks := _deferred_hooks.get()) and not _recomputes.get():
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            wanted = [trains and x.requires_grad for x in inputs]
            return tuple(super().apply(program, wanted, *inputs))

    @staticmethod
    def forward(
        context: Any, program: Program, wanted: Marks, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        context.program = program
        context.call, saved, outputs = program.forward(inputs, wanted)
        context.save_for_backward(*saved)
        context.set_materialize_grads(False)
        plain = [y for y, has in zip(outputs, program.has_gradient, strict=True) if not has]
        context.mark_non_differentiable(*plain)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("Onward has no gradients of gradients; drop create_graph=True")
        return None, None, *context.program.backward(context.call, context.saved_tensors, gradients)
