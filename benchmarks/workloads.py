"""Generated models and data, whose size is a parameter."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from cases import DATA_DIRECTORY, ROOT, WORK_DIRECTORY

# The model builders and the browser driver are those of the tests.
sys.path.append(str(ROOT / "tests"))

# A factor below 1 shrinks every workload, to try the benchmark code. Such results are not stored.
SCALE = float(os.environ.get("CALIBWB_BENCHMARK_SCALE", 1))
_LAYERS_PER_BLOCK = 3
SAMPLE_RATE = 16_000
FRAME_LENGTH = 576
FRAME_STRIDE = 512
_CALIBRATION_CLIP_COUNT = 12

# The keywords of one `collect` call.
CollectArguments = dict[str, Any]


def scale_count(count: int) -> int:
    return max(round(count * SCALE), 1)


DEEP_LAYER_COUNT = scale_count(4500)


def create_empty_directory(name: str) -> Path:
    directory = WORK_DIRECTORY / name
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    return directory


def create_deep_workload(directory: Path, layer_count: int) -> CollectArguments:
    """Write a residual model of 16 channels, and 32 + 32 samples."""
    from builders import ModelBuilder

    net = ModelBuilder()
    residual = net.input((1, 8, 16))
    for index in range(layer_count // _LAYERS_PER_BLOCK):
        scope = f"/stage.{index // 100}/block.{index}"
        product = net.MatMul(residual, net.weight(16, 16) / 40, name=f"{scope}/MatMul")
        branch = net.Tanh(net.Add(product, net.weight(16) / 40), name=f"{scope}/Tanh")
        residual = net.Add(residual, branch, name=f"{scope}/Add")
    np.save(directory / "data.npy", net.random.standard_normal((64, 1, 8, 16), np.float32))
    return {"model": net.save(directory, residual), "data": directory / "data.npy", "samples": 32, "holdout": 32}


def create_classifier_workload(directory: Path, class_count: int) -> CollectArguments:
    """Write a linear classifier, and 256 + 1,024 samples whose labels are its own predictions."""
    from builders import ModelBuilder

    net = ModelBuilder()
    weight = net.weight(64, class_count).astype(np.float32)
    samples = net.random.standard_normal((1280, 1, 64), np.float32)
    np.savez(directory / "data.npz", x=samples, label=[(sample @ weight).argmax() for sample in samples])
    model = net.save(directory, net.MatMul(net.input((1, 64)), weight))
    return {"model": model, "data": directory / "data.npz", "samples": 256, "holdout": 1024}


def create_audio_workload(directory: Path, duration_seconds: int) -> CollectArguments:
    """Write recordings for Silero VAD. The held-out one repeats other clips than the calibration one, at random."""
    paths = sorted((DATA_DIRECTORY / "speech" / "wavs").iterdir())
    clips = [soundfile.read(path, dtype="float32")[0] for path in paths]
    soundfile.write(directory / "calibration.wav", np.concatenate(clips[:_CALIBRATION_CLIP_COUNT]), SAMPLE_RATE)
    generator = np.random.default_rng(0)
    with soundfile.SoundFile(directory / "holdout.wav", "w", SAMPLE_RATE, channels=1) as recording:
        while remaining_count := duration_seconds * SAMPLE_RATE - recording.frames:
            clip = clips[generator.integers(_CALIBRATION_CLIP_COUNT, len(clips))]
            recording.write(clip[:remaining_count] * generator.uniform(0.2, 1))
    return {
        "model": DATA_DIRECTORY / "onnx" / "silero_vad.onnx",
        "data": directory / "calibration.wav",
        "eval_data": directory / "holdout.wav",
        "state": {"stateN": "state"},
        "set": {"sr": SAMPLE_RATE},
        "shape": {"input": [1, FRAME_LENGTH]},
        "stride": FRAME_STRIDE,
        "holdout": duration_seconds * SAMPLE_RATE // FRAME_STRIDE,
    }
