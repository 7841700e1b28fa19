"""One round of training for one block of constants."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from calibwb.common import progress
from calibwb.common.errors import InputError
from calibwb.engine import batch_sizing
from calibwb.engine.kernel_builder import Values
from calibwb.engine.scheduler import use_torch_threads
from calibwb.engine.tf32 import disable_tf32
from calibwb.graph.ir import Arrays
from calibwb.quantization.statistics import Range
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.distillation.parameters import ConstantParameters, TrainedConstant
from calibwb.tuning.distillation.quantizers import TrainableQuantizers
from calibwb.tuning.distillation.training_data import TrainingData
from calibwb.tuning.effort import Deadline

logger = logging.getLogger(__name__)

# The learning rate of the logarithms of the ranges, at a step size of 1.
_RANGE_LEARNING_RATE = 0.03
_TRIAL_LEARNING_RATE = 0.003
_MAX_LEARNING_RATE = 0.3
_WARMUP_FRACTION = 0.1
# The fraction of the sampling probability that is uniform, so that no sequence is dropped for good.
_UNIFORM_PROBABILITY = 0.2


@dataclass(frozen=True)
class TrainingSchedule:
    """At a `step_size` of 1, a step in the worst direction changes the outputs as much as quantization does."""

    step_count: int
    batch_size: int
    step_size: float
    seed: int
    deadline: Deadline


@dataclass(frozen=True)
class TrainingResult:
    """`errors` holds each sequence's latest error, or NaN if it was never drawn. A deadline cuts `step_count`."""

    constants: Arrays
    ranges: dict[str, Range]
    errors: np.ndarray
    step_count: int


