"""The hashes that a report and a decision cover."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from calibwb.approval.comparison_store import find_comparison
from calibwb.approval.compilation import ToolchainEvidence
from calibwb.approval.compilation_store import find_compilation
from calibwb.approval.policy import SignoffPolicy
from calibwb.common.atomic_io import is_temp_directory
from calibwb.common.errors import InputError
from calibwb.common.hashing import hash_files, hash_path, hash_text
from calibwb.study.paths import CompilationPaths
from calibwb.study.storage import Study

Hashes = dict[str, str]
EvidenceSource = Literal["simulated", "toolchain", "device"]

# Present only for a run that is not current. Its value identifies the run.
EXPERIMENT = "experiment"
# Format 1 has none of these keys. Every later report has the first.
_FORMAT_2_KEYS = ("layout", "frozen masks", "current run", "hidden files", "stated SQNR limit")
_FORMAT_1_POLICY_FIELDS = (
    "metric",
    "max_metric_loss",
    "min_centred_db",
    "min_channel_db",
    "min_worst_samples_db",
    "worst_share",
    "max_slice_loss",
    "min_slice_samples",
    "min_samples",
    "allow_errors",
)
_PYC_HEADER = struct.Struct("<2x2sI4xI")


def compute_hashes(
    study: Study,
    run_name: str,
    policy: SignoffPolicy,
    *,
    is_experiment: bool,
    source: EvidenceSource,
    compiled: str | None,
    toolchain: ToolchainEvidence | None,
) -> Hashes:
    """Return the hash of each part of `study` that the verdict on `run_name`, or the shipped model, depends on."""
    paths = study.paths
    parts = {
        "study": paths.manifest,
        "model": paths.model,
        "data": paths.data,
        "layout": paths.layout,
        "frozen masks": paths.frozen,
        "plan": study.get_run_directory(run_name) / "plan.json",
        "run": study.get_run_directory(run_name),
    }
    if not is_experiment:
        parts |= {"compiler": paths.compiler, "host": paths.host, "current run": paths.current}
    if toolchain:
        compilation = CompilationPaths(study.path / toolchain.directory)
        parts["toolchain record"] = compilation.record
        parts["toolchain outputs"] = compilation.scores
        parts["toolchain artifact"] = compilation.artifacts
    if source == "device":
        parts["device outputs"] = paths.device
    if compiled:
        parts["compiled file"] = Path(compiled)
    hashes = {name: hash_path(path) if path.exists() else "missing" for name, path in parts.items()}
    if is_experiment:
        hashes[EXPERIMENT] = hash_text(run_name)
    else:
        hidden_files = [*_list_unhashed_files(paths.compiler), *_list_unhashed_files(paths.host)]
        hashes["hidden files"] = hash_files(paths.root, hidden_files)
    if policy.is_default_db_stated:
        # A separate key, because format 1 hashed such a policy like one that omits the limit.
        hashes["stated SQNR limit"] = hash_text(str(policy.min_centred_db))
    hashes |= _hash_failed_comparison(study, run_name)
    if source != "device":
        hashes |= _hash_failed_compilation(study, run_name)
    return hashes | {"policy": hash_policy(policy)}


def hash_policy(policy: SignoffPolicy) -> str:
    """Return a hash that omits fields added after format 1 while they have their defaults, so approvals stay valid."""
    changed_fields = policy.model_dump(exclude_defaults=True).keys() - {"is_default_db_stated"}
    return hash_text(policy.model_dump_json(include={*_FORMAT_1_POLICY_FIELDS, *changed_fields}))


def hash_scored_plans(study: Study, plan_count: int) -> str:
    """Return the hash of the first `plan_count` entries of scored.txt. Later experiments only append to it."""
    return hash_text("\n".join(study.read_plan_hashes()[:plan_count]))


def find_changed_keys(recorded: Hashes, current: Hashes) -> list[str]:
    """Return the keys whose hashes differ. Hashes recorded in format 1 are compared on that format's keys."""
    keys = recorded.keys() | current.keys()
    if _FORMAT_2_KEYS[0] not in recorded:
        keys -= set(_FORMAT_2_KEYS)
    return sorted(key for key in keys if recorded.get(key) != current.get(key))


def _hash_failed_comparison(study: Study, run_name: str) -> Hashes:
    """A format-1 failure is left out: decisions on simulated evidence made after it did not hash it."""
    try:
        comparison = find_comparison(study.load_run(run_name))
    except InputError:
        return {"failed comparison": "unreadable"}
    if comparison is None or comparison.record.agrees or not comparison.record.model_sha256:
        return {}
    return {"failed comparison": hash_path(comparison.paths.record)}


def _hash_failed_compilation(study: Study, run_name: str) -> Hashes:
    """Hash the scores and not the artifact, so that repeating a compilation with the same result changes nothing."""
    try:
        compilation = find_compilation(study.load_run(run_name))
    except InputError:
        return {"failed toolchain comparison": "unreadable"}
    if compilation is None or not compilation.record.contradicts_simulation:
        return {}
    return {"failed toolchain comparison": compilation.record.scores_sha256}


def _list_unhashed_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield what `hash_path` omits and a tool may still read: hidden files, bytecode and linked directories' files."""
    if not directory.is_dir() or directory.resolve() in ancestors:
        return
    is_linked = bool(ancestors) and not directory.resolve().is_relative_to(ancestors[0])
    for entry in directory.iterdir():
        if is_temp_directory(entry) or entry.name == ".DS_Store" or _is_bytecode_cache(entry):
            continue
        if entry.is_dir():
            yield from _list_unhashed_files(entry, (*ancestors, directory.resolve()))
        elif entry.is_file() and (is_linked or entry.name.startswith(".") or entry.suffix == ".pyc"):
            yield entry


def _is_bytecode_cache(path: Path) -> bool:
    """Return whether `path` has the PEP 552 header that importing its source file, which is hashed, would write."""
    source = path.parent.parent / f"{path.name.partition('.')[0]}.py"
    if path.parent.name != "__pycache__" or not (path.is_file() and source.is_file()):
        return False
    header = path.read_bytes()[: _PYC_HEADER.size].ljust(_PYC_HEADER.size)
    return _PYC_HEADER.unpack(header) == (b"\r\n", 0, source.stat().st_size)
