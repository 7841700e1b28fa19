"""One float model with its target profile and calibration samples, ready to calibrate and simulate."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

from calibwb.analysis.closed_loop import ClosedLoop
from calibwb.common import progress
from calibwb.common.hashing import hash_text
from calibwb.engine.ort_validation import find_mismatched_nodes
from calibwb.engine.scheduler import BatchJob, ExecutionConfig, run_job
from calibwb.graph.fusion import FusedLayer, group_layers
from calibwb.graph.ir import Arrays, Graph
from calibwb.graph.ort_runner import OrtGraphRunner
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.tasks import TaskSpec
from calibwb.profiles.schema import TargetProfile
from calibwb.quantization.calibration import CalibrationJob
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.planner import build_plan, list_calibrated_tensors
from calibwb.quantization.recipe import QuantizationRecipe
from calibwb.quantization.simulator import FakeQuantModel, FloatModel
from calibwb.quantization.statistics import CalibrationStatistics
from calibwb.samples.sample_store import Batch
from calibwb.samples.stretches import VALIDATION_DIRECTORY
from calibwb.study.cache import JobCache
from calibwb.study.fingerprints import compute_fingerprint
from calibwb.study.storage import Study

logger = logging.getLogger(__name__)


class SampleLoader(Protocol):
    """Indexed samples, such as a `SampleStore`."""

    def __len__(self) -> int: ...

    def load(self, indices: Sequence[int]) -> Batch: ...

    def select_subset(self, count: int, among: Sequence[int] | None = None) -> list[int]:
        """Return a deterministic choice of at most `count` indices."""

    def split_fit_and_validation(self) -> tuple[list[int], list[int]]:
        """Return the indices to fit on, and those to validate on."""


@dataclass(eq=False)
class QuantizationSession:
    """Only methods run the model, and each of `build_reference` and the `calibrate` methods does so once.

    Without a `cache`, nothing is written to disk. `original_graph` is the model of which `graph` is a rewrite, if any.
    A streaming model has `validation_streams`, on which candidates are scored in closed loop.
    """

    graph: Graph
    profile: TargetProfile
    calibration: SampleLoader
    compute: ExecutionConfig = field(default_factory=ExecutionConfig)
    cache: JobCache | None = None
    original_graph: Graph | None = None
    task: TaskSpec = field(default_factory=TaskSpec)
    validation_streams: ClosedLoop | None = None

    def __post_init__(self) -> None:
        self.layers: list[FusedLayer] = group_layers(self.graph, self.profile.fusions)
        self.fit_indices, self.validation_indices = self.calibration.split_fit_and_validation()
        self._reference: FloatModel | None = None
        self._statistics: dict[str, CalibrationStatistics] = {}

    @property
    def is_rewritten(self) -> bool:
        return self.original_graph is not None

    def with_graph(self, graph: Graph) -> "QuantizationSession":
        """Return a session for `graph`, which is the original model or a rewrite with equal FP32 outputs."""
        if graph is self.graph:
            return self
        original = self.original_graph or self.graph
        return replace(self, graph=graph, original_graph=None if graph is original else original)

    def build_reference(self) -> FloatModel:
        """Return the FP32 model. Nodes that disagree with ONNX Runtime on one sample run in ONNX Runtime."""
        if self._reference is None:
            progress.report_progress("Checking FP32 against ONNX Runtime")
            reference = FloatModel(
                self.graph, self.layers, self.compute.local_device, worker_device=self.compute.device
            )
            batch = self.calibration.load(self.calibration.select_subset(1))
            outputs = OrtGraphRunner(replace(self.graph, outputs=reference.executor.graph.outputs))(batch.get_sample(0))
            expected = {name: value[None] for name, value in outputs.items() if hasattr(value, "shape")}
            fallback_nodes = find_mismatched_nodes(reference.executor, batch.inputs, expected)
            if fallback_nodes:
                logger.info("Running these nodes in ONNX Runtime, since their FP32 outputs differ: %s", fallback_nodes)
                reference = replace(reference, ort_fallback_outputs=fallback_nodes)
            self._reference = reference
        return self._reference

    def calibrate_fit(self) -> CalibrationStatistics:
        """Return the statistics of the samples at `fit_indices`."""
        return self._calibrate_split("fit", self.fit_indices, "Calibrating")

    def calibrate_validation(self) -> CalibrationStatistics:
        """Return the statistics of the samples at `validation_indices`."""
        return self._calibrate_split("validation", self.validation_indices, "Calibrating on the validation split")

    def calibrate(self) -> CalibrationStatistics:
        """Return the statistics of all calibration samples."""
        if "all" not in self._statistics:
            self._statistics["all"] = self.calibrate_fit().merge(self.calibrate_validation())
        return self._statistics["all"]

    def calibrate_tuned(self, adjusted: Arrays, fit_only: bool = False) -> CalibrationStatistics:
        """Return the statistics from which the ranges of the model with the tuned constants `adjusted` derive.

        A compiler that imports no ranges calibrates that model itself. Any other takes the ranges of the plan.
        """
        if not adjusted or ("ranges" in self.profile.takes and not self.profile.clip_ops):
            return self.calibrate_fit() if fit_only else self.calibrate()
        job = CalibrationJob(replace(self.build_reference(), graph=self.graph.with_constants(adjusted)))
        indices = self.fit_indices if fit_only else range(len(self.calibration))
        return CalibrationStatistics(self.run_job(job, self.calibration, indices, compute_fingerprint(adjusted)))

    def calibrate_probe_weights(self) -> dict[str, float]:
        """Return each probe's weight in the output error, which the task defines."""
        statistics = self.calibrate_fit()
        energies = {name: statistics.get_mean_energy(name) for name in self.build_reference().probes}
        return self.task.definition.compute_output_weights(energies)

    def build_plan(
        self, recipe: QuantizationRecipe, adjusted: Arrays, statistics: CalibrationStatistics
    ) -> QuantizationPlan:
        """Return the plan for the model with the tuned constants `adjusted`."""
        return build_plan(self.graph.with_constants(adjusted), self.layers, self.profile, recipe, statistics)

    def build_simulation(
        self, recipe: QuantizationRecipe, adjusted: Arrays, statistics: CalibrationStatistics
    ) -> FakeQuantModel:
        return FakeQuantModel(self.build_reference(), self.build_plan(recipe, adjusted, statistics), adjusted)

    def run_job(
        self, job: BatchJob, samples: SampleLoader, indices: Sequence[int], cache_key: str | None = None
    ) -> Accumulator:
        """Run `job`. With `cache_key`, which identifies it among this session's jobs of its type, it can resume."""
        checkpoint = None
        if self.cache and cache_key is not None:
            job_key = f"{self._cache_key}{type(job).__name__}{list(indices)}{cache_key}"
            checkpoint = self.cache.get_checkpoint_path(job_key)
        return run_job(job, samples.load, indices, self.compute, checkpoint)

    def load_or_compute(self, cache_key: str, compute: Callable[[], Arrays]) -> Arrays:
        """Return the result of work that is not divided by samples, from the cache if an interrupted run left it."""
        return self.cache.load_or_compute(self._cache_key + cache_key, compute) if self.cache else compute()

    def clear_checkpoints(self) -> None:
        if self.cache:
            self.cache.clear_checkpoints()

    @cached_property
    def _cache_key(self) -> str:
        original = (self.original_graph or self.graph).constants
        changed = {name: array for name, array in self.graph.constants.items() if array is not original.get(name)}
        # A rewrite may add or replace nodes without changing a constant.
        nodes = hash_text(repr([(node.op, node.inputs) for node in self.graph.nodes]))
        return f"{self.profile.model_dump_json()}{compute_fingerprint(changed)}{nodes}"

    def _calibrate_split(self, split: str, indices: list[int], title: str) -> CalibrationStatistics:
        if split not in self._statistics:
            logger.info("Calibrating on the %d samples of the %s split", len(indices), split)
            job = CalibrationJob(self.build_reference(), title)
            if self.cache and not self.is_rewritten:
                path = self.cache.get_statistics_path(
                    "\0".join([split, *list_calibrated_tensors(self.graph, self.layers)])
                )
                accumulator = run_job(job, self.calibration.load, indices, self.compute, path)
            else:
                accumulator = self.run_job(job, self.calibration, indices, split)
            self._statistics[split] = CalibrationStatistics(accumulator)
        return self._statistics[split]


def open_session(
    study: Study, profile: TargetProfile, compute: ExecutionConfig, graph: Graph | None = None
) -> QuantizationSession:
    """Return a session with the samples and the cache of `study`, for its model or for the rewrite `graph`."""
    graph = graph or study.graph
    original_graph = None if graph is study.graph else study.graph
    cache = JobCache(study.paths.cache)
    state = study.manifest.settings.state
    streams = ClosedLoop(study.paths.calibration / VALIDATION_DIRECTORY, state) if state else None
    return QuantizationSession(
        graph, profile, study.calibration, compute, cache, original_graph, study.manifest.task, streams
    )
