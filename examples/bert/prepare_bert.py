"""Exports a Hugging Face encoder with a new classifier and tokenizes GLUE files, for train_bert."""

import random
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from preparing import Tensors, load_model, make_parser, positive, read_text, save

LAYOUTS = {  # The label's column, then the texts'.
    "SST-2": ("label", "sentence"),
    "MRPC": ("Quality", "#1 String", "#2 String"),
}


class Example(NamedTuple):
    label: str
    texts: list[str]


def read_glue(path: Path) -> list[Example]:
    """GLUE's files have no quoting: a quote is text, and only a tab or a newline ends a field."""
    header, *lines = (line.split("\t") for line in read_text(path).split("\n"))
    layout = next((names for names in LAYOUTS.values() if set(names) <= set(header)), None)
    if layout is None:
        sys.exit(f"{path} must begin with the tab-separated column names of one of {LAYOUTS}")
    examples = []
    for number, fields in enumerate(lines, start=2):
        if not "".join(fields).strip():
            continue
        if len(fields) != len(header):
            sys.exit(f"{path}, line {number}: {len(fields)} fields, not the header's {len(header)}")
        label, *texts = (fields[header.index(name)].strip() for name in layout)
        examples.append(Example(label, texts))
    if not examples:
        sys.exit(f"{path} has no rows")
    return examples


def main() -> None:
    parser = make_parser(__doc__, model="google-bert/bert-base-uncased", length=128)
    parser.add_argument("train", type=Path, help="the task's train.tsv")
    parser.add_argument("dev", type=Path, help="the task's dev.tsv")
    parser.add_argument("--rows", type=positive, help="train on a random sample of this many")
    args = parser.parse_args()

    train, dev = read_glue(args.train), read_glue(args.dev)
    classes = sorted({example.label for example in train + dev})
    if len(classes) < 2:
        sys.exit(f"every row has the label {classes[0]!r}, so there is nothing to learn")
    train = random.Random(0).sample(train, min(args.rows or len(train), len(train)))
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")

    def as_data(examples: list[Example]) -> Tensors:
        columns = map(list, zip(*(example.texts for example in examples), strict=True))
        length = min(args.length, tokenizer.model_max_length)
        tokens = tokenizer(
            *columns, padding=True, truncation=True, max_length=length, return_tensors="pt"
        )
        return {**tokens, "labels": torch.tensor([classes.index(x.label) for x in examples])}

    model = load_model(AutoModelForSequenceClassification, args, id2label=dict(enumerate(classes)))
    save(args.folder, model, train=as_data(train), dev=as_data(dev))


if __name__ == "__main__":
    main()
