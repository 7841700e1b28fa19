"""Each injected fault gets its diagnosis, and the remedy gains what the diagnosis predicts."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from builders import (
    TOKENS,
    ModelBuilder,
    collect_study,
    generate_normal_samples,
    run_cli_json,
)
from outlier_models import OUTLIER_GAINS, add_linear, save_outlier_model

import calibwb
from calibwb.metrics.sqnr import estimate_gain_db


@dataclass
class Fault:
    model: Path
    overrides: list[str] = field(default_factory=list)
    holdout_factor: float = 1
    host_split: str = "auto"


def inject_outlier_channels(directory):
    return Fault(save_outlier_model(directory))


def inject_weight_outliers(directory):
    net = ModelBuilder()
    y = net.MatMul(net.Mul(net.input(TOKENS), 1 / OUTLIER_GAINS), net.weight(16, 16) * OUTLIER_GAINS[:, None])
    return Fault(net.save(directory, y), ["t0=16"])


def inject_shifted_mean(directory):
    net = ModelBuilder()
    return Fault(net.save(directory, net.Sin(add_linear(net, net.input(TOKENS), bias=np.full(16, 60.0)))))


def inject_concat_mismatch(directory):
    net = ModelBuilder()
    x = net.input(TOKENS)
    joined = net.Concat(net.Mul(net.dense(x), 100.0), net.dense(x), axis=1)
    return Fault(net.save(directory, net.Tanh(net.Slice(joined, [8], [16], [1]))), host_split="off")


def inject_rounding(directory):
    net = ModelBuilder()
    return Fault(net.save(directory, net.Sin(net.Mul(net.Tanh(net.input(TOKENS)), 30.0))), ["x=16", "t0=16"])


def inject_saturation(directory):
    net = ModelBuilder()
    return Fault(net.save(directory, net.dense(net.input(TOKENS))), ["x=-2.5:2.5"])


def inject_drift(directory):
    net = ModelBuilder()
    return Fault(net.save(directory, net.dense(net.input(TOKENS))), ["t*=16"], holdout_factor=1.7)


FAULTS = {
    "clipping": inject_saturation,
    "rounding": inject_rounding,
    "outlier-channels": inject_outlier_channels,
    "weights": inject_weight_outliers,
    "shifted-mean": inject_shifted_mean,
    "unlike-concat": inject_concat_mismatch,
}


def generate_tokens(seed):
    return generate_normal_samples(*TOKENS, count=256, seed=seed)


def analyze_fault(fault):
    holdout = fault.holdout_factor * generate_tokens(2)
    study = collect_study(fault.model, generate_tokens(1), holdout, host_split=fault.host_split)
    return study, calibwb.analyze(study, overrides=fault.overrides)


def assert_gain_is_as_expected(run, remedied_db):
    expected_gain_db = run.diagnoses[0].expected_gain_db
    assert expected_gain_db > 3
    assert remedied_db - run.error_db == pytest.approx(expected_gain_db, abs=1)


@pytest.mark.parametrize("cause", FAULTS)
def test_fault_is_diagnosed_and_its_overrides_gain_as_expected(tmp_path, cause):
    study, run = analyze_fault(FAULTS[cause](tmp_path))
    diagnosis = run.diagnoses[0]
    assert diagnosis.cause == cause
    flags = [word for override in diagnosis.overrides for word in ("--override", override)]
    assert shlex.split(diagnosis.remedy) == ["calibwb", "analyze", str(study), "--base", run.name, *flags]
    assert_gain_is_as_expected(run, calibwb.analyze(study, base=run.name, overrides=diagnosis.overrides).error_db)


def test_remedy_is_a_valid_command_line(tmp_path):
    directory = tmp_path / "name with spaces"
    directory.mkdir()
    _, run = analyze_fault(inject_saturation(directory))
    assert_gain_is_as_expected(run, run_cli_json(*shlex.split(run.diagnoses[0].remedy)[1:])["error_db"])


def test_scaler_on_the_device_is_diagnosed_and_a_host_split_gains_as_expected(tmp_path):
    net = ModelBuilder()
    x = net.input(TOKENS)
    model = net.save(tmp_path, net.dense(net.Sub(x, net.ReduceMean(x, axes=[2]))))
    means = 40 * generate_normal_samples(1, 1, 1, count=256, seed=3)
    study = collect_study(model, generate_tokens(1) + means, generate_tokens(2) + means, host_split="off")
    run = calibwb.analyze(study)
    assert run.diagnoses[0].cause == "scaler-on-device"
    run_cli_json(*shlex.split(run.diagnoses[0].remedy)[1:])
    assert_gain_is_as_expected(run, calibwb.analyze(f"{study}-split").error_db)


def test_drift_is_diagnosed_without_a_remedy_chosen_on_held_out_samples(tmp_path):
    _, run = analyze_fault(inject_drift(tmp_path))
    diagnosis = run.diagnoses[0]
    assert (diagnosis.cause, diagnosis.remedy, diagnosis.overrides) == ("drift", "", [])
    assert "Collect again" in diagnosis.no_remedy_reason


def test_expected_gain_is_negative_only_for_added_error():
    assert estimate_gain_db(-1, 1) == pytest.approx(-3.01, abs=0.01)
    assert estimate_gain_db(0.5, 1) == pytest.approx(3.01, abs=0.01)
    assert estimate_gain_db(0.97, 100) == 0


def test_clipping_is_diagnosed_upstream_of_an_op_without_a_gradient(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.MeanVarianceNormalization(net.dense(net.input(TOKENS)), axes=[2]))
    _, run = analyze_fault(Fault(model, ["x=-1.5:1.5"], host_split="off"))
    assert (run.diagnoses[0].cause, run.diagnoses[0].layers[0]) == ("clipping", "x")
