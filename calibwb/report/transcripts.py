"""The transcripts of a speech recognition run, as table rows."""

from typing import Any

from calibwb.metrics.scores import OutputScores
from calibwb.metrics.tasks.transcription import list_transcripts
from calibwb.study.storage import StoredRun


def format_transcript_rows(run: StoredRun) -> list[dict[str, Any]]:
    """Return a row for each held-out utterance, worst first. Other tasks have none."""
    entries = run.study.holdout.entries
    has_truth = run.study.manifest.task.has_truth
    rows = []
    for item in list_transcripts(OutputScores(run.scores)):
        row: dict[str, Any] = {"Sample": entries[item.sample_index].origin.replace("\\", "/").rpartition("/")[2]}
        if has_truth:
            row["Reference"] = item.reference
        row |= {"FP32": item.fp32, "INT8": item.int8, "Added word errors": item.int8_errors - item.fp32_errors}
        rows.append(row)
    return rows
