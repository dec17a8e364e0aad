"""--head on the architectures that people put one on, and what ONNX Runtime makes of the result."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import onward

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
onnxruntime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")

SIZES = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {**SIZES, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
MODELS = {  # The configuration, and whether the model is causal.
    "bert": (transformers.BertConfig(**SIZES, intermediate_size=16), False),
    "gpt2": (transformers.GPT2Config(**DECODER), True),
    "llama": (transformers.LlamaConfig(**DECODER, intermediate_size=16), True),
}
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 1, 1, 1, 0]])
BATCH = {"input_ids": np.arange(20).reshape(4, 5) % 15 + 1, "attention_mask": MASK}
LABELS = np.array([0, 1, 2, 1])


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_head_pools_the_right_token_and_gives_the_validated_loss(name, tmp_path):
    config, is_causal = MODELS[name]
    torch.manual_seed(0)
    onward.export(transformers.AutoModel.from_config(config), BATCH, tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", **BATCH, labels=LABELS)
    command = Path(os.environ["ONWARD_LIBRARY"]).with_name("onward")
    flags = "--data d.npz --eval-data d.npz --head 3 --steps 2 --device cpu --log - --out t.onnx"
    log = subprocess.check_output([command, "train", "m.onnx", *flags.split()], cwd=tmp_path)

    session = onnxruntime.InferenceSession(tmp_path / "t.onnx")
    logits, hidden = session.run(None, BATCH)[:2]
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(LABELS))
    assert loss.item() == pytest.approx(json.loads(log.splitlines()[-1])["eval_loss"], abs=1e-4)
    weights = {x.name: x for x in onnx.load(tmp_path / "t.onnx").graph.initializer}
    w, b = (onnx.numpy_helper.to_array(weights[f"head.{part}"]) for part in ("weight", "bias"))
    places = [4, 2, 4, 3] if is_causal else [0, 0, 2, 1]
    np.testing.assert_allclose(logits, hidden[range(4), places] @ w.T + b, atol=1e-5)
