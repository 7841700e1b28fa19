"""Compute the states that a quantized streaming model feeds back to itself."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
import torch

from calibwb.engine.kernel_builder import Values
from calibwb.graph.ir import Arrays
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.samples.sample_store import Batch


class StateStepper:
    """Runs `slot_count` stretches at a time, each with its state in one slot.

    Only the layers between the state inputs and the state outputs run once for each time step. The layers before them
    run once for a whole batch of frames, and those after them do not run.

    Attributes:
        frame_order: The index of every frame, in the order in which `advance_states` must receive them.
    """

    def __init__(
        self, simulation: FakeQuantModel, state: Mapping[str, str], stretches: Sequence[range], slot_count: int
    ) -> None:
        self._simulation = simulation
        self._executor = simulation.integer_executor
        self._state = state
        self._batched_layers, self._stepped_layers = _split_layers(simulation, state)
        self._step_keys = {key for index in self._stepped_layers for key in self._executor.get_input_keys(index)}
        self._step_keys.update(self._executor.get_output_key(output) for output in state)
        self._slot_count = slot_count
        self._slot_states: Arrays = {}
        # For each frame, the index of its group of `slot_count` stretches, its time step and its slot.
        self._positions = np.zeros((sum(map(len, stretches)), 3), np.int64)
        # In descending order of length, the stretches that have a frame at a time step are in consecutive slots.
        for rank, stretch in enumerate(sorted(stretches, key=len, reverse=True)):
            group, slot = divmod(rank, slot_count)
            self._positions[stretch.start : stretch.stop] = group, 0, slot
            self._positions[stretch.start : stretch.stop, 1] = np.arange(len(stretch))
        self.frame_order: list[int] = np.lexsort(self._positions.T[::-1]).tolist()

    @torch.inference_mode()
    def advance_states(self, frames: Batch) -> Arrays:
        """Return the quantized model's state before each of `frames`, which are the next ones of `frame_order`."""
        states = {name: frames.inputs[name].copy() for name in self._state.values()}
        if not self._slot_states:
            self._slot_states = {
                name: np.zeros((self._slot_count, *x.shape[1:]), x.dtype) for name, x in states.items()
            }
        values = self._executor.load_inputs(frames.inputs)
        self._run_layers(self._batched_layers, values)
        values = {key: value for key, value in values.items() if key in self._step_keys}
        first_row = 0
        for (_, step), positions in groupby(self._positions[frames.indices].tolist(), lambda position: position[:2]):
            slot_indices = [slot for _, _, slot in positions]
            slots = slice(slot_indices[0], slot_indices[-1] + 1)
            rows = slice(first_row, first_row + len(slot_indices))
            # At step 0 the stored state is the initial one, which both models share.
            for name in states if step else ():
                states[name][rows] = self._slot_states[name][slots]
            # A value that depends on no input has one row for all frames.
            step_values = {key: value if len(value) == 1 else value[rows] for key, value in values.items()}
            step_values |= self._executor.load_inputs({name: array[rows] for name, array in states.items()})
            self._run_layers(self._stepped_layers, step_values)
            for output, name in self._state.items():
                self._slot_states[name][slots] = step_values[self._executor.get_output_key(output)].cpu().numpy()
            first_row = rows.stop
        return states

    def _run_layers(self, indices: Sequence[int], values: Values) -> None:
        for index in indices:
            outputs = self._simulation.fake_quantize_outputs(index, self._executor.compute_layer(index, values))
            self._executor.store_outputs(index, values, outputs, keep=True)


def _split_layers(simulation: FakeQuantModel, state: Mapping[str, str]) -> tuple[list[int], list[int]]:
    """Return the indices of the layers that the state outputs need: those independent of the state, and the others."""
    layers = simulation.reference.layers
    required_names = set(state)
    required_indices = []
    for index in reversed(range(len(layers))):
        if not required_names.isdisjoint(layers[index].outputs):
            required_names.update(layers[index].inputs)
            required_indices.append(index)
    dependent_names = set(state.values())
    independent_indices = []
    dependent_indices = []
    for index in reversed(required_indices):
        if dependent_names.isdisjoint(layers[index].inputs):
            independent_indices.append(index)
        else:
            dependent_names.update(layers[index].outputs)
            dependent_indices.append(index)
    return independent_indices, dependent_indices
