"""Run a graph layer by layer, so that callers can read or replace every tensor between layers."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from calibwb.engine.kernel_builder import Kernel, KernelBuilder, Values
from calibwb.engine.tf32 import disable_tf32
from calibwb.graph.fusion import INPUT_OP, FusedLayer, OpPattern
from calibwb.graph.ir import Arrays, Graph

Hook = Callable[[str, Any], Any]


class GraphExecutor:
    """A compiled graph. It keeps no state between calls, so threads can share it.

    Nodes whose first output is in `ort_fallback_outputs` run in ONNX Runtime. `custom_kernels` override the defaults.
    A node whose torch kernel raises also runs in ONNX Runtime, and its label and exception enter `kernel_failures`.
    Torch kernels read `trained_constants` in place of the graph's, and see later changes to those tensors.
    """

    def __init__(
        self,
        graph: Graph,
        layers: Sequence[FusedLayer],
        device: str = "cpu",
        ort_fallback_outputs: Collection[str] = (),
        custom_kernels: Mapping[OpPattern, Kernel] | None = None,
        kernel_failures: dict[str, str] | None = None,
        trained_constants: Mapping[str, torch.Tensor] | None = None,
    ):
        self.graph = graph
        self.layers = layers
        self.device = device
        self.kernel_failures = {} if kernel_failures is None else kernel_failures
        builder = KernelBuilder(
            graph, device, ort_fallback_outputs, custom_kernels or {}, self.kernel_failures, trained_constants or {}
        )
        self.fallback_nodes = builder.fallback_nodes
        self._kernels = [
            [kernel for pattern in layer.parts for kernel in builder.build_kernels(pattern)] for layer in layers
        ]
        # The host keeps an unquantized copy of each device input, under a key of its own.
        self._device_inputs = {layer.output for layer in layers if layer.op == INPUT_OP}
        self._input_keys = [
            self._get_keys(layer.inputs, layer.stage != "device" or layer.op == INPUT_OP) for layer in layers
        ]
        self._output_keys = [self._get_keys(layer.outputs, layer.stage != "device") for layer in layers]
        self._graph_input_keys = self._get_keys(graph.inputs, on_host=True)
        self._graph_output_keys = self._get_keys(graph.outputs, on_host=True)
        last_use = {key: index for index, keys in enumerate(self._output_keys) for key in keys.values()}
        last_use.update((key, index) for index, keys in enumerate(self._input_keys) for key in keys.values())
        self._dead_keys: list[list[str]] = [[] for _ in layers]
        for key in last_use.keys() - self._graph_output_keys.values():
            self._dead_keys[last_use[key]].append(key)

    def _get_keys(self, names: Sequence[str], on_host: bool) -> dict[str, str]:
        """Map tensor `names` to their keys in a `Values` dict."""
        return {name: f"\0{name}" if on_host and name in self._device_inputs else name for name in names}

    def get_input_keys(self, index: int) -> Collection[str]:
        """Return the keys of the values that layer `index` reads."""
        return self._input_keys[index].values()

    def get_output_key(self, name: str) -> str:
        """Return the key of the value of the graph output `name`."""
        return self._graph_output_keys[name]

    def load_inputs(self, inputs: Values) -> Values:
        """Return the initial values for those graph inputs that are in `inputs`, which have a leading sample axis."""
        keys = self._graph_input_keys
        return {key: torch.as_tensor(inputs[name], device=self.device) for name, key in keys.items() if name in inputs}

    def replace_layers(self, other: "GraphExecutor", indices: Collection[int]) -> "GraphExecutor":
        """Return a copy that computes the layers at `indices` as `other` does, which has the same layers."""
        executor = copy.copy(self)
        executor._kernels = [(other if index in indices else self)._kernels[index] for index in range(len(self.layers))]
        return executor

    def compute_layer(self, index: int, values: Values) -> Values:
        """Return the outputs of layer `index` without storing them."""
        layer_values = {name: values[key] for name, key in self._input_keys[index].items()}
        with disable_tf32(self.device != "cpu"):
            for kernel in self._kernels[index]:
                kernel(layer_values)
        return {name: layer_values[name] for name in self._output_keys[index]}

    def store_outputs(self, index: int, values: Values, outputs: Values, keep: bool = False) -> None:
        """Store the `outputs` of layer `index` in `values` and, unless `keep`, free the tensors that are now dead."""
        for name, key in self._output_keys[index].items():
            values[key] = outputs[name]
        if not keep:
            for key in self._dead_keys[index]:
                values.pop(key, None)

    def run_layers(self, values: Values, first: int = 0, hook: Hook | None = None, keep: bool = False) -> Values:
        """Run the layers from index `first` on. The result of `hook(name, tensor)` replaces each device tensor."""
        for index in range(first, len(self.layers)):
            outputs = self.compute_layer(index, values)
            if hook and self.layers[index].stage == "device":
                outputs = {name: hook(name, value) for name, value in outputs.items()}
            self.store_outputs(index, values, outputs, keep)
        return self.get_outputs(values)

    def get_outputs(self, values: Values) -> Values:
        """Return the graph outputs that are in `values`."""
        return {name: values[key] for name, key in self._graph_output_keys.items() if key in values}

    def run(self, inputs: Arrays, hook: Hook | None = None) -> Arrays:
        """Return the graph outputs for one batch, without gradients."""
        with torch.inference_mode():
            return to_arrays(self.run_layers(self.load_inputs(inputs), hook=hook))


def to_arrays(values: Values) -> Arrays:
    """Convert the tensors in `values` to NumPy arrays, and omit other values."""
    return {name: np.asarray(x.detach().cpu()) for name, x in values.items() if isinstance(x, torch.Tensor)}
