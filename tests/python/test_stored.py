"""Checkpoints that were stored before a change to the exporter or the loader still resume.

Never make the folders in stored/ again. Each is the state after `STEPS` steps on the case's batch,
and next.json has the loss that the same library then gave.
"""

import json
from pathlib import Path

import pytest
from modules import Tagger, small_convnet, tagged, torch

import onward

transformers = pytest.importorskip("transformers")
STORED = Path(__file__).with_name("stored")
STEPS = 2


def classifier():
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "vocab_size": 11}
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(**sizes, **rates, num_attention_heads=2, initializer_range=0.5)
    return transformers.BertForSequenceClassification(config)


def case(name):
    """The model, its batch and the options. The classifier's are the changelog's step."""
    images = torch.randn(4, 2, 5, 5, generator=torch.manual_seed(0))
    labels = torch.arange(4) % 2
    if name == "tagger":
        return Tagger(), tagged(3, 5), {}
    if name == "convnet":
        return small_convnet(), {"input": images, "labels": labels}, {"loss": "cross-entropy"}
    if name == "classifier":
        options = {"lora_rank": 1, "lora_targets": "*", "freeze": "classifier.bias"}
        return classifier(), {"input_ids": tagged(4, 5)["ids"], "labels": labels}, options
    return STORED / "default/model.onnx", {"x": images[:, 0, 0]}, {}


@pytest.mark.parametrize("name", ["tagger", "convnet", "classifier", "default"])
def test_it_goes_on_as_it_would_have(name):
    model, batch, options = case(name)
    trainer = onward.Trainer(model, learning_rate=0.1, threads=1, **options)
    trainer.evaluate(batch)  # This exports a module.
    trainer.load_checkpoint(STORED / name)
    step = trainer.step(batch)
    expected = json.loads((STORED / name / "next.json").read_text())
    assert (step.step, step.loss) == (STEPS + 1, pytest.approx(expected, rel=1e-4))
