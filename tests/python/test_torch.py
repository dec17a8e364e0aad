"""Each loop runs on a module and on its copy inside Onward, and must give the same numbers."""

import copy
import pickle

import pytest
from modules import Tagger, assert_same_state, nn, small_convnet, tagged, text, tiny_gpt2, torch

import onward
import onward.torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    onward._torch.pieces._told.clear()


def assert_alike(module, loop, wrap=onward.torch.Module):
    twin = copy.deepcopy(module)
    results = []
    for each in (wrap(module), twin):
        torch.manual_seed(1)
        results.append((loop(each), [x.grad for x in each.parameters()]))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
    assert_same_state(module, twin)


def is_onwards(tensor):
    return "Onward" in tensor.grad_fn.name()


def test_a_usual_loop_over_gpt2():
    def loop(model):
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.5), []
        for i, length in enumerate([8, 8, 11, 6]):
            outputs = model(**text(2, length, i))
            assert is_onwards(outputs.loss) == isinstance(model, onward.torch.Module)
            (outputs.loss / 2).backward()
            if i % 2:
                seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
                optimizer.step()
                optimizer.zero_grad()
            seen += [outputs.loss, outputs.logits]
        with torch.no_grad():
            return seen, model.eval()(text(2, 5)["input_ids"]).logits

    assert_alike(tiny_gpt2(), loop)


def test_the_backend_keeps_ties_padding_and_detach():
    def loop(model):
        model(**tagged(3, 5))["loss"].backward()

    assert_alike(Tagger(), loop, lambda module: torch.compile(module, backend="onward"))


def test_passes_may_overlap_and_repeat():
    def loop(model):
        results = [model(**tagged(3, 5, seed)) for seed in range(6)]
        results[0]["loss"].backward(retain_graph=True)
        results[0]["logits"].square().mean().backward(retain_graph=True)
        sum(x["loss"] + x["logits"].relu_().mean() for x in results).backward()
        return results

    assert_alike(Tagger(), loop)


def test_inputs_get_gradients_and_kept_results_stay():
    def loop(model):
        kept = []
        for rows in (3, 4, 3):
            x = torch.randn(1100, rows).t().requires_grad_()
            model.zero_grad()
            y = model(x)
            y.square().mean().backward()
            is_onwards_memory = not model[0].weight.grad.untyped_storage().resizable()
            assert is_onwards_memory == isinstance(model, onward.torch.Module)
            kept.append((y.detach()[1:], x.grad, model[0].weight.grad))
        return kept

    assert_alike(nn.Sequential(nn.Linear(1100, 1100), nn.Tanh()), loop)


def test_batch_normalisation_updates_its_buffers_once():
    def loop(model):
        for rows in (4, 4, 3):
            y = model(torch.randn(rows, 2, 6, 6)).square().sum()
            y.backward(retain_graph=True)
            y.backward()
        with torch.inference_mode():
            return model.eval()(torch.randn(2, 2, 6, 6))

    assert_alike(small_convnet(), loop)


def test_recurrent_layers():
    def loop(model):
        y, _ = model(torch.randn(5, 2, 3))
        assert is_onwards(y) == isinstance(model, onward.torch.Module)
        y.square().sum().backward()

    assert_alike(nn.LSTM(3, 4), loop)


def test_the_seed_decides_dropout_and_the_backward_pass_has_its_masks():
    model = onward.torch.Module(nn.Sequential(nn.Dropout(0.5)))
    x, results = torch.ones(8, 32, requires_grad=True), []
    for seed in (0, None, None, None, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        results.append(model(x))
    assert torch.equal(results[0], results[-1])
    assert not torch.equal(results[0], results[1])
    for y in results:
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert torch.equal(model.eval()(x), x)


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(4, 4), nn.Linear(4, 2), function

    def forward(self, x, factor=1):
        y = self.function(self.first(x).view(x.shape[0], 2, 2))
        return self.last((y.reshape(x.shape[0], 4) + 1).relu_()) * factor


class Through(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient


@pytest.mark.parametrize(
    ("function", "name"), [(torch.digamma, "digamma"), (Through.apply, "autograd_function")]
)
def test_what_onward_cannot_run_stays_with_pytorch(function, name):
    def loop(model):
        results = [model(torch.rand(rows, 4)) for rows in (3, 5, 6)]
        assert all(is_onwards(y) == isinstance(model, onward.torch.Module) for y in results)
        torch.cat(results).square().sum().backward()
        return results

    torch.manual_seed(0)
    with pytest.warns(onward.Notice, match=name) as caught:
        assert_alike(Around(function), loop)
    assert sum(x.category is onward.Notice for x in caught) == 1


@pytest.mark.parametrize("factors", [(2, 3, 4, -1), (0.5, 1.5, 2.5)])
def test_python_numbers_may_change(factors):
    assert_alike(Around(torch.tanh), lambda model: [model(torch.ones(2, 4), x) for x in factors])


def test_mistakes_raise_pytorchs_errors():
    model, batch = onward.torch.Module(Tagger()), tagged(2, 3)
    loss = model(**batch)["loss"]
    with pytest.raises(IndexError):
        model(batch["ids"] + 11, labels=batch["labels"])
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(loss, model.head.weight, create_graph=True)
    with torch.no_grad():
        model.head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    assert is_onwards(model(**batch)["loss"])


def test_bf16_is_near():
    module, x = Around(torch.tanh), torch.randn(8, 4)
    near = onward.torch.Module(module, precision="bf16")(x)
    assert 0 < (near - module(x)).abs().max() < 0.05


def test_it_stands_in_for_its_module():
    module = Tagger()
    model = onward.torch.Module(module)
    assert dict(model.named_parameters()).keys() == dict(module.named_parameters()).keys()
    assert list(nn.Sequential(model).state_dict()) == [f"0.{x}" for x in module.state_dict()]
    assert model.scale is module.scale
    assert not model.eval().module.training
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.scale is not module.scale
        other.load_state_dict(module.state_dict())
        assert_same_state(other, module)


def test_the_rate_of_dropout_may_change():
    module, batch = tiny_gpt2(), text(2, 8)
    model, losses = onward.torch.Module(module), []
    for rate in (0.0, 0.3, 0.0):
        for layer in module.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = rate
        losses.append(model(**batch).loss.item())
    assert losses[0] == pytest.approx(losses[2]) and losses[0] != losses[1]
