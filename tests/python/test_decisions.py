"""Checks that raise, LayerDrop and SpecAugment, which decide in Python what a file must hold."""

import itertools

import numpy as np
import pytest
from modules import nn, torch

import onward

transformers = pytest.importorskip("transformers")
onnxruntime = pytest.importorskip("onnxruntime")
spec_augment = pytest.importorskip("onward._torch.spec_augment")


class Strict(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def forward(self, x, scale):
        if x.max() > 10:
            raise ValueError(f"{x.max()} is too large")
        if not (scale > 0).all():
            raise ValueError
        return (self.layer(x) * scale).mean()


def test_a_batch_for_which_the_module_raises_is_refused(tmp_path):
    good = {"x": torch.ones(4, 2), "scale": torch.ones(4, 1)}
    path = onward.export(Strict(), good, tmp_path / "m.onnx")
    trainer, session = onward.Trainer(path), onnxruntime.InferenceSession(path)
    trainer.step(good)
    onward.Trainer(path, micro_batches=2).step(good)
    for name, value, line in [("x", 11, "x.max"), ("scale", -1, "scale > 0")]:
        bad = good | {name: good[name] * value}
        with pytest.raises(onward.Error, match=line):
            trainer.step(bad)
        with pytest.raises(Exception, match="Gather"):
            session.run(None, {k: x.numpy() for k, x in bad.items()})


def test_each_layer_is_dropped_at_its_rate(tmp_path):
    torch.manual_seed(0)
    settings = {"conv_dim": [4], "conv_kernel": [4], "conv_stride": [4], "hidden_size": 8}
    settings |= {"num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 8}
    settings |= {"num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 1}
    config = transformers.Wav2Vec2Config(**settings, layerdrop=0.3, mask_feature_prob=0.3)
    config.mask_feature_length = 2
    module = transformers.Wav2Vec2ForSequenceClassification(config)
    batch = {"input_values": torch.randn(2, 200), "labels": torch.arange(2)}
    path = onward.export(module, batch, tmp_path / "m.onnx")
    trainer = onward.Trainer(path, optimizer="sgd", learning_rate=0.1, weight_decay=0, threads=1)
    names = [f"wav2vec2.encoder.layers.{i}.final_layer_norm.bias" for i in range(2)]
    states = []
    for _ in range(300):
        trainer.step(batch | {"labels": torch.randint(2, (2,))})
        weights = trainer.state_dict()
        states.append([weights[name] for name in names])
    skips = np.array([np.equal(a, b).all(1) for a, b in itertools.pairwise(states)])
    assert [*skips.mean(0), skips.all(1).mean()] == pytest.approx([0.3, 0.3, 0.09], abs=0.08)
    name = "wav2vec2.masked_spec_embed"
    assert (weights[name] != module.state_dict()[name].numpy()).any()


@pytest.mark.parametrize(("rate", "span", "least"), [(0.3, 4, 0), (0.05, 5, 2), (0.9, 7, 6)])
def test_each_place_is_masked_as_often_as_in_transformers(rate, span, least):
    from transformers.models.wav2vec2.modeling_wav2vec2 import _compute_mask_indices

    torch.manual_seed(0)
    np.random.seed(0)
    mask = torch.arange(30) < torch.tensor([[30], [17], [7], [3]])
    ours, theirs = (
        np.mean([np.asarray(draw((4, 30), rate, span, mask, least)) for _ in range(2000)], 0)
        for draw in (spec_augment.masked_spans, _compute_mask_indices)
    )
    assert ours == pytest.approx(theirs, abs=0.06)
