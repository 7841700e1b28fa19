"""Layer errors, task metrics, recipes and runs of `analyze`."""

import numpy as np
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

import calibwb
from calibwb.common import progress
from calibwb.study.storage import Study


def list_error_figures(run):
    layers = sorted(run.layers, key=lambda layer: layer.position)
    return [
        run.error_db,
        *(x for layer in layers for x in (layer.cumulative_db, layer.isolated_db, layer.share, *layer.range)),
    ]


def get_metrics(run):
    return {metric.name: (metric.fp32, metric.int8) for metric in run.metrics}


def compute_fp32_and_qdq_outputs(model, study):
    holdout = Study(study).holdout
    model_outputs = (compute_outputs(path, list(holdout))["y"] for path in (model, calibwb.export(study).path))
    return *model_outputs, np.array(holdout.load_ground_truth(range(len(holdout))))


@pytest.mark.parametrize("method", ["minmax", "percentile", "entropy", "mse"])
def test_figures_do_not_depend_on_order_or_batch_size(tmp_path, method):
    model = save_two_conv_model(tmp_path)
    holdout = generate_normal_samples(*IMAGE, seed=2)
    data = generate_normal_samples(*IMAGE) * np.linspace(1, 9, 64, dtype=np.float32).reshape(-1, 1, 1, 1, 1)
    runs = [
        calibwb.analyze(
            collect_study(model, data[::step], holdout[::step], name=f"study{batch}"), method=method, batch=batch
        )
        for step, batch in ((1, 64), (-1, 10), (1, 1))
    ]
    assert (
        list_error_figures(runs[1])
        == pytest.approx(list_error_figures(runs[0]), rel=1e-3)
        == list_error_figures(runs[2])
    )


def test_layer_figures_equal_brute_force(tmp_path):
    net = ModelBuilder()
    weight = net.weight(16, 16).astype(np.float32)
    study = collect_study(
        net.save(tmp_path, net.MatMul(net.input(TOKENS), weight, name="y")),
        generate_normal_samples(*TOKENS),
        holdout=16,
    )
    layer = next(layer for layer in calibwb.analyze(study, overrides=["y=-2:2"]).layers if layer.name == "y")
    plan = Study(study).load_run().plan
    x = Study(study).holdout.load(range(16)).inputs["x"]
    scale = abs(weight).max(axis=0) / 127
    quantized_weight = np.rint(weight / scale) * scale
    expected = x @ weight
    cumulative, isolated = (
        plan.activations["y"].fake_quantize(inputs @ quantized_weight)
        for inputs in (plan.activations["x"].fake_quantize(x), x)
    )
    assert (layer.cumulative_db, layer.isolated_db) == pytest.approx(
        (compute_sqnr(expected, cumulative), compute_sqnr(expected, isolated)), abs=0.01
    )
    assert layer.weights_db == pytest.approx(compute_sqnr(weight, quantized_weight), abs=0.01)
    assert layer.worst_weight_channel_db == pytest.approx(
        min(map(compute_sqnr, weight.T, quantized_weight.T)), abs=0.01
    )
    assert layer.clipped == pytest.approx((abs(x @ quantized_weight) > 2).mean(), abs=0.005)
    assert layer.max_error == pytest.approx(abs(cumulative - expected).max(), rel=1e-3)
    assert layer.cosine == pytest.approx(
        np.vdot(expected, cumulative) / np.linalg.norm(expected) / np.linalg.norm(cumulative), abs=1e-5
    )


def test_changing_method_needs_no_new_calibration(tmp_path):
    study = collect_study(save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE))
    steps = []
    with progress.register_listener(lambda step, *_: steps.append(step)):
        calibwb.analyze(study)
        assert "Calibrating" in steps
        steps.clear()
        calibwb.analyze(study, method="entropy")
    assert "Calibrating" not in steps


def test_recipe_runs_and_current_run_selection(tmp_path):
    study = collect_study(save_two_conv_model(tmp_path), generate_normal_samples(*IMAGE), target="aries")
    (tmp_path / "recipe.toml").write_text(
        'method = "mse"\nweights = "tensor"\n[[overrides]]\nlayers = "*"\nprecision = 16\n'
    )
    calibwb.analyze(study)
    int16_run = calibwb.analyze(study, recipe=tmp_path / "recipe.toml", overrides=["second=8"], name="int16")
    assert {layer.name: layer.precision for layer in int16_run.layers} == {
        "x": "int16",
        "first": "int16",
        "second": "int8",
    }
    run_list = calibwb.runs(study, diff=("minmax", "int16"))
    assert [(run.name, run.current) for run in run_list.runs] == [("minmax", True), ("int16", False)]
    assert run_list.diff.interval_db[0] < run_list.diff.gain_db < run_list.diff.interval_db[1]
    assert len(run_list.diff.samples) == 32
    assert "RAISED =" not in (study / "compiler" / "compile.py").read_text()
    calibwb.runs(study, use="int16")
    assert "'layer': 'first'" in (study / "compiler" / "compile.py").read_text()
    names = [
        calibwb.analyze(study, **options).name for options in ({}, {"zero_point": True}, {"activations": "channel"})
    ]
    assert names == ["minmax", "minmax-2", "minmax-3"]
    with pytest.raises(calibwb.InputError, match="no per-channel activations"):
        calibwb.analyze(study, target="ort", name="other", activations="channel")


