"""The saturation and magnitude of each quantized activation, on new samples and on the held-out ones."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from calibwb.analysis.drift.records import LayerDrift
from calibwb.analysis.job_results import CumulativeErrorResult
from calibwb.analysis.session import QuantizationSession
from calibwb.graph.ir import Graph
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.sqnr import compute_sqnr_db
from calibwb.quantization.qparams import Encoding
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.quantization.tensor_reducers import flatten_in_memory_order
from calibwb.samples.sample_store import Batch, SampleStore
from calibwb.study.storage import StoredRun

_MIN_HOLDOUT_SAMPLES = 256


@dataclass
class SaturationJob:
    """For each integer activation, sum its FP32 values, those over half a scale outside its bounds, and its energy."""

    simulation: FakeQuantModel
    title: str

    @property
    def graph(self) -> Graph:
        return self.simulation.reference.graph

    def measure(self, batch: Batch, accumulator: Accumulator) -> None:
        def record_tensor(name: str, x: Any) -> Any:
            encoding = self.simulation.plan.activations.get(name)
            if encoding and encoding.is_integer and x.numel():
                values = flatten_in_memory_order(x)
                energy = float(values.dot(values))
                if not math.isfinite(energy):
                    energy = float(values.nan_to_num(0, 0, 0).double().square().sum())
                accumulator.update(f"sum:saturation:{name}", [len(values), _count_saturated(x, encoding), energy])
            return x

        executor = self.simulation.reference.executor
        with torch.inference_mode():
            executor.run_layers(executor.load_inputs(batch.inputs), hook=record_tensor)


def _count_saturated(x: Tensor, encoding: Encoding) -> int:
    scale, zero_point = encoding.broadcast_params(x.ndim - 1)
    min_integer, max_integer = encoding.limits
    low = torch.as_tensor(scale * (min_integer - 0.5 - zero_point), device=x.device)
    high = torch.as_tensor(scale * (max_integer + 0.5 - zero_point), device=x.device)
    minimum, maximum = flatten_in_memory_order(x).aminmax()
    if low.max() <= minimum and maximum <= high.min():
        return 0
    return int(flatten_in_memory_order(x.clamp(low, high) - x).count_nonzero())


def find_layer_drift(
    run: StoredRun,
    session: QuantizationSession,
    simulation: FakeQuantModel,
    samples: SampleStore,
    cumulative: CumulativeErrorResult,
) -> list[LayerDrift]:
    """Return the integer layers of `run`, the most saturated first. `cumulative` holds their errors on `samples`."""
    holdout = run.study.holdout
    holdout_indices = holdout.select_subset(max(_MIN_HOLDOUT_SAMPLES, len(samples)))
    signed_sums = session.run_job(SaturationJob(simulation, "Measuring held-out saturation"), holdout, holdout_indices)
    new_sums = session.run_job(SaturationJob(simulation, "Measuring saturation"), samples, range(len(samples)))
    layer_indices = {layer.output: index for index, layer in enumerate(session.layers)}
    results = []
    for layer in sorted(run.record.layers, key=lambda layer: layer.position):
        key = f"sum:saturation:{layer.tensor}"
        if layer.range is None or key not in new_sums or key not in signed_sums or layer.tensor not in layer_indices:
            continue
        _, saturated, energy = new_sums[key] / new_sums[key][0]
        _, signed_saturated, signed_energy = signed_sums[key] / signed_sums[key][0]
        error = cumulative.get_layer(layer_indices[layer.tensor])
        results.append(
            LayerDrift(
                name=layer.name,
                op=layer.op,
                range=layer.range,
                saturated=saturated,
                signed_saturated=signed_saturated,
                rms_ratio=math.sqrt(energy / signed_energy) if signed_energy else 1,
                cumulative_db=compute_sqnr_db(error.signal, error.noise),
                signed_cumulative_db=layer.cumulative_db,
            )
        )
    return sorted(results, key=lambda layer: layer.signed_saturated - layer.saturated)
