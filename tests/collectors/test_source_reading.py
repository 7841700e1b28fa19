"""Sources are read as the user meant them, or refused: labels, shapes, pixel depths, file pairs and streams."""

import itertools
import struct
import zlib

import numpy as np
import pytest
import torch
from builders import ModelBuilder, generate_normal_samples
from PIL import Image
from scipy.io import wavfile

import calibwb
from calibwb.collectors.sources import iterables
from calibwb.study.storage import Study


def collect_samples(model, data, **settings):
    """Return the calibration and held-out batches of a new study beside `model`."""
    calibwb.collect(model, data, model.parent / "study", overwrite=True, **{"target": "ort"} | settings)
    study = Study(model.parent / "study")
    return [samples.load(range(len(samples))) for samples in (study.calibration, study.holdout)]


def save_image_model(directory, shape=(1, 3, 4, 4), class_count=3):
    net = ModelBuilder()
    features = net.Conv(net.input(shape), net.weight(class_count, shape[1], 1, 1))
    return net.save(directory, net.Flatten(net.GlobalAveragePool(features)))


def save_dense_model(directory, width=4, class_count=3):
    net = ModelBuilder()
    return net.save(directory, net.dense(net.input((1, width)), width, class_count))


def save_sequence_model(directory, dims=(1, "steps", 2)):
    net = ModelBuilder()
    return net.save(directory, net.dense(net.input(dims), 2, 3))


def save_gray_images(directory, levels):
    directory.mkdir(parents=True)
    for level in levels:
        Image.new("RGB", (4, 4), (level,) * 3).save(directory / f"{level}.png")


def get_labels_by_first_value(batch):
    pairs = zip(batch.inputs["x"], batch.truths, strict=True)
    return {round(float(x.flat[0])): float(truth) for x, truth in pairs}


def save_16_bit_png(path, pixels, color_type):
    def encode_chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, color_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = [encode_chunk(b"IHDR", header), encode_chunk(b"IDAT", rows), encode_chunk(b"IEND", b"")]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def save_16_bit_tiff(path, pixels, byte_order, is_compressed):
    strip = pixels.astype(f"{byte_order}u2").tobytes()
    strip = zlib.compress(strip) if is_compressed else strip
    height, width, _ = pixels.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 8, 277: 3, 278: height}
    tags[279] = len(strip)
    strip += b"\0" * (len(strip) % 2)
    entries = b"".join(struct.pack(f"{byte_order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = {"<": b"II", ">": b"MM"}[byte_order] + struct.pack(f"{byte_order}HI", 42, 8 + len(strip))
    path.write_bytes(header + strip + struct.pack(f"{byte_order}H", len(tags)) + entries + bytes(4))


@pytest.mark.parametrize(("preset", "color"), [("imagenet", "bgr"), ("caffe", "rgb")])
def test_color_reverses_a_preset_with_its_channels(tmp_path, preset, color):
    model = save_image_model(tmp_path)
    images = [Image.new("RGB", (4, 4), (200, 90, 10))]
    original, swapped = (collect_samples(model, images, preset=preset, color=order)[0] for order in (None, color))
    assert np.array_equal(swapped.inputs["x"], original.inputs["x"][:, :, ::-1])


@pytest.mark.parametrize(("mean", "std"), [("127.5", "0.5"), ("0.5", "127.5"), ("-100", "0.2")])
def test_mean_and_std_in_different_units_are_refused(tmp_path, mean, std):
    with pytest.raises(calibwb.InputError, match="for pixels of 0 to 1"):
        collect_samples(save_image_model(tmp_path), [Image.new("RGB", (4, 4))], mean=mean, std=std)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("rgb.png", lambda path, pixels: save_16_bit_png(path, pixels, 2)),
        ("rgba.png", lambda path, pixels: save_16_bit_png(path, np.dstack([pixels, pixels[..., :1]]), 6)),
        ("little.tif", lambda path, pixels: save_16_bit_tiff(path, pixels, "<", False)),
        ("big.tif", lambda path, pixels: save_16_bit_tiff(path, pixels, ">", False)),
        ("deflate.tif", lambda path, pixels: save_16_bit_tiff(path, pixels, ">", True)),
    ],
)
def test_16_bit_color_images_are_exact(tmp_path, name, save):
    pixels = np.random.default_rng(0).integers(0, 65536, (4, 4, 3))
    save(tmp_path / name, pixels)
    calibration, _ = collect_samples(save_image_model(tmp_path), tmp_path / name, preset="native")
    assert np.array_equal(calibration.inputs["x"][0, 0], pixels.transpose(2, 0, 1))


