"""`sweep` gives each target the study that `collect` and `tune` would."""

from xml.etree import ElementTree

import pytest
from builders import ModelBuilder, collect_study, generate_normal_samples, run_cli
from pipeline_builders import read_files

import calibwb
from calibwb.common import progress
from calibwb.study.storage import Study
from calibwb.workflows.sweep_results import load_sweep


@pytest.fixture
def study(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.conv(net.Relu(net.conv(net.input((1, 8, 4, 4))))))
    return collect_study(model, generate_normal_samples(8, 4, 4, count=40))


def test_each_target_equals_its_own_study_and_the_source_is_unchanged(study):
    before = read_files(study)
    result = calibwb.sweep(study, "aries, rknn:rk3576,rngd", effort="fast")
    assert [(item.target, bool(item.error)) for item in result.targets] == [
        ("aries", False),
        ("rknn:rk3576", False),
        ("rngd", True),
    ]
    for item, settings in zip(
        result.targets, [{"target": "aries"}, {"target": "rknn", "chip": "rk3576"}], strict=False
    ):
        direct = study.parent / settings["target"]
        calibwb.collect(study.parent / "model.onnx", study.parent / "data.npz", direct, **settings)
        assert item.outputs == calibwb.tune(direct, effort="fast").outputs
        assert read_files(study / item.directory / "compiler") == read_files(direct / "compiler")
        assert Study(study / item.directory).manifest.findings == Study(direct).manifest.findings
    aries, rknn, _ = (item.profile for item in result.targets)
    assert rknn.rule_counts["measured"] and "measured" not in aries.rule_counts
    assert {name: read_files(study)[name] for name in before} == before
    assert "rknn:rk3576 (W8A8)" in "".join(ElementTree.parse(study / result.chart).getroot().itertext())
    assert load_sweep(Study(study)) == result


def test_tuned_target_is_reused_until_the_study_changes(study):
    steps = []
    first = calibwb.sweep(study, ["ort"], effort="fast")
    with progress.register_listener(lambda step, *_: steps.append(step)):
        assert calibwb.sweep(study, ["ort"], effort="fast").targets == first.targets
    assert steps and all(step.startswith("ort: ") and "Calibrating" not in step for step in steps)
    collect_study(study.parent / "model.onnx", generate_normal_samples(8, 4, 4, count=30), overwrite=True)
    assert load_sweep(Study(study)) is None
    assert calibwb.sweep(study, ["ort"], effort="fast").targets[0].outputs != first.targets[0].outputs


def test_profile_file_is_found_by_its_name_and_a_repeated_target_is_tuned_once(study, tmp_path):
    for name in ("acme", "zenith"):
        (tmp_path / f"{name}.toml").write_text('base = "ort"\n')
    calibwb.collect(
        tmp_path / "model.onnx", tmp_path / "data.npz", study, target=tmp_path / "acme.toml", overwrite=True
    )
    first = calibwb.sweep(study, ["acme", str(tmp_path / "zenith.toml"), "rknn", "rknn:rk3588"], effort="fast")
    labels = [item.target for item in first.targets]
    assert labels == ["acme", "zenith", "rknn"]
    assert calibwb.sweep(study, labels, effort="fast").targets == first.targets


def test_command_lists_cpu_fallbacks(study, tmp_path):
    (tmp_path / "acme.toml").write_text('base = "ort"\nops = "Conv"\ncpu_fallback = true\nfusions = ""\n')
    process = run_cli("sweep", study, "--targets", tmp_path / "acme.toml", "--time-limit", "1s")
    assert process.returncode == 0, process.stderr
    assert "1 (Relu)" in process.stdout


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        ("ort,rknnn", {}, "No target is called 'rknnn'"),
        ("rknn:rk1", {}, "no chip 'rk1'"),
        (" ", {}, "`targets` is empty"),
        ("rngd", {}, "No target could be tuned"),
        ("warboy,ort", {"budget": "much"}, "budget"),
        ("ort", {"effort": "huge"}, "huge"),
    ],
)
def test_invalid_request_writes_nothing(study, targets, options, message):
    with pytest.raises(calibwb.InputError, match=message):
        calibwb.sweep(study, targets, **options)
    assert not (study / "sweep").exists()
