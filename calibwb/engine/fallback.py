"""Run one node in ONNX Runtime, with a finite-difference gradient."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_name_list
from calibwb.graph import op_traits, ort_runner
from calibwb.graph.ir import Graph, Node

logger = logging.getLogger(__name__)

Values = dict[str, Any]

_TORCH_TYPES = set(map(np.dtype, ("float32", "float64", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")))
# The perturbation, relative to the sample's largest magnitude, is about one 8-bit rounding error. A discontinuous op
# then shows the sensitivity that quantization sees, where its derivative would be zero.
_RELATIVE_STEP = 2**-9
# Bounds on the evaluations of the node for one input's gradient in one sample, and on the elements that they touch.
_MIN_EVALUATIONS = 8
_MAX_EVALUATIONS = 128
_MAX_EVALUATED_ELEMENTS = 2**19


def is_torch_tensor(graph: Graph, name: str) -> bool:
    """Return whether torch has a dtype for the tensor `name`."""
    return graph.get_dtype(name) in _TORCH_TYPES


def describe_kernel_failures(failures: Mapping[str, str]) -> list[Finding]:
    """Return a warning for `failures`, which maps node labels to the exceptions that their torch kernels raised."""
    if not failures:
        return []
    details = [f"{label} ({error})" for label, error in sorted(failures.items())]
    message = (
        f"{len(details)} node(s) ran in ONNX Runtime because calibwb's kernel raised: {format_name_list(details, 2)}."
    )
    fix = "The results are valid, but these nodes run slower. Report this as a bug in calibwb."
    return [create_finding("warning", "kernel-error", min(failures), message, fix)]


class FallbackKernel:
    """A kernel that runs `node` in ONNX Runtime one sample at a time. Its first call adds to `fallback_nodes`."""

    def __init__(self, graph: Graph, node: Node, device: str, fallback_nodes: set[Node]) -> None:
        self._graph = graph
        self._node = node
        self._device = device
        self._fallback_nodes = fallback_nodes
        self._inputs = graph.get_dynamic_inputs(node)
        self._outputs = [name for name in node.outputs if name]
        self._session: Any = None
        self._lock = threading.Lock()

    def __call__(self, values: Values) -> None:
        inputs = {name: values[name] for name in self._inputs}
        sample_count = max(map(len, inputs.values()), default=1)
        feeds = [{name: _get_sample(value, index) for name, value in inputs.items()} for index in range(sample_count)]
        rows = [self._run_sample(feed) for feed in feeds]
        for name, column in zip(self._outputs, zip(*rows, strict=True), strict=True):
            is_tensor = is_torch_tensor(self._graph, name)
            values[name] = torch.from_numpy(np.stack(column)).to(self._device) if is_tensor else column
        if torch.is_grad_enabled():
            self._attach_gradient(values, feeds, rows)

    def _run_sample(self, feed: Values) -> list[Any]:
        graph = self._graph
        node = self._node
        constants = {name: np.asarray(graph.constants[name]) for name in node.dependencies if name not in feed}
        with wrap_as_input_error(
            f"The node '{node.label}' ({node.op}) fails on this data", "Check the samples' values."
        ):
            with self._lock:
                if self._session is None:
                    self._session = ort_runner.create_node_session(
                        node, list(map(graph.get_type, node.dependencies)), graph.opsets
                    )
                    self._fallback_nodes.add(node)
            return self._session.run(None, constants | feed)

    def _attach_gradient(self, values: Values, feeds: list[Values], rows: list[list[Any]]) -> None:
        """Replace the node's float outputs in `values` by tensors that autograd can differentiate."""
        static = {self._node.get_input(index) for index in op_traits.STATIC_INPUT_INDICES.get(self._node.op, ())}
        sources = [name for name in self._inputs if getattr(values[name], "requires_grad", False)]
        sources = [name for name in sources if name not in static]
        targets = [name for name in self._outputs if self._graph.is_float(name)]
        if not sources or not targets:
            return

        def compute_gradients(output_gradients: Sequence[Tensor]) -> list[Tensor]:
            arrays = [gradient.cpu().numpy() for gradient in output_gradients]
            gradients: dict[str, list[np.ndarray]] = {name: [] for name in sources}
            for index, (feed, row) in enumerate(zip(feeds, rows, strict=True)):
                cotangents = {name: array[index] for name, array in zip(targets, arrays, strict=True)}
                for name in sources:
                    gradients[name].append(self._estimate_gradient(feed, row, name, cotangents))
            return [torch.from_numpy(np.stack(gradients[name])).to(self._device) for name in sources]

        outputs = [values[name] for name in targets]
        attached = _CustomGradient.apply(compute_gradients, outputs, *(values[name] for name in sources))
        values.update(zip(targets, attached, strict=True))

    def _estimate_gradient(self, feed: Values, baseline: list[Any], name: str, cotangents: Values) -> np.ndarray:
        """Estimate one sample's vector-Jacobian product for input `name` by forward differences.

        The elements are divided into groups, and each group is perturbed once with random signs. Groups of one element
        give the gradient itself. A larger group gets a vector with the gradient's expected norm over that group, which
        is what determines the effect of uncorrelated rounding errors.
        """
        x = feed[name]
        gradient = np.zeros(x.size, x.dtype)
        step = _RELATIVE_STEP * float(np.abs(x[np.isfinite(x)]).max(initial=0)) or _RELATIVE_STEP
        signs = np.random.default_rng(0).choice(np.array([-1, 1], x.dtype), x.size)
        for group in self._group_elements(name, x.shape):
            perturbed = x.flatten()
            perturbed[group] += step * signs[group]
            try:
                outputs = self._run_sample(feed | {name: perturbed.reshape(x.shape)})
            except InputError as error:
                logger.debug("No gradient for %d element(s) of '%s': %s", len(group), name, error)
                continue
            directional_change = 0.0
            for output, before, after in zip(self._outputs, baseline, outputs, strict=True):
                if output in cotangents and before.shape == after.shape:
                    with np.errstate(invalid="ignore", over="ignore"):
                        terms = cotangents[output] * (after - before)
                    directional_change += float(np.sum(terms, where=np.isfinite(terms)))
            gradient[group] = signs[group] * directional_change / (step * np.sqrt(len(group)))
        return gradient.reshape(x.shape)

    def _group_elements(self, name: str, shape: tuple[int, ...]) -> list[np.ndarray]:
        """Divide the flat indices of an input of `shape` into groups, keeping each channel's elements adjacent."""
        indices = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        if not indices.size:
            return []
        if indices.ndim > 1:
            indices = np.moveaxis(indices, 1 if indices.ndim > 3 else -1, 0)
        other_element_count = sum(
            self._graph.get_size(other) for other in (*self._node.dependencies, *self._outputs) if other != name
        )
        other_element_count += sum(body.ByteSize() // 4 for body in self._node.subgraphs)
        count = np.clip(
            _MAX_EVALUATED_ELEMENTS // (indices.size + other_element_count), _MIN_EVALUATIONS, _MAX_EVALUATIONS
        )
        return np.array_split(indices.ravel(), min(count, indices.size))


class _CustomGradient(torch.autograd.Function):
    """Return precomputed `outputs`, and differentiate them with respect to `inputs` by `compute_gradients`."""

    @staticmethod
    def forward(
        context: Any,
        compute_gradients: Callable[[Sequence[Tensor]], list[Tensor]],
        outputs: list[Tensor],
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        context.compute_gradients = compute_gradients
        return tuple(output.clone() for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *context.compute_gradients(gradients)


def _get_sample(value: Any, index: int) -> Any:
    return np.asarray(value[index].detach().cpu().contiguous()) if isinstance(value, Tensor) else value[index]
