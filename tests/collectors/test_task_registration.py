"""A new task is one file and one entry in the registry."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import ModelBuilder, compute_outputs, compute_sqnr, generate_normal_samples

import calibwb
from calibwb.samples.sample_store import SampleStore
from calibwb.study.paths import StudyPaths

TASK_SOURCE = """
import numpy as np

from calibwb.metrics.tasks.base import MetricSpec, TaskDefinition


class Counting(TaskDefinition):
    metrics = {"count_error": MetricSpec("count error", is_score=False)}
    default_policy = {"max_metric_loss": 7.0, "min_centred_db": 12.0}
    uses_labels = True

    @classmethod
    def supports_output(cls, graph, name):
        return graph.get_size(name) == 8

    def accepts_labels(self, output_size, label_size):
        return label_size == 1

    def compute_output_weights(self, mean_energies):
        return {name: float(name == self.task.output) for name in mean_energies}

    def score_batch(self, batch, scores):
        counts = [self.predict(output).sum(axis=1) for output in (batch.fp32, batch.int8)]
        scores.add_metric("count_error", *np.abs(counts - batch.truth.ravel()))
"""
SCRIPT = """
import json

import calibwb

calibwb.collect("model.onnx", "data.npz", "study", task="counting", target="ort")
run = calibwb.analyze("study")
calibwb.export("study", "int8.onnx")
report = calibwb.signoff("study", policy="policy.toml")
result = {
    "error_db": run.error_db,
    "metrics": {metric.name: [metric.fp32, metric.int8] for metric in run.metrics},
    "limits": {gate.name: gate.limit for gate in report.gates},
    "is_intact": calibwb.verify("study").intact,
}
print(json.dumps(result))
"""


def install_task(directory):
    """Copy the package into `directory`, and add the task `counting` to the copy."""
    package = shutil.copytree(Path(calibwb.__file__).parent, directory / "calibwb")
    (package / "metrics/tasks/counting.py").write_text(TASK_SOURCE)
    registry = package / "metrics/tasks/registry.py"
    source = registry.read_text().replace("\nDEFINITIONS", "from .counting import Counting\nDEFINITIONS")
    registry.write_text(source.replace('    "none":', '    "counting": Counting,\n    "none":'))


def test_new_task_defines_metric_gates_and_objective(tmp_path):
    install_task(tmp_path)
    net = ModelBuilder()
    x = net.input((1, 16))
    weight = net.weight(16, 8)
    model = net.save(tmp_path, net.Exp(net.dense(x, outputs=4), out="other"), net.MatMul(x, weight, out="density"))
    model = model.rename(tmp_path / "model.onnx")
    samples = generate_normal_samples(1, 16, count=256)
    labels = (samples[:, 0] @ weight).sum(axis=1) + generate_normal_samples(1, count=256, seed=3)[:, 0]
    np.savez(tmp_path / "data.npz", x=samples, label=labels)
    (tmp_path / "policy.toml").write_text("min_centred_db = 14")

    process = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )

    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    holdout = SampleStore(StudyPaths(tmp_path / "study").holdout)
    fp32, int8 = (compute_outputs(path, list(holdout))["density"] for path in (model, tmp_path / "int8.onnx"))
    truth = np.ravel(holdout.load_ground_truth(range(len(holdout))))
    expected_errors = [np.abs(output.sum(axis=(1, 2)) - truth).mean() for output in (fp32, int8)]
    assert result["metrics"]["count_error"] == pytest.approx(expected_errors, rel=1e-3)
    assert result["error_db"] == pytest.approx(compute_sqnr(fp32, int8), abs=0.05)
    assert result["limits"]["Loss in count error"] == 7
    assert result["limits"]["Centred SQNR of density"] == 14
    assert result["is_intact"]
