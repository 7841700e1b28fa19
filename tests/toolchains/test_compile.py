"""`compile` and toolchain evidence, with the real ONNX Runtime."""

import hashlib
import shlex
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from builders import ModelBuilder, collect_study, compute_sqnr, generate_normal_samples, get_finding_codes

import calibwb
from calibwb import InputError
from calibwb.approval.compilation import check_prediction
from calibwb.approval.device_comparison import OutputMetrics
from calibwb.common.hashing import hash_path
from calibwb.metrics.output_error import OutputErrorMetrics
from calibwb.study.storage import Study

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the test interpreters are shell scripts")

ADD_NOISE = """
import glob, sys, numpy
for index, path in enumerate(glob.glob("../outputs/*.npz")):
    array = numpy.load(path)["arr_0"]
    numpy.savez(path, array + numpy.random.default_rng(index).normal(0, float(sys.argv[1]) * array.std(), array.shape))
"""


def write_interpreter(directory, postprocessing):
    """Return an interpreter that runs the real one, and then the shell command `postprocessing` after the runner."""
    path = directory / "python"
    path.write_text(f'#!/bin/sh\n"{sys.executable}" "$@" || exit\ncase "$1" in *run_ort.py) {postprocessing};; esac\n')
    path.chmod(0o755)
    return path


def write_noisy_interpreter(directory, relative_noise):
    return write_interpreter(directory, shlex.join([sys.executable, "-c", ADD_NOISE, str(relative_noise)]))


def list_failed_gates(report):
    return [gate.name for gate in report.gates if gate.verdict == "fail"]


def test_result_matches_an_independent_run_of_the_artifact(study):
    compiler_hash = hash_path(study / "compiler")
    result = calibwb.compile(study)
    assert result.agrees and (result.tool_version, result.not_run) == (onnxruntime.__version__, [])
    assert result.artifact_sha256 == hashlib.sha256(Path(result.artifact).read_bytes()).hexdigest()
    assert "compile.py" in Path(result.log).read_text()
    assert hash_path(study / "compiler") == compiler_hash

    session = onnxruntime.InferenceSession(result.artifact)
    source = onnxruntime.InferenceSession(Study(study).manifest.model)
    inputs = [sample["x"] for sample in Study(study).holdout]
    means = [x.mean(axis=1, keepdims=True) for x in inputs]
    input_name = session.get_inputs()[0].name
    actual = [session.run(None, {input_name: x - mean})[0] + mean for x, mean in zip(inputs, means, strict=True)]
    expected = [source.run(None, {"x": x})[0] for x in inputs]
    assert result.device.outputs[0].sqnr_db == pytest.approx(
        compute_sqnr(np.stack(expected), np.stack(actual)), abs=0.05
    )

    report = calibwb.signoff(study, evidence="toolchain")
    assert (report.verdict, report.outputs) == ("pass", result.device.outputs)
    assert (report.toolchain.tool, report.toolchain.artifact_sha256) == ("ONNX Runtime", result.artifact_sha256)


@pytest.mark.parametrize("evidence", ["simulated", "toolchain"])
def test_approval_stays_valid_until_a_compilation_contradicts_it(study, tmp_path, evidence):
    first = calibwb.compile(study)
    calibwb.signoff(study, evidence=evidence)
    calibwb.decide(study, "approved", "Reviewer")
    # Like a compiler that writes a timestamp, this one gives another artifact for the same model.
    second = calibwb.compile(study, python=write_interpreter(tmp_path, "echo >> quantized.onnx"))
    assert second.artifact_sha256 != first.artifact_sha256 == hash_path(Path(first.artifact))
    assert calibwb.verify(study).intact

    result = calibwb.compile(study, python=write_noisy_interpreter(tmp_path, 0.5))
    assert result.agrees is False and "below the predicted" in result.explanation
    assert calibwb.verify(study).decisions[-1].stale == ["failed toolchain comparison"]
    assert calibwb.signoff(study, evidence=evidence).verdict == "fail"


def test_wrong_prediction_fails_only_the_simulated_signoff(study, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text("allow_errors = true")
    result = calibwb.compile(study, python=write_noisy_interpreter(tmp_path, 0.04))
    assert result.agrees is False and result.device.outputs[0].centred_db > 23
    assert list_failed_gates(calibwb.signoff(study, policy=policy)) == ["Failed toolchain comparisons"]
    report = calibwb.signoff(study, evidence="toolchain")
    assert report.verdict == "pass" and "toolchain-below-prediction" in get_finding_codes(report)


def test_evidence_belongs_to_the_compiled_model_and_its_artifact(study):
    with pytest.raises(InputError, match="no outputs of a vendor's simulator"):
        calibwb.signoff(study, evidence="toolchain")
    result = calibwb.compile(study)
    calibwb.analyze(study, method="percentile", percentile=90, name=result.run)
    calibwb.runs(study, use=result.run)
    with pytest.raises(InputError, match="no outputs of a vendor's simulator"):
        calibwb.signoff(study, evidence="toolchain")

    result = calibwb.compile(study)
    assert calibwb.compile(study).artifact == result.artifact
    calibwb.signoff(study, evidence="toolchain")
    Path(result.artifact).write_bytes(b"edited")
    assert calibwb.verify(study).changes == ["'toolchain artifact' has changed since the report."]
    with pytest.raises(InputError, match="has changed since it was built"):
        calibwb.signoff(study, evidence="toolchain")


def test_several_inputs_with_integer_and_data_dependent_outputs(tmp_path):
    net = ModelBuilder()
    scores = net.dense(net.Add(net.input((1, 16)), net.input((1, 16), name="z")))
    outputs = [scores, net.ArgMax(scores, axis=1, keepdims=0), net.NonZero(net.Greater(scores, 0.0))]
    samples = {"x": generate_normal_samples(1, 16), "z": 3 * generate_normal_samples(1, 16, seed=2)}
    study = collect_study(net.save(tmp_path, *outputs), samples, target="ort", task="none")
    calibwb.analyze(study)
    result = calibwb.compile(study)
    assert result.agrees
    for predicted, measured in zip(result.simulation.outputs, result.device.outputs, strict=True):
        assert measured.centred_db == pytest.approx(predicted.centred_db, abs=0.5)
        assert measured.agreement == pytest.approx(predicted.agreement, abs=0.1)


def test_edited_compiler_directory_is_refused(study):
    (study / "compiler" / "compile.py").write_text("print('edited')")
    with pytest.raises(InputError, match=r"Cannot compile .*compile\.py"):
        calibwb.compile(study)
    assert not (study / "toolchain").exists()


@pytest.mark.parametrize(
    ("predicted_db", "measured_db", "agrees", "findings"),
    [
        (30, 30.9, True, []),
        (30, 28, True, [("warning", "toolchain-differs")]),
        (30, 32, True, [("warning", "toolchain-differs")]),
        (30, 26, False, [("error", "toolchain-below-prediction")]),
        (30, 34, False, [("warning", "toolchain-differs")]),
        (30, 120, False, [("error", "toolchain-unquantized")]),
        (200, 140, True, []),
    ],
)
def test_difference_is_reported_in_both_directions(predicted_db, measured_db, agrees, findings):
    predicted, measured = (
        OutputMetrics(outputs=[OutputErrorMetrics(name="y", sqnr_db=value, centred_db=value)], metrics=[])
        for value in (predicted_db, measured_db)
    )
    check = check_prediction(predicted, measured, "the simulator")
    assert (check.agrees, [(item.severity, item.code) for item in check.findings]) == (agrees, findings)
