"""The coverage of confidence intervals, policies, the report's hashes, and decisions."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest
from builders import ModelBuilder, collect_study, generate_normal_samples, run_cli, run_cli_json

import calibwb
from calibwb.approval.gates.task_metrics import compute_loss_interval
from calibwb.approval.gates.verdicts import evaluate_interval
from calibwb.metrics.confidence_intervals import (
    assign_blocks,
    compute_quantile_interval,
    compute_ratio_interval,
    sum_by_block,
)

TRIAL_COUNT = 1500


def simulate_independent_errors(block_count, rng):
    fp32 = rng.lognormal(0, 0.7, block_count)
    return compute_loss_interval(
        "mae", fp32, fp32 * (1.01 + rng.normal(0, 0.03, block_count)), np.arange(block_count), True
    ), 1.0


def simulate_overlapping_windows(block_count, rng):
    """Errors that are sums over 96 rows, as a forecast's are, from windows that cover 608."""
    row_count = block_count * 608
    row_errors = rng.lognormal(0, 0.5, row_count + 96)
    starts = rng.choice(row_count, 256 + 8 * block_count, replace=False)
    fp32, int8 = (
        np.convolve(x, np.ones(96), "valid")[starts]
        for x in (row_errors, row_errors * (1.01 + rng.normal(0, 0.1, row_count + 96)))
    )
    return compute_loss_interval("mae", fp32, int8, assign_blocks([], starts.tolist(), 608), False), 1.0


def simulate_label_flips(block_count, rng):
    outcome = rng.choice(3, 20 * block_count, p=[0.96, 0.025, 0.015])
    return compute_loss_interval(
        "top1", 1.0 * (outcome != 2), 1.0 * (outcome != 1), np.arange(20 * block_count), True
    ), 1.0


def simulate_sqnr(block_count, rng):
    signal, noise = sum_by_block(
        np.arange(4 * block_count) % block_count,
        rng.lognormal(0, 0.6, 4 * block_count),
        0.01 * rng.lognormal(0, 0.6, 4 * block_count),
    )
    return compute_ratio_interval(signal, noise, lambda ratio: 10 * np.log10(ratio)), 20.0


def simulate_worst_samples(block_count, rng):
    return compute_quantile_interval(
        rng.normal(size=30 * block_count), np.arange(30 * block_count) % block_count, 0.05
    ), -1.6449


@pytest.mark.parametrize(
    "simulate",
    [
        simulate_independent_errors,
        simulate_overlapping_windows,
        simulate_label_flips,
        simulate_sqnr,
        simulate_worst_samples,
    ],
)
@pytest.mark.parametrize(("blocks", "min_coverage"), [(8, 0.90), (30, 0.93)])
def test_interval_coverage_and_false_pass_rate(simulate, blocks, min_coverage):
    rng = np.random.default_rng(0)
    trials = [simulate(blocks, rng) for _ in range(TRIAL_COUNT)]
    assert np.mean([interval.low <= true_value <= interval.high for interval, true_value in trials]) >= min_coverage
    at_most = simulate not in (simulate_sqnr, simulate_worst_samples)
    verdicts = [
        evaluate_interval("", interval, "", true_value + (-1e-3 if at_most else 1e-3), at_most, 100).verdict
        for interval, true_value in trials
    ]
    assert verdicts.count("pass") <= 0.05 * TRIAL_COUNT


def write_policy(directory, text):
    (directory / "policy.toml").write_text(text)
    return directory / "policy.toml"


def test_exit_code_and_files_of_each_verdict(demo, tmp_path):
    centred_gate = calibwb.signoff(demo, policy=write_policy(tmp_path, "min_centred_db = 20")).gates[1]
    for limit, verdict, code in (
        (20, "pass", 0),
        (60, "fail", 1),
        (centred_gate.value - 0.1 * (centred_gate.value - centred_gate.low), "inconclusive", 3),
    ):
        record = run_cli_json(
            "signoff", demo, "--policy", write_policy(tmp_path, f"min_centred_db = {limit}"), code=code
        )
        suite = ElementTree.parse(demo / "review" / "junit.xml").getroot()
        assert record["verdict"] == verdict == json.loads((demo / "review" / "report.json").read_text())["verdict"]
        assert (len(suite.findall("*/failure")), len(suite.findall("*/error"))) == (code == 1, code == 3)
    assert (
        "about 100.0 times as long" in record["summary"]
        and record["runs_scored"] == 2
        and 3 < record["gates"][1]["blocks"] < 10
    )


def test_optional_gates(demo, tmp_path):
    text = (
        "min_channel_db = 10\nmin_worst_samples_db = 10\nmax_slice_loss = 5\nmin_samples = "
        "1000\nmax_metric_loss = false"
    )
    gates = {item.name: item for item in calibwb.signoff(demo, policy=write_policy(tmp_path, text)).gates}
    assert {
        "Loss in MAE for synthetic_load",
        "Worst channel of forecast",
        "Worst 5% of samples of forecast",
    } <= gates.keys()
    assert "Loss in MAE" not in gates and [name for name in gates if gates[name].verdict != "pass"] == [
        "Held-out samples"
    ]
    with pytest.raises(calibwb.InputError, match="min_centered_db"):
        calibwb.signoff(demo, policy=write_policy(tmp_path, "min_centered_db = 10"))