def test_classification_metrics(tmp_path):
    net = ModelBuilder()
    weight = net.weight(16, 12)
    x = generate_normal_samples(1, 16, count=400)
    model = net.save(tmp_path, net.MatMul(net.input((1, 16)), weight, out="y"))
    study = collect_study(
        model, {"x": x, "label": (x[:, 0] @ weight + generate_normal_samples(12, count=400, seed=5)).argmax(axis=1)}
    )
    actual = get_metrics(calibwb.analyze(study, overrides=["x=-20:20"]))
    *model_outputs, truth = compute_fp32_and_qdq_outputs(model, study)
    fp32, int8 = (np.argsort(-output[:, 0], axis=1, kind="stable") for output in model_outputs)
    assert actual["top1"] == pytest.approx([(output[:, 0] == truth).mean() for output in (fp32, int8)])
    assert actual["top5"] == pytest.approx(
        [(output[:, :5] == truth[:, None]).any(axis=1).mean() for output in (fp32, int8)], abs=0.011
    )
    assert actual["agreement"][1] == pytest.approx((fp32[:, 0] == int8[:, 0]).mean())
    assert actual["agreement"][1] < 1


@pytest.mark.parametrize(
    ("truth", "metric", "score"), [(lambda y: y > 0, "top1", 1), (lambda y: np.rint(y), "mae", 0.25)]
)
def test_single_output_is_inferred_as_logit_or_regression(tmp_path, truth, metric, score):
    net = ModelBuilder()
    x = generate_normal_samples(1, 16, count=400)
    study = collect_study(
        net.save(tmp_path, net.MatMul(net.input((1, 16)), np.ones((16, 1)))),
        {"x": x, "label": truth(x.sum(axis=(1, 2)))},
    )
    assert get_metrics(calibwb.analyze(study))[metric][0] == pytest.approx(score, abs=0.03)


def test_segmentation_without_truth_is_scored_against_fp32(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.Conv(net.input((1, 3, 12, 12)), net.weight(4, 3, 1, 1), out="y"))
    study = collect_study(model, generate_normal_samples(1, 3, 12, 12))
    actual = get_metrics(calibwb.analyze(study))
    fp32, int8 = (output.argmax(axis=2) for output in compute_fp32_and_qdq_outputs(model, study)[:2])
    assert actual["miou"][1] == pytest.approx(
        np.mean([((fp32 == c) & (int8 == c)).sum() / ((fp32 == c) | (int8 == c)).sum() for c in range(4)])
    )


def test_embedding_and_custom_metrics(tmp_path):
    from scipy.spatial.distance import cdist

    net = ModelBuilder()
    model = net.save(tmp_path, net.dense(net.input((1, 16)), out="y"))
    study = collect_study(model, generate_normal_samples(1, 16), task="embedding")
    run = calibwb.analyze(
        study, overrides=["x=-40:40"], metric=lambda outputs, truth, fp32: -abs(outputs["y"] - fp32["y"]).max()
    )
    fp32, int8 = (output[:, 0] for output in compute_fp32_and_qdq_outputs(model, study)[:2])
    neighbours = [np.argsort(cdist(output, output, "cosine"))[:, 1:11] for output in (fp32, int8)]
    assert get_metrics(run)["cosine"][1] == pytest.approx(1 - cdist(fp32, int8, "cosine").diagonal().mean())
    assert get_metrics(run)["neighbour_recall"][1] == pytest.approx(
        np.mean([len(set(a) & set(b)) / 10 for a, b in zip(*neighbours, strict=True)])
    )
    assert get_metrics(run)["custom"] == pytest.approx((0, -abs(int8 - fp32).max(axis=1).mean()), rel=1e-4)


def test_forecast_metrics(demo, forecaster):
    run = Study(demo).load_run().record
    holdout = Study(demo).holdout
    batch = holdout.load(range(len(holdout)))
    fp32, int8 = (
        compute_outputs(path, list(holdout))["forecast"][:, 0] for path in (forecaster, calibwb.export(demo).path)
    )
    truth = np.array(batch.truths)
    naive_error = abs(np.diff(batch.inputs["past_values"][:, 0], axis=1)).mean(axis=1, keepdims=True)
    for name, error in {"mae": abs, "mse": np.square, "mase": lambda residual: abs(residual) / naive_error}.items():
        assert get_metrics(run)[name] == pytest.approx(
            [error(output - truth).mean() for output in (fp32, int8)], rel=1e-3
        )
    mean = fp32.mean(axis=1, keepdims=True)
    assert run.outputs[0].centred_db == pytest.approx(compute_sqnr(fp32 - mean, int8 - mean), abs=0.1)


def test_unconverged_ranges_are_reported(tmp_path):
    model = save_two_conv_model(tmp_path)
    scales = np.float32(3) ** np.arange(8, dtype=np.float32)
    heavy_tailed = generate_normal_samples(*IMAGE, count=8) * scales.reshape(-1, 1, 1, 1, 1)
    codes = set()
    for index in range(10):
        study = collect_study(model, heavy_tailed * (1 + index), generate_normal_samples(*IMAGE), name=f"study{index}")
        codes |= get_finding_codes(calibwb.analyze(study))
    assert {"ranges-unsettled", "validation-clipping"} <= codes
    assert get_finding_codes(calibwb.analyze(collect_study(model, generate_normal_samples(*IMAGE, count=256)))) == {
        "ranges-settled"
    }
