"""Budgets in bytes and MACs, 16-bit weights, W8A16, and goals in a task metric."""

import numpy as np
import pytest
from builders import (
    TOKENS,
    ModelBuilder,
    collect_study,
    compute_outputs,
    compute_sqnr,
    generate_normal_samples,
    get_finding_codes,
)
from memory_sessions import build_candidate
from outlier_models import OUTLIER_GAINS, save_outlier_model

import calibwb
from calibwb.cli.console import ConsoleWriter
from calibwb.cli.renderers.study import write_run
from calibwb.study.storage import Study
from calibwb.tuning.budget import Budget, PrecisionCostModel
from calibwb.tuning.goal import Goal
from calibwb.tuning.passes.mixed_precision import assign_mixed_precision
from calibwb.tuning.tensor_errors import estimate_isolated_errors, estimate_joint_errors

CLASS_COUNT = 8


def get_wide_tensors(encodings):
    return {name for name, encoding in encodings.items() if encoding.is_16_bit}


def measure_export_db(model, study, run):
    samples = list(Study(study).holdout)
    (expected,) = compute_outputs(model, samples).values()
    (actual,) = compute_outputs(calibwb.export(study, run=run.name, overwrite=True).path, samples).values()
    return compute_sqnr(expected, actual)


def save_sensitive_weights_model(directory):
    """The first two rows of `sensitive` set its scales, and multiply inputs that are always 0."""
    net = ModelBuilder()
    weight = net.weight(16, 16)
    weight[:2] *= 100
    hidden = net.Tanh(net.MatMul(net.input(TOKENS), net.constant(weight, "sensitive"), name="first"))
    samples = generate_normal_samples(*TOKENS)
    samples[..., :2] = 0
    return net.save(directory, net.MatMul(hidden, net.weight(16, 16))), samples


def collect_cancelling_weights(directory):
    """Two equal inputs have large weights of opposite signs, which no rescaling of channels removes."""
    net = ModelBuilder()
    weight = net.weight(16, 16)
    weight[0] += 30
    weight[1] -= 30
    model = net.save(directory, net.Tanh(net.MatMul(net.input(TOKENS), weight)))
    samples = generate_normal_samples(*TOKENS, count=128)
    samples[..., 1] = samples[..., 0]
    samples[..., 3] = samples[..., 2]
    return model, collect_study(model, samples)


def collect_classifier(directory, is_labelled):
    """The logits are the small difference of two large tensors."""
    net = ModelBuilder()
    x = net.input((1, 16))
    offset = net.Mul(net.ReduceMax(x, axes=[1]), np.float32(40))
    shifted = net.Add(net.MatMul(x, net.weight(16, CLASS_COUNT)), offset)
    model = net.save(directory, net.Tanh(net.Sub(shifted, offset)))
    samples = generate_normal_samples(1, 16, count=320)
    settings = {"task": "classification", "host_split": "off", "samples": 256, "holdout": 64}
    if is_labelled:
        (logits,) = compute_outputs(model, [{"x": sample} for sample in samples]).values()
        labels = logits.argmax(-1).ravel()
        labels[::5] = (labels[::5] + 1) % CLASS_COUNT
        np.save(directory / "labels.npy", labels)
        settings["labels"] = directory / "labels.npy"
    return model, collect_study(model, samples, **settings)


def test_costs_equal_a_count_by_hand(tmp_path):
    net = ModelBuilder()
    hidden = net.MatMul(net.input((1, 4)), net.constant(net.weight(4, 10), "first"), out="hidden")
    model = net.save(tmp_path, net.MatMul(net.Tanh(hidden, out="bounded"), net.constant(net.weight(10, 2), "second")))
    candidate = build_candidate(model, generate_normal_samples(1, 4))
    session = candidate.session
    costs = PrecisionCostModel(session.graph, session.layers, session.profile, candidate.build_plan())
    total_bytes = (4 + 40 + 10) + (10 + 10) + (10 + 20 + 2)
    assert costs.totals == {"activations": 4, "tensors": 6, "bytes": total_bytes, "macs": 60}
    assert costs.compute_cost(["hidden", "second"], "bytes") == pytest.approx((10 + 10 + 20) / total_bytes)
    assert costs.compute_cost(["hidden", "second"], "activations") == 1 / 4
    assert costs.compute_cost(["hidden"], "macs") == 0
    assert costs.compute_cost(["bounded", "second"], "macs") == pytest.approx(20 / 60)


