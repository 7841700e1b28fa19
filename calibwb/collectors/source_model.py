"""The model to be calibrated: its signature, its prepared graph and its ONNX Runtime session."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.model_signature import Dims, ModelSignature
from calibwb.collectors.streams.state_pairs import validate_state_pairs
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.graph import pipeline
from calibwb.graph.cost_model import count_flops
from calibwb.graph.input_shapes import parse_constant_inputs, resolve_input_dims
from calibwb.graph.io import read_model
from calibwb.graph.ir import Arrays, Graph
from calibwb.graph.ort_runner import OrtFileRunner
from calibwb.graph.passes import partition
from calibwb.graph.passes.forward_batchnorm import fold_batchnorm_forward
from calibwb.profiles.schema import TargetProfile

# For a streaming model of fewer FLOPs, waking further threads takes longer than the step itself.
_THREADED_FLOPS = 10**7


@dataclass(frozen=True, eq=False)
class SourceModel(ModelSignature):
    """An immutable model file. `graph` requires static shapes, from `shape` or from `with_shapes`."""

    path: Path
    fold_batchnorm: bool
    split_host: bool
    folds_batchnorm_forward: bool

    @classmethod
    def load(cls, path: Path, settings: CollectConfig, profile: TargetProfile) -> Self:
        """Read the ONNX file `path`, and apply `settings.shape` and `settings.set`."""
        model = read_model(path)
        constants = parse_constant_inputs(model, settings.set)
        all_dims = resolve_input_dims(model, settings.shape)
        dims = {name: sizes for name, sizes in all_dims.items() if name not in constants}
        if not dims:
            raise InputError(f"{path} has no input left to give data to. Check the model and `set`.")
        validate_state_pairs(model, settings.state, constants)
        dims |= {name: _fix_state_batch_size(dims[name]) for name in settings.state.values()}
        split_host = settings.host_split != "off"
        folds_forward = profile.folds_batchnorm_forward
        return cls(
            model, dims, constants, path, profile.fold_batchnorm, split_host, folds_forward, state=settings.state
        )

    @cached_property
    def graph(self) -> Graph:
        """The prepared model, with its host stages marked."""
        graph = pipeline.prepare_graph(self.original_graph, self.shapes, self.constants, self.fold_batchnorm)
        if self.split_host:
            staged = partition.partition_graph(graph)
            graph = staged if self.is_state_on_device(staged) else graph
        return fold_batchnorm_forward(graph) if self.folds_batchnorm_forward else graph

    def is_state_on_device(self, graph: Graph) -> bool:
        """Whether no host stage of `graph` touches a state, so that a device can feed its own outputs back."""
        names = {*self.state, *self.state.values()}
        host_nodes = (node for node in graph.nodes if node.stage != "device")
        return not any(names.intersection([*node.dependencies, *node.outputs]) for node in host_nodes)

    @cached_property
    def _runner(self) -> OrtFileRunner:
        is_short_step = self.state and sum(count_flops(self.graph, node) for node in self.graph.nodes) < _THREADED_FLOPS
        with wrap_as_input_error(
            f"ONNX Runtime cannot load {self.path}", "Export the model again with standard ONNX ops."
        ):
            return OrtFileRunner(self.path, thread_count=1 if is_short_step else 0)

    def run(self, inputs: Arrays) -> Arrays:
        """Return the outputs of the unmodified file at `path`."""
        with wrap_as_input_error(
            "The model fails on the data", "Check the samples' values, such as token ids, and `shape`."
        ):
            return self._runner(inputs | self.constants)


def _fix_state_batch_size(dims: Dims) -> Dims:
    """Return `dims` with their only dynamic dimension, which is the batch wherever it lies, set to 1."""
    if dims is None or sum(isinstance(size, str) for size in dims) != 1:
        return dims
    return [1 if isinstance(size, str) else size for size in dims]
