"""Drift in independent samples, such as images, table rows and texts. A change must be both large and significant."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from calibwb.analysis.drift.records import ChannelSummary, InputChange, InputDrift
from calibwb.samples.sample_store import Batch, SampleStore
from calibwb.study.schema import StudyManifest

_MAX_TESTED_SAMPLES = 512
_MAX_FEATURES = 1024
_MAX_CHANNELS = 16
_MAX_BATCH_VALUES = 2**20
# The probability of a false alarm in each kind of test, over all channels of an input.
_FALSE_ALARM_RATE = 1e-3
_MIN_RATIO = 1.5
# In an image or a recording, a smaller change of spread may be one of contrast or gain.
_MIN_UNIT_RATIO = 4
_MAX_GAIN_STANDARD_ERRORS = 3
# In standard deviations of the study's values.
_MIN_LEVEL_SHIFT = 0.5
# In widths of the study's range.
_MIN_OUTLIER_DISTANCE = 2
_MIN_UNSEEN_TOKEN_INCREASE = 0.2
_TINY = 1e-30


@dataclass(frozen=True)
class _Statistics:
    """`means`, `variances` and `noise` are [samples, channels] for a subset. The extremes cover every sample."""

    means: np.ndarray
    variances: np.ndarray
    noise: np.ndarray
    extremes: np.ndarray
    extreme_origins: np.ndarray

    @property
    def deviations(self) -> np.ndarray:
        """Each sample's RMS distance from the mean of all."""
        return np.asarray(np.sqrt(self.variances + (self.means - _compute_winsorized_mean(self.means)) ** 2))

    def summarize_channels(self) -> list[ChannelSummary]:
        spread = np.sqrt(_compute_winsorized_mean(self.deviations**2))
        columns = zip(_compute_winsorized_mean(self.means), spread, self.noise.mean(0), *self.extremes, strict=True)
        return [ChannelSummary(**dict(zip(ChannelSummary.model_fields, row, strict=True))) for row in columns]


def find_sample_drift(
    manifest: StudyManifest, calibration: SampleStore, holdout: SampleStore, new: SampleStore, batch_size: int
) -> list[InputDrift]:
    """Compare each channel or feature of each input in `new` with the study's samples."""
    results = []
    for name, (dtype, shape) in new.inputs.items():
        item_shape = [size for size in (shape[1:] if batch_size > 1 else shape) if size != 1]
        if 0 in shape:
            continue
        is_token_ids = np.dtype(dtype).kind == "i" and len(item_shape) == 1
        is_sequence = np.dtype(dtype).kind != "f" or "audio" in manifest.preprocessing
        channel_axis = _find_channel_axis(item_shape, is_sequence)
        expected = _measure_samples([calibration, holdout], name, item_shape, channel_axis)
        actual = _measure_samples([new], name, item_shape, channel_axis)
        summaries = list(zip(expected.summarize_channels(), actual.summarize_channels(), strict=True))
        if is_token_ids and expected.extremes.max() > 1:
            changes = [_compare_vocabulary(name, calibration, holdout, new)]
        else:
            changes = list(_find_changes(expected, actual, summaries))
        channel_names = _list_channel_names(manifest, name, len(summaries))
        results += [
            InputDrift(name=name, channel=channel, reference=reference, new=summary, changes=channel_changes)
            for channel, (reference, summary), channel_changes in zip(channel_names, summaries, changes, strict=True)
        ]
    return results


def _find_channel_axis(item_shape: list[int], is_sequence: bool) -> int | None:
    """Return the axis of a vector's features or of a few channels, or None if the input is one channel."""
    if len(item_shape) == 1:
        return None if is_sequence or item_shape[0] > _MAX_FEATURES else 0
    axis = min([0, len(item_shape) - 1], key=item_shape.__getitem__) if item_shape else None
    return axis if axis is not None and item_shape[axis] <= _MAX_CHANNELS else None


def _list_channel_names(manifest: StudyManifest, name: str, count: int) -> list[str]:
    columns = manifest.resolved_settings.get("columns", [])
    if name == manifest.main_input and len(columns) == count:
        return columns
    color = manifest.preprocessing.get("color", "")
    if len(color) == count:
        return [{"r": "red", "g": "green", "b": "blue"}[letter] for letter in color]
    return [f"channel {index}" for index in range(count)] if count > 1 else [name]


