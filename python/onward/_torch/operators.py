"""The table from ATen to ONNX, which onward.export and the torch.compile back end share.

PyTorch and ONNX Script have a translation or a decomposition for most operators, written for
inference. An operator is here if theirs would train wrongly, is missing, or hides a shape. It is
spelled out in other ATen operators and in those of primitives.py. Returning NotImplemented leaves
a call to them after all.
"""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.onnx._internal.exporter import _decomp, _registration

from onward._torch import scans  # noqa: F401 (It adds to TRANSLATED.)
from onward._torch.graphs import OPSET
from onward._torch.primitives import TRANSLATED, Translator, ops

# ruff: noqa: ANN401

aten = torch.ops.aten

SPELLED_OUT: dict[Any, Callable[..., Any]] = {}
DRAWS: dict[Any, Callable[..., Any]] = {}  # The part of it that makes random numbers.


def spelled_out(*targets: Any, draws: bool = False) -> Callable[[Translator], Translator]:
    def enter(function: Translator) -> Translator:
        for table in (SPELLED_OUT, DRAWS) if draws else (SPELLED_OUT,):
            table.update(dict.fromkeys(targets, function))
        return function

    return enter


# ---- Where gradients stop


@spelled_out(aten.detach.default)
def detach(x: Any) -> Any:
    return ops.detach(x) if isinstance(x, Tensor) and x.is_floating_point() else x


@spelled_out(aten.embedding.default)
def _embedding(table: Tensor, ids: Tensor, padding_idx: int = -1, *_: bool) -> Any:
    if padding_idx < 0:
        return NotImplemented
    rows = aten.embedding(table, ids)
    return torch.where((ids == padding_idx).unsqueeze(-1), detach(rows), rows)


@spelled_out(aten.max.dim)
def _max(x: Tensor, dim: int, keepdim: bool = False, *, find: Any = torch.argmax) -> Any:
    """The gradient goes to the one place that is returned, where ReduceMax would share it."""
    places = find(x.int() if x.dtype == torch.bool else x, dim, keepdim=True)
    values = x.gather(dim, places)
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


spelled_out(aten.min.dim)(functools.partial(_max, find=torch.argmin))


@spelled_out(
    aten.adaptive_max_pool1d.default,
    aten.adaptive_max_pool2d.default,
    aten.adaptive_max_pool3d.default,
)
def _global_max(x: Tensor, sizes: Sequence[int]) -> Any:
    if any(size != 1 for size in sizes):
        return NotImplemented
    return tuple(y.unflatten(-1, sizes) for y in _max(x.flatten(-len(sizes)), -1, True))


@spelled_out(aten.clamp.default)
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """An element on a bound gets no gradient, where Max and Min would give it half."""
    x = x if min is None else x.clamp_min(min)
    return x if max is None else x.clamp_max(max)


# ---- Functions whose plain formulas overflow, or lose their digits

spelled_out(aten.log_sigmoid.default)(lambda x: -aten.softplus(-x))
spelled_out(aten.logaddexp.default)(
    lambda a, b: torch.stack(torch.broadcast_tensors(a, b), -1).logsumexp(-1)
)


def _near_zero(x: Tensor, near: Callable[..., Tensor], far: Callable[..., Tensor]) -> Tensor:
    is_near = x.abs() < 0.5
    return torch.where(is_near, near(torch.where(is_near, x, 0)), far(x))


@spelled_out(aten.log1p.default)
def _log1p(x: Tensor) -> Tensor:
    return _near_zero(x, lambda y: 2 * (y / (2 + y)).atanh(), lambda y: (1 + y).log())


@spelled_out(aten.expm1.default)
def _expm1(x: Tensor) -> Tensor:
    return _near_zero(x, lambda y: 2 * (y / 2).sinh() * (y / 2).exp(), lambda y: y.exp() - 1)


@spelled_out(aten.atan2.default)
def _angle(y: Tensor, x: Tensor) -> Tensor:
    is_steep, is_origin = y.abs() > x.abs(), (x == 0) & (y == 0)
    slope = torch.where(is_steep, -x, y) / torch.where(is_steep, y, torch.where(is_origin, 1, x))
    quarters = torch.where(is_steep, 1, 2 * (x < 0)) * torch.where(y < 0, -1, 1)
    return torch.where(is_origin, 0, slope.atan() + quarters.to(slope.dtype) * (math.pi / 2))


# ---- Norms and distances, whose gradient at 0 is 0


