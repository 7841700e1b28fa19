"""Hub models keep their heads. Each is tiny and randomly initialized, and PyTorch gives the expected outputs."""

import json

import numpy as np
import pytest
import torch
import transformers
from builders import ModelBuilder, create_runner
from PIL import Image
from scipy.io import wavfile

import calibwb
from calibwb.frontends.module_loader import open_module
from calibwb.study.storage import Study

ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = ENCODER | {"vocab_size": 40}
IMAGE = ENCODER | {"image_size": [16, 32], "patch_size": 8}
WAVEFORM = TEXT | {
    "conv_dim": [8, 8],
    "conv_kernel": [20, 8],
    "conv_stride": [20, 8],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
SEGFORMER = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
WHISPER = {
    "d_model": 12,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
    "max_source_positions": 10,
}
TOKENS = {"input_ids": (1, 64), "attention_mask": (1, 64)}
PIXELS = {"pixel_values": (1, 3, 16, 32)}


def save_model(directory, class_name, options):
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**options)).eval()
    model.save_pretrained(directory)
    return model


@pytest.mark.parametrize(
    ("class_name", "options", "shapes", "output_names"),
    [
        ("BertModel", TEXT, TOKENS, ["last_hidden_state"]),
        ("BertForTokenClassification", TEXT, TOKENS, ["logits"]),
        ("BertForMaskedLM", TEXT, TOKENS, ["logits"]),
        ("BertForQuestionAnswering", TEXT, TOKENS | {"token_type_ids": (1, 64)}, ["start_logits", "end_logits"]),
        ("GPT2LMHeadModel", {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 40}, TOKENS, ["logits"]),
        ("ViTForImageClassification", IMAGE, PIXELS, ["logits"]),
        ("YolosForObjectDetection", IMAGE, PIXELS, ["logits", "pred_boxes"]),
        ("SegformerForSemanticSegmentation", SEGFORMER, {"pixel_values": (1, 3, 224, 224)}, ["logits"]),
        ("Wav2Vec2ForCTC", WAVEFORM, {"input_values": (1, 16000)}, ["logits"]),
        ("Wav2Vec2ForSequenceClassification", WAVEFORM, {"input_values": (1, 16000)}, ["logits"]),
        (
            "ASTForAudioClassification",
            ENCODER | {"max_length": 32, "num_mel_bins": 16},
            {"input_values": (1, 32, 16)},
            ["logits"],
        ),
        ("WhisperForAudioClassification", WHISPER, {"input_features": (1, 80, 20)}, ["logits"]),
        (
            "PatchTSTForClassification",
            {"d_model": 8, "num_hidden_layers": 1, "num_targets": 3},
            {"past_values": (1, 32, 1), "past_observed_mask": (1, 32, 1)},
            ["prediction_logits"],
        ),
    ],
)
def test_hub_model_keeps_its_head(tmp_path, class_name, options, shapes, output_names):
    model = save_model(tmp_path, class_name, options)
    module = open_module(f"hf:{tmp_path}", None, {})
    assert {name: tuple(tensor.shape) for name, tensor in module.inputs.items()} == shapes
    actual = module.compute_named_outputs(*module.inputs.values())
    expected = model(**module.inputs)
    assert list(actual) == output_names
    for name in output_names:
        torch.testing.assert_close(actual[name], expected[name])


@pytest.mark.parametrize(
    ("architectures", "message"),
    [(None, "weights of a head"), (["BertForCustomRanking"], "BertForCustomRanking. is not supported")],
)
def test_unknown_head_is_refused(tmp_path, architectures, message):
    save_model(tmp_path, "BertForTokenClassification", TEXT)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": architectures}))
    with pytest.raises(calibwb.InputError, match=message):
        calibwb.import_model(f"hf:{tmp_path}", tmp_path / "model.onnx")


def test_audio_model_is_collected_from_wav_files(tmp_path):
    model = save_model(tmp_path / "hub", "Wav2Vec2ForCTC", WAVEFORM)
    extractor = transformers.Wav2Vec2FeatureExtractor()
    extractor.save_pretrained(tmp_path / "hub")
    waveform = np.random.default_rng(0).normal(0.1, 0.1, 40_000).astype(np.float32)
    wavfile.write(tmp_path / "speech.wav", 16000, waveform)
    calibwb.collect(f"hf:{tmp_path / 'hub'}", tmp_path / "speech.wav", tmp_path / "study", target="ort", holdout=0)
    samples = Study(tmp_path / "study").calibration
    assert len(samples) == 2
    for sample, entry in zip(samples, samples.entries, strict=True):
        clip = waveform[int(entry.origin.split()[-1]) :][:16000]
        expected = model(**extractor(clip, sampling_rate=16000, return_tensors="pt")).logits.detach().numpy()
        assert create_runner(tmp_path / "study/compiler/model.onnx")(sample)["logits"] == pytest.approx(
            expected, abs=1e-4
        )


