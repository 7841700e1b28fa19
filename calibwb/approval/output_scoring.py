"""Score outputs that a device or a vendor's simulator computed for the held-out samples, beside the simulation."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from calibwb.analysis.closed_loop import ClosedLoop
from calibwb.analysis.scoring import create_output_evaluator
from calibwb.analysis.session import open_session
from calibwb.approval.device_comparison import LayerDivergence, OutputMetrics, OutputStage
from calibwb.approval.gap_diagnosis import GapDiagnosis, compute_centred_sqnr, diagnose_gap, generate_axis_permutations
from calibwb.backends.artifacts import build_partitioned_model
from calibwb.backends.partitioned_model import PartitionedModel
from calibwb.common import progress
from calibwb.engine.scheduler import ExecutionConfig
from calibwb.graph.ir import Arrays
from calibwb.metrics.accumulator import Accumulator
from calibwb.metrics.output_error import compute_output_errors, compute_task_metrics
from calibwb.metrics.sqnr import compute_sqnr_db
from calibwb.metrics.tasks import UserMetric
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.samples.sample_store import Batch
from calibwb.study.storage import StoredRun

logger = logging.getLogger(__name__)

_DIAGNOSIS_SAMPLE_COUNT = 16
_SUBSAMPLE_SIZE = 512
# An output that the simulation leaves exact must not outrank one with a real gap.
_MAX_RANKED_SQNR_DB = 60


@dataclass(frozen=True)
class MeasuredOutputs:
    """`load` returns the outputs `names` of `stage` for a held-out sample's index, in the graph's shapes and dtypes."""

    stage: OutputStage
    names: list[str]
    load: Callable[[int], Arrays]


@dataclass(frozen=True)
class OutputScorer:
    """Compares measured outputs of the model that `run` compiles to with FP32, one sample at a time."""

    run: StoredRun

    @cached_property
    def simulation(self) -> FakeQuantModel:
        run = self.run
        session = open_session(run.study, run.record.profile, ExecutionConfig(), run.graph)
        return FakeQuantModel(session.build_reference(), run.plan, run.adjusted)

    @cached_property
    def partitioned_model(self) -> PartitionedModel:
        return build_partitioned_model(self.run.study, self.run.float_model)

    @cached_property
    def _diagnosis_batch(self) -> Batch:
        holdout = self.run.study.holdout
        return holdout.load(range(min(_DIAGNOSIS_SAMPLE_COUNT, len(holdout))))

    @cached_property
    def _diagnosis_fp32(self) -> Arrays:
        return self.simulation.reference.executor.run(self._diagnosis_batch.inputs)

    def score_outputs(self, measured: MeasuredOutputs, metric: UserMetric | None) -> Accumulator:
        """Return the per-sample scores of `measured`, after the host's post-processing."""
        holdout = self.run.study.holdout
        evaluator = create_output_evaluator(self.run.study, metric)
        scores = Accumulator()
        for index in range(len(holdout)):
            progress.report_progress("Comparing", index + 1, len(holdout))
            batch = holdout.load([index])
            outputs = measured.load(index)
            if measured.stage == "device":
                outputs = self.partitioned_model.compute_outputs(batch.get_sample(0), outputs)
            fp32 = self.simulation.reference.executor.run(batch.inputs)
            actual = {name: array[None] for name, array in outputs.items()}
            evaluator.update(scores, batch.indices, fp32, actual, batch.truths, batch.frames)
        return scores

    def summarize_scores(self, scores: Accumulator) -> OutputMetrics:
        task = self.run.study.manifest.task
        return OutputMetrics(
            outputs=compute_output_errors(scores, task, self.run.graph.outputs),
            metrics=compute_task_metrics(scores, task),
        )

    def compute_sorted_sqnr(self, measured: MeasuredOutputs) -> float:
        """Return the SQNR of the first output's sorted values, which neither sample order nor layout affects."""
        name = measured.names[0]
        expected = np.sort(self._diagnosis_fp32[name], axis=None)
        actual = np.sort([measured.load(index)[name] for index in self._diagnosis_batch.indices], axis=None)
        return compute_sqnr_db(_compute_energy(expected), _compute_energy(actual - expected))

    def compare_layer_dumps(self, tensors: list[str], load_dumps: Callable[[int], Arrays]) -> list[LayerDivergence]:
        """Return the SQNR of each of `tensors`, whose measured values `load_dumps` returns for a sample's index."""
        holdout = self.run.study.holdout
        energies = {name: np.zeros(3) for name in tensors}
        for index, states in self._iterate_simulated_states():
            fp32, simulated = self.simulation.capture_tensors(holdout.load([index]).inputs, tensors, states)
            for name, dump in load_dumps(index).items():
                terms = (fp32[name], simulated[name] - fp32[name], dump - fp32[name])
                energies[name] += list(map(_compute_energy, terms))
        return self._list_layers(energies)

    def _iterate_simulated_states(self) -> Iterator[tuple[int, Arrays]]:
        """Yield each held-out sample's index, and the recurrent states, if any, that the simulation has before it."""
        study = self.run.study
        if not study.manifest.settings.state:
            for index in range(len(study.holdout)):
                progress.report_progress("Comparing layers", index + 1, len(study.holdout))
                yield index, {}
            return
        closed_loop = ClosedLoop(study.paths.holdout, study.manifest.settings.state)
        for batch in closed_loop.run_batches(self.simulation, ExecutionConfig(), "Comparing layers"):
            for row, index in enumerate(batch.frames.indices.tolist()):
                yield index, {name: array[row : row + 1] for name, array in batch.states.items()}

    def compare_layer_energies(
        self, measured: Mapping[str, Sequence[float]], sample_count: int
    ) -> list[LayerDivergence]:
        """Return each layer's SQNR from a tool's (signal, noise) energies over the first `sample_count` samples.

        The tool's reference is model.onnx, so the simulation's reference here also has the tuned weights.
        """
        tensors = [layer.tensor for layer in self.run.record.layers if layer.tensor in measured]
        if not tensors:
            return []
        holdout = self.run.study.holdout
        reference = self.simulation.reference
        tuned_reference = replace(reference, graph=reference.graph.with_constants(self.run.adjusted))
        batch = holdout.load(range(min(sample_count, len(holdout))))
        fp32, simulated = FakeQuantModel(tuned_reference, self.run.plan).capture_tensors(batch.inputs, tensors)
        energies = {}
        for name in filter(fp32.__contains__, tensors):
            signal, noise = measured[name]
            # With another signal energy, the tool dumped a part of the tensor or a padded copy.
            if np.isclose(signal, _compute_energy(fp32[name]), rtol=1e-2, atol=0):
                energies[name] = np.array([signal, _compute_energy(simulated[name] - fp32[name]), noise])
        return self._list_layers(energies)

    def diagnose_gap(self, measured: MeasuredOutputs) -> GapDiagnosis:
        """Return why `measured` is below the simulation, for the output with the largest gap."""
        batch = self._diagnosis_batch
        fp32 = self._diagnosis_fp32
        simulated = self.simulation.run(batch.inputs)
        samples = [measured.load(index) for index in batch.indices]
        names = [name for name in measured.names if self.partitioned_model.full_graph.types[name].shape is not None]
        stacks = {name: np.stack([sample[name] for sample in samples]) for name in names}

        def compute_gap_db(name: str) -> float:
            simulated_db = min(compute_centred_sqnr(fp32[name], simulated[name]), _MAX_RANKED_SQNR_DB)
            return simulated_db - compute_centred_sqnr(fp32[name], stacks[name])

        if not stacks:
            return GapDiagnosis("unknown", "every output has a data-dependent shape.", "Compare per-layer dumps.")
        name = max(stacks, key=compute_gap_db)
        nearest = self._find_nearest_outputs(name, stacks[name])
        generate_candidates = partial(self._generate_misread_outputs, measured.stage, name)
        diagnosis = diagnose_gap(fp32[name], simulated[name], stacks[name], nearest, generate_candidates)
        logger.info("Diagnosed the gap on the output '%s' as %s", name, diagnosis.gap)
        return diagnosis

    def _list_layers(self, energies: Mapping[str, np.ndarray]) -> list[LayerDivergence]:
        """Each value of `energies` holds the signal, the simulated noise and the measured noise."""
        return [
            LayerDivergence(
                name=layer.name,
                simulated_db=compute_sqnr_db(sums[0], sums[1]),
                device_db=compute_sqnr_db(sums[0], sums[2]),
            )
            for layer in sorted(self.run.record.layers, key=lambda layer: layer.position)
            if (sums := energies.get(layer.tensor)) is not None
        ]

    def _find_nearest_outputs(self, name: str, stacked: np.ndarray) -> np.ndarray:
        """Return, for each row of `stacked`, the nearest FP32 value of the output `name` over all held-out samples."""
        holdout = self.run.study.holdout
        subsamples = _subsample_rows(stacked)
        nearest = np.array(self._diagnosis_fp32[name])
        min_distances = np.full(len(stacked), np.inf)
        for index in range(len(holdout)):
            progress.report_progress("Diagnosing the gap", index + 1, len(holdout))
            fp32 = self.simulation.reference.executor.run(holdout.load([index]).inputs)[name]
            distances = np.square(subsamples - _subsample_rows(fp32)).sum(axis=1)
            nearest[distances < min_distances] = fp32[0]
            min_distances = np.minimum(distances, min_distances)
        return nearest

    def _generate_misread_outputs(self, stage: OutputStage, name: str) -> Iterator[tuple[str, np.ndarray]]:
        """Yield a description and the FP32 output `name` for each transposed reading of a saved input."""
        model = self.partitioned_model
        samples = [self._diagnosis_batch.get_sample(row) for row in range(len(self._diagnosis_batch.indices))]
        feeds = list(map(model.compute_device_inputs, samples))

        def compute_output(row: int, replaced_input: Arrays) -> np.ndarray:
            outputs = model.run_stage("device", feeds[row] | replaced_input)
            return (model.compute_outputs(samples[row], outputs) if stage == "final" else outputs)[name]

        for layout in self.run.study.layouts:
            if not model.device.is_float(layout.name):
                continue
            saved = np.stack([layout.apply_permutation(feed[layout.name]) for feed in feeds])
            readings = (
                [layout, replace(layout, order=np.sort(layout.order, axis=None))] if layout.permuted else [layout]
            )
            for shape, transposed in generate_axis_permutations(saved):
                for reading in readings:
                    inputs = ({layout.name: reading.invert_permutation(array)} for array in transposed)
                    outputs = [compute_output(row, item) for row, item in enumerate(inputs)]
                    yield f"transposed ('{layout.name}' as {shape})", np.stack(outputs)


def _compute_energy(array: np.ndarray) -> float:
    return float(np.square(array, dtype=np.float64).sum())


def _subsample_rows(stacked: np.ndarray) -> np.ndarray:
    rows = stacked.reshape(len(stacked), -1)
    return np.nan_to_num(rows[:, :: max(rows.shape[1] // _SUBSAMPLE_SIZE, 1)]).astype(np.float64)
