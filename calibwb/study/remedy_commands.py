"""Point the stored remedy commands of a run at the study's present path."""

import shlex
from pathlib import Path

from calibwb.study.schema import RunRecord

# Stored in place of the path, so that equal runs have equal files. Release 0.1.0 stored the path itself.
STUDY_PLACEHOLDER = "STUDY"


def _get_split_study_path(study_path: Path) -> str:
    """Return the directory beside the study in which a remedy collects it again with a host split."""
    named_path = study_path.resolve() if study_path.name in ("", "..") else study_path
    return f"{named_path}-split"


def relocate_remedies(record: RunRecord, study_path: Path) -> RunRecord:
    """Return `record` with `study_path` in its remedies."""
    diagnoses = [item.replace(remedy=_relocate_command(item.remedy, study_path)) for item in record.diagnoses]
    return record.replace(diagnoses=diagnoses)


def _relocate_command(command: str, study_path: Path) -> str:
    match shlex.split(command):
        case ["calibwb", "analyze", _, *options]:
            return shlex.join(["calibwb", "analyze", str(study_path), *options])
        case ["calibwb", "collect", *options, "--out", _]:
            return shlex.join(["calibwb", "collect", *options, "--out", _get_split_study_path(study_path)])
    return command
