"""Runs the linear layers and the cross-entropy that follow a model's blocks.

Their graphs are written here rather than traced. A trace is checked against PyTorch, and for a
language model's logits that would take more memory than the rest of the step.
"""

import functools
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnx import helper
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onward._library import Error
from onward._torch.autograd import OnwardFunction, Program, saved_tensors_hooks
from onward._torch.function import CODES

FLOATS = (torch.float32, torch.bfloat16)
KEPT_PROGRAMS = 16
OPSET = 20

Signature = tuple[tuple[torch.dtype, tuple[int | str, ...]], ...]  # Each input's type and shape.

# ruff: noqa: ANN401


def model_of(text: str, names: Sequence[str], signature: Signature) -> onnx.ModelProto:
    """Gives a graph in ONNX's text form these inputs."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {OPSET}]> head () {text}')
    for name, (dtype, shape) in zip(names, signature, strict=False):
        model.graph.input.append(helper.make_tensor_value_info(name, CODES[dtype], shape))
    return model


def signature_of(rows: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> Signature:
    """The first axis of each of `rows` may change from call to call."""
    changing = [(x.dtype, ("rows", *x.shape[1:])) for x in rows]
    return (*changing, *((x.dtype, tuple(x.shape)) for x in weights))


def are_plain(*tensors: object) -> bool:
    """Whether Onward can take these, and a checkpoint will not repeat their work without it."""
    return not (saved_tensors_hooks() or torch._C._are_functorch_transforms_active()) and all(
        isinstance(x, torch.Tensor)
        and type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.is_cpu
        and x.layout == torch.strided
        and not x.is_nested
        and x.numel() > 0
        for x in tensors
    )


def product_dtype(*operands: torch.Tensor) -> torch.dtype | None:
    """The type in which PyTorch would multiply these, if it would and Onward has it."""
    dtypes = {x.dtype for x in operands}
    if dtypes.issubset(FLOATS) and torch.is_autocast_enabled("cpu"):
        dtypes = {torch.get_autocast_dtype("cpu")}
    return dtypes.pop() if len(dtypes) == 1 and dtypes.issubset(FLOATS) else None


def affine_text(has_bias: bool) -> str:
    """Makes the float32 value `affine` of the inputs x, weight and bias."""
    product = """
        wide_x = Cast<to = 1>(x)
        wide_weight = Cast<to = 1>(weight)
        transposed = Transpose(wide_weight)
        product = MatMul(wide_x, transposed)
    """
    biased = "wide_bias = Cast<to = 1>(bias)  affine = Add(product, wide_bias)"
    return product + (biased if has_bias else "affine = Identity(product)")


@functools.lru_cache(KEPT_PROGRAMS)
def _linear_program(signature: Signature, dtype: torch.dtype, precision: str) -> Program:
    result = "bfloat16" if dtype == torch.bfloat16 else "float"
    body = f"{affine_text(len(signature) == 3)}  y = Cast<to = {CODES[dtype]}>(affine)"
    model = model_of(f"=> ({result}[?, ?] y) {{ {body} }}", ("x", "weight", "bias"), signature)
    return Program(model, [True], "bf16" if dtype == torch.bfloat16 else precision)


def _linear(precision: str, input: Any, weight: Any, bias: Any = None) -> torch.Tensor | None:
    weights = [weight] if bias is None else [weight, bias]
    if not are_plain(input, *weights) or input.dim() == 0 or weight.dim() != 2:
        return None
    if (dtype := product_dtype(input, *weights)) is None:
        return None
    x = input.reshape(-1, input.shape[-1])
    program = _linear_program(signature_of([x], weights), dtype, precision)
    y = OnwardFunction.apply(program, x, *weights)[0]
    return y if input.dim() == 2 else y.view(*input.shape[:-1], -1)


@functools.lru_cache(KEPT_PROGRAMS)
def _cross_entropy_program(signature: Signature, ignored: int, reduction: str) -> Program:
    text = f"""=> (float{"[?]" if reduction == "none" else ""} loss) {{
        wide = Cast<to = 1>(logits)
        loss = SoftmaxCrossEntropyLoss<ignore_index = {ignored}, reduction = "{reduction}">(
            wide, labels)
    }}"""
    return Program(model_of(text, ("logits", "labels"), signature), [True], "fp32")


def _cross_entropy(
    _precision: str,
    input: Any,
    target: Any,
    ignore_index: int = -100,
    reduction: str = "mean",
    **others: Any,
) -> torch.Tensor | None:
    is_usual = reduction in ("mean", "sum", "none") and all(
        x is None or (name == "label_smoothing" and x == 0) for name, x in others.items()
    )
    if not (is_usual and are_plain(input, target) and torch.is_grad_enabled()):
        return None
    is_float32 = input.dtype == torch.float32 or (  # Autocast takes the loss in float32.
        input.dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu")
    )
    are_classes = target.dtype == torch.int64 and (input.dim(), target.dim()) == (2, 1)
    if not (is_float32 and are_classes and input.requires_grad):
        return None
    labels = target[target != ignore_index]
    if len(labels) == 0 or labels.min() < 0:  # PyTorch has its own answers to these.
        return None
    program = _cross_entropy_program(signature_of([input, target], []), ignore_index, reduction)
    return OnwardFunction.apply(program, input, target)[0]


_STAND_INS: dict[Any, Any] = {functional.linear: _linear, functional.cross_entropy: _cross_entropy}


class Heads(TorchFunctionMode):
    """A stand-in gives None for a call that it leaves to PyTorch."""

    def __init__(self, precision: str) -> None:
        super().__init__()
        self._precision = precision

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, result = kwargs or {}, None
        if not torch.compiler.is_compiling() and function in _STAND_INS:
            try:
                result = _STAND_INS[function](self._precision, *args, **kwargs)
            except Error as error:  # If the arguments are to blame, PyTorch raises its own.
                if error.status == "out_of_memory":
                    raise
        return function(*args, **kwargs) if result is None else result
