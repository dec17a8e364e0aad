"""An export is the module in both of its modes and for every batch that it takes, or is refused."""

import copy
import os
import random
import subprocess
import types
from pathlib import Path

import numpy as np
import pytest
from modules import assert_same_state, nn, torch

import onward

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
F = nn.functional
SGD = {"optimizer": "sgd", "learning_rate": 0.1, "threads": 1}


class Layer(nn.Linear):
    def __init__(self, function):
        torch.manual_seed(0)
        super().__init__(4, 4)
        self.function = function
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        return self.function(self, super().forward(x))


def served(path, x):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return torch.from_numpy(
        onnxruntime.InferenceSession(path, options).run(None, {"x": x.numpy()})[0]
    )


def drop_path(layer, y):
    return y * (torch.rand(y.shape[0], 1) + 0.75).floor() / 0.75 if layer.training else y


# What each does to a layer's result while it trains, and the variance that this gives to ones.
NOISES = {
    "drop path": (drop_path, 1 / 3),
    "noise": (lambda layer, y: y + 0.5 * torch.randn_like(y) if layer.training else y, 0.25),
    "channels": (lambda layer, y: F.dropout1d(y[..., None], 0.2, layer.training)[..., 0], 0.25),
    "dropout": (lambda layer, y: F.dropout(y, 0.2, layer.training), 0.25),
    "jitter": (
        lambda layer, y: y * torch.empty_like(y).uniform_(0, 2) if layer.training else y,
        1 / 3,
    ),
}


@pytest.mark.parametrize("name", NOISES)
def test_a_random_layer_draws_in_training_alone_also_once_saved(name, tmp_path):
    function, variance = NOISES[name]
    module, x = Layer(function), torch.zeros(4000, 4)
    nn.init.ones_(module.bias)
    path = onward.export(module, torch.randn(3, 4), tmp_path / "m.onnx")
    for _ in range(2):
        onnx.checker.check_model(path, full_check=True)
        assert torch.equal(served(path, x), x + 1)
        trainer = onward.Trainer(path, loss="mse", **SGD | {"learning_rate": 0})
        assert trainer.evaluate([(x, x + 1)]).loss == 0
        losses = [trainer.step((x, x + 1)).loss for _ in range(2)]
        assert losses == pytest.approx([variance] * 2, rel=0.1) and losses[0] != losses[1]
        trainer.export(path := tmp_path / "saved.onnx")


def test_dropout_that_the_module_leaves_on_stays_on(tmp_path):
    module = Layer(lambda _, y: F.dropout(y, 0.25))
    path = onward.export(module, torch.randn(3, 4), tmp_path / "m.onnx")
    assert (served(path, torch.ones(2000, 4)) == 0).float().mean() == pytest.approx(0.25, abs=0.03)


def centred(layer, y):
    if layer.training:
        layer.centre.lerp_(y.detach().mean(0), 0.3)
        return y - y.mean(0)
    return y - layer.centre


