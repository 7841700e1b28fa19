"""Text normalization, error rates and their intervals."""

import numpy as np
import pytest

from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.confidence_intervals import compute_bootstrap_interval
from calibwb.metrics.scores import OutputScores
from calibwb.metrics.tasks import TaskSpec
from calibwb.metrics.tasks.transcription import add_transcripts, list_transcripts
from calibwb.metrics.transcription.text import normalize_text

DEFINITION = TaskSpec(kind="transcription").definition


def score_transcripts(utterances):
    scores = OutputScores(Accumulator())
    indices = np.arange(len(utterances))
    scores.add_indices(indices)
    add_transcripts(scores, indices, [[texts] for texts in utterances])
    return scores


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  'Don\N{RIGHT SINGLE QUOTATION MARK}t,' he said:\nSixty-nine!", "don't he said sixty nine"),
        ("STRASSE Straße", "strasse strasse"),
        ("नमस्ते दुनिया।", "नमस्ते दुनिया"),
    ],
)
def test_normalization(text, expected):
    assert normalize_text(text) == expected


def test_error_rates_are_ratios_of_sums():
    scores = score_transcripts([("a b c d", "A, b c d.", "a c d"), ("é", "x", "x y z"), ("", "", "q")])
    metrics = DEFINITION.compute_dataset_metrics(scores)
    assert metrics["wer"] == pytest.approx([1 / 5, 5 / 5])
    assert metrics["cer"] == pytest.approx([1 / 8, 8 / 8])
    assert [(item.reference, item.int8) for item in list_transcripts(scores)] == [
        ("é", "x y z"),
        ("a b c d", "a c d"),
        ("", "q"),
    ]


def simulate_utterance(rng, added_error_rate):
    """Utterances differ in length and in their error rate, whose mean is `added_error_rate`."""
    words = np.array([f"w{index}" for index in range(rng.integers(3, 30))])
    is_added_error = rng.random(len(words)) < added_error_rate * rng.exponential()
    return " ".join(words), " ".join(words), " ".join(np.where(is_added_error, "x", words))


@pytest.mark.parametrize("added_error_rate", [0.002, 0.05])
def test_interval_covers_true_wer_increase(added_error_rate):
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(100):
        scores = score_transcripts([simulate_utterance(rng, added_error_rate) for _ in range(24)])
        compute_rates = DEFINITION.prepare_weighted_metrics(scores)
        interval = compute_bootstrap_interval(
            lambda weights, compute_rates=compute_rates: np.diff(compute_rates(weights)["wer"]).item(),
            np.ones(24),
            np.arange(24),
            200,
            DEFINITION.get_metric_resolution(scores, "wer"),
        )
        covered_count += interval.low <= added_error_rate <= interval.high
    assert covered_count >= 90
