"""What the GPT-2 and BERT examples share: a Hugging Face model and its data, saved in a folder."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

import onward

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
    for name, value in config.to_dict().items():
        if args.no_dropout and ("dropout" in name or "pdrop" in name) and isinstance(value, float):
            setattr(config, name, 0.0)
    torch.manual_seed(0)  # A new head starts from random weights.
    return kind.from_pretrained(args.model, config=config, dtype=torch.float32)


def save(folder: Path, model: torch.nn.Module, train: Tensors, dev: Tensors) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model.config.save_pretrained(folder)
    # Without labels the file returns logits, and serves for inference too. Onward adds the loss.
    inputs = {name: rows[:2] for name, rows in train.items() if name != "labels"}
    onward.export(model, inputs, folder / "model.onnx")
    for name, data in {"train": train, "dev": dev}.items():
        save_file({key: rows.clone() for key, rows in data.items()}, folder / f"{name}.safetensors")
    print(f"{folder}: {len(train['labels'])} rows to train on, {len(dev['labels'])} to judge by")
