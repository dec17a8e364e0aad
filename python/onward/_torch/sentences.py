"""Makes an encoder return the embedding that its folder's sentence-transformers modules define."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import cached_file

from onward._library import Error

# ruff: noqa: ANN401


def _token_at(tokens: Tensor, places: Tensor) -> Tensor:
    return tokens.gather(1, places.unsqueeze(1).expand(-1, 1, tokens.shape[2])).squeeze(1)


def _mean(tokens: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** power


def _places(mask: Tensor) -> Tensor:
    """From 1 at the first real token, and 0 at the padding."""
    return (torch.arange(1, mask.shape[1] + 1).unsqueeze(1) - mask.argmax(1, keepdim=True)) * mask


# For each mode, its flag in older folders, and what it makes of [batch, length, width] and a mask
# of [batch, length, 1]. Where several flags are set, their results are joined in this order.
_POOLINGS: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda x, mask: _token_at(x, mask.argmax(1))),
    "max": ("max_tokens", lambda x, mask: x.masked_fill(mask == 0, -torch.inf).max(1).values),
    "mean": ("mean_tokens", _mean),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x, mask: _mean(x, mask, 0.5)),
    "weightedmean": ("weightedmean_tokens", lambda x, mask: _mean(x, _places(mask))),
    "lasttoken": ("lasttoken", lambda x, mask: _token_at(x * mask, _places(mask).argmax(1))),
}


def _refusal(name: str, problem: str) -> Error:
    advice = "export a module of your own that computes the embedding, with example_inputs"
    return Error(
        f"cannot export {name!r} for sentence-similarity: {problem}; {advice}", "unsupported"
    )


def _recipe(name: str, locating: dict[str, Any]) -> tuple[list[str], bool]:
    """The modes of pooling, and whether the result is normalised."""

    def read(file: str, *, is_needed: bool) -> Any:
        path = cached_file(name, file, _raise_exceptions_for_missing_entries=is_needed, **locating)
        return path and json.loads(Path(path).read_bytes())

    modules = read("modules.json", is_needed=False)
    if not modules:
        return ["mean"], False
    known = ["Transformer", "Pooling", "Normalize"]
    for place, module in enumerate(modules):
        path = module["type"].split(".")
        if path[0] != "sentence_transformers" or path[-1:] != known[place : place + 1]:
            raise _refusal(name, f"it has the module {module['type']}")
    if len(modules) < 2 or modules[0]["path"]:
        raise _refusal(name, "it needs a Transformer at the top of its folder, and then a Pooling")
    pooling = read(f"{modules[1]['path']}/config.json", is_needed=True)
    flagged = [mode for mode, (flag, _) in _POOLINGS.items() if pooling.get(f"pooling_mode_{flag}")]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := [mode for mode in modes if mode not in _POOLINGS]:
        raise _refusal(name, f"it pools by {unknown[0]!r}")
    if not pooling.get("include_prompt", True):
        raise _refusal(name, "its pooling leaves out the prompt")
    return modes, len(modules) == len(known)


def return_embedding(model: Any, name: str, locating: dict[str, Any]) -> None:
    modes, normalises = _recipe(name, locating)

    def pool(_: object, __: object, given: dict[str, Any], result: Any) -> dict[str, Tensor]:
        tokens, mask = result["last_hidden_state"], given.get("attention_mask")
        mask = (
            torch.ones_like(tokens[..., :1]) if mask is None else mask[..., None].to(tokens.dtype)
        )
        pooled = torch.cat([_POOLINGS[mode][1](tokens, mask) for mode in modes], -1)
        return {
            "sentence_embedding": torch.nn.functional.normalize(pooled) if normalises else pooled
        }

    model.register_forward_hook(pool, with_kwargs=True)
