"""compiler/ and host/ belong to the current run, and no run, export or edited file is lost."""

import runpy
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from builders import (
    IMAGE,
    TOKENS,
    ModelBuilder,
    collect_study,
    create_runner,
    generate_normal_samples,
    get_finding_codes,
    save_two_conv_model,
)
from locations import STORED_DIRECTORY
from outlier_models import save_outlier_model

import calibwb
from calibwb.backends.artifact_checks import check_artifacts
from calibwb.backends.artifact_hashes import hash_compiled_model
from calibwb.study.schema import ActiveRun
from calibwb.study.storage import Study, write_record


def create_study(directory, target="qnn"):
    study = collect_study(
        save_two_conv_model(directory), generate_normal_samples(*IMAGE, count=48), target=target, task="none"
    )
    calibwb.analyze(study)
    return study


def list_changed_paths(study):
    return [item.where for item in check_artifacts(Study(study).load_run()) if item.code == "compiler-changed"]


def drop_format_2_hashes(study):
    """Keep in current.json only what release 0.1.0 recorded."""
    current = Study(study).current
    write_record(study / "current.json", ActiveRun(run=current.run, own_model=current.own_model, files=current.files))


def read_backups(study):
    return [path.read_bytes() for path in (study / "backups").rglob("*") if path.is_file()]


@pytest.mark.parametrize("has_hashes", [True, False])
def test_every_file_is_checked_repaired_and_backed_up(tmp_path, has_hashes):
    study = create_study(tmp_path)
    (study / "compiler" / "model.dlc").write_bytes(b"compiled")
    generated = ["compile.py", "model.onnx", "encodings.json", "input_list.txt", "calib/000003.raw"]
    generated = [*(f"compiler/{name}" for name in generated), "host/infer.py", "host/layout.npz"]
    for name in [*generated, "compiler/calib/.stray.raw", "host/post.onnx"]:
        edited = f"edited {name}".encode()
        # None deletes the file.
        for content in [edited, None] if name in generated else [edited]:
            if not has_hashes:
                drop_format_2_hashes(study)
            assert not list_changed_paths(study)
            if content:
                (study / name).write_bytes(content)
            else:
                (study / name).unlink()
            assert list_changed_paths(study) == ["/".join(name.split("/")[:2])]
            calibwb.runs(study, use="minmax")
            assert not list_changed_paths(study)
            assert content is None or content in read_backups(study)
    assert (study / "compiler" / "model.dlc").read_bytes() == b"compiled"


def test_switching_runs_makes_no_backup(tmp_path):
    study = create_study(tmp_path)
    calibwb.analyze(study, method="mse")
    assert not calibwb.runs(study, use="minmax").findings
    assert not (study / "backups").exists()


@pytest.mark.parametrize("has_hashes", [True, False])
@pytest.mark.parametrize("target", ["aries", "qnn"])
def test_files_of_another_run_with_the_same_name_are_found(tmp_path, target, has_hashes):
    study = create_study(tmp_path, target)
    if not has_hashes:
        drop_format_2_hashes(study)
    stale = shutil.copytree(study, tmp_path / "stale")
    calibwb.analyze(study, name="minmax", percentile=99.0)
    shutil.copytree(study / "runs", stale / "runs", dirs_exist_ok=True)
    assert list_changed_paths(stale)
    calibwb.runs(stale, use="minmax")
    assert not list_changed_paths(stale)
    assert Study(stale).current.files == Study(study).current.files


@pytest.mark.parametrize("name", ["format-1", "format-1-approved"])
def test_released_study_has_complete_files(tmp_path, name):
    assert not check_artifacts(Study(shutil.copytree(STORED_DIRECTORY / name, tmp_path / name)).load_run())


def test_selecting_the_current_run_keeps_a_format_1_approval(tmp_path):
    study = shutil.copytree(STORED_DIRECTORY / "format-1-approved", tmp_path / "study")
    calibwb.runs(study, use="tuned")
    assert calibwb.verify(study).intact


