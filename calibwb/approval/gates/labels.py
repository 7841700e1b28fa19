"""Gates on the classes that INT8 predicts, and on whether the labels belong to the FP32 model."""

from collections.abc import Iterator

import numpy as np

from calibwb.approval.evidence import Evidence
from calibwb.approval.gates.verdicts import GateResult, Verdict, evaluate_count
from calibwb.common.formatting import format_name_list
from calibwb.metrics.chance import (
    compare_with_chance,
    compute_rank_correlation,
    find_renumbered_classes,
    find_rescaled_targets,
)
from calibwb.metrics.confidence_intervals import compute_ratio_interval, sum_by_block
from calibwb.metrics.output_error import compute_task_metrics
from calibwb.metrics.output_parts import MAX_HEAD_CHANNELS
from calibwb.metrics.tasks.base import sketch_positions
from calibwb.metrics.tasks.classification import LABELS_FIX

_MAX_TESTED_SAMPLES = 2048
# With fewer labelled samples, a result at chance may come from a weak model.
_MIN_CONCLUSIVE_SAMPLES = 100
_MAX_BASELINE_ERROR_RATIO = 2
_MAX_NAIVE_ERROR_PERCENT = 125
_MAX_NAIVE_SAMPLES = 512
# A class vanishes if INT8 predicts it at most this fraction as often as FP32.
_VANISHED_FRACTION = 0.1
_MIN_CLASS_SAMPLES = 3
_MIN_FLIP_RATE = 0.01
_FALSE_ALARM_RATE = 0.01
# A target is tested alone if the correlation that its predictions imply is this many standard errors.
_MIN_TARGET_STANDARD_ERRORS = 6


def evaluate_label_gates(evidence: Evidence) -> Iterator[GateResult]:
    yield from _evaluate_vanished_classes(evidence)
    yield from evaluate_fp32_gates(evidence)


def evaluate_fp32_gates(evidence: Evidence) -> Iterator[GateResult]:
    """Yield the gates on the FP32 model against the labels, which no change of the quantization affects."""
    yield from _evaluate_fp32_metric(evidence)
    definition = evidence.task.definition
    if not definition.tests_label_dependence:
        yield from _evaluate_naive_baseline(evidence)
        return
    predicted, truth = _load_sketches(evidence)
    if len(truth) < 2:
        return
    yield _evaluate_chance(predicted, truth, definition.predicts_classes)
    if definition.predicts_classes:
        pairs = [f"label {label:g} as class {index:g}" for label, index in find_renumbered_classes(predicted, truth)]
        note = f"The FP32 model consistently predicts {format_name_list(pairs)}. Number the labels as the model does."
        yield evaluate_count("Labels in another numbering", len(pairs), "classes", note)
    else:
        yield from _evaluate_target_chance(predicted, truth)
        yield from _evaluate_baseline(predicted, truth)
        yield _evaluate_units(predicted, truth)


def _evaluate_fp32_metric(evidence: Evidence) -> Iterator[GateResult]:
    """With the wrong labels or decoder both models score nothing, and the loss is 0."""
    specs = evidence.task.definition.metrics
    if all(spec.fp32_limit is None for spec in specs.values()):
        return
    for metric in compute_task_metrics(evidence.scores, evidence.task):
        spec = specs.get(metric.name)
        if spec is None or spec.fp32_limit is None:
            continue
        has_failed = spec.compute_loss(spec.fp32_limit, metric.fp32) > 0
        note = "Check that the labels belong to these samples and to this model, and check the preprocessing."
        yield GateResult(
            name=f"FP32 {spec.title}",
            verdict="fail" if has_failed else "pass",
            value=100 * metric.fp32,
            unit="%",
            limit=100 * spec.fp32_limit,
            at_most=not spec.is_score,
            note=note if has_failed else "",
        )
        return


