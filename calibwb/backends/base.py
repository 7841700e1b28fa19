"""The interface of a compiler backend: its sample files, script and ranges file, and the recipe fields it applies."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from calibwb.backends.calibration_writers import SampleRows
from calibwb.graph.ir import Graph
from calibwb.layout.inference import InputPermutation
from calibwb.profiles.loader import load_compiler_profile
from calibwb.profiles.schema import TargetProfile
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.qdq_export import insert_qdq_nodes, widen_matmul_weights
from calibwb.quantization.recipe import QuantizationRecipe


@dataclass(frozen=True)
class Route:
    """How one field of `QuantizationRecipe` or `LayerOverride` reaches a compiler. A default value needs no route.

    Attributes:
        via: The file or option that carries the field.
        values: The values that the compiler applies as simulated, or None for every value.
        needs_layer_names: Whether the user must first map calibwb's layer names to the compiler's.
    """

    via: str
    values: tuple[object, ...] | None = None
    needs_layer_names: bool = False

    def accepts(self, value: object) -> bool:
        return self.values is None or value in self.values


NOT_FORWARDED = Route("", values=())


@dataclass(frozen=True)
class Build:
    """What compile.py builds. `recipe` holds only values that the backend forwards.

    Attributes:
        graph: The device graph, as written to model.onnx.
        plan: The quantization plan of `recipe`, or None before the study has a run.
        raised_layers: The layers above 8 bits, in the format of the `precision-list` export.
        layouts: How each input is arranged in the sample files.
    """

    graph: Graph
    profile: TargetProfile
    recipe: QuantizationRecipe
    plan: QuantizationPlan | None
    raised_layers: list[dict[str, Any]]
    layouts: Sequence[InputPermutation] = ()

    @property
    def chip(self) -> str:
        """The chip to build for. A profile that names none, as in a format-1 study, gets its compiler's default."""
        return self.profile.chip or load_compiler_profile(self.profile).chip


class Backend(ABC):
    """One compiler. `name` also selects templates/NAME.py.jinja and the built-in profile that describes it.

    Attributes:
        recipe_routes: A route for every field of `QuantizationRecipe` except `overrides`.
        override_routes: A route for every field of `LayerOverride` except `layers`.
        profile_fields: The arithmetic fields of `TargetProfile` that reach the compiler, which fixes the others.
        ranges_file: The file in compiler/ that `write_ranges` writes, if the compiler imports ranges.
        sample_dtype: The dtype of all sample files, if it is not each input's own.
        extra_sample_dtypes: Further dtypes that the compiler accepts in a sample file.
        has_raw_samples: Whether sample files lack a header, and so a shape.
        layout_hint: How the user can confirm the sample shape with the vendor's tools.
    """

    name: ClassVar[str]
    recipe_routes: ClassVar[Mapping[str, Route]]
    override_routes: ClassVar[Mapping[str, Route]]
    profile_fields: ClassVar[frozenset[str]] = frozenset()
    ranges_file: ClassVar[str] = ""
    sample_dtype: ClassVar[str | None] = None
    extra_sample_dtypes: ClassVar[tuple[str, ...]] = ()
    has_raw_samples: ClassVar[bool] = False
    layout_hint: ClassVar[str] = ""

    @property
    def needs_layer_names(self) -> bool:
        return any(route.needs_layer_names for route in self.override_routes.values())

    def specialize(self, profile: TargetProfile) -> "Backend":
        """Return the backend for the chip of `profile`, which may forward fewer settings."""
        return self

    @abstractmethod
    def write_samples(self, directory: Path, input_names: list[str], rows: SampleRows, row_count: int) -> None:
        """Write the calibration samples, and any list of them, into `directory`."""

    def rewrite_graph(self, graph: Graph) -> Graph:
        """Return the device graph in the form that model.onnx stores. It must be equal in FP32."""
        return graph

    def build_qdq_model(self, graph: Graph, plan: QuantizationPlan) -> Graph:
        """Return the simulated model with Q/DQ nodes, by default for a default ONNX Runtime session."""
        return insert_qdq_nodes(graph, widen_matmul_weights(graph, plan))

    def write_ranges(self, path: Path, build: Build, plan: QuantizationPlan) -> None:
        """Write `ranges_file` to `path`. Called only if the backend names one."""
        raise NotImplementedError(f"The backend {self.name} names a ranges_file but does not write it.")

    def get_script_values(self, build: Build) -> dict[str, Any]:
        """Return the template's variables, besides `inputs`, `recipe`, `raised` and `ranges_file`."""
        return {}