def test_switching_runs_keeps_the_approved_format_1_files(tmp_path):
    study = shutil.copytree(STORED_DIRECTORY / "format-1-approved", tmp_path / "study")
    approved = [path.read_bytes() for path in (study / "compiler").iterdir() if path.is_file()]
    calibwb.runs(study, use="minmax")
    remaining = [path.read_bytes() for path in study.rglob("*") if path.is_file()]
    assert all(content in remaining for content in approved)


def test_model_hash_follows_content(tmp_path):
    study = create_study(tmp_path, "aries")
    calibwb.analyze(study, name="copy")
    calibwb.analyze(study, name="other", zero_point=True)
    first, copy, other = (hash_compiled_model(Study(study).load_run(name)) for name in ("minmax", "copy", "other"))
    assert first == copy != other


def test_tuned_and_approved_runs_are_not_replaced(tmp_path):
    study = shutil.copytree(STORED_DIRECTORY / "format-1-approved", tmp_path / "study")
    for command, options in [(calibwb.analyze, {}), (calibwb.analyze, {"base": "minmax"}), (calibwb.tune, {})]:
        with pytest.raises(calibwb.InputError, match="'tuned' is approved"):
            command(study, name="tuned", **options)
    (study / "approvals.jsonl").unlink()
    for base in ("minmax", "tuned"):
        with pytest.raises(calibwb.InputError, match="'tuned' holds tuned weights"):
            calibwb.analyze(study, name="tuned", base=base)
    for method in ("mse", "entropy"):
        assert calibwb.analyze(study, name="experiment", base="tuned", method=method).own_model


@pytest.mark.parametrize("target", ["aries", "ort", "rknn"])
def test_approval_stands_again_after_returning_from_a_tuned_run(tmp_path, target):
    study = collect_study(save_outlier_model(tmp_path), generate_normal_samples(*TOKENS), target=target, task="none")
    calibwb.analyze(study)
    calibwb.signoff(study)
    calibwb.decide(study, "approved", "QA", note="accepted")
    tuned = calibwb.tune(study, effort="fast")
    assert tuned.own_model
    calibwb.runs(study, use=tuned.name)
    assert not calibwb.verify(study).intact
    calibwb.runs(study, use="minmax")
    assert calibwb.verify(study).changes == []


def test_repeating_an_approved_analysis_makes_a_new_run(tmp_path):
    study = create_study(tmp_path)
    assert calibwb.analyze(study).name == "minmax"
    calibwb.signoff(study)
    calibwb.decide(study, "approved", "QA", note="accepted")
    assert calibwb.analyze(study).name == "minmax-2"


@pytest.mark.parametrize("export_format", ["qdq", "ort-overrides"])
def test_export_replaces_only_its_own_files(tmp_path, export_format):
    study = create_study(tmp_path)
    out = tmp_path / "out"
    calibwb.export(study, out, format=export_format)
    calibwb.analyze(study, method="mse")
    calibwb.export(study, out, format=export_format)
    out.write_text("edited")
    with pytest.raises(calibwb.InputError, match="`overwrite=True`"):
        calibwb.export(study, out, format=export_format)
    assert out.read_text() == "edited"
    calibwb.export(study, out, format=export_format, overwrite=True)
    assert out.read_bytes() != b"edited"


def test_device_inputs_export_keeps_the_directory_and_an_edited_script(tmp_path, monkeypatch):
    study = create_study(tmp_path)
    monkeypatch.chdir(tmp_path)
    export = partial(calibwb.export, study, ".", format="device-inputs")
    assert not export().findings
    assert Path.cwd().samefile(tmp_path)
    script = Path("run_device.py")
    script.write_text("edited")
    assert get_finding_codes(export()) == {"script-kept"}
    extra_file = Path("inputs/extra.npz")
    extra_file.write_text("extra")
    with pytest.raises(calibwb.InputError, match="`overwrite=True`"):
        export()
    assert (script.read_text(), extra_file.read_text()) == ("edited", "extra")
    export(overwrite=True)
    assert script.read_text() != "edited"
    assert len(list(Path("inputs").iterdir())) == len(Study(study).holdout)


