"""Effort levels, the time limit, the task's objective, and the rule that a gain must exceed the validation noise."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from builders import TOKENS, collect_study, generate_normal_samples
from hypothesis import given
from hypothesis import strategies as st
from memory_sessions import build_candidate
from outlier_models import save_outlier_model

import calibwb
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.detection.spec import DetectionSpec
from calibwb.metrics.tasks import TaskSpec
from calibwb.tuning.effort import Deadline
from calibwb.tuning.pass_manager import TIME_LIMIT_DETAIL, PassManager
from calibwb.tuning.pipeline import TuningPass
from calibwb.tuning.validation import ValidationScores


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("10m", 600), ("1h30m", 5400), (" 2 MIN ", 120), ("0.5h", 1800), (45, 45)]
)
def test_time_limit_is_parsed(text, seconds):
    assert Deadline.parse(text).seconds == seconds


@pytest.mark.parametrize("text", ["", "soon", "-5m", "0", "10 days", "1h30", "10ms", "1:30", float("nan")])
def test_invalid_time_limit_is_refused(text):
    with pytest.raises(calibwb.InputError, match="positive duration"):
        Deadline.parse(text)


def test_effort_and_time_limit_select_the_passes(tmp_path, monkeypatch):
    study = collect_study(save_outlier_model(tmp_path), generate_normal_samples(*TOKENS))
    with pytest.raises(calibwb.InputError, match="fast, default, max"):
        calibwb.tune(study, effort="high")
    fast, default = (
        {step.name for step in calibwb.tune(study, effort=name).tuning.steps} for name in ("fast", "default")
    )
    assert default - fast == {"stream widening", "token splitting", "channel splitting", "distillation"}
    # Each reading of the clock takes one second.
    monkeypatch.setattr("calibwb.tuning.effort.monotonic", itertools.count().__next__)
    details = [step.detail for step in calibwb.tune(study, time_limit="5s").tuning.steps]
    assert details[0] != TIME_LIMIT_DETAIL == details[-1]


def create_scores(errors):
    rows = {"rows:index": np.arange(len(errors)), "rows:time": np.full(len(errors), -1), "rows:objective": errors}
    return ValidationScores(Accumulator(rows | {"sum:energies": np.array([1.0, errors.sum()])}))


@given(st.sampled_from([4, 16, 64]), st.integers(0, 100))
def test_equal_models_rarely_differ_by_more_than_the_noise(sample_count, seed):
    generator = np.random.default_rng(seed)
    pairs = [list(map(create_scores, generator.chisquare(4, (2, sample_count)))) for _ in range(60)]
    exceeded = [after.objective_db - before.objective_db > after.estimate_noise_db(before) for before, after in pairs]
    assert np.mean(exceeded) < 0.35


def run_scripted_passes(tmp_path, errors_by_pass):
    """Return which passes are kept, if each pass's candidate has the given error for each validation sample."""

    def build_scored(candidate, errors):
        scored = replace(candidate)
        scored._scores = create_scores(np.array(errors, float))
        return scored

    start = build_scored(build_candidate(save_outlier_model(tmp_path), generate_normal_samples(*TOKENS)), [1] * 8)
    manager = PassManager(start, set())
    manager.run_passes(
        TuningPass("", lambda candidate, errors=errors: [build_scored(candidate, errors)], can_overfit=can_overfit)
        for errors, can_overfit in errors_by_pass
    )
    manager.finish()
    return [step.kept for step in manager.steps]


def test_gain_within_the_noise_is_kept_only_if_later_gains_confirm_it(tmp_path):
    noisy = [0.2, 1.7] * 4
    assert run_scripted_passes(tmp_path, [(noisy, False)]) == [False]
    assert run_scripted_passes(tmp_path, [(noisy, False), ([0.9] * 8, False)]) == [True, True]
    assert run_scripted_passes(tmp_path, [(noisy, True), ([0.9] * 8, False)]) == [False, True]
    assert run_scripted_passes(tmp_path, [(noisy, False), (np.multiply(noisy, 0.99), False)]) == [False, False]


def test_classifier_weighs_the_logits_that_move_its_probabilities():
    logits = np.array([[9.0, 8.5, *[0] * 98]])
    weights = TaskSpec(kind="classification", output="y").definition.compute_error_weights({"y": logits}, {"y": 2})["y"]
    assert weights.mean() == pytest.approx(2)
    assert weights[0, :2].min() > 20 * weights[0, 2:].max()


@pytest.mark.parametrize("decoder", ["yolov5", "yolov8"])
def test_detector_weighs_the_anchors_that_become_detections(decoder):
    rows = np.tile([50, 50, 20, 40, 0.001, 0.001, 0.001], (30, 1))
    rows[7, 4:6] = 0.9
    output = rows.T[None].copy() if decoder == "yolov8" else rows[None]
    spec = DetectionSpec(decoder=decoder, input_size=(100, 100), roles={"predictions": "y"})
    definition = TaskSpec(kind="detection", output="y", detection=spec).definition
    weights = definition.compute_error_weights({"y": output}, {"y": 1})["y"][0]
    weights = weights.T if decoder == "yolov8" else weights
    # Moving the centre by one pixel moves two corners by 1/20 of the width, or by 1/40 of the height.
    assert weights[7, :2] / weights[7, 4] == pytest.approx([2 / 20**2, 2 / 40**2], rel=1e-3)
    assert weights[0, :4].max() < 1e-4 * weights[7, :4].max()
    assert weights[0, 4] == weights[7, 4]
