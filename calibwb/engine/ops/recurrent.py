"""LSTM, GRU and RNN. The sample axis broadcasts with the model's own batch axis."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from calibwb.engine.ops.registry import register_op, require_supported

State = tuple[Tensor, ...]
# One time step: (projected input, state, recurrent weight, recurrent bias) -> state.
Cell = Callable[[Tensor, State, Tensor, Tensor], State]


@register_op("LSTM", weights=(1, 2, 3, 4, 7))
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_hidden: Tensor | None = None,
    initial_cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    **attrs: Any,
) -> State:
    require_supported(peepholes is None and not attrs.get("input_forget"))
    activations = ["Sigmoid", "Tanh", "Tanh"]
    return _unroll_cell(_run_lstm_cell, activations, x, (w, r, bias), lengths, [initial_hidden, initial_cell], attrs)


def _run_lstm_cell(projected: Tensor, state: State, weight: Tensor, bias: Tensor) -> State:
    input_gate, output_gate, forget_gate, cell_gate = (projected + state[0] @ weight.t() + bias).chunk(4, -1)
    cell_state = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * cell_gate.tanh()
    return output_gate.sigmoid() * cell_state.tanh(), cell_state


@register_op("GRU", weights=(1, 2, 3, 4))
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_hidden: Tensor | None = None,
    **attrs: Any,
) -> State:
    def run_cell(projected: Tensor, state: State, weight: Tensor, recurrent_bias: Tensor) -> State:
        input_terms = projected.chunk(3, -1)
        recurrent_terms = (state[0] @ weight.t() + recurrent_bias).chunk(3, -1)
        update_gate = (input_terms[0] + recurrent_terms[0]).sigmoid()
        reset_gate = (input_terms[1] + recurrent_terms[1]).sigmoid()
        if attrs.get("linear_before_reset"):
            reset_term = reset_gate * recurrent_terms[2]
        else:
            reset_term = (reset_gate * state[0]) @ weight.chunk(3)[2].t() + recurrent_bias.chunk(3)[2]
        return (torch.lerp((input_terms[2] + reset_term).tanh(), state[0], update_gate),)

    return _unroll_cell(run_cell, ["Sigmoid", "Tanh"], x, (w, r, bias), lengths, [initial_hidden], attrs)


@register_op("RNN", weights=(1, 2, 3, 4))
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_hidden: Tensor | None = None,
    **attrs: Any,
) -> State:
    return _unroll_cell(_run_rnn_cell, ["Tanh"], x, (w, r, bias), lengths, [initial_hidden], attrs)


def _run_rnn_cell(projected: Tensor, state: State, weight: Tensor, bias: Tensor) -> State:
    return ((projected + state[0] @ weight.t() + bias).tanh(),)


def _unroll_cell(
    cell: Cell,
    default_activations: list[str],
    x: Tensor,
    parameters: tuple[Tensor, Tensor, Tensor | None],
    lengths: Tensor | None,
    initial_states: Sequence[Tensor | None],
    attrs: dict[str, Any],
) -> State:
    """Run `cell` over `x` of [samples, steps, batch, inputs]. Each state is [samples, directions, batch, hidden]."""
    w, r, bias = parameters
    step_count = x.shape[1]
    activations = [name.decode() for name in attrs.get("activations", [])]
    require_supported(activations in ([], default_activations * len(w)))
    require_supported(not attrs.get("layout") and "clip" not in attrs)
    require_supported(lengths is None or (lengths == step_count).all())
    sequences = []
    final_states = []
    for direction in range(len(w)):
        input_bias, recurrent_bias = (w.new_zeros(2 * w.shape[1]) if bias is None else bias[direction]).chunk(2)
        projected = x @ w[direction].t() + input_bias
        state = tuple(
            x.new_zeros(1, 1, r.shape[2]) if initial is None else initial[:, direction] for initial in initial_states
        )
        is_reverse = direction == 1 or attrs.get("direction") == "reverse"
        outputs = {}
        for step in reversed(range(step_count)) if is_reverse else range(step_count):
            state = cell(projected[:, step], state, r[direction], recurrent_bias)
            outputs[step] = state[0]
        sequences.append(torch.stack([outputs[step] for step in range(step_count)], 1))
        final_states.append(state)
    return torch.stack(sequences, 2), *(torch.stack(states, 1) for states in zip(*final_states, strict=True))
