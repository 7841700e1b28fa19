"""Check that compiler/ and host/ are complete, were written from a run, and build the model that it simulated."""

import ast
import json
import logging
import tempfile
from pathlib import Path

import numpy as np

from calibwb.backends.artifact_hashes import find_changed_entries, hash_compiled_model, list_files
from calibwb.backends.artifacts import build_partitioned_model
from calibwb.backends.compiler_files import write_build_files, write_device_model, write_sample_set
from calibwb.backends.delivered_run import DeliveredRun
from calibwb.backends.host_files import (
    EXAMPLE_FILE,
    HOST_SCRIPT,
    list_absent_stage_files,
    render_host_script,
    write_host_files,
)
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.findings import Finding, create_finding
from calibwb.common.hashing import hash_path
from calibwb.graph.io import read_model
from calibwb.study.storage import StoredRun

logger = logging.getLogger(__name__)

_CHUNK_SIZE = 2**20
_RELATIVE_TOLERANCE = 1e-4


def check_artifacts(run: StoredRun) -> list[Finding]:
    """Return the reasons why compiler/ and host/ do not give the model that `run` simulated.

    `not-deliverable` errors concern the recipe, and `compiler-changed` errors the files. A run that is not the
    current one has no files, and gets the warning `not-current`.
    """
    delivered = DeliveredRun(run)
    return [*delivered.check_delivery(), *check_files(delivered)]


def check_files(delivered: DeliveredRun) -> list[Finding]:
    """Return a finding for each entry of compiler/ and host/ that is not what the run writes."""
    run = delivered.run
    study = run.study
    current = study.current
    name = run.record.name
    fix = f"Write it from this run with `runs({str(study.path)!r}, use={name!r})`."
    if current.run != name:
        return [
            create_finding(
                "warning", "not-current", "compiler", f"compiler/ was not written from the run '{name}'.", fix
            )
        ]
    if current.run_sha256 and current.run_sha256 != hash_compiled_model(run):
        message = f"It was written from other contents of the run '{name}', as after an interrupted command."
        return [create_finding("error", "compiler-changed", "compiler", message, fix)]
    host_files = current.host_files | dict.fromkeys(list_absent_stage_files(study), "")
    recorded = {"compiler": current.files | current.sample_files, "host": host_files}
    changed = [
        f"{directory}/{entry}"
        for directory, hashes in recorded.items()
        for entry in find_changed_entries(study.path / directory, hashes)
    ]
    findings = []
    difference = "It differs from what this run writes."
    if not changed and not current.has_all_hashes:
        logger.info("current.json lacks hashes; comparing compiler/ and host/ with regenerated files")
        changed = _compare_with_regenerated(delivered)
        difference = "It was edited, or this release of calibwb writes it differently for this run."
        if f"host/{HOST_SCRIPT}" in changed and _is_missing_only_gap_filling(run):
            changed.remove(f"host/{HOST_SCRIPT}")
            message = "It does not fill gaps (NaN) in a series, so the caller must."
            findings.append(create_finding("note", "host-outdated", f"host/{HOST_SCRIPT}", message, fix))
    for path in changed:
        message = difference if (study.path / path).exists() else "It is missing."
        findings.append(create_finding("error", "compiler-changed", path, message, fix))
    return findings


def _compare_with_regenerated(delivered: DeliveredRun) -> list[str]:
    """Return the entries that differ from newly generated ones. A format-1 study recorded too few hashes."""
    study = delivered.run.study
    partitioned_model = build_partitioned_model(study, delivered.run.float_model)
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        (root / "compiler").mkdir()
        (root / "host").mkdir()
        write_sample_set(study, partitioned_model, root / "compiler")
        write_device_model(study, partitioned_model, root / "compiler")
        write_build_files(study, partitioned_model, delivered, root / "compiler")
        write_host_files(study, partitioned_model, root / "host")
        if (study.paths.host / EXAMPLE_FILE).exists():
            # It only serves infer.py's self-test, and an old study's may come from an earlier run.
            (root / "host" / EXAMPLE_FILE).unlink()
        entries = sorted(entry.relative_to(root) for entry in root.glob("*/*"))
        return [entry.as_posix() for entry in entries if not _are_entries_equivalent(root / entry, study.path / entry)]


