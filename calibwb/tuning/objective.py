"""The error that tuning minimizes: the squared output error, with each element weighted as the task defines."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from calibwb.analysis.error_jobs import compute_probe_gradients
from calibwb.engine.executor import to_arrays
from calibwb.engine.kernel_builder import Values
from calibwb.graph.ir import Arrays
from calibwb.metrics.tasks import TaskSpec
from calibwb.quantization.simulator import FloatModel
from calibwb.samples.sample_store import Batch
from calibwb.samples.stretches import list_result_outputs

_MAX_CACHED_BYTES = 2**27


@dataclass(frozen=True)
class TuningObjective:
    """`probe_weights` holds the weight of each probe for which the task defines no elementwise weights."""

    task: TaskSpec
    probe_weights: dict[str, float]

    def without_states(self, state: Mapping[str, str]) -> "TuningObjective":
        """Return the objective of a closed loop, in which a state counts only through its effect on later frames."""
        names = list_result_outputs(self.probe_weights, state)
        return replace(self, probe_weights={name: self.probe_weights[name] for name in names})

    def compute_weights(self, expected: Values) -> dict[str, Tensor | float]:
        """Return each probe's weights for a batch of FP32 outputs, as a tensor of its shape or as one number."""
        arrays = to_arrays({name: torch.as_tensor(expected[name]) for name in self.probe_weights})
        weights: dict[str, Tensor | float] = dict(self.probe_weights)
        definition = self.task.definition
        samples = [
            definition.compute_error_weights(dict(zip(arrays, sample, strict=True)), self.probe_weights)
            for sample in zip(*arrays.values(), strict=False)
        ]
        for name in {name for sample in samples for name in sample}:
            fallback = np.full(arrays[name].shape[1:], self.probe_weights[name])
            stacked = np.stack([sample.get(name, fallback) for sample in samples], dtype=np.float32)
            weights[name] = torch.from_numpy(stacked).to(torch.as_tensor(expected[name]).device)
        return weights

    def compute_gradients(
        self, reference: FloatModel, batch: Batch, names: list[str]
    ) -> tuple[Values, dict[str, Tensor], dict[str, Tensor]]:
        """Return the result of `compute_probe_gradients` for this objective."""
        return compute_probe_gradients(reference, batch, names, self.probe_weights, self.compute_weights)


@dataclass
class ReferenceOutputCache:
    """The FP32 outputs of batches, up to a fixed total size. They are the same for every rewrite of a model."""

    _outputs: dict[tuple[str, ...], Arrays] = field(default_factory=dict)
    _byte_count: int = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A cluster's worker starts with an empty cache."""
        return type(self), ()

    def load_or_run(self, reference: FloatModel, batch: Batch) -> Arrays:
        key = tuple(entry.id for entry in batch.entries)
        outputs = self._outputs.get(key)
        if outputs is None or not outputs.keys() >= set(reference.probes):
            outputs = reference.executor.run(batch.inputs)
            self._byte_count += sum(array.nbytes for array in outputs.values())
            if self._byte_count <= _MAX_CACHED_BYTES:
                self._outputs[key] = outputs
        return outputs