@pytest.mark.parametrize("name", ["approvals.jsonl", "compiler/model.onnx", "host/post.onnx"])
def test_export_does_not_write_into_another_study(tmp_path, name):
    other = shutil.copytree(STORED_DIRECTORY / "format-1-approved", tmp_path / "other")
    with pytest.raises(calibwb.InputError, match=r"part of the study .*other"):
        calibwb.export(STORED_DIRECTORY / "format-1", other / name, overwrite=True)
    assert calibwb.verify(other).intact


def test_selecting_a_run_repairs_a_missing_current_record(tmp_path):
    study = create_study(tmp_path)
    expected = (study / "current.json").read_bytes()
    (study / "current.json").unlink()
    assert not calibwb.runs(study, use="minmax").findings
    assert (study / "current.json").read_bytes() == expected
    assert not list_changed_paths(study)


@pytest.mark.parametrize(
    ("original", "edited"),
    [(".ravel()[order]", ".ravel()"), ("np.argsort(", "np.sort("), ('"post.onnx", values', '"post.onnx", inputs')],
)
def test_code_edit_of_a_format_1_host_script_is_found(tmp_path, original, edited):
    study = shutil.copytree(STORED_DIRECTORY / "format-1-approved", tmp_path / "study")
    script = study / "host" / "infer.py"
    script.write_text(script.read_text().replace(original, edited))
    assert list_changed_paths(study) == ["host/infer.py"]


def test_infer_rejects_nan_where_masks_were_frozen(tmp_path):
    builder = ModelBuilder()
    missing = builder.IsNaN(builder.input((1, 16)))
    filled = builder.Where(missing, 0.0, "x")
    centred = builder.Sub(filled, builder.ReduceMean(filled, axes=[1]))
    model = builder.save(
        tmp_path, builder.Add(builder.dense(centred), builder.dense(builder.Cast(missing, to=1)), name="y")
    )
    study = collect_study(model, generate_normal_samples(1, 16), target="aries", task="none")
    predict = runpy.run_path(str(study / "host" / "infer.py"))["predict"]
    sample = generate_normal_samples(1, 16, seed=5)[0]
    assert predict({"x": sample})["y"] == pytest.approx(create_runner(model)({"x": sample})["y"], abs=1e-5)
    sample[0, 3] = np.nan
    with pytest.raises(ValueError, match=r"'x' has NaN at the flat indices \[3\]"):
        predict({"x": sample})


@pytest.mark.parametrize("normalize", ["none", "window"])
@pytest.mark.parametrize("mask_channels", [1, 2])
def test_infer_fills_gaps_as_collect_does(tmp_path, normalize, mask_channels):
    builder = ModelBuilder()
    masked = builder.Mul(builder.input((1, 32, 2)), builder.input((1, 32, mask_channels), "observed"))
    forecast = builder.dense(builder.Transpose(builder.Add(masked, "x"), perm=[0, 2, 1]), 32, 4)
    model = builder.save(tmp_path, builder.Transpose(forecast, perm=[0, 2, 1], name="y"))
    series = generate_normal_samples(2, count=600) + np.float32([5, -3])
    series[::13, 0] = np.nan
    np.savetxt(tmp_path / "series.csv", series, delimiter=",", header="a,b", comments="")
    calibwb.collect(model, tmp_path / "series.csv", tmp_path / "study", target="ort", samples=8, normalize=normalize)
    study = Study(tmp_path / "study")
    host = runpy.run_path(str(tmp_path / "study" / "host" / "infer.py"))
    start = study.calibration.entries[0].time
    inputs = dict(
        zip(host["INPUTS"], [series[None, start : start + 32], np.ones((1, 32, mask_channels), "f4")], strict=True)
    )
    received = []
    host["predict"](inputs, lambda arrays: received.extend(arrays) or host["run_in_float"](arrays))
    for actual, expected in zip(received, next(iter(study.calibration)).values(), strict=True):
        assert actual == pytest.approx(expected, abs=1e-4)
    inputs[host["INPUTS"][0]][0, :20, 1] = np.nan
    with pytest.raises(ValueError, match="Over half"):
        host["predict"](inputs)
