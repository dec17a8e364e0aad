"""Exports pretrained models afresh, and trains each in PyTorch and in Onward on the same batches.

The losses must agree within 0.1%. The data is noise, and dropout is off, since its masks would
differ. It needs timm and transformers, and downloads the models from the Hugging Face Hub.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
import transformers
from follow import TRAINING_TOLERANCE, Tensors, agree, logged_losses, train_module, training_flags


class WithLoss(torch.nn.Module):
    """Takes the data's tensors in order, and returns the loss."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor
        if isinstance(self.model, transformers.PreTrainedModel):
            loss = self.model(**dict(zip(self.names, tensors, strict=True))).loss
        else:
            loss = torch.nn.functional.cross_entropy(self.model(tensors[0]), tensors[1])
        return loss


@dataclass
class Recipe:
    load: Callable[[str], torch.nn.Module]
    data: Callable[[int], Tensors]  # Of so many examples.


def images(side: int) -> Callable[[int], Tensors]:
    return lambda n: {"pixel_values": torch.randn(n, 3, side, side), "labels": tokens(n)}


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(2, 1000, shape)


RECIPES = {
    "timm/resnet18.a1_in1k": Recipe(
        lambda name: timm.create_model(f"hf_hub:{name}", pretrained=True), images(128)
    ),
    "google/vit-base-patch16-224": Recipe(
        transformers.AutoModelForImageClassification.from_pretrained, images(224)
    ),
    "google-t5/t5-small": Recipe(
        lambda name: transformers.AutoModelForSeq2SeqLM.from_pretrained(
            name, dropout_rate=0.0, use_cache=False, attn_implementation="eager"
        ),
        lambda n: {
            "input_ids": tokens(n, 16),
            "attention_mask": (torch.arange(16) < torch.randint(8, 17, (n, 1))).long(),
            "labels": tokens(n, 8),
        },
    ),
    "openai/whisper-tiny": Recipe(
        lambda name: transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, use_cache=False),
        lambda n: {
            "input_features": torch.randn(n, 80, 3000),
            # Without a mask it looks for packed sequences, which TorchScript cannot export.
            "decoder_attention_mask": torch.ones(n, 8, dtype=torch.long),
            "labels": tokens(n, 8),
        },
    ),
}


def export(module: WithLoss, data: Tensors, path: Path, dynamo: bool) -> None:
    example = tuple(rows[:2] for rows in data.values())
    names = {"input_names": list(data), "output_names": ["loss"]}
    if dynamo:
        shapes = (tuple({0: "batch"} for _ in data),)
        torch.onnx.export(module, example, path, optimize=False, dynamic_shapes=shapes, **names)
    else:
        torch.onnx.export(
            module,
            example,
            path,
            dynamo=False,
            do_constant_folding=False,
            training=torch.onnx.TrainingMode.TRAINING,
            dynamic_axes={name: {0: "batch"} for name in data},
            **names,
        )


def follows(name: str, args: argparse.Namespace) -> bool:
    torch.manual_seed(0)
    data = RECIPES[name].data(args.steps * args.batch_size)
    module = WithLoss(RECIPES[name].load(name), list(data)).train()
    # No file records requires_grad.
    frozen = [f"--freeze={key}" for key, x in module.named_parameters() if not x.requires_grad]
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model.onnx")
        export(module, data, model, args.dynamo)
        words = ["train", model, *frozen, *training_flags(args)]
        words += ["--threads", torch.get_num_threads()]
        ours = logged_losses(args.onward, words, data, Path(scratch, "data.safetensors"))
    theirs = train_module(module, lambda batch: module(*batch.values()), data, args)
    print(f"\n{name}", end="")
    return agree("PyTorch", theirs, ours, TRAINING_TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(RECIPES)}; by default all")
    parser.add_argument("--onward", type=Path, default="build/onward", help="the program")
    parser.add_argument(
        "--dynamo", action="store_true", help="that exporter, which stops batch norms"
    )
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--lr", type=float, default=2e-5)
    args = parser.parse_args()
    if unknown := set(args.models) - set(RECIPES):
        parser.error(f"there is no recipe for {', '.join(unknown)}")
    failures = [name for name in args.models or RECIPES if not follows(name, args)]
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
