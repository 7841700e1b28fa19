"""The ways to raise one layer to 16 bits, and their order by error removed for the cost."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import fsum

from calibwb.backends.registry import get_backend
from calibwb.graph.fusion import FusedLayer
from calibwb.profiles.schema import TargetProfile
from calibwb.quantization.islands import find_islands, resolve_integer_widths
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.recipe import LayerOverride
from calibwb.study.schema import BudgetUnit
from calibwb.tuning.budget import Budget, PrecisionCostModel, find_16_bit_tensors
from calibwb.tuning.candidate import Candidate

# Many tensors cost no MACs. This weight on their bytes orders them, and ranks those that remove no error last.
_BYTES_WEIGHT = 0.01
COST_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class PrecisionOption:
    """Overrides that raise one layer's output or weights, and the `tensors` that are expected to get 16 bits."""

    overrides: tuple[LayerOverride, ...]
    tensors: frozenset[str]


def list_options(candidate: Candidate, costs: PrecisionCostModel, budget: Budget) -> list[PrecisionOption]:
    """Return an option for each 8-bit output and, if `budget` and the backend allow, for each layer's weights."""
    session = candidate.session
    profile = session.profile
    backend = get_backend(profile)
    plan = candidate.build_plan()
    overrides = candidate.recipe.resolve_overrides(session.layers)
    fixed_layers = {name for name, override in overrides.items() if override.precision}
    wide_tensors = find_16_bit_tensors(plan)
    narrow_outputs = {
        name
        for name, layer in costs.edges.producers.items()
        if name in costs.activations and name not in wide_tensors and layer.name not in fixed_layers
    }
    can_raise_weights = budget.covers_weights and backend.override_routes["weight_bits"].accepts(16)

    def create_option(activations: Sequence[str], weighted_layer: FusedLayer | None = None) -> PrecisionOption:
        changes = [LayerOverride(layers=costs.edges.producers[name].name, precision=16) for name in activations]
        tensors = _find_widened_tensors(candidate, plan, costs, activations)
        if weighted_layer:
            changes.append(LayerOverride(layers=weighted_layer.name, weight_bits=16))
            tensors.update(costs.layer_weights[weighted_layer])
        return PrecisionOption(tuple(changes), frozenset(tensors - wide_tensors))

    options = [create_option([layer.output]) for layer in session.layers if layer.output in narrow_outputs]
    for layer, weights in costs.layer_weights.items():
        if not can_raise_weights or profile.wide_weights or not (costs.weights & set(weights)) - wide_tensors:
            continue
        required = []
        if profile.wide_weights_need_wide_activations:
            adjacent = dict.fromkeys(map(costs.edges.get_origin, (*layer.inputs, layer.output)))
            required = [name for name in adjacent if name in plan.activations and name not in wide_tensors]
        if narrow_outputs.issuperset(required):
            options.append(create_option(required, layer))
    return [option for option in options if option.tensors]


def _find_widened_tensors(
    candidate: Candidate, plan: QuantizationPlan, costs: PrecisionCostModel, activations: Sequence[str]
) -> set[str]:
    """Return the tensors that the target widens along with `activations`. Only a plan gives the exact set."""
    profile: TargetProfile = candidate.session.profile
    edges = costs.edges
    pending = list(activations)
    for name in pending:
        pending += [layer.output for layer in edges.consumers[name] if layer.op in profile.shared_scale]
    tensors = set(pending)
    layers = {edges.producers[name] for name in activations} if profile.wide_weights else set()
    if profile.wide_islands:
        islands = find_islands(candidate.graph, edges, pending, compound_ops=())
        tensors = islands.tensors
        layers = islands.layers
    elif profile.widening_ops:
        requested = {name: 16 if name in tensors else encoding.bits for name, encoding in plan.activations.items()}
        widths = resolve_integer_widths(edges, requested, profile.widening_ops)
        tensors = {name for name, bits in widths.items() if bits == 16}
    return tensors | {name for layer in layers for name in costs.layer_weights.get(layer, ())}


def rank_options(
    options: Sequence[PrecisionOption],
    errors: Mapping[str, float],
    costs: PrecisionCostModel,
    unit: BudgetUnit,
    wide_tensors: Collection[str],
    max_cost: float,
) -> Iterator[tuple[PrecisionOption, float]]:
    """Yield options greedily by error removed for their cost, each with the expected total cost once it is added.

    `wide_tensors` have 16 bits already. An option that would take the total over `max_cost` is skipped.
    """
    covered = set(wide_tensors)
    paid = costs.itemize_cost(covered, unit)
    itemized = {option: costs.itemize_cost(option.tensors, unit) for option in options}
    byte_costs = {option: costs.compute_cost(option.tensors, "bytes") for option in options}

    def compute_added_cost(option: PrecisionOption) -> float:
        return fsum(cost for key, cost in itemized[option].items() if key not in paid)

    def compute_efficiency(option: PrecisionOption) -> float:
        removed_error = fsum(errors.get(name, 0) for name in option.tensors - covered)
        return removed_error / (compute_added_cost(option) + _BYTES_WEIGHT * byte_costs[option] + COST_TOLERANCE)

    remaining = list(options)
    while True:
        allowance = max_cost - fsum(paid.values()) + COST_TOLERANCE
        remaining = [item for item in remaining if item.tensors - covered and compute_added_cost(item) <= allowance]
        if not remaining:
            return
        best = max(remaining, key=compute_efficiency)
        covered |= best.tensors
        paid |= itemized[best]
        yield best, fsum(paid.values())
