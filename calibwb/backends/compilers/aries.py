"""Mobilint ARIES: qbcompiler calibrates by itself, and raises layers by its own names."""

import json
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from calibwb.backends.base import NOT_FORWARDED, Backend, Build, Route
from calibwb.backends.calibration_writers import SampleRows, write_sample_files
from calibwb.backends.compilers.clip_ranges import insert_range_clips
from calibwb.graph.io import write_model
from calibwb.profiles.schema import TargetProfile
from calibwb.quantization.plan import QuantizationPlan


class AriesBackend(Backend):
    """The compiler's histogram mode is neither our `entropy` nor our `mse`, so neither is forwarded."""

    name = "aries"
    recipe_routes: ClassVar = {
        "method": Route("CalibrationConfig.mode", ("percentile",)),
        "percentile": Route("CalibrationConfig.max_percentile"),
        "weights": NOT_FORWARDED,
        "weight_bits": NOT_FORWARDED,
        "activations": Route("CalibrationConfig.method"),
        "zero_point": Route("CalibrationConfig.method"),
        "placement": NOT_FORWARDED,
        "ranges": NOT_FORWARDED,
    }
    override_routes: ClassVar = {
        "precision": Route("LayerOverrides.activation_16bits", (16,), needs_layer_names=True),
        "weight_bits": Route("LayerOverrides.weight_16bits", needs_layer_names=True),
        "method": NOT_FORWARDED,
        "range": NOT_FORWARDED,
    }
    profile_fields = frozenset({"symmetric_activations"})
    layout_hint = "To see the true shape, open the .mblt from `qbcompiler parse` in Netron."

    def specialize(self, profile: TargetProfile) -> Backend:
        return _ClipAriesBackend() if profile.clip_ops else self

    def write_samples(self, directory: Path, input_names: list[str], rows: SampleRows, row_count: int) -> None:
        paths = write_sample_files(directory, rows)
        if len(input_names) > 1:
            shapes = [np.load(directory / path).shape for path in paths[0]]
            index = {"info": {"input names": input_names, "input shapes": shapes}, "calib paths": paths}
            (directory / "calib.json").write_text(json.dumps(index), encoding="utf-8")

    def get_script_values(self, build: Build) -> dict[str, Any]:
        zero_point = build.recipe.zero_point
        if zero_point is None:
            zero_point = not build.profile.symmetric_activations
        return {"chip": build.chip, "zero_point": zero_point, "corrects_biases": build.profile.corrects_biases}


class _ClipAriesBackend(AriesBackend):
    """Tuned ranges reach the compiler as Clip nodes. That works in RKNN's compiler, and is inferred for this one."""

    ranges_file = "model.clipped.onnx"
    recipe_routes: ClassVar = {**AriesBackend.recipe_routes, "ranges": Route(ranges_file)}
    profile_fields = AriesBackend.profile_fields | {"clip_ops"}

    def write_ranges(self, path: Path, build: Build, plan: QuantizationPlan) -> None:
        write_model(insert_range_clips(build, plan), path)
