"""Create a study directory, or replace one without losing approvals, results or files that calibwb did not write."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import xxhash

from calibwb.common.atomic_io import (
    create_sibling_temp_directory,
    ensure_empty_directory,
    is_temp_directory,
    link_or_copy,
    recover_interrupted_swap,
    swap_directory,
)
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding
from calibwb.common.hashing import hash_path
from calibwb.study.paths import StudyPaths
from calibwb.study.schema import ActiveRun
from calibwb.study.storage import WRITE_LOCK_TIMEOUT_SECONDS, acquire_lock, is_study, read_record

logger = logging.getLogger(__name__)

_CACHE_FILE = re.compile(r"[a-z]+-[0-9a-f]{16}\.(npz|json)")
_RUN_FILES = ("run.json", "plan.json", "scores.npz", "details.npz")


@dataclass
class Replacement:
    """Write the new study in `directory`. After it is published, `findings` names the backup, if one was made."""

    directory: Path
    findings: list[Finding] = field(default_factory=list)


def check_study_destination(out: Path, overwrite: bool) -> None:
    """Raise InputError unless `out` is absent, is empty, or is a calibwb study and `overwrite` is set."""
    recover_interrupted_swap(out)
    if not is_study(StudyPaths(out)):
        ensure_empty_directory(out)
    elif not overwrite:
        raise InputError(f"{out} already holds a study. Choose another `out`, or set `overwrite=True` to replace it.")


@contextmanager
def replace_study(out: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> Iterator[Replacement]:
    """Publish a new study at `out` atomically. `inputs` are the paths that the caller reads.

    The approval log and the user's files keep their paths. If the old study holds anything else that `collect` and
    `analyze` cannot reproduce, such as a tuned run, a report or a compiled model, all of it is kept in a backup.
    """
    check_study_destination(out, overwrite)
    paths = StudyPaths(out.resolve())
    for path in inputs:
        locations = (path.resolve(), path.parent.resolve() / path.name)
        if path.exists() and any(_is_replaced(paths, location) or location == paths.root for location in locations):
            raise InputError(
                f"{path} lies inside the part of {out} that would be replaced. Move it, or choose another `out`."
            )
    lock = acquire_lock(paths.write_lock, timeout=WRITE_LOCK_TIMEOUT_SECONDS) if is_study(paths) else nullcontext()
    with lock, create_sibling_temp_directory(paths.root) as staging:
        replacement = Replacement(staging / "new")
        replacement.directory.mkdir()
        yield replacement
        _write_inventory(StudyPaths(replacement.directory))
        # Another command may have made the same study meanwhile.
        check_study_destination(out, overwrite)
        replaced_files = _link_preserved_files(paths, replacement.directory) if paths.root.exists() else []
        backup = get_backup_path(paths.root) if any(_find_irreproducible_files(paths, replaced_files)) else None
        swap_directory(staging, paths.root, backup)
    if backup:
        logger.info("Moved the earlier study to %s", backup)
        message = f"The earlier study is kept in {backup}, with its tuned runs, reports and added or edited files."
        replacement.findings.append(
            create_finding("warning", "study-backup", "", message, "Delete it when it is not needed.")
        )


def get_backup_path(path: Path) -> Path:
    """Return the first unused sibling `NAME.backup-N` of `path`."""
    candidates = (path.with_name(f"{path.name}.backup-{number}") for number in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _list_leaves(directory: Path) -> Iterator[Path]:
    """Yield the files, symbolic links and empty directories below `directory`, without following a link."""
    for entry in sorted(directory.iterdir()):
        if is_temp_directory(entry):
            continue
        if entry.is_dir() and not entry.is_symlink() and any(entry.iterdir()):
            yield from _list_leaves(entry)
        else:
            yield entry


def _is_replaced(paths: StudyPaths, path: Path) -> bool:
    """Return whether `path` describes the old model or samples, and so must not be part of the new study."""
    if not path.is_relative_to(paths.root) or path == paths.approvals:
        return False
    directories = [paths.model, paths.calibration, paths.holdout, paths.compiler, paths.host]
    directories += [paths.device_history, paths.experiment_reviews, paths.toolchain]
    if path.is_relative_to(paths.runs) and path != paths.runs:
        run_directory = paths.runs / path.relative_to(paths.runs).parts[0]
        return (run_directory / "run.json").exists()
    files = [*paths.reserved, *paths.report.files, paths.comparison.record, paths.comparison.scores]
    return path in files or _is_cache_file(paths, path) or any(map(path.is_relative_to, directories))


def _is_cache_file(paths: StudyPaths, path: Path) -> bool:
    return path.parent == paths.cache and _CACHE_FILE.fullmatch(path.name) is not None


def _link_preserved_files(paths: StudyPaths, new_root: Path) -> list[Path]:
    """Link the approval log and the user's files into `new_root`, and return the files that are not linked."""
    replaced_files = []
    for path in _list_leaves(paths.root):
        destination = new_root / path.relative_to(paths.root)
        if not _is_replaced(paths, path) and not os.path.lexists(destination):
            link_or_copy(path, destination)
        elif path.is_symlink() or not path.is_dir():
            replaced_files.append(path)
    return replaced_files


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _write_inventory(paths: StudyPaths) -> None:
    files = (path for path in _list_leaves(paths.root) if path.is_file())
    hashes = {path.relative_to(paths.root).as_posix(): _hash_file(path) for path in files}
    paths.inventory.write_text(json.dumps(hashes, indent=1), encoding="utf-8")


def _find_irreproducible_files(paths: StudyPaths, files: list[Path]) -> Iterator[Path]:
    """Yield those of `files` that are not unedited outputs of `collect` or `analyze`."""
    try:
        inventory = dict(json.loads(paths.inventory.read_bytes()))
        current = read_record(paths.current, ActiveRun)
        run_records = [path for path in files if path.parent.parent == paths.runs and path.name == "run.json"]
        tuned_records = [path for path in run_records if dict(json.loads(path.read_bytes())).get("tuning")]
    except (OSError, ValueError, TypeError, InputError):
        # Without valid records, no file is known to be unedited.
        yield from files
        return
    yield from tuned_records
    artifact_hashes = {paths.compiler / name: file_hash for name, file_hash in current.files.items()}
    artifact_hashes |= {paths.host / name: file_hash for name, file_hash in current.host_files.items()}
    state_files = [paths.inventory, paths.current, paths.scored, paths.write_lock, paths.review_lock]
    for path in files:
        if path.is_symlink() or not path.is_file():
            yield path
            continue
        is_run_file = path.parent.parent == paths.runs and path.name in _RUN_FILES
        if is_run_file or path in state_files or _is_cache_file(paths, path):
            continue
        is_collected = inventory.get(path.relative_to(paths.root).as_posix()) == _hash_file(path)
        if not is_collected and hash_path(path) != artifact_hashes.get(path):
            yield path