def test_byte_budget_prefers_small_tensors_and_is_never_exceeded(tmp_path):
    net = ModelBuilder()
    large = net.Tanh(net.MatMul(net.input(TOKENS), net.weight(16, 256) * 4, out="large"))
    small = net.Tanh(net.MatMul(large, net.weight(256, 4), out="small"))
    candidate = build_candidate(
        net.save(tmp_path, net.MatMul(small, net.weight(4, 4))), generate_normal_samples(*TOKENS)
    )
    by_count, _ = assign_mixed_precision(candidate, Budget(0.2))
    by_bytes, curve = assign_mixed_precision(candidate, Budget(0.01, "bytes"))
    assert get_wide_tensors(by_count.build_plan().activations) == {"large"}
    assert "small" in get_wide_tensors(by_bytes.build_plan().activations)
    (selected,) = (point for point in curve if point.selected)
    assert 0 < selected.added_bytes <= 0.01


def test_small_mac_budget_raises_only_tensors_that_no_product_reads(tmp_path):
    net = ModelBuilder()
    hidden = net.MatMul(net.input(TOKENS), net.weight(16, 16) * OUTLIER_GAINS, out="hidden")
    model = net.save(tmp_path, net.MatMul(net.Tanh(hidden), net.weight(16, 16), out="y"))
    candidate = build_candidate(model, generate_normal_samples(*TOKENS))
    raised, curve = assign_mixed_precision(candidate, Budget(0.1, "macs"))
    plan = raised.build_plan()
    assert get_wide_tensors(plan.activations | plan.constants) == {"hidden", "y"}
    assert [point.wide_macs for point in curve if point.selected] == [0]


@pytest.mark.parametrize(
    ("target", "budget", "raises_weights"),
    [("ort", "bytes:20%", True), ("ort", "50%", False), ("aries", "tensors:20%", True), ("rknn", "tensors:20%", False)],
)
def test_weights_are_raised_where_the_budget_and_the_backend_allow(tmp_path, target, budget, raises_weights):
    raised, _ = assign_mixed_precision(
        build_candidate(*save_sensitive_weights_model(tmp_path), target), Budget.parse(budget)
    )
    raised_layers = [override.layers for override in raised.recipe.overrides if override.weight_bits]
    assert raised_layers == (["first"] if raises_weights else [])


def test_qnn_raises_weights_only_with_their_input_and_output(tmp_path):
    raised, _ = assign_mixed_precision(
        build_candidate(*save_sensitive_weights_model(tmp_path), "qnn"), Budget(0.5, "tensors")
    )
    plan = raised.build_plan()
    assert get_wide_tensors(plan.constants) == {"sensitive"}
    assert get_wide_tensors(plan.activations) == {"x", raised.graph.nodes[0].output}


def test_raised_weights_reach_the_export(tmp_path):
    model, study = collect_cancelling_weights(tmp_path)
    activations_only = calibwb.tune(study, budget="100%")
    with_weights = calibwb.tune(study, budget="bytes:100%")
    assert "not-deliverable" not in get_finding_codes(with_weights)
    assert measure_export_db(model, study, with_weights) > measure_export_db(model, study, activations_only) + 10


def test_joint_estimate_finds_an_error_that_has_no_gradient_in_fp32(tmp_path):
    """Both products are equal in FP32, so the square of their difference has a zero derivative there."""
    net = ModelBuilder()
    x = net.input(TOKENS)
    weight = net.weight(16, 16)
    coarse = net.MatMul(x, np.hstack([weight, 100 * weight[:, :1]]), name="coarse")
    difference = net.Sub(net.Slice(coarse, *map(np.array, ([0], [16], [2]))), net.MatMul(x, weight))
    model = net.save(tmp_path, net.Add(net.Mul(difference, difference), net.Tanh(x)))
    candidate = build_candidate(model, generate_normal_samples(*TOKENS))
    candidate.recipe = candidate.recipe.replace(
        ranges={difference: (-4, 4), candidate.graph.nodes[-1].inputs[0]: (0, 4)}
    )
    names = [layer.name for layer in candidate.session.layers]
    assert names[estimate_isolated_errors(candidate).activations.argmax()] != "coarse"
    assert names[estimate_joint_errors(candidate, with_weights=False).activations.argmax()] == "coarse"


def test_layer_is_raised_if_it_gains_only_after_bias_correction(tmp_path):
    """The range of `first` saturates it, and so lowers its mean. The rounded weights of `second` raise it again."""
    net = ModelBuilder()
    x = net.input(TOKENS)
    first = net.Add(net.MatMul(x, np.eye(16, dtype=np.float32)), np.zeros(16, np.float32), out="first")
    # Off the diagonal, 0.6 of a scale rounds to a whole one.
    weight = np.where(np.eye(16), 1, 0.6 / 127).astype(np.float32)
    model = net.save(tmp_path, net.Add(net.MatMul(first, weight), np.full(16, 0.5, np.float32)))
    candidate = build_candidate(model, 10 + generate_normal_samples(*TOKENS) / 4)
    candidate.recipe = candidate.recipe.replace(ranges={"first": (0, 9.6)})
    raised, curve = assign_mixed_precision(candidate, Budget(1))
    assert curve[-1].validation_db < curve[0].validation_db
    assert "first" in get_wide_tensors(raised.build_plan().activations)


