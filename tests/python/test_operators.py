"""A row for each operator that the table spells out. It is exported on one batch, and must give
PyTorch's loss and gradients on a larger one, in which some rows tie and some are zero."""

import pytest
from modules import nn, torch

import onward

onnxruntime = pytest.importorskip("onnxruntime")
F = nn.functional


def classes(x):
    return torch.where(x[:, 0] > 1, -100, x.argmax(1))


def attend(x, **settings):
    heads = x.view(1, -1, 3, 2).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads[:, :1], heads[:, :1], **settings)


WEIGHTS = torch.arange(1.0, 7)
ROWS = {
    "detach": lambda x: x * x.detach() + x.data * x,
    "max": lambda x: x.max(1).values + 2 * x.min(0, keepdim=True).values.sum(),
    "cummax": lambda x: x.cummax(0).values,
    "global max": lambda x: F.adaptive_max_pool1d(x, 1),
    "bounds": lambda x: x.clamp(0, 0.5) + x.clamp(min=0),
    "large logits": lambda x: F.binary_cross_entropy_with_logits(99 * x, x.detach().sigmoid()),
    "certainties": lambda x: F.binary_cross_entropy(x.clamp(0, 1), x.detach().sigmoid()),
    "large sums": lambda x: torch.logaddexp(99 * x, x[0]) / 99,
    "small numbers": lambda x: 1e9 * ((1e-9 * x).log1p() + (1e-9 * x).expm1()) + x.abs().log1p(),
    "angles": lambda x: torch.atan2(x, x.roll(1, 1)) + torch.hypot(x, x + 1),
    "filling": lambda x: x.clone().index_put_((x > 0,), torch.tensor(2.0)),
    "order": lambda x: x.sort(dim=1, stable=True).values + (x + WEIGHTS).median(1, True).values,
    "cumprod": lambda x: x.cumprod(1),
    "norms": lambda x: sum(x.norm(p, 1) for p in (1, 2, 3, torch.inf)) + x.norm(),
    "distances": lambda x: F.pairwise_distance(x, x.flip(0), eps=0) + torch.cdist(x, x).sum(),
    "cosine": lambda x: F.cosine_similarity(x + 1, x.flip(0) + 1) + F.normalize(x + 1).sum(),
    "deviation": lambda x: x.std(1) + x.var(0, correction=0).sum() + sum(torch.std_mean(x)),
    "batch statistics": lambda x: F.batch_norm(x, None, None, WEIGHTS, training=True),
    "instances": lambda x: F.instance_norm(x.view(-1, 2, 3), weight=WEIGHTS[:2], eps=0.1),
    "causal attention": lambda x: attend(x, is_causal=True, enable_gqa=True, scale=0.3),
    "a row with no key": lambda x: attend(x, attn_mask=x[:, :1] * x[:, 1] > 0, enable_gqa=True),
    "smoothing": lambda x: F.cross_entropy(x, classes(x), WEIGHTS, label_smoothing=0.2),
    "one example": lambda x: F.cross_entropy(x[0], x[3].argmax(), reduction="none"),
    "soft labels": lambda x: F.cross_entropy(x, x.detach().flip(0).softmax(1), label_smoothing=0.1),
    "counting": lambda x: x * (x > 0).cumsum(1) * (1.0 - (x > 1).long()),
    "number first": lambda x: x * torch.add(0.5, x > 0, alpha=2.5),
    "remainder": lambda x: x[(torch.arange(x.shape[0]) + 2) % x.shape[0]],
    "masked scatter": lambda x: x.masked_scatter(x > 0, x.flip(0) * 2),
    "adaptive pooling": lambda x: F.adaptive_avg_pool2d(x[None], (3, 4)),
    "search": lambda x: x * torch.searchsorted(WEIGHTS / 4, x, right=True),
    "split": lambda x: torch.cat(x.split([1, 5], 1)[::-1], 1),
    "complex": lambda x: torch.view_as_real(torch.view_as_complex(x.view(-1, 3, 2)).unsqueeze(-1)),
    "cond": lambda x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y * 2, (x,)),
}


class Scaled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.scale, self.function = nn.Parameter(torch.ones(6)), function

    def forward(self, x):
        y = self.function(x * self.scale).flatten()
        return (y * torch.arange(1, y.shape[0] + 1).sqrt()).mean()


@pytest.mark.parametrize("name", ROWS)
def test_it_trains_and_serves_as_in_pytorch(name, tmp_path):
    torch.manual_seed(0)
    module, x = Scaled(ROWS[name]), torch.randn(7, 6)
    x[1], x[2], x[4] = 0, 0.5, x[3]
    path = onward.export(module, torch.randn(4, 6), tmp_path / "m.onnx")
    loss = module(x)
    loss.backward()
    (served,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    trainer = onward.Trainer(path, optimizer="sgd", learning_rate=1, threads=1)
    assert [served, trainer.step([x]).loss] == pytest.approx([loss.item()] * 2, rel=1e-4)
    gradient = 1 - torch.from_numpy(trainer.state_dict()["scale"])
    torch.testing.assert_close(gradient, module.scale.grad, rtol=1e-3, atol=1e-4)


class Recurrent(nn.Module):
    def __init__(self, kind, **settings):
        super().__init__()
        self.layers = kind(4, 3, **settings)

    def forward(self, x):
        y, last = self.layers(x)
        return y.square().mean() + sum(part.sin().sum() for part in last)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}),
        (nn.GRU, {"batch_first": True, "bias": False}),
        (nn.RNN, {"nonlinearity": "relu", "bidirectional": True}),
    ],
)
def test_a_recurrent_layer_takes_any_length(kind, settings):
    torch.manual_seed(0)
    module, x = Recurrent(kind, **settings), torch.randn(7, 9, 4)
    trainer = onward.Trainer(module, [torch.randn(3, 5, 4)], threads=1)
    assert trainer.step([x]).loss == pytest.approx(module(x).item(), rel=1e-4)


class Packing(nn.Module):
    def __init__(self, kind, total_length):
        super().__init__()
        self.layers, self.total_length = kind(4, 3, bidirectional=True), total_length

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        y, last = self.layers(packed)
        y, _ = nn.utils.rnn.pad_packed_sequence(y, True, 0.5, self.total_length)
        return y.square().mean() + sum(part[0].sin().sum() for part in last)


@pytest.mark.parametrize(("kind", "total_length"), [(nn.LSTM, None), (nn.GRU, 12)])
def test_a_packed_sequence_takes_any_lengths(kind, total_length):
    torch.manual_seed(0)
    module, batch = (
        Packing(kind, total_length),
        [torch.randn(5, 9, 4), torch.tensor([2, 7, 1, 7, 4])],
    )
    trainer = onward.Trainer(module, [torch.randn(3, 6, 4), torch.tensor([3, 5, 2])], threads=1)
    assert trainer.step(batch).loss == pytest.approx(module(*batch).item(), rel=1e-4)


def test_a_loss_over_the_rows_that_a_mask_chooses():
    class Model(nn.Linear):
        def forward(self, x, mask, y):
            return F.cross_entropy(super().forward(x)[mask != 0], y[mask != 0])

    def batch(*shape):
        return [torch.randn(*shape, 4), torch.randint(2, shape), torch.randint(5, shape)]

    torch.manual_seed(0)
    module, other = Model(4, 5), batch(5, 7)
    trainer = onward.Trainer(module, batch(3, 6), threads=1)
    assert trainer.step(other).loss == pytest.approx(module(*other).item(), rel=1e-4)
