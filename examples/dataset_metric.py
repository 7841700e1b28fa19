"""A metric of the whole data set: calibwb analyze study --metric examples/dataset_metric.py:MacroF1"""

import numpy as np


class MacroF1:
    """The mean F1 score over the labelled classes of a classifier."""

    name = "macro_f1"
    title = "macro F1"

    def compute_statistics(
        self, outputs: dict[str, np.ndarray], truth: np.ndarray, fp32_outputs: dict[str, np.ndarray]
    ) -> list[float]:
        logits = next(iter(outputs.values()))
        return [truth.item(), float(logits.argmax())]

    def compute_value(self, rows: np.ndarray) -> float:
        labels, predicted = rows.T
        scores = [
            2
            * np.sum((labels == label) & (predicted == label))
            / (np.sum(labels == label) + np.sum(predicted == label))
            for label in np.unique(labels)
        ]
        return float(np.mean(scores))
