"""Makes a classifier of transformers give a padded row the logits of that row alone."""

import inspect
from pathlib import Path
from typing import Any

import torch

from onward.data._tokens import Tokenizer

NO_TOKEN = -1
ROW_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def _follow_the_mask(model: Any) -> None:  # noqa: ANN401
    """A decoder pools the last token that is not the configuration's pad token, which need not be
    the tokenizer's, and GPT-2 counts positions from the left edge. Here the mask decides both."""
    config = model.config.get_text_config()
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = NO_TOKEN
    # Rotary positions are relative, so padding on the left does not move them.
    is_rotary = any("rope" in name or "rotary" in name for name in config.to_dict())
    has_positions = "position_ids" in inspect.signature(model.forward).parameters and not is_rotary

    def mark_padding(_: object, args: object, given: dict[str, Any]) -> tuple[object, object]:
        if (mask := given.get("attention_mask")) is None or "input_ids" not in given:
            return args, given
        marked = {"input_ids": given["input_ids"].masked_fill(mask == 0, config.pad_token_id)}
        if has_positions and "position_ids" not in given:
            marked["position_ids"] = (mask.long().cumsum(-1) - 1).clamp(min=0)
        return args, given | marked

    def embed_any_token(_: object, args: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
        return (args[0].clamp(min=0),)

    model.register_forward_pre_hook(mark_padding, with_kwargs=True)
    model.get_input_embeddings().register_forward_pre_hook(embed_any_token)


def _move_padding(model: Any, side: str) -> None:  # noqa: ANN401
    """Rotates each row so that its padding is on this side."""

    def rotate(_: object, args: object, given: dict[str, Any]) -> tuple[object, object]:
        if (mask := given.get("attention_mask")) is None:
            return args, given
        seen, length = mask.long().cumsum(-1), mask.shape[1]
        # These count the places before the first real token, or else up to the last one.
        is_before = seen == 0 if side == "right" else seen < seen[:, -1:]
        first = is_before.long().sum(-1, keepdim=True) + int(side == "left")
        places = (torch.arange(length) + first) % length
        names = [name for name in ROW_INPUTS if given.get(name) is not None]
        return args, given | {name: given[name].gather(1, places) for name in names}

    model.register_forward_pre_hook(rotate, with_kwargs=True)


def ignore_padding(model: Any, folder: Path) -> None:  # noqa: ANN401
    """An encoder pools one end of a row. It is only changed if the tokenizer in its folder pads at
    that end, so that a usual export has no more work to do."""
    if hasattr(model, "score"):  # As decoders name their head.
        _follow_the_mask(model)
    elif (folder / "tokenizer.json").is_file():
        side = "left" if getattr(model.config, "summary_type", None) == "last" else "right"
        if Tokenizer(folder).padding_side != side:
            _move_padding(model, side)
