"""calibwb run: from one TOML file to a verdict, skipping each step whose inputs are unchanged."""

import logging
from contextlib import chdir
from pathlib import Path
from typing import Any

import calibwb
from calibwb.approval.report import SignoffReport
from calibwb.common.atomic_io import recover_interrupted_swap
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, sort_by_severity
from calibwb.common.record import omit_timestamps
from calibwb.report.summary import load_baseline, write_summary
from calibwb.study.paths import StudyPaths
from calibwb.study.storage import Study, is_study, read_record, write_record
from calibwb.workflows import run_state
from calibwb.workflows.run_config import RunConfig, attribute_errors, check_options, read_config
from calibwb.workflows.run_inputs import FileHasher, record_opened_files
from calibwb.workflows.run_state import PipelineState, StepRecord

logger = logging.getLogger(__name__)

# The findings of a step that say where it moved the user's files.
_BACKUP_CODES = ("study-backup", "backed-up")


def run(
    config: str | Path = "calibwb.toml", *, baseline: str | Path | None = None, compile: bool = False
) -> SignoffReport:
    """Collect, tune, compile if asked, and sign off, as a TOML file specifies.

    A step is skipped if its options and the contents of its files are unchanged. While the steps run, the working
    directory is that of `config`.

    Args:
        config: A TOML file with the keys model, data, out and target, and the tables [collect], [tune], [compile]
            and [policy]. Its paths are relative to it.
        baseline: A study with which review/summary.md compares the result. It may be `out`, as it is before this call.
        compile: Whether to compile even if the file has no [compile] table.

    Returns:
        The record of `signoff`.

    Raises:
        InputError: The file or `baseline` is invalid, `out` holds another study's runs, or a step fails. The steps
            that completed are kept.
    """
    path = Path(config)
    settings = read_config(path)
    if compile and settings.compile is None:
        settings = settings.replace(compile={})
    baseline_figures = load_baseline(baseline) if baseline else None
    absolute_path = path.resolve()
    with chdir(path.parent):
        pipeline = _Pipeline(settings, path, absolute_path)
        is_up_to_date = pipeline.state.signoff_key == pipeline.compute_signoff_key()
    if not is_up_to_date:
        check_options(settings, path)
    with chdir(path.parent):
        report = pipeline.load_report() if is_up_to_date else pipeline.run_steps()
        write_summary(report, Study(pipeline.paths.root).load_run(), baseline_figures)
    return report.replace(findings=sort_by_severity([*report.findings, *pipeline.backup_findings]))


