"""Traces PyTorch code into an ONNX graph that keeps what matters for training."""

import io
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy
import onnx
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Axes = Mapping[str, Mapping[int, str]]
Body = Callable[..., Sequence[torch.Tensor]]

OPSET = 20
NOTE_KEY, NOTE_VERSION = "onward.training", 1
MARKER_DOMAIN = "onward"  # Of the nodes that stand for detach() until the graph is tidied.
RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
CHANNEL_DROPOUTS = {functional.dropout1d: 1, functional.dropout2d: 2, functional.dropout3d: 3}
ADAPTIVE_MEANS = {getattr(functional, f"adaptive_avg_pool{n}d"): n for n in (1, 2, 3)}

# ruff: noqa: ANN401


class _Detach(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        result = x.detach()
        context.mark_non_differentiable(result)
        return result

    @staticmethod
    def symbolic(graph: Any, x: Any) -> Any:
        return graph.op(f"{MARKER_DOMAIN}::Detach", x).setType(x.type())


def _detach(x: torch.Tensor) -> torch.Tensor:
    return _Detach.apply(x) if x.is_floating_point() else x


def _embedding(
    ids: torch.Tensor, table: torch.Tensor, padding_idx: int | None = None, **rest: Any
) -> torch.Tensor:
    rows = functional.embedding(ids, table, **rest)
    if padding_idx is None:
        return rows
    is_padding = ids == padding_idx % int(table.shape[0])
    return torch.where(is_padding.unsqueeze(-1), _detach(rows), rows)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *rest: Any,
    enable_gqa: bool = False,
    **named: Any,
) -> torch.Tensor:
    def for_each_head(x: torch.Tensor) -> torch.Tensor:
        repeats = int(query.shape[-3]) // int(x.shape[-3])
        return x.unsqueeze(-3).expand(*x.shape[:-2], repeats, *x.shape[-2:]).flatten(-4, -3)

    if enable_gqa:
        key, value = for_each_head(key), for_each_head(value)
    return functional.scaled_dot_product_attention(query, key, value, *rest, **named)


def _channel_dropout(axes: int, x: torch.Tensor, p: float, training: bool, **_: Any) -> Any:
    if not training:
        return x
    ones = x.new_ones(*x.shape[: max(x.dim() - axes, 2 if axes == 2 else 1)])
    factors = functional.dropout(ones, p)
    return x * factors[(..., *[None] * (x.dim() - ones.dim()))]