def _load_batches(samples: SampleStore, indices: Sequence[int]) -> Iterator[Batch]:
    sample_size = sum(int(np.prod(shape)) for _, shape in samples.inputs.values())
    batch_size = max(_MAX_BATCH_VALUES // max(sample_size, 1), 1)
    return (samples.load(indices[start : start + batch_size]) for start in range(0, len(indices), batch_size))


def _measure_samples(
    stores: Sequence[SampleStore], name: str, item_shape: list[int], channel_axis: int | None
) -> _Statistics:
    rows = []
    channel_count = 1 if channel_axis is None else item_shape[channel_axis]
    extremes = np.array([np.full(channel_count, np.inf), np.full(channel_count, -np.inf)])
    origins = np.full(extremes.shape, "", object)
    for samples in stores:
        tested_indices = samples.select_subset(_MAX_TESTED_SAMPLES)
        for batch in _load_batches(samples, range(len(samples))):
            items = batch.inputs[name].astype(np.float64).reshape(-1, *item_shape)
            values = items[:, None] if channel_axis is None else np.moveaxis(items, channel_axis + 1, 1)
            values = values.reshape(len(items), channel_count, -1)
            sample_rows = np.arange(len(items)) * len(batch.entries) // len(items)
            for side, sign in enumerate((-1, 1)):
                peaks = (sign * values).max(axis=2)
                for channel in np.flatnonzero(peaks.max(axis=0) > sign * extremes[side]):
                    extremes[side, channel] = sign * peaks[:, channel].max()
                    origins[side, channel] = batch.entries[sample_rows[peaks[:, channel].argmax()]].origin
            tested = values[np.isin(batch.indices[sample_rows], tested_indices)]
            noise = np.abs(np.diff(tested, 2)).sum(axis=2) / (2 * max(tested.shape[2] - 2, 1))
            rows.append(np.stack([tested.mean(axis=2), tested.var(axis=2), noise]))
    means, variances, noise = np.concatenate(rows, axis=1)
    return _Statistics(means, variances, noise, extremes, origins)


def _compute_winsorized_mean(rows: np.ndarray) -> np.ndarray:
    """Return the mean of each column, on which a few outliers have no effect."""
    return np.asarray(np.clip(rows, *np.quantile(rows, [0.02, 0.98], axis=0)).mean(axis=0))


def _is_significant(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return whether each column's distribution differs, by a Mann-Whitney test with Bonferroni's correction."""
    from scipy.stats import mannwhitneyu

    p_values = mannwhitneyu(expected, actual, method="asymptotic").pvalue
    return np.asarray(p_values < _FALSE_ALARM_RATE / expected.shape[1])


def _is_large(ratio: float, min_ratio: float = _MIN_RATIO) -> bool:
    return not 1 / min_ratio < ratio < min_ratio


def _find_changes(
    expected: _Statistics, actual: _Statistics, summaries: list[tuple[ChannelSummary, ChannelSummary]]
) -> Iterator[list[InputChange]]:
    """Yield the changes of each channel."""
    level_tests = _is_significant(expected.means, actual.means)
    spread_tests = _is_significant(expected.deviations, actual.deviations)
    noise_tests = _is_significant(expected.noise, actual.noise)
    is_vector = not expected.variances.any()
    # A feature that is mostly one value, such as a pixel at the border, has no typical range of its own.
    is_sparse = (expected.means == np.median(expected.means, axis=0)).mean(axis=0) > 0.5
    for channel, (old, new) in enumerate(summaries):
        spread_ratio = (new.spread + _TINY) / (old.spread + _TINY)
        noise_ratio = (new.noise + _TINY) / (old.noise + _TINY)
        has_new_level = level_tests[channel] and abs(new.level - old.level) > _MIN_LEVEL_SHIFT * old.spread
        has_new_spread = spread_tests[channel] and _is_large(spread_ratio)
        has_new_noise = noise_tests[channel] and _is_large(noise_ratio) and _is_large(noise_ratio / spread_ratio)
        level_evidence = f"its mean is {new.level:.4g}, against {old.level:.4g} in the study"
        may_be_unit = (is_vector or _is_large(spread_ratio, _MIN_UNIT_RATIO)) and min(old.spread, new.spread) > 0
        if is_vector and old.low <= new.level <= old.high and spread_ratio < 1:
            # A subpopulation, such as one class, also varies less, but its mean does not follow the ratio.
            standard_error = new.spread * math.sqrt(1 / len(expected.means) + 1 / len(actual.means))
            may_be_unit &= abs(new.level - spread_ratio * old.level) <= _MAX_GAIN_STANDARD_ERRORS * standard_error
        if has_new_spread and may_be_unit and not has_new_noise and (has_new_level or abs(old.level) < old.spread):
            yield [InputChange(kind="unit", evidence=f"it varies {spread_ratio:.3g} times as much; {level_evidence}")]
            continue
        changes = []
        if has_new_noise:
            evidence = f"its noise level is {new.noise:.4g}, against {old.noise:.4g} in the study"
            changes.append(InputChange(kind="noise", evidence=evidence))
        if has_new_spread:
            evidence = f"its standard deviation is {new.spread:.4g}, against {old.spread:.4g} in the study"
            changes.append(InputChange(kind="amplitude", evidence=evidence))
        if has_new_level:
            changes.append(InputChange(kind="level", evidence=level_evidence))
        width = np.ptp(expected.extremes) if is_sparse[channel] else old.high - old.low
        distances = [old.low - new.low, new.high - old.high]
        if not changes and max(distances) > _MIN_OUTLIER_DISTANCE * width:
            side = int(np.argmax(distances))
            evidence = (
                f"it is {actual.extremes[side, channel]:.4g} in {actual.extreme_origins[side, channel]}, against "
                f"{old.low:.4g} to {old.high:.4g} in the study"
            )
            changes.append(InputChange(kind="spike", evidence=evidence))
        yield changes


def _compare_vocabulary(
    name: str, calibration: SampleStore, holdout: SampleStore, new: SampleStore
) -> list[InputChange]:
    """Token ids have no magnitude, so compare how many of a sample's distinct ids no calibration sample has."""
    seen_ids = {token for sample in calibration for token in np.unique(sample[name]).tolist()}

    def compute_unseen_fractions(samples: SampleStore) -> np.ndarray:
        batches = _load_batches(samples, samples.select_subset(_MAX_TESTED_SAMPLES))
        id_sets = (set(row.ravel().tolist()) for batch in batches for row in batch.inputs[name])
        return np.array([[len(ids - seen_ids) / len(ids)] for ids in id_sets])

    expected = compute_unseen_fractions(holdout)
    actual = compute_unseen_fractions(new)
    if actual.mean() - expected.mean() < _MIN_UNSEEN_TOKEN_INCREASE or not _is_significant(expected, actual)[0]:
        return []
    evidence = f"{actual.mean():.0%} of its ids are in no calibration sample, against {expected.mean():.0%} held out"
    return [InputChange(kind="vocabulary", evidence=evidence)]