class _Pipeline:
    """The steps of one `run`. Its methods need the directory of the file as the working directory."""

    def __init__(self, config: RunConfig, display_path: Path, absolute_path: Path) -> None:
        self.config = config
        self.display_path = display_path
        self.absolute_path = absolute_path
        self.paths = StudyPaths(Path(config.out))
        recover_interrupted_swap(self.paths.root)
        stored_state = run_state.load_state(self.paths)
        self.is_own_study = stored_state is not None
        self.state = (stored_state or PipelineState()).replace(executed_steps=[])
        self.hasher = FileHasher(self.state.file_hashes, [self.paths.root.resolve(), absolute_path])
        self.backup_findings: list[Finding] = []

    @property
    def collect_options(self) -> dict[str, Any]:
        options = self.config.model_dump(include={"model", "data", "target"}, exclude_none=True) | self.config.collect
        return {key: value for key, value in options.items() if key != "overwrite"}

    def compute_signoff_key(self) -> str:
        """Return a hash of every input, and of every file of the study that the report depends on."""
        paths = self.paths
        tuned_run = run_state.find_tuned_run(paths, self.state, self.hasher, self.config.tune)
        entries = [paths.runs, paths.current, paths.scored, paths.approvals, paths.compiler, paths.host]
        entries += [paths.device, paths.toolchain, *paths.report.files]
        return run_state.hash_values(
            self.compute_collect_key(self.state.collect.opened_files),
            tuned_run and tuned_run.key,
            self.config.compile is not None and self.compute_compile_key(),
            self.config.policy,
            self.absolute_path,
            self.hasher.hash_paths(entries, include_hidden=True),
        )

    def compute_collect_key(self, opened_files: list[str]) -> str:
        paths = self.paths
        outputs = self.hasher.hash_paths([paths.manifest, paths.model, paths.data, paths.layout, paths.frozen])
        return run_state.hash_values(run_state.hash_step(self.hasher, self.collect_options, opened_files), outputs)

    def compute_compile_key(self) -> str:
        files = self.hasher.hash_paths([self.paths.current, self.paths.toolchain])
        return run_state.hash_values(run_state.hash_step(self.hasher, self.config.compile or {}, []), files)

    def load_report(self) -> SignoffReport:
        logger.info("Skipping every step: no input has changed")
        self._save_state()
        return read_record(self.paths.report.json, SignoffReport)

    def run_steps(self) -> SignoffReport:
        with attribute_errors(self.display_path, "collect"):
            self._collect()
        with attribute_errors(self.display_path, "tune"):
            self._tune()
        if self.config.compile is not None:
            with attribute_errors(self.display_path, "compile"):
                self._compile()
        evidence = "simulated" if self.config.compile is None else self.state.evidence
        with attribute_errors(self.display_path, "signoff"):
            report = calibwb.signoff(self.paths.root, policy=self.absolute_path, evidence=evidence)
        self._save_state("signoff", signoff_key=self.compute_signoff_key())
        return report

    def _collect(self) -> None:
        if self.state.collect.key == self.compute_collect_key(self.state.collect.opened_files):
            logger.info("Skipping collect: its options and files are unchanged")
            return
        is_foreign = is_study(self.paths) and not self.is_own_study and any(self.paths.runs.glob("*/run.json"))
        if is_foreign and not self.config.collect.get("overwrite"):
            raise InputError(
                f"{self.paths.root} holds runs that were not made from this file. Choose another `out`, or set "
                "`overwrite=True` in [collect], which keeps its tuned runs and reports in a backup."
            )
        with record_opened_files(self.paths.root) as opened_files, omit_timestamps():
            manifest = calibwb.collect(**self.collect_options, out=self.paths.root, overwrite=True)
        self._keep_backup_findings(manifest.findings)
        self.state = PipelineState()
        record = StepRecord(key=self.compute_collect_key(opened_files), opened_files=opened_files)
        self._save_state("collect", collect=record)

    def _tune(self) -> None:
        tuned_run = run_state.find_tuned_run(self.paths, self.state, self.hasher, self.config.tune)
        if tuned_run:
            logger.info("Skipping tune: the run '%s' has these options", tuned_run.name)
        else:
            tuned_run, findings = run_state.create_tuned_run(self.paths, self.hasher, self.config.tune)
            self._keep_backup_findings(findings)
            self._save_state("tune", tuned_runs=[*self.state.tuned_runs, tuned_run])
        # The file decides which run is current, even if another is better. This also repairs compiler/ and host/.
        self._keep_backup_findings(calibwb.runs(self.paths.root, use=tuned_run.name).findings)

    def _compile(self) -> None:
        if self.state.compile_key == self.compute_compile_key():
            logger.info("Skipping compile: the current run has been compiled with these options")
            return
        result = calibwb.compile(self.paths.root, **(self.config.compile or {}))
        evidence = "simulated" if result.device is None else "toolchain"
        self._save_state("compile", compile_key=self.compute_compile_key(), evidence=evidence)

    def _keep_backup_findings(self, findings: list[Finding]) -> None:
        self.backup_findings += [finding for finding in findings if finding.code in _BACKUP_CODES]

    def _save_state(self, executed_step: str | None = None, **changes: Any) -> None:
        executed_steps = [*self.state.executed_steps, *filter(None, [executed_step])]
        self.state = self.state.replace(**changes, executed_steps=executed_steps, file_hashes=self.hasher.used)
        write_record(self.paths.pipeline, self.state)
