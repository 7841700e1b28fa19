"""Speech recognition: word and character error rates of the decoded output."""

from dataclasses import dataclass

import numpy as np

from calibwb.graph.ir import Shape
from calibwb.metrics.scores import OutputScores
from calibwb.metrics.tasks.base import ChannelRole, MetricSpec, TaskBatch, TaskDefinition, WeightedMetrics
from calibwb.metrics.transcription import text

_ERROR_COUNTERS = {"wer": text.count_word_errors, "cer": text.count_character_errors}
# The columns of the statistics of each error rate, which have one row per utterance.
_FP32_ERRORS, _INT8_ERRORS, _REFERENCE_LENGTH = range(3)
_TRANSCRIPTS = "transcripts"
_SEPARATOR = "\0"


@dataclass(frozen=True)
class TranscriptComparison:
    """One utterance of the held-out sample `sample_index`, and each model's word errors against `reference`."""

    sample_index: int
    reference: str
    fp32: str
    int8: str
    fp32_errors: int
    int8_errors: int


class Transcription(TaskDefinition):
    """An error rate is the sum of all edit distances over the sum of all reference lengths."""

    metrics = {
        "wer": MetricSpec("WER", is_score=False, is_error_rate=True, fp32_limit=0.9),
        "cer": MetricSpec("CER", is_score=False, is_error_rate=True),
    }
    uses_labels = True

    def get_channel_role(self, shape: Shape) -> ChannelRole:
        return "joint"

    def score_batch(self, batch: TaskBatch, scores: OutputScores) -> None:
        decoder = self.task.text_decoder
        if decoder is None:
            raise ValueError("A transcription task needs a text_decoder.")
        samples = []
        for row, entry in enumerate(batch.entries):
            fp32 = decoder.transcribe(batch.fp32[row], batch.cache_directory)
            is_equal = np.array_equal(batch.fp32[row], batch.int8[row])
            int8 = fp32 if is_equal else decoder.transcribe(batch.int8[row])
            truth = batch.truths[row] if self.task.has_truth else None
            references = fp32 if truth is None else text.decode_transcripts(truth)
            # The last batch of a model with a fixed batch size is filled with repeats.
            utterance_count = round(entry.filled * len(fp32))
            samples.append(list(zip(references, fp32, int8, strict=True))[:utterance_count])
        add_transcripts(scores, batch.indices, samples)

    def prepare_weighted_metrics(self, scores: OutputScores) -> WeightedMetrics | None:
        statistics = {name: counts for name in self.metrics if (counts := scores.get_statistics(name))}

        def compute_error_rates(weights: np.ndarray) -> dict[str, tuple[float, float]]:
            rates = {}
            for name, counts in statistics.items():
                sums = counts.compute_weighted_sum(weights)
                length = sums[_REFERENCE_LENGTH] or np.nan
                rates[name] = sums[_FP32_ERRORS] / length, sums[_INT8_ERRORS] / length
            return rates

        return compute_error_rates if statistics else None

    def get_metric_resolution(self, scores: OutputScores, metric: str) -> float:
        counts = scores.get_statistics(metric)
        return 1 / max(int(counts.rows[:, _REFERENCE_LENGTH].sum()), 1) if counts else 0.0


def add_transcripts(scores: OutputScores, indices: np.ndarray, samples: list[list[tuple[str, str, str]]]) -> None:
    """Store each sample's utterances, given as the reference, FP32 and INT8 transcripts, with their error counts."""
    for name, count_errors in _ERROR_COUNTERS.items():
        counts = [
            [(count_errors(reference, fp32)[0], *count_errors(reference, int8)) for reference, fp32, int8 in utterances]
            for utterances in samples
        ]
        scores.add_statistics(name, indices, [np.array(rows, np.int64) for rows in counts])
    encoded = [
        _SEPARATOR.join(item.replace(_SEPARATOR, "") for texts in utterances for item in texts).encode()
        for utterances in samples
    ]
    scores.add_statistics(_TRANSCRIPTS, indices, [np.frombuffer(content, np.uint8) for content in encoded])


def list_transcripts(scores: OutputScores) -> list[TranscriptComparison]:
    """Return the stored utterances, first those to which INT8 adds the most word errors. No decoder runs."""
    transcripts = scores.get_statistics(_TRANSCRIPTS)
    word_errors = scores.get_statistics("wer")
    if transcripts is None or word_errors is None:
        return []
    comparisons = []
    for index in scores.get_indices().tolist():
        texts = transcripts.get_sample(index).tobytes().decode().split(_SEPARATOR)
        for row, (fp32_errors, int8_errors, _) in enumerate(word_errors.get_sample(index).tolist()):
            reference, fp32, int8 = texts[3 * row : 3 * row + 3]
            comparisons.append(TranscriptComparison(index, reference, fp32, int8, fp32_errors, int8_errors))
    return sorted(comparisons, key=lambda item: (item.fp32_errors - item.int8_errors, item.fp32 == item.int8))
