"""The compilations of a study. Each is in toolchain/N/ and never changes, so a later one leaves approvals valid."""

import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from calibwb.approval.comparison_store import has_same_simulation, list_numbered_directories, load_verified_scores
from calibwb.approval.compilation import CompileResult, ToolchainEvidence
from calibwb.backends.artifact_hashes import hash_compiled_model
from calibwb.common.atomic_io import write_directory_atomically
from calibwb.common.errors import InputError
from calibwb.common.hashing import hash_path, hash_text
from calibwb.metrics.accumulator import Accumulator
from calibwb.study.paths import CompilationPaths
from calibwb.study.storage import StoredRun, Study, read_record, write_record

logger = logging.getLogger(__name__)

_ADVICE = "Run `compile(STUDY)` again."


@dataclass(frozen=True)
class StoredCompilation:
    """A compilation's record and the location of its files."""

    record: CompileResult
    paths: CompilationPaths

    @classmethod
    def load(cls, directory: Path) -> "StoredCompilation":
        paths = CompilationPaths(directory)
        return cls(read_record(paths.record, CompileResult), paths)

    def load_scores(self) -> Accumulator:
        """Return the per-sample scores of the simulator's outputs."""
        return load_verified_scores(self.paths.scores, self.record.scores_sha256, _ADVICE)

    def check_artifact(self) -> None:
        """Raise InputError unless the artifact's files are as they were built."""
        for name, expected_hash in self.record.artifact_files.items():
            path = self.paths.artifacts / name
            if not path.is_file() or hash_path(path) != expected_hash:
                raise InputError(f"The artifact {path} is missing, or has changed since it was built. {_ADVICE}")

    def describe_evidence(self, study: Study) -> ToolchainEvidence:
        values = self.record.model_dump(include=set(ToolchainEvidence.model_fields))
        return ToolchainEvidence(directory=self.paths.root.relative_to(study.path).as_posix(), **values)


def hash_compiler_files(study: Study) -> str:
    """Return one hash of the model, ranges and script that the current run wrote to compiler/."""
    return hash_text(repr(sorted(study.current.files.items())))


def hash_holdout(study: Study) -> str:
    """Return a hash of the held-out samples' ids, and of the task by which they are scored."""
    return hash_text("\n".join([study.manifest.task.kind, *(entry.id for entry in study.holdout.entries)]))


def find_compilation(run: StoredRun) -> StoredCompilation | None:
    """Return the latest compilation of the model that `run` compiles to in which a simulator ran."""
    directories = list_numbered_directories(run.study.paths.toolchain)
    directories = [directory for directory in directories if CompilationPaths(directory).record.exists()]
    if not directories:
        return None
    model_hash = hash_compiled_model(run)
    holdout_hash = hash_holdout(run.study)
    for compilation in map(StoredCompilation.load, reversed(directories)):
        record = compilation.record
        if record.device is None or record.holdout_sha256 != holdout_hash:
            continue
        # A contradiction holds for every recipe that gives the same plan and weights.
        if record.model_sha256 == model_hash or (
            record.contradicts_simulation and has_same_simulation(record.plan_sha256, record.simulation, run)
        ):
            return compilation
    return None


def require_compilation(run: StoredRun, directory: str | None = None) -> StoredCompilation:
    """Return the compilation in `directory`, or else the latest, if it is intact evidence of `run`."""
    study = run.study
    name = run.directory.name
    compilation = StoredCompilation.load(study.path / directory) if directory else find_compilation(run)
    if compilation is None or compilation.record.model_sha256 != hash_compiled_model(run):
        raise InputError(
            f"{study.path} holds no outputs of a vendor's simulator for the model that the run '{name}' compiles to. "
            f"If its target has a simulator, run `compile({str(study.path)!r})` while that run is current."
        )
    if name == study.current.run and compilation.record.compiler_sha256 != hash_compiler_files(study):
        raise InputError(f"{study.paths.compiler} has been rewritten since it was compiled. {_ADVICE}")
    compilation.check_artifact()
    return compilation


def store_compilation(
    study: Study,
    record: CompileResult,
    artifacts: list[Path],
    scores: Accumulator | None,
    log_path: Path,
    scratch_directory: Path,
) -> CompileResult:
    """Copy `artifacts` into a new compilation, unless the latest is identical. Call with the write lock held."""
    directories = list_numbered_directories(study.paths.toolchain)
    number = int(directories[-1].name) + 1 if directories else 1
    paths = CompilationPaths(study.paths.toolchain / str(number))
    hashes = {path.name: hash_path(path) for path in artifacts}
    record = record.replace(artifact_sha256=hashes[artifacts[0].name], artifact_files=hashes)
    if scores is not None:
        scores_path = CompilationPaths(scratch_directory).scores
        scores.save(scores_path)
        record = record.replace(scores_sha256=hash_path(scores_path))
    if directories and (latest := _load_if_identical(directories[-1], record)):
        logger.info("Keeping %s, which has the same artifact and scores", directories[-1])
        return latest
    record = record.replace(
        artifact=(paths.artifacts / artifacts[0].name).relative_to(study.path).as_posix(),
        log=paths.log.relative_to(study.path).as_posix(),
    )
    with write_directory_atomically(paths.root) as directory:
        staged = CompilationPaths(directory)
        staged.artifacts.mkdir()
        for path in artifacts:
            shutil.copyfile(path, staged.artifacts / path.name)
        shutil.copyfile(log_path, staged.log)
        if scores is not None:
            shutil.copyfile(scores_path, staged.scores)
        write_record(staged.record, record)
    return record


def _load_if_identical(directory: Path, record: CompileResult) -> CompileResult | None:
    with suppress(InputError):
        stored = StoredCompilation.load(directory)
        stored.check_artifact()
        if record.scores_sha256:
            stored.load_scores()
        if stored.paths.log.is_file() and stored.record.replace(artifact="", log="") == record:
            return stored.record
    return None
