"""Combine the job results into one record for each layer."""

import numpy as np

from calibwb.analysis.attribution import Attribution
from calibwb.analysis.job_results import CumulativeErrorResult
from calibwb.graph import op_traits
from calibwb.graph.fusion import FusedLayer
from calibwb.metrics.output_error import compute_cosine
from calibwb.metrics.sqnr import compute_sqnr_db
from calibwb.quantization.planner import is_quantization_passthrough
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.study.schema import LayerErrorMetrics


class LayerReportBuilder:
    """Building the reports also records each layer's weight error in `attribution.sensitivity`."""

    def __init__(self, simulation: FakeQuantModel, cumulative: CumulativeErrorResult, attribution: Attribution) -> None:
        self.simulation = simulation
        self.cumulative = cumulative
        self.attribution = attribution
        self.graph = simulation.reference.graph
        self.layers = simulation.reference.layers
        self.shares = attribution.contributions.divide_by(attribution.contributions.total.sum() or 1)
        self.producer_names: dict[str, list[str]] = {}
        for layer in self.layers:
            names = self._find_producers(layer) if is_quantization_passthrough(self.graph, layer) else [layer.name]
            self.producer_names.update(dict.fromkeys(layer.outputs, names if layer.stage == "device" else []))

    def build_reports(self) -> list[LayerErrorMetrics]:
        """Return the device's layers that compute floats, the worst first."""
        reports = [
            self._build_report(index)
            for index, layer in enumerate(self.layers)
            if layer.stage == "device"
            and self.graph.is_float(layer.output)
            and not is_quantization_passthrough(self.graph, layer)
        ]
        return sorted(reports, key=lambda report: (-report.share, report.isolated_db))

    def _find_producers(self, layer: FusedLayer) -> list[str]:
        """Return the names of the producers of `layer`, looking through data-movement layers."""
        names = (producer for name in layer.inputs for producer in self.producer_names.get(name, ()))
        return [name for name in dict.fromkeys(names) if name != layer.name]

    def _build_report(self, index: int) -> LayerErrorMetrics:
        layer = self.layers[index]
        sensitivity = self.attribution.sensitivity
        encoding = self.simulation.plan.activations.get(layer.output)
        cumulative = self.cumulative.get_layer(index)
        channels = sensitivity.get_channel_energies(layer.output)
        isolated = (0, 0) if channels is None else channels.sum(axis=1, where=np.isfinite(channels))
        weights = self._compute_weight_energies(layer)
        weights_db = None
        worst_weight_channel_db = None
        if weights is not None:
            weights_db = compute_sqnr_db(*weights.sum(axis=1))
            worst_weight_channel_db = min(compute_sqnr_db(*pair) for pair in weights.T.tolist())
            sensitivity.record_weight_energies(layer.output, weights)
        return LayerErrorMetrics(
            name=layer.name,
            op=layer.op,
            cumulative_db=compute_sqnr_db(cumulative.signal, cumulative.noise),
            isolated_db=compute_sqnr_db(*isolated),
            share=self.shares.total[index],
            sources=self._compute_source_fractions(index),
            exact=index in self.attribution.ablated_indices,
            cosine=compute_cosine(cumulative.signal, cumulative.cross, cumulative.noise),
            max_error=cumulative.max_error,
            clipped=sensitivity.get_clipped_fraction(index),
            precision=encoding.dtype if encoding else "float",
            range=(encoding.bounds[0].min(), encoding.bounds[1].max()) if encoding and encoding.is_integer else None,
            weights_db=weights_db,
            worst_weight_channel_db=worst_weight_channel_db,
            tensor=layer.output,
            shape=list(self.graph.get_shape(layer.output)),
            position=index,
            reads=self._find_producers(layer),
        )

    def _compute_source_fractions(self, index: int) -> dict[str, float]:
        """Return fractions that sum to 1. A layer with no estimated error is attributed to rounding."""
        sources = self.shares.get_sources(index)
        if total := sum(sources.values()):
            return {source: value / total for source, value in sources.items()}
        return sources | {"rounding": 1}

    def _compute_weight_energies(self, layer: FusedLayer) -> np.ndarray | None:
        """Return the energy of each output channel's weights and of their quantization error, as [2, channels]."""
        weight = next(
            (weight for node in layer.nodes for weight in op_traits.get_weight_operands(self.graph, node)), None
        )
        if not weight or weight.name not in self.simulation.plan.constants:
            return None
        original = self.graph.constants[weight.name]
        error = self.simulation.constants[weight.name] - original
        axes = list(range(original.ndim))
        kept_axes = [] if weight.axis is None else [weight.axis]
        return np.array([np.einsum(x, axes, x, axes, kept_axes) for x in (original, error)], np.float64).reshape(2, -1)
