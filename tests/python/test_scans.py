"""CTC, Mamba and linear attention, at other lengths than the example's."""

import copy

import pytest
from modules import nn, torch

import onward

onnxruntime = pytest.importorskip("onnxruntime")
RATE = 2.0**20  # So large that a step of SGD gives the gradient back with all its digits.


def assert_same_gradients(module, path, batch):
    twin = copy.deepcopy(module).train()
    loss = twin(**batch)["loss"]
    loss.backward()
    with onward.Trainer(path, optimizer="sgd", learning_rate=RATE, threads=1) as trainer:
        assert trainer.step(batch).loss == pytest.approx(loss.item(), rel=1e-4)
        after = trainer.state_dict()
    trained = {name: x for name, x in twin.named_parameters() if x.grad is not None}
    floor = 1e-6 * max(x.grad.norm() for x in trained.values())
    for name, x in trained.items():
        ours = (x.detach() - torch.as_tensor(after[name])) / RATE
        assert (ours - x.grad).norm() <= 1e-3 * x.grad.norm() + floor, name
    arrays = {name: x.numpy() for name, x in batch.items()}
    (served,) = onnxruntime.InferenceSession(path).run(["loss"], arrays)
    assert served == pytest.approx(twin.eval()(**batch)["loss"].item(), rel=1e-4)


class Transcriber(nn.Module):
    """Without a softmax, which would hide a part of PyTorch's gradient."""

    def __init__(self, form, **settings):
        super().__init__()
        self.layer, self.form, self.loss = nn.Linear(3, 6), form, nn.CTCLoss(**settings)

    def forward(self, x, frames, labels):
        mask = labels >= 0
        lengths = mask.sum(-1)
        targets = labels if self.form == "padded" else labels.masked_select(mask)
        lengths = lengths + 0 if self.form == "joined" else lengths
        losses = self.loss(self.layer(x).transpose(0, 1) - 2, targets, frames, lengths)
        return {"loss": losses @ x[:, 0, 0].abs() if losses.dim() else losses}


def spoken(frames, lengths):
    labels = torch.randint(1, 4, (len(frames), max(lengths)))
    labels[torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]] = -100
    x = torch.randn(len(frames), max(frames), 3)
    return {"x": x, "frames": torch.tensor(frames), "labels": labels}


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("padded", {}),
        ("selected", {"reduction": "sum", "blank": 5, "zero_infinity": True}),
        ("joined", {"reduction": "none", "zero_infinity": True}),
    ],
)
def test_ctc_has_pytorchs_gradient_at_any_size(form, settings, tmp_path):
    torch.manual_seed(0)
    module = Transcriber(form, **settings)
    path = onward.export(module, spoken([12, 9], [3, 4]), tmp_path / "m.onnx")
    assert_same_gradients(module, path, spoken([40, 17, 3, 1], [9, 0, 2, 1]))
    pathless = spoken([5, 2, 4], [7, 3, 2])
    if settings.get("zero_infinity"):
        assert_same_gradients(module, path, pathless)
    else:
        session = onnxruntime.InferenceSession(path)
        assert session.run(None, {k: x.numpy() for k, x in pathless.items()}) == [torch.inf]
    with pytest.raises(onward.Error):
        onward.Trainer(path).step(spoken([5, 4], [2, 2]) | {"frames": torch.tensor([6, 4])})


def test_ctc_takes_more_frames_than_a_loop_may_have_copies(tmp_path):
    torch.manual_seed(0)
    module = Transcriber("padded")
    path = onward.export(module, spoken([12, 9], [3, 4]), tmp_path / "m.onnx")
    batch = spoken([9000], [2])
    expected = module(**batch)["loss"].item()
    assert onward.Trainer(path, threads=1).step(batch).loss == pytest.approx(expected, rel=1e-3)


SMALL = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 1, "initializer_range": 0.3}
DELTA = {"layer_types": ["linear_attention"], "intermediate_size": 16, "pad_token_id": 0}
MIXERS = {
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 4, "head_dim": 8, "n_groups": 2, "chunk_size": 8},
    "rwkv": {"num_hidden_layers": 2, "rescale_every": 0},
    "qwen3_next": DELTA
    | {"linear_key_head_dim": 4, "linear_value_head_dim": 6, "mlp_only_layers": [0]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "kimi_linear": DELTA | {"linear_head_dim": 4, "linear_num_heads": 2},
}


@pytest.mark.parametrize("kind", MIXERS)
def test_a_recurrent_mixer_trains_at_any_length(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | MIXERS[kind], use_cache=False)
    module = transformers.AutoModelForCausalLM.from_config(config)
    for name, x in module.named_parameters():
        if name.endswith("A_log"):  # So that the state lasts from one chunk to the next.
            x.data.uniform_(-5, 0)

    def text(rows, length):
        tokens = torch.randint(1, 30, (rows, length))
        return {"input_ids": tokens, "labels": tokens}

    path = onward.export(module, text(2, 12), tmp_path / "m.onnx")
    for rows, length in [(3, 150), (1, 64), (2, 3)]:
        assert_same_gradients(module, path, text(rows, length))