def _root(x: Tensor, degree: float = 2) -> Tensor:
    is_zero = x == 0
    safe = torch.where(is_zero, 1, x)
    return torch.where(is_zero, 0, safe.sqrt() if degree == 2 else safe ** (1 / degree))


@spelled_out(aten.linalg_vector_norm.default)
def _vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x, dims = x.to(dtype or x.dtype), dim or list(range(x.dim()))
    if math.isinf(ord):
        return (torch.amax if ord > 0 else torch.amin)(x.abs(), dims, keepdim)
    if ord in (0, 1):
        return (x.abs() if ord else (x != 0).to(x.dtype)).sum(dims, keepdim)
    powers = x * x if ord == 2 else _root(x.abs(), 1 / ord)
    return _root(powers.sum(dims, keepdim), ord)


spelled_out(aten.hypot.default)(lambda a, b: _root(a * a + b * b))


@spelled_out(aten.cdist.default, aten._cdist_forward.default)
def _distances(a: Tensor, b: Tensor, p: float = 2, _: object = None) -> Tensor:
    return _vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, [-1])


@spelled_out(aten.var_mean.correction)
def _variance_and_mean(
    x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    dims = dim or list(range(x.dim()))
    centred, count = x - x.mean(dims, True), math.prod(x.shape[i] for i in dims)
    squares = centred * centred
    correction = 1 if correction is None else correction
    if correction == 0:
        return squares.mean(dims, keepdim), x.mean(dims, keepdim)
    return squares.sum(dims, keepdim) / (count - correction), x.mean(dims, keepdim)


@spelled_out(aten.std_mean.correction)
def _deviation_and_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _variance_and_mean(*args, **kwargs)
    return _root(variance), mean


spelled_out(aten.var.correction)(lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0])
spelled_out(aten.std.correction)(lambda *args, **kwargs: _deviation_and_mean(*args, **kwargs)[0])


# ---- Layers that train otherwise than they infer


@spelled_out(aten.dropout.default)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return ops.dropout(x, p) if train and p > 0 else x


spelled_out(aten.dropout_.default)(lambda x, p, train: x.copy_(dropout(x, p, train)))


@spelled_out(aten.batch_norm.default)
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> Tensor:
    ones, zeros = x.new_ones(x.shape[1]), x.new_zeros(x.shape[1])
    scale, shift = ones if weight is None else weight, zeros if bias is None else bias
    if mean is not None:
        return ops.batch_norm(x, scale, shift, mean, variance, training, momentum, eps)
    spread, centre = _variance_and_mean(x, [0, *range(2, x.dim())], correction=0, keepdim=True)
    return (x - centre) * (spread + eps).rsqrt() * scale.view(centre.shape) + shift.view(
        centre.shape
    )


@spelled_out(aten.instance_norm.default)
def _instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> Tensor:
    if not use_input_stats:
        return _batch_norm(x, weight, bias, mean, variance, False, momentum, eps, False)
    if mean is not None and variance is not None:
        seen = _variance_and_mean(detach(x), list(range(2, x.dim())))
        for running, each in zip((variance, mean), seen, strict=True):
            running.mul_(1 - momentum).add_(each.mean(0), alpha=momentum)
    return aten.group_norm(x, x.shape[1], weight, bias, eps)


