"""calibwb runs: list a study's runs, compare two sample by sample, or choose the current one."""

from pathlib import Path

from calibwb.analysis.run_diff import RunDiff, RunSummary, compute_run_diff, summarize_run
from calibwb.backends.artifact_checks import check_files
from calibwb.backends.artifacts import activate_run
from calibwb.backends.delivered_run import DeliveredRun
from calibwb.backends.layer_names import check_layer_names, read_layer_names, store_layer_names
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding
from calibwb.common.record import FrozenModel
from calibwb.study.storage import StoredRun, Study


class RunList(FrozenModel):
    """`findings` concern the run that `use` made current."""

    runs: list[RunSummary]
    diff: RunDiff | None = None
    findings: list[Finding] = []


def runs(
    study: str | Path,
    *,
    diff: tuple[str, str] | None = None,
    use: str | None = None,
    layer_names: str | Path | None = None,
) -> RunList:
    """List the study's runs, oldest first.

    Args:
        study: The study's directory.
        diff: The names of two runs to compare sample by sample.
        use: The run to make current. compiler/ and host/ are written from it, which also repairs them.
        layer_names: A JSON file that maps raised layers to the compiler's names, for `use` or else the current run.

    Returns:
        A summary of each run, the comparison that `diff` requests, and the findings of `use`.

    Raises:
        InputError: If a run is unknown, `use` is an experiment for another target, or `layer_names` is invalid.
    """
    opened_study = Study(study)
    findings = []
    if use or layer_names:
        with opened_study.lock_for_writing():
            findings = _select_run(opened_study.load_run(use), layer_names)
    current_name = opened_study.current.run
    summaries = [
        summarize_run(opened_study.load_run(name).record, current_name) for name in opened_study.list_run_names()
    ]
    return RunList(
        runs=summaries, diff=compute_run_diff(*map(opened_study.load_run, diff)) if diff else None, findings=findings
    )


def _select_run(run: StoredRun, layer_names_path: str | Path | None) -> list[Finding]:
    profile = run.record.profile
    if profile != run.study.manifest.profile:
        raise InputError(f"'{run.record.name}' is an experiment for {profile.name}. Collect a study for that target.")
    delivered = DeliveredRun(run)
    if layer_names_path:
        layer_names = read_layer_names(layer_names_path, profile)
        check_layer_names(layer_names, delivered.layers)
        store_layer_names(run, layer_names)
    elif _has_valid_format_1_files(delivered):
        # Writing equivalent files would change their hashes, and so invalidate an approval.
        return delivered.list_warnings()
    return [*delivered.list_warnings(), *activate_run(delivered)]


def _has_valid_format_1_files(delivered: DeliveredRun) -> bool:
    try:
        return not delivered.run.study.current.has_all_hashes and not check_files(delivered)
    except InputError:
        return False
