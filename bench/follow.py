"""Trains an example's folder in PyTorch and in Onward, on the same batches, and compares losses.

The folder comes from prepare_gpt2.py or prepare_bert.py with --no-dropout. The model that Onward
saves must also give, in ONNX Runtime, the loss that `onward eval` reports.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx
import onnxruntime
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

Tensors = dict[str, torch.Tensor]

WEIGHT_DECAY, CLIP_NORM, DEV_ROWS = 0.01, 1.0, 8
TRAINING_TOLERANCE, SAVED_TOLERANCE = 1e-3, 1e-4


def first_rows(path: Path, count: int) -> Tensors:
    """Leaves out the columns that are padding in all of these rows."""
    data = {name: rows[:count] for name, rows in load_file(path).items()}
    length = int(data["attention_mask"].sum(dim=1).max())
    return {name: (x[:, :length] if x.dim() == 2 else x).contiguous() for name, x in data.items()}


def is_causal(data: Tensors) -> bool:
    return data["labels"].dim() == 2


def load_in_pytorch(folder: Path, causal: bool) -> torch.nn.Module:
    """Takes the weights from the export, because a new head's are random."""
    kind = AutoModelForCausalLM if causal else AutoModelForSequenceClassification
    model = kind.from_config(AutoConfig.from_pretrained(folder)).train()
    if any(isinstance(x, torch.nn.Dropout) and x.p > 0 for x in model.modules()):
        sys.exit(f"{folder} has dropout, whose masks would differ; prepare it with --no-dropout")
    exported = {x.name: x for x in onnx.load(folder / "model.onnx").graph.initializer}
    for name, weight in model.named_parameters():
        weight.data = torch.tensor(onnx.numpy_helper.to_array(exported[name]))
    return model


def train_module(
    model: torch.nn.Module,
    loss_of: Callable[[Tensors], torch.Tensor],
    data: Tensors,
    args: argparse.Namespace,
) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, weight_decay=WEIGHT_DECAY)
    losses = []
    for batch in zip(*(rows.split(args.batch_size) for rows in data.values()), strict=True):
        loss = loss_of(dict(zip(data, batch, strict=True)))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def training_flags(args: argparse.Namespace) -> list[object]:
    """Those that make Onward do what train_module does."""
    return [
        *("--log", "-", "--no-shuffle", "--batch-size", args.batch_size, "--lr", args.lr),
        *("--weight-decay", WEIGHT_DECAY, "--clip-norm", CLIP_NORM),
    ]


def logged_losses(program: Path, words: list[object], data: Tensors, file: Path) -> list[float]:
    save_file(data, file)
    command = [str(word) for word in (program, *words, "--data", file)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"`{' '.join(command)}` ended with status {done.returncode}")
    # A loss that is not finite is logged as null.
    losses = (json.loads(line)["loss"] for line in done.stdout.splitlines())
    return [float("nan") if x is None else x for x in losses]


def loss_in_onnxruntime(model: Path, data: Tensors) -> float:
    onnxruntime.set_default_logger_severity(3)  # Errors only.
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    inputs = {x.name: data[x.name].numpy() for x in session.get_inputs()}
    logits, labels = torch.tensor(session.run(["logits"], inputs)[0]), data["labels"]
    if is_causal(data):
        logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, labels).item()


def agree(title: str, theirs: list[float], ours: list[float], tolerance: float) -> bool:
    differences = [abs(b - a) / abs(a) for a, b in zip(theirs, ours, strict=True)]
    print(f"\n{title:>14}  {'Onward':>10}  relative difference")
    for a, b, difference in zip(theirs, ours, differences, strict=True):
        print(f"{a:14.6f}  {b:10.6f}  {difference:.1e}")
    largest = torch.tensor(differences).max().item()  # Unlike Python's max, it keeps a NaN.
    verdict = "within" if largest <= tolerance else "NOT within"
    print(f"largest: {largest:.1e}, {verdict} {tolerance:.0e}", flush=True)
    return largest <= tolerance


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--onward", type=Path, default="build/onward", help="the program")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--lr", type=float, default=2e-5)
    args = parser.parse_args()

    train = first_rows(args.folder / "train.safetensors", args.steps * args.batch_size)
    dev = first_rows(args.folder / "dev.safetensors", DEV_ROWS)
    if len(train["labels"]) < args.steps * args.batch_size:
        parser.error(f"{args.folder} has too few rows for {args.steps} steps")
    with tempfile.TemporaryDirectory() as scratch:
        tuned, file = Path(scratch, "tuned.onnx"), Path(scratch, "data.safetensors")
        loss = ["--loss", "causal-lm" if is_causal(train) else "cross-entropy"]
        training = [
            "train",
            args.folder / "model.onnx",
            "--out",
            tuned,
            *loss,
            *training_flags(args),
        ]
        model = load_in_pytorch(args.folder, is_causal(train))
        theirs = train_module(model, lambda batch: model(**batch).loss, train, args)
        ours = logged_losses(args.onward, training, train, file)
        follows = agree("PyTorch", theirs, ours, TRAINING_TOLERANCE)
        ours = logged_losses(args.onward, ["eval", tuned, "--json", *loss], dev, file)
        is_saved = agree("ONNX Runtime", [loss_in_onnxruntime(tuned, dev)], ours, SAVED_TOLERANCE)
    return 0 if follows and is_saved else 1


if __name__ == "__main__":
    sys.exit(main())
