"""Arrays, images, audio and Python sources, and the faults of calibration data."""

import numpy as np
import pytest
import torch
from builders import IMAGE, ModelBuilder, collect_study, generate_normal_samples, save_two_conv_model
from PIL import Image
from scipy.io import wavfile

import calibwb
from calibwb.study.storage import Study


def save_image_model(directory, shape=(1, 3, 8, 8)):
    builder = ModelBuilder()
    x = builder.input(shape)
    x = builder.Transpose(x, perm=[0, 3, 1, 2]) if shape[3] == 3 else x
    return builder.save(
        directory,
        builder.Flatten(builder.GlobalAveragePool(builder.Conv(x, builder.weight(2, min(shape[1], 3), 3, 3)))),
    )


def collect_samples(model, data, **settings):
    result = calibwb.collect(
        model, data, model.parent / "study", overwrite=True, **{"holdout": 0, "target": "ort"} | settings
    )
    stored = Study(model.parent / "study").calibration
    return stored.load(sorted(range(len(stored)), key=lambda index: stored.entries[index].origin)), result


def get_messages(result, code):
    return " ".join(item.message for item in result.findings if item.code == code)


def test_non_finite_samples_are_named_and_skipped(tmp_path):
    data = generate_normal_samples(*IMAGE)
    data[5, 0, 0, 0, 0] = np.nan
    data[40, 0, 1, 1, 1] = np.inf
    manifest = Study(collect_study(save_two_conv_model(tmp_path), data, holdout=0)).manifest
    assert manifest.samples == 62
    assert all(f"data.npz, sample {n}: 'x'" in get_messages(manifest, "samples-skipped") for n in (5, 40))


@pytest.mark.parametrize("batch", [1, 10])
def test_a_short_last_batch_counts_once(tmp_path, batch):
    data = generate_normal_samples(8, 8, 8)
    loader = torch.utils.data.DataLoader(torch.tensor(data), batch_size=10 if batch == 1 else 1)
    calibwb.collect(
        save_two_conv_model(tmp_path, (batch, 8, 8, 8)),
        loader,
        tmp_path / "study",
        eval_data=list(data[:10] + 1),
        target="ort",
    )
    calibwb.analyze(tmp_path / "study")
    assert Study(tmp_path / "study").load_run().load_layer_details("x")["sum:counts:x"].sum() == data.size


@pytest.mark.parametrize("method", ["minmax", "percentile", "entropy", "mse"])
def test_mixed_sizes_and_a_scalar_tensor(tmp_path, method):
    builder = ModelBuilder()
    y = builder.conv(builder.input(("n", 8, "h", "w")))
    model = builder.save(tmp_path, builder.Mul(y, builder.ReduceL2(builder.conv("x"), keepdims=0, name="scalar")))
    (tmp_path / "data").mkdir()
    for n in range(30):
        np.save(tmp_path / "data" / f"{n}.npy", generate_normal_samples(1, 8, 8 + n % 3, 8, seed=n)[0])
    result = calibwb.collect(model, tmp_path / "data", tmp_path / "study", target="ort", shape={"x": "1,8,9,8"})
    assert result.samples + result.holdout == 30 and "one size" in get_messages(result, "converted")
    assert calibwb.analyze(tmp_path / "study", method=method).outputs[0].sqnr_db > 10
    assert (
        Study(tmp_path / "study").load_run().load_layer_details("scalar")["sum:counts:scalar"].sum() == result.samples
    )


