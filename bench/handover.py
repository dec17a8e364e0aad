"""Trains the GPT-2 example's folder in Onward, and hands the results to PEFT and to transformers.

PEFT must load the LoRA adapter, and transformers a full fine-tune's weights, and each must then
give the loss that `onward eval` reports. The folder comes from prepare_gpt2.py.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

Tensors = dict[str, torch.Tensor]

TOLERANCE, DEV_ROWS = 1e-3, 2

# A child's peak starts from its parent's, so a small interpreter stands between it and PyTorch.
MEASURE = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
sys.exit(status)"""


def run(args: argparse.Namespace, verb: str, *flags: object) -> list[str]:
    """The lines that Onward prints, and then its peak memory in bytes."""
    words = (args.onward, verb, args.folder / "model.onnx", "--loss", "causal-lm", *flags)
    command = [str(word) for word in (*words, "--device", args.device)]
    done = subprocess.run(
        [sys.executable, "-c", MEASURE, *command], stdout=subprocess.PIPE, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"`{' '.join(command)}` ended with status {done.returncode}")
    return done.stdout.splitlines()


def train(args: argparse.Namespace, *flags: object) -> int:
    """Returns the peak memory."""
    data = ("--data", args.folder / "train.safetensors", "--batch-size", args.batch_size)
    return int(run(args, "train", *data, "--steps", args.steps, *flags)[-1])


def loss_in_onward(args: argparse.Namespace, dev: Path, *flags: object) -> float:
    return float(json.loads(run(args, "eval", "--data", dev, "--json", *flags)[0])["loss"])


def loss_in_pytorch(model: torch.nn.Module, dev: Tensors) -> float:
    with torch.no_grad():
        return float(model.eval()(**dev).loss)


def load_whole(name: str | Path) -> torch.nn.Module:
    model, report = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    if report["missing_keys"]:
        sys.exit(f"{name} lacks {sorted(report['missing_keys'])}")
    return torch.nn.Module.eval(model)


def agree(title: str, theirs: float, ours: float, untrained: float) -> bool:
    """Agreement proves nothing unless training moved the loss by much more than they differ."""
    difference, moved = abs(ours - theirs) / theirs, abs(untrained - ours) / theirs
    is_close, has_moved = difference <= TOLERANCE, moved > 10 * difference
    print(
        f"{title}: {theirs:.6f}, Onward: {ours:.6f}, untrained: {untrained:.6f}; relative "
        f"difference {difference:.1e}, {'within' if is_close else 'NOT within'} {TOLERANCE:.0e}"
        f"{'' if has_moved else ', but training changed too little to tell'}",
        flush=True,
    )
    return is_close and has_moved


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the Hugging Face name or folder that was exported")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--onward", type=Path, default="build/onward", help="the program")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--rank", type=int, default=8)
    args = parser.parse_args()

    dev = {name: x[:DEV_ROWS] for name, x in load_file(args.folder / "dev.safetensors").items()}
    with tempfile.TemporaryDirectory() as scratch:
        dev_file, adapter, tuned = (Path(scratch, x) for x in ("dev.safetensors", "lora", "tuned"))
        save_file(dev, dev_file)
        untrained = loss_in_onward(args, dev_file)

        lora = ("--lora", args.rank, "--lora-alpha", 2 * args.rank, "--lr", 1e-3)
        peak = train(args, *lora, "--out-adapter", adapter)
        tokens = f"{args.batch_size} x {dev['labels'].shape[1]} tokens"
        print(f"LoRA at {tokens}: peak resident memory {peak / 1e9:.3f} GB", flush=True)
        theirs = loss_in_pytorch(PeftModel.from_pretrained(load_whole(args.model), adapter), dev)
        ours = loss_in_onward(args, dev_file, "--weights", adapter)
        adapts = agree("PEFT", theirs, ours, untrained)

        AutoConfig.from_pretrained(args.folder).save_pretrained(tuned)
        train(args, "--lr", 5e-5, "--out", tuned / "model.safetensors")
        theirs = loss_in_pytorch(load_whole(tuned), dev)
        ours = loss_in_onward(args, dev_file, "--weights", tuned)
        tunes = agree("transformers", theirs, ours, untrained)
    return 0 if adapts and tunes else 1


if __name__ == "__main__":
    sys.exit(main())
