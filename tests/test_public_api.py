"""What release 0.1.0 made public: signatures, flags, JSON fields, exit codes and stored bytes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from builders import run_cli
from interface_snapshot import describe_interface
from locations import STORED_DIRECTORY

import calibwb


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def approved_study(tmp_path):
    """A copy of a study that release 0.1.0 collected, tuned, passed and approved."""
    return Path(shutil.copytree(STORED_DIRECTORY / "format-1-approved", tmp_path / "study"))


def test_released_interface_is_unchanged():
    expected = json.loads((STORED_DIRECTORY / "interface-0.1.0.json").read_text())
    actual = describe_interface()
    assert expected.keys() - actual.keys() == set()
    # A required parameter may become optional.
    optional = {key: value for key, value in expected.items() if not str(value).startswith("required")}
    assert {key: actual[key] for key in optional} == optional


def test_collect_accepts_released_keywords_and_writes_released_bytes(approved_study, tmp_path, monkeypatch):
    settings = json.loads((approved_study / "study.json").read_text())["settings"]
    monkeypatch.chdir(approved_study / "source")
    calibwb.collect("model.onnx", "data.npy", tmp_path / "new", **settings)
    for name in ("data", "model"):
        assert read_files(tmp_path / "new" / name) == read_files(approved_study / name)
    for name in ("compiler/calib.npy", "layout.npz"):
        assert (tmp_path / "new" / name).read_bytes() == (approved_study / name).read_bytes()


def test_analyze_accepts_released_keywords_and_writes_released_keys(approved_study):
    stored_directory = approved_study / "runs" / "minmax"
    recipe = json.loads((stored_directory / "run.json").read_text())["recipe"]
    calibwb.analyze(approved_study, name="again", **recipe)
    new_directory = approved_study / "runs" / "again"
    expected_plan = json.loads((stored_directory / "plan.json").read_text())
    actual_plan = json.loads((new_directory / "plan.json").read_text())
    assert list(actual_plan) == list(expected_plan)
    for group in ("activations", "constants"):
        for name, expected in expected_plan[group].items():
            assert actual_plan[group][name] == expected | {"scale": pytest.approx(expected["scale"], rel=1e-5)}
    for name in ("scores.npz", "details.npz"):
        with np.load(stored_directory / name) as expected, np.load(new_directory / name) as actual:
            assert {key: actual[key].shape for key in expected} == {key: expected[key].shape for key in expected}


@pytest.mark.parametrize("name", ["format-1", "format-1-approved"])
def test_released_decision_stands(name, tmp_path):
    study = Path(shutil.copytree(STORED_DIRECTORY / name, tmp_path / "study"))
    expected_files = read_files(study)
    verification = calibwb.verify(study)
    assert verification.changes == []
    assert [decision.stale for decision in verification.decisions] == [[]]
    assert read_files(study) == expected_files


def test_released_approval_survives_new_report(approved_study):
    expected_log = (approved_study / "approvals.jsonl").read_bytes()
    report = calibwb.signoff(approved_study)
    assert report.verdict == "pass"
    assert [(decision.decision, decision.stale) for decision in report.decisions] == [("approved", [])]
    assert calibwb.verify(approved_study).intact
    assert (approved_study / "approvals.jsonl").read_bytes() == expected_log


@pytest.mark.parametrize(
    ("arguments", "expected_code"),
    [
        ("signoff .", 0),
        ("signoff . --policy strict.toml", 1),
        ("signoff . --policy missing.toml", 2),
        ("signoff . --policy many_samples.toml", 3),
        ("signoff . --verify --policy strict.toml", 1),
        ("compare . --device-outputs noise.npy", 1),
        ("audit source/model.onnx nan.npy --target ort", 1),
        ("check source/model.onnx --target rngd", 1),
    ],
)
def test_exit_code(approved_study, arguments, expected_code):
    (approved_study / "strict.toml").write_text("min_centred_db = 90.0\n")
    (approved_study / "many_samples.toml").write_text("min_samples = 5000\n")
    np.save(approved_study / "noise.npy", np.random.default_rng(1).normal(size=(104, 1, 2, 4)).astype(np.float32))
    np.save(approved_study / "nan.npy", np.full((4, 1, 2, 8), np.nan, np.float32))
    process = run_cli(*arguments.split(), "--json", cwd=approved_study)
    assert process.returncode == expected_code, process.stderr
    assert ("error" in json.loads(process.stdout)) == (expected_code == 2)
