"""Transcription studies of tiny, randomly initialized models. Transformers gives the expected transcripts."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers

import calibwb
from calibwb.metrics.transcription.text import decode_transcripts
from calibwb.metrics.transcription.whisper import WhisperDecoder
from calibwb.report.transcripts import format_transcript_rows
from calibwb.study.storage import Study

TEXTS = ["a b", "b c a", "<b>c</b>", "a a", "c b", "b"]
OPTIONS = {"task": "transcription", "target": "ort", "samples": 2, "holdout": 4}


def write_clips(directory, lengths):
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index, (length, text) in enumerate(zip(lengths, TEXTS, strict=True)):
        soundfile.write(directory / f"{index}.flac", rng.normal(0, 0.02 * (index + 1), length), 16_000)
        (directory / f"{index}.txt").write_text(text)
    return directory


@pytest.fixture(scope="module")
def ctc_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ctc")
    tokens = ["<s>", "</s>", "<unk>", "A", "B", "C", "|", "<pad>"]
    (directory / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    transformers.Wav2Vec2CTCTokenizer(str(directory / "vocab.json")).save_pretrained(directory)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        vocab_size=len(tokens),
        pad_token_id=7,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=[8, 8],
        conv_kernel=[20, 16],
        conv_stride=[20, 16],
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def ctc_onnx(ctc_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "ctc.onnx"
    calibwb.import_model(f"hf:{ctc_directory}", path, shape={"input_values": (1, 4000)}, target="ort")
    return path


@pytest.fixture(scope="module")
def whisper_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("whisper")
    tokens = ["<|endoftext|>", "<|startoftranscript|>", *"abcdefgh"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.WhisperTokenizer(vocab=vocabulary, merges=[]).save_pretrained(directory)
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(directory)
    torch.manual_seed(0)
    config = transformers.WhisperConfig(
        vocab_size=len(tokens),
        num_mel_bins=8,
        d_model=12,
        encoder_layers=1,
        decoder_layers=1,
        encoder_ffn_dim=8,
        decoder_ffn_dim=8,
        max_source_positions=50,
        max_target_positions=8,
        init_std=0.5,
        pad_token_id=0,
        bos_token_id=0,
        eos_token_id=0,
        decoder_start_token_id=1,
        begin_suppress_tokens=[0, 1],
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config.max_length = 6
    model.save_pretrained(directory)
    return directory


def load_transcript_rows(path):
    return format_transcript_rows(Study(path).load_run())


def test_evaluate_reads_new_recordings_with_and_without_transcripts(ctc_directory, ctc_onnx, tmp_path):
    clips = write_clips(tmp_path / "clips", [3000] * 6)
    calibwb.collect(ctc_onnx, clips, tmp_path / "study", preprocessor=ctc_directory, **OPTIONS)
    calibwb.analyze(tmp_path / "study")
    new_clips = write_clips(tmp_path / "new", [3500] * 6)
    labelled = calibwb.evaluate(tmp_path / "study", new_clips)
    assert (labelled.samples, labelled.metrics[0].name) == (6, "wer")
    assert labelled.metrics[0].fp32 > 0
    for transcript in new_clips.glob("*.txt"):
        transcript.unlink()
    unlabelled = calibwb.evaluate(tmp_path / "study", new_clips)
    assert unlabelled.metrics[0].fp32 == unlabelled.signed.metrics[0].fp32 == 0


def test_ctc_transcripts_equal_the_pipelines(ctc_directory, tmp_path):
    clips = write_clips(tmp_path / "clips", [32_000] * 6)
    manifest = calibwb.collect(f"hf:{ctc_directory}", clips, tmp_path / "study", **OPTIONS)
    assert manifest.inputs[0].model_shape == [1, 32_000]
    assert [metric.name for metric in calibwb.analyze(tmp_path / "study").metrics] == ["wer", "cer"]
    pipeline = transformers.pipeline("automatic-speech-recognition", str(ctc_directory))
    rows = load_transcript_rows(tmp_path / "study")
    assert len(rows) == 4
    for row in rows:
        assert (
            row["FP32"].split() == pipeline(soundfile.read(clips / row["Sample"], dtype="float32")[0])["text"].split()
        )
        assert row["Reference"] == TEXTS[int(row["Sample"][0])]
    calibwb.signoff(tmp_path / "study")
    page = (tmp_path / "study/review/report.html").read_text()
    assert "&lt;s&gt;" in page
    assert "<s>" not in page


def test_long_utterance_is_never_cropped(ctc_directory, ctc_onnx, tmp_path):
    clips = write_clips(tmp_path / "clips", [4000, 4001, 3000, 2000, 1000, 3000])
    (clips / "5.txt").unlink()
    manifest = calibwb.collect(ctc_onnx, clips, tmp_path / "study", preprocessor=ctc_directory, **OPTIONS)
    messages = {finding.code: finding.message for finding in manifest.findings}
    assert "1.flac" in messages["utterances-too-long"]
    assert "5.flac" in messages["transcripts-missing"]
    assert manifest.samples + manifest.holdout == 4
    long_clips = write_clips(tmp_path / "long", [5000] * 6)
    with pytest.raises(calibwb.InputError, match="6 of 6 utterances exceed"):
        calibwb.collect(ctc_onnx, long_clips, tmp_path / "refused", preprocessor=ctc_directory, **OPTIONS)


def test_long_transform_result_is_never_cropped(ctc_directory, ctc_onnx, tmp_path):
    def read_clip(path):
        return {"array": soundfile.read(path)[0], "sampling_rate": 16_000}

    clips = write_clips(tmp_path / "clips", [4000, 4001, 3000, 2000, 1000, 3000])
    manifest = calibwb.collect(
        ctc_onnx, clips, tmp_path / "study", preprocessor=ctc_directory, transform=read_clip, **OPTIONS
    )
    (finding,) = [finding for finding in manifest.findings if finding.code == "samples-skipped"]
    assert "1.flac: the utterance is longer" in finding.message


def test_fp32_is_the_reference_without_transcripts(ctc_directory, ctc_onnx, tmp_path):
    clips = write_clips(tmp_path / "clips", [24_000] * 6)
    (clips / "0.txt").unlink()
    manifest = calibwb.collect(ctc_onnx, clips / "0.flac", tmp_path / "study", preprocessor=ctc_directory, **OPTIONS)
    assert manifest.holdout == 4
    wer, _ = calibwb.analyze(tmp_path / "study").metrics
    assert wer.fp32 == 0
    assert "Reference" not in load_transcript_rows(tmp_path / "study")[0]


def test_rows_keep_their_transcripts(ctc_directory, ctc_onnx, tmp_path):
    rng = np.random.default_rng(0)
    rows = [{"audio": {"array": rng.normal(0, 0.1, 1500), "sampling_rate": 8000}, "text": text} for text in TEXTS]
    rows[0]["audio"]["array"] = rng.normal(0, 0.1, 2001)
    manifest = calibwb.collect(
        ctc_onnx,
        rows[1:3],
        tmp_path / "study",
        eval_data=iter([rows[0], *rows[3:]]),
        preprocessor=ctc_directory,
        **OPTIONS,
    )
    assert "samples-skipped" in {finding.code for finding in manifest.findings}
    assert sorted(decode_transcripts(Study(tmp_path / "study").holdout.load_ground_truth(range(3)))) == sorted(
        TEXTS[3:]
    )


def test_whisper_study_is_movable_and_decodes_fp32_once(whisper_directory, tmp_path, monkeypatch):
    directory = shutil.copytree(whisper_directory, tmp_path / "whisper")
    clips = write_clips(tmp_path / "clips", [9000, 16_000, 5000, 12_000, 3000, 7000])
    monkeypatch.chdir(tmp_path)
    calibwb.collect("hf:whisper", clips, "collected", **OPTIONS)
    study = shutil.move(tmp_path / "collected", clips / "study")
    monkeypatch.chdir(clips)
    decoded = []
    generate_text = WhisperDecoder._generate_text

    def record_call(decoder, hidden_states):
        decoded.append(hidden_states)
        return generate_text(decoder, hidden_states)

    monkeypatch.setattr(WhisperDecoder, "_generate_text", record_call)
    calibwb.analyze(study)
    assert len(decoded) == 8
    calibwb.analyze(study, method="percentile", name="percentile")
    assert len(decoded) == 12

    model = transformers.WhisperForConditionalGeneration.from_pretrained(directory)
    processor = transformers.WhisperProcessor.from_pretrained(directory)
    for row in load_transcript_rows(study):
        features = processor(soundfile.read(clips / row["Sample"])[0], sampling_rate=16_000, return_tensors="pt")
        expected = processor.decode(model.generate(**features, num_beams=5)[0], skip_special_tokens=True)
        assert row["FP32"] == expected != ""
    assert len(list(study.glob("cache/transcript-*.json"))) == 4


def test_changed_or_missing_whisper_decoder_is_refused(whisper_directory, tmp_path):
    decoder = WhisperDecoder.from_pretrained(str(whisper_directory), None)
    hidden_states = np.zeros((1, 50, 12), np.float32)
    with pytest.raises(calibwb.InputError, match="has changed"):
        decoder.replace(fingerprint="other").transcribe(hidden_states)
    with pytest.raises(calibwb.InputError, match="needs the Whisper decoder in"):
        decoder.replace(name=str(tmp_path / "missing")).transcribe(hidden_states)
