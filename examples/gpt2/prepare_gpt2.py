"""Exports a Hugging Face language model and tokenizes a text file, for train_gpt2."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from preparing import Tensors, load_model, make_parser, read_text, save

MOST_HELD_OUT_ROWS = 64


def as_data(rows: torch.Tensor) -> Tensors:
    return {"input_ids": rows, "attention_mask": torch.ones_like(rows), "labels": rows}


def main() -> None:
    parser = make_parser(__doc__, model="distilbert/distilgpt2", length=256)
    parser.add_argument("text", type=Path, help="a UTF-8 file, whose end is held out")
    args = parser.parse_args()

    text, tokenizer = read_text(args.text), AutoTokenizer.from_pretrained(args.model)
    if not 2 <= args.length <= tokenizer.model_max_length:
        parser.error(f"--length must be from 2 to {tokenizer.model_max_length} for this model")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    count = len(tokens) // args.length
    if count < 3:
        sys.exit(f"{args.text} has {len(tokens)} tokens, too few for three rows; lower --length")
    rows = tokens[: count * args.length].reshape(count, args.length)
    held_out = min(max(count // 10, 1), MOST_HELD_OUT_ROWS)
    model = load_model(AutoModelForCausalLM, args)
    save(args.folder, model, train=as_data(rows[:-held_out]), dev=as_data(rows[-held_out:]))


if __name__ == "__main__":
    main()