def test_mixed_precision_precedes_the_passes_that_tune_constants(tmp_path):
    _, study = collect_classifier(tmp_path, is_labelled=False)
    names = [step.name for step in calibwb.tune(study, budget="30%").tuning.steps]
    assert names.index("mixed precision") < names.index("weight rounding") < names.index("bias correction")


def test_activation_bits_widens_every_activation_and_no_weight(tmp_path):
    model = save_outlier_model(tmp_path)
    study = collect_study(model, generate_normal_samples(*TOKENS))
    w8a8 = calibwb.analyze(study)
    for run in (calibwb.analyze(study, activation_bits=16), calibwb.tune(study, activation_bits=16)):
        assert run.wide == run.quantizers
        assert not get_wide_tensors(Study(study).load_run(run.name).plan.constants)
        assert measure_export_db(model, study, run) == pytest.approx(run.outputs[0].sqnr_db, abs=0.2)
        assert run.error_db > w8a8.error_db
    assert calibwb.analyze(study, base=run.name, activation_bits=8).wide == 0
    partial = calibwb.analyze(study, activation_bits=16, overrides=["x=8"])
    assert partial.wide == partial.quantizers - 1


@pytest.mark.parametrize("is_labelled", [False, True])
def test_metric_goal_is_decided_on_the_validation_split(tmp_path, is_labelled):
    model, study = collect_classifier(tmp_path, is_labelled)
    run = calibwb.tune(study, goal="top1:5%")
    assert 0 < run.wide < run.quantizers
    assert "goal-missed" not in get_finding_codes(run)

    calibration = Study(study).calibration
    batch = calibration.load(calibration.split_fit_and_validation()[1])
    samples = [batch.get_sample(row) for row in range(len(batch.indices))]
    (logits,) = compute_outputs(model, samples).values()
    predicted = logits.argmax(-1).ravel()
    fp32_accuracy = np.mean(predicted == np.ravel(batch.truths)) if is_labelled else 1
    unraised = run.tuning.curve[0].metrics[0]
    (selected,) = (point.metrics[0] for point in run.tuning.curve if point.selected)
    assert selected.fp32 == pytest.approx(fp32_accuracy)
    assert unraised.int8 < fp32_accuracy - 0.05 <= selected.int8

    console = ConsoleWriter(False)
    write_run(console, run, "study")
    assert "Bytes" in console.get_text()
    assert calibwb.tune(study, goal="top1:90%").wide == 0
    missed = calibwb.tune(study, goal="top1:1%", budget=0)
    assert "points of top-1 accuracy" in next(item for item in missed.findings if item.code == "goal-missed").message


def test_goal_that_tuned_constants_reach_raises_nothing(tmp_path):
    _, study = collect_cancelling_weights(tmp_path)
    tuning = calibwb.tune(study).tuning
    untuned_db = tuning.curve[0].validation_db
    tuned_db = tuning.steps[-1].validation_db
    assert tuned_db > untuned_db
    assert not calibwb.tune(study, goal=(untuned_db + tuned_db) / 2).recipe.overrides


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"budget": "watts:10%"}, "bytes:10%"),
        ({"budget": "bytes:120%"}, "outside 0% to 100%"),
        ({"budget": "nan"}, "outside 0% to 100%"),
        ({"goal": "map:1%"}, "mae, mse"),
        ({"goal": "mae:-1%"}, "not negative"),
        ({"goal": "mae:2"}, "percentage or a fraction"),
        ({"goal": "high"}, "not understood"),
        ({"goal": float("nan")}, "not finite"),
        ({"goal": "mae:1%"}, "with labels"),
        ({"activation_bits": 4}, "8 or 16"),
    ],
)
def test_invalid_option_is_refused_before_the_search(tmp_path, keywords, message):
    study = collect_study(save_outlier_model(tmp_path), generate_normal_samples(*TOKENS, count=16), task="regression")
    with pytest.raises(calibwb.InputError, match=message):
        calibwb.tune(study, **keywords)
    assert not Study(study).list_run_names()


def test_goal_is_a_percentage_or_a_fraction(tmp_path):
    task = Study(collect_classifier(tmp_path, is_labelled=False)[1]).manifest.task
    assert Goal.parse("top1:0.5%", task) == Goal.parse("TOP1:0.005", task) == Goal(0.5, "top1")
    assert Goal.parse("30", task) == Goal(30)
