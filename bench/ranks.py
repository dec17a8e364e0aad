"""Times two ranks against a lone process, and against torch.distributed.pipelining, in one run.

    python bench/ranks.py distilgpt2 bert

Every process has one thread, so it needs two free cores. Each layout's baseline is a lone process
that takes the same micro-batches. The clock is this process's, and the layouts take turns.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from options import Timing, measure

PEER = [sys.executable, str(Path(__file__).with_name("ranks_peer.py"))]
ROWS = 16
RATES = "--tflops 0.21 --memory-speed 25 --link-speed 3"
PIPELINE = ["--pipeline", "2", "--micro-batches", "8"]
LAYOUTS = {  # name: (ranks, flags, baseline)
    "lone, 2 parts": (1, ["--micro-batches", "2"], "lone, 2 parts"),
    "data parallel": (2, [], "lone, 2 parts"),
    "ZeRO 2": (2, ["--zero", "2"], "lone, 2 parts"),
    "lone, 8 parts": (1, ["--micro-batches", "8"], "lone, 8 parts"),
    "zero-bubble": (2, PIPELINE, "lone, 8 parts"),
    "1f1b": (2, [*PIPELINE, "--pipeline-schedule", "1f1b"], "lone, 8 parts"),
    "torch 1f1b": (2, [], "lone, 8 parts"),
}


def launcher(ranks: int) -> list[str]:
    root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    return ["mpirun", *root, "--oversubscribe", "--bind-to", "none", "-n", "2"] * (ranks > 1)


def command(name: str, folder: Path, args: argparse.Namespace) -> list[str]:
    ranks, flags, _ = LAYOUTS[name]
    if name.startswith("torch"):
        return [*launcher(ranks), *PEER, "train", str(folder), str(args.steps)]
    return [
        *(*launcher(ranks), args.onward, "train", *job(folder), *flags, "--threads", "1"),
        *("--batch-size", str(ROWS), "--steps", str(args.steps), "--log", "-"),
        *("--lr", "2e-5", "--clip-norm", "1"),
    ]


def job(folder: Path) -> list[str]:
    return [str(folder / "model.onnx"), "--data", str(folder / "data.safetensors")]


def foreseen_s(folder: Path, flags: list[str], args: argparse.Namespace) -> float:
    rates = [*shlex.split(args.rates), "--device", "cpu"]
    line = [args.onward, "schedule", *job(folder), *flags, *rates, "--json"]
    return float(
        json.loads(subprocess.run(line, capture_output=True, check=True).stdout)["seconds"]
    )


def compare(folder: Path, args: argparse.Namespace) -> None:
    names = [name for name in LAYOUTS if name not in args.without]
    timings = {name: Timing() for name in names}
    for _ in range(args.rounds):
        for name, timing in timings.items():
            measure(command(name, folder, args), timing)
    print(
        f"{folder.name:14} {'step s':>7} {'speed':>6} {'peak MB':>8} {'memory':>7} {'foreseen':>9}"
    )
    for name, timing in timings.items():
        _, flags, baseline = LAYOUTS[name]
        step, lone = statistics.median(timing.steps_s), timings[baseline]
        speed, memory = statistics.median(lone.steps_s) / step, timing.peak_mb / lone.peak_mb
        row = f"{name:14} {step:7.3f} {speed:6.2f} {timing.peak_mb:8.0f} {memory:7.2f}"
        if "--pipeline" in flags:
            row += f" {foreseen_s(folder, flags, args):9.3f}"
        print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", choices=["distilgpt2", "bert"])
    parser.add_argument("--onward", default="build/onward")
    parser.add_argument("--steps", type=int, default=3, help="in each run; at least 2")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--without", nargs="*", default=[], help="layouts to leave out")
    parser.add_argument("--rates", default=RATES, help="of one core, for `onward schedule`")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "onward-ranks"))
    args = parser.parse_args()
    for model in args.models:
        folder = args.cache / model
        if not (folder / "data.safetensors").exists():
            subprocess.run([*PEER, "prepare", str(folder), str(ROWS)], check=True)
        compare(folder, args)


if __name__ == "__main__":
    main()
