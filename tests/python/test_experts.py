"""Mixtures of experts give PyTorch's results, in Onward and in the programs that read its files."""

import numpy as np
import pytest
from modules import torch

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
transformers = pytest.importorskip("transformers")
experts = pytest.importorskip("onward._torch.experts")

SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 12, "initializer_range": 0.3}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "use_cache": False}
# The second has biases, transposed matrices and a gate of its own.
FAMILIES = ["mixtral", "gpt_oss"]


def tiny(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES)
    module = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    return module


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
    module = tiny(family)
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
