"""The interface of a task. The base class itself is the task `none`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, runtime_checkable

import numpy as np

from calibwb.common.findings import Finding
from calibwb.graph.ir import Arrays, Graph, Shape
from calibwb.metrics.scores import ChannelSums, ClassCounts, OutputScores

if TYPE_CHECKING:
    from calibwb.metrics.tasks.registry import TaskSpec


@runtime_checkable
class DatasetMetric(Protocol):
    """A user's metric of the whole data set. It may also have `title`, `higher_is_better`, `is_fraction`, `outputs`."""

    name: str

    def compute_statistics(self, outputs: Arrays, truth: np.ndarray | None, fp32_outputs: Arrays) -> Any:
        """Return one row of numbers for a sample, or any number of rows."""

    def compute_value(self, rows: np.ndarray) -> float:
        """Return the metric from the rows of many samples."""


# A function maps (one sample's outputs, its labels or None, its FP32 outputs) to a score, higher being better.
UserMetric = Callable[..., Any] | DatasetMetric
# Maps one weight for each held-out index to each metric's FP32 and INT8 values. A weight is a whole number of copies.
WeightedMetrics = Callable[[np.ndarray], dict[str, tuple[float, float]]]
# "targets": each channel is a prediction of its own. "joint": only all channels together have a meaning.
ChannelRole = Literal["targets", "joint", "unknown"]

_MAX_PLOTTED_VALUES = 1000
_MAX_SKETCH_POSITIONS = 128


@dataclass(frozen=True)
class MetricSpec:
    """How a metric is shown and gated.

    Attributes:
        is_score: Whether higher is better. A score is a fraction, and its loss is in points.
        is_error_rate: Whether an error is a fraction too, as WER is. The loss in any other error is in percent.
        fp32_limit: An FP32 value worse than this shows that the labels or the decoder do not fit the model.
    """

    title: str
    is_score: bool
    is_binary: bool = False
    is_gated: bool = True
    is_error_rate: bool = False
    fp32_limit: float | None = None

    @property
    def is_fraction(self) -> bool:
        return self.is_score or self.is_error_rate

    @property
    def loss_unit(self) -> str:
        return "points" if self.is_fraction else "%"

    def compute_loss(self, fp32: float, int8: float) -> float:
        """Return how much worse `int8` is than `fp32`, in `loss_unit`."""
        if self.is_score:
            return 100 * (fp32 - int8)
        return 100 * (int8 - fp32) / (1 if self.is_error_rate else max(abs(fp32), 1e-30))


class SampleEntry(Protocol):
    """The part of a sample's stored metadata that tasks read. `filled` is the fraction that is not padding."""

    @property
    def id(self) -> str: ...

    @property
    def origin(self) -> str: ...

    @property
    def group(self) -> str: ...

    @property
    def filled(self) -> float: ...


@dataclass(frozen=True)
class TaskBatch:
    """A batch of held-out samples. Every output has a leading axis of samples.

    Attributes:
        fp32: The task's output in FP32. If its shape depends on the data, `int8` may have another.
        truth: The stacked `truths`, or None unless every sample has labels of one shape that fit the task.
        indices: The samples' held-out indices.
        fp32_outputs: Every graph output by name, as in `int8_outputs`.
        truths: Each sample's labels as stored, of any shape.
        cache_directory: Where results that depend on FP32 alone may be kept between the runs of a study.
    """

    fp32: np.ndarray
    int8: np.ndarray
    truth: np.ndarray | None
    frames: np.ndarray
    indices: np.ndarray
    fp32_outputs: Arrays
    int8_outputs: Arrays
    truths: Sequence[np.ndarray | None]
    entries: Sequence[SampleEntry]
    cache_directory: Path | None


@dataclass(frozen=True)
class TaskSample:
    """One sample's main input, task output and window statistics, each with a leading axis of 1, and its labels."""

    main_input: np.ndarray
    fp32: np.ndarray
    frames: np.ndarray
    truth: np.ndarray | None


