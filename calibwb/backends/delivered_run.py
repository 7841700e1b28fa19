"""The model that compile.py builds from a run, simulated if it differs from the run itself."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from calibwb import __version__
from calibwb.backends.delivery import Delivery, resolve_delivery
from calibwb.backends.layer_names import LAYER_NAMES_FILE, list_raised_layers, load_layer_names
from calibwb.backends.registry import get_backend
from calibwb.common.errors import InputError
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_name_list
from calibwb.common.hashing import hash_text
from calibwb.common.record import FrozenModel
from calibwb.compatibility.passes.attention_masks import find_infinite_masks, replace_infinite_masks
from calibwb.graph.fusion import FusedLayer, group_layers
from calibwb.graph.ir import Graph
from calibwb.metrics.output_error import (
    OutputErrorMetrics,
    TaskMetricResult,
    compute_output_errors,
    compute_task_metrics,
)
from calibwb.metrics.tasks import UserMetric
from calibwb.metrics.value_formatting import format_metric_value
from calibwb.profiles.schema import TargetProfile
from calibwb.quantization import float_exclusions
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.qparams import Encoding, compute_encoding
from calibwb.study.storage import StoredRun, read_record, write_record

if TYPE_CHECKING:
    from calibwb.analysis.session import QuantizationSession
    from calibwb.quantization.simulator import FakeQuantModel

logger = logging.getLogger(__name__)

NOT_DELIVERABLE = "not-deliverable"
# A loss within the simulation's own accuracy is not reported.
_NEGLIGIBLE_LOSS_DB = 1
# A larger loss is only a warning while it stays under one bit and the output stays well above the default policy.
_MAX_LOSS_DB = 6
_SAFE_CENTRED_DB = 25


class _DeliverySimulation(FrozenModel):
    """The simulation of a `Delivery`. `plan` is its JSON, or empty if the recipe has no valid plan."""

    equals_run: bool = False
    plan: str = ""
    outputs: list[OutputErrorMetrics] = []
    metrics: list[TaskMetricResult] = []


@dataclass
class DeliveredRun:
    """A run as its compiler receives it. `session` and `metric`, if given, are those that measured the run."""

    run: StoredRun
    session: "QuantizationSession | None" = None
    metric: UserMetric | None = None

    @cached_property
    def delivery(self) -> Delivery:
        """The recipe and profile that compile.py builds once all raised layers have compiler names."""
        return resolve_delivery(self.run.record.recipe, self.run.record.profile)

    @cached_property
    def plan(self) -> QuantizationPlan:
        """The plan of `delivery`."""
        plan_json = self._get_simulation(self.delivery).plan
        return QuantizationPlan.from_json(plan_json) if plan_json else self.run.plan

    @cached_property
    def layers(self) -> list[FusedLayer]:
        return group_layers(self.run.graph, self.run.record.profile.fusions)

    @cached_property
    def raised_layers(self) -> list[dict[str, Any]]:
        recipe = self.delivery.recipe
        return list_raised_layers(self.run.graph, self.layers, recipe, self.plan) if recipe.overrides else []

    def find_unmatched_layers(self) -> list[str]:
        """Return the raised layers for which compile.py needs a compiler name and has none."""
        if not get_backend(self.run.record.profile).needs_layer_names:
            return []
        layer_names = load_layer_names(self.run)
        return [entry["layer"] for entry in self.raised_layers if entry["layer"] not in layer_names]

    def check_delivery(self) -> list[Finding]:
        """Return an error for each reason why compile.py does not build the simulated model."""
        record = self.run.record
        findings = []
        simulated = self._get_simulation(self.delivery)
        if not simulated.equals_run:
            message = (
                f"compile.py cannot give {record.profile.title} {'; '.join(self.delivery.dropped)}. "
                f"It builds the model with the compiler's defaults instead ({self._describe_defaults()})"
                f"{self._describe_scores(simulated)}."
            )
            fix = "Sign off a run without these settings, or sign off on outputs of the compiled model."
            if self.delivery.profile != record.profile:
                fix += f" For the compiler's own profile, collect with `target={record.profile.compiler!r}`."
            findings.append(create_finding("error", NOT_DELIVERABLE, "compiler/compile.py", message, fix))
        if unmatched := self.find_unmatched_layers():
            w8a8 = self._get_simulation(resolve_delivery(record.recipe, record.profile, has_layer_names=False))
            message = (
                f"compile.py stops, because {record.profile.title} uses its own layer names and these raised layers "
                f"have no compiler name: {format_name_list(unmatched)}. Without names, only a W8A8 model can be built"
                f"{self._describe_scores(w8a8)}."
            )
            fix = (
                f"While the run is current, compiler/{LAYER_NAMES_FILE} lists them. "
                "Fill in a copy, then run "
                f"`runs({str(self.run.study.path)!r}, use={record.name!r}, layer_names=FILE)`."
            )
            findings.append(create_finding("error", NOT_DELIVERABLE, f"compiler/{LAYER_NAMES_FILE}", message, fix))
        return findings or self._check_masks()

    def _check_masks(self) -> list[Finding]:
        """The plan leaves masked scores in float. Return a finding if the compiler cannot, and that costs accuracy."""
        record = self.run.record
        tensors = [name for name, reason in self.run.plan.floats.items() if reason == float_exclusions.MASK]
        keeps_floats = get_backend(record.profile).override_routes["precision"].accepts("float")
        if not tensors or keeps_floats or not find_infinite_masks(self.run.graph):
            return []
        simulated = self._load_or_simulate("masks", partial(self._simulate_quantized_masks, tensors))
        degraded = [
            (actual.centred_db, expected.centred_db)
            for actual, expected in zip(simulated.outputs, record.outputs, strict=True)
            if actual.centred_db is not None
            and expected.centred_db is not None
            and expected.centred_db - actual.centred_db > _NEGLIGIBLE_LOSS_DB
        ]
        if not degraded:
            return []
        message = (
            f"The run keeps masked attention scores in float ({format_name_list(tensors)}), and compile.py cannot ask "
            f"{record.profile.title} for that. It builds a W8A8 model{self._describe_scores(simulated)}."
        )
        fix = "Sign off on outputs of the compiled model, or export the model without its mask."
        if all(actual_db >= max(expected_db - _MAX_LOSS_DB, _SAFE_CENTRED_DB) for actual_db, expected_db in degraded):
            return [create_finding("warning", "mask-quantized", tensors[0], message, fix)]
        return [create_finding("error", NOT_DELIVERABLE, tensors[0], message, fix)]

    def list_warnings(self) -> list[Finding]:
        """Return `check_delivery` as warnings, for the commands that make or select a run."""
        return [item.replace(severity="warning") for item in self.check_delivery()]

    def _describe_defaults(self) -> str:
        raised = f"{len(self.raised_layers)} raised layers" if self.raised_layers else "no raised layer"
        return f"{self.delivery.recipe.method} ranges, {raised}"

    def _describe_scores(self, simulated: _DeliverySimulation) -> str:
        record = self.run.record
        scores = []
        outputs = [
            (actual.centred_db, expected.centred_db, expected.name)
            for actual, expected in zip(simulated.outputs, record.outputs, strict=False)
            if actual.centred_db is not None and expected.centred_db is not None
        ]
        if outputs:
            actual_db, expected_db, name = min(outputs)
            scores.append(f"a centred SQNR of {actual_db:.1f} dB on '{name}' (this run: {expected_db:.1f} dB)")
        run_metrics = {metric.name: metric for metric in record.metrics}
        for metric in simulated.metrics[:1]:
            if metric.name in run_metrics:
                values = metric.int8, run_metrics[metric.name].int8, metric.fp32
                built_text, run_text, fp32_text = (format_metric_value(metric.name, value) for value in values)
                scores.append(f"{metric.title} {built_text} (this run: {run_text}, FP32: {fp32_text})")
        return f", which in simulation has {' and '.join(scores)}" if scores else ""

    def _get_simulation(self, delivery: Delivery) -> _DeliverySimulation:
        if not delivery.dropped:
            return _DeliverySimulation(equals_run=True)
        key = delivery.recipe.model_dump_json() + delivery.profile.model_dump_json()
        return self._load_or_simulate(key, partial(self._simulate_delivery, delivery))

    def _load_or_simulate(self, key: str, simulate: Callable[[], _DeliverySimulation]) -> _DeliverySimulation:
        """Return the result of `simulate`, from the study's cache if it has one for this run and `key`."""
        digest = hash_text(__version__ + self.run.plan.json + self.run.record.model_dump_json() + key)
        path = self.run.study.paths.cache / f"delivered-{digest[:16]}.json"
        with suppress(InputError):
            return read_record(path, _DeliverySimulation)
        logger.info("compile.py may not build the run %r as simulated; simulating what it builds", self.run.record.name)
        simulated = simulate()
        # A read-only study can still be evaluated.
        with suppress(InputError):
            write_record(path, simulated)
        return simulated

    def _simulate_delivery(self, delivery: Delivery) -> _DeliverySimulation:
        run = self.run
        session = self.session
        if session is None or session.profile != delivery.profile:
            session = self._open_session(delivery.profile, run.graph)
        try:
            simulation = session.build_simulation(delivery.recipe, run.adjusted, session.calibrate_tuned(run.adjusted))
        except InputError as error:
            # For example, an override names a layer that the compiler's own fusions do not form.
            logger.info("The delivered recipe has no valid plan: %s", error)
            return _DeliverySimulation()
        has_batchnorm = any(node.op == "BatchNormalization" for node in run.graph.nodes)
        folds_more = has_batchnorm and delivery.profile.fold_batchnorm and not run.record.profile.fold_batchnorm
        if not folds_more and _are_plans_equivalent(simulation.plan, run.plan):
            return _DeliverySimulation(equals_run=True)
        return self._score_simulation(session, simulation)

    def _simulate_quantized_masks(self, tensors: list[str]) -> _DeliverySimulation:
        """Score the run with the mask values of model.onnx, and with min-max ranges for `tensors`."""
        run = self.run
        profile = run.record.profile
        mask_value = run.study.manifest.mask_value
        graph = run.graph if mask_value is None else replace_infinite_masks(run.graph, mask_value)
        session = self._open_session(profile, graph)
        statistics = session.calibrate()
        zero_point = run.record.recipe.zero_point
        symmetric = profile.symmetric_activations if zero_point is None else not zero_point
        encodings = {}
        for name in set(tensors).intersection(statistics.list_tensors()):
            low, high = np.nan_to_num(np.array(statistics.get_tensor(name).range, np.float32))
            encodings[name] = compute_encoding(low, high, profile.activation_type, symmetric)
        plan = replace(run.plan, activations=run.plan.activations | encodings)
        simulation = session.build_simulation(run.record.recipe, run.adjusted, statistics)
        return self._score_simulation(session, replace(simulation, plan=plan))

    def _open_session(self, profile: TargetProfile, graph: Graph) -> "QuantizationSession":
        # These import torch, which the sign-off of a deliverable run does not need.
        from calibwb.analysis.session import open_session
        from calibwb.engine.scheduler import ExecutionConfig

        return open_session(self.run.study, profile, self.session.compute if self.session else ExecutionConfig(), graph)

    def _score_simulation(self, session: "QuantizationSession", simulation: "FakeQuantModel") -> _DeliverySimulation:
        from calibwb.analysis.evaluation import measure_cumulative_error

        study = self.run.study
        title = "Simulating compile.py's model"
        scores = measure_cumulative_error(study, session, simulation, self.metric, title=title).accumulator
        task = study.manifest.task
        outputs = compute_output_errors(scores, task, self.run.graph.outputs)
        return _DeliverySimulation(
            plan=simulation.plan.json, outputs=outputs, metrics=compute_task_metrics(scores, task)
        )


def _are_plans_equivalent(first: QuantizationPlan, second: QuantizationPlan) -> bool:
    """Return whether both plans quantize the same tensors to the same values."""
    for first_encodings, second_encodings in (
        (first.activations, second.activations),
        (first.constants, second.constants),
    ):
        if first_encodings.keys() != second_encodings.keys():
            return False
        if not all(
            _are_encodings_equivalent(encoding, second_encodings[name]) for name, encoding in first_encodings.items()
        ):
            return False
    return True


def _are_encodings_equivalent(first: Encoding, second: Encoding) -> bool:
    """int8 and uint8 with equal bounds are equivalent. The tolerance allows for recalibration on another CPU."""
    if (first.bits, first.is_integer, first.scale.size) != (second.bits, second.is_integer, second.scale.size):
        return False
    return bool(np.allclose(np.ravel(first.bounds), np.ravel(second.bounds), rtol=1e-4, atol=0))
