"""The path of every file and directory in a study. See docs/study-format.md."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

MANIFEST = "study.json"
RUN_ENTRIES = (
    "run.json",
    "plan.json",
    "scores.npz",
    "details.npz",
    "adjusted.npz",
    "distilled.npz",
    "model",
    "layer_names.json",
)


class _Directory(Protocol):
    @property
    def root(self) -> Path: ...


@dataclass(frozen=True)
class _Entry:
    """A descriptor that resolves `relative_path` against its owner's `root`."""

    relative_path: str

    def __get__(self, owner: _Directory, owner_type: type) -> Path:
        return owner.root / self.relative_path


@dataclass(frozen=True)
class ReportPaths:
    """The files of one sign-off report in the directory `root`."""

    root: Path

    html = _Entry("report.html")
    json = _Entry("report.json")
    junit = _Entry("junit.xml")
    summary = _Entry("summary.md")

    @property
    def files(self) -> list[Path]:
        """The files that hash each other. `summary` is derived from them."""
        return [self.html, self.json, self.junit]


@dataclass(frozen=True)
class ComparisonPaths:
    """The files of one device comparison in the directory `root`."""

    root: Path

    record = _Entry("comparison.json")
    scores = _Entry("scores.npz")


@dataclass(frozen=True)
class CompilationPaths:
    """The files of one successful `compile` in the directory `root`."""

    root: Path

    record = _Entry("compilation.json")
    scores = _Entry("scores.npz")
    log = _Entry("compile.log")
    artifacts = _Entry("artifact")


@dataclass(frozen=True)
class EvaluationPaths:
    """The files of one `evaluate` in the directory `root`."""

    root: Path

    record = _Entry("evaluation.json")


@dataclass(frozen=True)
class StudyPaths:
    """The paths of the study in the directory `root`, which need not exist."""

    root: Path

    manifest = _Entry(MANIFEST)
    inventory = _Entry("inventory.json")
    current = _Entry("current.json")
    scored = _Entry("scored.txt")
    approvals = _Entry("approvals.jsonl")
    layout = _Entry("layout.npz")
    frozen = _Entry("frozen.npz")
    pipeline = _Entry("pipeline.json")
    write_lock = _Entry(".lock")
    review_lock = _Entry(".review.lock")

    model = _Entry("model")
    data = _Entry("data")
    calibration = _Entry("data/calibration")
    holdout = _Entry("data/holdout")
    runs = _Entry("runs")
    cache = _Entry("cache")
    compiler = _Entry("compiler")
    host = _Entry("host")
    device = _Entry("device")
    device_history = _Entry("device/history")
    toolchain = _Entry("toolchain")
    failed_compile_log = _Entry("toolchain/failed.log")
    review = _Entry("review")
    experiment_reviews = _Entry("review/runs")
    evaluations = _Entry("evaluations")
    sweep = _Entry("sweep")
    sweep_record = _Entry("sweep/sweep.json")
    sweep_chart = _Entry("sweep/chart.svg")
    backups = _Entry("backups")
    exports = _Entry("exports")
    demo_source = _Entry("source")

    @property
    def report(self) -> ReportPaths:
        """The report of the current run."""
        return ReportPaths(self.review)

    @property
    def comparison(self) -> ComparisonPaths:
        """The latest device comparison."""
        return ComparisonPaths(self.device)

    @property
    def reserved(self) -> list[Path]:
        """The entries that calibwb maintains, and in which no export may be written."""
        records = [self.manifest, self.inventory, self.current, self.scored, self.approvals, self.layout, self.frozen]
        directories = [self.model, self.data, self.runs, self.cache, self.compiler, self.host, self.device, self.review]
        records += [self.pipeline, self.report.summary, self.sweep_record, self.sweep_chart]
        return [*records, self.write_lock, self.review_lock, *directories, self.toolchain, self.evaluations]

    def get_experiment_report(self, run_name: str) -> ReportPaths:
        """Return the report paths of a run that is not the current one."""
        return ReportPaths(self.experiment_reviews / run_name)