def test_image_processor_decides_a_non_square_size_and_keeps_16_bits(tmp_path):
    save_model(
        tmp_path / "hub", "ConvNextForImageClassification", {"hidden_sizes": [4], "depths": [1], "num_stages": 1}
    )
    transformers.ViTImageProcessor(size={"height": 16, "width": 32}).save_pretrained(tmp_path / "hub")
    counts = np.random.default_rng(0).integers(7000, 8000, (16, 32), dtype=np.uint16)
    Image.fromarray(counts).save(tmp_path / "thermal.png")
    calibwb.collect(f"hf:{tmp_path / 'hub'}", tmp_path / "thermal.png", tmp_path / "study", target="ort", holdout=0)
    (sample,) = Study(tmp_path / "study").calibration
    assert sample["pixel_values"] == pytest.approx(np.broadcast_to(counts / 65535 * 2 - 1, (1, 3, 16, 32)), abs=1e-6)


def collect_calibration(model, data, **settings):
    calibwb.collect(model, data, model.parent / "study", overwrite=True, target="ort", holdout=0, **settings)
    return Study(model.parent / "study").calibration


def test_text_lines_and_pairs_match_the_tokenizer(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "green", "blue"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    tokenizer.save_pretrained(tmp_path / "hub")
    net = ModelBuilder()
    token_ids, type_ids = (net.input((1, 6), name, np.int64) for name in ("input_ids", "token_type_ids"))
    model = net.save(tmp_path, net.Add(net.Gather(net.weight(8, 4), token_ids), net.Gather(net.weight(2, 4), type_ids)))
    (tmp_path / "lines.txt").write_text("\nred blue\n")
    rows = [{"question": "red", "context": "green blue"}]
    options = {"tokenizer": str(tmp_path / "hub")}
    for data, columns, texts in [
        (tmp_path / "lines.txt", None, ["red blue"]),
        (rows, "question,context", ["red", "green blue"]),
    ]:
        (sample,) = collect_calibration(model, data, columns=columns, **options)
        expected = tokenizer(*texts, max_length=6, padding="max_length")
        assert {name: list(array[0]) for name, array in sample.items()} == {name: expected[name] for name in sample}
    with pytest.raises(calibwb.InputError, match=r"question, context\. Choose with `columns`"):
        collect_calibration(model, rows, **options)


def test_audio_features_are_cropped_in_time_only(tmp_path):
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    extractor.save_pretrained(tmp_path / "hub")
    waveform = np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32)
    wavfile.write(tmp_path / "speech.wav", 16000, waveform)

    def collect_features(shape):
        net = ModelBuilder()
        model = net.save(tmp_path, net.dense(net.input(shape), shape[-1], 2))
        return collect_calibration(model, tmp_path / "speech.wav", preprocessor=str(tmp_path / "hub"))

    (sample,) = collect_features((1, 80, 60))
    assert np.array_equal(
        sample["x"], extractor(waveform, sampling_rate=16000, return_tensors="np").input_features[..., :60]
    )
    with pytest.raises(calibwb.InputError, match="takes samples of shape"):
        collect_features((1, 128, 100))


def test_mask_of_a_row_is_cropped_as_its_image_is(tmp_path):
    processor = transformers.BitImageProcessor(size={"shortest_edge": 8}, crop_size=4, do_normalize=False)
    processor.save_pretrained(tmp_path / "hub")
    net = ModelBuilder()
    model = net.save(tmp_path, net.Conv(net.input((1, 3, 4, 4)), net.weight(2, 3, 1, 1)))
    image = Image.fromarray(np.arange(96, dtype=np.uint8).reshape(8, 12))
    rows = [{"photo": image, "annotation": image}]
    samples = collect_calibration(model, rows, labels="annotation", preprocessor=str(tmp_path / "hub"), task="none")
    batch = samples.load([0])
    assert batch.truths[0] == pytest.approx(255 * batch.inputs["x"][0, 0, 0], abs=1e-3)