class BlockTrainer:
    """Trains `constants` and the ranges. The other constants are fixed and quantized, and these stay in float.

    The pass that rounds the weights follows, so their rounding noise does not disturb the gradients.
    """

    def __init__(self, candidate: Candidate, constants: Sequence[TrainedConstant], data: TrainingData) -> None:
        session = candidate.session
        simulation = candidate.build_simulation()
        self._candidate = candidate
        self._data = data
        self._reference = session.build_reference().executor
        objective = candidate.build_objective()
        self._objective = objective.without_states(data.state) if data.is_closed_loop else objective
        self._parameters = ConstantParameters(constants, self._reference.device)
        self._student = session.build_reference().build_executor(simulation.constants, None, self._parameters.tensors)
        ties = candidate.find_ties(simulation.plan)
        names = [name for name in candidate.list_tunable_ranges() if name not in ties]
        if not candidate.sets_ranges and candidate.recipe.method != "minmax":
            names = []
        self._quantizers = TrainableQuantizers(simulation, names, ties, candidate.sets_ranges)

    def train(self, schedule: TrainingSchedule, errors: np.ndarray) -> TrainingResult:
        """Run Adam. A sequence is drawn in proportion to its latest error in `errors`, since few hold most of it."""
        graph = self._candidate.graph
        errors = errors.copy()
        generator = np.random.default_rng(schedule.seed)
        groups = [{"params": self._parameters.changes}, {"params": [self._quantizers.log_factors]}]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-20, fused=True)
        thread_count, chunk_size = self._candidate.session.compute.choose_thread_and_batch_size(graph)
        chunk_size = chunk_size * thread_count if chunk_size > 1 else 1
        torch_thread_count = batch_sizing.choose_intra_op_thread_count(graph, min(chunk_size, schedule.batch_size))
        with use_torch_threads(torch_thread_count), disable_tf32(self._reference.device != "cpu"):
            trial_frames = self._data.load_frames(_draw_rows(errors, schedule.batch_size, generator), generator)
            learning_rate = min(
                schedule.step_size * self._measure_unit_rate(trial_frames, chunk_size), _MAX_LEARNING_RATE
            )
            logger.info("Training %d steps at the learning rate %.2g", schedule.step_count, learning_rate)
            step_count = 0
            for step in range(schedule.step_count):
                fraction = max((step + 0.5) / schedule.step_count, schedule.deadline.elapsed_fraction)
                if fraction >= 1:
                    break
                progress.report_progress("Distilling", step + 1, schedule.step_count)
                decay = min(fraction / _WARMUP_FRACTION, 1) * (1 - fraction)
                optimizer.param_groups[0]["lr"] = decay * learning_rate
                optimizer.param_groups[1]["lr"] = decay * schedule.step_size * _RANGE_LEARNING_RATE
                rows = _draw_rows(errors, schedule.batch_size, generator)
                errors[rows] = self._accumulate_gradients(self._data.load_frames(rows, generator), chunk_size)
                self._parameters.pass_gradients_to_changes()
                if np.isfinite(errors[rows]).all():
                    optimizer.step()
                optimizer.zero_grad()
                self._parameters.update_tensors()
                step_count += 1
        ranges = self._quantizers.get_ranges() if self._candidate.sets_ranges else {}
        errors = np.nan_to_num(errors, nan=np.nan, posinf=np.nan)
        return TrainingResult(self._parameters.get_arrays(), ranges, errors, step_count)

    def _measure_unit_rate(self, frames: list[Arrays], chunk_size: int) -> float:
        """Return the learning rate at which Adam's first step changes the outputs as much as quantization does."""
        parameters = self._parameters
        quantization_error = self._accumulate_gradients(frames, chunk_size).mean() / len(frames)
        parameters.pass_gradients_to_changes()
        self._quantizers.log_factors.grad = None
        inputs = {name: array[:chunk_size] for name, array in frames[0].items()}
        with torch.no_grad():
            before = self._student.run_layers(self._student.load_inputs(inputs))
            parameters.set_changes(-_TRIAL_LEARNING_RATE)
            after = self._student.run_layers(self._student.load_inputs(inputs))
            parameters.set_changes(0)
            change = float(self._compute_frame_errors(before, after).mean())
        rate = _TRIAL_LEARNING_RATE * math.sqrt(quantization_error / change) if change > 0 else 0
        return rate if math.isfinite(rate) else 0

    def _accumulate_gradients(self, frames: list[Arrays], chunk_size: int) -> np.ndarray:
        """Return each sequence's error. The loss is the sum of their roots, which keeps outliers from dominating."""
        sequence_count = len(next(iter(frames[0].values())))
        errors = []
        for start in range(0, sequence_count, chunk_size):
            chunk = [{name: array[start : start + chunk_size] for name, array in frame.items()} for frame in frames]
            try:
                chunk_errors = self._compute_errors(chunk)
                if chunk_errors.requires_grad:
                    torch.autograd.backward((chunk_errors + 1e-20).sqrt().sum())
            except torch.OutOfMemoryError as error:
                raise InputError(
                    "The GPU's memory ran out in distillation. Use a smaller `memory` or `batch`."
                ) from error
            errors.append(chunk_errors.detach().cpu().numpy())
        return np.concatenate(errors)

    def _compute_errors(self, frames: list[Arrays]) -> Tensor:
        self._quantizers.start_step()
        errors = torch.zeros(len(next(iter(frames[0].values()))), device=self._reference.device)
        states: Values = {}
        for inputs in frames:
            with torch.no_grad():
                expected = self._reference.run_layers(self._reference.load_inputs(inputs))
            values = self._student.load_inputs(inputs | states)
            actual = self._student.run_layers(values, hook=self._quantizers.fake_quantize)
            states = {name: actual[output] for output, name in self._data.state.items()}
            errors = errors + self._compute_frame_errors(expected, actual)
        return errors

    def _compute_frame_errors(self, expected: Values, actual: Values) -> Tensor:
        """Return each sample's error. An output whose shape depends on the data counts only if both shapes agree."""
        errors = torch.zeros(1, device=self._reference.device)
        for name, weight in self._objective.compute_weights(expected).items():
            if actual[name].shape == expected[name].shape:
                difference = torch.where(expected[name].isfinite(), actual[name] - expected[name], 0)
                errors = errors + (difference.square() * weight).reshape(len(difference), -1).sum(1)
        return errors


def _draw_rows(errors: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """Draw `count` distinct rows. One without a finite error counts as the worst known."""
    known = errors[np.isfinite(errors)]
    weights = np.where(np.isfinite(errors), errors, known.max(initial=0)) + math.ulp(0) * len(errors)
    probabilities = _UNIFORM_PROBABILITY / len(errors) + (1 - _UNIFORM_PROBABILITY) * weights / weights.sum()
    return generator.choice(len(errors), count, replace=False, p=probabilities / probabilities.sum())
