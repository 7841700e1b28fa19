"""A study's prepared graph in place of the model file that it was collected from, which need not exist any more."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from calibwb.collectors.source_model import SourceModel
from calibwb.common.errors import wrap_as_input_error
from calibwb.graph.ir import Arrays, Graph, TensorType
from calibwb.graph.ort_runner import OrtGraphRunner


@dataclass(frozen=True, eq=False)
class StoredModel(SourceModel):
    """`original_graph` has the declared input types, by which samples are cropped or padded as they were at first."""

    prepared_graph: Graph

    @classmethod
    def from_graph(cls, graph: Graph, directory: Path, state: Mapping[str, str]) -> Self:
        """Wrap `graph`, which is stored in `directory` and already has its host stages."""
        declared_types = {
            value.name: replace(graph.types[value.name], proto=value.type)
            for value in (*graph.signature.input, *graph.signature.output)
            if value.name in graph.types and TensorType.from_proto(value.type).dtype is not None
        }
        return cls(
            original_graph=replace(graph, types=graph.types | declared_types),
            dims={name: list(graph.get_shape(name)) for name in graph.inputs},
            constants={},
            path=directory,
            fold_batchnorm=False,
            split_host=False,
            folds_batchnorm_forward=False,
            prepared_graph=graph,
            state=state,
        )

    @cached_property
    def graph(self) -> Graph:
        return self.prepared_graph

    @cached_property
    def _graph_runner(self) -> OrtGraphRunner:
        return OrtGraphRunner(self.graph)

    def run(self, inputs: Arrays) -> Arrays:
        with wrap_as_input_error("The model fails on the data", "Check the samples' values, such as token ids."):
            return self._graph_runner(inputs)