@spelled_out(aten.scaled_dot_product_attention.default)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A row that sees no key gives zeros."""

    def for_each_head(x: Tensor) -> Tensor:
        repeats = query.shape[-3] // x.shape[-3]
        return x.unsqueeze(-3).expand(*x.shape[:-2], repeats, *x.shape[-2:]).flatten(-4, -3)

    if enable_gqa:
        key, value = for_each_head(key), for_each_head(value)
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    sees = torch.arange(key.shape[-2]) <= torch.arange(query.shape[-2]).unsqueeze(1)
    for mask in (attn_mask, sees if is_causal else None):
        if mask is not None:
            is_additive = mask.dtype != torch.bool
            scores = scores + (mask if is_additive else torch.where(mask, 0, -math.inf)).to(
                query.dtype
            )
    shares = scores.softmax(-1)
    if attn_mask is not None:
        shares = torch.where(shares.isnan(), 0, shares)
    return dropout(shares, dropout_p, True) @ value


# ---- Random numbers


@spelled_out(aten.uniform.default, draws=True)
def _uniform(x: Tensor, low: float = 0, high: float = 1, **_: Any) -> Tensor:
    return low + (high - low) * ops.uniform(x.new_zeros(x.shape))


@spelled_out(aten.normal_functional.default, draws=True)
def _normal(x: Tensor, mean: Any = 0, std: Any = 1, **_: Any) -> Tensor:
    return mean + std * ops.normal(x.new_zeros(x.shape))


@spelled_out(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor, draws=True)
def _bernoulli(x: Tensor, p: Any = None, **_: Any) -> Tensor:
    return (ops.uniform(torch.zeros(x.shape)) < (x if p is None else p)).to(x.dtype)


@spelled_out(aten.exponential.default, draws=True)
def _exponential(x: Tensor, lambd: float = 1, **_: Any) -> Tensor:
    return -(1 - _uniform(x)).log() / lambd


def _in_place(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *args, **kwargs: x.copy_(draw(x, *args, **kwargs))


def _of_size(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda size, dtype=None, **_: draw(torch.empty(size, dtype=dtype))


def _like(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dtype=None, **_: draw(x.to(dtype or x.dtype))


for _target, _function in {
    aten.uniform_.default: _in_place(_uniform),
    aten.normal_.default: _in_place(_normal),
    aten.bernoulli_.float: _in_place(lambda x, p=0.5, **_: _bernoulli(x, p)),
    aten.bernoulli_.Tensor: _in_place(_bernoulli),
    aten.exponential_.default: _in_place(_exponential),
    aten.rand.default: _of_size(_uniform),
    aten.randn.default: _of_size(_normal),
    aten.rand_like.default: _like(_uniform),
    aten.randn_like.default: _like(_normal),
}.items():
    spelled_out(_target, draws=True)(_function)


# ---- Losses


@spelled_out(aten.cross_entropy_loss.default)
def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0,
) -> Tensor:
    """ONNX's has neither smoothing nor probabilities as labels."""
    if logits.dim() == 1:
        settings = weight, reduction, ignore_index, label_smoothing
        return _cross_entropy(logits[None], target[None], *settings).squeeze()
    terms = -logits.log_softmax(1)
    if weight is not None:
        terms = terms * weight.view(-1, *[1] * (logits.dim() - 2))
    if target.is_floating_point():
        shares = target * (1 - label_smoothing) + label_smoothing / logits.shape[1]
        losses = (terms * shares).sum(1)
        return [losses, losses.mean(), losses.sum()][reduction]
    kind = ["none", "mean", "sum"][reduction]
    plain = ops.cross_entropy(logits, target.long(), weight, kind, ignore_index)
    if not label_smoothing:
        return plain
    counts = target != ignore_index
    spread = torch.where(counts, terms.mean(1), 0)
    weights = counts.to(logits.dtype)
    if weight is not None:
        weights = weights * weight[torch.where(counts, target, 0)]
    spread = [spread, spread.sum() / weights.sum(), spread.sum()][reduction]
    return (1 - label_smoothing) * plain + label_smoothing * spread


@spelled_out(aten.binary_cross_entropy.default)
def _binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    """PyTorch bounds the loss and its slope apart, so that both are finite at 0 and at 1."""
    p = detach(x)
    logs = p.log().clamp_min(-100), _log1p(-p).clamp_min(-100)
    slope = (p - detach(target)) / (p * (1 - p)).clamp_min(1e-12)
    losses = (target - 1) * logs[1] - target * logs[0] + (x - p) * slope
    losses = losses if weight is None else losses * weight
    return [losses, losses.mean(), losses.sum()][reduction]


# ---- Types and shapes


@spelled_out(aten.cumsum.default)
def _cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    wanted = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    return NotImplemented if x.dtype == wanted else x.to(wanted).cumsum(dim)


def _with_number_first(operator: Any) -> Callable[..., Any]:
    """As in 1.0 - mask, which PyTorch's promotion of types cannot take."""

    def spelled(number: Any, x: Any, **settings: Any) -> Any:
        if isinstance(number, Tensor) or not isinstance(x, Tensor):
            return NotImplemented
        first = torch.scalar_tensor(number, dtype=torch.result_type(x, number))
        return operator(first, x, **settings)

    return spelled


for _packet in (aten.add, aten.sub):
    spelled_out(_packet.Tensor)(_with_number_first(_packet.Tensor))


def _with_size_as_tensor(operator: Any) -> Callable[..., Any]:
    def spelled(x: Tensor, other: Any) -> Any:
        if not isinstance(other, torch.SymInt):
            return NotImplemented
        return operator(x, torch.scalar_tensor(other, dtype=x.dtype))

    return spelled


