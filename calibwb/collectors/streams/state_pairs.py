"""Recognize and validate the outputs that feed a model's inputs on its next call."""

import re
from collections.abc import Mapping

from calibwb.common.errors import InputError, make_unknown_name_error
from calibwb.common.findings import Finding, create_finding
from calibwb.common.formatting import format_name_list, format_shape
from calibwb.graph.ir import Graph
from calibwb.graph.passes.constant_folding import get_declared_dims

STATE_NAME = re.compile(r"state|cache|hidden|memory|past_key|^[hc]_?(\d*|in|prev|x)$", re.IGNORECASE)
_DIRECTION_WORDS = {"in", "input", "out", "output", "new", "next", "old", "prev", "updated", "init", "initial", "n"}


def find_state_pairs(graph: Graph) -> dict[str, str]:
    """Return the input of each output that has its type, its shape and its name, such as 'stateN' and 'state'."""
    pairs: dict[str, str] = {}
    for name in graph.inputs if len(graph.inputs) > 1 else ():
        stem = _get_stem(name)
        if not STATE_NAME.search(name) and not STATE_NAME.search(stem):
            continue
        outputs = [output for output in graph.outputs if output not in pairs and can_feed(graph, output, name)]
        # The index of 'h0' is a time step if the output is 'hn' or 'h1', and a layer if it is 'h0_out'.
        matches = [output for output in outputs if _get_stem(output) == stem]
        matches = matches or [output for output in outputs if _get_stem(output).rstrip("1") == stem.rstrip("0")]
        if len(matches) == 1:
            pairs[matches[0]] = name
    return pairs


def _get_stem(name: str) -> str:
    """Return `name` in lower case, without separators and words such as 'in' and 'next'."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]
    return re.sub(r"^([hc])n(?=\d*$)", r"\1", "".join(word for word in words if word not in _DIRECTION_WORDS))


def can_feed(graph: Graph, output: str, name: str) -> bool:
    """Return whether the declared type and dimensions of `output` are compatible with those of the input `name`."""
    if output not in graph.types or not graph.types[output].proto.HasField("tensor_type"):
        return False
    if graph.get_dtype(output) != graph.get_dtype(name):
        return False
    output_dims = get_declared_dims(graph, output)
    input_dims = get_declared_dims(graph, name)
    if output_dims is None or input_dims is None:
        return True
    return len(output_dims) == len(input_dims) and all(
        first == second or isinstance(first, str) or isinstance(second, str)
        for first, second in zip(output_dims, input_dims, strict=True)
    )


def validate_state_pairs(graph: Graph, state: Mapping[str, str], constants: Mapping[str, object]) -> None:
    """Raise InputError unless each output in `state` can feed its input, and an input remains for the data."""
    for output, name in state.items():
        if output in graph.inputs and name in graph.outputs:
            raise InputError(f"`state` takes the output first. Give `state={ {name: output}!r}`.")
        if output not in graph.outputs:
            raise make_unknown_name_error("model output", output, graph.outputs)
        if name not in graph.inputs:
            raise make_unknown_name_error("model input", name, graph.inputs)
        if name in constants:
            raise InputError(f"The input '{name}' is a recurrent state and cannot be constant. Omit it from `set`.")
        if not can_feed(graph, output, name):
            raise InputError(
                f"The output {_describe_tensor(graph, output)} cannot feed the input {_describe_tensor(graph, name)}. "
                "Give `state` an output and an input of one type and shape."
            )
    if len(set(state.values())) < len(state):
        raise InputError("`state` feeds one input from several outputs. Give each input once.")
    if state and set(graph.inputs) <= {*state.values(), *constants}:
        raise InputError("`state` and `set` leave no input for the data. Give `state` only the recurrent inputs.")


def _describe_tensor(graph: Graph, name: str) -> str:
    return f"'{name}' {format_shape(get_declared_dims(graph, name) or '?')}"


def check_undeclared_state(graph: Graph, state: Mapping[str, str]) -> list[Finding]:
    """Return an error if the model evidently has a recurrent state that `state` does not feed back."""
    pairs = {
        output: name
        for output, name in find_state_pairs(graph).items()
        if name not in state.values() and output not in state
    }
    if not pairs:
        return []
    names = list(pairs.values())
    message = (
        f"The model has a recurrent state ({format_name_list(names)}) that this study does not feed back. On the "
        "device the quantized model reads its own state, so its error accumulates, and these scores are too high."
    )
    fix = f"Collect consecutive frames with `state={ {**state, **pairs}!r}`."
    return [create_finding("error", "state-not-fed-back", names[0], message, fix)]
