"""Recurrent layers as ONNX's, for any length. PyTorch would capture one copy for each step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onward._torch.primitives import ops

# ruff: noqa: ANN401

# For each of ONNX's gates, its place among PyTorch's.
GATES = {torch.lstm: (0, 3, 1, 2), torch.gru: (1, 0, 2), torch.rnn_tanh: (0,), torch.rnn_relu: (0,)}


def _stacked(function: Any, ways: Sequence[Sequence[Tensor]], *places: int) -> Tensor:
    """One of ONNX's weights, from these of PyTorch's in each direction."""
    order = GATES[function]

    def in_order(x: Tensor) -> list[Tensor]:
        size = x.shape[0] // len(order)
        return [x.narrow(0, gate * size, size) for gate in order]

    return torch.stack([torch.cat([y for i in places for y in in_order(x[i])]) for x in ways])


def run_layers(
    function: Any, x: Tensor, state: Any, weights: Sequence[Tensor], *settings: Any
) -> tuple[Tensor, ...]:
    """Takes the arguments of torch.lstm and its kin."""
    has_biases, layers, dropout, trains, is_two_way, batch_first = settings
    starts, ways = state if function is torch.lstm else [state, None], 1 + is_two_way
    each = 4 if has_biases else 2
    if len(weights) != layers * ways * each:  # It has projections, which ONNX's LSTM lacks.
        return function(x, state, weights, *settings)
    x, ends = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        rows = range(layer * ways, (layer + 1) * ways)
        own = [weights[row * each : (row + 1) * each] for row in rows]
        h, c = (None if part is None else part[rows.start : rows.stop] for part in starts)
        w, r = _stacked(function, own, 0), _stacked(function, own, 1)
        b = _stacked(function, own, 2, 3) if has_biases else None
        x = torch.dropout(x, dropout, trains) if layer else x
        y, *end = ops.recurrent(x, h, c, w, r, b, None, function.__name__)
        x = y.transpose(1, 2).flatten(2)
        ends.append(end[: 2 if function is torch.lstm else 1])
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*ends, strict=True))
