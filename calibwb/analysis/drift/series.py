"""Drift in time series: each block of consecutive steps is compared with the range of the study's own blocks."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from calibwb.analysis.drift.records import ChannelSummary, InputChange, InputDrift
from calibwb.metrics.tasks import arrange_history
from calibwb.samples.sample_store import SampleStore
from calibwb.study.schema import StudyManifest

_BLOCK_STEPS = 256
_AUDIO_BLOCK_STEPS = 16384
_MEDIAN_FILTER_SIZE = 7
# A series with fewer blocks in the study is compared with all of the study's series together.
_MIN_REFERENCE_BLOCKS = 4
# A change must hold in this fraction of the new blocks, or in two consecutive ones.
_MIN_CHANGED_FRACTION = 1 / 3
_MAX_RANGE_RATIO = 16
_SPIKE_RATIO = 1.4
# The probability that a series with spikes of its own exceeds the threshold of its tail model.
_SPIKE_FALSE_ALARM_RATE = 1e-3
# Noise raises the second difference more than the change over this many steps. Their ratio has no unit.
_ROUGHNESS_LAG = 4
_ROUGHNESS_MARGIN = 1.05
# A change of unit multiplies the spread and the noise alike: their logarithms differ by at most this factor.
_MIN_UNIT_LOG_RATIO = 0.6
_TINY = 1e-30

_BLOCK = np.dtype(
    [(name, np.float64) for name in ("level", "spread", "noise", "roughness", "peak", "low", "high")]
    + [(name, np.int64) for name in ("first_step", "peak_step", "low_step", "high_step")]
)
# The blocks of each channel of each series, in time order.
_Blocks = dict[tuple[str, int], np.ndarray]


@dataclass(frozen=True)
class _Steps:
    """`values` is [4, steps, channels]: the series, its running median, and its second and lagged differences."""

    indices: np.ndarray
    values: np.ndarray

    def select(self, selection: slice) -> "_Steps":
        return _Steps(self.indices[selection], self.values[:, selection])


def find_series_drift(
    manifest: StudyManifest, reference: Sequence[SampleStore], new: SampleStore, columns: Sequence[str]
) -> list[InputDrift]:
    """Compare the series under the windows or frames `new`, of `columns`, with those under `reference`."""
    block_steps = _AUDIO_BLOCK_STEPS if "audio" in manifest.preprocessing else _BLOCK_STEPS
    window_steps = _count_window_steps(manifest, new)
    block_steps = min(block_steps, max(_count_covered_steps(new, window_steps).values()))

    def get_series_name(group: str) -> str:
        if not manifest.settings.state:
            return group
        return next((name for name in columns if group.endswith(f" {name}")), "")

    reference_blocks = _measure_blocks(manifest, reference, block_steps, get_series_name)
    new_blocks = _measure_blocks(manifest, [new], block_steps, get_series_name)
    channel_count = 1 + max((channel for _, channel in new_blocks), default=0)
    pooled_blocks = [
        np.concatenate([np.empty(0, _BLOCK), *(item for key, item in reference_blocks.items() if key[1] == channel)])
        for channel in range(channel_count)
    ]
    results = []
    for (series, channel), blocks in new_blocks.items():
        expected = reference_blocks.get((series, channel))
        if expected is None or len(expected) < _MIN_REFERENCE_BLOCKS:
            expected = pooled_blocks[channel]
        if not len(expected):
            continue
        column = columns[channel] if len(columns) == channel_count else f"channel {channel}"
        results.append(
            InputDrift(
                name=manifest.main_input,
                channel=(series or column) if channel_count == 1 else "/".join(filter(None, [series, column])),
                reference=_summarize_blocks(expected),
                new=_summarize_blocks(blocks),
                changes=_find_changes(expected, blocks),
            )
        )
    return results


def _count_window_steps(manifest: StudyManifest, samples: SampleStore) -> int:
    time_axis = manifest.task.time_axis
    return 1 if time_axis is None else samples.inputs[manifest.main_input][1][time_axis]


def _list_windows(samples: SampleStore) -> Iterator[tuple[str, list[tuple[int, int]]]]:
    """Yield each series or stretch, and the first step and index of its samples in time order."""
    # The origin of a window and of a frame ends with its first step.
    windows = sorted(
        (entry.group, int(entry.origin.rpartition(" ")[2]), index) for index, entry in enumerate(samples.entries)
    )
    for group, items in groupby(windows, lambda window: window[0]):
        yield group, [(first_step, index) for _, first_step, index in items]


def _count_covered_steps(samples: SampleStore, window_steps: int) -> dict[str, int]:
    return {
        group: window_steps + int(np.minimum(np.diff([first for first, _ in windows]), window_steps).sum())
        for group, windows in _list_windows(samples)
    }


def _read_steps(manifest: StudyManifest, samples: SampleStore, windows: list[tuple[int, int]]) -> Iterator[_Steps]:
    """Yield every step under `windows` once, in runs of consecutive steps. Few overlapping windows are read."""
    window_steps = _count_window_steps(manifest, samples)
    parts: list[np.ndarray] = []
    start = end = windows[0][0]
    for position, (first_step, index) in enumerate(windows):
        is_last = position + 1 == len(windows)
        if parts and not is_last and windows[position + 1][0] <= end:
            continue
        if parts and (first_step > end or end - start > _AUDIO_BLOCK_STEPS):
            yield _filter_steps(start, np.concatenate(parts))
            parts = []
            start = max(first_step, end)
        parts.append(_load_window(manifest, samples, index)[max(end - first_step, 0) :])
        end = first_step + window_steps
    yield _filter_steps(start, np.concatenate(parts))


def _load_window(manifest: StudyManifest, samples: SampleStore, index: int) -> np.ndarray:
    """Return [steps, channels] in the units of the data, with NaN in the gaps that the window's mean has filled."""
    batch = samples.load([index])
    window = batch.inputs[manifest.main_input]
    if manifest.task.time_axis is None:
        return window.reshape(1, -1).astype(np.float64)
    values = arrange_history(manifest.task, window, batch.frames)[0]
    is_filled = np.isclose(values, values.mean(axis=0), rtol=1e-6, atol=0)
    # At most half of a window is missing, so more equal values are a constant signal.
    return np.where(is_filled & (is_filled.mean(axis=0) <= 0.5), np.nan, values)


