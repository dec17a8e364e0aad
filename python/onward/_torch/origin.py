"""What the training note says of a model from transformers: its base, its task and its head."""

import sys
from collections.abc import Iterable

import torch

from onward._export import TASKS

TASK_ATTRIBUTE = "_onward_task"  # Of a model that was loaded by name, as tasks may share a class.


def _task_of(module: torch.nn.Module) -> str | None:
    import transformers

    for task, loaders in TASKS.items():
        for classes in (getattr(transformers, loader)._model_mapping for loader in loaders):
            if type(module.config) in classes and classes[type(module.config)] is type(module):
                return task
    return None


def origin_of(module: torch.nn.Module, new_names: Iterable[str] = ()) -> dict[str, object]:
    """`new_names` are those of the weights that the base model's files did not have."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(module, transformers.PreTrainedModel):
        return {}
    head = set(new_names)
    parameters = dict(module.named_parameters())
    if module.get_output_embeddings() is None:  # A language model's head is pretrained.
        body = {id(x) for x in module.base_model.parameters()}
        head |= {name for name, x in parameters.items() if id(x) not in body}
    facts = {
        "base": module.name_or_path,
        "task": getattr(module, TASK_ATTRIBUTE, None) or _task_of(module),
        "head": [name for name in parameters if name in head],
    }
    return {key: value for key, value in facts.items() if value}
