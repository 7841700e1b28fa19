"""The record of a device comparison, and the margins within which measured outputs agree with the simulation."""

from typing import Literal

from calibwb.common.findings import Finding
from calibwb.common.record import FrozenModel, Message
from calibwb.metrics.output_error import OutputErrorMetrics, TaskMetricResult
from calibwb.metrics.sqnr import MAX_SQNR_DB

OutputStage = Literal["device", "final"]
Gap = Literal["quantization", "output-layout", "sample-order", "scale", "input-layout", "unknown"]

# Two correct INT8 implementations differ in fusions and rounding by about this much.
MARGIN_DB = 3
# Outputs above both limits have less error than quantization can leave. Rounding to float16 gives about 70 dB.
FLOAT_SQNR_DB = 55
_FLOAT_MARGIN_DB = 15
_MISMATCH_RATE_MARGIN = 0.02


class OutputMetrics(FrozenModel):
    """The simulation's or the device's outputs against FP32."""

    outputs: list[OutputErrorMetrics]
    metrics: list[TaskMetricResult]


class LayerDivergence(FrozenModel):
    """A dumped tensor's SQNR against FP32, simulated and measured."""

    name: str
    simulated_db: float
    device_db: float


class Withdrawal(FrozenModel):
    """When and why a comparison stopped counting."""

    time: str
    reason: str


class DeviceComparison(FrozenModel):
    """`stage` says whether the saved outputs were the device's own or had been through post.onnx.

    `model_sha256` identifies the compiled model that the outputs are evidence of. It is empty in format 1.
    """

    run: str
    plan_sha256: str
    samples: int
    stage: OutputStage
    agrees: bool
    gap: Gap
    explanation: Message
    simulation: OutputMetrics
    device: OutputMetrics
    layers: list[LayerDivergence]
    findings: list[Finding]
    model_sha256: str = ""
    scores_sha256: str = ""
    withdrawal: Withdrawal | None = None


def is_unquantized(simulation: OutputMetrics, device: OutputMetrics) -> bool:
    """Return whether the device's float outputs are all too close to FP32 to come from the quantized model."""
    pairs = [
        (simulated.sqnr_db, measured.sqnr_db)
        for simulated, measured in zip(simulation.outputs, device.outputs, strict=True)
        if simulated.sqnr_db is not None and measured.sqnr_db is not None and simulated.sqnr_db < MAX_SQNR_DB
    ]
    return bool(pairs) and all(
        measured_db > max(FLOAT_SQNR_DB, simulated_db + _FLOAT_MARGIN_DB) for simulated_db, measured_db in pairs
    )


def is_within_margin(simulated: OutputErrorMetrics, device: OutputErrorMetrics) -> bool:
    """Return whether `device` is at most `MARGIN_DB` lower, or for an integer output has at most twice the errors."""
    if simulated.centred_db is not None and device.centred_db is not None:
        return device.centred_db >= simulated.centred_db - MARGIN_DB
    return 1 - (device.agreement or 0) <= 2 * (1 - (simulated.agreement or 0)) + _MISMATCH_RATE_MARGIN
