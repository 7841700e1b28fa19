"""The `tune` workflow: its budget and goal, the holdout, and the files that a tuned run changes."""

import runpy

import pytest
from builders import (
    IMAGE,
    TOKENS,
    ModelBuilder,
    collect_study,
    compute_outputs,
    compute_sqnr,
    generate_normal_samples,
    get_finding_codes,
    save_two_conv_model,
)
from outlier_models import save_outlier_model

import calibwb
from calibwb.study.storage import Study


def test_saturation_by_tuned_ranges_gives_no_warning(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.Tanh(net.MatMul(net.input(TOKENS), net.weight(16, 16) * 20)))
    study = collect_study(model, generate_normal_samples(*TOKENS, count=256), samples=128, holdout=128)
    assert "validation-clipping" in get_finding_codes(calibwb.analyze(study, method="percentile", percentile=90))
    run = calibwb.tune(study)
    assert max(layer.clipped for layer in run.layers) > 0.2
    assert "validation-clipping" not in get_finding_codes(run)


def test_budget_and_goal_limit_the_16_bit_activations(demo):
    tuned = calibwb.tune(demo, budget="20%")
    assert 0 < tuned.wide <= 0.2 * tuned.quantizers
    assert tuned.tuning.left_out == ["output-aware ranges: aries imports no ranges"]
    assert not tuned.recipe.ranges
    assert tuned.tuning.steps[-1].validation_db > tuned.tuning.start_db
    assert all(step.gain_db > 0 for step in tuned.tuning.steps if step.kept)
    script = (demo / "compiler" / "compile.py").read_text()
    assert script.count("'output': 'int16'") == tuned.wide
    assert ("method=2" in script or "method=3" in script) == bool(tuned.recipe.zero_point)
    curve = tuned.tuning.curve
    reached = calibwb.tune(demo, goal=curve[-1].validation_db - 0.3)
    assert 0 < reached.wide <= curve[-1].tensors
    assert "goal-missed" not in get_finding_codes(reached)
    assert calibwb.tune(demo, goal=curve[0].validation_db - 1).wide == 0
    assert "goal-missed" in get_finding_codes(calibwb.tune(demo, goal=150))


def test_holdout_does_not_influence_the_search(tmp_path):
    model = save_outlier_model(tmp_path)
    samples = generate_normal_samples(*TOKENS)
    first = collect_study(model, samples, 2 * generate_normal_samples(*TOKENS, seed=2), name="first")
    second = collect_study(model, samples, 9 * generate_normal_samples(*TOKENS, seed=9), name="second")
    assert calibwb.tune(first, budget=0.4).tuning.steps == calibwb.tune(second, budget=0.4).tuning.steps
    for name in ("model.onnx", "model.qdq.onnx"):
        assert (first / "compiler" / name).read_bytes() == (second / "compiler" / name).read_bytes()


def test_tuned_run_is_exported_and_can_be_reverted(tmp_path):
    model = save_outlier_model(tmp_path)
    study = collect_study(model, generate_normal_samples(*TOKENS, count=256))
    baseline = calibwb.analyze(study)
    original_bytes = (study / "compiler" / "model.onnx").read_bytes()
    tuned = calibwb.tune(study)
    samples = list(Study(study).holdout)
    (expected,) = compute_outputs(model, samples).values()
    (actual,) = compute_outputs(calibwb.export(study).path, samples).values()
    exported_db = compute_sqnr(expected, actual)
    assert exported_db == pytest.approx(tuned.outputs[0].sqnr_db, abs=0.2)
    assert exported_db > baseline.outputs[0].sqnr_db + 10
    assert (study / "compiler" / "model.onnx").read_bytes() != original_bytes
    runpy.run_path(str(study / "host" / "infer.py"), run_name="__main__")
    calibwb.runs(study, use=baseline.name)
    assert (study / "compiler" / "model.onnx").read_bytes() == original_bytes


def test_approved_run_is_not_replaced_while_its_approval_is_stale(tmp_path):
    study = collect_study(save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE, count=512))
    approved = calibwb.analyze(study)
    calibwb.analyze(study, name="same-plan")
    calibwb.signoff(study)
    calibwb.decide(study, "approved", "reviewer", note="accepted")
    assert calibwb.analyze(study, name="same-plan").name == "same-plan"
    (study / "runs" / approved.name / "notes.txt").write_text("This file changes the hash of the directory.")
    assert calibwb.analyze(study).name != approved.name
    with pytest.raises(calibwb.InputError, match="is approved"):
        calibwb.analyze(study, name=approved.name)
    assert (study / "runs" / approved.name / "notes.txt").exists()


def test_unknown_keyword_of_analyze_raises_input_error(tmp_path):
    with pytest.raises(calibwb.InputError, match="No key is called 'methd'"):
        calibwb.analyze(tmp_path, methd="mse")
