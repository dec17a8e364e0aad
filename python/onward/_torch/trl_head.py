"""Stands in for the function with which TRL's trainers score tokens without holding their logits.

It is an autograd.Function with a backward pass of its own, which no trace can take, and on a CPU it
sets a step's peak of memory. Here Onward reduces each tile of the logits to a few numbers for each
token, and computes the tile again in the backward pass. PyTorch combines the tiles' numbers.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from onward._torch import heads
from onward._torch.autograd import OnwardFunction, Program, recomputing
from onward._torch.pieces import tell

MODULE, NAME = "trl.trainer.utils", "_ChunkedLogProbFunction"
TILE_ROWS, TILE_CLASSES = 1024, 4096
# What a tile gives for each of TRL's results, beside its log of a sum and the target's logit.
FIELDS = {
    "log_probs": (),
    "entropy": ("expected",),
    "log_sum_sq_probs": ("log_sum_of_squares",),
    "mean_logits": ("total",),
    "is_top1": ("top", "top_before"),
}
DIFFERENTIABLE = ("log_sum", "chosen", "expected")
TOLERANCE = 1e-4

# ruff: noqa: ANN401


@dataclass(frozen=True)
class _Settings:
    """The logits are softcap * tanh(affine * scale / softcap) / temperature."""

    scale: float
    softcap: float | None
    temperature: float
    fields: tuple[str, ...]


def _logits_text(settings: _Settings) -> str:
    def times(result: str, x: str, factor: float) -> str:
        constant = f"{result}_factor = Constant<value_float = {factor:.9e}>()"
        return f"{constant}  {result} = Mul({x}, {result}_factor)\n"

    if settings.softcap is None:
        return times("z", "affine", settings.scale / settings.temperature)
    capped = (
        times("scaled", "affine", settings.scale / settings.softcap) + "capped = Tanh(scaled)\n"
    )
    return capped + times("z", "capped", settings.softcap / settings.temperature)


def _numbers_for(settings: _Settings) -> list[str]:
    return ["log_sum", "chosen", *(name for field in settings.fields for name in FIELDS[field])]


@functools.lru_cache(heads.KEPT_PROGRAMS)
def _tile_program(signature: heads.Signature, settings: _Settings, precision: str) -> Program:
    """Gives numbers for each row of the logits z. A row's target may lie outside the tile."""
    names = _numbers_for(settings)
    text = f"""=> ({", ".join(f"float[?, 1] {name}" for name in names)}) {{
        {heads.affine_text(has_bias=len(signature) == 5)}
        {_logits_text(settings)}
        last = Constant<value_ints = [1]>()
        zero = Constant<value_float = 0.0>()
        lowest = Constant<value_float = -3e38>()
        top = ReduceMax(z, last)
        shifted = Sub(z, top)
        weights = Exp(shifted)
        sum = ReduceSum(weights, last)
        log = Log(sum)
        log_sum = Add(log, top)
        is_target = Equal(classes, target)
        only_target = Where(is_target, z, zero)
        chosen = ReduceSum(only_target, last)
        weighted = Mul(weights, z)
        weighted_sum = ReduceSum(weighted, last)
        expected = Div(weighted_sum, sum)
        doubled = Add(z, z)
        log_sum_of_squares = ReduceLogSumExp(doubled, last)
        total = ReduceSum(z, last)
        is_before = Less(classes, target)
        before = Where(is_before, z, lowest)
        top_before = ReduceMax(before, last)
    }}"""
    model = heads.model_of(text, ("x", "target", "classes", "weight", "bias"), signature)
    return Program(model, [name in DIFFERENTIABLE for name in names], precision)


