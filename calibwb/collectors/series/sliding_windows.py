"""Cut series into the windows that a model takes, and split the series by time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibwb.collectors.dataset import IndexedDataset, InvalidSampleError, locate_index
from calibwb.collectors.series.column_series import SeriesSet, TimeSeries
from calibwb.collectors.source_model import SourceModel
from calibwb.graph.ir import Shape
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.graph.passes.input_normalization import build_statistics_graph
from calibwb.samples.sample_store import Sample

_CALIBRATION_SHARE = 0.6
_HOLDOUT_SHARE = 0.3
_MIN_OBSERVED_SHARE = 0.5
_TRIAL_WINDOWS = 48

# A series, and the range of its steps in which windows may lie.
Segment = tuple[TimeSeries, range]


def get_item_shape(model: SourceModel, name: str) -> Shape:
    """Return the shape of input `name`, with a fixed batch reduced to 1."""
    shape = model.shapes[name]
    return (1, *shape[1:]) if model.batch_size > 1 else shape


def compute_split_steps(step_count: int, span: int) -> tuple[int, int]:
    """Return the step at which calibration ends and the one at which the holdout starts."""
    holdout_start = step_count - max(int(_HOLDOUT_SHARE * step_count), span)
    return min(max(int(_CALIBRATION_SHARE * step_count), span), holdout_start), holdout_start


def split_by_time(series_set: SeriesSet, span: int) -> tuple[list[Segment], list[Segment]]:
    """Return the calibration and the held-out segments for windows of `span` steps.

    Without a shared time index each series is split by its own length, and one that is too short for that goes whole
    to one side: every third to the holdout.
    """
    calibration: list[Segment] = []
    holdout: list[Segment] = []
    shared_step_count = series_set.step_count
    short_rows: dict[object, int] = {}
    for series in series_set.series:
        step_count = shared_step_count if series_set.has_shared_time_index else len(series)
        if step_count >= 2 * span:
            calibration_end, holdout_start = compute_split_steps(step_count, span)
            calibration.append((series, range(min(calibration_end - series.start, len(series)))))
            holdout.append((series, range(max(holdout_start - series.start, 0), len(series))))
        elif step_count >= span and not series_set.has_shared_time_index:
            index = short_rows.setdefault(series.rows, len(short_rows))
            (holdout if index % 3 == 1 else calibration).append((series, range(step_count)))
    return calibration, holdout


@dataclass(frozen=True)
class WindowSampler:
    """Cuts windows along `time_axis` of the primary input, each with a future of `horizon` steps as its truth."""

    model: SourceModel
    time_axis: int
    horizon: int
    stride: int = 1
    normalize: bool = False

    @property
    def length(self) -> int:
        return self.model.shapes[self.model.primary_input][self.time_axis]

    @property
    def span(self) -> int:
        return self.length + self.horizon

    def create_dataset(self, segments: Sequence[Segment]) -> IndexedDataset:
        """Return every window that lies, with its future, within one of `segments`."""
        starts = [range(steps.start, steps.stop - self.span + 1, self.stride) for _, steps in segments]
        ends = np.cumsum([len(options) for options in starts], dtype=np.int64)

        def load_window(index: int) -> Sample:
            segment, offset = locate_index(ends, index)
            return self.cut_window(segments[segment][0], starts[segment][offset])

        def get_strata(indices: np.ndarray) -> np.ndarray:
            return np.array([segments[segment][0].name for segment in np.searchsorted(ends, indices, side="right")])

        return IndexedDataset(sum(map(len, starts)), load_window, strata=get_strata)

    def draw_trial_windows(self, segments: Sequence[Segment]) -> Iterator[Sample]:
        """Yield a few evenly spaced windows, on which to compare interpretations of the data."""
        dataset = self.create_dataset(segments)
        for index in np.linspace(0, dataset.count - 1, min(_TRIAL_WINDOWS, dataset.count), dtype=int):
            with suppress(InvalidSampleError):
                yield dataset.load(index)

    def cut_window(self, series: TimeSeries, first: int) -> Sample:
        origin = f"{series.name or 'series'} from step {first}"
        past, future = np.split(series.read_steps(first, self.span), [self.length])
        observed = ~np.isnan(past)
        if observed.mean(axis=0).min() < _MIN_OBSERVED_SHARE:
            raise InvalidSampleError(f"{origin}: over half of it is missing")
        mean = past.sum(axis=0, dtype=np.float64, where=observed) / observed.sum(axis=0)
        values = np.where(observed, past, mean)
        frame = np.array([np.zeros_like(mean), np.ones_like(mean), np.abs(np.diff(values, axis=0)).mean(axis=0)])
        if self.normalize:
            frame[:2] = [statistic[0, 0] for statistic in self._scaler({"raw": values[None]}).values()]
        with np.errstate(all="ignore"):
            scaled = (values - frame[0]) / frame[1]
            inputs = {
                name: self._arrange_input(name, scaled if name == self.model.primary_input else observed)
                for name in self.model.shapes
            }
        notes = [] if observed.all() else ["gaps filled with the window's mean"]
        truth = future if self.horizon else None
        return Sample(inputs, origin, truth, series.name, series.start + first, frame, notes=notes)

    def _arrange_input(self, name: str, steps: np.ndarray) -> np.ndarray:
        """Return [steps, channels] in the shape and type of input `name`, which may be a mask without channels."""
        shape = get_item_shape(self.model, name)
        if steps.size == math.prod(shape):
            other_sizes = np.delete(get_item_shape(self.model, self.model.primary_input), self.time_axis)
            steps = np.moveaxis(steps.reshape(self.length, *other_sizes), 0, self.time_axis)
        else:
            steps = np.asarray(steps.all(axis=1))
        return np.ascontiguousarray(steps.reshape(shape), self.model.original_graph.get_dtype(name))

    @cached_property
    def _scaler(self) -> OrtGraphRunner:
        channel_count = math.prod(get_item_shape(self.model, self.model.primary_input)) // self.length
        return OrtGraphRunner(build_statistics_graph((1, self.length, channel_count), axis=1))