def test_open_error_fails_and_classes_are_slices(tmp_path):
    net = ModelBuilder()
    x = generate_normal_samples(1, 16, count=512)
    model = net.save(tmp_path, net.MatMul(net.input((1, 16)), np.eye(16)[:, :2]))
    study = collect_study(model, {"x": x, "label": x[:, 0, :2].argmin(axis=1)})
    calibwb.analyze(study)
    gates = {
        item.name: item for item in calibwb.signoff(study, policy=write_policy(tmp_path, "max_slice_loss = 9")).gates
    }
    assert (gates["Open errors"].verdict, gates["Open errors"].note) == ("fail", "fp32-at-chance")
    assert "Loss in top-1 accuracy for class 1" in gates
    with pytest.raises(calibwb.InputError, match="`note`"):
        calibwb.decide(study, "approved", "Reviewer")


HASHED_FILES = (
    "study.json model/weights.bin data/holdout/input0.bin runs/tuned/plan.json runs/tuned/scores.npz "
    "compiler/calib/000003.npy host/post.onnx review/report.html ../policy.toml ../model.mxq"
)


def test_verify_detects_every_change(demo, tmp_path):
    (tmp_path / "model.mxq").write_bytes(b"compiled")
    calibwb.signoff(demo, policy=write_policy(tmp_path, "min_samples = 10"), compiled=tmp_path / "model.mxq")
    calibwb.decide(demo, "approved", "Reviewer", "Fine.")
    assert calibwb.verify(shutil.copytree(demo, tmp_path / "moved")).intact
    for name in HASHED_FILES.split():
        before = (demo / name).read_bytes()
        (demo / name).write_bytes(before + (b"0" if name.endswith(".toml") else b" "))
        result = calibwb.verify(demo)
        assert not result.intact and bool(result.decisions[0].stale) == ("report" not in name), name
        with pytest.raises(calibwb.InputError, match="out of date"):
            calibwb.decide(demo, "approved", "Another")
        (demo / name).write_bytes(before)
    for name, old, new in (
        ("approvals.jsonl", "Reviewer", "Somebody"),
        ("review/report.json", '"verdict": "pass"', '"verdict": "fail"'),
    ):
        before = (demo / name).read_text()
        (demo / name).write_text(before.replace(old, new))
        assert run_cli("signoff", demo, "--verify").returncode == 1
        (demo / name).write_text(before)
    assert run_cli("signoff", demo, "--verify").returncode == 0
    (demo / "approvals.jsonl").unlink()
    assert not calibwb.verify(demo).intact


def test_stale_approval_stays_in_the_log(demo):
    calibwb.decide(demo, "approved", "Reviewer")
    calibwb.runs(demo, use="minmax")
    assert {"compiler", "plan"} <= set(calibwb.signoff(demo).decisions[0].stale)
    assert "Stale" in (demo / "review" / "report.html").read_text()


def test_only_the_current_deliverable_run_can_pass(demo):
    calibwb.signoff(demo, run="minmax")
    with pytest.raises(calibwb.InputError, match="Switch with `runs"):
        calibwb.decide(demo, "approved", "Reviewer", run="minmax")
    calibwb.analyze(demo, overrides=["head=-6:6"])
    assert calibwb.signoff(demo).gates[-1].note == "not-deliverable"


def test_second_integer_output_is_gated(tmp_path):
    net = ModelBuilder()
    scores = net.dense(net.input((1, 16)))
    study = collect_study(
        net.save(tmp_path, scores, net.Cast(net.Mul(scores, 50.0), to=7, out="ids")),
        generate_normal_samples(1, 16, count=256),
    )
    calibwb.analyze(study)
    assert [item.name for item in calibwb.signoff(study).gates if item.verdict == "fail"] == [
        "Values of ids unlike FP32's"
    ]


def test_changed_compiler_model_fails(demo):
    shutil.copy(demo / "source" / "model.onnx", demo / "compiler" / "model.onnx")
    assert calibwb.signoff(demo).gates[-1].note == "compiler-changed"


def test_concurrent_decisions_are_all_recorded(demo):
    with ThreadPoolExecutor() as threads:
        processes = list(
            threads.map(
                lambda index: run_cli("signoff", demo, "--approve" if index else "--reject", f"Reviewer {index}"),
                range(3),
            )
        )
    result = calibwb.verify(demo)
    assert [item.returncode for item in processes] == [0] * 3 and result.intact
    assert sorted(item.name for item in result.decisions) == ["Reviewer 0", "Reviewer 1", "Reviewer 2"]
