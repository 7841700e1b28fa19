"""A study on disk. It holds no absolute path to itself, so it can be moved."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock, Timeout

from calibwb.common.atomic_io import (
    recover_interrupted_swap,
    remove_stale_temp_directories,
    write_directory_atomically,
    write_text_atomically,
)
from calibwb.common.errors import InputError, make_unknown_name_error, wrap_as_input_error
from calibwb.common.hashing import hash_path
from calibwb.common.record import FrozenModel
from calibwb.graph.io import load_graph
from calibwb.graph.ir import Arrays, Graph
from calibwb.layout.inference import InputPermutation
from calibwb.metrics.accumulator import Accumulator
from calibwb.quantization.plan import QuantizationPlan
from calibwb.samples.sample_store import SampleStore
from calibwb.study.migrations import migrate_record
from calibwb.study.paths import RUN_ENTRIES, StudyPaths
from calibwb.study.remedy_commands import relocate_remedies
from calibwb.study.schema import FORMAT, ActiveRun, RunRecord, StudyManifest

WRITE_LOCK_TIMEOUT_SECONDS = 1
_RESTORE_ADVICE = "Restore the study from a copy, or collect it again."

RecordType = TypeVar("RecordType", bound=FrozenModel)


class Study:
    """A lazily loaded study. Hold `lock_for_writing` while changing its files."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.paths = StudyPaths(self.path)
        recover_interrupted_swap(self.path)
        if not self.paths.manifest.is_file():
            raise InputError(f"{path} is not a study. Create one with `collect(MODEL, data=SRC, out=STUDY)`.")
        with wrap_as_input_error(f"{self.paths.manifest} is damaged", _RESTORE_ADVICE):
            self.stored_format = int(json.loads(self.paths.manifest.read_bytes())["format"])
        if self.stored_format > FORMAT:
            raise InputError(
                f"{path} has study format {self.stored_format}, and this calibwb reads up to {FORMAT}. Upgrade it."
            )
        self.manifest = self.read_migrated_record(self.paths.manifest, StudyManifest)

    def read_migrated_record(self, path: Path, record_type: type[RecordType]) -> RecordType:
        """Read one of this study's records, upgraded in memory to the current format."""
        with wrap_as_input_error(f"{path} is damaged", _RESTORE_ADVICE):
            return record_type.model_validate(migrate_record(json.loads(path.read_bytes()), self.stored_format))

    @cached_property
    def graph(self) -> Graph:
        """The reference model, which never changes."""
        return load_graph(self.paths.model)

    @cached_property
    def calibration(self) -> SampleStore:
        return SampleStore(self.paths.calibration)

    @cached_property
    def holdout(self) -> SampleStore:
        return SampleStore(self.paths.holdout)

    @cached_property
    def layouts(self) -> list[InputPermutation]:
        orders = read_arrays(self.paths.layout)
        return [InputPermutation(item.name, item.model_shape, orders[item.name]) for item in self.manifest.inputs]

    @cached_property
    def frozen(self) -> Arrays:
        """Masks that are the same in every sample, and so are constants of compiler/model.onnx."""
        return read_arrays(self.paths.frozen)

    @property
    def current(self) -> ActiveRun:
        return read_record(self.paths.current, ActiveRun)

    def list_run_names(self) -> list[str]:
        """Return the names of the runs, oldest first."""
        records = [file for file in self.paths.runs.glob("*/run.json") if file.parent.name[0] != "."]
        return [file.parent.name for file in sorted(records, key=lambda file: file.stat().st_mtime_ns)]

    def load_run(self, name: str | None = None) -> "StoredRun":
        """Return the run `name`, or by default the current run."""
        name = name or self.current.run
        if not name:
            raise InputError(f"{self.path} has no current run. Run `analyze({str(self.path)!r})`.")
        recover_interrupted_swap(self.get_run_directory(name))
        if name not in self.list_run_names():
            raise make_unknown_name_error("run", name, self.list_run_names())
        return StoredRun(self, self.get_run_directory(name))

    def get_run_directory(self, name: str) -> Path:
        if not re.fullmatch(r"\w[\w .+=%-]{0,59}", name) or name[-1] in ". ":
            raise InputError(f"'{name}' cannot name a run. Use up to 60 letters, digits, spaces and - _ . + = %.")
        return self.paths.runs / name

    def find_unused_run_name(self, stem: str) -> str:
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        return next(name for name in names if not self.get_run_directory(name).exists())

    def validate_output_path(self, out: str | Path) -> Path:
        """Return `out` as a Path, unless writing there would damage this or another study, or replace a source file."""
        path = Path(out).resolve()
        studies = [StudyPaths(directory) for directory in (path, *path.parents) if is_study(StudyPaths(directory))]
        for paths in [self.paths, *studies]:
            if path == paths.root.resolve() or any(path.is_relative_to(entry.resolve()) for entry in paths.reserved):
                raise InputError(f"{out} is part of the study {paths.root}. Choose another `out`.")
        # Match by name and content, because the stored paths are relative to the working directory of `collect`.
        source_names = {Path(source).name for source in (self.manifest.data, self.manifest.eval_data) if source}
        if path.is_file() and (path.name in source_names or hash_path(path) == self.manifest.model_sha256):
            raise InputError(f"{out} is a source file of the study. Choose another `out`.")
        return Path(out)

    def read_plan_hashes(self) -> list[str]:
        """Return the hash of every plan that was scored on the held-out samples, including replaced runs' plans."""
        path = self.paths.scored
        return path.read_text(encoding="ascii", errors="replace").split() if path.exists() else []

    def record_plan_hash(self, plan_hash: str) -> None:
        """Append `plan_hash` to scored.txt unless it is already listed."""
        plan_hashes = self.read_plan_hashes()
        if plan_hash not in plan_hashes:
            write_text_atomically(self.paths.scored, "\n".join([*plan_hashes, plan_hash, ""]))

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        """Exclude other writers, and remove the temporary directories of killed ones."""
        with acquire_lock(self.paths.write_lock, timeout=WRITE_LOCK_TIMEOUT_SECONDS):
            paths = self.paths
            directories = [paths.runs, paths.cache, paths.compiler, paths.host, paths.device, paths.toolchain]
            for directory in [paths.root, *directories]:
                remove_stale_temp_directories(directory)
            yield

    def check_run_directory(self, name: str) -> Path:
        """Return the directory of the run `name`, unless writing the run would replace a file of the user's."""
        directory = self.get_run_directory(name)
        if not (directory / "run.json").exists():
            occupied = [directory] if directory.is_file() else [directory / entry for entry in RUN_ENTRIES]
            if existing := next(filter(Path.exists, occupied), None):
                raise InputError(f"{existing} exists and is not part of a run. Move it, or choose another `name`.")
        return directory

    @contextmanager
    def write_run(self, name: str) -> Iterator[Path]:
        """Yield an empty directory that replaces the run `name` on success. The user's files in it are kept."""
        with write_directory_atomically(self.check_run_directory(name), RUN_ENTRIES) as directory:
            yield directory


