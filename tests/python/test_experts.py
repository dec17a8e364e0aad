"""Mixtures of experts give PyTorch's results, in Onward and in the programs that read its files."""

import numpy as np
import pytest
from modules import tiny_experts, torch

import onward

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
peft = pytest.importorskip("peft")
experts = pytest.importorskip("onward._torch.experts")

# The second has biases, transposed matrices and a gate of its own.
FAMILIES = ["mixtral", "gpt_oss"]


def text(examples=3, length=7):
    ids = torch.randint(37, (examples, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


@pytest.mark.parametrize("rows", [0, 1, 23])
def test_the_function_means_what_the_operator_does(rows):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 20, "onward" : 1]>
        g (float[N, 4] x, int64[N] ids, float[5, 3, 4] w) => (float[N, 3] y) {
            y = onward.GroupedLinear(x, w, ids)
        }""")
    model.functions.append(experts.GROUPED_LINEAR)
    onnx.checker.check_model(model, full_check=True)
    random = np.random.default_rng(rows)
    x, w = (random.normal(size=shape).astype("f4") for shape in [(rows, 4), (5, 3, 4)])
    ids = random.choice([-1, 0, 1, 3], rows)
    expected = np.einsum("roi,ri->ro", w[ids], x)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (served,) = session.run(None, {"x": x, "ids": ids, "w": w})
    np.testing.assert_allclose(served, expected, atol=1e-5, strict=True)
    eager = experts.grouped_linear(*map(torch.from_numpy, (x, w, ids)))
    np.testing.assert_allclose(eager, expected, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_routing_changes_no_result_and_is_undone(family):
    module = tiny_experts(family)
    before = module.config._experts_implementation
    expected = module(**text()).loss
    gradients = torch.autograd.grad(expected, list(module.parameters()))
    with experts.routed_experts(module):
        found = module(**text()).loss
        program = torch.export.export(module, (), {"input_ids": text()["input_ids"]})
    assert module.config._experts_implementation == before
    assert str(program.graph).count("onward.grouped_linear") == 2
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, list(module.parameters())), gradients)


@pytest.fixture(scope="module", params=FAMILIES)
def exported(request, tmp_path_factory):
    module, path = tiny_experts(request.param), tmp_path_factory.mktemp("experts") / "model.onnx"
    onward.export(module, text(), path)
    return request.param, path


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-4),
        ({"micro_batches": 2}, 1e-4),
        ({"recompute": True}, 1e-4),
        ({"precision": "fp16"}, 2e-2),
    ],
)
def test_a_step_is_pytorchs_at_another_shape(exported, options, tolerance):
    family, path = exported
    module, batch = tiny_experts(family), text(4, 5)
    loss = module(**batch).loss
    loss.backward()
    with onward.Trainer(path, optimizer="sgd", learning_rate=1, threads=1, **options) as trainer:
        assert trainer.step(batch).loss == pytest.approx(loss.item(), rel=tolerance)
        after = trainer.state_dict()
    for name, parameter in module.named_parameters():
        error = parameter.detach() - torch.from_numpy(after[name]) - parameter.grad
        assert error.norm() <= tolerance * parameter.grad.norm() + 1e-5, name


@pytest.mark.parametrize(
    "stacks", [["down_proj"], ["gate_up_proj"], ["experts.down_proj", "gate_up_proj"]]
)
def test_an_adapter_from_peft_is_merged_or_trained_further(exported, stacks, tmp_path):
    family, path = exported
    config = peft.LoraConfig(
        r=2, lora_alpha=3, target_modules=[], target_parameters=stacks, init_lora_weights=False
    )
    module = peft.get_peft_model(tiny_experts(family), config)
    module.save_pretrained(tmp_path)
    expected = module(**text()).loss.item()
    for options in [{}, {"lora_rank": 2, "lora_alpha": 3}]:
        with onward.Trainer(path, threads=1, **options) as trainer:
            assert trainer.evaluate(text()).loss != pytest.approx(expected, rel=1e-4)
            trainer.load_weights(tmp_path)
            assert trainer.evaluate(text()).loss == pytest.approx(expected, rel=1e-5)


def test_an_adapter_of_experts_alone_is_of_low_rank(exported, tmp_path):
    family, path = exported
    options = {"lora_rank": 2, "lora_targets": ["*.experts.*_proj"], "learning_rate": 0.02}
    with onward.Trainer(path, threads=1, **options) as trainer:
        trainer.fit([text()] * 3)
        trainer.save_adapter(tmp_path)
        validated = trainer.evaluate(text()).loss
    keys = peft.load_peft_weights(str(tmp_path)).keys()
    assert len(keys) == 4 and all(".lora_" in key for key in keys)
    module = peft.PeftModel.from_pretrained(tiny_experts(family), tmp_path)
    assert module(**text()).loss.item() == pytest.approx(validated, rel=1e-5)