def _filter_steps(first_step: int, values: np.ndarray) -> _Steps:
    from scipy.ndimage import median_filter

    is_missing = np.isnan(values)
    last_observed = np.maximum.accumulate(np.where(is_missing, 0, np.arange(len(values))[:, None]), axis=0)
    filled = np.take_along_axis(values, np.maximum(last_observed, is_missing.argmin(axis=0)), axis=0)
    smoothed = np.where(is_missing, np.nan, median_filter(filled, (_MEDIAN_FILTER_SIZE, 1), mode="mirror"))
    differences = np.full(values.shape, np.nan)
    differences[1:-1] = np.abs(np.diff(values, 2, axis=0))
    lagged_differences = np.full(values.shape, np.nan)
    lagged_differences[_ROUGHNESS_LAG:] = np.abs(values[_ROUGHNESS_LAG:] - values[:-_ROUGHNESS_LAG])
    return _Steps(first_step + np.arange(len(values)), np.stack([values, smoothed, differences, lagged_differences]))


def _cut_blocks(runs: Iterator[_Steps], block_steps: int) -> Iterator[_Steps]:
    """Yield blocks of `block_steps`. The last overlaps the one before it, and is shorter only if it is the first."""
    pending = next(runs)
    unreported_count = len(pending.indices)
    while True:
        while unreported_count >= block_steps:
            yield pending.select(slice(-unreported_count, None)).select(slice(block_steps))
            unreported_count -= block_steps
        pending = pending.select(slice(-block_steps, None))
        if (run := next(runs, None)) is None:
            break
        pending = _Steps(np.append(pending.indices, run.indices), np.concatenate([pending.values, run.values], axis=1))
        unreported_count += len(run.indices)
    if unreported_count:
        yield pending


