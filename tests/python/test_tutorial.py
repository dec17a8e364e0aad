"""Runs docs/tutorial.md as it is written. A tiny model in a folder has the hub's model's name."""

import re
import subprocess
import sys
from pathlib import Path

import torch
import transformers

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "wonderful", "dreadful", "film", "."]
# In the checkout, the package does not hold the program that runs the other verbs.
COMMAND = f"""onward() {{
    if [[ $1 == data ]]; then {sys.executable!r} -m onward "$@"
    else "$(dirname "$ONWARD_LIBRARY")/onward" "$@"; fi
}}
"""


def make_model(folder):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "dim": 128, "hidden_dim": 32, "n_heads": 2, "n_layers": 1}
    config = transformers.DistilBertConfig(**sizes, initializer_range=0.1)
    transformers.DistilBertModel(config).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    transformers.DistilBertTokenizer(vocab=vocabulary).save_pretrained(folder)


def test_the_tutorial_serves_what_it_has_learnt(tmp_path, monkeypatch, capsys):
    blocks = re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (_, sample), *steps = blocks
    monkeypatch.chdir(tmp_path)
    make_model(re.search(r'name = "(.*)"', steps[0][1])[1])
    rows = ["A wonderful film.,positive\n", "A dreadful film.,negative\n"]
    Path("reviews.csv").write_text(sample + "".join(rows) * 1000)

    for language, code in steps:
        if language == "sh":
            subprocess.run(["bash", "-e", "-c", COMMAND + code], check=True)
        else:
            exec(code, {})
    assert capsys.readouterr().out.endswith("positive negative\n[1, 0]\n")
