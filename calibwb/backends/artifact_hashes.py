"""Content hashes of the entries in compiler/ and host/, and of the run that they were written from."""

from collections.abc import Mapping
from pathlib import Path

from calibwb.backends.layer_names import LAYER_NAMES_FILE
from calibwb.common.hashing import hash_path, hash_text
from calibwb.study.storage import StoredRun

# File managers write these into any directory that the user opens.
_IGNORED_NAMES = (".DS_Store", "Thumbs.db", "desktop.ini")


def list_files(entry: Path) -> list[Path]:
    """Return `entry` if it is a file, or else every file below it. A compiler reads hidden samples too."""
    if not entry.is_dir():
        return [entry] if entry.exists() else []
    return sorted(file for file in entry.rglob("*") if file.is_file() and file.name not in _IGNORED_NAMES)


def hash_entry(entry: Path) -> str:
    """Return the SHA-256 of a file, or of the names and contents of a directory's files, or "" if it is missing."""
    if not entry.is_dir():
        return hash_path(entry) if entry.exists() else ""
    return hash_text(
        "".join(f"{file.relative_to(entry).as_posix()}\0{hash_path(file)}\n" for file in list_files(entry))
    )


def hash_entries(directory: Path) -> dict[str, str]:
    return {entry.name: hash_entry(entry) for entry in sorted(directory.iterdir())}


def find_changed_entries(directory: Path, hashes: Mapping[str, str]) -> list[str]:
    """Return the names in `hashes` whose entry in `directory` is missing or has another hash."""
    return [name for name, expected in hashes.items() if hash_entry(directory / name) != expected]


def hash_compiled_model(run: StoredRun) -> str:
    """Return a SHA-256 of all that decides the model that `run` compiles to: weights, ranges and script options.

    It does not depend on the run's name or time, so an identical run made again has the same hash.
    """
    study = run.study
    paths = [run.directory / name for name in ("plan.json", "adjusted.npz", "model", LAYER_NAMES_FILE)]
    paths += [study.paths.layout, study.paths.frozen, study.paths.calibration / "index.json"]
    settings = [record.model_dump_json(exclude_defaults=True) for record in (run.record.recipe, run.record.profile)]
    source = [study.manifest.model_sha256, str(study.manifest.mask_value)]
    return hash_text("\n".join([*source, *settings, *map(hash_entry, paths)]))
