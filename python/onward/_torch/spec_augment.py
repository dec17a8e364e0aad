"""SpecAugment's masks (Park et al., 2019) from torch.rand. transformers draws them in NumPy."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from onward._torch.stand_ins import standing_in


def masked_spans(
    shape: tuple[int, int],
    mask_prob: float,
    mask_length: int,
    attention_mask: Tensor | None = None,
    min_masks: int = 0,
) -> Tensor:
    """Each row has spans at distinct starts, all equally likely, and none reaches its padding."""
    rows, size = shape
    whole, rounding, places = torch.full((rows, 1), size), torch.rand([]), torch.arange(size)
    lengths = whole if attention_mask is None else attention_mask.long().sum(-1, keepdim=True)

    def count_for(length: Tensor) -> Tensor:
        count = (mask_prob / mask_length * length + rounding).long().clamp(min=min_masks)
        return count.minimum(whole // mask_length).minimum(length - mask_length + 1).clamp(min=0)

    counts = count_for(lengths)
    keys = torch.where(places + mask_length <= lengths, torch.rand(rows, size), 2)
    last_key = keys.sort(1).values.gather(1, (counts - 1).clamp(min=0))
    begun = ((keys <= last_key) & (counts > 0)).cumsum(1)
    earlier = begun.index_select(1, (places - mask_length).clamp(min=0))
    ended = torch.where(places >= mask_length, earlier, 0)
    # transformers gives a row that is too short for a span the last place instead.
    return (begun > ended) | ((counts == 0) & (count_for(whole) > 0) & (places + 1 == whole))


@contextmanager
def drawing_masks(module: torch.nn.Module) -> Iterator[None]:
    with standing_in(module, {"_compute_mask_indices": masked_spans}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "To copy construct")  # The caller expects an array.
        yield