def test_16_bit_image_that_pillow_truncates_is_refused(tmp_path):
    (tmp_path / "deep.ppm").write_bytes(b"P6 4 4 65535\n" + bytes(96))
    with pytest.raises(calibwb.InputError, match="reduces to 8 bits"):
        collect_samples(save_image_model(tmp_path), tmp_path / "deep.ppm", preset="unit")


@pytest.mark.parametrize(
    ("dtype", "settings", "normalize"),
    [
        (np.uint16, {"preset": "unit"}, lambda x: x / 65535),
        (np.uint16, {"mean": "7500", "std": "100"}, lambda x: (x - 7500) / 100),
        (np.float32, {"preset": "raw"}, lambda x: x),
        (np.float32, {"mean": "2.5", "std": "0.5"}, lambda x: (x - 2.5) / 0.5),
    ],
)
def test_deep_images_keep_their_precision_through_resizing(tmp_path, dtype, settings, normalize):
    pixels = np.random.default_rng(0).uniform(7000, 8000, (12, 10)).astype(dtype)
    Image.fromarray(pixels).save(tmp_path / "frame.tif")
    calibration, _ = collect_samples(save_image_model(tmp_path, (1, 1, 4, 4)), tmp_path / "frame.tif", **settings)
    tensor = torch.tensor(pixels.astype(np.float64))[None, None]
    expected = normalize(torch.nn.functional.interpolate(tensor, (4, 4), mode="bilinear", antialias=True).numpy())
    assert calibration.inputs["x"][0] == pytest.approx(expected, abs=1e-4 * np.ptp(expected))


def test_float_image_refuses_a_preset_for_8_bit_pixels(tmp_path):
    image = Image.fromarray(np.full((4, 4), 0.5, np.float32))
    with pytest.raises(calibwb.InputError, match="`preset='native'`"):
        collect_samples(save_image_model(tmp_path), [image], preset="unit")


def test_eval_data_uses_the_class_numbering_of_data(tmp_path):
    for name, level in (("café", 10), ("cat", 20), ("dog", 30)):
        save_gray_images(tmp_path / "train" / name, [level])
    save_gray_images(tmp_path / "test" / "Dog", [31])
    model = save_image_model(tmp_path)
    options = {"eval_data": tmp_path / "test", "preset": "raw", "task": "none"}
    assert get_labels_by_first_value(collect_samples(model, tmp_path / "train", **options)[1]) == {31: 2}
    save_gray_images(tmp_path / "test" / "cafe\u0301", [11])
    _, holdout = collect_samples(model, tmp_path / "train", classes="dog,cat,café", **options)
    assert get_labels_by_first_value(holdout) == {31: 0, 11: 2}
    save_gray_images(tmp_path / "test" / "fox", [41])
    with pytest.raises(calibwb.InputError, match="`eval_data`: the label 'fox'"):
        collect_samples(model, tmp_path / "train", **options)


def test_class_labels_of_two_hub_data_sets_are_matched_by_name(tmp_path):
    import datasets

    def create_dataset(values, labels, names):
        rows = datasets.Dataset.from_dict({"x": [[value, 1.0, 2.0, 3.0] for value in values], "label": labels})
        return rows.cast_column("label", datasets.ClassLabel(names=names))

    data = create_dataset([0.0, 1.0, 2.0], [0, 1, 2], ["low", "middle", "high"])
    eval_data = create_dataset([7.0, 8.0], [0, 1], ["high", "low"])
    calibration, holdout = collect_samples(save_dense_model(tmp_path), data, eval_data=eval_data, task="none")
    assert get_labels_by_first_value(calibration) == {0: 0, 1: 1, 2: 2}
    assert get_labels_by_first_value(holdout) == {7: 2, 8: 0}


def test_text_labels_of_arrays_and_iterables_are_numbered(tmp_path):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    names = ["dog", "ant", "cat"]
    np.savez(tmp_path / "data.npz", x=x, label=names)
    for data in (tmp_path / "data.npz", list(zip(x, names, strict=True))):
        calibration, _ = collect_samples(save_dense_model(tmp_path), data, holdout=0, task="none")
        assert get_labels_by_first_value(calibration) == {0: 2, 4: 0, 8: 1}


