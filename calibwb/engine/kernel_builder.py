"""Build the torch kernel of a node, or of a pattern of several nodes."""

import logging
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calibwb.common.errors import summarize_exception
from calibwb.engine.fallback import FallbackKernel, is_torch_tensor
from calibwb.engine.ops import OP_REGISTRY, UnsupportedOpError, elementwise, matmul
from calibwb.graph import op_traits
from calibwb.graph.fusion import OpPattern
from calibwb.graph.ir import Graph, Node

Values = dict[str, Any]
Kernel = Callable[[Values], None]

logger = logging.getLogger(__name__)

# Weights are shared with torch, never written to.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


class KernelBuilder:
    """Builds the kernels of one graph. A kernel reads its inputs from a `Values` dict and stores its outputs in it."""

    def __init__(
        self,
        graph: Graph,
        device: str,
        ort_fallback_outputs: Collection[str],
        custom_kernels: Mapping[OpPattern, Kernel],
        failures: dict[str, str],
        trained_constants: Mapping[str, Tensor],
    ) -> None:
        self._graph = graph
        self._device = device
        self._ort_fallback_outputs = set(ort_fallback_outputs)
        self._custom_kernels = custom_kernels
        self._failures = failures
        self._trained_constants = trained_constants
        # Nodes that ran in ONNX Runtime, whose gradients are therefore estimates.
        self.fallback_nodes: set[Node] = set()

    def build_kernels(self, pattern: OpPattern) -> list[Kernel]:
        """Return one fused kernel for `pattern` if there is one, otherwise a kernel for each node."""
        if pattern in self._custom_kernels:
            return [self._custom_kernels[pattern]]
        kernels = [self._build_node_kernel(node) for node in pattern.nodes]
        if not self._ort_fallback_outputs.isdisjoint(node.output for node in pattern.nodes):
            return kernels
        fused = self._build_linear_kernel(pattern) or self._build_activation_kernel(pattern, kernels)
        return [fused] if fused else kernels

    def _load_constant(self, name: str) -> Tensor:
        if name in self._trained_constants:
            return self._trained_constants[name]
        return torch.from_numpy(np.asarray(self._graph.constants[name])).to(self._device)

    def _build_linear_kernel(self, pattern: OpPattern) -> Kernel | None:
        """Fuse a MatMul by a constant matrix with its bias Add."""
        node = pattern.nodes[0]
        if pattern.op != "Linear" or node.op != "MatMul" or len(self._graph.get_shape(node.inputs[1])) != 2:
            return None
        output = pattern.nodes[-1].output
        weight = self._load_constant(node.inputs[1]).t()
        bias_names = [name for add in pattern.nodes[1:] for name in add.inputs if name in self._graph.constants]
        bias = self._load_constant(bias_names[0]).reshape(-1) if bias_names else None

        def run_kernel(values: Values) -> None:
            values[output] = matmul.linear(values[node.inputs[0]], weight, bias)

        return run_kernel

    def _build_activation_kernel(self, pattern: OpPattern, kernels: list[Kernel]) -> Kernel | None:
        """Replace a decomposed activation by one torch function, if that matches `kernels` on a range of inputs."""
        if len(pattern.nodes) == 1 or pattern.op not in elementwise.FUSED_ACTIVATIONS:
            return None
        source = self._graph.get_dynamic_inputs(pattern.nodes[0])[0]
        output = pattern.nodes[-1].output
        test_input = torch.linspace(-12, 12, 97, device=self._device)
        test_values = {source: test_input.reshape(-1, *[1] * len(self._graph.get_shape(source)))}
        for kernel in kernels:
            kernel(test_values)
        for function in elementwise.FUSED_ACTIVATIONS[pattern.op]:
            if torch.allclose(function(test_values[source]), test_values[output], rtol=1e-5, atol=2e-6):
                return lambda values: values.update({output: function(values[source])})
        return None

    def _has_torch_kernel(self, node: Node) -> bool:
        """Return whether the registered op supports the outputs, dtypes and non-constant inputs of `node`."""
        if node.domain or node.op not in OP_REGISTRY or node.output in self._ort_fallback_outputs:
            return False
        if any(node.outputs[1:]) and node.op not in ("Split", *op_traits.RECURRENT):
            return False
        if not all(is_torch_tensor(self._graph, name) for name in (*node.inputs, *node.outputs) if name):
            return False
        constant_indices = (*op_traits.STATIC_INPUT_INDICES.get(node.op, ()), *OP_REGISTRY[node.op].weights)
        return all(name in self._graph.constants for name in map(node.get_input, constant_indices) if name)

    def _bind_constant(self, node: Node, index: int) -> Any:
        """Return input `index` of `node` as its op function expects it, or None if it is not a constant."""
        name = node.inputs[index]
        if name not in self._graph.constants:
            return None
        if index in op_traits.STATIC_INPUT_INDICES.get(node.op, ()):
            value = self._graph.constants[name]
            return value.item() if node.op == "Clip" else value.tolist()
        tensor = self._load_constant(name)
        return tensor if index in OP_REGISTRY[node.op].weights else tensor[None]

    def _build_node_kernel(self, node: Node) -> Kernel:
        fallback = FallbackKernel(self._graph, node, self._device, self.fallback_nodes)
        if not self._has_torch_kernel(node):
            logger.debug("Node '%s' (%s) runs in ONNX Runtime", node.label, node.op)
            return fallback
        function = OP_REGISTRY[node.op].function
        broadcasts = node.op in op_traits.ELEMENTWISE and node.op not in op_traits.STATIC_INPUT_INDICES
        constant_arguments = [self._bind_constant(node, index) for index in range(len(node.inputs))]
        dynamic_inputs = [
            (index, name) for index, name in enumerate(node.inputs) if name and name not in self._graph.constants
        ]
        attrs = node.attrs | ({"num_outputs": len(node.outputs)} if node.op == "Split" else {})

        def run_kernel(values: Values) -> None:
            arguments = list(constant_arguments)
            for index, name in dynamic_inputs:
                arguments[index] = values[name]
            try:
                result = function(*(_align_ranks(arguments) if broadcasts else arguments), **attrs)
            except torch.OutOfMemoryError:
                raise
            except UnsupportedOpError:
                return fallback(values)
            except (RuntimeError, TypeError, IndexError, ValueError) as error:
                # If the node's inputs are invalid, ONNX Runtime raises too. Otherwise the kernel is at fault.
                fallback(values)
                return self._record_failure(node, error)
            values.update(zip(node.outputs, result if isinstance(result, tuple) else (result,), strict=False))

        return run_kernel

    def _record_failure(self, node: Node, error: Exception) -> None:
        if node.label not in self._failures:
            self._failures[node.label] = f"{node.op}: {type(error).__name__}: {summarize_exception(error)}"
            logger.warning(
                "Node '%s' runs in ONNX Runtime; its kernel raised %s", node.label, self._failures[node.label]
            )
            logger.debug("Traceback of the kernel for node '%s'", node.label, exc_info=error)


def _align_ranks(tensors: list[Tensor]) -> list[Tensor]:
    """Insert axes after the sample axis, so that `tensors` broadcast as they do in ONNX."""
    rank = max(tensor.ndim for tensor in tensors)
    return [x if x.ndim == rank else x[(slice(None), *[None] * (rank - x.ndim))] for x in tensors]
