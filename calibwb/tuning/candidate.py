"""One point of the search: a float model, a recipe and tuned constants, scored on validation samples alone."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from calibwb.analysis.attribution import choose_sample_budget
from calibwb.analysis.session import QuantizationSession
from calibwb.engine.scheduler import BatchJob
from calibwb.graph.equivalence import REWRITE_TOLERANCE, check_equivalence
from calibwb.graph.ir import Arrays, Graph, Node
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.metrics.accumulator import Accumulator
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.recipe import QuantizationRecipe
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.samples.sample_store import Batch
from calibwb.study.fingerprints import compute_fingerprint
from calibwb.tuning.effort import SearchSettings
from calibwb.tuning.noise_model import NoiseModel, NoiseProfileJob
from calibwb.tuning.objective import ReferenceOutputCache, TuningObjective
from calibwb.tuning.range_ties import RangeTie, compute_tied_ranges, find_range_ties
from calibwb.tuning.validation import ValidationJob, ValidationScores, choose_replicate_count

logger = logging.getLogger(__name__)

_EQUIVALENCE_SAMPLE_COUNT = 2


@dataclass(eq=False)
class Candidate:
    """Ranges come from the fit split of the calibration samples, so that the validation split is unseen data.

    Only methods run the model, and each does so once.
    """

    session: QuantizationSession
    recipe: QuantizationRecipe
    adjusted: Arrays = field(default_factory=dict)
    detail: str = ""
    settings: SearchSettings = field(default_factory=SearchSettings)
    reference_outputs: ReferenceOutputCache = field(default_factory=ReferenceOutputCache)
    # `adjusted` as distillation left it.
    distilled: Arrays = field(default_factory=dict)
    _plan: QuantizationPlan | None = field(default=None, init=False)
    _scores: ValidationScores | None = field(default=None, init=False)
    _noise_model: NoiseModel | None = field(default=None, init=False)

    @property
    def graph(self) -> Graph:
        return self.session.graph

    @property
    def sets_ranges(self) -> bool:
        """Whether any range reaches the compiler, and not only one that a Clip narrows."""
        return self.settings.imports_ranges and not self.session.profile.clip_ops

    @cached_property
    def cache_key(self) -> str:
        settings = self.sets_ranges, self.settings.effort.is_thorough
        return f"{self.recipe.model_dump_json()}{compute_fingerprint(self.adjusted)}{settings}"

    def build_objective(self) -> TuningObjective:
        return TuningObjective(self.session.task, self.session.calibrate_probe_weights())

    def build_plan(self) -> QuantizationPlan:
        if self._plan is None:
            statistics = self.session.calibrate_tuned(self.adjusted, fit_only=True)
            plan = self.session.build_plan(self.recipe, self.adjusted, statistics)
            recipe = self.tie_ranges(self.recipe, plan)
            self._plan = plan if recipe is self.recipe else self.session.build_plan(recipe, self.adjusted, statistics)
        return self._plan

    def find_ties(self, plan: QuantizationPlan) -> dict[str, RangeTie]:
        return find_range_ties(self.graph, self.session.layers, plan) if self.sets_ranges else {}

    def tie_ranges(self, recipe: QuantizationRecipe, plan: QuantizationPlan) -> QuantizationRecipe:
        """Return `recipe`, whose plan is `plan`, with the tied ranges."""
        ranges = compute_tied_ranges(self.find_ties(plan), plan)
        return recipe.replace(ranges=recipe.ranges | ranges) if ranges else recipe

    def build_simulation(self) -> FakeQuantModel:
        return FakeQuantModel(self.session.build_reference(), self.build_plan(), self.adjusted)

    def list_tunable_ranges(self) -> list[str]:
        """Return the per-tensor 8-bit activations whose range neither the target nor an override fixes."""
        session = self.session
        activations = self.build_plan().activations
        overrides = self.recipe.resolve_overrides(session.layers)
        overridden = {name for name, override in overrides.items() if override.range or override.method}
        layers = (layer for layer in session.layers if layer.name not in overridden)
        layers = (layer for layer in layers if layer.parts[-1].op not in session.profile.fixed_ranges)
        names = dict.fromkeys(name for layer in layers for name in layer.outputs if name in activations)
        return [name for name in names if activations[name].is_8_bit and activations[name].is_per_tensor]

    def find_overridden_nodes(self) -> set[Node]:
        """Return the nodes of the layers that the user's overrides name, which a rewrite must not copy."""
        overrides = self.recipe.resolve_overrides(self.session.layers)
        return {node for layer in self.session.layers if layer.name in overrides for node in layer.nodes}

    def run_job(self, job: BatchJob, indices: list[int]) -> Accumulator:
        """Run `job` on calibration samples. An interrupted search does not repeat it."""
        return self.session.run_job(job, self.session.calibration, indices, self.cache_key)

    def measure_validation_db(self) -> float:
        """Return the plain output SQNR on the validation split."""
        return self.measure_scores().sqnr_db

    def measure_objective_db(self) -> float:
        """Return the output SQNR on the validation split, with the error weighted as the task defines."""
        return self.measure_scores().objective_db

    def measure_scores(self) -> ValidationScores:
        if self._scores is None:
            self._scores = ValidationScores(self._run_validation())
        return self._scores

    def _run_validation(self) -> Accumulator:
        session = self.session
        job = ValidationJob(self.build_simulation(), self.build_objective(), self.reference_outputs)
        streams = session.validation_streams
        if streams is None:
            if self.settings.effort.is_thorough:
                job.replicate_count = choose_replicate_count(job.simulation.reference, len(session.validation_indices))
            return self.run_job(job, session.validation_indices)

        def run_closed_loop() -> Arrays:
            job.objective = job.objective.without_states(streams.state)
            accumulator = Accumulator()
            for batch in streams.run_batches(job.simulation, session.compute, "Validating in closed loop"):
                job.measure(batch.frames, accumulator, batch.outputs)
            return accumulator.arrays

        return Accumulator(session.load_or_compute(f"closed loop {self.cache_key}", run_closed_loop))

    def measure_noise_model(self) -> NoiseModel:
        """Use at most half of the fit samples, so that the others show how far the extremes still grow."""
        if self._noise_model is None:
            session = self.session
            job = NoiseProfileJob(session.build_reference(), self.build_objective())
            sample_count = min(choose_sample_budget(self.graph).sensitivity, len(session.fit_indices) // 2)
            accumulator = self.run_job(job, self.select_fit_indices(sample_count))
            plan = self.build_plan()
            self._noise_model = NoiseModel(self.graph, plan, session.calibrate_fit(), accumulator, self.find_ties(plan))
        return self._noise_model

    def select_fit_indices(self, max_count: int) -> list[int]:
        return self.session.calibration.select_subset(max_count, self.session.fit_indices)

    def load_fit_batches(self, max_count: int) -> Iterator[Batch]:
        indices = self.select_fit_indices(max_count)
        thread_count, batch_size = self.session.compute.choose_thread_and_batch_size(self.graph)
        if batch_size > 1:
            batch_size *= thread_count
        for start in range(0, len(indices), batch_size):
            yield self.session.calibration.load(indices[start : start + batch_size])

    def rewrite_model(self, constants: Arrays, detail: str, graph: Graph | None = None) -> Iterator["Candidate"]:
        """Yield the candidate with `constants` replaced in its graph or in `graph`, if the FP32 outputs are equal."""
        if self.adjusted or self.recipe.ranges:
            raise ValueError("A rewrite would invalidate the candidate's tuned constants and ranges.")
        if not constants and graph is None:
            return
        graph = (graph or self.graph).with_constants(constants)
        if self._has_equal_outputs(graph):
            yield replace(self, session=self.session.with_graph(graph), detail=detail)
        else:
            logger.info("Discarding a rewrite (%s): it changes the FP32 outputs", detail)

    def _has_equal_outputs(self, graph: Graph) -> bool:
        outputs = self.session.build_reference().executor.graph.outputs
        indices = self.select_fit_indices(_EQUIVALENCE_SAMPLE_COUNT)
        samples = [self.session.calibration.load([index]).get_sample(0) for index in indices]
        # One ONNX Runtime session at a time, since each holds a copy of the weights.
        expected = list(map(OrtGraphRunner(replace(self.graph, outputs=outputs)), samples))
        actual = map(OrtGraphRunner(replace(graph, outputs=outputs)), samples)
        return check_equivalence(zip(expected, actual, strict=True), REWRITE_TOLERANCE).is_equivalent