def _scores(
    hidden: torch.Tensor,
    weights: list[torch.Tensor],
    targets: torch.Tensor,
    settings: _Settings,
    precision: str,
    tile: tuple[int, int] = (TILE_ROWS, TILE_CLASSES),
) -> tuple[torch.Tensor | None, ...]:
    """TRL's six results. `weights` are the head's matrix, and its bias if it has one."""
    rows, width = tile
    columns = list(zip(*(x.split(width) for x in weights), strict=True))
    strips = []
    for x, target in zip(hidden.float().split(rows), targets.split(rows), strict=True):
        tiles = []
        for i, own in enumerate(columns):
            # Floats count exactly that far, and are compared by the vector kernels.
            changing = [x, (target - i * width).clamp(-1, width).float()[:, None]]
            fixed = [torch.arange(len(own[0]), dtype=torch.float32), *own]
            program = _tile_program(heads.signature_of(changing, fixed), settings, precision)
            with recomputing():
                tiles.append(OnwardFunction.apply(program, *changing, *fixed))
        strips.append([torch.cat(parts, 1) for parts in zip(*tiles, strict=True)])
    by_tile = map(torch.cat, zip(*strips, strict=True))
    return _combined(dict(zip(_numbers_for(settings), by_tile, strict=True)), len(weights[0]))


def _combined(x: dict[str, torch.Tensor], classes: int) -> tuple[torch.Tensor | None, ...]:
    """Each of `x` has a row for each token and a column for each tile."""
    log_sum, chosen = x["log_sum"].logsumexp(1), x["chosen"].sum(1)
    entropy = log_sum_sq_probs = mean_logits = is_top1 = None
    if "expected" in x:
        entropy = log_sum - (x["log_sum"].softmax(1) * x["expected"]).sum(1)
    if "log_sum_of_squares" in x:
        log_sum_sq_probs = x["log_sum_of_squares"].logsumexp(1) - 2 * log_sum.detach()
    if "total" in x:
        mean_logits = x["total"].sum(1) / classes
    if "top" in x:
        is_top1 = (chosen >= x["top"].amax(1)) & (chosen > x["top_before"].amax(1))
    return chosen - log_sum, entropy, log_sum_sq_probs, mean_logits, is_top1, None


@functools.cache
def _agrees(original: Any, settings: _Settings) -> bool:
    """Tries both on a small head, since TRL may change what its function means."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(2, 8, 8, generator=generator)
    hidden, targets = hidden + weight, torch.arange(8) % 5
    s = settings
    with torch.autocast("cpu", enabled=False):
        ours = _scores(hidden, [weight], targets, settings, "fp32")
        theirs = original.apply(
            hidden, weight, None, targets, s.temperature, 8, s.softcap, s.scale, s.fields
        )
    return len(ours) == len(theirs) and all(
        a is b if a is None or b is None else a.float().allclose(b.float(), TOLERANCE, TOLERANCE)
        for a, b in zip(ours, theirs, strict=True)
    )


class _StandIn:
    def __init__(self, original: Any, precision: str) -> None:
        self._original, self._precision = original, precision

    def apply(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._original.apply(*args)
        given = inspect.signature(self._original.forward).bind(None, *args)
        given.apply_defaults()
        _, *named = given.arguments.items()
        return self._try(**dict(named)) or self._original.apply(*args)

    def _try(
        self,
        hidden: Any = None,
        weight: Any = None,
        bias: Any = None,
        targets: Any = None,
        temperature: float = 1,
        chunk_size: int = 0,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1,
        outputs: tuple[str, ...] = (),
        **others: Any,
    ) -> Any:
        weights = [weight] if bias is None else [weight, bias]
        if not heads.are_plain(hidden, targets, *weights):
            return None
        dtype = heads.product_dtype(hidden, *weights)
        if dtype is None or targets.min() < 0 or targets.max() >= len(weight):
            return None
        settings = _Settings(logit_scale, final_logit_softcapping, temperature, tuple(outputs))
        unknown = [name for name, x in others.items() if x is not None]
        unknown += [name for name in outputs if name not in FIELDS]
        if unknown or not _agrees(self._original, settings):
            reason = f"Onward lacks its {unknown[0]}" if unknown else "this version's differs"
            tell("TRL's fused head", reason)
            return None
        precision = "bf16" if dtype == torch.bfloat16 else self._precision
        return _scores(hidden, weights, targets, settings, precision)


@contextmanager
def standing_in(precision: str) -> Iterator[None]:
    names = vars(sys.modules[MODULE]) if MODULE in sys.modules else {}
    original = names.get(NAME)
    if original is None or isinstance(original, _StandIn):  # Another thread's is just as good.
        yield
        return
    names[NAME] = _StandIn(original, precision)
    try:
        yield
    finally:
        names[NAME] = original