def _differences(
    input: torch.Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> torch.Tensor:
    """transformers looks for packed sequences with it, in every decoder that is given no mask."""
    parts = [part for part in (prepend, input, append) if part is not None]
    x, before = torch.cat(parts, dim) if n else input, [slice(None)] * (dim % input.dim())
    for _ in range(n):
        later, earlier = x[(*before, slice(1, None))], x[(*before, slice(-1))]
        x = later != earlier if x.dtype == torch.bool else later - earlier
    return x


def _adaptive_mean(function: Any, input: torch.Tensor, output_size: Any) -> Any:
    """ONNX's pooling has no windows of unequal sizes, so those become a product for each axis."""
    axes = ADAPTIVE_MEANS[function]
    lengths = [int(length) for length in input.shape[-axes:]]
    wanted = output_size if isinstance(output_size, Sequence) else [output_size] * axes
    sizes = [int(size or length) for size, length in zip(wanted, lengths, strict=True)]
    if all(length % size == 0 for length, size in zip(lengths, sizes, strict=True)):
        return function(input, output_size)
    for length, size in zip(lengths, sizes, strict=True):
        shares = numpy.zeros((length, size))
        for i in range(size):
            window = shares[i * length // size : math.ceil((i + 1) * length / size), i]
            window[:] = 1 / len(window)
        input = input.movedim(input.dim() - axes, -1) @ torch.tensor(shares, dtype=input.dtype)
    return input


def _layer_by_layer(function: Any, x: Any, state: Any, weights: Any, *settings: Any) -> Any:
    """ONNX's recurrent operators have no dropout between their layers."""
    has_biases, layers, dropout, training, is_two_way, batch_first = settings
    each, ways, ends = len(weights) // layers, 1 + is_two_way, []
    for i in range(layers):
        rows = slice(i * ways, (i + 1) * ways)
        start = [part[rows] for part in state] if function is torch.lstm else state[rows]
        x = functional.dropout(x, dropout) if i else x
        own = weights[i * each : (i + 1) * each]
        x, *end = function(x, start, own, has_biases, 1, 0.0, training, is_two_way, batch_first)
        ends.append(end)
    return x, *(torch.cat(parts) for parts in zip(*ends, strict=True))


def _floats_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, list | tuple):
        for part in value:
            yield from _floats_in(part)
    elif isinstance(value, torch.Tensor) and value.is_floating_point():
        yield value


def _is_in_custom_function() -> bool:
    """Its forward pass is differentiated, and the check compares that with its own backward pass.
    Unlike no_grad(), an autograd.Function turns forward-mode gradients off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class _ForTraining(TorchFunctionMode):
    """Spells out what the exporter would lose or refuse."""

    def __init__(self) -> None:
        super().__init__()
        self._has_gradients = torch.is_grad_enabled()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = self._spelled_out(function, args, kwargs or {})
        if torch.is_grad_enabled() or not self._has_gradients or _is_in_custom_function():
            return result
        operands = list(_floats_in([args, list((kwargs or {}).values())]))
        if not any(x.requires_grad for x in operands) or any(x is result for x in operands):
            return result
        if isinstance(result, tuple) and any(True for _ in _floats_in(result)):
            return type(result)([_detach(x) for x in result])
        return _detach(result) if isinstance(result, torch.Tensor) else result

    @staticmethod
    def _spelled_out(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function in (torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__):
            return _detach(*args, *kwargs.values())
        if function is functional.embedding:
            return _embedding(*args, **kwargs)
        if function is functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        if function in (torch.diff, torch.Tensor.diff):
            return _differences(*args, **kwargs)
        if function in ADAPTIVE_MEANS:
            return _adaptive_mean(function, *args, **kwargs)
        if function in CHANNEL_DROPOUTS:
            return _channel_dropout(CHANNEL_DROPOUTS[function], *args, **kwargs)
        if function in RECURRENT and isinstance(args[2], list) and args[5] > 0 and args[6]:
            return _layer_by_layer(function, *args)
        return function(*args, **kwargs)


def _unflatten(graph: Any, x: Any, axis: Any, sizes: Any) -> Any:
    """PyTorch's own form hides the result's shape from its exporter, which then fixes it."""

    def constant(number: int) -> Any:
        return graph.op("Constant", value_t=torch.tensor([number]))

    at, shape = int(axis.node().t("value")) % x.type().dim(), graph.op("Shape", x)
    before = graph.op("Slice", shape, constant(0), constant(at))
    after = graph.op("Slice", shape, constant(at + 1), constant(x.type().dim()))
    return graph.op("Reshape", x, graph.op("Concat", before, sizes, after, axis_i=0))


@contextmanager
def _mended_exporter() -> Iterator[None]:
    torch.onnx.register_custom_op_symbolic("aten::unflatten", _unflatten, OPSET)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They guess at what the check finds out.
            yield
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::unflatten", OPSET)


class _Shell(torch.nn.Module):
    """Holds another module's parts as its own, so that their names gain no prefix."""

    def __init__(self, body: Body, owner: torch.nn.Module | None) -> None:
        super().__init__()
        self.__dict__["_body"] = body
        if owner is not None:
            share_parts(owner, self)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with _ForTraining():
            return tuple(self._body(*inputs))


def share_parts(owner: torch.nn.Module, sharer: torch.nn.Module) -> None:
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(sharer)[table] = vars(owner)[table]


def nodes_of(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def _turn_on_dropouts(graph: onnx.GraphProto) -> None:
    """Attention's is exported without a training_mode, and only when it should drop."""
    idle = [node for node in nodes_of(graph) if node.op_type == "Dropout" and len(node.input) == 2]
    if idle:
        name, true = "/training_mode", onnx.helper.make_tensor("", onnx.TensorProto.BOOL, [], [1])
        for node in idle:
            node.input.append(name)
        graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], name, value=true))


def _note_detached(model: onnx.ModelProto) -> None:
    markers = [node for node in nodes_of(model.graph) if node.domain == MARKER_DOMAIN]
    for node in markers:
        node.op_type, node.domain = "Identity", ""
    for opset in list(model.opset_import):
        if opset.domain == MARKER_DOMAIN:
            model.opset_import.remove(opset)
    detached = [node.output[0] for node in markers]
    note = {"version": NOTE_VERSION, "detached": detached, "buffers": [], "frozen": [], "ties": {}}
    model.metadata_props.add(key=NOTE_KEY, value=json.dumps(note))


def add_to_note(model: onnx.ModelProto, **entries: object) -> None:
    note = next(entry for entry in model.metadata_props if entry.key == NOTE_KEY)
    note.value = json.dumps(json.loads(note.value) | entries)


def trace(
    body: Body,
    inputs: Mapping[str, torch.Tensor],
    output_names: Sequence[str],
    axes: Axes,
    owner: torch.nn.Module | None = None,
) -> onnx.ModelProto:
    """The graph has no initializer: it takes those of `inputs` and of the owner's state_dict that
    it reads. Each layer stays in the mode that it is in."""
    file = io.BytesIO()
    with _mended_exporter(), torch.random.fork_rng(devices=[]):
        torch.onnx.export(
            _Shell(body, owner),
            tuple(inputs.values()),
            file,
            input_names=list(inputs),
            output_names=list(output_names),
            dynamic_axes={name: dict(own) for name, own in axes.items()},
            opset_version=OPSET,
            dynamo=False,  # The other exporter has no batch normalisation that trains.
            training=torch.onnx.TrainingMode.PRESERVE,
            do_constant_folding=False,
            export_params=False,
            keep_initializers_as_inputs=True,  # Otherwise equal weights are merged.
        )
    model = onnx.load_from_string(file.getvalue())
    del model.graph.value_info[:]
    _turn_on_dropouts(model.graph)
    _note_detached(model)
    return model