@dataclass(frozen=True)
class SampleView:
    """What to draw for one sample: `images` with values from 0 to 1, or else `curves` as (first x, values)."""

    caption: str
    curves: dict[str, tuple[int, np.ndarray]] = field(default_factory=dict)
    x_title: str = "Position in the output"
    y_title: str = "Value"
    images: dict[str, np.ndarray] = field(default_factory=dict)


class TaskDefinition:
    """The behaviour of a `TaskSpec`. A subclass overrides what differs from the task `none`.

    Attributes:
        metrics: The task's metrics by name, in order of preference as the gated one.
        default_policy: Values of `SignoffPolicy` keys that replace the general defaults. A policy file overrides them.
        uses_labels: Whether the metrics read labels.
        predicts_classes: Whether the predictions are class indices. The task's metric then covers an integer output.
        ignored_labels: The label values of positions that no class applies to, beside binary labels.
        has_input_units: Whether the output is in the units of the main input, so that the host inverts the input's
            window normalization on it.
        is_sample_view_reported: Whether the sign-off report shows `build_sample_view` of the least accurate sample.
        bootstrap_replicates: How many times sign-off calls the result of `prepare_weighted_metrics`.
    """

    metrics: ClassVar[dict[str, MetricSpec]] = {}
    default_policy: ClassVar[dict[str, float | str | bool]] = {}
    uses_labels: ClassVar[bool] = False
    predicts_classes: ClassVar[bool] = False
    ignored_labels: ClassVar[tuple[int, ...]] = ()
    has_input_units: ClassVar[bool] = False
    is_sample_view_reported: ClassVar[bool] = False
    bootstrap_replicates: ClassVar[int] = 1000

    def __init__(self, task: "TaskSpec") -> None:
        self.task = task

    # The task's output

    @classmethod
    def supports_output(cls, graph: Graph, name: str) -> bool:
        """Return whether the shape of the output `name` suits the task. The first such output has the task."""
        return True

    @classmethod
    def find_axis(cls, graph: Graph, name: str) -> int:
        """Return the default `TaskSpec.axis` for the float output `name`."""
        axes = list_non_singleton_axes(graph.get_shape(name))
        return axes[0] if len(axes) == 1 else -1

    # Tuning objective

    def compute_output_weights(self, mean_energies: dict[str, float]) -> dict[str, float]:
        """Return each output's weight in the sum of squared errors that `tune` minimizes and `analyze` attributes.

        `mean_energies` holds each output's mean FP32 energy per sample. Its inverse weights all outputs equally.
        """
        return {name: 1 / energy if energy else 1.0 for name, energy in mean_energies.items()}

    def compute_error_weights(self, outputs: Arrays, output_weights: dict[str, float]) -> Arrays:
        """Return the weight of each element's squared error in `tune`, given one sample's FP32 `outputs`.

        An output that is missing from the result has its entry of `output_weights` for all elements.
        """
        return {}

    # Signal and channels

    def get_channel_axis(self, shape: Shape, default: int | None) -> int | None:
        return default

    def get_channel_role(self, shape: Shape) -> ChannelRole:
        return "unknown"

    def is_centred_per_sample(self, sums: ChannelSums) -> bool:
        """Whether the signal excludes each sample's own mean, and not only each channel's."""
        return False

    def has_other_channel_axes(self, shape: Shape) -> bool:
        """Whether channels of different scales may lie along an axis other than `get_channel_axis`."""
        return self.get_channel_role(shape) != "joint"

    # Labels

    def accepts_labels(self, output_size: int, label_size: int) -> bool:
        """Return whether `label_size` values a sample are labels for the output. Class labels are fitted instead."""
        return label_size == output_size

    def decode_truth(self, truth: np.ndarray, output_shape: Shape) -> np.ndarray:
        """Return stacked labels as [samples, positions], comparable with `predict`. A missing one is NaN."""
        return truth.reshape(len(truth), -1)

    def predict(self, output: np.ndarray) -> np.ndarray:
        """Return the predictions of stacked outputs as [samples, positions]."""
        return output.reshape(len(output), -1)

    @property
    def tests_label_dependence(self) -> bool:
        """Whether sign-off tests that FP32's predictions depend on the labels."""
        return False

    def compute_naive_mae(self, main_input: np.ndarray, truth: np.ndarray, frames: np.ndarray) -> np.ndarray | None:
        """Return each sample's MAE for a prediction that needs no model, or None if the task has no such baseline."""
        return None

    def check_fp32_model(self, samples: Iterable[TaskSample]) -> list[Finding]:
        """Return findings if the FP32 model fails on labelled calibration `samples`, which are computed lazily."""
        return []

    # Metrics

    def score_batch(self, batch: TaskBatch, scores: OutputScores) -> None:
        """Add the batch's per-sample metrics, and the statistics of data-set metrics, to `scores`."""

    def prepare_weighted_metrics(self, scores: OutputScores) -> WeightedMetrics | None:
        """Return the function that computes the data-set metrics from the statistics in `scores`, if it has them.

        These metrics get a bootstrap interval and a gate. Work that no weight affects, such as sorting, belongs here.
        """
        return None

    def compute_dataset_metrics(self, scores: OutputScores) -> dict[str, np.ndarray]:
        """Return FP32's and INT8's values of the metrics that are not means over samples."""
        compute_metrics = self.prepare_weighted_metrics(scores)
        values = compute_metrics(scores.create_unit_weights()) if compute_metrics else {}
        return {name: np.array(pair) for name, pair in values.items() if np.isfinite(pair).all()}

    def get_metric_resolution(self, scores: OutputScores, metric: str) -> float:
        """Return the change in a data-set `metric` from one more error, such as 1 / words. It widens the interval."""
        return 0.0

    @property
    def covered_outputs(self) -> tuple[str, ...]:
        """The outputs that the task's metric judges in place of the default SQNR and agreement gates."""
        return (self.task.output,) if self.task.has_truth else ()

    def find_covered_elements(self, scores: OutputScores, metric: str, output: str, shape: Shape) -> np.ndarray:
        """Return whether `metric` responds to each element of the covered `output`. The others keep their gates."""
        return np.ones(shape, bool)

    def get_class_counts(self, scores: OutputScores) -> ClassCounts | None:
        return None

    # Display

    def build_sample_view(self, sample: TaskSample, int8: np.ndarray, channel: int) -> SampleView:
        stride = max(int8.size // _MAX_PLOTTED_VALUES, 1)
        outputs = {"FP32": sample.fp32, "INT8": int8}
        curves = {title: (0, output.ravel()[::stride].astype(float)) for title, output in outputs.items()}
        return SampleView("The output's values in both models.", curves)


def list_non_singleton_axes(shape: Shape) -> list[int]:
    """Return the axes of `shape` with several entries, except the batch axis."""
    return [axis for axis, size in enumerate(shape) if size > 1 and (axis or len(shape) == 1)]


def add_metrics(scores: OutputScores, fp32_metrics: Arrays, int8_metrics: Arrays) -> None:
    for name, fp32 in fp32_metrics.items():
        scores.add_metric(name, fp32, int8_metrics[name])


def sketch_positions(values: np.ndarray) -> np.ndarray:
    """Return the columns of [samples, positions] at a subset of positions that depends only on their number."""
    position_count = values.shape[1]
    if position_count <= _MAX_SKETCH_POSITIONS:
        return values
    # Multiples of the golden ratio are evenly spread and do not align with the rows of an image.
    fractions = np.arange(_MAX_SKETCH_POSITIONS) * (5**0.5 - 1) / 2 % 1
    return values[:, (fractions * position_count).astype(np.int64)]
