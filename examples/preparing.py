"""What the GPT-2 and BERT examples share: a Hugging Face model and its data, saved in a folder."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

Tensors = dict[str, torch.Tensor]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser(description: str, model: str, length: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="receives the model and the tokens")
    parser.add_argument("--model", default=model, help="a name or folder (default: %(default)s)")
    parser.add_argument(
        "--length", type=positive, default=length, help="tokens in a row (default: %(default)s)"
    )
    parser.add_argument("--no-dropout", action="store_true", help="set every dropout rate to 0")
    return parser


def read_text(path: Path) -> str:
    """Drops a byte-order mark, and reads any line end as a newline."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text (see byte {error.start}); unpack or convert it")


def load_model(kind: type[Any], args: argparse.Namespace, **settings: object) -> torch.nn.Module:
    config = AutoConfig.from_pretrained(args.model, **settings)
    config.use_cache = False
    for name, value in config.to_dict().items():
        if args.no_dropout and ("dropout" in name or "pdrop" in name) and isinstance(value, float):
            setattr(config, name, 0.0)
    torch.manual_seed(0)  # A new head starts from random weights.
    # The exporter loses the dropout inside sdpa, and keeps that of eager attention.
    return kind.from_pretrained(
        args.model, config=config, attn_implementation="eager", dtype=torch.float32
    )


def export(model: torch.nn.Module, inputs: Tensors, path: Path) -> None:
    """The file returns logits, so it serves for inference too. Onward attaches the loss."""
    axes = {name: {0: "batch", 1: "sequence"} for name in inputs}
    axes["logits"] = dict(enumerate(("batch", "sequence")[: model(**inputs).logits.dim() - 1]))
    # A wrapping module would put its own name before each weight's.
    by_keyword = model.forward
    model.forward = lambda *tensors: by_keyword(**dict(zip(inputs, tensors, strict=True))).logits
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        torch.onnx.export(
            model.train(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["logits"],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
            training=torch.onnx.TrainingMode.TRAINING,  # Keeps dropout, and equal weights apart.
            do_constant_folding=False,  # Keeps the weights' names and ties.
        )


def save(folder: Path, model: torch.nn.Module, train: Tensors, dev: Tensors) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model.config.save_pretrained(folder)
    inputs = {name: rows[:2] for name, rows in train.items() if name != "labels"}
    export(model, inputs, folder / "model.onnx")
    for name, data in {"train": train, "dev": dev}.items():
        save_file({key: rows.clone() for key, rows in data.items()}, folder / f"{name}.safetensors")
    print(f"{folder}: {len(train['labels'])} rows to train on, {len(dev['labels'])} to judge by")
