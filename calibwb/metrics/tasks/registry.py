"""The registered tasks, and the stored record that selects and configures one."""

from typing import TYPE_CHECKING, Literal

from calibwb.common.record import FrozenModel
from calibwb.metrics.detection.spec import DetectionSpec
from calibwb.metrics.tasks.base import MetricSpec, TaskDefinition
from calibwb.metrics.tasks.classification import Classification
from calibwb.metrics.tasks.detection import Detection
from calibwb.metrics.tasks.embedding import Embedding
from calibwb.metrics.tasks.forecast import Forecast
from calibwb.metrics.tasks.regression import Regression
from calibwb.metrics.tasks.segmentation import Segmentation
from calibwb.metrics.tasks.transcription import Transcription
from calibwb.metrics.transcription.ctc import CtcDecoder
from calibwb.metrics.transcription.whisper import WhisperDecoder

DEFINITIONS: dict[str, type[TaskDefinition]] = {
    "forecast": Forecast,
    "regression": Regression,
    "classification": Classification,
    "segmentation": Segmentation,
    "detection": Detection,
    "embedding": Embedding,
    "transcription": Transcription,
    "none": TaskDefinition,
}

LabelEncoding = Literal["index", "one-hot", "sign"]
CUSTOM_METRIC = "custom"


if TYPE_CHECKING:
    TaskKind = str
else:
    # Pydantic validates against the registered names. A type checker cannot evaluate a computed Literal.
    TaskKind = Literal[tuple(DEFINITIONS)]


def get_metric_specs() -> dict[str, MetricSpec]:
    """Return the user's metric and the metrics of all registered tasks, by name."""
    specs = {CUSTOM_METRIC: MetricSpec("your metric", is_score=True)}
    for definition in DEFINITIONS.values():
        specs |= definition.metrics
    return specs


class TaskSpec(FrozenModel):
    """The task of the graph output `output`.

    Attributes:
        axis: The axis of the classes, or of the horizon.
        channel_axis: The axis of a forecast's series.
        span: The number of rows that one window of a series covers.
        text_decoder: How the output of a speech recognition model becomes text.
        time_axis: The axis of the input that holds a window's time steps.
        detection: How the outputs of a detector are decoded.
        threshold: A single score above this value means class 1.
        label_encoding: A label is a class "index", a "one-hot" vector, or a "sign", -1 or 1.
        label_offset: The label of the class with index 0.
    """

    kind: TaskKind = "none"
    output: str = ""
    axis: int = -1
    channel_axis: int | None = None
    span: int | None = None
    time_axis: int | None = None
    text_decoder: CtcDecoder | WhisperDecoder | None = None
    has_truth: bool = False
    detection: DetectionSpec | None = None
    threshold: float = 0.5
    label_encoding: LabelEncoding = "index"
    label_offset: int = 0

    @property
    def definition(self) -> TaskDefinition:
        return DEFINITIONS[self.kind](self)

    def get_definition(self, output: str) -> TaskDefinition:
        """Return the definition that applies to the graph output `output`."""
        return self.definition if output == self.output else TaskDefinition(TaskSpec(output=output))
