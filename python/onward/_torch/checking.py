"""Holds a traced graph to PyTorch's outputs and gradients, with dropout off in both."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onward._library import Error
from onward._torch.function import Function
from onward._torch.tracing import CHANNEL_DROPOUTS, RECURRENT, nodes_of

OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 3e-2  # Of a tensor's norm.
# Rounding that tips a ReLU can move a gradient by more. It may then differ by a few times as much
# as it moves when the weights change by a hair.
NUDGE, NUDGES_ALLOWED = 1e-5, 4
# Of the largest gradient's norm: one that is 0 in theory, such as a key's bias's, is all rounding.
GRADIENT_FLOOR = 1e-5

# Where a function takes its rate of dropout.
_RATE_PLACES = {
    functional.scaled_dot_product_attention: 4,
    functional.multi_head_attention_forward: 10,
}

# ruff: noqa: ANN401


class DrawsNumbers(Error):
    """Onward would draw others, so there is nothing to compare."""


class WithoutDropout(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (functional.dropout, torch.dropout, *CHANNEL_DROPOUTS):
            return args[0]
        kwargs = dict(kwargs or {})
        place = _RATE_PLACES.get(function)
        if function in RECURRENT:  # A packed sequence takes one more argument.
            place = 5 if isinstance(args[2], list) else 6
        if place is not None and place < len(args):
            args = (*args[:place], 0.0, *args[place + 1 :])
        elif place is not None:
            kwargs["dropout_p"] = 0.0
        return function(*args, **kwargs)


def _without_dropout(graph: onnx.ModelProto) -> onnx.ModelProto:
    graph = copy.deepcopy(graph)
    for node in nodes_of(graph.graph):
        if node.op_type == "Dropout":
            del node.input[1:]
    return graph


def _norm(x: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(x.detach().float().nan_to_num(0, 0, 0)))


def _compare(what: str, theirs: torch.Tensor, ours: torch.Tensor, allowed: float) -> None:
    if (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
        kinds = [f"{x.dtype}{list(x.shape)}" for x in (theirs, ours)]
        raise Error(f"{what} is {kinds[0]} in PyTorch, but {kinds[1]} once exported")
    difference = _norm(theirs.float() - ours.float())
    if not torch.equal(theirs.isfinite(), ours.isfinite()):
        difference = math.nan
    if not difference <= allowed:
        raise Error(
            f"{what} differs from PyTorch's once exported, by {difference:.2g} in a norm of "
            f"{_norm(theirs):.2g}"
        )


def _random_gradient(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor | None:
    if not output.requires_grad:
        return None
    noise = torch.randn(output.shape, dtype=output.dtype, generator=generator)
    return noise.div_(_norm(noise))  # So that the logits do not drown the loss.


def _nudged(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not x.requires_grad:
        return x
    return x.detach() * (1 + NUDGE * torch.randn(x.shape, dtype=x.dtype, generator=generator))


def check(
    graph: onnx.ModelProto,
    run: Callable[[], Sequence[torch.Tensor]],
    tensors: Mapping[str, torch.Tensor],
) -> None:
    """`run` computes the outputs in PyTorch from `tensors`, which include the graph's inputs."""
    function = Function(_without_dropout(graph))
    inputs = [tensors[value.name] for value in graph.graph.input]
    before = [x if x.requires_grad else x.clone() for x in inputs]  # Buffers may be updated.
    with torch.random.fork_rng(devices=[]), WithoutDropout():
        state = torch.get_rng_state()
        outputs = run()
        if not torch.equal(state, torch.get_rng_state()):
            raise DrawsNumbers("it draws random numbers other than dropout's")
    generator = torch.Generator().manual_seed(0)
    seeds = [_random_gradient(output, generator) for output in outputs]
    wanted = [x.requires_grad for x in inputs]
    given = [seed is not None for seed in seeds]
    ours, _ = function.forward(before, wanted, given)
    for value, a, b in zip(graph.graph.output, outputs, ours, strict=True):
        _compare(f"the output {value.name!r}", a, b, OUTPUT_TOLERANCE * _norm(a) + 1e-6)

    trained = {name: x for name, x in tensors.items() if x.requires_grad}
    seeded = [(y, seed) for y, seed in zip(outputs, seeds, strict=True) if seed is not None]
    if not trained or not seeded:
        return
    ends, starts = zip(*seeded, strict=True)
    expected = torch.autograd.grad(ends, list(trained.values()), starts, materialize_grads=True)
    names = [value.name for value in graph.graph.input]

    def backward() -> dict[str, torch.Tensor]:
        places = [torch.empty(x.shape, dtype=x.dtype) if x.requires_grad else None for x in inputs]
        found = zip(names, function.backward(seeds, places), strict=True)
        reached = {name: x for name, x in found if x is not None}
        return {k: reached[k] if k in reached else torch.zeros_like(trained[k]) for k in trained}

    theirs = {name: x.to_dense() for name, x in zip(trained, expected, strict=True)}
    own, floor = backward(), GRADIENT_FLOOR * max(map(_norm, theirs.values()))
    allowed = {name: GRADIENT_TOLERANCE * _norm(x) + floor for name, x in theirs.items()}
    if any(_norm(theirs[name] - own[name]) > allowed[name] for name in trained):
        function.forward([_nudged(x, generator) for x in before], wanted, given)
        for name, gradient in backward().items():
            allowed[name] += NUDGES_ALLOWED * _norm(gradient - own[name])
    for name in trained:
        _compare(f"the gradient of {name!r}", theirs[name], own[name], allowed[name])
