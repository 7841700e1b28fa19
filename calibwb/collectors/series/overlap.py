"""Find the steps of held-out series that also occur in calibration series, under any name and at any offset.

Runs of consecutive steps are compared by hash, so time is linear in the data and memory is bounded.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from calibwb.collectors.series.column_series import TimeSeries

# Run lengths, each with the distinct values and the changes of value below which runs may be equal by chance.
_RUN_CRITERIA = {12: (8, 0), 64: (2, 24), 512: (2, 16)}
_EDGE_STEPS = 64
_MAX_INDEXED_RUNS = 2**21
_BLOCK_VALUES = 2**16
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MIN_DATED_MATCH_SHARE = 0.9


class OverlapIndex:
    """An index of the runs in `series`. Large data is indexed at a stride, by which matches are then widened."""

    def __init__(self, series: Sequence[TimeSeries]) -> None:
        self._by_name = {item.name: item for item in series}
        self._stride = 1 + sum(map(len, series)) // _MAX_INDEXED_RUNS
        hashes: dict[int, list[np.ndarray]] = {length: [np.empty(0, np.uint64)] for length in _RUN_CRITERIA}
        for item in series:
            for start, steps in _read_hashed_blocks(item):
                for length, runs in _hash_runs(steps):
                    hashes[length].append(runs[-start % self._stride :: self._stride].copy())
        self._runs = {length: np.sort(np.concatenate(blocks)) for length, blocks in hashes.items()}
        edges = [_hash_edges(item) for item in series]
        self._prefixes = np.sort(np.concatenate([prefixes for prefixes, _ in edges]))
        self._suffixes = np.sort(np.concatenate([suffixes for _, suffixes in edges]))

    def find_unshared_ranges(self, series: TimeSeries) -> list[range]:
        """Return the ranges of steps of `series` that no indexed series contains."""
        is_shared = self._match_dates(series)
        for start, steps in _read_hashed_blocks(series):
            for length, runs in _hash_runs(steps):
                firsts = np.flatnonzero(_contains(self._runs[length], runs))
                firsts = firsts[_is_informative(steps, firsts, length)]
                for cluster in np.split(firsts, 1 + np.flatnonzero(np.diff(firsts) > length)) if len(firsts) else ():
                    begin = max(start + cluster[0] - self._stride + 1, 0)
                    is_shared[begin : start + cluster[-1] + length + self._stride - 1] = True
        # Consecutive files may share only a few steps, at the end of one and the start of the other.
        prefixes, suffixes = _hash_edges(series)
        if len(matches := np.flatnonzero(_contains(self._suffixes, prefixes))):
            is_shared[: matches[-1] + 1] = True
        if len(matches := np.flatnonzero(_contains(self._prefixes, suffixes))):
            is_shared[-matches[-1] - 1 :] = True
        bounds = np.flatnonzero(np.diff(is_shared, prepend=True, append=True))
        return [range(begin, end) for begin, end in bounds.reshape(-1, 2)]

    def _match_dates(self, series: TimeSeries) -> np.ndarray:
        """Mark the steps at which the series of the same name has the same date and nearly the same values.

        This finds copies that were rounded, and series that change too rarely for their runs to be informative.
        """
        is_shared = np.zeros(len(series), bool)
        other = next(iter(self._by_name.values())) if len(self._by_name) == 1 else self._by_name.get(series.name)
        if other is None or other.times is None or series.times is None:
            return is_shared
        rows = np.asarray(series.rows)
        other_rows = np.asarray(other.rows)
        other_rows = other_rows[other_rows >= 0]
        _, steps, other_steps = np.intersect1d(series.times[rows[rows >= 0]], other.times[other_rows], True, True)
        if not len(steps):
            return is_shared
        steps = np.flatnonzero(rows >= 0)[steps]
        stride = 1 + len(steps) // 4096
        actual = np.nan_to_num(series.values[rows[steps[::stride], None], series.columns].astype(np.float64))
        expected = np.nan_to_num(other.values[other_rows[other_steps[::stride], None], other.columns].astype(float))
        with np.errstate(all="ignore"):
            is_close = np.abs(actual - expected) <= 0.1 * expected.std(axis=0) + 1e-6 * np.abs(expected)
        # Two different sparse series agree wherever both are zero.
        is_relevant = (actual != 0) | (expected != 0)
        if np.sum(is_close & is_relevant) >= _MIN_DATED_MATCH_SHARE * is_relevant.sum():
            is_shared[steps[0] : steps[-1] + 1] = True
        return is_shared


def _hash_steps(values: np.ndarray) -> np.ndarray:
    """Return one hash for each row of [steps, channels], which is the same for any order of the channels."""
    bits = (values + np.float32(0)).view(np.uint32).astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        bits *= _MULTIPLIER
        bits ^= bits >> np.uint64(29)
    return np.asarray(bits.sum(axis=1, dtype=np.uint64))


def _read_hashed_blocks(series: TimeSeries) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the first step and the step hashes of blocks that overlap by the longest run."""
    block_steps = max(_BLOCK_VALUES // len(series.columns), 4 * max(_RUN_CRITERIA))
    for start in range(0, len(series), block_steps):
        yield start, _hash_steps(series.read_steps(start, block_steps + max(_RUN_CRITERIA) - 1))


def _compute_powers(base: int, count: int) -> np.ndarray:
    """Return base ** [0, count) modulo 2 ** 64."""
    factors = np.full(count, base, np.uint64)
    factors[:1] = 1
    return np.cumprod(factors)


def _hash_runs(steps: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each run length with the polynomial hash of the run that starts at each step."""
    sums = np.zeros(len(steps) + 1, np.uint64)
    np.cumsum(steps * _compute_powers(int(_MULTIPLIER), len(steps)), out=sums[1:])
    inverses = _compute_powers(pow(int(_MULTIPLIER), -1, 2**64), len(steps))
    for length in _RUN_CRITERIA:
        if length <= len(steps):
            yield length, (sums[length:] - sums[:-length]) * inverses[: len(steps) - length + 1]


def _hash_edges(series: TimeSeries) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes of the first and of the last 1, 2, ... `_EDGE_STEPS` steps."""
    count = min(_EDGE_STEPS, len(series))
    powers = _compute_powers(int(_MULTIPLIER), count)
    inverses = _compute_powers(pow(int(_MULTIPLIER), -1, 2**64), count)
    first = _hash_steps(series.read_steps(0, count)) * powers
    last = _hash_steps(series.read_steps(len(series) - count, count)) * powers
    return np.cumsum(first), np.cumsum(last[::-1]) * inverses[::-1]


def _contains(sorted_hashes: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    if not len(sorted_hashes):
        return np.zeros(len(hashes), bool)
    return np.asarray(sorted_hashes[np.searchsorted(sorted_hashes, hashes) % len(sorted_hashes)] == hashes)


def _is_informative(steps: np.ndarray, firsts: np.ndarray, length: int) -> np.ndarray:
    min_distinct, min_changes = _RUN_CRITERIA[length]
    if min_changes:
        changes = np.concatenate([[0], np.cumsum(steps[1:] != steps[:-1])])
        return np.asarray(changes[firsts + length - 1] - changes[firsts] >= min_changes)
    runs = np.sort(sliding_window_view(steps, length)[firsts], axis=1)
    return np.asarray(1 + (runs[:, 1:] != runs[:, :-1]).sum(axis=1) >= min_distinct)
