"""The tasks of onward.export for sequence-to-sequence, speech and embeddings."""

import json

import pytest
from modules import torch

import onward

transformers = pytest.importorskip("transformers")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
WAV2VEC2 = SMALL | {"conv_dim": [8, 8], "conv_kernel": [40, 8], "conv_stride": [20, 8]}
WAV2VEC2 |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WAV2VEC2 |= {"intermediate_size": 16}


def saved(loader, kind, folder, **settings):
    torch.manual_seed(0)
    module = loader.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    module.save_pretrained(folder)
    return module


def assert_predicts(folder, task, batch, expected, **options):
    path = onward.export(folder, path=folder / "m.onnx", task=task)
    model = onnx.load(path)
    assert [value.name for value in model.graph.input] == list(batch)
    assert [value.name for value in model.graph.output] == list(expected)
    assert json.loads(model.metadata_props[-1].value)["task"] == task
    found = onward.Trainer(path, threads=1, **options).predict(batch)
    name = next(iter(expected))
    torch.testing.assert_close(torch.from_numpy(found[name]), expected[name], atol=1e-4, rtol=1e-4)
    return path


def assert_has_own_loss(module, folder, task, batch):
    batch["labels"] = torch.randint(3, 20, (3, 9))
    batch["labels"][1, 4:] = -100
    result = module(**batch)
    path = assert_predicts(folder, task, batch, {"logits": result.logits, "loss": result.loss})
    assert onward.Trainer(path).evaluate([batch]).loss == pytest.approx(result.loss.item(), 1e-4)
    return path


def padded(name, x):
    mask = torch.ones(x.shape, dtype=torch.int64)
    mask[2, x.shape[1] * 2 // 3 :] = 0
    return {name: x, "attention_mask": mask}


def test_text_to_text_takes_two_lengths_and_names_its_adapters_task(tmp_path):
    settings = {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    module = saved(transformers.AutoModelForSeq2SeqLM, "t5", tmp_path, **SMALL, **settings)
    batch = padded("input_ids", torch.randint(20, (3, 5)))
    path = assert_has_own_loss(module, tmp_path, "text2text-generation", batch)
    onward.Trainer(path, lora_rank=2).save_adapter(tmp_path / "adapter")
    adapter = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert adapter["task_type"] == "SEQ_2_SEQ_LM"


def test_speech_is_recognised_by_a_decoder(tmp_path):
    settings = {"vocab_size": 20, "d_model": 16, "num_mel_bins": 8, "max_source_positions": 50}
    for side in ("encoder", "decoder"):
        settings |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    settings |= {f"{x}_token_id": 1 for x in ("pad", "bos", "eos", "decoder_start")}
    module = saved(transformers.AutoModelForSpeechSeq2Seq, "whisper", tmp_path, **settings)
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(tmp_path)
    batch = {"input_features": torch.randn(3, 8, 100)}
    assert_has_own_loss(module, tmp_path, "automatic-speech-recognition", batch)


def test_speech_is_recognised_by_ctc(tmp_path):
    settings = WAV2VEC2 | {"ctc_loss_reduction": "mean"}
    module = saved(transformers.AutoModelForCTC, "wav2vec2", tmp_path, **settings)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(tmp_path)
    batch = padded("input_values", torch.randn(3, 5003))
    assert_has_own_loss(module, tmp_path, "automatic-speech-recognition", batch)


def test_sound_is_classified(tmp_path):
    module = saved(transformers.AutoModelForAudioClassification, "wav2vec2", tmp_path, **WAV2VEC2)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    batch = {"input_values": torch.randn(3, 5003)}
    assert_predicts(tmp_path, "audio-classification", batch, module(**batch), loss="cross-entropy")


def write_modules(folder, kinds, pooling):
    modules = [
        {"path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.mark.parametrize("has_modules", [False, True])
def test_an_embedding_is_that_of_sentence_transformers(has_modules, tmp_path):
    layers = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    module = saved(transformers.AutoModel, "bert", tmp_path, **SMALL, intermediate_size=16)
    batch = padded("input_ids", torch.randint(20, (3, 5)))
    batch["attention_mask"][0, :2] = 0
    batch["token_type_ids"] = 0 * batch["input_ids"]
    flags = ["cls_token", "lasttoken", *(f"{x}_tokens" for x in ("max", "mean", "weightedmean"))]
    pooling = {f"pooling_mode_{flag}": True for flag in [*flags, "mean_sqrt_len_tokens"]}
    steps = [layers.Pooling(16)]
    if has_modules:
        pooling["word_embedding_dimension"] = 16
        write_modules(tmp_path, ["Transformer", "Pooling", "Normalize"], pooling)
        steps = [layers.Pooling.load(str(tmp_path / "1_Pooling")), layers.Normalize()]
    features = batch | {"token_embeddings": module(**batch).last_hidden_state}
    expected = {"sentence_embedding": torch.nn.Sequential(*steps)(features)["sentence_embedding"]}
    assert_predicts(tmp_path, "sentence-similarity", batch, expected, loss="mse")


@pytest.mark.parametrize(
    ("kinds", "pooling", "problem"),
    [
        (["Pooling", "Dense"], {}, "models.Dense"),
        (["Pooling"], {"pooling_mode": "median"}, "median"),
        (["Pooling"], {"include_prompt": False}, "prompt"),
    ],
)
def test_an_embedding_of_another_kind_is_refused(kinds, pooling, problem, tmp_path):
    saved(transformers.AutoModel, "bert", tmp_path, **SMALL, intermediate_size=16)
    write_modules(tmp_path, ["Transformer", *kinds], pooling)
    with pytest.raises(onward.Error, match=problem):
        onward.export(tmp_path, path=tmp_path / "m.onnx", task="sentence-similarity")


def clip():
    text = {"vocab_size": 30, "bos_token_id": 0, "eos_token_id": 29, **TOWER}
    module = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=VISION))

    def batch(rows, length):
        ids = torch.randint(1, 29, (rows, length)).index_fill(1, torch.tensor([length - 2]), 29)
        return {"input_ids": ids, "pixel_values": torch.randn(rows, 3, 8, 8)}

    return module, batch, {"return_loss": True}


def llava():
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=30, **TOWER),
        vision_config=transformers.CLIPVisionConfig(**VISION),
        image_token_index=29,
        vision_feature_layer=-1,
    )

    def batch(rows, length):
        ids = torch.randint(1, 29, (rows, length))
        ids[:, rows : rows + 4] = 29
        labels = ids.masked_fill(ids == 29, -100)
        return {"input_ids": ids, "pixel_values": torch.randn(rows, 3, 8, 8), "labels": labels}

    return transformers.LlavaForConditionalGeneration(config), batch, {}


TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION = {"image_size": 8, "patch_size": 4, **TOWER}


@pytest.mark.parametrize("make", [clip, llava])
def test_images_with_text_take_any_batch_and_length(make, tmp_path):
    torch.manual_seed(0)
    module, batch, settings = make()
    path = onward.export(module, batch(2, 12) | settings, tmp_path / "m.onnx")
    other = batch(5, 17)
    expected = pytest.approx(module(**other, **settings).loss.item(), rel=1e-4)
    assert onward.Trainer(path, threads=1).step(other).loss == expected
    session = onnxruntime.InferenceSession(path)
    assert session.run(["loss"], {name: x.numpy() for name, x in other.items()})[0] == expected
