"""The records of drift in a model's inputs and layers."""

from typing import Literal

from calibwb.common.record import FrozenModel, Message

DriftKind = Literal["unit", "noise", "amplitude", "level", "spike", "vocabulary"]


class ChannelSummary(FrozenModel):
    """One channel's mean, standard deviation, noise level and extremes, in the units of the data."""

    level: float
    spread: float
    noise: float
    low: float
    high: float


class InputChange(FrozenModel):
    """One way in which a channel differs from the study's samples, with the evidence."""

    kind: DriftKind
    evidence: Message


class InputDrift(FrozenModel):
    """One channel of the input `name`: a series, a column or a color. `changes` is empty if it has not drifted."""

    name: str
    channel: str
    reference: ChannelSummary
    new: ChannelSummary
    changes: list[InputChange]


class LayerDrift(FrozenModel):
    """One quantized activation on new data, and as `signed_*` on the held-out samples.

    `saturated` is the fraction of its FP32 values outside `range`, and `rms_ratio` is its RMS over the held-out one.
    """

    name: str
    op: str
    range: tuple[float, float]
    saturated: float
    signed_saturated: float
    rms_ratio: float
    cumulative_db: float
    signed_cumulative_db: float
