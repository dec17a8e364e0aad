"""The operators that ATen lacks or would decompose, and the ONNX node for each.

No pass of PyTorch's looks into them, so they reach the file as they are.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import onnx
import torch
from onnxscript import opset20 as op
from torch import Tensor

from onward._torch import graphs
from onward._torch.experts import GROUPED_LINEAR

# ruff: noqa: ANN401

Translator = TypeVar("Translator", bound=Callable[..., Any])

TRANSLATED: dict[Any, Callable[..., Any]] = {}
FUNCTIONS: dict[str, onnx.FunctionProto] = {}  # A file holds those that it calls.
ops = torch.ops.onward
_library = torch.library.Library("onward", "FRAGMENT")

# The stand-in for random numbers: ((place * STRIDE + START) % PERIOD + 1 / 2) / PERIOD.
STRIDE, PERIOD = 619, 1009
START = ContextVar("START", default=0)


def translated(*targets: Any) -> Callable[[Translator], Translator]:
    def enter(function: Translator) -> Translator:
        TRANSLATED.update(dict.fromkeys(targets, function))
        return function

    return enter


def _like_first(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _define(schema: str, shape_rule: Callable[..., Any] = _like_first) -> Any:
    name = _library.define(schema)
    torch.library.register_fake(f"onward::{name}", shape_rule, lib=_library)
    return getattr(ops, name).default


def _marked(value: Any, key: str, text: str = "1") -> Any:
    value.producer().metadata_props[key] = text
    return value


@translated(_define("detach(Tensor x) -> Tensor", torch.empty_like))
def _detach(x: Any) -> Any:
    return _marked(op.Identity(x), graphs.DETACHED)


@translated(_define("dropout(Tensor x, float rate) -> Tensor", lambda x, _: torch.empty_like(x)))
def _dropout(x: Any, rate: float) -> Any:
    return op.Dropout(x, op.Constant(value_float=float(rate)), True)[0]


@translated(_define("update(Tensor next, Tensor buffer) -> Tensor"))
def _update(next: Any, buffer: Any) -> Any:
    return _marked(op.CastLike(next, buffer), graphs.UPDATES)


@translated(_define("require(Tensor holds, str text) -> Tensor"))
def _require(holds: Any, text: str) -> Any:
    index = op.Cast(op.Not(op.Squeeze(op.Cast(holds, to=graphs.BOOL))), to=graphs.INT64)
    return _marked(op.Gather(op.Constant(value_ints=[0]), index), graphs.REQUIRES, text)


@translated(
    _define(
        "batch_norm(Tensor x, Tensor scale, Tensor bias, Tensor mean, Tensor variance,"
        " bool trains, float momentum, float epsilon) -> Tensor"
    )
)
def _batch_norm(*arguments: Any) -> Any:
    *tensors, trains, momentum, epsilon = arguments
    settings = {"epsilon": epsilon, "momentum": 1 - momentum, "training_mode": int(trains)}
    result = op.BatchNormalization(*tensors, **settings)
    return result[0] if trains else result


def call_of(function: onnx.FunctionProto) -> Callable[..., Any]:
    """ONNX Script emits only the operators that have a schema, so a call takes another's node."""
    FUNCTIONS[function.name] = function

    def call(*inputs: Any) -> Any:
        y = op.Sum(*inputs)
        y.producer().domain, y.producer().op_type = function.domain, function.name
        y.producer().version = 1
        return y

    return call


_grouped = call_of(GROUPED_LINEAR)
translated(ops.grouped_linear.default)(lambda x, weight, ids: _grouped(x, weight, ids))


@translated(
    _define(
        "cross_entropy(Tensor logits, Tensor labels, Tensor? weight, str reduction, int ignored)"
        " -> Tensor",
        lambda x, labels, _, reduction, __: x.new_empty(
            labels.shape if reduction == "none" else ()
        ),
    )
)
def _cross_entropy(logits: Any, labels: Any, weight: Any, reduction: str, ignored: int) -> Any:
    """ATen's asks whether there are any rows, which a mask may be yet to decide."""
    settings = {"reduction": reduction, "ignore_index": ignored}
    return op.SoftmaxCrossEntropyLoss(logits, labels, weight, **settings)[0]


# ---- Random numbers


def _pattern(like: Tensor) -> Tensor:
    """Only the check runs these operators in PyTorch, and it gives Onward the same numbers."""
    places = torch.arange(like.numel()).view(like.shape)
    return (((places * STRIDE + START.get()) % PERIOD + 0.5) / PERIOD).to(like.dtype)


@contextmanager
def starting_high() -> Iterator[None]:
    """Meanwhile a lone random number is nearly 1, where it is otherwise nearly 0."""
    token = START.set(PERIOD - 1)
    try:
        yield
    finally:
        START.reset(token)


translated(_define("uniform(Tensor like) -> Tensor"))(lambda like: op.RandomUniformLike(like))
translated(_define("normal(Tensor like) -> Tensor"))(lambda like: op.RandomNormalLike(like))
_library.impl("uniform", _pattern, "CPU")
_library.impl("normal", _pattern, "CPU")


# ---- Recurrent layers, in ONNX's layout


def _recurrent_shapes(x: Tensor, h: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape[0], *h.shape), h.new_empty(h.shape), h.new_empty(h.shape)


@translated(
    _define(
        "recurrent(Tensor x, Tensor h, Tensor? c, Tensor w, Tensor r, Tensor? b, Tensor? lengths,"
        " str kind) -> (Tensor, Tensor, Tensor)",
        _recurrent_shapes,
    )
)
def _recurrent(x: Any, h: Any, c: Any, w: Any, r: Any, b: Any, lengths: Any, kind: str) -> Any:
    ways = r.shape[0]
    settings = {"hidden_size": r.shape[2], "direction": ["forward", "bidirectional"][ways - 1]}
    if kind == "lstm":
        return op.LSTM(x, w, r, b, lengths, h, c, **settings)
    if kind == "gru":
        y, last = op.GRU(x, w, r, b, lengths, h, linear_before_reset=1, **settings)
    else:
        activations = [kind.removeprefix("rnn_").title()] * ways
        y, last = op.RNN(x, w, r, b, lengths, h, activations=activations, **settings)
    return y, last, op.Identity(last)
