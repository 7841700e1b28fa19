"""Invalid input, interruptions and I/O errors give one message and exit code 2, and keep earlier results intact."""

import json
import resource
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import onnx
import pytest
from builders import (
    IMAGE,
    ModelBuilder,
    collect_study,
    generate_normal_samples,
    run_cli,
    run_cli_json,
    save_two_conv_model,
)
from filelock import FileLock
from locations import STORED_DIRECTORY
from PIL import Image

import calibwb
from calibwb.common.hashing import hash_path
from calibwb.study.storage import Study

FORMAT_1_STUDY = STORED_DIRECTORY / "format-1"


def run_refused_command(*arguments, **options):
    result = run_cli(*arguments, **options)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


@pytest.fixture
def study(tmp_path):
    path = collect_study(save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE))
    calibwb.analyze(path)
    return path


@pytest.mark.parametrize("damage", ["missing", "empty", "truncated", "text", "directory"])
def test_bad_files_are_refused_by_every_reader(study, tmp_path, damage):
    model = tmp_path / "model.onnx"
    data = tmp_path / "data.npz"
    out = tmp_path / "out"

    def write_damaged(name, content):
        path = tmp_path / "bad" / name
        path.parent.mkdir(exist_ok=True)
        if damage == "directory":
            path.mkdir()
        elif damage != "missing":
            path.write_bytes(
                {"empty": b"", "truncated": content[: len(content) // 2], "text": b"\xff not this\n"}[damage]
            )
        return path

    damaged_model = write_damaged("m.onnx", model.read_bytes())
    damaged_data = write_damaged("d.npz", data.read_bytes())
    damaged_toml = write_damaged("s.toml", b'a = "a long text"')
    calls = [
        lambda: calibwb.check(damaged_model),
        lambda: calibwb.collect(damaged_model, data, out),
        lambda: calibwb.collect(model, damaged_data, out),
        lambda: calibwb.collect(model, write_damaged("d.csv", b"a,b\n1,2\n"), out),
        lambda: calibwb.audit(model, damaged_data),
        lambda: calibwb.import_model(write_damaged("m.pt2", data.read_bytes()), tmp_path / "out.onnx"),
        lambda: calibwb.import_model(f"{write_damaged('m.py', b'def make(): return 1')}:make", tmp_path / "out.onnx"),
        lambda: calibwb.compare(study, damaged_data),
    ]
    if damage != "empty":
        calls += [
            lambda: calibwb.analyze(study, recipe=damaged_toml),
            lambda: calibwb.signoff(study, policy=damaged_toml),
            lambda: calibwb.targets(str(damaged_toml)),
        ]
    for call in calls:
        with pytest.raises(calibwb.InputError, match=r"^[^\n]*bad[^\n]*$"):
            call()
    assert not out.exists() and not list(tmp_path.rglob("*.partial"))


def test_command_line_gives_one_message(tmp_path):
    assert "m.onnx" in run_refused_command(
        "collect", tmp_path / "m.onnx", "--data", tmp_path, "--out", tmp_path / "study"
    )
    for command in ("analyze", "tune", "export", "runs", "signoff", "dashboard"):
        assert "is not a study" in run_refused_command(command, tmp_path)
    assert "is not a study" in run_cli_json("runs", tmp_path, code=2)["error"]


def test_existing_files_are_not_overwritten(study, tmp_path):
    before = hash_path(study)
    sources = (tmp_path / "model.onnx", tmp_path / "data.npz")
    for call, message in [
        (lambda: calibwb.collect(*sources, study), "`overwrite=True`"),
        (lambda: calibwb.collect(*sources, study / "runs", overwrite=True), "already exists"),
        (lambda: calibwb.collect(study / "compiler" / "model.onnx", sources[1], study, overwrite=True), "inside"),
        (lambda: calibwb.collect(*sources, study, overwrite=True, layout="7,7"), "layout"),
        (lambda: calibwb.export(study, sources[0]), "source"),
        (lambda: calibwb.export(study, study / "compiler" / "model.onnx"), "part of the study"),
        (lambda: calibwb.check(sources[0], fix=sources[0]), "replace the model"),
        (lambda: calibwb.analyze(study, name="../model"), "cannot name a run"),
    ]:
        with pytest.raises(calibwb.InputError, match=message):
            call()
    assert hash_path(study) == before


def test_non_ascii_paths_and_a_moved_study_work(tmp_path):
    directory = tmp_path / "내 모델 (1)"
    directory.mkdir()
    np.save(directory / "자료 a.npy", generate_normal_samples(*IMAGE))
    collected = run_cli_json(
        "collect", save_two_conv_model(directory), "--data", directory / "자료 a.npy", "--out", directory / "연구 1"
    )
    assert (collected["inputs"][0]["sample_shape"], collected["samples"], collected["holdout"]) == ([8, 8, 8], 32, 32)
    moved = shutil.move(directory / "연구 1", tmp_path / "옮긴 곳")
    shutil.rmtree(directory)
    assert {"name", "op", "cumulative_db", "isolated_db", "share"} <= run_cli_json("analyze", moved)["layers"][0].keys()
    assert run_cli_json("export", moved)["unfused_db"] > 20


def test_full_disk_leaves_earlier_results(study):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    before = hash_path(study / "runs"), hash_path(study / "compiler")
    assert "Cannot write" in run_refused_command("analyze", study, preexec_fn=limit_file_size)
    assert "Cannot write" in run_refused_command("export", study, preexec_fn=limit_file_size)
    assert before == (hash_path(study / "runs"), hash_path(study / "compiler")) and not list(study.rglob("*.partial"))


def test_read_only_study_can_be_read_but_not_changed(study, monkeypatch):
    def raise_read_only_error(*_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(FileLock, "acquire", raise_read_only_error)
    with pytest.raises(calibwb.InputError, match="Read-only file system"):
        calibwb.analyze(study)
    assert calibwb.runs(study).runs[0].current


def test_second_writer_is_refused(study):
    with Study(study).lock_for_writing():
        assert "Another command" in run_refused_command("runs", study, "--use", "minmax")


@pytest.mark.parametrize("rename_count", [1, 2, 3, 5])
def test_kill_between_renames_keeps_the_run(study, rename_count):
    script = f"""
import os, calibwb
completed = []
def wrap_with_kill(rename):
    def rename_and_count(*paths):
        completed.append(rename(*paths))
        if len(completed) == {rename_count}:
            os.kill(os.getpid(), 9)
    return rename_and_count
os.rename = wrap_with_kill(os.rename)
os.replace = wrap_with_kill(os.replace)
calibwb.analyze({str(study)!r})
"""
    before = Study(study).load_run().record.outputs
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    assert Study(study).load_run().record.outputs == before
    assert calibwb.analyze(study).outputs == before and not list(study.rglob("*.partial"))


def test_native_crash_names_its_step(tmp_path):
    (tmp_path / "crash.py").write_text("import ctypes\ndef read(item):\n    print('noise')\n    ctypes.string_at(0)\n")
    np.save(tmp_path / "a.npy", generate_normal_samples(*IMAGE))
    result = run_cli(
        "collect",
        save_two_conv_model(tmp_path),
        "--data",
        tmp_path / "a.npy",
        "--out",
        tmp_path / "study",
        "--transform",
        f"{tmp_path}/crash.py:read",
        "--json",
    )
    assert result.returncode == 2 and "crashed during 'Reading the data'" in json.loads(result.stdout)["error"]
    assert not (tmp_path / "study").exists()


def test_sigint_exits_without_traceback(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import pathlib, time\ndef read(item):\n    pathlib.Path('started').touch()\n    time.sleep(60)\n"
    )
    np.save(tmp_path / "a.npy", generate_normal_samples(*IMAGE))
    command = [
        sys.executable,
        "-m",
        "calibwb",
        "collect",
        save_two_conv_model(tmp_path),
        "--data",
        "a.npy",
        "--out",
        "study",
        "--transform",
        "slow.py:read",
    ]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not (tmp_path / "started").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130 and process.stderr.read().startswith("Stopped.")
    assert not list(tmp_path.glob("*study*"))


def test_every_damaged_part_of_a_study_is_named(study):
    files = [
        file
        for file in study.rglob("*")
        if file.is_file()
        and file.stat().st_size
        and file.relative_to(study).parts[0] not in ("compiler", "host", "scored.txt", "inventory.json")
    ]
    for file in files:
        original = file.read_bytes()
        file.write_bytes(original[: len(original) // 3])
        with pytest.raises(calibwb.InputError, match="damaged"):
            calibwb.export(study, study.parent / "inputs", format="device-inputs")
            calibwb.export(study)
            Study(study).load_run().load_layer_details("x")
            assert Study(study).load_run().scores is not None
            calibwb.analyze(study, name="again")
        file.write_bytes(original)
        shutil.rmtree(study.parent / "inputs", ignore_errors=True)
    assert len(files) > 12


def test_newer_study_format_is_refused(study):
    (study / "study.json").write_text('{"format": 3}')
    with pytest.raises(calibwb.InputError, match=r"format 3.*Upgrade"):
        calibwb.runs(study)


def test_study_of_format_1_is_fully_readable(tmp_path):
    study = shutil.copytree(FORMAT_1_STUDY, tmp_path / "study")
    assert [run.name for run in calibwb.runs(study, diff=("minmax", "tuned")).runs if run.current] == ["tuned"]
    verification = calibwb.verify(study)
    assert verification.intact and verification.decisions[0].decision == "rejected"
    for name in ("minmax", "tuned"):
        stored = Study(study).load_run(name)
        assert calibwb.analyze(study, base=name, name="again").error_db == pytest.approx(
            stored.record.error_db, abs=0.1
        )
        assert (
            stored.load_layer_details(stored.record.layers[0].tensor).arrays
            and calibwb.export(study, run=name).unfused_db > 20
        )


@pytest.mark.parametrize("location", ["../secret.bin", "{outside}", "link.bin"])
def test_external_data_must_stay_in_the_model_directory(tmp_path, location):
    directory = tmp_path / "model"
    directory.mkdir()
    model = onnx.load(save_two_conv_model(directory))
    (tmp_path / "secret.bin").write_bytes(model.graph.initializer[0].raw_data)
    (directory / "link.bin").symlink_to(tmp_path / "secret.bin")
    onnx.external_data_helper.set_external_data(
        model.graph.initializer[0], location.format(outside=tmp_path / "secret.bin")
    )
    model.graph.initializer[0].ClearField("raw_data")
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(calibwb.InputError, match=r"keeps weights in .* cannot be read"):
        calibwb.check(directory / "model.onnx")


def test_files_that_expand_past_the_limits_are_refused_under_a_memory_cap(tmp_path):
    builder = ModelBuilder()
    model = builder.save(tmp_path, builder.Conv(builder.input((1, 1, 8, 8)), builder.weight(2, 1, 3, 3)))
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=6) as archive,
        archive.open("x.npy", "w", force_zip64=True) as member,
    ):
        for _ in range(70):
            member.write(bytes(2**24))
    Image.new("1", (12_000, 12_000)).save(tmp_path / "a.png")
    options = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))}
    assert "past the limit" in run_refused_command(
        "collect", model, "--data", tmp_path / "a.npz", "--out", tmp_path / "study", **options
    )
    assert "pixels" in run_refused_command(
        "collect", model, "--data", tmp_path / "a.png", "--preset", "raw", "--out", tmp_path / "study", **options
    )
