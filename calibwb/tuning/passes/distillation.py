"""Distillation: train weights, biases and ranges so that the quantized model reproduces the FP32 model's outputs.

Training runs in rounds. Each is stored when it ends, so a stopped search resumes after it, and is kept only if it
gains on the validation split. A compiler that derives its own ranges has them derived again after every round.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from calibwb.engine import batch_sizing
from calibwb.graph.ir import Arrays
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.distillation.parameters import TrainedConstant, list_trained_constants
from calibwb.tuning.distillation.trainer import BlockTrainer, TrainingSchedule
from calibwb.tuning.distillation.training_data import TrainingData
from calibwb.tuning.effort import Deadline, Effort

logger = logging.getLogger(__name__)

# Learned ranges leave the weights little to do. Against derived ranges they must move far enough to shrink extremes.
_STEP_SIZE = 0.2
_DERIVED_RANGES_STEP_SIZE = 0.6
_STEP_SIZE_DECAY = 4
_MIN_STEP_COUNT = 16
_BATCH_SIZE_LIMITS = (2, 16)
# A batch holds about this many activation values.
_BATCH_VALUES = 2**22
# A step costs this many FP32 passes for each sample, and this many FLOPs for each trained value.
_PASSES_PER_SAMPLE = 4
_FLOPS_PER_TRAINED_VALUE = 200
# A trained value takes five float32 arrays: itself, its gradient, its change and Adam's two moments.
_BYTES_PER_TRAINED_VALUE = 20
_MIN_BLOCK_BYTES = 2**24
_MAX_BLOCK_BYTES = 2**29
# The share of the remaining time that training may use, since the weights are rounded after it.
_TIME_FRACTION = 0.6
_ERRORS_KEY = "errors"
_STEP_COUNT_KEY = "step_count"
_CONSTANT_PREFIX = "constant:"
_RANGE_PREFIX = "range:"


def distill_model(candidate: Candidate) -> Iterator[Candidate]:
    """Yield the candidate of the best round. Nothing is trained if the effort allows too few steps for this model."""
    effort = candidate.settings.effort
    data = TrainingData.from_session(candidate.session)
    blocks = _split_into_blocks(candidate, _list_constants(candidate))
    schedule = _plan_round(candidate, effort, data, blocks)
    if not blocks or schedule.step_count < _MIN_STEP_COUNT or _lacks_gradients(candidate):
        logger.info("No distillation: %d block(s) of constants, %d steps a round", len(blocks), schedule.step_count)
        return
    deadline = candidate.settings.deadline.take_fraction(_TIME_FRACTION)
    best = candidate
    errors = np.full(len(data.sequences), np.nan)
    step_count = 0
    failure_count = 0
    for round_index in range(effort.round_count):
        if failure_count > effort.max_failed_rounds or deadline.remaining_seconds <= 0:
            break
        schedule = replace(schedule, seed=round_index, deadline=deadline)
        trained, errors, round_step_count = _train_round(best, data, blocks, schedule, errors)
        logger.info("Distillation round %d reaches %.2f dB", round_index + 1, trained.measure_objective_db())
        if trained.measure_objective_db() > best.measure_objective_db():
            best = trained
            step_count += round_step_count
        else:
            failure_count += 1
            schedule = replace(schedule, step_size=schedule.step_size / _STEP_SIZE_DECAY)
    if best is candidate and failure_count:
        best = trained
        step_count = round_step_count
    best.detail = f"{step_count} steps of {schedule.batch_size} samples, in {len(blocks)} block(s)"
    yield best


def _list_constants(candidate: Candidate) -> Iterator[TrainedConstant]:
    graph = candidate.graph.with_constants(candidate.adjusted)
    return list_trained_constants(graph, candidate.session.layers, candidate.session.calibrate_fit())


def _lacks_gradients(candidate: Candidate) -> bool:
    """Return whether a node that runs in ONNX Runtime lies between the weights and the outputs."""
    reference = candidate.session.build_reference()
    graph = reference.graph
    fallbacks = reference.executor.fallback_nodes & graph.find_upstream_nodes(reference.probes)
    return any(node.stage != "pre" and graph.is_float(node.output) for node in fallbacks)


def _split_into_blocks(candidate: Candidate, constants: Iterable[TrainedConstant]) -> list[dict[str, int]]:
    """Return consecutive constants whose training state fits in memory together, with their sizes by name."""
    compute = candidate.session.compute
    available_bytes = batch_sizing.get_available_memory_bytes(candidate.graph, compute.local_device, compute.memory)
    max_bytes = min(max(available_bytes // 2, _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)
    blocks: list[dict[str, int]] = []
    block_bytes = 0
    for constant in constants:
        constant_bytes = _BYTES_PER_TRAINED_VALUE * constant.initial.size
        if not blocks or block_bytes + constant_bytes > max_bytes:
            blocks.append({})
            block_bytes = 0
        blocks[-1][constant.name] = constant.initial.size
        block_bytes += constant_bytes
    return blocks


def _plan_round(
    candidate: Candidate, effort: Effort, data: TrainingData, blocks: list[dict[str, int]]
) -> TrainingSchedule:
    """Return the schedule of each block in one round."""
    graph = candidate.graph
    sequence_count, frame_count = data.sequences.shape
    value_count = sum(graph.get_size(layer.output) for layer in candidate.session.layers)
    batch_size = min(int(np.clip(_BATCH_VALUES // max(value_count, 1), *_BATCH_SIZE_LIMITS)), sequence_count)
    pass_flops = _PASSES_PER_SAMPLE * batch_size * frame_count * batch_sizing.estimate_sample_flops(graph)
    step_flops = sum(pass_flops + _FLOPS_PER_TRAINED_VALUE * sum(block.values()) for block in blocks)
    epoch_steps = max(effort.round_epochs * sequence_count // batch_size // max(len(blocks), 1), _MIN_STEP_COUNT)
    step_count = min(epoch_steps, int(effort.round_flops / max(step_flops, 1)), effort.round_steps)
    step_size = _STEP_SIZE if candidate.sets_ranges else _DERIVED_RANGES_STEP_SIZE
    return TrainingSchedule(step_count, batch_size, step_size, 0, Deadline())


def _train_round(
    candidate: Candidate,
    data: TrainingData,
    blocks: list[dict[str, int]],
    schedule: TrainingSchedule,
    errors: np.ndarray,
) -> tuple[Candidate, np.ndarray, int]:
    """Train each block in turn, and return the result with each sequence's latest error and the count of steps."""
    step_count = 0
    for index, block in enumerate(blocks):
        deadline = schedule.deadline.take_fraction(1 / (len(blocks) - index))
        block_schedule = replace(schedule, seed=schedule.seed * len(blocks) + index, deadline=deadline)
        # A search without a time limit must not resume from a round that a time limit shortened.
        keyed_schedule = replace(block_schedule, deadline=Deadline(math.inf if math.isinf(deadline.seconds) else 0, 0))
        key = f"distillation {list(block)} {keyed_schedule} {candidate.cache_key}"
        train = partial(_train_block, candidate, data, block, block_schedule, errors)
        arrays = candidate.session.load_or_compute(key, train)
        errors = arrays[_ERRORS_KEY]
        step_count += int(arrays[_STEP_COUNT_KEY])
        ranges = {name: (float(low), float(high)) for name, (low, high) in _select(arrays, _RANGE_PREFIX).items()}
        recipe = candidate.recipe.replace(ranges=candidate.recipe.ranges | ranges)
        adjusted = candidate.adjusted | _select(arrays, _CONSTANT_PREFIX)
        candidate = replace(candidate, recipe=recipe, adjusted=adjusted, distilled=adjusted)
    return candidate, errors, step_count


def _train_block(
    candidate: Candidate, data: TrainingData, block: dict[str, int], schedule: TrainingSchedule, errors: np.ndarray
) -> Arrays:
    constants = [constant for constant in _list_constants(candidate) if constant.name in block]
    result = BlockTrainer(candidate, constants, data).train(schedule, errors)
    arrays = {_CONSTANT_PREFIX + name: array for name, array in result.constants.items()}
    arrays |= {_RANGE_PREFIX + name: np.array(bounds) for name, bounds in result.ranges.items()}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        logger.info("Discarding a block's training, which produced NaN or infinity")
        arrays = {}
    return arrays | {_ERRORS_KEY: result.errors, _STEP_COUNT_KEY: np.array(result.step_count)}


def _select(arrays: Arrays, prefix: str) -> Arrays:
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
