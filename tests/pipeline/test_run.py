"""`run`: which steps it repeats, what it refuses, and its summary."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import get_finding_codes, run_cli, run_cli_json
from pipeline_builders import FEATURES, generate_rows, read_files, save_classifier

import calibwb
from calibwb.common import progress
from calibwb.study.paths import StudyPaths
from calibwb.workflows.run_state import load_state

CONFIG = """\
model = "model.onnx"
data = "rows.csv"
out = "study"
target = "ort"

[collect]
samples = 32
holdout = 128

[policy]
max_metric_loss = 5.0

[tune]
"""


def write_project(directory):
    directory.mkdir(exist_ok=True)
    save_classifier(directory)
    generate_rows(200).to_csv(directory / "rows.csv", index=False)
    (directory / "calibwb.toml").write_text(CONFIG)
    return directory / "calibwb.toml"


@pytest.fixture(scope="module")
def completed_project(tmp_path_factory):
    config = write_project(tmp_path_factory.mktemp("project"))
    return config.parent, calibwb.run(config)


@pytest.fixture
def config(completed_project, tmp_path):
    """A copy of a project that has run once, as a CI cache restores it."""
    return shutil.copytree(completed_project[0], tmp_path / "project") / "calibwb.toml"


def list_executed_steps(config):
    return load_state(StudyPaths(config.parent / "study")).executed_steps


def edit_config(config, old, new):
    config.write_text(config.read_text().replace(old, new))


def test_same_inputs_give_same_hashes_in_another_directory(completed_project, tmp_path):
    config = write_project(tmp_path / "elsewhere")
    report = calibwb.run(config)
    assert list_executed_steps(config) == ["collect", "tune", "signoff"]
    assert (report.verdict, report.hashes) == ("pass", completed_project[1].hashes)


def test_unchanged_project_repeats_nothing_and_loads_no_torch(config):
    first = run_cli_json("run", config)
    assert list_executed_steps(config) == ["signoff"]
    os.utime(config.parent / "rows.csv")
    config.write_text(f"# A comment.\n{config.read_text()}")
    code = "import calibwb, sys; print(calibwb.run().model_dump_json()); assert 'torch' not in sys.modules"
    process = subprocess.run([sys.executable, "-c", code], cwd=config.parent, capture_output=True, check=True)
    assert type(calibwb.run(config)).model_validate_json(process.stdout).created == first["created"]
    assert list_executed_steps(config) == []


def test_changed_contents_with_same_name_size_and_time_are_collected_again(config):
    before = calibwb.run(config)
    path = config.parent / "rows.csv"
    status = path.stat()
    path.write_text(path.read_text().replace("1", "2"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    report = calibwb.run(config)
    assert list_executed_steps(config) == ["collect", "tune", "signoff"]
    assert report.hashes["data"] != before.hashes["data"]


def test_indirect_inputs_are_tracked(tmp_path):
    config = write_project(tmp_path)
    (tmp_path / ".arrays").mkdir()
    for index, row in enumerate(generate_rows(40)[FEATURES].to_numpy(np.float32)):
        np.save(tmp_path / ".arrays" / f"{index}.npy", row)
    (tmp_path / "list.txt").write_text("".join(f".arrays/{index}.npy\n" for index in range(40)))
    edit_config(config, "rows.csv", "list.txt")
    calibwb.run(config)
    np.save(tmp_path / ".arrays" / "7.npy", np.ones(4, np.float32))
    calibwb.run(config)
    assert list_executed_steps(config)[0] == "collect"


def test_indirect_inputs_above_the_file_are_tracked_in_a_copy_and_below_a_hidden_directory(tmp_path):
    workspace = tmp_path / ".jenkins" / "first"
    workspace.mkdir(parents=True)
    config = write_project(workspace / "ci")
    for index, row in enumerate(generate_rows(40)[FEATURES].to_numpy(np.float32)):
        np.save(workspace / f"{index}.npy", row)
    (workspace / "list.txt").write_text("".join(f"{index}.npy\n" for index in range(40)))
    edit_config(config, "rows.csv", "../list.txt")
    calibwb.run(config)
    config = shutil.copytree(workspace, workspace.with_name("second")) / "ci" / "calibwb.toml"
    calibwb.run(config)
    assert "collect" not in list_executed_steps(config)
    np.save(config.parent.parent / "7.npy", np.ones(4, np.float32))
    calibwb.run(config)
    assert "collect" in list_executed_steps(config)


def test_changed_policy_only_signs_off_and_verify_follows_the_file(config):
    calibwb.run(config)
    edit_config(config, "max_metric_loss = 5.0", "min_centred_db = 90.0")
    assert not calibwb.verify(config.parent / "study").intact
    process = run_cli("run", cwd=config.parent)
    assert process.returncode == 1, process.stderr
    assert "collect: skipped; tune: skipped; signoff: ran" in process.stdout


def test_approval_survives_goes_stale_with_an_option_and_returns_with_it(config, tmp_path):
    study = config.parent / "study"
    calibwb.run(config)
    calibwb.decide(study, "approved", "Ann")
    assert [item.stale for item in calibwb.run(config).decisions] == [[]]
    config.write_text(CONFIG + 'overrides = ["scores=-40:40"]\n')
    changed = calibwb.run(config)
    assert list_executed_steps(config) == ["tune", "signoff"]
    assert "plan" in changed.decisions[0].stale
    fresh_config = write_project(tmp_path / "fresh")
    shutil.copy(config, fresh_config)
    assert calibwb.run(fresh_config).hashes == changed.hashes
    config.write_text(CONFIG)
    assert [item.stale for item in calibwb.run(config).decisions] == [[]]
    assert list_executed_steps(config) == ["signoff"]


def test_approved_study_is_kept_when_it_is_collected_again_and_serves_as_baseline(config):
    study = config.parent / "study"
    before = calibwb.run(config)
    calibwb.decide(study, "approved", "Ann")
    edit_config(config, "samples = 32", "samples = 16\nseed = 1")
    report = calibwb.run(config, baseline=study)
    assert "study-backup" in get_finding_codes(report)
    assert report.decisions[0].stale
    assert calibwb.verify(config.parent / "study.backup-1").intact
    summary = (study / "review" / "summary.md").read_text()
    old_db, new_db = (item.outputs[0].centred_db for item in (before, report))
    assert f"| {new_db:.1f} dB | {old_db:.1f} dB | {new_db - old_db:+.1f} dB |" in summary
    assert "other held-out samples" in summary


def test_interrupted_run_resumes(completed_project, tmp_path):
    config = write_project(tmp_path)

    def interrupt_tuning(step, *_):
        if step.startswith("Calibrating"):
            raise KeyboardInterrupt

    working_directory = Path.cwd()
    with progress.register_listener(interrupt_tuning), pytest.raises(KeyboardInterrupt):
        calibwb.run(config)
    assert Path.cwd() == working_directory
    assert calibwb.run(config).hashes == completed_project[1].hashes
    assert list_executed_steps(config) == ["tune", "signoff"]


@pytest.mark.parametrize("name", ["compiler/compile.py", "review/report.html", "data/holdout/truth.bin"])
def test_damaged_study_is_repaired(config, name):
    expected = calibwb.run(config).hashes
    (config.parent / "study" / name).write_text("damaged")
    assert calibwb.run(config).hashes == expected
    assert calibwb.verify(config.parent / "study").intact


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("samples = 32", "smaples = 32", r"\[collect\]: No key is called 'smaples'.*samples"),
        ("[tune]", "[tune]\nbudgte = 0.1", r"\[tune\]: No key is called 'budgte'.*budget"),
        ("[tune]", "[tune]\nany_ranges = 'no'", r'any_ranges = "no" is invalid'),
        ("[tune]", "[tuning]", "No key is called 'tuning'"),
        ("max_metric_loss", "max_metric_los", "max_metric_loss"),
        ("target =", "seed = 3\ntarget =", r"'seed' belongs in the table \[collect\]"),
        ('out = "study"', "", "'out'"),
        ("rows.csv", "absent.csv", "collect: The path absent.csv does not exist"),
        ("samples = 32", "labels = 'absent'", r"collect: .*absent"),
        ("[collect]", "[collect", "Cannot read"),
        ('"study"', r'"stu\u0000dy"', "null character"),
        ("rows.csv", "~/absent.csv", "The path /.*absent.csv does not exist"),
    ],
)
def test_invalid_file_changes_nothing(config, old, new, message):
    before = read_files(config.parent / "study")
    edit_config(config, old, new)
    with pytest.raises(calibwb.InputError, match=message):
        calibwb.run(config)
    assert read_files(config.parent / "study") == before


def test_study_of_other_commands_is_replaced_only_on_request(config):
    (config.parent / "study" / "pipeline.json").unlink()
    with pytest.raises(calibwb.InputError, match="set overwrite = true in"):
        calibwb.run(config)
    edit_config(config, "[collect]", "[collect]\noverwrite = true")
    assert "study-backup" in get_finding_codes(calibwb.run(config))


def test_compile_table_signs_off_on_the_toolchain_once(config):
    config.write_text(CONFIG + "[compile]\n")
    assert calibwb.run(config).evidence == "toolchain"
    assert list_executed_steps(config) == ["compile", "signoff"]
    edit_config(config, "5.0", "6.0")
    assert calibwb.run(config).evidence == "toolchain"
    assert list_executed_steps(config) == ["signoff"]


def test_summary_keeps_text_as_text_and_an_edited_file(config):
    study = config.parent / "study"
    baseline = shutil.copytree(study, config.parent / "<b>old|[x](y)")
    (study / "review" / "summary.md").write_text("My notes.")
    report = calibwb.signoff(study, baseline=baseline)
    summary = (study / "review" / "summary.md").read_text()
    assert summary.startswith(f"## calibwb: {report.verdict.upper()}\n")
    assert "| top-1 accuracy | 100.0% | 100.0% | 100.0% | none |" in summary
    assert "% of the error: " in summary
    assert r"\<b\>old\|\[x\](y)" in summary
    calibwb.signoff(study)
    assert [path.read_text() for path in (study / "review").glob("summary.md.*")] == ["My notes."]