def _measure_blocks(
    manifest: StudyManifest, stores: Sequence[SampleStore], block_steps: int, get_series_name: Callable[[str], str]
) -> _Blocks:
    rows: dict[str, list[np.ndarray]] = defaultdict(list)
    for samples in stores:
        for group, windows in _list_windows(samples):
            blocks = _cut_blocks(_read_steps(manifest, samples, windows), block_steps)
            rows[get_series_name(group)] += map(_measure_block, blocks)
    channels = {
        (series, channel): blocks[np.isfinite(blocks["level"])]
        for series, items in rows.items()
        for channel, blocks in enumerate(np.stack(items, axis=1))
    }
    return {key: blocks for key, blocks in channels.items() if len(blocks)}


def _measure_block(block: _Steps) -> np.ndarray:
    """Return one `_BLOCK` for each channel. A few spikes change neither its level, its spread nor its noise."""
    values, smoothed, differences, lagged_differences = block.values
    residuals = np.nan_to_num(np.abs(values - smoothed))
    result = np.zeros(values.shape[1], _BLOCK)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        result["level"] = np.nanmean(smoothed, axis=0)
        result["spread"] = np.nanstd(smoothed, axis=0)
        clipped_differences = np.minimum(differences, np.nanquantile(differences, 0.95, axis=0))
        # The mean absolute second difference of white noise is about twice its standard deviation.
        result["noise"] = np.nan_to_num(np.nanmean(clipped_differences, axis=0)) / 2
        result["roughness"] = np.nan_to_num(result["noise"] / (np.nanmean(lagged_differences, axis=0) + _TINY))
        result["low"] = np.nanmin(values, axis=0)
        result["high"] = np.nanmax(values, axis=0)
    result["peak"] = residuals.max(axis=0)
    result["first_step"] = block.indices[0]
    result["peak_step"] = block.indices[residuals.argmax(axis=0)]
    result["low_step"] = block.indices[(values == result["low"]).argmax(axis=0)]
    result["high_step"] = block.indices[(values == result["high"]).argmax(axis=0)]
    return result


def _summarize_blocks(blocks: np.ndarray) -> ChannelSummary:
    medians = {name: np.median(blocks[name]) for name in ("level", "spread", "noise")}
    return ChannelSummary(**medians, low=blocks["low"].min(), high=blocks["high"].max())


