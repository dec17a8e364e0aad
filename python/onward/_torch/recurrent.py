"""Recurrent layers as ONNX's, for any length. PyTorch would capture one copy for each step."""

import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onward._torch.primitives import ops

# ruff: noqa: ANN401

# For each of ONNX's gates, its place among PyTorch's.
GATES = {torch.lstm: (0, 3, 1, 2), torch.gru: (1, 0, 2), torch.rnn_tanh: (0,), torch.rnn_relu: (0,)}

# The operator that it calls is not told whether a total_length was asked for.
_PADDING = torch.nn.utils.rnn.pad_packed_sequence.__code__


def _stacked(function: Any, ways: Sequence[Sequence[Tensor]], *places: int) -> Tensor:
    """One of ONNX's weights, from these of PyTorch's in each direction."""
    order = GATES[function]

    def in_order(x: Tensor) -> list[Tensor]:
        size = x.shape[0] // len(order)
        return [x.narrow(0, gate * size, size) for gate in order]

    return torch.stack([torch.cat([y for i in places for y in in_order(x[i])]) for x in ways])


def _run_layers(
    function: Any, x: Tensor, lengths: Tensor | None, state: Any, weights: Any, *settings: Any
) -> tuple[Tensor, ...]:
    """The steps are on the first axis of `x`."""
    has_biases, layers, dropout, trains, is_two_way = settings
    starts, ways = state if function is torch.lstm else [state, None], 1 + is_two_way
    each, ends = 4 if has_biases else 2, []
    for layer in range(layers):
        rows = range(layer * ways, (layer + 1) * ways)
        own = [weights[row * each : (row + 1) * each] for row in rows]
        h, c = (None if part is None else part[rows.start : rows.stop] for part in starts)
        w, r = _stacked(function, own, 0), _stacked(function, own, 1)
        b = _stacked(function, own, 2, 3) if has_biases else None
        x = torch.dropout(x, dropout, trains) if layer else x
        y, *end = ops.recurrent(x, h, c, w, r, b, lengths, function.__name__)
        x = y.transpose(1, 2).flatten(2)
        ends.append(end[: 2 if function is torch.lstm else 1])
    return x, *map(torch.cat, zip(*ends, strict=True))


def skip_size_checks(module: torch.nn.Module) -> None:
    """They would fix the size of a packed batch. The caller undoes this."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.RNNBase):
            layer.check_forward_args = lambda *_: None


def is_packed_call(args: Sequence[Any]) -> bool:
    """A packed sequence takes one more argument, before the state and the list of weights."""
    return isinstance(args[3], list)


class Recurrences:
    """Stands in for the calls of one capture. A packed sequence keeps its padding here, and its
    `batch_sizes` only lead back to its lengths. The check refuses any other use of it."""

    def __init__(self) -> None:
        self._packed: dict[Tensor, tuple[Tensor, torch.Size]] = {}

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        torch._check(lengths.shape[0] == x.shape[1])
        batch_sizes = lengths.new_full([x.shape[0]], x.shape[1])
        self._packed[batch_sizes] = lengths, x.shape[:2]
        return x.flatten(0, 1), batch_sizes

    def _pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, steps: Any
    ) -> tuple[Tensor, Tensor]:
        lengths, shape = self._packed[batch_sizes]
        callers = (frame for frame, _ in traceback.walk_stack(None))
        if next(x for x in callers if x.f_code is _PADDING).f_locals["total_length"] is None:
            steps = lengths.max().item()
        places = torch.arange(steps)
        x = data.unflatten(0, shape).index_select(0, places.clamp(max=shape[0] - 1))
        is_real = places.unsqueeze(1) < lengths
        x = torch.where(is_real.view(*is_real.shape, *[1] * (x.dim() - 2)), x, fill)
        return x.transpose(0, 1) if batch_first else x, lengths

    def call(self, function: Any, args: Sequence[Any]) -> Any:
        """NotImplemented for a call that is none of its business."""
        if function is torch._pack_padded_sequence:
            return self._pack(*args)
        if function is torch._pad_packed_sequence:
            return self._pad(*args)
        if function is Tensor.__getitem__ and args[0] in self._packed and args[1] == 0:
            return self._packed[args[0]][1][1]
        if function not in GATES:
            return NotImplemented
        is_packed = is_packed_call(args)
        state, weights, has_biases, layers, *rest = args[1 + is_packed :]
        if len(weights) != layers * (1 + rest[2]) * (4 if has_biases else 2):
            return NotImplemented  # It has projections, which ONNX's LSTM lacks.
        arguments = state, weights, has_biases, layers, *rest[:3]
        if is_packed:
            lengths, shape = self._packed[args[1]]
            y, *ends = _run_layers(function, args[0].unflatten(0, shape), lengths.int(), *arguments)
            return y.flatten(0, 1), *ends
        x = args[0].transpose(0, 1) if rest[3] else args[0]
        y, *ends = _run_layers(function, x, None, *arguments)
        return y.transpose(0, 1) if rest[3] else y, *ends
