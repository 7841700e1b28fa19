"""calibwb demo: the complete workflow on a built-in forecaster, with no download."""

import shutil
from pathlib import Path

from calibwb.approval.report import SignoffReport
from calibwb.common.atomic_io import create_sibling_temp_directory
from calibwb.common.findings import Finding, create_finding, sort_by_severity
from calibwb.common.hashing import hash_path
from calibwb.common.record import FrozenModel
from calibwb.frontends.demo_model import CONTEXT_LENGTH, generate_synthetic_series, train_forecaster
from calibwb.study.paths import StudyPaths
from calibwb.study.replacement import check_study_destination, get_backup_path
from calibwb.study.schema import RunRecord, StudyManifest
from calibwb.study.storage import Study, is_study, write_record
from calibwb.workflows.analyze import analyze
from calibwb.workflows.collect import collect
from calibwb.workflows.import_model import import_model
from calibwb.workflows.signoff import signoff
from calibwb.workflows.tune import tune


class DemoResult(FrozenModel):
    """The study's path, and the result of each step."""

    study: str
    collection: StudyManifest
    analysis: RunRecord
    tuned: RunRecord
    review: SignoffReport


def demo(out: str | Path = "demo-study", *, overwrite: bool = False) -> DemoResult:
    """Train a small forecaster on a synthetic series, then import, collect, analyze, tune and sign off.

    Args:
        out: The directory of the new study. Its source/ directory keeps the model and the series.
        overwrite: Whether to replace a study at `out`.

    Returns:
        The results of `collect`, `analyze`, `tune` and `signoff`.

    Raises:
        InputError: If `out` is neither empty nor, with `overwrite`, a study, or cannot be written.
    """
    out = Path(out)
    paths = StudyPaths(out)
    check_study_destination(out, overwrite)
    with create_sibling_temp_directory(out) as staging:
        source = staging / "source"
        series = generate_synthetic_series()
        import_model(train_forecaster(series), source / "model.onnx", shape={"past_values": (1, CONTEXT_LENGTH, 1)})
        series.to_csv(source / "synthetic.csv", index=False)
        collection = collect(source / "model.onnx", source / "synthetic.csv", out, overwrite=overwrite)
        backups = [item for file in sorted(source.glob("[!.]*")) for item in _move_source_file(file, paths.demo_source)]
    locations = {"model": str(paths.demo_source / "model.onnx"), "data": str(paths.demo_source / "synthetic.csv")}
    write_record(paths.manifest, Study(out).manifest.replace(**locations))
    collection = collection.replace(findings=sort_by_severity([*collection.findings, *backups]), **locations)
    return DemoResult(
        study=str(out), collection=collection, analysis=analyze(out), tuned=tune(out), review=signoff(out)
    )


def is_demo_study(path: Path) -> bool:
    """Return whether `demo` created the study at `path`, whether or not it finished."""
    paths = StudyPaths(path)
    return is_study(paths) and (paths.demo_source / "synthetic.csv").is_file()


def resume_demo(out: Path) -> None:
    """Run `demo`, or only those steps that an interrupted `demo` at `out` did not complete."""
    if not is_demo_study(out):
        demo(out)
        return
    study = Study(out)
    if not study.list_run_names():
        analyze(out)
    if not any(study.load_run(name).record.tuning for name in study.list_run_names()):
        tune(out)
    if not study.paths.report.json.exists():
        signoff(out)


def _move_source_file(file: Path, directory: Path) -> list[Finding]:
    """Move `file` into `directory`. A different file of that name is renamed to a backup, which a finding names."""
    directory.mkdir(exist_ok=True)
    destination = directory / file.name
    findings = []
    if destination.exists() and hash_path(destination) != hash_path(file):
        message = f"The earlier {destination} is kept as {destination.rename(get_backup_path(destination))}."
        findings.append(create_finding("warning", "study-backup", "", message, "Delete it when it is not needed."))
    shutil.move(file, destination)
    return findings