def _is_missing_only_gap_filling(run: StoredRun) -> bool:
    expected = render_host_script(run.study, build_partitioned_model(run.study), fill_gaps=False)
    try:
        return _normalize_script(expected) == _normalize_script((run.study.paths.host / HOST_SCRIPT).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return False


def _are_entries_equivalent(expected: Path, actual: Path) -> bool:
    relative_paths = [file.relative_to(expected) for file in list_files(expected)]
    if relative_paths != [file.relative_to(actual) for file in list_files(actual)]:
        return False
    try:
        with wrap_as_input_error(f"{actual} is damaged", ""):
            return all(_are_files_equivalent(expected / path, actual / path) for path in relative_paths)
    except InputError:
        return False


def _are_files_equivalent(expected: Path, actual: Path) -> bool:
    """Compare contents, allowing for another CPU's last bits and another release's comments and identifiers."""
    if hash_path(expected) == hash_path(actual):
        return True
    match expected.suffix:
        case ".py" if expected.name == HOST_SCRIPT:
            return _normalize_script(expected.read_bytes()) == _normalize_script(actual.read_bytes())
        case ".py":
            # current.json has the hash of compile.py, so only its values can be stale.
            return _list_literals(expected.read_bytes()) == _list_literals(actual.read_bytes())
        case ".json":
            return bool(json.loads(expected.read_bytes()) == json.loads(actual.read_bytes()))
        case ".raw":
            return _are_arrays_close(np.fromfile(expected, "<f4"), np.fromfile(actual, "<f4"))
        case ".npy":
            return _are_arrays_close(np.load(expected, mmap_mode="r"), np.load(actual, mmap_mode="r"))
        case ".npz":
            with np.load(expected) as expected_arrays, np.load(actual) as actual_arrays:
                return expected_arrays.files == actual_arrays.files and all(
                    _are_arrays_close(expected_arrays[key], actual_arrays[key]) for key in expected_arrays
                )
        case ".onnx":
            return _are_models_equal(expected, actual)
    return False


def _are_models_equal(expected_path: Path, actual_path: Path) -> bool:
    expected = read_model(expected_path)
    actual = read_model(actual_path)
    structures = [
        (graph.inputs, graph.outputs, [(node.op, node.inputs, node.outputs, repr(node.attrs)) for node in graph.nodes])
        for graph in (expected, actual)
    ]
    if structures[0] != structures[1] or expected.constants.keys() != actual.constants.keys():
        return False
    return all(array.tobytes() == actual.constants[name].tobytes() for name, array in expected.constants.items())


def _are_arrays_close(expected: np.ndarray, actual: np.ndarray) -> bool:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    for start in range(0, expected.size, _CHUNK_SIZE):
        expected_chunk = expected.reshape(-1)[start : start + _CHUNK_SIZE]
        actual_chunk = actual.reshape(-1)[start : start + _CHUNK_SIZE]
        tolerance = _RELATIVE_TOLERANCE * np.abs(expected_chunk[np.isfinite(expected_chunk)]).max(initial=0)
        if not np.allclose(actual_chunk, expected_chunk, rtol=0, atol=tolerance, equal_nan=True):
            return False
    return True


def _list_literals(source: str | bytes) -> list[object]:
    """Return a script's literals, such as file names, shapes and options, without docstrings and printed text."""
    return [node.value for node in _list_script_nodes(source) if isinstance(node, ast.Constant)]


def _normalize_script(source: str | bytes) -> list[object]:
    """Return a script's node types and values, with each identifier that it binds replaced by a serial number."""
    nodes = _list_script_nodes(source)
    bound_names = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    bound_names += [node.name for node in nodes if isinstance(node, ast.FunctionDef)]
    bound_names += [node.arg for node in nodes if isinstance(node, ast.arg)]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(bound_names))}
    tokens: list[object] = []
    for node in nodes:
        values = [value for _, value in ast.iter_fields(node) if not isinstance(value, ast.AST | list)]
        if isinstance(node, ast.Name | ast.FunctionDef | ast.arg):
            values = [numbers.get(value, value) for value in values]
        tokens.append((type(node), values))
    return tokens


def _list_script_nodes(source: str | bytes) -> list[ast.AST]:
    """Return a script's syntax nodes, except docstrings and the literals in calls of print."""
    nodes = list(ast.walk(ast.parse(source)))
    ignored: set[ast.AST] = set()
    for node in nodes:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            ignored.update((node, node.value))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "print":
            ignored.update(child for child in ast.walk(node) if isinstance(child, ast.Constant))
    return [node for node in nodes if node not in ignored]
