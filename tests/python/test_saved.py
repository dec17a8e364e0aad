"""Whatever a trainer saves gives the loss that it validated, in every program that reads it."""

import copy
import functools
import random

import pytest
from modules import nn, small_convnet, tiny_experts, tiny_gpt2, torch

import onward

peft = pytest.importorskip("peft")
onnxruntime = pytest.importorskip("onnxruntime")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.3}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}
SEEDS = 5


class Oddities(nn.Module):
    """Has a parameter in no layer, a matrix under another name, and one in two layers."""

    def __init__(self):
        super().__init__()
        self.shift, self.mix = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8, 8) / 3)
        self.first, self.second, self.fc = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.inner = nn.ModuleDict({"fc": nn.Linear(8, 8)})

    def forward(self, input):
        x = self.second(self.first(input + self.shift).tanh()) @ self.mix
        return self.fc(self.inner["fc"](x).tanh())


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.output = nn.Linear(8, 8)

    def forward(self, input):
        return self.output(self.attention(input, input, input)[0])


def nested():
    inner = nn.Sequential(nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 8))
    return nn.Sequential(nn.Linear(8, 8), inner, nn.Linear(8, 8), nn.LayerNorm(8))


# How to make each, the shapes of an example and its label, and what a user might ask to train.
MODULES = {
    "nested": (nested, (8,), (8,), ["2.*", "0.weight", "1.2.*", "3.*", "*.bias"]),
    "oddities": (Oddities, (8,), (8,), ["shift", "fc.*", "first.weight", "inner.*", "*.bias"]),
    "attention": (Attending, (3, 8), (3, 8), ["output.*", "*.out_proj.weight", "*bias"]),
    "convnet": (small_convnet, (2, 5, 5), (3,), ["0.*", "1.*", "*.bias"]),
}
# The base that each starts from, its task, and the same.
PRETRAINED = {
    "gpt2": (tiny_gpt2, "text-generation", ["*.wte.weight", "*.ln_f.*", "*.bias"]),
    "bert": (
        lambda: transformers.BertModel(transformers.BertConfig(**SIZES), add_pooling_layer=False),
        "text-classification",
        ["*.LayerNorm.*", "*.query.*"],
    ),
    "roberta": (
        lambda: transformers.RobertaModel(transformers.RobertaConfig(**SIZES)),
        "text-classification",
        ["*.word_embeddings.*", "*.bias"],
    ),
    "mixtral": (
        lambda: tiny_experts("mixtral"),
        "text-generation",
        ["*.gate_up_proj", "*.down_proj", "*.gate.weight", "*norm.weight"],
    ),
    "gpt_oss": (
        lambda: tiny_experts("gpt_oss"),
        "text-generation",
        ["*.gate_up_proj", "*.down_proj", "*_bias", "*.router.*"],
    ),
}


class Case:
    def __init__(self, name, folder):
        torch.manual_seed(0)
        self.path, self.base = folder / "model.onnx", str(folder / "base")
        self.task = PRETRAINED[name][1] if name in PRETRAINED else None
        if self.task is None:
            make, shape, label_shape, self.globs = MODULES[name]
            self.module, self.loss = make(), "mse"
            self.inputs = {"input": torch.randn(6, *shape)}
            self.labels = torch.randn(6, *label_shape)
            onward.export(self.module, self.inputs, self.path)
            return
        make, _, self.globs = PRETRAINED[name]
        make().save_pretrained(self.base)
        onward.export(self.base, self.path, task=self.task)
        ids = torch.randint(2, 37, (6, 5))
        self.inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if "bert" in name:
            self.inputs["token_type_ids"] = torch.zeros_like(ids)
        is_causal = self.task == "text-generation"
        self.loss, self.labels = (
            ("causal-lm", ids) if is_causal else ("cross-entropy", ids[:, 0] % 2)
        )

    def untrained(self):
        """As a user would get it again, with another new head."""
        if self.task is None:
            return copy.deepcopy(self.module)
        loader = getattr(transformers, onward._export.TASKS[self.task][0])
        return loader.from_pretrained(self.base)

    def trainer(self, path=None, **options):
        return onward.Trainer(path or self.path, loss=self.loss, threads=1, **options)

    def batch(self):
        return self.inputs | {"labels": self.labels}

    def loss_of(self, output):
        output = torch.as_tensor(getattr(output, "logits", output))
        if self.loss == "mse":
            return nn.functional.mse_loss(output, self.labels).item()
        if self.loss == "causal-lm":
            return nn.functional.cross_entropy(output[:, :-1].mT, self.labels[:, 1:]).item()
        return nn.functional.cross_entropy(output, self.labels).item()

    def in_pytorch(self, module):
        return self.loss_of(module.eval()(**self.inputs))

    def in_onward(self, weights):
        with self.trainer() as trainer:
            trainer.load_weights(weights)
            return trainer.evaluate(self.batch()).loss


@pytest.fixture(scope="module")
def case_named(tmp_path_factory):
    return functools.cache(lambda name: Case(name, tmp_path_factory.mktemp(name)))