@pytest.mark.parametrize(
    "make",
    [
        lambda: Layer(centred),
        lambda: Layer(lambda layer, y: y * (2 if layer.training else 3)),
        lambda: Layer(lambda layer, y: y.clamp(max=5) if layer.training else y),
        lambda: nn.utils.parametrizations.spectral_norm(Layer(lambda _, y: y)),
    ],
)
def test_steps_and_evaluation_follow_the_two_modes(make):
    module = make()
    twin, x = copy.deepcopy(module), 9 * torch.randn(6, 4)
    trainer = onward.Trainer(module, [x[:3] / 90], loss="mse", **SGD | {"learning_rate": 0.01})
    optimizer = torch.optim.SGD(twin.parameters(), 0.01)
    for _ in range(3):
        loss = twin(x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert trainer.step((x, 0 * x)).loss == pytest.approx(loss.item(), rel=1e-4)
    expected = twin.eval()(x).square().mean().item()
    assert trainer.evaluate([(x, 0 * x)]).loss == pytest.approx(expected, rel=1e-4)
    trainer.write_back()
    assert_same_state(module, twin)


def test_a_size_that_the_code_treats_otherwise_is_refused_everywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = Layer(lambda _, y: y * 2 if y.shape[0] > 20 else y)
    onward.export(module, torch.randn(3, 4), "m.onnx")
    trainer = onward.Trainer("m.onnx", loss="mse", exported_outputs="output", **SGD)
    trainer.export("saved.onnx")
    program = Path(os.environ["ONWARD_LIBRARY"]).with_name("onward")
    subprocess.run([program, "grad", "m.onnx", "--loss", "mse", "--out", "g.onnx"], check=True)
    gradients = onnxruntime.InferenceSession("g.onnx")
    for rows in (20, 21):
        x = torch.ones(rows, 4)
        results = gradients.run(None, {"x": x.numpy(), "labels": x.numpy()})
        assert [np.isnan(y).all() for y in results] == [rows > 20] * 3
    torch.testing.assert_close(served("saved.onnx", x[:20]), module(x[:20]))
    trainer.step((x[:20], x[:20]))
    with pytest.raises(onward.Error, match=r"batch <= 20 \(test_export_modes.py:\d+\)"):
        trainer.step((x, x))
    with pytest.raises(Exception, match="Gather"):
        served("saved.onnx", x)


def test_a_size_of_one_is_taken_only_if_it_is_right(tmp_path):
    plain, other = Layer(lambda _, y: y), Layer(lambda _, y: y if y.shape[0] > 1 else 2 * y)
    x = torch.randn(3, 4)
    trainers = [onward.Trainer(module, [x], loss="mse") for module in (plain, other)]
    assert trainers[0].predict([x[:1]])["output"].shape == (1, 4)
    with pytest.raises(onward.Error, match="batch > 1"):
        trainers[1].predict([x[:1]])


def test_a_module_that_changes_itself_is_left_as_it_was(tmp_path):
    def remember(layer, y):
        layer.seen.append(len(layer.seen))
        layer.settings.calls += 1
        layer.is_warm = True
        return y

    module = Layer(remember)
    module.seen, module.settings = [], type("Settings", (), {})()
    module.settings.calls = 0
    onward.export(module, torch.randn(3, 4), tmp_path / "m.onnx")
    assert (module.seen, module.settings.calls, hasattr(module, "is_warm")) == ([], 0, False)


def shrink(layer, y):
    with torch.no_grad():
        layer.bias.mul_(0.5)
    return y


REFUSED = {
    "aten.special_zeta": lambda _, y: torch.special.zeta(y.abs() + 2, 1.5),
    "reads a tensor's values": lambda _, y: y / 2 if y.max() > 10 else y,
    "aten.randperm": lambda _, y: y[torch.randperm(y.shape[0])],
    "NumPy's or Python's random": lambda _, y: y * random.random(),
    "writes to the parameter 'bias'": shrink,
    "changes in eval": lambda layer, y: y + layer.centre.add_(1),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_is_three_lines_and_changes_nothing(cause, tmp_path, capfd):
    module = Layer(REFUSED[cause])
    twin = copy.deepcopy(module)
    with pytest.raises(onward.Error) as caught:
        onward.export(module, torch.randn(3, 4), tmp_path / "m.onnx")
    what, where, _ = str(caught.value).splitlines()
    assert cause in what and where.startswith("  at test_export_modes.py:")
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())
    assert_same_state(module, twin)


def test_the_file_has_no_path_of_this_machine(tmp_path):
    path = onward.export(Layer(drop_path), torch.randn(3, 4), tmp_path / "m.onnx")
    assert b".py" not in path.read_bytes()


def test_positions_that_the_module_counts_otherwise_must_be_given(tmp_path):
    class Model(nn.Embedding):
        def forward(self, input_ids, position_ids=None):
            if position_ids is None:
                position_ids = torch.arange(input_ids.shape[1]) + self.offset
            return super().forward(input_ids + position_ids)

    module, ids = Model(20, 2), torch.arange(6).view(2, 3)
    trainers = []
    for module.offset in (0, 2):
        trainers.append(onward.Trainer(module, {"input_ids": ids, "position_ids": ids}, loss="mse"))
    assert trainers[0].predict({"input_ids": ids})["output"].shape == (2, 3, 2)
    with pytest.raises(onward.Error, match="position_ids"):
        trainers[1].predict({"input_ids": ids})


def test_tensors_within_arguments_are_inputs_or_are_refused(tmp_path):
    class Model(nn.Linear):
        def forward(self, state, extra):
            return super().forward(state[0] * state[1] + extra["bias"]) * extra["factor"]

    module, (a, b, c) = Model(4, 2), torch.randn(3, 5, 4)
    path = onward.export(module, ((a, a), {"bias": a, "factor": 2}), tmp_path / "m.onnx")
    (y,) = onward.Trainer(path).predict({"state_0": a, "state_1": b, "extra_bias": c}).values()
    torch.testing.assert_close(torch.from_numpy(y), module((a, b), {"bias": c, "factor": 2}))
    with pytest.raises(onward.Error, match="'extra'"):
        onward.export(module, ((a, a), types.SimpleNamespace(bias=a)), path)
