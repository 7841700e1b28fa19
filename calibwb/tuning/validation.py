"""Score a quantized model on the validation split, and measure the noise of a comparison between two."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit

from calibwb.analysis.error_jobs import compute_output_energy, compute_output_error
from calibwb.graph import op_traits
from calibwb.graph.ir import Arrays, Graph
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.sqnr import compute_sqnr_db
from calibwb.quantization.simulator import FakeQuantModel, FloatModel
from calibwb.samples.sample_store import Batch
from calibwb.tuning.objective import ReferenceOutputCache, TuningObjective

# Windows and frames that are close in time are correlated, so they are resampled in contiguous blocks.
_MAX_TIME_BLOCKS = 16
# One standard error of a normal distribution.
_CONFIDENCE = 0.84
_MIN_OUTPUT_VALUES = 192
_MAX_REPLICATES = 8
_DITHERED_TENSOR_COUNT = 6
# In units of the scale. Its variance is 1% of a rounding's.
_DITHER_AMPLITUDE = 0.05


@dataclass(frozen=True)
class ValidationScores:
    """The result of a `ValidationJob`."""

    accumulator: Accumulator

    def record_batch(self, batch: Batch, signal: float, noise: float, objective_errors: np.ndarray) -> None:
        self.accumulator.update("sum:energies", [signal, noise])
        self.accumulator.update("rows:index", batch.indices)
        self.accumulator.update("rows:time", [-1 if entry.time is None else entry.time for entry in batch.entries])
        self.accumulator.update("rows:objective", np.broadcast_to(objective_errors, len(batch.indices)))

    @property
    def sqnr_db(self) -> float:
        return compute_sqnr_db(*self.accumulator["sum:energies"])

    @property
    def objective_db(self) -> float:
        """The SQNR with the task's weights on the error."""
        return compute_sqnr_db(self.accumulator["sum:energies"][0], self.accumulator["rows:objective"].sum())

    def compute_block_errors(self) -> np.ndarray:
        """Return the objective's error for each sample or, if the samples have times, for each block of them."""
        errors = self.accumulator.get_rows("objective")
        times = self.accumulator.get_rows("time")
        if times.min() < 0:
            return errors
        blocks = np.array_split(errors[np.argsort(times, kind="stable")], min(len(errors), _MAX_TIME_BLOCKS))
        return np.array([block.sum() for block in blocks])

    def estimate_noise_db(self, baseline: "ValidationScores") -> float:
        """Return the gain over `baseline` that chance explains: a paired jackknife's standard error, by Student's t."""
        errors = np.stack([baseline.compute_block_errors(), self.compute_block_errors()])
        block_count = errors.shape[1]
        if block_count < 2:
            return math.inf
        remainders = errors.sum(axis=1, keepdims=True) - errors
        gains = [compute_sqnr_db(before, after) for before, after in remainders.T]
        return float(np.std(gains) * math.sqrt(block_count - 1) * stdtrit(block_count - 1, _CONFIDENCE))


def choose_replicate_count(reference: FloatModel, sample_count: int) -> int:
    """Return more than 1 if the outputs hold few independent values, so that their error is mostly chance."""
    graph = reference.graph
    value_count = 0
    for name in reference.probes:
        node = graph.producers.get(name)
        while node and node.op in op_traits.REORDERING:
            node = graph.producers.get(node.inputs[0])
        row_size = 1
        if node and node.op == "Softmax" and (shape := graph.get_shape(node.output)):
            # Few of a row's probabilities are large enough to count.
            row_size = shape[node.attrs.get("axis", -1)]
        value_count += graph.get_size(name) // max(row_size, 1)
    return min(math.ceil(_MIN_OUTPUT_VALUES / max(value_count * sample_count, 1)), _MAX_REPLICATES)


@dataclass
class ValidationJob:
    """Measure the output error, plain and with the weights of the task, as a mean over replicates.

    Each further replicate dithers the first quantizers. That adds no measurable noise, but it flips a few roundings,
    and a few layers later all rounding errors differ.
    """

    simulation: FakeQuantModel
    objective: TuningObjective
    reference_outputs: ReferenceOutputCache
    replicate_count: int = 1
    title: str = "Validating"

    @property
    def graph(self) -> Graph:
        return self.simulation.reference.graph

    def measure(self, batch: Batch, accumulator: Accumulator, actual: Arrays | None = None) -> None:
        """Record `batch`. A closed loop passes the quantized model's outputs as `actual`."""
        expected = self.reference_outputs.load_or_run(self.simulation.reference, batch)
        replicates = [actual or self.simulation.run(batch.inputs)]
        replicates += [self._run_dithered(batch.inputs, seed) for seed in range(1, self.replicate_count)]
        probe_weights = self.objective.probe_weights
        noise, objective_errors = (
            np.mean([compute_output_error(expected, outputs, weights) for outputs in replicates], axis=0)
            for weights in (probe_weights, self.objective.compute_weights(expected))
        )
        signal = compute_output_energy(expected, probe_weights)
        ValidationScores(accumulator).record_batch(batch, signal, noise.sum(), objective_errors)

    def _run_dithered(self, inputs: Arrays, seed: int) -> Arrays:
        simulation = self.simulation
        encodings = (item for item in simulation.plan.activations.items() if item[1].is_8_bit)
        scales = {name: float(encoding.scale.min()) for name, encoding in islice(encodings, _DITHERED_TENSOR_COUNT)}
        generator = np.random.default_rng(seed)

        def dither_and_quantize(name: str, x: Any) -> Any:
            if name in scales:
                offsets = generator.uniform(-_DITHER_AMPLITUDE, _DITHER_AMPLITUDE, x.shape[1:]) * scales[name]
                x = x + torch.as_tensor(offsets, dtype=x.dtype, device=x.device)
            return simulation.fake_quantize_activation(name, x)

        return simulation.integer_executor.run(inputs, dither_and_quantize)
