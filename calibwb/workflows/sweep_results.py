"""The record of `sweep`, and the reader of a study's latest one."""

from calibwb.approval.gates.verdicts import Verdict
from calibwb.approval.policy import SignoffPolicy
from calibwb.approval.scheme import Scheme
from calibwb.common.findings import Basis, Finding
from calibwb.common.hashing import hash_path, hash_text
from calibwb.common.record import FrozenModel, Message
from calibwb.metrics.output_error import OutputErrorMetrics, TaskMetricResult
from calibwb.study.storage import Study, read_record
from calibwb.workflows.check import CpuFallbackSegment


class ProfileEvidence(FrozenModel):
    """The number of a profile's rules on each basis, and the vendor's tool behind the measured ones."""

    rule_counts: dict[Basis, int]
    measured_with: str
    # Without a list of supported operators, no CPU fallback can be found.
    lists_operators: bool = True


class TargetResult(FrozenModel):
    """One target of a sweep. If it could not be tuned, `error` says why and `verdict` is None.

    `directory` is the target's own study, relative to the swept one, and `run` the run measured in it. `cuts` are its
    CPU fallback segments, `wide` counts the 16-bit activations among `quantizers`, and `findings` are the warnings and
    errors of its sign-off.
    """

    target: str
    title: str
    chip: str
    profile: ProfileEvidence
    verdict: Verdict | None = None
    summary: Message = ""
    outputs: list[OutputErrorMetrics] = []
    metrics: list[TaskMetricResult] = []
    scheme: Scheme | None = None
    quantizers: int = 0
    wide: int = 0
    cuts: list[CpuFallbackSegment] = []
    findings: list[Finding] = []
    directory: str = ""
    run: str = ""
    error: Message = ""


class SweepResult(FrozenModel):
    """The targets in the requested order. `chart` is an SVG file, relative to the study. `policy` gave the verdicts."""

    targets: list[TargetResult]
    samples: int
    created: str
    chart: str
    source_sha256: str
    policy: SignoffPolicy | None = None


def hash_sweep_source(study: Study) -> str:
    """Return one hash of the model, samples and settings that a sweep reads."""
    paths = study.paths
    return hash_text("".join(map(hash_path, [paths.manifest, paths.model, paths.data])))


def load_sweep(study: Study) -> SweepResult | None:
    """Return the latest sweep, or None if there is none or the study has been collected again since."""
    if not study.paths.sweep_record.exists():
        return None
    result = read_record(study.paths.sweep_record, SweepResult)
    return result if result.source_sha256 == hash_sweep_source(study) else None