def _compute_log_ratios(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return the logarithm of each `actual` value over the typical `expected` one."""
    return np.asarray(np.log(actual + _TINY) - np.log((np.median(expected) or expected.mean()) + _TINY))


def _is_outside(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return where the magnitudes `actual` leave the range of `expected`, by a margin that grows with its width."""
    low = expected.min()
    high = expected.max()
    if not low:
        # A signal that was constant at times, such as rainfall, may become constant again.
        return np.asarray(actual > 2 * high)
    margin = math.exp(0.2 + 0.25 * math.log(min(high / low, _MAX_RANGE_RATIO)) + 0.4 / math.sqrt(len(expected)))
    return np.asarray((actual > high * margin) | (actual < low / margin))


def _is_persistent(is_changed: np.ndarray) -> bool:
    return bool(is_changed.mean() >= _MIN_CHANGED_FRACTION or (is_changed[1:] & is_changed[:-1]).any())


def _find_changes(expected: np.ndarray, actual: np.ndarray) -> list[InputChange]:
    spread_logs, noise_logs = (_compute_log_ratios(expected[name], actual[name]) for name in ("spread", "noise"))
    has_new_spread, has_new_noise = (_is_outside(expected[name], actual[name]) for name in ("spread", "noise"))
    typical = _summarize_blocks(expected)
    level_margin = np.ptp(expected["level"]) / 2 + typical.spread + typical.noise
    level_distances = np.maximum(expected["level"].min() - actual["level"], actual["level"] - expected["level"].max())
    has_new_level = level_distances > level_margin

    is_proportional = (
        (spread_logs * noise_logs > 0)
        & (np.minimum(abs(spread_logs), abs(noise_logs)) >= _MIN_UNIT_LOG_RATIO * abs(noise_logs))
        & (abs(noise_logs) >= _MIN_UNIT_LOG_RATIO * abs(spread_logs))
        & (actual["spread"] > 0)
        & (actual["roughness"] <= _ROUGHNESS_MARGIN * expected["roughness"].max())
    )
    # Another unit also moves a level that is far from zero.
    would_move_level = abs(typical.level * np.expm1(spread_logs)) > 2 * (level_margin + np.ptp(expected["level"]))
    has_new_unit = (has_new_spread | has_new_noise) & is_proportional & (has_new_level | ~would_move_level)

    def describe_blocks(is_changed: np.ndarray, quantity: str, name: str) -> str:
        value = np.median(actual[name][is_changed])
        period = "" if is_changed[0] else f", from about step {actual['first_step'][is_changed][0]:,}"
        return (
            f"its {quantity} is {value:.4g}, against {expected[name].min():.4g} to {expected[name].max():.4g} in the "
            f"study{period}"
        )

    if _is_persistent(has_new_unit) and 2 * has_new_unit.sum() >= has_new_noise.sum():
        factor = math.exp(np.median((spread_logs + noise_logs)[has_new_unit]) / 2)
        evidence = f"it varies {factor:.3g} times as much; {describe_blocks(has_new_unit, 'mean', 'level')}"
        return [InputChange(kind="unit", evidence=evidence)]
    changes = []
    if _is_persistent(has_new_noise):
        changes.append(InputChange(kind="noise", evidence=describe_blocks(has_new_noise, "noise level", "noise")))
    elif _is_persistent(has_new_spread):
        evidence = describe_blocks(has_new_spread, "standard deviation", "spread")
        changes.append(InputChange(kind="amplitude", evidence=evidence))
    if _is_persistent(has_new_level):
        changes.append(InputChange(kind="level", evidence=describe_blocks(has_new_level, "mean", "level")))
    return changes + _find_spikes(expected, actual, checks_range=not changes)


def _compute_spike_threshold(peaks: np.ndarray, block_count: int) -> float:
    """Return a value that `block_count` more blocks rarely exceed, if the upper half of `peaks` is exponential."""
    median = np.median(peaks)
    mean_excess = (peaks[peaks >= median] - median).mean()
    tail_quantile = median + mean_excess * math.log(block_count / 2 / _SPIKE_FALSE_ALARM_RATE)
    return float(max(tail_quantile, _SPIKE_RATIO * peaks.max()))


def _find_spikes(expected: np.ndarray, actual: np.ndarray, checks_range: bool) -> list[InputChange]:
    """Find steps far from the running median, or with `checks_range`, longer bursts far outside the study's range."""
    noise_ratios = np.maximum(actual["noise"] / (expected["noise"].max() + _TINY), 1)
    is_spike = actual["peak"] > _compute_spike_threshold(expected["peak"], len(actual)) * noise_ratios
    if is_spike.any():
        worst = actual[is_spike][actual["peak"][is_spike].argmax()]
        count = len(np.unique(actual["peak_step"][is_spike]))
        others = f"; at least {count - 1} other step(s) do too" if count > 1 else ""
        evidence = (
            f"step {worst['peak_step']:,} departs from its neighbours by {worst['peak']:.4g}, against at most "
            f"{expected['peak'].max():.4g} in the study{others}"
        )
        return [InputChange(kind="spike", evidence=evidence)]
    low = expected["low"].min()
    high = expected["high"].max()
    excesses = {"low": low - actual["low"], "high": actual["high"] - high}
    side = max(excesses, key=lambda name: excesses[name].max())
    if not checks_range or excesses[side].max() <= high - low:
        return []
    worst = actual[excesses[side].argmax()]
    evidence = f"step {worst[f'{side}_step']:,} is {worst[side]:.4g}, against {low:.4g} to {high:.4g} in the study"
    return [InputChange(kind="spike", evidence=evidence)]