def test_types_are_converted_unless_that_loses_values(tmp_path):
    assert "float64 to float32" in get_messages(
        Study(collect_study(save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE).astype(float))).manifest,
        "converted",
    )
    builder = ModelBuilder()
    model = builder.save(tmp_path, builder.Gather(builder.weight(9, 4), builder.input((1, 2), dtype=np.int64)))
    with pytest.raises(calibwb.InputError, match=r"int64, and 0\.5 would change"):
        collect_study(model, np.full((8, 1, 2), 0.5), name="other")


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        (
            {"a": generate_normal_samples(1, 8, 8, 3), "b": generate_normal_samples(1, 3, 8, 8)},
            r"\[1,3,8,8\].*\[64,1,8,8,3\]",
        ),
        ({"a": generate_normal_samples(1, 3, 8, 8), "bb": generate_normal_samples(1, 3, 8, 8)}, "input 'b'.*a, bb"),
        (
            {"a": generate_normal_samples(1, 3, 8, 8), "b": generate_normal_samples(1, 3, 8, 8, count=60)},
            "'a' has 64, 'b' has 60",
        ),
        ({"a": np.array([None] * 4), "b": np.zeros(4)}, "plain number arrays"),
    ],
)
def test_invalid_arrays_are_refused(tmp_path, arrays, expected):
    builder = ModelBuilder()
    with pytest.raises(calibwb.InputError, match=expected):
        collect_study(
            builder.save(tmp_path, builder.Add(builder.input((1, 3, 8, 8), "a"), builder.input((1, 3, 8, 8), "b"))),
            arrays,
        )


@pytest.mark.parametrize("channels", [1, 3])
def test_image_modes(tmp_path, channels):
    gray = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
    (tmp_path / "images").mkdir()
    for mode in ("RGB", "RGBA", "L", "P"):
        Image.fromarray(gray).convert(mode).save(tmp_path / "images" / f"{mode}.png")
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "images" / "deep.png")
    batch, result = collect_samples(save_image_model(tmp_path, (1, channels, 8, 8)), tmp_path / "images", preset="raw")
    assert batch.inputs["x"].shape == (5, 1, channels, 8, 8) and (batch.inputs["x"] == gray).all()
    assert get_messages(result, "converted").count("1 sample(s)") == 4


@pytest.mark.parametrize(("color", "channel"), [("rgb", 0), ("bgr", 2)])
@pytest.mark.parametrize("shape", [(1, 3, 8, 8), (1, 8, 8, 3)])
def test_channel_order_is_explicit_and_recorded(tmp_path, color, channel, shape):
    for name in ("a.png", "b.jpg", "c d.bmp"):
        Image.new("RGB", (20, 20), "red").save(tmp_path / name)
    (tmp_path / "list.txt").write_text("a.png\nb.jpg\nc d.bmp\n")
    with pytest.raises(calibwb.InputError, match="cannot be guessed"):
        collect_samples(save_image_model(tmp_path, shape), tmp_path / "list.txt")
    batch, result = collect_samples(
        save_image_model(tmp_path, shape), tmp_path / "list.txt", mean="100", std="50", color=color
    )
    pixels = np.moveaxis(batch.inputs["x"][:, 0], shape.index(3), -1).reshape(-1, 3)
    assert pixels == pytest.approx(np.tile(np.where(np.arange(3) == channel, 3.1, -2), (192, 1)), abs=0.05)
    assert result.preprocessing["color"] == color


def test_exif_rotation_letterbox_and_directory_labels(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name, level in (("cat", 10), ("dog", 200)):
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.new("RGB", (16, 8), (level,) * 3).save(tmp_path / "images" / name / "a.png", exif=exif)
    batch, _ = collect_samples(save_image_model(tmp_path), tmp_path / "images", preset="raw", resize="letterbox")
    assert batch.truths == [0, 1]
    assert (batch.inputs["x"][1] == [114, 114, 200, 200, 200, 200, 114, 114]).all()


def test_unreadable_files_are_named(tmp_path):
    model = save_image_model(tmp_path)
    directory = tmp_path / "images"
    directory.mkdir()
    with pytest.raises(calibwb.InputError, match="no usable sample"):
        collect_samples(model, directory, preset="unit")
    Image.effect_noise((64, 64), 50).save(tmp_path / "whole.jpg")
    (directory / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:900])
    (directory / "notes.txt").write_text("a stray file")
    with pytest.raises(calibwb.InputError, match=r"No usable.*cut\.jpg"):
        collect_samples(model, directory, preset="unit")
    (tmp_path / "whole.jpg").rename(directory / "whole.jpg")
    result = collect_samples(model, directory, preset="unit")[1]
    assert "cut.jpg" in get_messages(result, "samples-skipped") and "notes.txt" in get_messages(result, "files-ignored")


