"""FP32 WER of real models on real recordings equals that of the Transformers pipeline."""

import re
from pathlib import Path

import pytest
import soundfile
import transformers

import calibwb
from calibwb.study.storage import Study

CLIP_COUNT = 6
HOLDOUT_COUNT = 4


def split_words(text):
    return re.findall(r"[a-z0-9]+(?:'[a-z]+)?", text.lower())


def compute_edit_distance(reference, hypothesis):
    row = list(range(len(hypothesis) + 1))
    for reference_index, expected in enumerate(reference, 1):
        previous = row
        row = [reference_index]
        for index, actual in enumerate(hypothesis):
            row.append(min(previous[index] + int(expected != actual), previous[index + 1] + 1, row[-1] + 1))
    return row[-1]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["wav2vec2", "whisper"])
def test_fp32_wer_equals_the_pipelines(model, hub, shared, tmp_path):
    labels = shared / "speech/metadata.csv"
    files = sorted((shared / "speech/wavs").iterdir(), key=lambda path: path.stat().st_size)[:CLIP_COUNT]
    (tmp_path / "clips.txt").write_text("\n".join(map(str, files)))
    calibwb.collect(
        f"hf:{hub(model)}",
        tmp_path / "clips.txt",
        tmp_path / "study",
        task="transcription",
        labels=labels,
        target="ort",
        holdout=HOLDOUT_COUNT,
    )
    wer, _ = calibwb.analyze(tmp_path / "study").metrics

    references = {line.split("|")[0]: split_words(line.split("|")[2]) for line in labels.read_text().splitlines()}
    pipeline = transformers.pipeline("automatic-speech-recognition", hub(model))
    error_count = 0
    word_count = 0
    for entry in Study(tmp_path / "study").holdout.entries:
        reference = references[Path(entry.origin).stem]
        hypothesis = split_words(pipeline(soundfile.read(entry.origin, dtype="float32")[0])["text"])
        error_count += compute_edit_distance(reference, hypothesis)
        word_count += len(reference)
    print(f"{model}: pipeline {error_count}/{word_count}, FP32 {wer.fp32:.4f}, INT8 {wer.int8:.4f}")
    assert wer.fp32 == pytest.approx(error_count / word_count)
