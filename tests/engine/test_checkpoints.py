"""The files and the sparse sums of accumulators."""

import numpy as np
import pytest
import torch

from calibwb import InputError
from calibwb.engine.checkpoints import load_checkpoint, save_checkpoint
from calibwb.metrics.accumulator import Accumulator, expand_sparse
from calibwb.metrics.histogram import BIN_COUNT, CENTRES, EDGES, compute_fraction_outside
from calibwb.quantization.tensor_reducers import count_occupied_bins

ARRAYS = {
    "sum:scalar": np.array(2.5),
    "rows:empty": np.zeros((0, 3), np.float32),
    "max:flags": np.array([True, False]),
    "rows:text": np.array(["a", "größe"]),
    "sum:/scope/transposed": np.arange(600).reshape(20, 30).T,
}


def assert_equal_to_original(arrays):
    assert list(arrays) == list(ARRAYS)
    for key, expected in ARRAYS.items():
        np.testing.assert_array_equal(arrays[key], expected, strict=True)


def test_checkpoint_round_trip(tmp_path):
    save_checkpoint(Accumulator(ARRAYS), tmp_path / "checkpoint.npz")
    assert_equal_to_original(load_checkpoint(tmp_path / "checkpoint.npz").arrays)


def test_corrupt_checkpoint_raises_input_error(tmp_path):
    path = tmp_path / "checkpoint.npz"
    save_checkpoint(Accumulator(ARRAYS), path)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="is damaged"):
        load_checkpoint(path)


@pytest.mark.parametrize("compress", [False, True])
def test_numpy_reads_saved_accumulator(tmp_path, compress):
    Accumulator(ARRAYS).save(tmp_path / "scores.npz", compress)
    with np.load(tmp_path / "scores.npz") as archive:
        assert_equal_to_original(dict(archive))


def test_sparse_histograms_add_up_to_numpy_histogram():
    generator = np.random.default_rng(0)
    values = (generator.normal(size=3000) * 10 ** generator.uniform(-14, 14, 3000)).astype(np.float32)
    accumulator = Accumulator()
    for part in np.split(values, [0, 1, 1000]):
        accumulator.update("sparse:counts", np.array(count_occupied_bins(torch.from_numpy(part))))
    expected, _ = np.histogram(values.clip(EDGES[0], EDGES[-1]), EDGES)
    np.testing.assert_array_equal(expand_sparse(accumulator["sparse:counts"], BIN_COUNT), expected)


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (0, 0), (-0.3, 7.7), (2, 3), (-3, -2), (-1e20, 1e20)])
def test_fraction_outside_counts_only_whole_nonzero_bins(low, high):
    counts = np.random.default_rng(0).integers(0, 9, BIN_COUNT)
    is_outside = ((EDGES[1:] < min(low, 0)) | (EDGES[:-1] > max(high, 0))) & (CENTRES != 0)
    assert compute_fraction_outside(counts, low, high) == counts[is_outside].sum() / counts.sum()