class StoredRun:
    """One run's files."""

    def __init__(self, study: Study, directory: Path) -> None:
        self.study = study
        self.directory = directory

    @cached_property
    def record(self) -> RunRecord:
        record = self.study.read_migrated_record(self.directory / "run.json", RunRecord)
        return relocate_remedies(record, self.study.path)

    @cached_property
    def plan(self) -> QuantizationPlan:
        with wrap_as_input_error(f"{self.directory / 'plan.json'} is damaged", "Repeat the run."):
            return QuantizationPlan.from_json((self.directory / "plan.json").read_text(encoding="utf-8"))

    @cached_property
    def graph(self) -> Graph:
        """The reference model, or the run's rewrite of it, which is equal in FP32."""
        return load_graph(self.directory / "model") if (self.directory / "model").exists() else self.study.graph

    @cached_property
    def adjusted(self) -> Arrays:
        return read_arrays(self.directory / "adjusted.npz") if self.record.own_model else {}

    @cached_property
    def distilled(self) -> Arrays:
        """The constants as distillation left them, before weight rounding and bias correction."""
        path = self.directory / "distilled.npz"
        return read_arrays(path) if path.exists() else {}

    @property
    def float_model(self) -> Graph:
        """The float model to quantize: rewritten, with its tuned weights and biases."""
        return self.graph.with_constants(self.adjusted)

    @cached_property
    def scores(self) -> Accumulator:
        """The per-sample output errors."""
        return Accumulator.load(self.directory / "scores.npz")

    @cached_property
    def _details(self) -> Any:
        return np.load(io.BytesIO((self.directory / "details.npz").read_bytes()))

    def load_layer_details(self, tensor: str) -> Accumulator:
        """Return the histograms and per-channel errors of `tensor`, without decoding those of other tensors."""
        with wrap_as_input_error(f"{self.directory / 'details.npz'} is damaged", "Repeat the run."):
            return Accumulator(
                {key: self._details[key] for key in self._details.files if key.endswith(f":{tensor}")}
            ).select_tensor(tensor)


def is_study(paths: StudyPaths) -> bool:
    """Return whether `paths.root` is a study. study.json alone is no proof, because other programs also write one."""
    markers = [paths.model / "signature.pb", paths.calibration / "index.json"]
    return paths.manifest.is_file() and any(marker.is_file() for marker in markers)


@contextmanager
def acquire_lock(path: Path, timeout: float, read_only: bool = False) -> Iterator[None]:
    """Hold a lock that the OS releases if this process dies. With `read_only`, an unwritable `path` is not locked."""
    lock = FileLock(path, timeout=timeout)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another command is changing {path.parent}. Run this one when it has finished.") from error
    except OSError as error:
        if not read_only:
            raise InputError(
                f"Cannot write in {path.parent}: {error.strerror}. Copy it to a writable directory."
            ) from error
    try:
        yield
    finally:
        lock.release()


def read_record(path: Path, record_type: type[RecordType]) -> RecordType:
    with wrap_as_input_error(f"{path} is damaged", _RESTORE_ADVICE):
        return record_type.model_validate_json(path.read_bytes())


def write_record(path: Path, record: FrozenModel) -> None:
    write_text_atomically(path, record.model_dump_json(indent=1) + "\n")


def read_arrays(path: Path) -> Arrays:
    with wrap_as_input_error(f"{path} is damaged", _RESTORE_ADVICE), np.load(path) as archive:
        return {key.removeprefix("tensor:"): archive[key] for key in archive.files}


def write_arrays(path: Path, arrays: Arrays) -> None:
    # The prefix prevents a collision between a tensor name and a parameter of np.savez.
    np.savez(path, allow_pickle=False, **{f"tensor:{name}": array for name, array in arrays.items()})
