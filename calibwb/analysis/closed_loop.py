"""Run a streaming model along stretches of frames, with the quantized model reading its own state."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from calibwb.analysis.error_jobs import CumulativeErrorJob
from calibwb.analysis.state_stepper import StateStepper
from calibwb.common import progress
from calibwb.engine.batch_sizing import choose_intra_op_thread_count
from calibwb.engine.scheduler import ExecutionConfig, run_job, use_torch_threads
from calibwb.graph.ir import Arrays, Graph
from calibwb.metrics.accumulator import Accumulator
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.samples.sample_store import Batch, SampleStore
from calibwb.samples.stretches import list_stretches


@dataclass(frozen=True)
class ClosedLoopBatch:
    """`frames` has the FP32 model's states. `simulation` reads `states` instead, and returns `outputs`."""

    frames: Batch
    states: Arrays
    simulation: FakeQuantModel

    @cached_property
    def outputs(self) -> Arrays:
        return self.simulation.run(self.frames.inputs | self.states)


@dataclass
class _ClosedLoopErrorJob:
    """`job` on batches of frames and the quantized model's states."""

    job: CumulativeErrorJob
    title: str

    @property
    def graph(self) -> Graph:
        return self.job.graph

    def measure(self, batch: tuple[Batch, Arrays], accumulator: Accumulator) -> None:
        frames, states = batch
        self.job.measure(frames, accumulator, states)


@dataclass(frozen=True)
class ClosedLoop:
    """The stretches stored in `directory`, for a model whose outputs feed its inputs as `state` maps them.

    The stored states are those of the FP32 model in closed loop, so only the quantized model runs step by step.
    """

    directory: Path
    state: Mapping[str, str]

    @cached_property
    def samples(self) -> SampleStore:
        return SampleStore(self.directory)

    def measure_cumulative_error(self, job: CumulativeErrorJob, compute: ExecutionConfig) -> Accumulator:
        """Return the result of `job` for every frame. The workers measure while this thread advances the states."""
        with self._start_stepper(job.simulation, compute) as (stepper, _):

            def load_batch(indices: Sequence[int]) -> tuple[Batch, Arrays]:
                frames = self.samples.load(indices)
                return frames, stepper.advance_states(frames)

            return run_job(_ClosedLoopErrorJob(job, job.title), load_batch, stepper.frame_order, compute)

    def run_batches(
        self, simulation: FakeQuantModel, compute: ExecutionConfig, title: str
    ) -> Iterator[ClosedLoopBatch]:
        """Yield every frame once. A batch holds consecutive frames of several stretches, which run together."""
        with self._start_stepper(simulation, compute) as (stepper, batch_size):
            for start in range(0, len(self.samples), batch_size):
                frames = self.samples.load(stepper.frame_order[start : start + batch_size])
                states = stepper.advance_states(frames)
                progress.report_progress(title, start + len(frames.indices), len(self.samples))
                yield ClosedLoopBatch(frames, states, simulation)

    @contextmanager
    def _start_stepper(
        self, simulation: FakeQuantModel, compute: ExecutionConfig
    ) -> Iterator[tuple[StateStepper, int]]:
        """Yield a stepper and the batch size, with no more torch threads than one step can use."""
        graph = simulation.reference.graph
        _, batch_size = compute.choose_thread_and_batch_size(graph, gradients=False)
        stretches = list_stretches(self.samples)
        stretch_count = min(len(stretches), batch_size)
        with use_torch_threads(choose_intra_op_thread_count(graph, stretch_count)):
            yield StateStepper(simulation, self.state, stretches, stretch_count), batch_size
