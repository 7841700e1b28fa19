"""Resolve a model's time axis, horizon axis and normalization from its shapes and its FP32 forecasts.

Only calibration segments are evaluated, so held-out steps influence no choice.
"""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.series.sliding_windows import Segment, WindowSampler, get_item_shape
from calibwb.collectors.source_model import SourceModel
from calibwb.common.errors import InputError
from calibwb.common.formatting import format_shape
from calibwb.graph.passes.partition import has_input_normalization
from calibwb.metrics import tasks
from calibwb.metrics.tasks import TaskSpec

logger = logging.getLogger(__name__)

_CLASS_OUTPUT_NAME = re.compile(r"logit|probs|probabilit|proba?$|class|embed", re.I)
# A layout is selected if its error is below this fraction of every other layout's.
_DECISIVE_ERROR_RATIO = 0.8
# Nine sorted quantiles after a mean, as TimesFM returns, increase in eight of nine steps.
_MIN_QUANTILE_INCREASE_SHARE = 0.85


@dataclass(frozen=True)
class WindowLayout:
    """One interpretation of the model's axes. `horizon` is 0 if the first output is no forecast."""

    time_axis: int
    task: TaskSpec
    horizon: int = 0


@dataclass(frozen=True)
class ForecastTrial:
    """The MAE of the FP32 model and of the window's mean, and how often the output increases along the horizon."""

    error: float = math.inf
    naive_error: float = math.inf
    increase_share: float = 0.0