def test_audio_has_file_labels_and_the_sample_rate_of_data(tmp_path):
    def save_tone(path, sample_rate, frequency):
        path.parent.mkdir(parents=True, exist_ok=True)
        wavfile.write(path, sample_rate, np.sin(2 * np.pi * frequency * np.arange(sample_rate // 10) / sample_rate))

    save_tone(tmp_path / "train/no/a.wav", 8000, 210)
    save_tone(tmp_path / "train/yes/b.wav", 8000, 330)
    save_tone(tmp_path / "test/yes/c.wav", 16000, 1000)
    model = save_dense_model(tmp_path, 400, 2)
    options = {"eval_data": tmp_path / "test", "task": "none"}
    _, holdout = collect_samples(model, tmp_path / "train", **options)
    assert holdout.truths == [1, 1]
    assert np.abs(np.fft.rfft(holdout.inputs["x"][0, 0])).argmax() * 8000 / 400 == 1000
    np.save(tmp_path / "labels.npy", [0])
    assert collect_samples(model, tmp_path / "train", labels=str(tmp_path / "labels.npy"), **options)[1].truths == [
        0,
        0,
    ]


@pytest.mark.parametrize("kind", ["images", "npz", "list", "stream"])
def test_labels_that_name_nothing_are_refused(tmp_path, kind):
    x = generate_normal_samples(3, 4, 4, count=4)
    save_gray_images(tmp_path / "images", [1, 2])
    np.savez(tmp_path / "data.npz", x=x, label=[0, 1, 2, 0])
    data = {"images": tmp_path / "images", "npz": tmp_path / "data.npz", "list": list(x), "stream": iter(x)}[kind]
    with pytest.raises(calibwb.InputError, match=r"labels='lables\.csv'` is neither"):
        collect_samples(save_image_model(tmp_path), data, labels="lables.csv", preset="raw")


def test_labels_file_follows_the_order_of_a_long_stream(tmp_path):
    np.save(tmp_path / "labels.npy", np.arange(300) % 3)
    items = (np.full(4, index, np.float32) for index in range(300))
    options = {"samples": 4, "holdout": 4, "labels": str(tmp_path / "labels.npy"), "task": "none"}
    labels = get_labels_by_first_value(collect_samples(save_dense_model(tmp_path), items, **options)[1])
    assert labels == {index: index % 3 for index in labels} and max(labels) > 16


@pytest.mark.parametrize("kind", ["files", "list", "stream", "transform"])
def test_variable_lengths_need_a_shape(tmp_path, kind):
    sequences = [generate_normal_samples(2, count=length, seed=length) for length in (3, 5, 9)]
    (tmp_path / "data").mkdir()
    for index, sequence in enumerate(sequences):
        np.save(tmp_path / "data" / f"{index}.npy", sequence)
    model = save_sequence_model(tmp_path)

    def collect_sequences(**settings):
        data = {"list": sequences, "stream": iter(sequences)}.get(kind, tmp_path / "data")
        transform = np.copy if kind == "transform" else None
        return collect_samples(model, data, holdout=0, transform=transform, **settings)[0]

    with pytest.raises(calibwb.InputError, match="'x': '1,N,2'"):
        collect_sequences()
    actual = {sample.tobytes() for sample in collect_sequences(shape={"x": "1,5,2"}).inputs["x"]}
    assert actual == {np.resize(sequence, (5, 2)).tobytes() for sequence in sequences}


def test_time_major_input_is_cropped_and_not_batched(tmp_path):
    sequences = [generate_normal_samples(1, 2, count=length, seed=length) for length in (6, 9)]
    model = save_sequence_model(tmp_path, ("sequence", 1, 2))
    calibration, _ = collect_samples(model, sequences, holdout=0, shape={"x": "5,1,2"})
    assert {sample.tobytes() for sample in calibration.inputs["x"]} == {item[:5].tobytes() for item in sequences}


def test_per_step_labels_are_resized_with_their_sequence(tmp_path):
    items = [(generate_normal_samples(2, count=3), np.array([2, 0, 1]))]
    calibration, _ = collect_samples(save_sequence_model(tmp_path), items, shape={"x": "1,4,2"}, task="none")
    np.testing.assert_array_equal(calibration.truths[0], [2, 0, 1, np.nan])


def test_dynamic_channel_axis_is_not_cropped(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.Conv(net.input(("n", "c", "h", "w")), net.weight(2, 3, 1, 1)))
    with pytest.raises(calibwb.InputError, match="model's own axis order"):
        collect_samples(model, list(generate_normal_samples(8, 8, 3, count=2)), shape={"x": "1,3,8,8"})


def test_files_of_several_inputs_are_paired(tmp_path):
    net = ModelBuilder()
    difference = net.Sub(net.input((1, 3, 4, 4), "right"), net.input((1, 3, 4, 4), "left"))
    model = net.save(tmp_path, net.Flatten(net.GlobalAveragePool(net.Conv(difference, net.weight(2, 3, 1, 1)))))
    for name, offset in (("left", 0), ("right", 100)):
        (tmp_path / "pairs" / name).mkdir(parents=True)
        for level in (1, 2):
            Image.new("L", (4, 4), level + offset).save(tmp_path / "pairs" / name / f"scene {level}_{name}.png")
    lines = [f"pairs/right/scene {n}_right.png pairs/left/scene {n}_left.png {n - 1}\n" for n in (1, 2)]
    (tmp_path / "list.txt").write_text("".join(lines))
    for data in ("pairs", "list.txt"):
        batch, _ = collect_samples(model, tmp_path / data, preset="raw", holdout=0, task="none")
        assert len(batch.entries) == 2 and (batch.inputs["right"] - batch.inputs["left"] == 100).all()
    assert batch.truths == list(batch.inputs["left"][:, 0, 0, 0, 0] - 1)
    (tmp_path / "pairs/left/scene 1_left.png").rename(tmp_path / "pairs/left/scene 3_left.png")
    with pytest.raises(calibwb.InputError, match="paired by name"):
        collect_samples(model, tmp_path / "pairs", preset="raw")


def test_state_input_is_never_advised_to_be_constant(tmp_path):
    net = ModelBuilder()
    carry = net.Tanh(net.Add(net.dense(net.input((1, 4)), 4, 1), net.input((1, 1), "carry")))
    model = net.save(tmp_path, net.Mul(carry, net.Cast(net.input((), "rate", np.int64), to=1)), carry)
    with pytest.raises(calibwb.InputError, match="input 'carry'") as raised:
        collect_samples(model, list(generate_normal_samples(4)))
    assert "`set" not in str(raised.value)
    with pytest.raises(calibwb.InputError, match=r"set=\{'rate': 'VALUE'"):
        collect_samples(model, {"x": generate_normal_samples(4), "carry": generate_normal_samples(1)})


class SortedStream(torch.utils.data.IterableDataset):
    def __len__(self):
        return 600

    def __iter__(self):
        return ((torch.full((4,), float(index)), index // 200) for index in range(600))


@pytest.mark.parametrize("kind", ["dataset", "loader", "hub"])
def test_stream_with_a_length_is_read_to_its_end(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(iterables, "MAX_STREAM_ITEMS", 100)
    data = torch.utils.data.DataLoader(SortedStream(), batch_size=7) if kind == "loader" else SortedStream()
    if kind == "hub":
        import datasets

        datasets.Dataset.from_list([{"x": x, "label": y} for x, y in data]).to_parquet(tmp_path / "hub/train.parquet")
        data = f"hf://{tmp_path / 'hub'}"
    for batch in collect_samples(save_dense_model(tmp_path), data, samples=20, holdout=20, task="none"):
        labels = get_labels_by_first_value(batch)
        assert labels == {index: index // 200 for index in labels} and set(labels.values()) == {0, 1, 2}


def test_unbounded_stream_is_refused_if_sorted_by_label(tmp_path, monkeypatch):
    monkeypatch.setattr(iterables, "MAX_STREAM_ITEMS", 300)
    model = save_dense_model(tmp_path)
    options = {"samples": 8, "holdout": 8, "task": "none"}
    calibration, _ = collect_samples(model, ((np.full(4, n), n % 3) for n in itertools.count()), **options)
    assert len(calibration.entries) == 8
    with pytest.raises(calibwb.InputError, match="sorted by label"):
        collect_samples(model, ((np.full(4, n), n // 200) for n in itertools.count()), **options)


def test_hub_rows_with_images_and_audio_are_decoded(tmp_path):
    import datasets

    save_gray_images(tmp_path / "images", [5, 9])
    rows = datasets.Dataset.from_dict({"photo": [str(path) for path in (tmp_path / "images").iterdir()]})
    rows.cast_column("photo", datasets.Image()).save_to_disk(tmp_path / "saved")
    calibration, _ = collect_samples(save_image_model(tmp_path), tmp_path / "saved", preset="raw", holdout=0)
    assert set(calibration.inputs["x"].ravel()) == {5, 9}
    waveform = generate_normal_samples(count=4) / 4
    wavfile.write(tmp_path / "clip.wav", 8000, waveform)
    rows = datasets.Dataset.from_dict({"audio": [{"bytes": (tmp_path / "clip.wav").read_bytes(), "path": None}]})
    calibration, _ = collect_samples(save_dense_model(tmp_path), rows.cast_column("audio", datasets.Audio()))
    assert np.array_equal(calibration.inputs["x"].ravel(), waveform)


@pytest.mark.parametrize(
    "content",
    [
        '{"info": {"input names": []}, "calib paths": [[]]}',
        '{"info": {"input names": [1]}, "calib paths": [["a.npy"]]}',
        '{"info": {"input names": ["x"]}, "calib paths": [[null]]}',
        '{"info": {"input names": ["x"]}, "calib paths": []}',
        "[]",
    ],
)
def test_malformed_calibration_index_is_refused(tmp_path, content):
    (tmp_path / "calib.json").write_text(content)
    with pytest.raises(calibwb.InputError, match=r"calib\.json"):
        calibwb.audit(save_dense_model(tmp_path), tmp_path / "calib.json")


def test_json_index_is_a_file_list_and_not_a_table(tmp_path):
    x = generate_normal_samples(1, 4, count=1)[0]
    np.save(tmp_path / "a.npy", x)
    (tmp_path / "calib.json").write_text('{"info": {"input names": ["x"]}, "calib paths": [["a.npy"]]}')
    assert np.array_equal(collect_samples(save_dense_model(tmp_path), tmp_path / "calib.json")[0].inputs["x"][0], x)


def test_directories_that_are_not_classes_do_not_label_or_block_eval_data(tmp_path):
    for level, name in enumerate(["data/camera1", "data/camera2", "test/a", "test/b", "test/c"]):
        save_gray_images(tmp_path / name, [level + 1])
    options = {"eval_data": tmp_path / "test", "preset": "raw", "task": "none"}
    calibration, holdout = collect_samples(save_image_model(tmp_path), tmp_path / "data", **options)
    assert calibration.truths == [None, None] and get_labels_by_first_value(holdout) == {3: 0, 4: 1, 5: 2}


def test_normalization_options_are_not_ignored_for_arrays(tmp_path):
    with pytest.raises(calibwb.InputError, match="apply only to image files"):
        collect_samples(save_image_model(tmp_path), list(generate_normal_samples(3, 4, 4, count=2)), preset="imagenet")


def test_audio_rows_of_different_sample_rates_need_the_option(tmp_path):
    rows = [
        {"audio": {"array": generate_normal_samples(count=16, seed=rate), "sampling_rate": rate}}
        for rate in (8000, 16000)
    ]
    with pytest.raises(calibwb.InputError, match="`sample_rate`"):
        collect_samples(save_dense_model(tmp_path), rows)
    calibration, _ = collect_samples(save_dense_model(tmp_path), rows, sample_rate=8000, holdout=0)
    assert rows[0]["audio"]["array"][:4].tobytes() in {sample.tobytes() for sample in calibration.inputs["x"]}


def test_streamed_image_directories_share_their_class_numbering(tmp_path):
    for level, name in enumerate(["data/a", "data/b", "data/c", "other/b", "other/c"]):
        save_gray_images(tmp_path / name, [level + 1])
    options = {"eval_data": f"hf://{tmp_path / 'other'}", "preset": "raw", "task": "none"}
    _, holdout = collect_samples(save_image_model(tmp_path), f"hf://{tmp_path / 'data'}", **options)
    assert get_labels_by_first_value(holdout) == {4: 1, 5: 2}


def test_labels_that_fit_no_output_are_refused(tmp_path):
    np.save(tmp_path / "labels.npy", generate_normal_samples(7, count=8))
    with pytest.raises(calibwb.InputError, match="label"):
        collect_samples(
            save_dense_model(tmp_path), list(generate_normal_samples(4, count=8)), labels=str(tmp_path / "labels.npy")
        )
