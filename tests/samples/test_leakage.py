"""Held-out samples that copy calibration samples are found, and independent ones are not."""

import io

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from scipy.ndimage import gaussian_filter

from calibwb.samples.leakage import measure_leakage
from calibwb.samples.sample_store import Sample, SampleStore


def detect_leakage(directory, calibration, holdout):
    """Return the relation that exceeds its limit, or None. Equal samples are dropped first, as `collect` does."""

    def write_samples(name, arrays):
        samples = (Sample({"x": array[None]}, f"{name} {index}") for index, array in enumerate(arrays))
        return SampleStore.write(directory / name, samples)

    dtype = np.float32 if calibration.dtype.kind == "f" else calibration.dtype
    known = {array.tobytes() for array in calibration.astype(dtype)}
    unseen = [array for array in holdout.astype(dtype) if array.tobytes() not in known]
    leakage = measure_leakage(write_samples("a", calibration.astype(dtype)), write_samples("b", unseen), None, False)
    return leakage.relation if leakage.count > leakage.limit else None


def split_randomly(random, arrays):
    shuffled = random.permutation(arrays)
    return shuffled[:256], shuffled[256:512]


def create_clusters(random, cluster_count, deviation):
    centroids = random.normal(size=(cluster_count, 32))
    return centroids[random.integers(0, cluster_count, 512)] + deviation * random.normal(size=(512, 32))


def create_mixed_table(random):
    categories = [np.eye(count)[random.integers(0, count, 512)] for count in (3, 5, 7)]
    return np.concatenate([*categories, random.normal(size=(512, 1))], axis=1)


def create_templated_tokens(random):
    tokens = np.zeros((512, 32), np.int64)
    tokens[:, :12] = random.integers(0, 30000, (40, 12))[random.integers(0, 40, 512)]
    tokens[:, 12:15] = random.integers(0, 30000, (512, 3))
    return tokens


def create_periodic_windows(random, period, deviation):
    series = np.sin(np.arange(8000) * 2 * np.pi / period) + deviation * random.normal(size=8000)
    return [random.permutation(sliding_window_view(half, 48))[:256] for half in np.split(series, 2)]


def standardize_windows(windows):
    return (windows - windows.mean(axis=1, keepdims=True)) / windows.std(axis=1, keepdims=True)


def add_noise(random, shape, deviation, copy_count=256):
    calibration, holdout = random.normal(size=(2, 256, *shape))
    holdout[:copy_count] = calibration[:copy_count] + deviation * holdout[:copy_count]
    return calibration, holdout


def shift_images(random, offset):
    images = random.normal(size=(128, 3, 36, 36))
    return images[..., :32, :32], images[..., offset : 32 + offset, offset : 32 + offset]


def crop_smooth_images(random):
    images = gaussian_filter(random.normal(size=(128, 3, 36, 36)), (0, 0, 2, 2))
    return images[..., :32, :32], images[..., 3:35, 2:34]


def duplicate_rows(random):
    return split_randomly(random, random.normal(size=(128, 16)).repeat(4, axis=0) + random.normal(0, 0.01, (512, 16)))


def create_random_walk_windows(random):
    return sliding_window_view(100 + random.normal(size=6000).cumsum(), 64)


INDEPENDENT = {
    "one column": lambda random: random.normal(size=(2, 256, 1)),
    "two columns": lambda random: random.lognormal(size=(2, 256, 2)),
    "wide table": lambda random: random.normal(size=(2, 1500, 16)),
    "different scales": lambda random: random.normal(size=(2, 256, 4)) * [1e6, 1, 1, 1e-3],
    "discrete table": lambda random: random.integers(0, 6, (2, 256, 4)).astype(float),
    "mixed table": lambda random: split_randomly(random, create_mixed_table(random)),
    "few tight clusters": lambda random: split_randomly(random, create_clusters(random, 4, 0.001)),
    "many clusters": lambda random: split_randomly(random, create_clusters(random, 300, 0.1)),
    "token ids": lambda random: split_randomly(random, create_templated_tokens(random)),
    "noisy period": lambda random: create_periodic_windows(random, 96, 0.02),
    "exact period": lambda random: create_periodic_windows(random, 23.71, 0),
    "disjoint windows": lambda random: [
        random.permutation(part[:-64])[:256] for part in np.array_split(create_random_walk_windows(random), 2)
    ],
    "images": lambda random: random.normal(size=(2, 128, 3, 32, 32)),
}
LEAKED = {
    "tiny noise": lambda random: add_noise(random, (4, 16), 1e-4),
    "tiny noise on two columns": lambda random: add_noise(random, (2,), 1e-5),
    "larger noise": lambda random: add_noise(random, (16,), 0.1),
    "a tenth of the samples": lambda random: add_noise(random, (1000,), 0.01, 25),
    "duplicated rows": duplicate_rows,
    "shifted images": lambda random: shift_images(random, 2),
    "crops of smooth images": crop_smooth_images,
    "overlapping windows": lambda random: split_randomly(random, create_random_walk_windows(random)),
    "standardized windows": lambda random: split_randomly(
        random, standardize_windows(create_random_walk_windows(random))
    ),
}


@pytest.mark.parametrize("case", INDEPENDENT)
def test_independent_samples_are_not_leakage(tmp_path, case):
    assert detect_leakage(tmp_path, *INDEPENDENT[case](np.random.default_rng(0))) is None


@pytest.mark.parametrize("case", LEAKED)
def test_copies_are_leakage(tmp_path, case):
    assert detect_leakage(tmp_path, *LEAKED[case](np.random.default_rng(0))) is not None


def encode_jpeg(image):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=40)
    return Image.open(buffer)


@pytest.mark.parametrize("edit", [None, encode_jpeg, lambda image: image.crop((3, 2, 112, 112)).resize((112, 112))])
def test_edited_photographs_are_leakage(shared, tmp_path, edit):
    paths = sorted(path for path in (shared / "images").rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))[:120]
    images = [Image.open(path).convert("RGB").resize((112, 112)) for path in paths]
    holdout = map(edit, images[::2]) if edit else images[1::2]
    stacks = (np.array([np.asarray(image) for image in side]) for side in (images[::2], holdout))
    assert detect_leakage(tmp_path, *stacks) == ("nearly copy" if edit else None)
