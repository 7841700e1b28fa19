"""Forecasting: a regression along a horizon, scored in the units of the series."""

from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from calibwb.common.findings import Finding, create_finding
from calibwb.graph.ir import Arrays, Shape
from calibwb.metrics.output_parts import Grouping
from calibwb.metrics.scores import ChannelSums, OutputScores
from calibwb.metrics.tasks.base import MetricSpec, SampleView, TaskSample
from calibwb.metrics.tasks.regression import Regression

if TYPE_CHECKING:
    from calibwb.metrics.tasks.registry import TaskSpec

_CHECKED_SAMPLE_COUNT = 32


class Forecast(Regression):
    metrics = Regression.metrics | {
        "mase": MetricSpec("MASE", is_score=False),
        "quantile_loss": MetricSpec("quantile loss", is_score=False),
    }
    has_input_units = True
    is_sample_view_reported = True

    def get_channel_axis(self, shape: Shape, default: int | None) -> int | None:
        return self.task.channel_axis

    def has_other_channel_axes(self, shape: Shape) -> bool:
        return False

    def is_centred_per_sample(self, sums: ChannelSums) -> bool:
        return bool(sums.within_sample.any())

    @property
    def tests_label_dependence(self) -> bool:
        # The labels are the continuation of each window, so they cannot be paired with another sample.
        return False

    def compute_errors(self, output: np.ndarray, truth: np.ndarray, frames: np.ndarray) -> Arrays:
        return compute_forecast_errors(arrange_forecasts(self.task, output, frames), truth, frames)

    def compute_target_errors(self, output: np.ndarray, truth: np.ndarray, frames: np.ndarray) -> np.ndarray:
        predicted = arrange_forecasts(self.task, output, frames)
        return np.nansum(np.abs(predicted[:, predicted.shape[1] // 2] - truth), axis=1)

    def find_covered_elements(self, scores: OutputScores, metric: str, output: str, shape: Shape) -> np.ndarray:
        is_covered = self.find_covered_targets(scores)
        # The other metrics read only the median of a quantile forecast.
        has_unread_quantiles = metric != "quantile_loss" and scores.get_metric("quantile_loss") is not None
        if is_covered is None or has_unread_quantiles:
            return np.zeros(shape, bool)
        return is_covered[Grouping.from_axis(shape, self.task.channel_axis).channels]

    def compute_naive_mae(self, main_input: np.ndarray, truth: np.ndarray, frames: np.ndarray) -> np.ndarray:
        window_means = arrange_history(self.task, main_input, frames).mean(axis=1)
        return compute_forecast_errors(window_means[:, None, None], truth, frames)["mae"]

    def check_fp32_model(self, samples: Iterable[TaskSample]) -> list[Finding]:
        model_errors = []
        naive_errors = []
        for sample in islice(samples, _CHECKED_SAMPLE_COUNT):
            truth = np.array([sample.truth])
            model_errors.append(self.compute_errors(sample.fp32, truth, sample.frames)["mae"][0])
            naive_errors.append(self.compute_naive_mae(sample.main_input, truth, sample.frames)[0])
        if not np.isfinite(model_errors).any():
            return []
        model_error = np.nanmean(model_errors)
        naive_error = np.nanmean(naive_errors)
        if not model_error > 2 * naive_error > 0:
            return []
        message = f"The FP32 model's MAE is {model_error:.4g}; repeating the window's mean gives {naive_error:.4g}."
        fix = "Check `normalize` and `columns`, or set `task='none'`."
        return [create_finding("error", "fp32-worse-than-naive", self.task.output, message, fix)]

    def build_sample_view(self, sample: TaskSample, int8: np.ndarray, channel: int) -> SampleView:
        predicted = arrange_forecasts(self.task, np.concatenate([sample.fp32, int8]), sample.frames)
        fp32_median, int8_median = predicted[:, predicted.shape[1] // 2, :, channel]
        history = arrange_history(self.task, sample.main_input, sample.frames)[0, -len(fp32_median) :, channel]
        curves = {"History": (-len(history), history)}
        if sample.truth is not None:
            curves["Truth"] = (0, sample.truth[:, channel])
        curves |= {"FP32": (0, fp32_median), "INT8": (0, int8_median)}
        caption = "Both forecasts after the end of their history, with the ground truth."
        return SampleView(caption, curves, "Steps from the forecast's start", "Value, in the series' units")


def arrange_forecasts(task: "TaskSpec", output: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Return a batch of outputs as [samples, quantiles, horizon, channels], in the series' own units."""
    if task.channel_axis is None:
        arranged = np.moveaxis(output, task.axis + 1, -1)[..., None]
    else:
        arranged = np.moveaxis(output, (task.axis + 1, task.channel_axis + 1), (-2, -1))
    arranged = arranged.reshape(len(output), -1, *arranged.shape[-2:])
    return arranged * frames[:, 1, None, None] + frames[:, 0, None, None]


def arrange_history(task: "TaskSpec", windows: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Return a batch of input windows as [samples, time steps, channels], in the series' own units."""
    history = np.moveaxis(windows, (task.time_axis or 0) + 1, 1)
    return history.reshape(*history.shape[:2], -1) * frames[:, 1, None] + frames[:, 0, None]


def compute_forecast_errors(predicted: np.ndarray, truth: np.ndarray, frames: np.ndarray) -> Arrays:
    """Return each sample's errors over the observed part of its horizon. Quantiles count as evenly spaced."""
    observed = np.isfinite(truth)

    def average_observed(errors: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.where(observed, errors, 0).sum(axis=(1, 2)) / observed.sum(axis=(1, 2))

    quantile_count = predicted.shape[1]
    absolute_error = np.abs(predicted[:, quantile_count // 2] - truth)
    naive_errors = np.where(frames[:, 2, None] > 0, frames[:, 2, None], np.nan)
    errors = {
        "mae": average_observed(absolute_error),
        "mse": average_observed(absolute_error**2),
        "mase": average_observed(absolute_error / naive_errors),
    }
    if quantile_count > 1:
        levels = (np.arange(1, quantile_count + 1) / (quantile_count + 1))[:, None, None]
        residual = truth[:, None] - predicted
        errors["quantile_loss"] = average_observed(
            2 * np.maximum(levels * residual, (levels - 1) * residual).mean(axis=1)
        )
    return errors
