"""STUDY/pipeline.json: the inputs of each step that has completed, by which an unchanged step is skipped."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

import calibwb
from calibwb.approval.hashes import EvidenceSource
from calibwb.common.findings import Finding
from calibwb.common.hashing import hash_text
from calibwb.common.record import FrozenModel, omit_timestamps
from calibwb.study.paths import StudyPaths
from calibwb.study.storage import Study
from calibwb.workflows.run_inputs import FileHasher, list_named_paths, record_opened_files

logger = logging.getLogger(__name__)

_NAME_HASH_LENGTH = 6
_MAX_NAME_PREFIX_LENGTH = 48


class StepRecord(FrozenModel):
    """`key` hashes the step's options and the files that it read, among them the indirect `opened_files`."""

    key: str = ""
    opened_files: list[str] = []


class TunedRun(StepRecord):
    name: str


class PipelineState(FrozenModel):
    """`executed_steps` are those that the latest `run` did not skip. `file_hashes` is the cache of `FileHasher`."""

    collect: StepRecord = StepRecord()
    tuned_runs: list[TunedRun] = []
    compile_key: str = ""
    evidence: EvidenceSource = "simulated"
    signoff_key: str = ""
    executed_steps: list[str] = []
    file_hashes: dict[str, tuple[str, str]] = {}


def load_state(paths: StudyPaths) -> PipelineState | None:
    """Return None if `run` did not create the study. A damaged state is empty, so that every step runs again."""
    if not paths.pipeline.is_file():
        return None
    try:
        return PipelineState.model_validate_json(paths.pipeline.read_bytes())
    except ValidationError:
        logger.info("%s is damaged, so no step is skipped", paths.pipeline)
        return PipelineState()


def hash_values(*values: Any) -> str:
    return hash_text(json.dumps([calibwb.__version__, *values], sort_keys=True, default=str))


def hash_step(hasher: FileHasher, options: Mapping[str, Any], opened_files: list[str]) -> str:
    """Return the key of a step with `options`, from the files as they are now."""
    return hash_values(options, hasher.hash_paths([*list_named_paths(options.values()), *map(Path, opened_files)]))


def find_tuned_run(
    paths: StudyPaths, state: PipelineState, hasher: FileHasher, options: Mapping[str, Any]
) -> TunedRun | None:
    """Return the stored run that `tune` made with `options` and the same files."""
    stored_runs = (run for run in state.tuned_runs if (paths.runs / run.name / "run.json").exists())
    return next((run for run in stored_runs if run.key == hash_step(hasher, options, run.opened_files)), None)


def create_tuned_run(
    paths: StudyPaths, hasher: FileHasher, options: Mapping[str, Any]
) -> tuple[TunedRun, list[Finding]]:
    """Tune with `options`. The run's name depends on them and not on earlier runs, since the report hashes it."""
    study = Study(paths.root)
    name = options.get("name") or "tuned"
    if study.get_run_directory(name).exists() if "name" in options else options:
        name = f"{name[:_MAX_NAME_PREFIX_LENGTH]}-{hash_step(hasher, options, [])[:_NAME_HASH_LENGTH]}"
    with record_opened_files(paths.root) as opened_files, omit_timestamps():
        record = calibwb.tune(paths.root, **{**options, "name": study.find_unused_run_name(name)})
    run = TunedRun(name=record.name, key=hash_step(hasher, options, opened_files), opened_files=opened_files)
    return run, [finding for finding in record.findings if finding.code == "backed-up"]
