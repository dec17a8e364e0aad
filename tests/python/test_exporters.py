"""Files from torch.onnx.export train as their modules do, or are refused."""

import copy

import pytest
from modules import nn, torch

import onward

pytest.importorskip("onnxscript")
onnxruntime = pytest.importorskip("onnxruntime")
functional = torch.nn.functional

RATE = 0.1
SGD = {"optimizer": "sgd", "learning_rate": RATE, "threads": 1}
EXPORTERS = {
    "dynamo": {"verbose": False},
    "unoptimized": {"verbose": False, "optimize": False},
    "torchscript": {"dynamo": False},
}


class Formula(nn.Module):
    def __init__(self, formula, buffers=None, **parts):
        super().__init__()
        self.formula = formula
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if torch.is_tensor(part) else part)
        for name, buffer in (buffers or {}).items():
            self.register_buffer(name, buffer)

    def forward(self, *inputs):
        return self.formula(self, *inputs)


@pytest.fixture
def export(tmp_path):
    torch.manual_seed(0)

    def export(module, exporter, *inputs):
        path = tmp_path / "model.onnx"
        torch.onnx.export(copy.deepcopy(module), inputs, path, **EXPORTERS[exporter])
        return path

    return export


def serve(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    feed = {own.name: x.numpy() for own, x in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


def assert_trains_alike(module, path, inputs, labels=None):
    """Each step is taken by a new trainer of what the last one saved."""
    optimizer = torch.optim.SGD(module.parameters(), RATE)
    for step in range(3):
        loss = module(*inputs) if labels is None else functional.mse_loss(module(*inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        batch, options = (inputs, {}) if labels is None else ((*inputs, labels), {"loss": "mse"})
        with onward.Trainer(path, **SGD, **options) as trainer:
            assert trainer.step(batch).loss == pytest.approx(loss.item(), rel=1e-4)
            path = path.with_name(f"{step}.onnx")
            trainer.export(path)
    torch.testing.assert_close(serve(path, *inputs), module.eval()(*inputs), rtol=1e-3, atol=1e-4)


def fresh_layers():
    def gate():
        return Formula(lambda m, x: x * m.gain + m.shift, gain=torch.ones(4), shift=torch.zeros(4))

    module = nn.Sequential(
        *(nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4), gate(), nn.PReLU(), gate()),
        *(nn.LayerNorm(4, elementwise_affine=False), nn.GroupNorm(1, 4), nn.Conv1d(4, 4, 1)),
        *(nn.GroupNorm(4, 4), nn.ConvTranspose1d(4, 4, 1, groups=2), nn.PReLU()),
        *(nn.Flatten(), nn.Linear(16, 4)),
    )
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
    return module


def copied_layers():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def layers_called_twice():
    first = nn.Linear(4, 4)
    return Formula(lambda m, x: m.b(m.a(m.b(m.a(x)))), a=first, b=copy.deepcopy(first))


def recurrent_layers():
    lstm, gru = nn.LSTM(4, 4, bidirectional=True), nn.GRU(8, 4, 2)
    return Formula(lambda m, x: m.gru(m.lstm(x)[0])[0], lstm=lstm, gru=gru)


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize(
    "make", [fresh_layers, copied_layers, layers_called_twice, recurrent_layers]
)
def test_merged_dropped_and_folded_parameters_train(export, make, exporter):
    module, x = make(), torch.randn(6, 4, 4)
    assert_trains_alike(module, export(module, exporter, x), (x,), torch.randn_like(module(x)))


@pytest.mark.parametrize("exporter", ["dynamo", "unoptimized"])
def test_batch_norm_trains(export, exporter):
    norms = nn.BatchNorm1d(4, momentum=0.3), nn.BatchNorm1d(4, affine=False), nn.BatchNorm1d(4)
    module = nn.Sequential(*(layer for norm in norms for layer in (nn.Tanh(), norm)))
    norms[2].eval()
    x = torch.randn(6, 4)
    assert_trains_alike(module, export(module, exporter, x), (x,), torch.randn(6, 4))


@pytest.mark.parametrize("exporter", ["dynamo", "unoptimized"])
def test_detach_stops_the_gradient(export, exporter):
    def formula(m, x):
        h = m.fc(x)
        return h * (h.round() - h).detach() + m.fc(h.detach()) + h.detach().tanh()

    module, x = Formula(formula, fc=nn.Linear(4, 4)), torch.randn(6, 4)
    assert_trains_alike(module, export(module, exporter, x), (x,), torch.randn(6, 4))


def test_label_smoothing_is_applied(export):
    def formula(m, x, y):
        def loss(**options):
            return functional.cross_entropy(m.fc(x), y, label_smoothing=0.2, **options)

        return loss() + loss(weight=m.shares) + loss(weight=m.shares, reduction="none").mean()

    module = Formula(formula, {"shares": torch.tensor([0.5, 0.0, 2.0])}, fc=nn.Linear(4, 3))
    inputs = 3 * torch.randn(6, 4), torch.tensor([0, 1, 2, -100, 2, 0])
    assert_trains_alike(module, export(module, "dynamo", *inputs), inputs)


def attention(m, x):
    share = 0.5 * m.training
    return functional.scaled_dot_product_attention(m.fc(x), x, x, dropout_p=share, is_causal=True)


@pytest.mark.parametrize("exporter", ["dynamo", "unoptimized"])
@pytest.mark.parametrize("formula", [attention, lambda m, x: m.channels(m.fc(x))])
def test_dropout_drops_only_in_training(export, formula, exporter):
    module = Formula(formula, fc=nn.Linear(4, 4), channels=nn.Dropout2d(0.3))
    x = torch.randn(16, 8, 6, 4)
    path = export(module, exporter, x)
    expected = sum(module(x).square().mean().item() for _ in range(50)) / 50
    with onward.Trainer(path, loss="mse", learning_rate=0, threads=1) as trainer:
        losses = [trainer.step((x, torch.zeros_like(x))).loss for _ in range(50)]
        trainer.export(path := path.with_name("saved.onnx"))
    assert sum(losses) / 50 == pytest.approx(expected, rel=0.05)
    torch.testing.assert_close(serve(path, x), module.eval()(x))


def folded_norm():
    return nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))


def folded_formula():
    return Formula(lambda m, x: x * m.rate.exp(), rate=torch.randn(4))


def dropped_factor():
    return Formula(lambda m, x: x + m.fc(x) * m.gain, fc=nn.Linear(4, 4), gain=torch.ones(()))


def dropped_divisor():
    return Formula(lambda m, x: m.fc(x) / m.heat, fc=nn.Linear(4, 4), heat=torch.ones(()))


def folded_lookup():
    kinds = {"kinds": torch.tensor([0, 0, 1, 1])}
    return Formula(lambda m, x: x + m.table(m.kinds), kinds, table=nn.Embedding(2, 4))


def folded_view():
    return Formula(lambda m, x: x * m.gain + m.gain.unsqueeze(1), gain=torch.randn(4))


def tied_layers():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    module[1].weight = module[0].weight
    return module


def normalised_input():
    buffers = {"centre": torch.randn(4), "spread": torch.rand(4) + 1}
    return Formula(
        lambda m, x: m.fc((x - m.centre) / m.spread.view(4, 1)), buffers, fc=nn.Linear(4, 4)
    )


@pytest.mark.parametrize(
    ("make", "exporter", "cause"),
    [
        (folded_norm, "dynamo", "batch normalisation"),
        (folded_norm, "torchscript", "batch normalisation"),
        (folded_formula, "dynamo", "formulas"),
        (dropped_factor, "dynamo", "'gain'"),
        (dropped_divisor, "dynamo", "'heat'"),
        (folded_lookup, "dynamo", "copies"),
        (folded_view, "dynamo", "copies"),
        (tied_layers, "torchscript", "whether they were tied"),
        (normalised_input, "torchscript", r"parameters or buffers \('centre', '[^']*'\)"),
    ],
)
def test_what_cannot_be_undone_trains_only_by_name(export, make, exporter, cause):
    x = torch.randn(6, 4, 4)
    path = export(make(), exporter, x)
    with onward.Trainer(path, loss="mse", **SGD) as trainer:
        trainer.evaluate([(x, x)])
        with pytest.raises(onward.Error, match=cause):
            trainer.step((x, x))
    with onward.Trainer(path, loss="mse", train=["*"], **SGD) as trainer:
        trainer.step((x, x))
