"""The rules of one target: how its compiler quantizes, and what it accepts."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from calibwb.common.errors import InputError
from calibwb.common.findings import Basis
from calibwb.common.record import FrozenModel, Message

PROFILE_DIRECTORY = Path(__file__).parent / "targets"

WordList = Annotated[list[str], BeforeValidator(lambda value: value.split() if isinstance(value, str) else value)]
Method = Literal["minmax", "percentile", "entropy", "mse"]


class OpConstraint(FrozenModel):
    """A constraint on the attribute or dimension `check` of one op: one of `allowed`, or at most `most`.

    With `is_fatal`, a violation makes the build fail. Otherwise the compiler splits the op or runs it on the CPU.
    """

    op: str
    check: Literal["group", "dilation", "kernel", "stride", "pad", "batch", "axis", "depth", "mode", "p", "after"]
    most: int | None = None
    allowed: list[int | str] = []
    is_fatal: bool = False


class TargetProfile(FrozenModel):
    """How one compiler quantizes, what it accepts, and which files it reads. See docs/targets.md."""

    name: str
    title: str
    no_route: Message = ""
    # The chip that compile.py builds for, and the choices. Both are empty in a format-1 study: see `Build.chip`.
    chip: str = ""
    chips: list[str] = []

    activation_type: Literal["int8", "uint8"] = "int8"
    symmetric_activations: bool = False
    symmetric_weights: bool = True
    per_channel_weights: WordList = ["Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN"]
    bias_bits: Literal[0, 32] = 32
    rounding: Literal["even", "away"] = "even"
    wide_type: Literal["int16", "uint16", "float16"] | None = None
    symmetric_wide: bool = False
    # Raising a layer's output or its weights to 16 bits raises both.
    wide_weights: bool = False
    # A layer with 16-bit weights needs 16-bit inputs and a 16-bit output.
    wide_weights_need_wide_activations: bool = False
    # The largest integer of a 16-bit weight.
    wide_weight_limit: int = Field(default=32767, ge=128, le=32767)
    placement: Literal["all", "weighted"] = "all"
    fold_batchnorm: bool = True
    # Whether a BatchNormalization that only a Gemm reads is folded into that Gemm's weights.
    folds_batchnorm_forward: bool = False
    fusions: WordList = []
    shared_scale: WordList = []
    tied_scale: WordList = []
    fixed_ranges: dict[str, tuple[float, float]] = {}
    float_ops: WordList = []
    # A 16-bit tensor needs its producer and all its consumers to run wholly in 16 bits, weights included.
    wide_islands: bool = False
    # If not empty, the only ops that compute a 16-bit integer output from 8-bit inputs. Others need a 16-bit input.
    widening_ops: WordList = []
    # Ops that run in float16 where only graph outputs read them.
    float_output_ops: WordList = []
    # Where an op alone reads a tensor, the tensor is calibrated within the interval in which the op is not saturated.
    input_bounds: dict[str, tuple[float, float]] = {}
    # Ops whose constant operands get no 8-bit range of their own, and normalizations whose gain and shift do.
    wide_operand_ops: WordList = []
    quantized_parameter_ops: WordList = []
    # Chains, written as in `fusions`, that are one operator which rounds inside, and so have 16 bits wholly or not.
    compound_ops: WordList = []
    # Ops that narrow the range of an input which they alone read to the range of their output.
    narrowing_ops: WordList = []
    # Ops that fuse a Clip. If there are any, a tuned range is applied as a Clip after these ops, and nowhere else.
    clip_ops: WordList = []

    takes: list[Literal["ranges", "percentile", "zero_point", "channel_activations", "channel_weights"]] = []
    layout: Literal["keep", "folded", "channel-last", "unbatched-channel-last"] = "keep"
    compiler: str = "ort"
    # The compiler is known to add activations in the graph's order, so `tune` may reassociate residual additions.
    keeps_add_order: bool = False
    # The compiler rounds inside a normalization, which the simulation omits, so `tune` does not widen a stream.
    rounds_inside_norms: bool = False
    # The compiler corrects biases by default, so compile.py switches that off.
    corrects_biases: bool = False
    # Without a `wide_type`, whether the chip has int16 layers for the tensors that a run leaves in float.
    int16_fallback: bool = False

    opsets: tuple[int, int] | None = None
    ops: WordList = []
    # Ops that make the build fail, even with `cpu_fallback`.
    missing_ops: WordList = []
    # Multi-node formulas, such as Gelu, that the toolchain runs as one op even if `ops` lacks an op inside them.
    supported_formulas: WordList = []
    cpu_fallback: bool = False
    limits: list[OpConstraint] = []
    float_inputs_only: bool = False
    fragile_folding: bool = False
    op_bytes: tuple[int, int] | None = None

    basis: dict[str, Basis] = {}
    # The tool and version behind every rule whose basis is "measured".
    measured_with: str = ""

    @field_validator("wide_type", mode="before")
    @classmethod
    def _parse_empty_type(cls, wide_type: object) -> object:
        """TOML has no null, so an empty string removes an inherited type."""
        return None if wide_type == "" else wide_type

    @field_validator("compiler")
    @classmethod
    def _check_compiler(cls, compiler: str) -> str:
        if compiler not in list_profile_names():
            raise ValueError(f"it must name a built-in target: {', '.join(list_profile_names())}")
        return compiler

    def get_basis(self, rule: str) -> Basis:
        """Return the basis of the field `rule`, which is "inferred" unless the profile states another."""
        return self.basis.get(rule, "inferred")

    def supports_op(self, op: str) -> bool:
        """Whether the ONNX op is in `ops`, or `ops` is empty, and it is not in `missing_ops`."""
        return op not in self.missing_ops and (not self.ops or op in self.ops)

    @property
    def concatenates_any_axis(self) -> bool:
        return self.supports_op("Concat") and not any(limit.op == "Concat" for limit in self.limits)

    def can_fuse_clip(self, layer_op: str) -> bool:
        """Whether a Clip can follow a layer of the ops `layer_op`, such as "Conv+Relu", or replace its Relu."""
        return layer_op.removesuffix("+Relu") in self.clip_ops

    def require_onnx_support(self) -> "TargetProfile":
        """Return this profile. Raises InputError with `no_route` if the target cannot quantize an ONNX model."""
        if self.no_route:
            raise InputError(self.no_route)
        return self


# The fields of `TargetProfile` that change no quantized value. `rounding` only breaks ties.
_DESCRIPTIVE_FIELDS = """
name title no_route chip chips rounding takes layout compiler opsets ops missing_ops cpu_fallback limits
float_inputs_only fragile_folding op_bytes keeps_add_order corrects_biases int16_fallback basis measured_with
supported_formulas rounds_inside_norms
"""
ARITHMETIC_FIELDS = frozenset(TargetProfile.model_fields) - frozenset(_DESCRIPTIVE_FIELDS.split())


def list_profile_names() -> list[str]:
    """Return the names of the built-in targets."""
    return sorted(file.stem for file in PROFILE_DIRECTORY.glob("*.toml"))
