"""The JSON records of a study. Changing a field here changes the format: see docs/study-format.md."""

from typing import Literal

from calibwb.collectors.config import CollectConfig
from calibwb.common.findings import Finding
from calibwb.common.record import FrozenModel, Message
from calibwb.graph.ir import Stage
from calibwb.metrics.output_error import OutputErrorMetrics, TaskMetricResult
from calibwb.metrics.tasks import TaskSpec
from calibwb.profiles.schema import TargetProfile
from calibwb.quantization.recipe import QuantizationRecipe

FORMAT = 2

Cause = Literal[
    "clipping", "rounding", "outlier-channels", "weights", "shifted-mean", "unlike-concat", "scaler-on-device", "drift"
]


class InputLayout(FrozenModel):
    """One input of compiler/model.onnx, and how its samples are saved."""

    name: str
    dtype: str
    model_shape: list[int]
    sample_shape: list[int]
    permuted: bool
    derivation: list[Message]
    alternatives: list[list[int]]


class StudyManifest(FrozenModel):
    """The result of `collect`. `host` names the stages that run off the device, and `fixes` the target's rewrites."""

    format: int = FORMAT
    version: str
    created: str
    model: str
    model_sha256: str
    data: str
    eval_data: str | None
    settings: CollectConfig
    profile: TargetProfile
    task: TaskSpec
    preprocessing: dict[str, str]
    main_input: str
    inputs: list[InputLayout]
    samples: int
    holdout: int
    host: list[Stage]
    mask_value: float | None
    fixes: list[Message]
    findings: list[Finding]
    # The `columns` and `classes` that `collect` inferred, with which `evaluate` reads new data.
    resolved_settings: dict[str, list[str]] = {}


class LayerErrorMetrics(FrozenModel):
    """One layer's error against FP32. `share` is its fraction of the output error, which `sources` splits by cause."""

    name: str
    op: str
    cumulative_db: float
    isolated_db: float
    share: float
    sources: dict[str, float]
    exact: bool
    cosine: float
    max_error: float
    clipped: float
    precision: str
    range: tuple[float, float] | None
    weights_db: float | None
    worst_weight_channel_db: float | None
    tensor: str
    shape: list[int]
    position: int
    reads: list[str]


class Diagnosis(FrozenModel):
    """A cause of error. `remedy` is a shell command, and `overrides` are the layer overrides that it applies.

    `expected_gain_db` was measured on `measured_samples` calibration samples; release 0.1.0 estimated it. If no remedy
    is offered, `remedy` and `overrides` are empty, the gain is 0, and `no_remedy_reason` says why.
    `evidence` concerns the first of `layers`, and `layer_evidence` has that of each.
    """

    cause: Cause
    layers: list[str]
    share: float
    evidence: Message
    remedy: str
    overrides: list[str] = []
    expected_gain_db: float
    layer_evidence: dict[str, Message] = {}
    measured_samples: int = 0
    standard_error_db: float = 0
    no_remedy_reason: Message = ""


class PassResult(FrozenModel):
    """One tuning pass's gain in the task's objective on validation data, and the gain that chance explains."""

    name: str
    kept: bool
    gain_db: float
    validation_db: float
    detail: str = ""
    noise_db: float | None = None


BudgetUnit = Literal["activations", "tensors", "bytes", "macs"]


class MixedPrecisionPoint(FrozenModel):
    """The cost of one choice of 16-bit tensors, and its validation scores before any constant is tuned.

    Attributes:
        budget: The fraction of the activations that have a 16-bit type. `tensors` is their number.
        weight_tensors: The number of 16-bit weight tensors.
        added_bytes: The growth of the bytes moved in one inference, as a fraction.
        wide_macs: The fraction of all MACs that the choice gives a 16-bit operand.
        metrics: The task's metrics, the main one first. Without labels, FP32's predictions are the reference.
        selected: Whether the search chose this point.
    """

    budget: float
    tensors: int
    validation_db: float
    weight_tensors: int = 0
    added_bytes: float | None = None
    wide_macs: float | None = None
    metrics: list[TaskMetricResult] = []
    selected: bool = False


class TuningHistory(FrozenModel):
    """The passes that produced a tuned run. `left_out` lists those whose result the compiler cannot apply."""

    start_db: float
    steps: list[PassResult]
    curve: list[MixedPrecisionPoint]
    left_out: list[Message]
    budget_unit: BudgetUnit = "activations"


class RunRecord(FrozenModel):
    """A recipe and its errors on the held-out samples, with the layers in descending order of error.

    `error_db` is the SQNR of all outputs together, and `explained` the sum of the layers' estimated errors divided by
    that error. `quantizers` counts the quantized activations, and `wide` those among them in a 16-bit type.
    """

    name: str
    created: str
    profile: TargetProfile
    recipe: QuantizationRecipe
    own_model: bool
    quantizers: int
    wide: int
    outputs: list[OutputErrorMetrics]
    metrics: list[TaskMetricResult]
    error_db: float
    explained: float
    weights_share: float
    layers: list[LayerErrorMetrics]
    diagnoses: list[Diagnosis] = []
    tuning: TuningHistory | None = None
    findings: list[Finding]


class ActiveRun(FrozenModel):
    """The run that compiler/ and host/ were written from, and the hash of each entry written there.

    `files` has the model, the ranges and the script. Release 0.1.0 recorded none of the fields after it.
    """

    run: str = ""
    own_model: bool = False
    files: dict[str, str] = {}
    sample_files: dict[str, str] = {}
    host_files: dict[str, str] = {}
    run_sha256: str = ""

    @property
    def has_all_hashes(self) -> bool:
        """False for a record of release 0.1.0, whose files this release may generate differently."""
        return bool(self.sample_files and self.host_files)
