"""Measures what training from Python costs and gains, on a Hugging Face language model.

    python bench/from_python.py distilbert/distilgpt2 --onward build/onward

One PyTorch loop runs on the model as it is and inside onward.torch.Module: with dropout off to
compare losses, and with it on to compare times. Then onward.Trainer takes the steps that
`onward train` takes. The runs that are compared take turns, so that a drift touches both alike.
"""

import argparse
import copy
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import onward
import onward.torch

Batch = dict[str, torch.Tensor]

LOSS_TOLERANCE, LEAST_SPEEDUP, MOST_OVERHEAD = 1e-3, 1.2, 0.02
WARM_UP_STEPS = 2


def loop(model: torch.nn.Module, batches: Sequence[Batch]) -> Iterator[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    model.train()
    for batch in batches:
        outputs = model(**batch)
        outputs.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield outputs.loss.item()


def both_loops(model: torch.nn.Module, batches: Sequence[Batch]) -> list[Iterator[float]]:
    plain, inside = copy.deepcopy(model), onward.torch.Module(copy.deepcopy(model))
    return [loop(plain, batches), loop(inside, batches)]


def verdict(text: str, is_met: bool) -> bool:
    print(f"{text}: {'met' if is_met else 'NOT met'}", flush=True)
    return is_met


def compare_losses(args: argparse.Namespace, batches: Sequence[Batch]) -> bool:
    config = AutoConfig.from_pretrained(args.model).to_dict()
    rates = {k: 0.0 for k, x in config.items() if "drop" in k and isinstance(x, float)}
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, **rates)
    losses = torch.tensor(list(zip(*both_loops(model, batches), strict=True)), dtype=torch.float64)
    largest = (losses[:, 1] / losses[:, 0] - 1).abs().max().item()
    course = f"PyTorch's loss goes from {losses[0, 0]:.4f} to {losses[-1, 0]:.4f}"
    return verdict(f"{course}, and Module's is within {largest:.1e}", largest <= LOSS_TOLERANCE)


def compare_loops(args: argparse.Namespace, batches: Sequence[Batch]) -> bool:
    clock: Callable[[], float] = time.process_time if args.cpu_time else time.perf_counter
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    loops = both_loops(model, batches)
    times: list[list[float]] = [[], []]
    for _ in batches:
        for steps, seconds in zip(loops, times, strict=True):
            start = clock()
            next(steps)
            seconds.append(clock() - start)
    plain, inside = (statistics.median(seconds[WARM_UP_STEPS:]) for seconds in times)
    print(f"the first step: PyTorch {times[0][0]:.1f} s, Module {times[1][0]:.1f} s")
    text = f"a step: PyTorch {plain:.3f} s, Module {inside:.3f} s, a speed of {plain / inside:.2f}"
    return verdict(text, plain / inside >= LEAST_SPEEDUP)


def command_steps(args: argparse.Namespace, folder: Path) -> list[float]:
    words = [args.onward, "train", folder / "model.onnx", "--data", folder / "data.npz"]
    words += ["--loss", "causal-lm", "--batch-size", args.rows, "--no-shuffle", "--log", "-"]
    words += ["--device", "cpu", "--threads", args.threads]
    with subprocess.Popen([str(word) for word in words], stdout=subprocess.PIPE) as child:
        ends = [time.perf_counter() for line in child.stdout or () if "loss" in json.loads(line)]
    if child.returncode != 0:
        sys.exit(f"{args.onward} ended with status {child.returncode}")
    return [end - start for start, end in pairwise(ends)]


def compare_with_command(args: argparse.Namespace, batches: Sequence[Batch]) -> bool:
    theirs, ours, outside = [], [], []
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as scratch:
        path = onward.export(args.model, Path(scratch, "model.onnx"), task="text-generation")
        data = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        np.savez(Path(scratch, "data.npz"), **data)
        for _ in range(args.rounds):
            theirs += command_steps(args, Path(scratch))
            ends.clear()
            with onward.Trainer(path, loss="causal-lm", device="cpu", threads=args.threads) as run:
                steps = run.fit(batches, on_step=lambda _: ends.append(time.perf_counter()))
            times = [end - start for start, end in pairwise(ends)]
            ours += times
            outside += [whole - step.seconds for whole, step in zip(times, steps[1:], strict=True)]
    command, trainer, python = map(statistics.median, (theirs, ours, outside))
    print(f"of a Trainer's step, {python * 1e6:.0f} us ({python / trainer:.3%}) are Python's")
    text = f"a step: command {command:.4f} s, Trainer {trainer:.4f} s, {trainer / command - 1:+.1%}"
    return verdict(text, trainer / command - 1 < MOST_OVERHEAD)


PARTS = {"losses": compare_losses, "module": compare_loops, "trainer": compare_with_command}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--onward", default="onward", help="the program")
    parser.add_argument("--only", choices=PARTS, action="append", help="measure this part")
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--steps", type=int, default=7, help=f"more than {WARM_UP_STEPS}")
    parser.add_argument("--rounds", type=int, default=2, help="of the command and the Trainer")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--cpu-time", action="store_true", help="for the loops, on a busy machine")
    args = parser.parse_args()

    warnings.simplefilter("error", onward.Notice)  # Or PyTorch might be racing itself.
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    tokens = torch.randint(1000, (args.steps, args.rows, args.length))
    batches = [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x} for x in tokens]
    results = [PARTS[part](args, batches) for part in args.only or PARTS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
