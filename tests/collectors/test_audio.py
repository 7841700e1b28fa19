"""Audio formats, and reading clips."""

import numpy as np
import pytest
import soundfile
from onnx import TensorProto, helper, save
from scipy import signal
from scipy.io import wavfile

import calibwb
from calibwb.collectors.dataset import InvalidSampleError
from calibwb.collectors.preprocessing import audio, audio_clips
from calibwb.collectors.preprocessing.audio_clips import ClipReader


def create_chirp(length, sample_rate=16_000):
    return 0.5 * signal.chirp(np.arange(length) / sample_rate, 100, length / sample_rate, 1500)


@pytest.mark.parametrize(
    ("subtype", "offset", "scale"),
    [("PCM_U8", 128, 2**7), ("PCM_16", 0, 2**15), ("PCM_24", 0, 2**31), ("PCM_32", 0, 2**31), ("FLOAT", 0, 1)],
)
@pytest.mark.filterwarnings("ignore:Chunk")
def test_wav_values_equal_scipy(tmp_path, subtype, offset, scale):
    path = tmp_path / "stereo.wav"
    soundfile.write(path, np.random.default_rng(0).uniform(-1, 1, (500, 2)), 8000, subtype)
    expected = ((wavfile.read(path)[1].astype(np.float32) - offset) / scale).mean(axis=1)
    np.testing.assert_array_equal(audio.read_audio(path, "stereo").values, expected)


@pytest.mark.parametrize("suffix", [".flac", ".mp3", ".ogg"])
def test_compressed_clip_equals_slice_of_file(tmp_path, suffix):
    path = tmp_path / f"chirp{suffix}"
    expected = create_chirp(32_000)
    soundfile.write(path, expected, 16_000)
    assert audio.is_audio(path.read_bytes())
    values = audio.read_audio(path.read_bytes(), "chirp").values
    assert np.std(values - expected) < 0.03
    clip = ClipReader(None, tmp_path).read_clip(path, 20_001, 500)
    np.testing.assert_array_equal(clip.values, values[20_001:20_501])


@pytest.mark.parametrize("source_rate", [8000, 22_050, 48_000])
def test_block_resampling_equals_whole_file_resampling(tmp_path, monkeypatch, source_rate):
    monkeypatch.setattr(audio_clips, "_BLOCK_LENGTH", 1000)
    values = np.random.default_rng(0).uniform(-1, 1, 5003).astype(np.float32)
    soundfile.write(tmp_path / "noise.wav", values, source_rate, "FLOAT")
    clip = ClipReader(16_000, tmp_path).read_clip(tmp_path / "noise.wav", 0, 100_000)
    np.testing.assert_array_equal(clip.values, signal.resample_poly(values, 16_000, source_rate))


@pytest.mark.parametrize("content", [b"", b"RIFF\0\0\0\0WAVE", b"fLaC" + bytes(40), b"text"])
def test_damaged_file_is_an_invalid_sample(tmp_path, content):
    (tmp_path / "damaged.flac").write_bytes(content)
    with pytest.raises(InvalidSampleError, match=r"damaged\.flac: "):
        ClipReader(None, tmp_path).read_clip(tmp_path / "damaged.flac", 0, 10)


def test_each_file_is_resampled_once(tmp_path, monkeypatch):
    (tmp_path / "clips").mkdir()
    rng = np.random.default_rng(0)
    for index in range(16):
        soundfile.write(tmp_path / "clips" / f"{index}.flac", rng.uniform(-1, 1, 400), 8000)
    model = helper.make_model(
        helper.make_graph(
            [helper.make_node("Relu", ["x"], ["y"])],
            "relu",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 100])],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 100])],
        ),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
    )
    save(model, tmp_path / "model.onnx")
    resampled_lengths = []
    resample_poly = signal.resample_poly

    def record_call(values, *rates):
        resampled_lengths.append(len(values))
        return resample_poly(values, *rates)

    monkeypatch.setattr(signal, "resample_poly", record_call)
    manifest = calibwb.collect(
        tmp_path / "model.onnx", tmp_path / "clips", tmp_path / "study", sample_rate=16_000, target="ort"
    )
    assert manifest.samples + manifest.holdout == 128
    assert resampled_lengths == [400] * 16