for _packet in (aten.remainder, aten.fmod):
    spelled_out(_packet.Scalar)(_with_size_as_tensor(_packet.Tensor))


@spelled_out(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """No shape depends on the mask here."""
    mask = mask.expand(x.shape)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten().gather(0, places).view(x.shape), x)


@spelled_out(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten().index_select(0, mask.flatten().nonzero().squeeze(1))


@spelled_out(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_mean(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """ONNX's windows have one fixed size, so others become a product on each axis."""
    lengths = x.shape[-len(sizes) :]
    pairs = list(zip(lengths, sizes, strict=True))
    if all(isinstance(length, int) and length % size == 0 for length, size in pairs):
        pool = aten.avg_pool2d if len(sizes) == 2 else aten.avg_pool3d
        return pool(x, [length // size for length, size in pairs])
    for length, size in pairs:
        places, windows = torch.arange(length).unsqueeze(1), torch.arange(size)
        starts_by = windows * length < (places + 1) * size
        is_inside = (starts_by & (places * size < (windows + 1) * length)).to(x.dtype)
        x = x.movedim(x.dim() - len(sizes), -1) @ (is_inside / is_inside.sum(0))
    return x


@spelled_out(aten.unsqueeze.default)
def _unsqueeze(x: Tensor, dim: int) -> Any:
    if not x.is_complex():
        return NotImplemented
    return torch.view_as_complex(torch.view_as_real(x).unsqueeze(dim % (x.dim() + 1)))


@spelled_out(aten.cummax.default)
def _cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Each place looks at all those up to it, and takes the last of their largest."""
    rows = x.movedim(dim, -1)
    places = torch.arange(rows.shape[-1])
    seen = torch.where(places <= places.unsqueeze(1), rows.unsqueeze(-2), rows[..., :1, None])
    is_largest = (seen == seen.amax(-1, True)) & (places <= places.unsqueeze(1))
    found = torch.where(is_largest, places, 0).amax(-1).movedim(-1, dim)
    return x.gather(dim, found), found


@spelled_out(aten.searchsorted.Tensor)
def _search_sorted(
    rows: Tensor, x: Tensor, *, out_int32: bool = False, right: bool = False, **settings: Any
) -> Tensor:
    """A place is the count of those before it, in whatever order they are."""
    compare = torch.le if right or settings.get("side") == "right" else torch.lt
    rows = rows if rows.dim() == 1 else rows.unsqueeze(-2)
    return compare(rows, x.unsqueeze(-1)).sum(-1).to(torch.int32 if out_int32 else torch.int64)


@spelled_out(aten.index_put.default)
def _put_same(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    """As in x[x > 0] = 1, where no shape need depend on the mask."""
    mask = indices[0]
    if len(indices) > 1 or mask is None or mask.dtype != torch.bool or accumulate:
        return NotImplemented
    if values.dim() > x.dim() - mask.dim():  # Each chosen place has values of its own.
        return NotImplemented
    return torch.where(mask.view(*mask.shape, *[1] * (x.dim() - mask.dim())), values, x)


@spelled_out(aten.sort.stable)
def _sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    del stable  # ONNX's TopK always is.
    return aten.sort.default(x, dim, descending)


@spelled_out(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    middles = (y.narrow(dim, (x.shape[dim] - 1) // 2, 1) for y in x.sort(dim))
    return tuple(y if keepdim else y.squeeze(dim) for y in middles)


@spelled_out(aten.cumprod.default)
def _cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    rows, places = x.movedim(dim, -1).unsqueeze(-2), torch.arange(x.shape[dim])
    factors = torch.where(places <= places.unsqueeze(1), rows, 1)
    return factors.prod(-1, dtype=dtype).movedim(-1, dim)


@spelled_out(aten.split_with_sizes.default)
def _split(x: Tensor, split_sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [x.narrow(dim, sum(split_sizes[:i]), size) for i, size in enumerate(split_sizes)]


# ---- The whole


def _registry() -> _registration.ONNXRegistry:
    logging.getLogger(_registration.__name__).setLevel(logging.ERROR)  # It misses torchvision.
    registry = _registration.ONNXRegistry.from_torchlib(OPSET)
    for target, function in TRANSLATED.items():
        registry.register_op(target, function)
    return registry


REGISTRY = _registry()
DECOMPOSITIONS = _decomp.create_onnx_friendly_decomposition_table(
    set(_decomp.get_onnx_implemented_overloads(REGISTRY))
)
