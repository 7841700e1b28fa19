"""The executable FP32 model, and its fake-quantized counterpart."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calibwb.engine.executor import GraphExecutor, to_arrays
from calibwb.engine.int8_kernels import Int8KernelParams, build_int8_kernel, has_exact_int8_products
from calibwb.engine.kernel_builder import Kernel, Values
from calibwb.graph import op_traits
from calibwb.graph.fusion import FusedLayer, OpPattern
from calibwb.graph.ir import Arrays, Graph
from calibwb.graph.passes.partition import extract_stage
from calibwb.graph.set_outputs import find_selected_tensors
from calibwb.quantization.dtypes import INT8
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.qparams import Encoding, Rounding

FakeQuantizer = Callable[[Tensor], Tensor]
# Called with a layer's index, its outputs in the FP32 model and its outputs in the quantized model.
LayerHook = Callable[[int, Values, Values], None]


class _PickleFieldsMixin:
    """Pickle only the dataclass fields. A cluster worker rebuilds the cached executors."""

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}  # type: ignore[arg-type]


@dataclass(eq=False)
class FloatModel(_PickleFieldsMixin):
    """The FP32 model.

    Attributes:
        ort_fallback_outputs: The first output of each node that runs in ONNX Runtime.
        worker_device: The `device` of a pickled copy, which runs on a cluster worker.
        kernel_failures: The errors of the torch kernels that failed, shared by all executors of this model.
    """

    graph: Graph
    layers: list[FusedLayer]
    device: str = "cpu"
    ort_fallback_outputs: Sequence[str] = ()
    worker_device: str | None = None
    kernel_failures: dict[str, str] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"device": self.worker_device or self.device}

    @cached_property
    def probes(self) -> list[str]:
        """The tensors at which output error is measured: each float output, and the float inputs of any other.

        A float output whose shape depends on the data is probed itself if weights lie between it and those tensors.
        Rows that TopK or NonMaxSuppression selected have no fixed order, so they are probed before the selection.
        """
        producers = {name: layer for layer in self.layers for name in layer.outputs}
        selected = find_selected_tensors(self.graph)
        pending = list(self.graph.outputs)
        visited = set()
        probes = []
        for name in pending:
            if name in visited or name in self.graph.constants:
                continue
            visited.add(name)
            is_control_flow = name in producers and producers[name].nodes[0].subgraphs
            is_static = self.graph.types[name].shape is not None
            is_comparable = self.graph.is_float(name) and name not in selected
            if is_comparable and (is_static or is_control_flow or self._has_dynamic_path_to_weights(name)):
                probes.append(name)
            elif name in producers:
                pending += producers[name].inputs
        return probes

    def _has_dynamic_path_to_weights(self, name: str) -> bool:
        """Return whether `name` depends on a weighted node through tensors of data-dependent shape alone."""
        graph = self.graph
        dynamic_nodes = graph.find_upstream_nodes([name], lambda node: graph.types[node.output].shape is None)
        return any(op_traits.get_weight_operands(graph, node) for node in dynamic_nodes if node.op != "Gather")

    @cached_property
    def executor(self) -> GraphExecutor:
        return self.build_executor({})

    def build_executor(
        self,
        constants: Arrays,
        replaced: Mapping[OpPattern, Kernel] | None = None,
        trained_constants: Mapping[str, Tensor] | None = None,
    ) -> GraphExecutor:
        """Return an executor with `constants` replaced, whose outputs include the probes and the device outputs."""
        outputs = list(dict.fromkeys([*self.graph.outputs, *self.probes, *extract_stage(self.graph, "device").outputs]))
        graph = replace(self.graph.with_constants(constants), outputs=outputs)
        return GraphExecutor(
            graph,
            self.layers,
            self.device,
            self.ort_fallback_outputs,
            replaced,
            self.kernel_failures,
            trained_constants,
        )


@dataclass(eq=False)
class FakeQuantModel(_PickleFieldsMixin):
    """The model as `plan` quantizes it. `adjusted` holds the tuned weights and biases, before quantization."""

    reference: FloatModel
    plan: QuantizationPlan
    adjusted: Arrays = field(default_factory=dict)

    @cached_property
    def constants(self) -> Arrays:
        """Every constant that differs from the reference's."""
        return self.adjusted | self.plan.fake_quantize_constants(self.reference.graph.constants | self.adjusted)

    @cached_property
    def executor(self) -> GraphExecutor:
        """The executor with fake-quantized weights. Its layers accept unquantized inputs."""
        return self.reference.build_executor(self.constants)

    @cached_property
    def integer_executor(self) -> GraphExecutor:
        """A faster `executor` with INT8 kernels, valid only if `fake_quantize_activation` is applied throughout."""
        kernels = self._build_int8_kernels() if self.reference.device == "cpu" and has_exact_int8_products() else {}
        return self.reference.build_executor(self.constants, kernels) if kernels else self.executor

    def _build_int8_kernels(self) -> dict[OpPattern, Kernel]:
        graph = self.reference.graph.with_constants(self.constants)
        kernels = {}
        for layer in self.reference.layers:
            weights = op_traits.get_weight_operands(graph, layer.nodes[0])
            if not weights or layer.stage != "device" or layer.nodes[0].output in self.reference.ort_fallback_outputs:
                continue
            params = self._get_int8_kernel_params(weights[0])
            if params and (kernel := build_int8_kernel(graph, layer, weights[0], params)):
                kernels[layer.parts[0]] = kernel
        return kernels

    def _get_int8_kernel_params(self, weight: op_traits.WeightOperand) -> Int8KernelParams | None:
        """Return None unless the input is per-tensor 8-bit and the weight is int8 with zero point 0."""
        data = self.plan.get_encoding(weight.data)
        weights = self.plan.constants.get(weight.name)
        if not data or not data.is_8_bit or not data.is_per_tensor:
            return None
        if not weights or weights.quant_dtype != INT8 or weights.zero.any() or weights.axis not in (None, weight.axis):
            return None
        return Int8KernelParams(float(np.float32(data.scale)), int(data.zero) - data.limits[0], weights.scale)

    @cached_property
    def quantizers(self) -> dict[str, FakeQuantizer]:
        reference = self.reference
        return {
            name: build_fake_quantizer(
                encoding, len(reference.graph.get_shape(name)), self.plan.rounding, reference.device
            )
            for name, encoding in self.plan.activations.items()
        }

    def fake_quantize_activation(self, name: str, value: Any) -> Any:
        return self.quantizers[name](value) if name in self.quantizers else value

    def fake_quantize_outputs(self, index: int, outputs: Values) -> Values:
        """Return the `outputs` of the layer at `index` as its consumers receive them."""
        if self.reference.layers[index].stage != "device":
            return outputs
        return {name: self.fake_quantize_activation(name, value) for name, value in outputs.items()}

    def run(self, inputs: Arrays) -> Arrays:
        return self.integer_executor.run(inputs, self.fake_quantize_activation)

    def run_lockstep(
        self,
        inputs: Arrays,
        before_quantization: LayerHook | None = None,
        after_quantization: LayerHook | None = None,
        quantized_states: Arrays | None = None,
    ) -> tuple[Values, Values]:
        """Run the FP32 and the quantized model one layer at a time, and return the outputs of both.

        The hooks run before and after a layer's outputs are quantized. `before_quantization` may modify them.
        `quantized_states` replace those `inputs` in the quantized model alone.
        """
        executor = self.reference.executor
        with torch.inference_mode():
            float_values = executor.load_inputs(inputs)
            quantized_values = executor.load_inputs(inputs | (quantized_states or {}))
            for index in range(len(executor.layers)):
                expected = executor.compute_layer(index, float_values)
                actual = self.integer_executor.compute_layer(index, quantized_values)
                if before_quantization:
                    before_quantization(index, expected, actual)
                actual = self.fake_quantize_outputs(index, actual)
                if after_quantization:
                    after_quantization(index, expected, actual)
                executor.store_outputs(index, float_values, expected)
                executor.store_outputs(index, quantized_values, actual)
            return executor.get_outputs(float_values), executor.get_outputs(quantized_values)

    def capture_tensors(
        self, inputs: Arrays, names: Collection[str], quantized_states: Arrays | None = None
    ) -> tuple[Arrays, Arrays]:
        """Return the outputs and the device tensors in `names`, of the FP32 and of the quantized model."""
        float_tensors: Values = {}
        quantized_tensors: Values = {}

        def capture_layer(index: int, expected: Values, actual: Values) -> None:
            if self.reference.layers[index].stage == "device":
                float_tensors.update((name, x) for name, x in expected.items() if name in names)
                quantized_tensors.update((name, x) for name, x in actual.items() if name in names)

        float_outputs, quantized_outputs = self.run_lockstep(
            inputs, after_quantization=capture_layer, quantized_states=quantized_states
        )
        return to_arrays(float_outputs | float_tensors), to_arrays(quantized_outputs | quantized_tensors)

    def changes_weights(self, layer: FusedLayer) -> bool:
        return any(name in self.plan.constants or name in self.adjusted for node in layer.nodes for name in node.inputs)

    @cached_property
    def quantized_layer_indices(self) -> list[int]:
        """The indices of the layers that have quantized or tuned constants, or a quantized output."""
        return [
            index
            for index, layer in enumerate(self.reference.layers)
            if layer.stage == "device"
            and (self.changes_weights(layer) or any(name in self.plan.activations for name in layer.outputs))
        ]


def build_fake_quantizer(encoding: Encoding, rank: int, rounding: Rounding, device: str) -> FakeQuantizer:
    """Return the torch equivalent of `encoding.fake_quantize`, for batches of tensors that have `rank` axes."""
    if not encoding.is_integer:
        return lambda x: x.half().float()
    scale_array, zero_point = encoding.broadcast_params(rank)
    scale = torch.from_numpy(np.asarray(scale_array)).to(device)
    low, high = (
        float(limit - zero_point) if encoding.is_per_tensor else torch.from_numpy(limit - zero_point).to(device)
        for limit in encoding.limits
    )

    def fake_quantize(x: Tensor) -> Tensor:
        ratio: Any = x / scale
        rounded = ratio.round_() if rounding == "even" else ratio.add_(ratio.sign(), alpha=0.5).trunc_()
        return rounded.clamp_(low, high).mul_(scale)

    return fake_quantize
