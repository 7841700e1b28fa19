"""The record of one `compile`, and how a vendor's simulator is compared with calibwb's prediction."""

from dataclasses import dataclass

from calibwb.approval.device_comparison import (
    FLOAT_SQNR_DB,
    MARGIN_DB,
    Gap,
    LayerDivergence,
    OutputMetrics,
    OutputStage,
    is_unquantized,
    is_within_margin,
)
from calibwb.common.findings import Finding, create_finding
from calibwb.common.record import FrozenModel, Message
from calibwb.metrics.output_error import OutputErrorMetrics

BELOW_PREDICTION = "toolchain-below-prediction"
UNQUANTIZED = "toolchain-unquantized"
# A profile that describes its compiler correctly predicts the simulator within this difference.
_EXPECTED_DIFFERENCE_DB = 1


class CompileResult(FrozenModel):
    """The fields of a device comparison, with the simulator's outputs as `device`, and what was built.

    Attributes:
        agrees: Whether every output is within 3 dB of the prediction in both directions; None if no simulator ran.
        artifact: The compiled file. This path and `log` are stored relative to the study.
        artifact_files: The SHA-256 of `artifact` and of each file that is kept beside it, by file name.
        simulator: The name of the simulator that ran, or "".
        simulated_artifact: Whether the simulator ran what compile.py built, and not calibwb's Q/DQ model.
        not_run: A sentence for each step that the toolchain could not run.
        compiler_sha256: A hash of the model, ranges and script that were in compiler/.
    """

    run: str
    plan_sha256: str
    samples: int
    stage: OutputStage = "device"
    agrees: bool | None = None
    gap: Gap | None = None
    explanation: Message
    simulation: OutputMetrics
    device: OutputMetrics | None = None
    layers: list[LayerDivergence] = []
    findings: list[Finding] = []
    artifact: str = ""
    artifact_sha256: str = ""
    artifact_files: dict[str, str] = {}
    log: str = ""
    tool: str
    tool_version: str
    simulator: str = ""
    simulated_artifact: bool = False
    not_run: list[str]
    model_sha256: str
    compiler_sha256: str
    holdout_sha256: str
    scores_sha256: str = ""

    @property
    def contradicts_simulation(self) -> bool:
        """Whether the outputs are worse than predicted, or come from a model that was not quantized."""
        return any(item.severity == "error" for item in self.findings)


class ToolchainEvidence(FrozenModel):
    """The compilation that a report rests on. `directory` and `artifact` are relative to the study."""

    directory: str
    tool: str
    tool_version: str
    simulator: str
    artifact: str
    artifact_sha256: str
    not_run: list[str]


@dataclass(frozen=True)
class PredictionCheck:
    """The result of comparing a simulator's outputs with the prediction."""

    agrees: bool
    explanation: str
    findings: list[Finding]


def check_prediction(predicted: OutputMetrics, measured: OutputMetrics, simulator: str) -> PredictionCheck:
    """Return whether `measured` agrees with `predicted`, with a finding for each output that differs."""
    if is_unquantized(predicted, measured):
        message = f"The outputs of {simulator} are too close to FP32 to come from the quantized model."
        fix = "Look in the log for layers that the tool left in float."
        return PredictionCheck(False, message, [create_finding("error", UNQUANTIZED, "toolchain", message, fix)])
    pairs = list(zip(predicted.outputs, measured.outputs, strict=True))
    findings = []
    disagreements = []
    for expected, actual in sorted(pairs, key=lambda pair: _compute_difference_db(*pair)):
        difference_db = _compute_difference_db(expected, actual)
        message = _describe_difference(expected, actual, simulator)
        fix = "Sign off on the simulator's outputs with `evidence='toolchain'`."
        if not is_within_margin(expected, actual) and (difference_db < -MARGIN_DB or actual.centred_db is None):
            findings.append(create_finding("error", BELOW_PREDICTION, actual.name, message, fix))
            disagreements.append(message)
        elif abs(difference_db) > _EXPECTED_DIFFERENCE_DB:
            findings.append(create_finding("warning", "toolchain-differs", actual.name, message, fix))
            if difference_db > MARGIN_DB:
                disagreements.append(message)
    largest_pair = max(pairs, key=lambda pair: abs(_compute_difference_db(*pair)))
    explanation = disagreements[0] if disagreements else _describe_difference(*largest_pair, simulator)
    return PredictionCheck(not disagreements, explanation, findings)


def find_layer_divergence(layers: list[LayerDivergence], simulator: str) -> list[Finding]:
    """Return a finding for the first of `layers` at which the simulator is far from the prediction."""
    for layer in layers:
        if abs(min(layer.device_db, FLOAT_SQNR_DB) - min(layer.simulated_db, FLOAT_SQNR_DB)) > 2 * MARGIN_DB:
            message = (
                f"This is the first layer at which {simulator} differs from the prediction: "
                f"{layer.device_db:.1f} dB against {layer.simulated_db:.1f} dB."
            )
            fix = "Check this layer's range and fusion in the log."
            return [create_finding("warning", "toolchain-diverges", layer.name, message, fix)]
    return []


def _compute_difference_db(expected: OutputErrorMetrics, actual: OutputErrorMetrics) -> float:
    """SQNRs above `FLOAT_SQNR_DB` count as equal, because float rounding decides them."""
    if expected.centred_db is None or actual.centred_db is None:
        return 0
    return min(actual.centred_db, FLOAT_SQNR_DB) - min(expected.centred_db, FLOAT_SQNR_DB)


def _describe_difference(expected: OutputErrorMetrics, actual: OutputErrorMetrics, simulator: str) -> str:
    if expected.centred_db is None or actual.centred_db is None:
        return (
            f"In {simulator}, {actual.agreement or 0:.1%} of the values of '{actual.name}' equal FP32's, "
            f"against a predicted {expected.agreement or 0:.1%}."
        )
    direction = "below" if actual.centred_db < expected.centred_db else "above"
    return (
        f"In {simulator}, '{actual.name}' has a centred SQNR of {actual.centred_db:.1f} dB, "
        f"{abs(actual.centred_db - expected.centred_db):.1f} dB {direction} the predicted {expected.centred_db:.1f} dB."
    )
