"""Holds a graph to PyTorch's outputs, buffers and gradients.

Dropout is off in both while they train, and both get the same pattern for other random numbers.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx
import torch
from onnx import helper
from torch.nn import Parameter

from onward._library import Error
from onward._torch import graphs
from onward._torch.eager import WithoutDropout, repeatably
from onward._torch.function import Function
from onward._torch.modes import set_mode
from onward._torch.primitives import PERIOD, START, STRIDE
from onward._torch.refusals import Refusal

Tensors = Mapping[str, torch.Tensor]

OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 3e-2  # Of a tensor's norm.
# Rounding that tips a ReLU can move a gradient by more. It may then differ by a few times as much
# as it moves when the weights change by a hair.
NUDGE, NUDGES_ALLOWED = 1e-5, 4
# Of the largest gradient's norm: one that is 0 in theory, such as a key's bias's, is all rounding.
GRADIENT_FLOOR = 1e-5

ADVICE = "Look for a custom backward pass, a hook, or an operation in place that it depends on."


def _pattern_for(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    x, y = node.input[0], node.output[0]
    numbers = {"0": 0, "1": 1, "stride": STRIDE, "start": START.get(), "period": PERIOD}
    nodes = [graphs.constant(f"{y}/{name}", number) for name, number in numbers.items()]
    nodes.append(graphs.constant(f"{y}/half", 0.5, graphs.FLOAT))
    for op_type, reads, name in [
        ("Size", [x], "size"),
        ("Shape", [x], "shape"),
        ("Range", ["0", "size", "1"], "places"),
        ("Mul", ["places", "stride"], "steps"),
        ("Add", ["steps", "start"], "moved"),
        ("Mod", ["moved", "period"], "levels"),
        ("CastLike", ["levels", "half"], "floors"),
        ("CastLike", ["period", "half"], "top"),
        ("Add", ["floors", "half"], "middles"),
        ("Div", ["middles", "top"], "shares"),
        ("Reshape", ["shares", "shape"], "pattern"),
    ]:
        inputs = [read if read == x else f"{y}/{read}" for read in reads]
        nodes.append(helper.make_node(op_type, inputs, [f"{y}/{name}"]))
    return [*nodes, helper.make_node("CastLike", [f"{y}/pattern", x], [y])]


def _put_patterns(graph: onnx.GraphProto) -> None:
    for subgraph in (subgraph for node in graph.node for subgraph in graphs.subgraphs_of(node)):
        _put_patterns(subgraph)
    if any(map(graphs.draws, graph.node)):
        nodes = (_pattern_for(node) if graphs.draws(node) else [node] for node in graph.node)
        graphs.replace_nodes(graph, (node for several in nodes for node in several))


@contextlib.contextmanager
def _blaming_lines(graph: onnx.GraphProto) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if isinstance(error, Refusal) or error.status == "out_of_memory":
            raise
        name = re.search(r"node '(.*?)' \(", str(error))
        lines = (x.doc_string for x in graphs.nodes_of(graph) if name and x.name == name[1])
        raise Refusal(f"what Onward cannot run: {error}", next(lines, ""), is_final=False) from None


def _norm(x: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(x.detach().float().nan_to_num(0, 0, 0)))


def _gap(theirs: torch.Tensor, ours: torch.Tensor) -> float:
    is_alike = theirs.shape == ours.shape and torch.equal(theirs.isfinite(), ours.isfinite())
    return _norm(theirs.float() - ours.float()) if is_alike else math.nan


def _compare(
    theirs: Tensors, ours: Tensors, allowed: dict[str, float], nudged: Callable[[], Tensors]
) -> bool:
    """The keys say what each tensor is. `nudged` gives ours again, from nudged weights, and the
    result says whether that was needed."""
    for what, x in theirs.items():
        if (x.dtype, x.shape) != (ours[what].dtype, ours[what].shape):
            kinds = [f"{y.dtype}{list(y.shape)}" for y in (x, ours[what])]
            problem = f"{what}, which is {kinds[0]} in PyTorch but would be {kinds[1]}"
            raise Refusal(problem, "", ADVICE, is_final=False)
    gaps = {what: _gap(x, ours[what]) for what, x in theirs.items()}
    if all(gap <= allowed[what] for what, gap in gaps.items()):
        return False
    ours = {what: ours[what].clone() for what in gaps}  # The next call takes their memory.
    moved = nudged()
    for what, gap in gaps.items():
        if not gap <= allowed[what] + NUDGES_ALLOWED * _gap(moved[what], ours[what]):
            size = f"{gap:.2g} in a norm of {_norm(theirs[what]):.2g}"
            raise Refusal(f"{what}, which would be off by {size}", "", ADVICE, is_final=False)
    return True


def _random_gradient(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor | None:
    if output is None or not output.requires_grad:
        return None
    noise = torch.randn(output.shape, dtype=output.dtype, generator=generator)
    return noise.div_(_norm(noise))  # So that the logits do not drown the loss.


def _nudged(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not x.requires_grad:
        return x
    return x.detach() * (1 + NUDGE * torch.randn(x.shape, dtype=x.dtype, generator=generator))


class Checker:
    def __init__(self, model: onnx.ModelProto, *, trains: bool = True) -> None:
        model = set_mode(model, trains=trains, drops=False)
        _put_patterns(model.graph)
        self._graph, self._trains = model.graph, trains
        self.outputs = [value.name for value in model.graph.output]
        self._names = [value.name for value in model.graph.input]
        with _blaming_lines(self._graph):
            self._function = Function(model)

    def check(
        self,
        run: Callable[[], Sequence[torch.Tensor]],
        tensors: Tensors,
        buffers: Callable[[], Tensors] = dict,
        *,
        with_gradients: bool = True,
    ) -> None:
        """`run` computes the outputs in PyTorch from `tensors`, which include the graph's inputs.
        `buffers` then gives those that it may have updated."""
        inputs = [tensors[name] for name in self._names]
        inputs = [x if x.requires_grad or isinstance(x, Parameter) else x.clone() for x in inputs]
        with WithoutDropout() if self._trains else contextlib.nullcontext():
            outputs = repeatably(run)
        generator = torch.Generator().manual_seed(0)
        seeds = [_random_gradient(x, generator) if with_gradients else None for x in outputs]
        given = [seed is not None for seed in seeds]
        wanted = [x.requires_grad and any(given) for x in inputs]

        def forward(inputs: list[torch.Tensor]) -> Tensors:
            with _blaming_lines(self._graph):
                results, updated = self._function.forward(inputs, wanted, given)
            after = (updated.get(i, x) if self._trains else x for i, x in enumerate(inputs))
            return self._described(results, dict(zip(self._names, after, strict=True)))

        def nudged() -> Tensors:
            return forward([_nudged(x, generator) for x in inputs])

        theirs = self._described(outputs, buffers())
        allowed = {what: OUTPUT_TOLERANCE * _norm(x) + 1e-6 for what, x in theirs.items()}
        was_nudged = _compare(theirs, forward(inputs), allowed, nudged)
        if not any(wanted):
            return
        if was_nudged:
            forward(inputs)
        trained = {name: x for name, x in tensors.items() if x.requires_grad}
        ends, starts = zip(
            *(x for x in zip(outputs, seeds, strict=True) if x[1] is not None), strict=True
        )
        expected = torch.autograd.grad(ends, list(trained.values()), starts, materialize_grads=True)

        def backward(_: object = None) -> Tensors:
            places = [x.new_empty(x.shape) if x.requires_grad else None for x in inputs]
            found = zip(self._names, self._function.backward(seeds, places), strict=True)
            reached = {name: x for name, x in found if x is not None}
            return {
                f"the gradient of {k!r}": reached[k] if k in reached else torch.zeros_like(x)
                for k, x in trained.items()
            }

        ours = backward()
        theirs = {what: x.to_dense() for what, x in zip(ours, expected, strict=True)}
        floor = GRADIENT_FLOOR * max(map(_norm, theirs.values()))
        allowed = {what: GRADIENT_TOLERANCE * _norm(x) + floor for what, x in theirs.items()}
        _compare(theirs, ours, allowed, lambda: backward(nudged()))

    def _described(self, outputs: Sequence[torch.Tensor], buffers: Tensors) -> Tensors:
        pairs = zip(self.outputs, outputs, strict=True)
        return {f"the output {name!r}": x for name, x in pairs if x is not None} | {
            f"the buffer {name!r}": buffers[name] for name in self._names if name in buffers
        }
