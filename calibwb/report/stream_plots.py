"""A streaming model's closed-loop error over time, and the decisions that it flips."""

from dataclasses import dataclass
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from calibwb.metrics.scores import OutputScores
from calibwb.metrics.sqnr import compute_sqnr_db
from calibwb.report.charts import BLUE, GRAY, GREEN, ORANGE, RED
from calibwb.samples.stretches import assign_stretch_indices, list_result_outputs, list_stretches
from calibwb.study.storage import StoredRun

_MAX_TIME_BINS = 40
_MAX_PLOTTED_STRETCHES = 12
_MAX_PLOTTED_RUNS = 2000
_TIME_TITLE = "Frames since the state was reset"


@dataclass(frozen=True)
class StreamChart:
    title: str
    chart: Any
    caption: str


def build_stream_charts(run: StoredRun) -> list[StreamChart]:
    """Return the charts of `run`, of which a model without a recurrent state has none."""
    if not run.study.manifest.settings.state:
        return []
    charts = []
    if len(errors := compute_error_over_time(run)):
        caption = (
            "Simulated in closed loop: the quantized model reads its own state. Each point compares the error at that "
            "time, in all held-out stretches, with the output's mean energy. A falling line is drift."
        )
        charts.append(StreamChart("Error over time", _plot_error_over_time(errors), caption))
    if (flips := list_flipped_decisions(run)) is not None:
        title = f"{flips['Frames'].sum():,} of {len(run.study.holdout):,} decisions flip"
        caption = "A red bar marks consecutive frames on which INT8 decides otherwise than FP32."
        if len(flips):
            caption += f" The longest has {flips['Frames'].max():,} frame(s)."
        charts.append(StreamChart(title, _plot_flips(run, flips), caption))
    return charts


def compute_error_over_time(run: StoredRun) -> pd.DataFrame:
    """Return each float output's SQNR in equal bins of the frames since the start of a stretch."""
    scores = OutputScores(run.scores)
    names = [output.name for output in run.record.outputs]
    result_names = list_result_outputs(names, run.study.manifest.settings.state)
    positions = np.concatenate([np.arange(len(stretch)) for stretch in list_stretches(run.study.holdout)])
    bins = positions // (positions.max() // _MAX_TIME_BINS + 1)
    counts = np.bincount(bins)
    rows = []
    for name in filter(scores.has_float_errors, names):
        mean_energy = scores.get_channel_sums(name).energy.sum() / len(positions)
        mean_errors = np.bincount(bins, scores.get_sample_noise(name)) / counts
        label = name if name in result_names else f"{name} (state)"
        for frame, error in zip(np.bincount(bins, positions) / counts, mean_errors, strict=True):
            if error:
                rows.append({"output": label, "frame": frame, "dB": compute_sqnr_db(mean_energy, error)})
    return pd.DataFrame(rows)


def list_flipped_decisions(run: StoredRun) -> pd.DataFrame | None:
    """Return the runs of consecutive frames whose class differs, longest first, or None if there are no classes."""
    classes = OutputScores(run.scores).get_predicted_classes()
    if classes is None:
        return None
    holdout = run.study.holdout
    stretches = list_stretches(holdout)
    stretch_indices = assign_stretch_indices(holdout)
    keys = np.column_stack([stretch_indices, classes])
    starts = np.flatnonzero(np.concatenate([[True], (keys[1:] != keys[:-1]).any(axis=1)]))
    lengths = np.diff(starts, append=len(keys))
    is_flipped = classes[starts, 0] != classes[starts, 1]
    starts = starts[is_flipped]
    flips = pd.DataFrame(
        {
            "Stretch": stretch_indices[starts] + 1,
            "First frame": [start - stretches[stretch_indices[start]].start for start in starts],
            "Frames": lengths[is_flipped],
            "FP32": classes[starts, 0],
            "INT8": classes[starts, 1],
            "Source": [holdout.entries[start].origin for start in starts],
        }
    )
    return flips.sort_values("Frames", ascending=False, kind="stable")


def _plot_error_over_time(errors: pd.DataFrame) -> Any:
    x = alt.X("frame:Q", title=_TIME_TITLE, scale=alt.Scale(nice=False, zero=True))
    y = alt.Y("dB:Q", title="SQNR (dB)", scale=alt.Scale(zero=False))
    color = alt.Color(
        "output:N",
        sort=None,
        scale=alt.Scale(range=[BLUE, ORANGE, GREEN, RED, GRAY]),
        legend=alt.Legend(title=None, orient="top"),
    )
    return alt.Chart(errors, height=310).mark_line(point=True, color=BLUE).encode(x, y, color)


def _plot_flips(run: StoredRun, flips: pd.DataFrame) -> Any:
    """Plot the stretches with the most flips as grey bars, and their flips on them."""
    lengths = list(map(len, list_stretches(run.study.holdout)))
    stretches = pd.DataFrame({"Stretch": np.arange(len(lengths)) + 1, "start": 0, "end": lengths})
    flip_counts = stretches["Stretch"].map(flips.groupby("Stretch")["Frames"].sum()).fillna(0).astype(int)
    stretches = stretches.loc[flip_counts.nlargest(_MAX_PLOTTED_STRETCHES).index]
    shown = flips[flips["Stretch"].isin(stretches["Stretch"])].head(_MAX_PLOTTED_RUNS)
    bars = shown[["Stretch"]].assign(start=shown["First frame"], end=shown["First frame"] + shown["Frames"])
    x = alt.X("start:Q", title=_TIME_TITLE, scale=alt.Scale(nice=False))
    y = alt.Y("Stretch:O", title="Stretch")
    background = alt.Chart(stretches).mark_bar(color=GRAY, opacity=0.25).encode(x, y, x2="end:Q")
    foreground = alt.Chart(bars).mark_bar(color=RED).encode(x, y, x2="end:Q")
    return (background + foreground).properties(height=alt.Step(22))