def test_wav_files_become_clips(tmp_path):
    wave = np.sin(np.arange(800) / 9)
    wavfile.write(tmp_path / "a.wav", 16000, np.int16(32767 * np.stack([wave, wave], axis=1)))
    builder = ModelBuilder()
    batch, _ = collect_samples(
        builder.save(tmp_path, builder.dense(builder.input((1, 200)), 200, 2)), tmp_path / "a.wav"
    )
    assert batch.inputs["x"].ravel() == pytest.approx(wave, abs=1e-4)


def test_python_sources_data_sets_and_transforms(tmp_path):
    import datasets

    builder = ModelBuilder()
    x = generate_normal_samples(16, count=12)
    labels = np.arange(12) % 4
    model = builder.save(tmp_path, builder.dense(builder.input((1, 16)), 16, 4))
    table = datasets.Dataset.from_dict({"x": x, "label": labels})
    table.save_to_disk(tmp_path / "saved")
    table.to_parquet(tmp_path / "files" / "train.parquet")
    np.save(tmp_path / "halves.npy", x / 2)
    np.save(tmp_path / "labels.npy", labels)
    (tmp_path / "steps.py").write_text("def double(item):\n    return 2 * item\n")
    (tmp_path / "settings.toml").write_text(
        f"transform = '{tmp_path / 'steps.py'}:double'\nlabels = '{tmp_path / 'labels.npy'}'\n"
    )
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(labels)), batch_size=5
    )
    sources = [
        (data, {})
        for data in (zip(x, labels, strict=True), loader, table, tmp_path / "saved", f"hf://{tmp_path / 'files'}")
    ]
    for data, settings in [*sources, (tmp_path / "halves.npy", {"config": tmp_path / "settings.toml"})]:
        batch, _ = collect_samples(model, data, **settings)
        assert sorted(zip(batch.inputs["x"][:, 0, 0], batch.truths, strict=True)) == sorted(
            zip(x[:, 0], labels, strict=True)
        )


def test_sampling_is_seeded_and_coverage_finds_the_extremes(tmp_path):
    model = save_two_conv_model(tmp_path)
    data = generate_normal_samples(*IMAGE)
    data[17] *= 30
    np.save(tmp_path / "data.npy", data)
    first, again, other = (
        collect_samples(model, tmp_path / "data.npy", samples=8, seed=seed, sampling="random")[0].entries
        for seed in (0, 0, 1)
    )
    assert first == again != other
    assert (
        collect_samples(model, tmp_path / "data.npy", samples=8, sampling="coverage")[0].inputs["x"].max() == data.max()
    )


FAULTS = {
    "all-zero": lambda data: (data * (np.arange(64) != 3).reshape(-1, 1, 1, 1, 1), None),
    "constant": lambda data: (np.concatenate([data, np.ones_like(data[:1])]), None),
    "duplicate": lambda data: (np.concatenate([data, data[:2]]), None),
    "not-normalised": lambda data: ((data * 50 + 128).clip(0, 255), None),
    "leakage": lambda data: (data[:40], data[36:]),
    "drift": lambda data: (data[:40], 4 * data[40:]),
    None: lambda data: (data[:40], data[40:]),
}


@pytest.mark.parametrize("code", FAULTS)
def test_each_injected_fault_gives_only_its_finding(tmp_path, code):
    data, holdout_data = FAULTS[code](generate_normal_samples(1, 3, 8, 8))
    findings = Study(
        collect_study(
            save_image_model(tmp_path), data, holdout_data, holdout=0 if holdout_data is None else None, task="none"
        )
    ).manifest.findings
    assert [item.code for item in findings if item.severity != "note" and item.fix] == ([code] if code else [])
