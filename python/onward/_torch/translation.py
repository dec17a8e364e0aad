"""Turns one of torch.compile's graphs, with the arguments of a call, into a Program."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch.fx.node import map_aggregate

from onward._library import Error
from onward._torch import graphs
from onward._torch.autograd import OnwardFunction, Program
from onward._torch.axes import Shapes
from onward._torch.capture import capture
from onward._torch.checking import Checker
from onward._torch.conversion import convert, finish
from onward._torch.guards import guards_of

# An integer up to this goes in as the length of a tensor, since ONNX knows only such sizes ahead.
LARGEST_SIZE = 1 << 24

# ruff: noqa: ANN401


def leaves_of(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(value, leaves.append)
    return leaves


def _refilled(like: Any, leaves: Iterator[Any]) -> Any:
    return map_aggregate(like, lambda _: next(leaves))


def is_size(leaf: object) -> bool:
    return type(leaf) is int and 0 <= leaf <= LARGEST_SIZE


def _dynamic_axes(example: object) -> dict[int, str]:
    shape = example.shape if isinstance(example, torch.Tensor) else [example]
    symbolic = {i: str(size) for i, size in enumerate(shape) if isinstance(size, torch.SymInt)}
    return {i: name for i, name in symbolic.items() if not name.isdigit()}


def _refuse_strange(tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        raise Error(f"it has a tensor on {tensor.device}")
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise Error(f"it has a tensor of {tensor.dtype} and {tensor.layout}")
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_nested:
        raise Error(f"it has a {type(tensor).__name__}")


def _refuse_untraceable(graph: torch.fx.Graph) -> None:
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            raise Error("it has a backward pass or a control flow of its own")
        if node.target in ("item", "tolist") and node.args[0].op != "placeholder":
            raise Error("it reads a number out of a tensor")


def _with_numbers_read(module: torch.fx.GraphModule, args: Sequence[Any]) -> torch.fx.GraphModule:
    """A Python float that varies comes as a tensor, and a rate of dropout cannot stay a symbol."""
    given = dict(zip(module.graph.find_nodes(op="placeholder"), args, strict=True))
    graph, copies = torch.fx.Graph(), dict[torch.fx.Node, Any]()
    for node in module.graph.nodes:
        is_read = node.target in ("item", "tolist") and node.args[0] in given
        copies[node] = (
            given[node.args[0]].tolist() if is_read else graph.node_copy(node, copies.__getitem__)
        )
    return torch.fx.GraphModule(module, graph)


@contextmanager
def _counting_writes() -> Iterator[None]:
    """Tensors that are made in inference mode have no version."""
    has_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        yield


class Translation:
    """Serves the calls that differ from the first only in their tensors and sizes."""

    def __init__(self, module: torch.fx.GraphModule, args: Sequence[Any], precision: str) -> None:
        _refuse_untraceable(module.graph)
        self._module = _with_numbers_read(module, args)
        self._arguments = map_aggregate(args, lambda _: None)
        placeholders = module.graph.find_nodes(op="placeholder")
        examples = leaves_of([node.meta.get("example_value") for node in placeholders])
        leaves = leaves_of(args)
        self._axes: dict[str, dict[int, str]] = {}  # For each leaf that is an input, by its name.
        self._constants: dict[str, Any] = {}
        names = [
            f"{node.name}.{i}"
            for node, arg in zip(placeholders, args, strict=True)
            for i in range(len(leaves_of(arg)))
        ]
        for name, leaf, example in zip(names, leaves, examples, strict=True):
            if isinstance(leaf, torch.Tensor):
                _refuse_strange(leaf)
            if isinstance(leaf, torch.Tensor) or is_size(leaf):
                self._axes[name] = _dynamic_axes(example)
            else:
                self._constants[name] = leaf
        self._names = names
        self._sizes = {name for name, leaf in zip(names, leaves, strict=True) if is_size(leaf)}
        with _counting_writes():
            self._build(self._inputs(args), precision)

    def _inputs(self, args: Sequence[Any]) -> dict[str, torch.Tensor]:
        return {
            name: torch.empty(leaf, dtype=torch.uint8) if name in self._sizes else leaf
            for name, leaf in zip(self._names, leaves_of(args), strict=True)
            if name in self._axes
        }

    def _run_in_pytorch(self, *tensors: torch.Tensor) -> tuple[Any, dict[str, torch.Tensor]]:
        """On copies. Gives the result, and the copies."""
        copies = {name: x.clone() for name, x in zip(self._axes, tensors, strict=True)}
        values = self._constants | copies | {name: copies[name].size(0) for name in self._sizes}
        had_gradients = torch.is_grad_enabled()
        with torch.set_grad_enabled(had_gradients):
            result = self._module.forward(*_refilled(self._arguments, map(values.get, self._names)))
            if torch.is_grad_enabled() != had_gradients:
                raise Error("it turns gradients on or off")
        return result, copies

    def _body(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        result, copies = self._run_in_pytorch(*tensors)
        kept = [x for x, kind in zip(leaves_of(result), self._kinds, strict=True) if kind]
        numbers = [x if isinstance(x, torch.Tensor) else _as_tensor(x) for x in kept]
        return [*numbers, *(copies[name] for name in self._written)]

    def _build(self, inputs: dict[str, torch.Tensor], precision: str) -> None:
        inputs = _fresh(inputs)
        with torch.random.fork_rng(devices=[]):
            result, copies = self._run_in_pytorch(*inputs.values())
        written = {name: x for name, x in copies.items() if x._version > 0}
        leaves = leaves_of(result)
        self._result, self._written = map_aggregate(result, lambda _: None), list(written)
        self._kinds = [None if x is None else type(x) for x in leaves]
        outputs = [x for x in (*leaves, *written.values()) if x is not None]
        has_gradient = [getattr(x, "requires_grad", False) for x in outputs]
        del result, copies, written, leaves, outputs
        names = [f"result.{i}" for i in range(len(has_gradient))]
        self._graph = self._translated(inputs, names)
        self._unvaried = self._sizes_of(inputs)
        self._check(inputs)
        self._program = Program(self._graph, has_gradient, precision)
        self._used = [value.name for value in self._graph.graph.input]

    def _translated(self, inputs: dict[str, torch.Tensor], outputs: list[str]) -> onnx.ModelProto:
        axes = [(name, place) for name in self._axes for place in self._axes[name]]
        program = capture(self._body, inputs, axes)
        model = convert(program, list(inputs), outputs, {})
        shapes = Shapes(inputs, axes, guards_of(program, list(inputs), axes), self._axes)
        graphs.prune(model.graph, [name for name, _ in shapes.names])
        finish(model, shapes)
        if any(map(graphs.draws, graphs.nodes_of(model.graph))):
            raise Error("it draws random numbers other than dropout's")
        return model

    def _check(self, inputs: dict[str, torch.Tensor]) -> None:
        inputs = _fresh(inputs)
        Checker(self._graph).check(lambda: self._body(*inputs.values()), inputs)

    def _sizes_of(self, inputs: dict[str, torch.Tensor]) -> dict[str, int]:
        return {axis: inputs[k].shape[i] for k in self._axes for i, axis in self._axes[k].items()}

    def __call__(self, args: Sequence[Any]) -> Any:
        inputs = self._inputs(args)
        if self._unvaried:  # Each axis is checked at a second size.
            sizes = self._sizes_of(inputs)
            same = {axis: size for axis, size in self._unvaried.items() if sizes[axis] == size}
            if same != self._unvaried:
                with _counting_writes():
                    self._check(inputs)
            self._unvaried = same
        read = [inputs[k].clone() if k in self._written else inputs[k] for k in self._used]
        outputs = iter(OnwardFunction.apply(self._program, *read))
        leaves = [kind and _as_kind(next(outputs), kind) for kind in self._kinds]
        for name, value in zip(self._written, outputs, strict=True):
            with torch.set_grad_enabled(value.requires_grad):
                inputs[name].copy_(value)
        return _refilled(self._result, iter(leaves))


def _as_tensor(number: Any) -> torch.Tensor:
    dtypes = {
        int: torch.int64,
        torch.SymInt: torch.int64,
        bool: torch.bool,
        torch.SymBool: torch.bool,
    }
    return torch.scalar_tensor(number, dtype=dtypes.get(type(number), torch.float64))


def _as_kind(tensor: torch.Tensor, kind: type) -> Any:
    return tensor.item() if kind in (int, float, bool) else tensor


def _fresh(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The same numbers, apart from the caller's autograd graph and hooks."""
    has_gradients = torch.is_grad_enabled()
    return {
        name: x.detach().requires_grad_(has_gradients and x.requires_grad)
        for name, x in inputs.items()
    }
