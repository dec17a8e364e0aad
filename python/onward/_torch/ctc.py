"""F.ctc_loss with no shape that depends on the targets or on their lengths."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onward._torch.primitives import ops
from onward._torch.scans import NEVER

# ruff: noqa: ANN401


def _losses(
    log_probs: Tensor, targets: Tensor, frames: Tensor, lengths: Tensor, blank: int
) -> Tensor:
    """The states are a blank, and then each label with a blank after it."""
    count, rows, _ = log_probs.shape
    frames = torch.arange(count + 1)[frames]  # So a length past the end is refused.
    is_frame = (torch.arange(count).unsqueeze(1) < frames).unsqueeze(2)
    log_probs = torch.where(is_frame, log_probs, 0)
    places = torch.arange(2 * targets.shape[1] + 1)
    is_label = (places % 2 == 1) & (places < 2 * lengths.unsqueeze(1))
    labels = functional.pad(targets, (0, 1)).index_select(1, places // 2)
    states = torch.where(is_label, labels, blank)
    skips = states != states.index_select(1, (places - 2).clamp(min=0))
    emissions = log_probs.gather(2, states.expand(count, -1, -1)).clamp(min=NEVER)
    never = log_probs.new_full((), NEVER)
    start = torch.where(places == 0, 0, never).expand(rows, -1)
    alpha = ops.ctc_paths(start, emissions, is_frame, skips, never)
    last = 2 * lengths.unsqueeze(1)
    on_blank = alpha.gather(1, last)
    on_label = torch.where(last > 0, alpha.gather(1, (last - 1).clamp(min=0)), never)
    top = torch.maximum(on_blank, on_label).detach()
    return -(top + ((on_blank - top).exp() + (on_label - top).exp()).log()).squeeze(1)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    is_batched = log_probs.dim() == 3
    log_probs = log_probs if is_batched else log_probs.unsqueeze(1)
    frames, lengths = (
        x.long().reshape(-1) if isinstance(x, Tensor) else _as_tensor(x)
        for x in (input_lengths, target_lengths)
    )
    count, targets, fitting = log_probs.shape[0], targets.long(), lengths
    if targets.dim() == 1:  # They are joined. One that is longer than the frames has no path.
        places, fitting = torch.arange(count), torch.where(lengths > count, 0, lengths)
        starts = (lengths.cumsum(0) - lengths).unsqueeze(1)
        places = torch.where(places < fitting.unsqueeze(1), starts + places + 1, 0)
        targets = functional.pad(targets, (1, 0))[places]
    losses = _losses(log_probs, targets, frames, fitting, blank)
    has_no_path = (losses > -NEVER / 2) | (fitting != lengths)

    # PyTorch's gradient has the probabilities added, which a log_softmax before it takes out again.
    # It is NaN for a row that has no path.
    is_frame = (torch.arange(count).unsqueeze(1) < frames).unsqueeze(2)
    mass = torch.where(is_frame, log_probs, 0).exp().sum((0, 2))
    nothing = mass - mass.detach()
    if not zero_infinity:
        nothing = nothing * torch.where(has_no_path, torch.nan, 1)
    losses = torch.where(has_no_path, 0 if zero_infinity else torch.inf, losses + nothing)
    if reduction == "none":
        return losses if is_batched else losses.squeeze(0)
    return losses.sum() if reduction == "sum" else (losses / lengths.clamp(min=1)).mean()


def _as_tensor(sizes: Any) -> Tensor:
    sizes = sizes if isinstance(sizes, list | tuple) else [sizes]
    return torch.stack([torch.full((), size, dtype=torch.int64) for size in sizes])


def _moved_left(labels: Tensor, mask: Tensor) -> Tensor:
    """Each row's chosen labels come first. The others go to a column that is then cut off."""
    places = torch.where(mask, mask.cumsum(1), 0)
    return functional.pad(labels, (1, 0)).scatter(1, places, torch.where(mask, labels, 0))[:, 1:]


class SteeringCtc(TorchFunctionMode):
    """Targets that were joined from padded rows, with the lengths of those rows, stay in rows."""

    def __init__(self) -> None:
        super().__init__()
        self._selections: list[tuple[Tensor, Tensor, Tensor]] = []  # Result, labels and mask.
        self._counts: list[tuple[Tensor, Tensor]] = []  # Result and mask.

    def _in_rows(self, targets: Tensor, lengths: object) -> Tensor:
        for joined, labels, mask in self._selections:
            if joined is targets and any(x is lengths and y is mask for x, y in self._counts):
                return _moved_left(labels, mask)
        return targets

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.ctc_loss:
            return ctc_loss(args[0], self._in_rows(args[1], args[3]), *args[2:], **kwargs)
        result, others = function(*args, **kwargs), (*args[1:], *kwargs.values())
        if function in (Tensor.masked_select, torch.masked_select, Tensor.__getitem__):
            if len(args) == 2 and _is_mask(args[1]) and args[0].dim() == 2:
                self._selections.append((result, *args))
        elif function is Tensor.sum and _is_mask(args[0]) and others in ((1,), (-1,)):
            self._counts.append((result, args[0]))
        return result


def _is_mask(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.bool and x.dim() == 2
