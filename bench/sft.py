"""Fine-tunes a pretrained model with LoRA under TRL's SFTTrainer, with and without Onward.

    python bench/sft.py TEXT_FILE [--model HuggingFaceTB/SmolLM2-135M-Instruct]

Each run is a process of its own, so that its peak of memory is its own. The trainer and PEFT keep
their defaults, which are autocast to bfloat16 and gradient checkpointing. The rows are pieces of
the text, of several lengths.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path
from typing import Any

LOSS_TOLERANCE, LEAST_SPEEDUP = 1e-3, 1.2
WARM_UP_STEPS = 2


def train(args: argparse.Namespace, folder: str) -> dict[str, Any]:
    import datasets
    import peft
    import pyarrow
    import torch
    import transformers
    import trl

    torch.set_num_threads(args.threads or torch.get_num_threads())
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    if args.run == "onward":
        import onward.torch

        warnings.simplefilter("error", onward.Notice)  # Or PyTorch might be racing itself.
        model = onward.torch.Module(model)

    lengths = random.Random(0)
    text, most = args.text.read_text(), 8 * args.length
    pieces = [text[i * most : (i + 1) * most] for i in range(args.steps * args.rows)]
    ids = [x[: lengths.randint(args.length // 2, args.length)] for x in tokenizer(pieces).input_ids]
    rows = datasets.Dataset(pyarrow.table({"input_ids": ids}), fingerprint="rows")
    config = trl.SFTConfig(
        folder,
        per_device_train_batch_size=args.rows,
        max_steps=args.steps,
        learning_rate=args.learning_rate,
        bf16=args.autocast,
        use_cpu=True,
        logging_steps=1,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    clock = time.process_time if args.cpu_time else time.perf_counter
    times: list[float] = []

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            times.append(clock())

    trainer = trl.SFTTrainer(
        model,
        config,
        train_dataset=rows,
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
        callbacks=[Timer()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    times.append(clock())
    trainer.train()
    return {
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "seconds": [end - start for start, end in pairwise(times)],
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
    }


def measure(engine: str) -> dict[str, Any]:
    words = [sys.executable, *sys.argv, "--run", engine]
    output = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout
    result: dict[str, Any] = json.loads(output.splitlines()[-1])
    print(f"{engine}: losses", *(f"{x:.4f}" for x in result["losses"]))
    print(f"{engine}: seconds", *(f"{x:.2f}" for x in result["seconds"]), flush=True)
    return result


def compare() -> bool:
    plain, ours = measure("pytorch"), measure("onward")
    gap = max(abs(b / a - 1) for a, b in zip(plain["losses"], ours["losses"], strict=True))
    ratios = [a / b for a, b in zip(plain["seconds"], ours["seconds"], strict=True)]
    speed = statistics.median(ratios[WARM_UP_STEPS:])
    memory = f"{ours['megabytes']:.0f} MB at the peak, beside {plain['megabytes']:.0f} MB"
    verdicts = {
        f"the losses are within {gap:.3%}": gap <= LOSS_TOLERANCE,
        f"a step is {speed:.2f} times as fast": speed >= LEAST_SPEEDUP,
        memory: ours["megabytes"] <= plain["megabytes"],
    }
    for text, is_met in verdicts.items():
        print(f"{text}: {'met' if is_met else 'NOT met'}")
    return all(verdicts.values())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto", help="of the weights, for from_pretrained")
    parser.add_argument("--autocast", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=256, help="the most tokens in a row")
    parser.add_argument("--steps", type=int, default=6, help=f"more than {WARM_UP_STEPS}")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--run", choices=("pytorch", "onward"), help="one run alone, as JSON")
    args = parser.parse_args()
    if args.run is None:
        return 0 if compare() else 1
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(train(args, folder)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
