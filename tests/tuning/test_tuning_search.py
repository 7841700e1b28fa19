"""The pass manager, a session without a study, and which run `tune` leaves current."""

import shlex

import numpy as np
import pytest
from builders import (
    IMAGE,
    TOKENS,
    ModelBuilder,
    collect_study,
    generate_normal_samples,
    get_finding_codes,
    run_cli_json,
    save_two_conv_model,
)
from memory_sessions import build_candidate
from outlier_models import OUTLIER_GAINS, save_outlier_model

import calibwb
from calibwb.common.parameters import format_for_cli
from calibwb.profiles.loader import load_profile
from calibwb.quantization.recipe import QuantizationRecipe
from calibwb.study.storage import Study
from calibwb.tuning.budget import Budget
from calibwb.tuning.effort import EFFORTS
from calibwb.tuning.final_ranges import extend_ranges, restrict_ranges
from calibwb.tuning.pass_manager import PassManager, search_candidates
from calibwb.tuning.pipeline import PASSES_BEFORE_MIXED_PRECISION, TuningPass
from calibwb.tuning.tensor_errors import estimate_isolated_errors
from calibwb.workflows.tune import _list_capabilities


def get_finding(run, code):
    return next(item for item in run.findings if item.code == code)


def test_search_runs_without_a_study_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = save_outlier_model(tmp_path)
    best, history = search_candidates(build_candidate(model, generate_normal_samples(*TOKENS)), {"ranges"}, Budget(0.4))
    assert best.measure_validation_db() > history.start_db + 10
    assert list(tmp_path.iterdir()) == [model]


def test_reading_session_attributes_loads_no_sample(tmp_path):
    candidate = build_candidate(save_outlier_model(tmp_path), generate_normal_samples(*TOKENS))
    for instance in (candidate, candidate.session):
        for name in dir(instance):
            getattr(instance, name)
    assert candidate.session.calibration.load_count == 0
    candidate.session.calibrate()
    load_count = candidate.session.calibration.load_count
    candidate.session.calibrate_fit()
    assert candidate.session.calibration.load_count == load_count > 0


def test_rewrite_after_a_fitted_pass_is_refused(tmp_path):
    manager = PassManager(build_candidate(save_outlier_model(tmp_path), generate_normal_samples(*TOKENS)), {"ranges"})
    with pytest.raises(ValueError, match="rewrites the float model"):
        manager.run_passes(reversed(PASSES_BEFORE_MIXED_PRECISION))
    assert not manager.steps


def test_requirement_and_minimum_gain_decide_a_pass(tmp_path):
    rescale = next(
        item for item in PASSES_BEFORE_MIXED_PRECISION if item.name == "channel rescaling"
    ).generate_candidates
    manager = PassManager(build_candidate(save_outlier_model(tmp_path), generate_normal_samples(*TOKENS)), set())
    manager.run_passes(
        [
            TuningPass("skipped", rescale, "ranges"),
            TuningPass("dropped", rescale, min_gain_db=60),
            TuningPass("kept", rescale),
        ]
    )
    assert [(step.name, step.kept) for step in manager.steps] == [("dropped", False), ("kept", True)]


def test_stored_ranges_are_scored_without_the_validation_extremes(tmp_path):
    samples = generate_normal_samples(*TOKENS)
    samples[-1] *= 3
    session = build_candidate(save_outlier_model(tmp_path), samples).session
    fit_low = session.calibrate_fit().get_tensor("x").range[0]
    recipe = QuantizationRecipe(ranges={"x": (fit_low, 1.0)})
    stored = extend_ranges(session, recipe)
    assert stored.ranges["x"] == (samples.min(), 1.0) != recipe.ranges["x"]
    assert restrict_ranges(session, stored) == recipe


def test_setting_that_the_backend_does_not_forward_is_not_tried():
    profile = load_profile("litert").replace(takes=["ranges", "percentile", "zero_point"])
    assert _list_capabilities(profile, any_ranges=False, add_layers=False, effort=EFFORTS["fast"]) == set()
    assert _list_capabilities(load_profile("qnn"), any_ranges=False, add_layers=False, effort=EFFORTS["fast"]) == {
        "ranges",
        "channel_weights",
    }


def test_worse_tuned_run_is_stored_but_not_current(tmp_path):
    study = collect_study(save_outlier_model(tmp_path), generate_normal_samples(*TOKENS, count=128))
    mixed_precision_run = calibwb.tune(study, budget="100%")
    compiled = (study / "compiler" / "model.onnx").read_bytes()
    w8a8_run = calibwb.tune(study)
    assert Study(study).current.run == mixed_precision_run.name != w8a8_run.name
    assert (study / "compiler" / "model.onnx").read_bytes() == compiled
    warning = get_finding(w8a8_run, "current-run-better")
    assert (
        f"'{mixed_precision_run.name}' has {mixed_precision_run.tuning.steps[-1].validation_db:.2f} dB"
        in warning.message
    )
    run_cli_json(*shlex.split(format_for_cli(warning.fix).partition("calibwb ")[2]))
    assert Study(study).current.run == w8a8_run.name
    assert "current-run-better" not in get_finding_codes(Study(study).load_run().record)
    assert calibwb.tune(study).name == Study(study).current.run


def test_worse_tuned_run_does_not_replace_the_current_run_of_its_name(tmp_path):
    study = collect_study(save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE))
    mixed_precision_run = calibwb.analyze(study, overrides=["*=16"])
    tuned = calibwb.tune(study, name=mixed_precision_run.name)
    assert tuned.name != mixed_precision_run.name
    assert Study(study).load_run().record.wide == mixed_precision_run.wide > 0


def test_unbuildable_current_run_does_not_block_a_buildable_one(tmp_path):
    study = collect_study(save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE), target="aries")
    assert "not-deliverable" in get_finding_codes(calibwb.analyze(study, overrides=["*=16"]))
    tuned = calibwb.tune(study)
    assert Study(study).current.run == tuned.name
    assert "current-run-replaced" in get_finding_codes(tuned)


def test_damaged_current_run_does_not_block_tune(tmp_path):
    study = collect_study(save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE))
    (study / "runs" / calibwb.analyze(study).name / "run.json").write_text("{")
    assert calibwb.tune(study).name == Study(study).current.run


def test_tuned_run_is_not_replaced(tmp_path):
    study = collect_study(save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE))
    calibwb.tune(study, name="release")
    stored = (study / "runs" / "release" / "run.json").read_bytes()
    with pytest.raises(calibwb.InputError, match="would replace it"):
        calibwb.tune(study, name="release", budget="50%")
    assert (study / "runs" / "release" / "run.json").read_bytes() == stored


def test_budget_reaches_a_layer_upstream_of_an_op_without_gradient(tmp_path):
    net = ModelBuilder()
    hidden = net.MatMul(net.input(TOKENS), net.weight(16, 16) * OUTLIER_GAINS, name="/outlier/MatMul")
    parts = net.SplitToSequence(hidden, axis=1)
    # Reading the sequence twice keeps it from being folded into one op.
    joined = net.Add(net.ConcatFromSequence(parts, axis=1), net.SequenceAt(parts, np.array(0)))
    model = net.save(tmp_path, net.dense(net.MatMul(joined, net.weight(16, 16) / OUTLIER_GAINS[:, None])))
    candidate = build_candidate(model, generate_normal_samples(*TOKENS))
    assert "SplitToSequence" in {node.op for node in candidate.graph.nodes}
    worst_indices = np.argsort(-estimate_isolated_errors(candidate).activations)[:3]
    assert "outlier" in [candidate.session.layers[index].name for index in worst_indices]
