"""onward.export. It imports PyTorch and transformers only once it is called."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward._library import Error, FilePath, call, encoded

if TYPE_CHECKING:
    import torch

# The names of transformers' pipelines, and the class that loads a model for each.
TASKS = {
    "text-generation": "AutoModelForCausalLM",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "fill-mask": "AutoModelForMaskedLM",
    "feature-extraction": "AutoModel",
    "image-classification": "AutoModelForImageClassification",
}
EXAMPLE_SHAPE = (2, 12)


def _refuse_resized_body(model: Any, resized: list[str]) -> None:  # noqa: ANN401
    """from_pretrained starts a weight of another size anew, which only suits a new head."""
    body = {id(x) for x in model.base_model.parameters()}
    weights = dict(model.named_parameters(remove_duplicate=False))
    if lost := sorted(name for name in resized if id(weights.get(name)) in body):
        raise Error(
            f"these settings change the size of {lost[0]!r}, which would lose its pretrained "
            "values; resize the module yourself, as with resize_token_embeddings, and export that",
            "invalid_argument",
        )


def _load(
    name: FilePath, task: str, config: dict[str, Any]
) -> tuple[Any, dict[str, Any], list[str]]:
    """The model, its usual inputs, and the names of the weights that had to be made anew."""
    import torch
    import transformers

    from onward._torch.padding import ignore_padding

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # For a new head and the example.
        model, report = getattr(transformers, TASKS[task]).from_pretrained(
            name,
            **{"dtype": torch.float32, "ignore_mismatched_sizes": True, **config},
            output_loading_info=True,
        )
        resized = [key for key, *_ in report["mismatched_keys"]]
        _refuse_resized_body(model, resized)
        new_names = [*report["missing_keys"], *resized]
        settings = model.config
        if task == "image-classification":
            side = getattr(settings, "image_size", 224)
            sides = (side, side) if isinstance(side, int) else side
            return model, {"pixel_values": torch.randn(2, settings.num_channels, *sides)}, new_names
        tokens = torch.randint(settings.vocab_size, EXAMPLE_SHAPE)
    if task == "text-classification":
        ignore_padding(model, Path(name))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    inputs["attention_mask"][0, -3:] = 0
    if getattr(settings, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.zeros_like(tokens)
    return model, inputs, new_names


def export(
    model: torch.nn.Module | FilePath,
    example_inputs: object = None,
    path: FilePath = "model.onnx",
    *,
    task: str | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    **config: object,
) -> Path:
    """Writes an ONNX file that trains as the model does in PyTorch, and checks that it does.

    `model` is a module, whose `example_inputs` are a tensor, a tuple or a dict of keyword
    arguments. Or it is a Hugging Face name or folder, with a `task`; `config` then goes to
    from_pretrained. By default an axis is dynamic if the model takes another size there.
    """
    is_named = isinstance(model, str | os.PathLike)
    if is_named and isinstance(example_inputs, str | os.PathLike):
        path = example_inputs
        example_inputs = None
    if is_named and task not in TASKS:
        raise ValueError(f"the task is {task!r}, but must be one of {', '.join(TASKS)}")
    if not is_named and (task or config or example_inputs is None):
        raise TypeError("a module needs example_inputs, and takes no task or configuration")
    call("ow_check_writable", encoded(path))

    from onward._torch.exporting import export_module

    new_names: list[str] = []
    if is_named and task:
        model, usual_inputs, new_names = _load(model, task, config)
        example_inputs = usual_inputs if example_inputs is None else example_inputs
    export_module(model, example_inputs, Path(path), dynamic_axes, new_names)
    return Path(path)
