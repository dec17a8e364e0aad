"""Times a step of a small Mixtral with several numbers of experts, two of them chosen.

    python bench/experts.py [--experts 2 8 32] [--lora RANK] [--precision bf16]

The clock is the processor time of one thread, and the models take turns, so other work on the
machine hardly matters. It fails if eight experts take more than 1.5 times as long as two.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import onward

EXAMPLES, LENGTH, VOCABULARY = 4, 256, 1000
MOST_RATIO = 1.5


def mixtral(experts: int) -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=896,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=experts,
        num_experts_per_tok=2,
        use_cache=False,
    )
    return transformers.MixtralForCausalLM(config)


def steps_for(experts: int, args: argparse.Namespace) -> dict[str, Callable[[], object]]:
    module, ids = mixtral(experts), torch.randint(VOCABULARY, (EXAMPLES, LENGTH))
    batch = {"input_ids": ids, "labels": ids}
    with tempfile.TemporaryDirectory() as folder:
        path = onward.export(module, {"input_ids": ids[:2, :16]}, Path(folder, "model.onnx"))
        # The update is timed too, so it is the cheapest one, and too small to change the routing.
        trainer = onward.Trainer(
            path,
            loss="causal-lm",
            device="cpu",
            threads=1,
            optimizer="sgd",
            learning_rate=1e-9,
            lora_rank=args.lora,
            precision=args.precision,
        )

    def in_pytorch() -> None:
        module.zero_grad()
        module(**batch).loss.backward()

    steps: dict[str, Callable[[], object]] = {"Onward": lambda: trainer.step(batch)}
    return steps if args.lora or args.precision != "fp32" else steps | {"PyTorch": in_pytorch}


def seconds_of(step: Callable[[], object]) -> float:
    begin = time.process_time()
    step()
    return time.process_time() - begin


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--experts", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--lora", type=int, default=0, metavar="RANK")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    torch.set_num_threads(1)

    steps = {
        (engine, experts): step
        for experts in args.experts
        for engine, step in steps_for(experts, args).items()
    }
    rounds = [
        {key: seconds_of(step) for key, step in steps.items()} for _ in range(args.rounds + 1)
    ]
    # The first round compiles, and touches memory for the first time.
    medians = {key: statistics.median(each[key] for each in rounds[1:]) for key in steps}
    print(f"{'':8} {'experts':>7} {'step s':>8} {'ratio':>6}")
    for (engine, experts), median in sorted(medians.items()):
        ratio = median / medians[engine, args.experts[0]]
        print(f"{engine:8} {experts:7} {median:8.4f} {ratio:6.2f}")
    if {2, 8} <= set(args.experts) and medians["Onward", 8] > MOST_RATIO * medians["Onward", 2]:
        sys.exit(f"eight experts take more than {MOST_RATIO} times as long as two")


if __name__ == "__main__":
    main()
