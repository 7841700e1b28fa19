"""The chip option: its profile data, and the scripts that it changes."""

import pytest
from builders import IMAGE, collect_study, generate_normal_samples, save_two_conv_model
from test_layout import run_with_mock_vendors

import calibwb
from calibwb.backends.artifact_checks import check_artifacts
from calibwb.backends.base import Build
from calibwb.profiles.loader import load_profile
from calibwb.profiles.schema import list_profile_names
from calibwb.study.storage import Study


def create_study(directory, target, chip=None):
    samples = generate_normal_samples(*IMAGE, count=12)
    return collect_study(save_two_conv_model(directory), samples, target=target, chip=chip, task="none")


@pytest.mark.parametrize("target", list_profile_names())
def test_every_chip_has_a_valid_profile(target):
    chips = load_profile(target).chips
    assert [load_profile(target, chip.upper()).chip for chip in chips] == chips


@pytest.mark.parametrize(
    ("target", "chip", "message"),
    [("rknn", "rk3399", "no chip 'rk3399'.*rk3588, rk3576.*rv1106"), ("ort", "rk3588", "no choice of chips")],
)
def test_unknown_chip_is_refused_with_the_choices(tmp_path, target, chip, message):
    with pytest.raises(calibwb.InputError, match=message):
        create_study(tmp_path, target, chip)
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize(("target", "expected"), [("rknn", "rk3588"), ("hailo", "hailo8"), ("aries", "aries-rb")])
def test_format_1_profile_keeps_the_chip_of_its_script(target, expected):
    stored_profile = load_profile(target).replace(chip="", chips=[])
    assert Build(None, stored_profile, None, None, []).chip == expected


def test_custom_profile_overrides_its_base_and_the_chip_of_its_base(tmp_path):
    path = tmp_path / "board.toml"
    path.write_text('base = "rknn"\nchip = "rv1106"\n[chips.rv1103]\nwide_type = "float16"\n')
    assert load_profile(path).wide_type is None
    assert load_profile(path, "rv1103").wide_type == "float16"
    assert load_profile(path, "rv1103").get_basis("wide_type") == "inferred"
    path.write_text('chips = ["a"]\n')
    with pytest.raises(calibwb.InputError, match="one table for each chip"):
        load_profile(path)


def test_chip_without_float16_is_deliverable_and_refuses_a_budget(tmp_path):
    study = create_study(tmp_path, "rknn", "rv1106")
    calibwb.analyze(study)
    assert not check_artifacts(Study(study).load_run())
    assert "PLATFORM = 'rv1106'" in (study / "compiler" / "compile.py").read_text()
    with pytest.raises(calibwb.InputError, match="no 16-bit type"):
        calibwb.tune(study, budget="20%")


def test_hailo_script_requests_the_chip(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = create_study(tmp_path, "hailo", "hailo10h")
    calls = run_with_mock_vendors(study / "compiler" / "compile.py", monkeypatch)
    assert calls["hailo_sdk_client"].ClientRunner.call_args.kwargs == {"hw_arch": "hailo10h"}


@pytest.mark.parametrize(("chip", "inference_scheme"), [("aries-rb", None), ("regulus-rb", "single")])
def test_mobilint_script_requests_the_chip_and_no_bias_correction(tmp_path, monkeypatch, chip, inference_scheme):
    monkeypatch.chdir(tmp_path)
    study = create_study(tmp_path, "aries", chip)
    calls = run_with_mock_vendors(study / "compiler" / "compile.py", monkeypatch)
    options = calls["qbcompiler"].mxq_compile_V2.call_args.kwargs
    assert options["target_device"] == chip
    assert options.get("inference_scheme") == inference_scheme
    assert options["bias_correction"] is False


@pytest.mark.parametrize(("chip", "expected"), [("rv1106", []), ("rv1106b", ["not-deliverable"])])
def test_float_layer_needs_a_chip_with_a_wide_type(tmp_path, chip, expected):
    study = create_study(tmp_path, "rknn", chip)
    calibwb.analyze(study, overrides=["first=float"])
    assert [finding.code for finding in check_artifacts(Study(study).load_run())] == expected