def find_time_axes(model: SourceModel, settings: CollectConfig) -> dict[int, int]:
    """Return each axis of the primary input that may hold the time steps, with the channel count that it implies."""
    shape = get_item_shape(model, model.primary_input)
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    description = f"The input '{model.primary_input}' {format_shape(model.shapes[model.primary_input])}"
    if not axes:
        raise InputError(f"{description} takes no series. Use `rows='table'` or arrays.")
    if settings.time_axis is not None:
        if not -len(shape) <= settings.time_axis < len(shape) or settings.time_axis % len(shape) not in axes:
            raise InputError(
                f"{description} has no time steps on `time_axis={settings.time_axis}`. Choose from {axes}."
            )
        axes = [settings.time_axis % len(shape)]
    return {axis: math.prod(shape) // shape[axis] for axis in axes}


def list_layouts(model: SourceModel, settings: CollectConfig, time_axis: int, channel_count: int) -> list[WindowLayout]:
    """Return the interpretations of the first output that its shape and `settings` allow."""
    name = model.graph.outputs[0]
    if not _may_forecast(model, settings):
        if settings.horizon or settings.horizon_axis is not None:
            raise InputError(f"The output '{name}' is not scored as a forecast. Omit `horizon` and `horizon_axis`.")
        return [WindowLayout(time_axis, TaskSpec())]
    shape = model.graph.get_shape(name)
    description = f"The output '{name}' {format_shape(shape)}"
    channel_axes: list[int | None] = [axis for axis, size in enumerate(shape) if size == channel_count > 1]
    axes = [axis for axis, size in enumerate(shape) if settings.horizon in (None, size)]
    if not axes:
        raise InputError(f"{description} has no axis of `horizon={settings.horizon}`. Omit it.")
    if settings.horizon_axis is not None:
        if not -len(shape) <= settings.horizon_axis < len(shape) or settings.horizon_axis % len(shape) not in axes:
            raise InputError(f"{description} has no horizon on `horizon_axis={settings.horizon_axis}`. Omit it.")
        axes = [settings.horizon_axis % len(shape)]
    layouts = []
    for channel_axis in channel_axes if channel_count > 1 else [None]:
        free_axes = [axis for axis in axes if axis != channel_axis]
        for axis in [axis for axis in free_axes if shape[axis] > 1] or free_axes[-1:]:
            task = TaskSpec(kind="forecast", output=name, axis=axis, channel_axis=channel_axis)
            layouts.append(WindowLayout(time_axis, task, shape[axis]))
    return layouts or [WindowLayout(time_axis, TaskSpec(kind="regression", output=name))]


def select_layout(
    model: SourceModel, settings: CollectConfig, layouts: Sequence[WindowLayout], segments: Sequence[Segment]
) -> WindowLayout:
    """Return the one of `layouts` that the FP32 outputs on `segments` support, or raise InputError."""
    if len(layouts) == 1:
        return _resolve_single_step(model, settings, layouts[0], segments)
    is_time_axis_known = len({layout.time_axis for layout in layouts}) == 1
    if all(layout.horizon for layout in layouts):
        # All layouts are compared on the same steps, since a shorter horizon is easier to forecast.
        horizon = min(layout.horizon for layout in layouts)
        trials = {layout: _run_best_trial(model, settings, layout, horizon, segments) for layout in layouts}
        logger.debug("FP32 trials of the candidate axes: %s", trials)
        lowest_error = min(trial.error for trial in trials.values())
        candidates = [layout for layout in layouts if not _is_quantile_axis(layout, trials[layout])]
        if not any(_DECISIVE_ERROR_RATIO * trials[layout].error <= lowest_error for layout in candidates):
            candidates = list(layouts)
        candidates.sort(key=lambda layout: trials[layout].error)
        best = trials[candidates[0]]
        if best.error < 2 * best.naive_error:
            candidates = [layout for layout in candidates if _DECISIVE_ERROR_RATIO * trials[layout].error <= best.error]
        if len(candidates) > 1 and len({(layout.time_axis, layout.horizon) for layout in candidates}) == 1:
            # The horizon is as long as there are channels, and the output keeps the input's axis order.
            rank_change = len(model.graph.get_shape(layouts[0].task.output)) - len(model.shapes[model.primary_input])
            candidates = [layout for layout in candidates if layout.task.axis == layout.time_axis and not rank_change]
        if len(candidates) == 1:
            return candidates[0]
        is_time_axis_known = is_time_axis_known or len({layout.time_axis for layout in candidates}) == 1
    if not is_time_axis_known:
        raise InputError(
            f"The time steps of the input '{model.primary_input}' "
            f"{format_shape(model.shapes[model.primary_input])} may lie on "
            f"any of the axes {sorted({layout.time_axis for layout in layouts})}. Choose one with `time_axis`."
        )
    name = layouts[0].task.output
    raise InputError(
        f"The forecast steps of the output '{name}' {format_shape(model.graph.get_shape(name))} may lie on "
        "any of the "
        f"axes {sorted({layout.task.axis for layout in layouts})}, and the FP32 forecasts do not show which. "
        "Give their number with `horizon`, or the axis with `horizon_axis`."
    )


def select_normalization(
    model: SourceModel, settings: CollectConfig, layout: WindowLayout, segments: Sequence[Segment]
) -> tuple[bool, str]:
    """Return whether to standardize each window, and the reason."""
    if settings.normalize != "auto":
        return (
            settings.normalize == "window",
            f"Windows are normalised as `normalize={settings.normalize!r}` specifies.",
        )
    if has_input_normalization(model.graph):
        return False, "The model has its own scaler, so it is given raw windows."
    if not layout.horizon:
        return False, "Windows are raw, since there is no forecast error by which to compare normalisations."
    raw = run_trial(model, layout, layout.horizon, False, segments).error
    standardized = run_trial(model, layout, layout.horizon, True, segments).error
    choice = "standardised by its own mean and deviation" if standardized < raw else "left raw"
    evidence = f"FP32 MAE is {standardized:.4g} on standardised windows and {raw:.4g} on raw ones"
    return standardized < raw, f"The model has no scaler. {evidence}, so each window is {choice}."


def run_trial(
    model: SourceModel, layout: WindowLayout, horizon: int, normalize: bool, segments: Sequence[Segment]
) -> ForecastTrial:
    """Score the FP32 model under `layout` on the first `horizon` steps of a few windows."""
    sampler = WindowSampler(model, layout.time_axis, horizon, normalize=normalize)
    scores = []
    with np.errstate(all="ignore"):
        for sample in sampler.draw_trial_windows(segments):
            frames = np.array([sample.frame])
            truth = np.array([sample.truth])
            forecast = tasks.arrange_forecasts(layout.task, model.run(sample.inputs)[layout.task.output][None], frames)
            past = tasks.arrange_history(
                TaskSpec(time_axis=layout.time_axis), sample.inputs[model.primary_input][None], frames
            )
            naive = np.broadcast_to(past.mean(axis=1)[:, None, None], (1, 1, *truth.shape[1:]))
            errors = [
                tasks.compute_forecast_errors(item, truth, frames)["mae"][0]
                for item in (forecast[:, :, :horizon], naive)
            ]
            increases = np.diff(forecast, axis=2) > 0
            if np.isfinite(errors).all():
                scores.append([*errors, increases.sum() / max(increases.size, 1)])
    return ForecastTrial(*np.mean(scores, axis=0).tolist()) if scores else ForecastTrial()


def _may_forecast(model: SourceModel, settings: CollectConfig) -> bool:
    graph = model.graph
    name = graph.outputs[0]
    if not graph.is_float(name) or not graph.types[name].shape or not graph.get_size(name) or model.batch_size > 1:
        return False
    if settings.task:
        return settings.task == "forecast"
    if settings.horizon or settings.horizon_axis is not None:
        return True
    ends_in_softmax = any(name in node.outputs and node.op in ("Softmax", "LogSoftmax") for node in graph.nodes)
    return not ends_in_softmax and not _CLASS_OUTPUT_NAME.search(name)


def _is_quantile_axis(layout: WindowLayout, trial: ForecastTrial) -> bool:
    return layout.horizon > 1 and trial.increase_share >= _MIN_QUANTILE_INCREASE_SHARE


def _run_best_trial(
    model: SourceModel, settings: CollectConfig, layout: WindowLayout, horizon: int, segments: Sequence[Segment]
) -> ForecastTrial:
    options = [settings.normalize == "window"]
    if settings.normalize == "auto" and not has_input_normalization(model.graph):
        options.append(True)
    trials = [run_trial(model, layout, horizon, normalize, segments) for normalize in options]
    return min(trials, key=lambda trial: trial.error)


def _resolve_single_step(
    model: SourceModel, settings: CollectConfig, layout: WindowLayout, segments: Sequence[Segment]
) -> WindowLayout:
    """Read an output such as [1,1,9] as quantiles of one step if it is sorted and its median is the better forecast."""
    if layout.horizon < 3 or settings.horizon or settings.horizon_axis is not None:
        return layout
    shape = model.graph.get_shape(layout.task.output)
    if 1 not in shape[1:] or layout.task.axis != len(shape) - 1:
        return layout
    trial = _run_best_trial(model, settings, layout, 1, segments)
    if not _is_quantile_axis(layout, trial):
        return layout
    single_step = WindowLayout(layout.time_axis, layout.task.replace(axis=shape.index(1, 1)), 1)
    return single_step if _run_best_trial(model, settings, single_step, 1, segments).error < trial.error else layout
