"""Tiny modules and batches, for the tests that have PyTorch."""

from collections import Counter

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn
torch.set_num_threads(1)


class Tagger(nn.Module):
    """Has all that a plain export loses."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(11, 8, padding_idx=0), nn.Linear(8, 11, bias=False)
        self.first, self.second, self.frozen = nn.LayerNorm(8), nn.LayerNorm(8), nn.Linear(8, 8)
        self.teacher, self.dropout = nn.Linear(8, 8), nn.Dropout(dropout)
        self.head.weight = self.table.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("scale", torch.rand(8) + 0.5)

    def forward(self, ids, labels=None):
        x = self.first(self.table(ids) + torch.arange(8) / 8) * self.scale
        with torch.no_grad():
            target = self.teacher(x)
        x = self.second(self.dropout(self.frozen(x)) * x.detach() + target)
        logits = self.head(x)
        if labels is None:
            return {"logits": logits}
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits}


def tagged(rows, length, seed=0):
    ids, labels = torch.randint(11, (2, rows, length), generator=torch.manual_seed(seed))
    ids[:, -1] = 0
    return {"ids": ids, "labels": labels}


def tiny_gpt2(dropout=0.0):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 37, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def tiny_llama(**config):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | heads | config))


def works_in_pytorch(function):
    """How often PyTorch runs each operator during a call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return Counter(event.name for event in profile.events())


def text(rows, length, seed=0):
    ids = torch.randint(37, (rows, length), generator=torch.manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def small_convnet():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
    )


def assert_same_state(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=1e-4, atol=1e-5)


def tiny_experts(family):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 12, "head_dim": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(
        family, **sizes, initializer_range=0.3, use_cache=False
    )
    module = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.3)
    return module
