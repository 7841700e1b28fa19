"""The device comparisons of a study. The latest is in device/, and every earlier one in device/history/N/."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from calibwb.approval.device_comparison import DeviceComparison, OutputMetrics
from calibwb.backends.artifact_hashes import hash_compiled_model
from calibwb.common.atomic_io import create_sibling_temp_directory, link_or_copy, write_directory_atomically
from calibwb.common.errors import InputError
from calibwb.common.hashing import hash_path
from calibwb.metrics.accumulator import Accumulator
from calibwb.study.paths import ComparisonPaths
from calibwb.study.storage import StoredRun, Study, read_record, write_record


@dataclass(frozen=True)
class StoredComparison:
    """A comparison's record and the location of its files."""

    record: DeviceComparison
    paths: ComparisonPaths

    def load_scores(self) -> Accumulator:
        """Return the per-sample scores of the device outputs."""
        return load_verified_scores(self.paths.scores, self.record.scores_sha256, "Run `compare(STUDY)` again.")


def load_verified_scores(path: Path, expected_hash: str, advice: str) -> Accumulator:
    """Return the scores at `path`. A format-1 record has an empty `expected_hash`."""
    if not path.is_file() or (expected_hash and hash_path(path) != expected_hash):
        raise InputError(f"{path} is damaged or missing. {advice}")
    return Accumulator.load(path)


def find_comparison(run: StoredRun) -> StoredComparison | None:
    """Return the latest comparison of the model that `run` compiles to, whichever run it was made with."""
    locations = [*_list_history(run.study), run.study.paths.comparison]
    locations = [paths for paths in locations if paths.record.exists()]
    model_hash = hash_compiled_model(run) if locations else ""
    for paths in reversed(locations):
        record = read_record(paths.record, DeviceComparison)
        # A format-1 record has no model hash. A failure contradicts the simulation under any spelling of its recipe.
        matches_by_simulation = not record.model_sha256 or not record.agrees
        if record.model_sha256 == model_hash or (
            matches_by_simulation and has_same_simulation(record.plan_sha256, record.simulation, run)
        ):
            return StoredComparison(record, paths)
    return None


def check_comparison_destination(study: Study) -> None:
    """Raise InputError if storing a comparison would replace a file that calibwb did not write."""
    paths = study.paths.comparison
    if paths.record.exists():
        read_record(paths.record, DeviceComparison)
    elif paths.scores.exists():
        raise InputError(f"calibwb stores its own scores in {paths.scores}, and did not write that file. Rename it.")


def store_comparison(study: Study, record: DeviceComparison, scores: Accumulator | None) -> DeviceComparison:
    """Make `record` the latest comparison, and archive the previous one. Call with the study's write lock held."""
    paths = study.paths.comparison
    if paths.record.exists():
        number = max((int(earlier.root.name) for earlier in _list_history(study)), default=0) + 1
        with write_directory_atomically(study.paths.device_history / str(number)) as directory:
            for file in filter(lambda file: file.exists(), (paths.record, paths.scores)):
                link_or_copy(file, directory / file.name)
    with create_sibling_temp_directory(paths.record) as scratch_directory:
        staged = ComparisonPaths(scratch_directory)
        if scores is not None:
            scores.save(staged.scores)
            record = record.replace(scores_sha256=hash_path(staged.scores))
        # The record goes first: after a kill, a failure counts, and `load_scores` rejects the earlier scores.
        write_record(paths.record, record)
        if scores is not None:
            shutil.move(staged.scores, paths.scores)
    return record


def list_numbered_directories(directory: Path) -> list[Path]:
    """Return the entries of `directory` whose name is a number, in ascending order."""
    entries = [entry for entry in directory.glob("*") if entry.name.isdecimal()]
    return sorted(entries, key=lambda entry: int(entry.name))


def has_same_simulation(plan_hash: str, simulation: OutputMetrics, run: StoredRun) -> bool:
    """`plan_hash` does not cover the weights, but other weights give other errors than those in `simulation`."""
    return plan_hash == hash_path(run.directory / "plan.json") and all(
        compared.agreement == output.agreement
        and math.isclose(compared.sqnr_db or 0, output.sqnr_db or 0, abs_tol=1e-3)
        for compared, output in zip(simulation.outputs, run.record.outputs, strict=False)
    )


def _list_history(study: Study) -> list[ComparisonPaths]:
    return list(map(ComparisonPaths, list_numbered_directories(study.paths.device_history)))
