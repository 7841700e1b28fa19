"""What each backend declares, and whether compile.py builds the simulated model."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from builders import (
    IMAGE,
    ModelBuilder,
    collect_study,
    compute_outputs,
    compute_sqnr,
    generate_normal_samples,
    get_finding_codes,
    save_two_conv_model,
)
from test_layout import run_with_mock_vendors

import calibwb
from calibwb.backends.artifact_checks import check_artifacts
from calibwb.backends.registry import BACKENDS, get_backend
from calibwb.profiles.loader import load_profile
from calibwb.profiles.schema import ARITHMETIC_FIELDS, list_profile_names
from calibwb.quantization.recipe import LayerOverride, QuantizationRecipe
from calibwb.study.storage import Study

RECIPE_OPTIONS = [
    {"method": "mse"},
    {"method": "entropy"},
    {"method": "percentile"},
    {"percentile": 99.0},
    {"weights": "tensor"},
    {"weights": "channel"},
    {"weight_bits": 7},
    {"zero_point": True},
    {"zero_point": False},
    {"placement": "weighted"},
    {"overrides": ["second=float"]},
    {"overrides": ["second=mse"]},
    {"overrides": ["second=-1:1"]},
]


def create_study(directory, target):
    return collect_study(
        save_two_conv_model(directory), generate_normal_samples(*IMAGE, count=24), target=target, task="none"
    )


def list_errors(study):
    return [item for item in check_artifacts(Study(study).load_run()) if item.severity == "error"]


@pytest.mark.parametrize("name", BACKENDS)
def test_every_field_is_declared(name):
    backend = BACKENDS[name]
    assert backend.recipe_routes.keys() == QuantizationRecipe.model_fields.keys() - {"overrides"}
    assert backend.override_routes.keys() == LayerOverride.model_fields.keys() - {"layers"}
    assert backend.profile_fields <= ARITHMETIC_FIELDS
    assert load_profile(name).compiler == name


@pytest.mark.parametrize("name", list_profile_names())
def test_a_profile_takes_only_what_its_backend_forwards(name):
    settings = {
        "ranges": ("ranges", {"x": (0, 1)}),
        "percentile": ("method", "percentile"),
        "zero_point": ("zero_point", True),
        "channel_activations": ("activations", "channel"),
        "channel_weights": ("weights", "channel"),
    }
    profile = load_profile(name)
    for field, value in map(settings.get, profile.takes):
        assert get_backend(profile).recipe_routes[field].accepts(value)


@pytest.mark.parametrize("target", ["aries", "hailo", "litert", "qnn", "rknn", "tensorrt", "warboy"])
def test_deliverable_runs_that_differ_have_different_files(tmp_path, target):
    study = create_study(tmp_path, target)
    error_by_files = {}
    for options in [{}, *RECIPE_OPTIONS]:
        run = calibwb.analyze(study, **options)
        if not list_errors(study):
            files = json.dumps(Study(study).current.files)
            assert error_by_files.setdefault(files, run.error_db) == pytest.approx(run.error_db, abs=1e-3), options
    assert error_by_files


def test_an_unforwarded_option_fails_with_the_figure_of_what_is_built(tmp_path):
    study = create_study(tmp_path, "hailo")
    built_db = calibwb.analyze(study).outputs[0].centred_db
    assert "not-deliverable" not in get_finding_codes(calibwb.analyze(study, weights="channel"))
    assert "not-deliverable" in get_finding_codes(calibwb.analyze(study, placement="weighted"))
    for cached in (study / "cache").glob("delivered-*"):
        cached.unlink()
    review = calibwb.signoff(study)
    (finding,) = (item for item in review.findings if item.code == "not-deliverable")
    assert review.verdict == "fail"
    assert "placement=weighted" in finding.message
    assert f"centred SQNR of {built_db:.1f} dB" in finding.message


@pytest.mark.parametrize(
    ("base", "rule", "is_deliverable"),
    [
        ("hailo", "per_channel_weights = []", False),
        ("hailo", 'activation_type = "int8"', True),
        ("litert", 'float_ops = "Conv"', False),
        ("aries", "symmetric_activations = false", True),
        ("ort", "per_channel_weights = []", True),
    ],
)
def test_a_custom_profile_must_match_its_compiler(tmp_path, base, rule, is_deliverable):
    (tmp_path / "chip.toml").write_text(f'base = "{base}"\n{rule}\n')
    study = create_study(tmp_path, str(tmp_path / "chip.toml"))
    calibwb.analyze(study)
    assert [item.code for item in list_errors(study)] == ([] if is_deliverable else ["not-deliverable"])


def test_raised_layers_need_names_which_the_script_applies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = create_study(tmp_path, "aries")
    run = calibwb.analyze(study, overrides=["first=16", "second=w16"])
    assert "layer_names=FILE" in next(item.fix for item in run.findings if item.code == "not-deliverable")
    assert json.loads((study / "compiler" / "layer_names.json").read_text()) == {"first": "", "second": ""}
    names = tmp_path / "names.json"
    names.write_text('{"first": ["conv_0", "relu_0"], "second": ""}')
    calibwb.runs(study, layer_names=names)
    assert re.search("no compiler name: second", list_errors(study)[0].message)
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match=r"16-bit layers \['second'\]"):
        run_with_mock_vendors(study / "compiler" / "compile.py", patch)

    names.write_text('{"first": ["conv_0", "relu_0"], "second": "conv_1"}')
    calibwb.runs(study, use=run.name, layer_names=names)
    calibwb.analyze(study, base=run.name, percentile=99.999)
    assert not list_errors(study)
    calls = run_with_mock_vendors(study / "compiler" / "compile.py", monkeypatch)
    requested = calls["qbcompiler"].BitConfig.LayerOverrides.call_args.kwargs
    assert requested == {"activation_16bits": ["conv_0", "relu_0"], "weight_16bits": ["conv_1"]}


def test_hailo_simulates_the_16_bit_weights_that_it_requests(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = create_study(tmp_path, "hailo")
    (tmp_path / "names.json").write_text('{"second": "net/conv2"}')
    calibwb.analyze(study, overrides=["second=16"], layer_names=tmp_path / "names.json")
    assert not list_errors(study)
    assert "int16" in {encoding.dtype for encoding in Study(study).load_run().plan.constants.values()}
    runner = run_with_mock_vendors(study / "compiler" / "compile.py", monkeypatch)["hailo_sdk_client"].ClientRunner()
    runner.load_model_script.assert_called_once_with("quantization_param([net/conv2], precision_mode=a16_w16)\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("first = 1", "Cannot read"),
        ("[]", "no JSON object"),
        ('{"first": ""}', "no compiler name"),
        ('{"first": 7}', "not a compiler's layer name"),
        ('{"first": "conv1], x"}', "not a compiler's layer name"),
        ('{"frist": "conv1"}', "No layer is called 'frist'"),
    ],
)
def test_invalid_layer_names_are_refused(tmp_path, text, message):
    study = create_study(tmp_path, "hailo")
    (tmp_path / "names.json").write_text(text)
    with pytest.raises(calibwb.InputError, match=message):
        calibwb.analyze(study, overrides=["first=16"], layer_names=tmp_path / "names.json")
    assert not Study(study).list_run_names()


@pytest.mark.parametrize("overrides", [None, [], ["first=16"], ["first=w16"], ["first=float"]], ids=str)
def test_the_ort_model_is_right_in_a_default_session(tmp_path, overrides):
    """Uniform weights and inputs make sums of two products overflow int16 in the int8-weight kernels."""
    net = ModelBuilder()
    uniform = np.random.default_rng(0).uniform
    hidden = net.Conv(net.input((1, 32, 2, 2)), uniform(-1, 1, (64, 32, 1, 1)), name="first")
    hidden = net.MatMul(net.Reshape(hidden, [1, 4, 64]), uniform(-1, 1, (64, 16)))
    model = net.save(tmp_path, net.Gemm(net.Flatten(hidden), uniform(-1, 1, (64, 8)), uniform(-1, 1, 8), name="y"))
    study = collect_study(model, uniform(-1, 1, (96, 1, 32, 2, 2)).astype(np.float32), task="none")
    simulated = calibwb.analyze(study, overrides=overrides or [], name="unused" if overrides is None else None)
    subprocess.run([sys.executable, study / "compiler" / "compile.py"], cwd=tmp_path, check=True)
    samples = list(Study(study).holdout)
    expected = compute_outputs(model, samples)["y"]
    for path in (tmp_path / "quantized.onnx", calibwb.export(study, run=simulated.name).path):
        actual_db = compute_sqnr(expected, compute_outputs(path, samples, fused=True)["y"])
        assert actual_db == pytest.approx(simulated.outputs[0].sqnr_db, abs=1)


@pytest.mark.parametrize("override", ["*=16", "x=float"])
def test_a_default_session_does_not_round_a_wide_input_again(tmp_path, override):
    net = ModelBuilder()
    weights = net.weight(64, 16)
    weights[0] = 0
    model = net.save(tmp_path, net.MatMul(net.input((1, 4, 64)), weights, name="y"))
    data = generate_normal_samples(1, 4, 64)
    data[..., 0] += 150
    study = collect_study(model, data, task="none")
    simulated_db = calibwb.analyze(study, overrides=[override]).outputs[0].sqnr_db
    samples = list(Study(study).holdout)
    actual = compute_outputs(study / "compiler" / "model.qdq.onnx", samples, fused=True)["y"]
    assert compute_sqnr(compute_outputs(model, samples)["y"], actual) == pytest.approx(simulated_db, abs=1)


@pytest.mark.parametrize("overrides", [[], ["first=16"]], ids=str)
def test_per_channel_activations_run_in_a_default_session(tmp_path, overrides):
    net = ModelBuilder()
    hidden = net.Relu(net.conv(net.input(IMAGE), name="first"))
    hidden = net.Sigmoid(net.Add(net.conv(hidden), hidden))
    model = net.save(tmp_path, net.dense(net.Flatten(hidden), 512, 8))
    study = collect_study(model, generate_normal_samples(*IMAGE), target="aries", task="none")
    calibwb.analyze(study, activations="channel", overrides=overrides)
    exported = calibwb.export(study)
    assert exported.fused_db == pytest.approx(exported.unfused_db, abs=1)


@pytest.mark.parametrize(
    ("target", "score_gain", "expected"),
    [("qnn", 0.125, {"mask-quantized"}), ("qnn", 30.0, {"not-deliverable"}), ("ort", 30.0, set())],
)
def test_masked_scores_are_judged_as_the_compiler_rounds_them(tmp_path, target, score_gain, expected):
    """With large scores, -30 no longer hides a position, so the compiled model keeps its mask of -10,000."""
    net = ModelBuilder()
    x = net.input((1, 8, 16))
    scores = net.MatMul(net.dense(x), net.Transpose(net.dense(x), perm=[0, 2, 1]))
    masked = net.Add(net.Mul(scores, score_gain), np.where(np.tri(8), 0, -1e4))
    model = net.save(tmp_path, net.MatMul(net.Softmax(masked, axis=-1), net.dense(x)))
    study = collect_study(model, generate_normal_samples(1, 8, 16), target=target, task="none")
    calibwb.analyze(study)
    assert {item.code for item in check_artifacts(Study(study).load_run())} == expected
