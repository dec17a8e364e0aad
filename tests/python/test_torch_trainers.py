"""Other people's trainers, with their own defaults, train a Module as they train its model."""

import copy
import logging

import pytest
from modules import assert_same_state, nn, text, tiny_llama, torch, works_in_pytorch

import onward.torch
from onward._torch import trl_head

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
WORDS = ["[PAD]", "[UNK]", *"abcdefghijklmnopqrstuvwxyz"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # A trainer leaves its own behind.
    torch.compiler.reset()


def tokenizer():
    import tokenizers

    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="[PAD]", eos_token="[UNK]", model_max_length=32
    )


def table(**columns):
    datasets, pyarrow = pytest.importorskip("datasets"), pytest.importorskip("pyarrow")
    return datasets.Dataset(pyarrow.table(columns), fingerprint="rows")


def sentences(start):
    return [" ".join(WORDS[start + i : start + 2 * i + 3]) for i in range(8)]


def losses_of(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def assert_trains_alike(model, trainer_for, tolerance=1e-4, products=0):
    """Gives the trainer, after a further run has shown that PyTorch multiplies next to nothing."""
    expected = losses_of(trainer_for(copy.deepcopy(model)))
    trainer = trainer_for(onward.torch.Module(model))
    assert losses_of(trainer) == pytest.approx(expected, rel=tolerance)
    assert expected[-1] != pytest.approx(expected[0], rel=2 * tolerance)
    trainer.train()  # A graph for any size may now meet the first batch, and be checked on it.
    works = works_in_pytorch(trainer.train)
    assert [works[name] for name in ("aten::silu", "aten::gelu", "aten::mm")] == [0, 0, products]
    return trainer


def lora():
    return peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)


@pytest.mark.parametrize("kind", ["whole", "adapter", "adapter outside", "reentrant"])
def test_trainer_finds_columns_and_labels_and_saves(kind, caplog):
    base, batch = tiny_llama(), text(4, 9)
    rows = [dict(zip(batch, row, strict=True), id=0) for row in zip(*batch.values(), strict=True)]
    checkpoints = {"use_reentrant": kind == "reentrant"}

    def trainer_for(model):
        if kind == "adapter outside":
            torch.manual_seed(0)
            model = peft.get_peft_model(model, lora())
        model.activation_checkpointing_enable(checkpoints)
        config = transformers.TrainingArguments(
            max_steps=3, learning_rate=0.01, logging_steps=1, **QUIET
        )
        return transformers.Trainer(model, config, train_dataset=rows, eval_dataset=rows)

    model = copy.deepcopy(base)
    model = peft.get_peft_model(model, lora()) if kind == "adapter" else model
    trainer = assert_trains_alike(model, trainer_for)
    assert "% of a step" in caplog.text
    trainer.save_model("saved")
    if "adapter" in kind:
        loaded = peft.PeftModel.from_pretrained(base, "saved")
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained("saved")
        assert loaded.config.architectures == ["LlamaForCausalLM"]
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loaded(**batch).loss.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("dtype", "adapter", "settings", "tolerance"),
    [
        (torch.bfloat16, True, {}, 5e-3),
        (torch.float32, False, {}, 1e-2),
        (torch.float32, False, {"bf16": False, "packing": True, "max_length": 16}, 1e-4),
    ],
)
def test_sft_trainer(dtype, adapter, settings, tolerance):
    trl = pytest.importorskip("trl")

    def trainer_for(model):
        config = trl.SFTConfig(
            max_steps=3,
            learning_rate=0.02,
            logging_steps=1,
            per_device_train_batch_size=3,
            **settings | QUIET,
        )
        return trl.SFTTrainer(
            model,
            config,
            train_dataset=table(text=sentences(2)),
            processing_class=tokenizer(),
            peft_config=lora() if adapter else None,
        )

    assert_trains_alike(tiny_llama(initializer_range=0.2).to(dtype), trainer_for, tolerance)


@pytest.mark.parametrize(("softcap", "has_bias"), [(None, False), (3.0, True)])
def test_trls_head_in_tiles(softcap, has_bias):
    original = getattr(pytest.importorskip(trl_head.MODULE), trl_head.NAME)
    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(11, 6), torch.randn(21, 6), torch.randn(21)
    targets = torch.randint(21, (11,))
    weight[17], bias[17] = weight[3], bias[3]  # Of two equal logits the first is the top one.
    hidden[:2], targets[:2] = weight[3], torch.tensor([3, 17])
    weights = [x.requires_grad_() for x in (weight, bias)][: 1 + has_bias]
    hidden.requires_grad_()
    fields = tuple(trl_head.FIELDS)
    settings = trl_head._Settings(0.5, softcap, 0.8, fields)
    arguments = (bias if has_bias else None, targets, 0.8, 8, softcap, 0.5, fields)
    results = [
        (x, torch.autograd.grad(x[0].square().sum() + x[1].square().sum(), [hidden, *weights]))
        for x in (
            trl_head._scores(hidden, weights, targets, settings, "fp32", tile=(4, 8)),
            original.apply(hidden, weight, *arguments),
        )
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_sentence_transformers():
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=2, **sizes, **rates)
    transformers.BertModel(config).save_pretrained("bert")
    tokenizer().save_pretrained("bert")

    def trainer_for(model):
        config = library.SentenceTransformerTrainingArguments(
            max_steps=3, learning_rate=0.01, logging_steps=1, **QUIET
        )
        rows = table(anchor=sentences(2), positive=sentences(12))
        loss = MultipleNegativesRankingLoss(getattr(model, "module", model))
        return library.SentenceTransformerTrainer(model, config, train_dataset=rows, loss=loss)

    model = library.SentenceTransformer("bert")
    assert_trains_alike(model, trainer_for, 1e-3, products=9).save_model("saved")
    embeddings = [x.encode(sentences(3)) for x in (model, library.SentenceTransformer("saved"))]
    torch.testing.assert_close(*embeddings)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning(precision):
    lightning = pytest.importorskip("lightning")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Task(lightning.LightningModule):
        """As in Lightning's own examples, it has no forward method."""

        def __init__(self, width=8):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(4, width), nn.SiLU(), nn.Linear(width, 1))

        def training_step(self, batch):
            loss = (self.net(batch) - batch.sum(1, keepdim=True)).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    torch.manual_seed(0)
    plain, rows = Task(width=6), torch.utils.data.DataLoader(torch.randn(12, 4), batch_size=4)
    model, counts = onward.torch.Module(copy.deepcopy(plain)), []
    for each in (plain, model):
        for _ in range(2):
            trainer = lightning.Trainer(
                max_epochs=1, precision=precision, logger=False, enable_progress_bar=False
            )
            count = works_in_pytorch(lambda: trainer.fit(each, rows))  # noqa: B023
        counts.append(count["aten::silu"])
    assert counts == [3, 0]
    tolerance = 1e-5 if precision == "32-true" else 1e-2
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=tolerance)
    assert_same_state(Task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path), model)