def losses_of_the_model(case, trainer):
    trainer.export("tuned.onnx")
    trainer.save_weights("tuned.safetensors")
    session = onnxruntime.InferenceSession("tuned.onnx")
    inputs = {x.name: case.inputs[x.name].numpy() for x in session.get_inputs()}
    module = case.untrained()
    report = module.load_state_dict(safetensors.load_file("tuned.safetensors"), strict=False)
    assert not report.unexpected_keys
    with case.trainer("tuned.onnx") as again:
        return {
            "ONNX Runtime": case.loss_of(session.run(None, inputs)[0]),
            "Onward, the model": again.evaluate(case.batch()).loss,
            "PyTorch": case.in_pytorch(module),
            "Onward, the weights": case.in_onward("tuned.safetensors"),
        }


def losses_of_the_adapter(case, trainer):
    trainer.save_adapter("adapter")
    return {
        "PEFT": case.in_pytorch(peft.PeftModel.from_pretrained(case.untrained(), "adapter")),
        "Onward, the adapter": case.in_onward("adapter"),
    }


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out)")
@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("name", [*MODULES, *PRETRAINED])
def test_what_is_saved_is_what_was_validated(name, seed, case_named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case, draw = case_named(name), random.Random(f"{name} {seed}")
    options = {"learning_rate": 0.02, "optimizer": draw.choice(["adamw", "adam"]), "seed": seed}
    lora = {"lora_rank": draw.randint(1, 3), "lora_alpha": draw.choice([2, 7.5])} if seed else {}
    # The second run goes on from the first one's adapter, and trains other weights.
    for is_continued in [False, True] if lora else [False]:
        globs = draw.sample(case.globs, draw.randint(0, 1 if name == "attention" else 2))
        with case.trainer(**options, **lora, train=globs) as trainer:
            if is_continued:
                trainer.load_weights("adapter")
            before = trainer.evaluate(case.batch()).loss
            trainer.fit([case.batch()] * 4)
            validated = trainer.evaluate(case.batch()).loss
            found = losses_of_the_model(case, trainer)
            found |= losses_of_the_adapter(case, trainer) if lora else {}
        assert validated != pytest.approx(before, rel=1e-3)
        assert found == pytest.approx(dict.fromkeys(found, validated), rel=1e-4, abs=1e-6), globs


@pytest.mark.parametrize(
    ("name", "glob"),
    [("nested", "2.*"), ("attention", "output.*"), ("convnet", "1.*"), ("bert", "*.bias")],
)
def test_an_adapter_comes_back_whole_from_peft(name, glob, case_named, tmp_path):
    case = case_named(name)
    with case.trainer(lora_rank=2, learning_rate=0.01, train=glob) as trainer:
        trainer.fit([case.batch()] * 4)
        trainer.save_adapter(tmp_path / "ours")
        validated = trainer.evaluate(case.batch()).loss
    model = peft.PeftModel.from_pretrained(case.untrained(), tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert case.in_onward(tmp_path / "theirs") == pytest.approx(validated, rel=1e-4)


def test_an_adapter_names_its_base_and_task_and_trains_the_new_layers(case_named, tmp_path):
    case = case_named("bert")
    with case.trainer(lora_rank=2, learning_rate=0.01) as trainer:
        before = trainer.state_dict()
        trainer.fit([case.batch()] * 4)
        moved = {name for name, x in trainer.state_dict().items() if (x != before[name]).any()}
        trainer.save_adapter(tmp_path)
        validated = trainer.evaluate(case.batch()).loss
    layers = {name.rpartition(".")[0] for name in moved if "lora_" not in name}
    assert layers == {"classifier", "bert.pooler.dense"}
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path)
    assert case.in_pytorch(model) == pytest.approx(validated, rel=1e-4)


def test_sharded_weights_become_the_adapters_base(case_named, tmp_path):
    case, other = case_named("gpt2"), tiny_gpt2()
    for weight in other.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    other.save_pretrained(tmp_path / "other", max_shard_size="4KB")
    assert len(list(tmp_path.glob("other/*.safetensors"))) > 1
    with case.trainer(lora_rank=2, learning_rate=0.01) as trainer:
        trainer.load_weights(tmp_path / "other")
        assert trainer.evaluate(case.batch()).loss == pytest.approx(case.in_pytorch(other))
        trainer.fit([case.batch()] * 2)
        trainer.save_adapter(tmp_path / "adapter")
        validated = trainer.evaluate(case.batch()).loss
    tensors = safetensors.load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert all(".lora_" in name for name in tensors)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert case.in_pytorch(model) == pytest.approx(validated, rel=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("nested", {"use_rslora": True, "bias": "all", "init_lora_weights": "gaussian"}, None),
        ("nested", {"modules_to_save": ["3"], "init_lora_weights": "orthogonal"}, None),
        ("nested", {"init_lora_weights": "olora"}, "olora"),
        ("nested", {"use_dora": True}, "use_dora"),
        ("oddities", {"target_modules": ["second"]}, "tied"),
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["wte"]}, "tied"),
        ("gpt2", {"target_modules": ["c_attn"], "trainable_token_indices": [1]}, "trainable_token"),
    ],
)
def test_pefts_adapters_load_exactly_or_not_at_all(name, settings, cause, case_named, tmp_path):
    case = case_named(name)
    config = peft.LoraConfig(r=2, **{"target_modules": r"1\.1|2"} | settings)
    model = peft.get_peft_model(case.untrained(), config)
    for weight in (x for x in model.parameters() if x.requires_grad):
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(tmp_path)
    if cause is None:
        assert case.in_onward(tmp_path) == pytest.approx(case.in_pytorch(model), rel=1e-4)
    else:
        with pytest.raises(onward.Error, match=cause):
            case.in_onward(tmp_path)
