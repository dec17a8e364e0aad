"""Python's len() and list() must give plain numbers of items, which would fix a tensor's size."""

import builtins
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from onward._torch.stand_ins import namespaces_of

# ruff: noqa: ANN401

_LLAVAS_LIST = "image_features = list(image_features)"


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Tensor) and x.dim() > 0 else builtins.len(x)


@contextmanager
def symbolic_lengths(module: torch.nn.Module | None) -> Iterator[None]:
    """Meanwhile len() of a tensor is its symbolic size, in the files that define its layers."""
    namespaces = {} if module is None else namespaces_of(module)
    with ExitStack() as undoing:
        for names in (x for k, x in namespaces.items() if not k.startswith("torch.")):
            if "len" not in names:
                names["len"] = _length
                undoing.callback(names.pop, "len")
        yield


def joined_images(function: Any, args: Any, line: str) -> Any:
    """LLaVA lists its images' features only to join them again, so one item can hold them all.
    NotImplemented for any other call."""
    if not line.endswith(_LLAVAS_LIST) or function not in (Tensor.__len__, Tensor.unbind):
        return NotImplemented
    return 1 if function is Tensor.__len__ else (args[0].flatten(0, 1),)