def _evaluate_vanished_classes(evidence: Evidence) -> Iterator[GateResult]:
    from scipy.special import bdtr

    counts = evidence.task.definition.get_class_counts(evidence.output_scores)
    if counts is None or not counts.fp32.any():
        return
    is_lost = (counts.int8 <= _VANISHED_FRACTION * counts.fp32) & (counts.sample_count >= _MIN_CLASS_SAMPLES)
    # Among many rare classes, one may lose all its samples to the flips that every class has.
    other_loss = np.maximum(counts.fp32 - counts.int8, 0)[~is_lost].sum()
    flip_rate = max(other_loss / max(counts.fp32[~is_lost].sum(), 1), _MIN_FLIP_RATE)
    p_values = bdtr(np.floor(_VANISHED_FRACTION * counts.sample_count), counts.sample_count, 1 - flip_rate)
    candidate_count = np.count_nonzero(counts.sample_count >= _MIN_CLASS_SAMPLES)
    vanished = [
        f"class {counts.classes[index]} (FP32 {counts.fp32[index]:,}, INT8 {counts.int8[index]:,})"
        for index in np.flatnonzero(is_lost & (p_values * candidate_count < _FALSE_ALARM_RATE))
    ]
    note = (
        f"INT8 almost never predicts {format_name_list(vanished)}. Calibrate on samples of every class "
        "(`sampling='stratified'`), or set the last layers to int16 with `overrides`."
    )
    yield evaluate_count("Classes that vanish", len(vanished), "classes", note)


