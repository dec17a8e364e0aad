"""Times `onward train` under several sets of flags, each as a ratio to the first.

    python bench/options.py MODEL DATA --common="--batch-size 4" -- "" --recompute

The clock is this process's. With --rounds the sets take turns, so that a drift in the machine's
speed touches all of them alike.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from itertools import pairwise


@dataclass
class Timing:
    steps_s: list[float] = field(default_factory=list)
    peak_mb: float = 0


def measure(command: list[str], timing: Timing) -> None:
    """Leaves out the first step, which compiles and touches memory for the first time."""
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert child.stdout is not None
    ends = [time.perf_counter() for _ in child.stdout]
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"failed: {shlex.join(command)}")
    timing.steps_s += [end - begin for begin, end in pairwise(ends)]
    timing.peak_mb = max(timing.peak_mb, usage.ru_maxrss / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("variants", nargs="+", help="a set of flags, as one word")
    parser.add_argument("--common", default="", help="flags for every run")
    parser.add_argument("--onward", default="build/onward")
    parser.add_argument("--steps", type=int, default=4, help="in each run; at least 2")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()

    base = [args.onward, "train", args.model, "--data", args.data, "--log", "-"]
    base += ["--steps", str(args.steps), *shlex.split(args.common)]
    timings = {variant: Timing() for variant in args.variants}
    for _ in range(args.rounds):
        for variant, timing in timings.items():
            measure([*base, *shlex.split(variant)], timing)

    first = statistics.median(timings[args.variants[0]].steps_s)
    print(f"{'step s':>8} {'ratio':>6} {'peak MB':>8}  flags")
    for variant, timing in timings.items():
        step = statistics.median(timing.steps_s)
        print(f"{step:8.4f} {step / first:6.2f} {timing.peak_mb:8.0f}  {variant}")


if __name__ == "__main__":
    main()
