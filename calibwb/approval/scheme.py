"""How a run quantizes the model, and which of its target's rules are unconfirmed."""

from collections.abc import Collection

from calibwb.backends.layer_names import list_raised_layers
from calibwb.common.record import FrozenModel
from calibwb.graph.fusion import group_layers
from calibwb.graph.op_traits import get_weight_operands
from calibwb.profiles.schema import TargetProfile
from calibwb.quantization.qparams import Encoding
from calibwb.study.storage import StoredRun

_DESCRIPTIVE_FIELDS = ("name", "title", "no_route", "compiler", "basis", "chip", "chips", "measured_with")


class RaisedLayer(FrozenModel):
    """A layer above 8 bits. `output` is the type of its output, and `weight_bits` is set if its weights are raised."""

    layer: str
    op: str
    output: str
    weight_bits: int | None = None


class Scheme(FrozenModel):
    """`name` reads as W8A8, or as W8A8/16 for mixed precision. `inferred_rules` are keys of the target's profile."""

    name: str
    weights: str
    activations: str
    method: str
    raised_layers: list[RaisedLayer]
    inferred_rules: list[str]
    chip: str = ""


def describe_scheme(run: StoredRun) -> Scheme:
    """Return the scheme of the quantizers in the plan of `run`."""
    plan = run.plan
    recipe = run.record.recipe
    profile = run.record.profile
    weight_names = {weight.name for node in run.graph.nodes for weight in get_weight_operands(run.graph, node)}
    weights = [encoding for name, encoding in plan.constants.items() if name in weight_names]
    activations = list(plan.activations.values())
    weight_bits = {recipe.weight_bits if encoding.bits == 8 else encoding.bits for encoding in weights}
    return Scheme(
        name=_format_bits("W", weight_bits) + _format_bits("A", {encoding.bits for encoding in activations}),
        weights=_describe_encodings(weights),
        activations=_describe_encodings(activations),
        method=recipe.method,
        raised_layers=[
            RaisedLayer(layer=row["layer"], op=row["op"], output=row["output"], weight_bits=row.get("weight_bits"))
            for row in list_raised_layers(run.graph, group_layers(run.graph, profile.fusions), recipe, plan)
        ],
        inferred_rules=_list_inferred_rules(profile),
        chip=profile.chip,
    )


def _format_bits(prefix: str, bit_widths: Collection[int]) -> str:
    return prefix + "/".join(map(str, sorted(bit_widths))) if bit_widths else ""


def _describe_encodings(encodings: list[Encoding]) -> str:
    return " and ".join(sorted(set(map(_describe_encoding, encodings)))) or "none"


def _describe_encoding(encoding: Encoding) -> str:
    if not encoding.is_integer:
        return encoding.dtype
    granularity = "per-tensor" if encoding.axis is None else "per-channel"
    symmetry = "symmetric" if encoding.symmetric else "asymmetric"
    return f"{granularity} {symmetry} {encoding.dtype}"


def _list_inferred_rules(profile: TargetProfile) -> list[str]:
    """An empty rule that `basis` does not name states nothing about the compiler."""
    stated = (rule for rule, value in profile if rule in profile.basis or value not in (None, "", [], {}))
    return [rule for rule in stated if rule not in _DESCRIPTIVE_FIELDS and profile.get_basis(rule) == "inferred"]