def _load_sketches(evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """Return FP32's predictions and the labels of distinct labelled samples, each as [samples, positions]."""
    scores = evidence.output_scores
    sketches = scores.get_prediction_sketches()
    classes = scores.get_predicted_classes()
    if sketches is not None:
        predictions = dict(enumerate(sketches))
    else:
        # A run without sketches has the kept outputs and, for one label a sample, every predicted class.
        predict = evidence.task.definition.predict
        kept = scores.get_kept_outputs()
        predictions = {index: sketch_positions(predict(pair[:1]))[0] for index, pair in kept.items()}
        if classes is not None and all(len(row) == 1 for row in predictions.values()):
            predictions = dict(enumerate(classes[:, :1]))
    predicted_rows = []
    truth_rows: list[np.ndarray] = []
    for index in filter(predictions.__contains__, evidence.distinct_indices):
        truth = evidence.load_truth(index)
        if truth is not None and np.isfinite(truth).any():
            predicted_rows.append(predictions[index])
            truth_rows.append(sketch_positions(truth[None])[0])
        if len(truth_rows) == _MAX_TESTED_SAMPLES:
            break
    return np.array(predicted_rows, np.float64), np.array(truth_rows, np.float64)


def _evaluate_chance(predicted: np.ndarray, truth: np.ndarray, predicts_classes: bool) -> GateResult:
    result = compare_with_chance(predicted, truth, predicts_classes)
    verdict: Verdict
    if result.score > result.significant_score:
        verdict = "pass"
    elif result.score > result.suggestive_score or len(truth) < _MIN_CONCLUSIVE_SAMPLES:
        verdict = "inconclusive"
    else:
        verdict = "fail"
    quantity = "accuracy" if predicts_classes else "rank correlation with the labels"
    note = f"FP32's {quantity}, against what shuffled labels reach"
    return GateResult(
        name="FP32 above chance",
        verdict=verdict,
        value=100 * result.score,
        unit="%",
        limit=round(100 * result.significant_score, 1),
        at_most=False,
        samples_needed=max(2 * len(truth), _MIN_CONCLUSIVE_SAMPLES) if verdict == "inconclusive" else None,
        note=note if verdict == "pass" else f"{note}. {LABELS_FIX}",
    )


def _evaluate_target_chance(predicted: np.ndarray, truth: np.ndarray) -> Iterator[GateResult]:
    """Test the least correlated target alone, since the others keep the mean correlation above chance.

    A fitted model's correlation is the ratio of the standard deviations of its predictions and of the labels. A target
    that the model does not claim to predict has a small ratio, and is left out.
    """
    if not 1 < truth.shape[1] <= MAX_HEAD_CHANNELS:
        return
    z_scores = {}
    for index, (predictions, labels) in enumerate(zip(predicted.T, truth.T, strict=True)):
        is_known = np.isfinite(predictions) & np.isfinite(labels)
        root_count = np.count_nonzero(is_known) ** 0.5
        if root_count < _MIN_TARGET_STANDARD_ERRORS:
            continue
        if root_count * predictions[is_known].std() > _MIN_TARGET_STANDARD_ERRORS * labels[is_known].std() > 0:
            z_scores[index] = root_count * compute_rank_correlation(predictions[is_known], labels[is_known])
    if z_scores:
        index = min(z_scores, key=z_scores.__getitem__)
        result = _evaluate_chance(predicted[:, [index]], truth[:, [index]], predicts_classes=False)
        yield result.replace(name="FP32 above chance in every target", note=f"Target {index}: {result.note}")


def _evaluate_naive_baseline(evidence: Evidence) -> Iterator[GateResult]:
    """Fail if FP32's MAE is significantly above the naive baseline's, since a loss relative to it then says little."""
    rows = evidence.output_scores.get_metric("mae")
    if rows is None:
        return
    holdout = evidence.study.holdout
    labelled_indices = np.flatnonzero(np.isfinite(rows[:, 0])).tolist()
    indices = holdout.select_subset(_MAX_NAIVE_SAMPLES, labelled_indices)
    naive_errors = []
    for index in indices:
        batch = holdout.load([index])
        main_input = batch.inputs[evidence.study.manifest.main_input]
        errors = evidence.task.definition.compute_naive_mae(main_input, np.array(batch.truths), batch.frames)
        if errors is None:
            return
        naive_errors.append(errors[0])
    if not sum(naive_errors) > 0:
        return
    sums = sum_by_block(evidence.blocks[indices], 100 * rows[indices, 0], np.array(naive_errors))
    interval = compute_ratio_interval(*sums)
    has_failed = interval.low > _MAX_NAIVE_ERROR_PERCENT
    note = "Repeating each window's mean is more accurate than FP32. Check `normalize`, `columns` and `eval_data`."
    yield GateResult(
        name="FP32 error relative to a naive forecast",
        verdict="fail" if has_failed else "pass",
        value=interval.value,
        unit="%",
        limit=_MAX_NAIVE_ERROR_PERCENT,
        at_most=True,
        note=note if has_failed else "FP32's MAE over that of the window's mean; only a significant excess fails",
    )


def _evaluate_units(predicted: np.ndarray, truth: np.ndarray) -> GateResult:
    """Labels on a larger scale than the output dominate the MAE of both models, which hides the loss."""
    is_pooled = truth.shape[1] > MAX_HEAD_CHANNELS
    if is_pooled:
        predicted = predicted.reshape(-1, 1)
        truth = truth.reshape(-1, 1)
    targets = [
        f"{slope:.3g} times " + ("the output" if is_pooled else f"target {index}")
        for index, slope in find_rescaled_targets(predicted, truth).items()
    ]
    note = f"The labels are about {format_name_list(targets)} in FP32. Give labels in the units of the model's output."
    return evaluate_count("Labels in other units", len(targets), "targets", note)


def _evaluate_baseline(predicted: np.ndarray, truth: np.ndarray) -> Iterator[GateResult]:
    """Labels in other units correlate with the predictions, but make any loss in the task metric look small."""
    is_known = np.isfinite(truth) & np.isfinite(predicted)
    column_means = np.where(is_known, truth, 0).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1)
    baseline_error = np.abs(truth - column_means)[is_known].sum()
    if not baseline_error:
        return
    percent = round(100 * np.abs(truth - predicted)[is_known].sum() / baseline_error)
    note = "The labels' mean is a far better prediction than FP32's. Give labels in the units of the model's output."
    yield evaluate_count("FP32 error relative to a constant", percent, "%", note, 100 * _MAX_BASELINE_ERROR_RATIO)
