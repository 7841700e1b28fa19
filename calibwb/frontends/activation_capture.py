"""Run a model, and pass copies of each node's input and output tensors to a sink."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.frontends.module_loader import flatten_tensors, set_eval_mode
from calibwb.graph.io import read_model
from calibwb.graph.ort_runner import run_node

NodeFilter = Callable[[str, str], bool]
Sink = Callable[[str, str, list[np.ndarray], list[np.ndarray]], None]


def _copy_to_numpy(value: Any) -> list[np.ndarray]:
    """Return copies of the tensors in `value`, since a subsequent in-place op would change them."""
    tensors = (tensor.detach().cpu() for tensor in flatten_tensors(value))
    return [(tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy() for tensor in tensors]


class _CaptureMode(TorchFunctionMode):
    """Intercepts every torch function, including the functional ops that module hooks omit."""

    def __init__(self, is_selected: NodeFilter, sink: Sink) -> None:
        super().__init__()
        self.is_selected = is_selected
        self.sink = sink
        self.module_paths = [""]
        self.name_counts = Counter[str]()

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        op = function.__name__.strip("_") if function.__name__.startswith("__") else function.__name__
        base_name = f"{self.module_paths[-1]}/{op}".lstrip("/")
        name = f"{base_name}#{self.name_counts[base_name] + 1}" if self.name_counts[base_name] else base_name
        is_captured = op not in ("get", "size", "dim") and self.is_selected(name, op)
        inputs = _copy_to_numpy((args, kwargs)) if is_captured else []
        result = function(*args, **kwargs or {})
        output = args[0] if op == "setitem" else result
        if flatten_tensors(output):
            self.name_counts[base_name] += 1
            if is_captured:
                self.sink(name, op, inputs, _copy_to_numpy(output))
        return result

    def track_module(self, path: str, module: nn.Module, stack: ExitStack) -> None:
        def pop_path(*_: Any) -> None:
            self.module_paths.pop()

        stack.enter_context(module.register_forward_pre_hook(lambda *_: self.module_paths.append(path)))
        stack.enter_context(module.register_forward_hook(pop_path))


class _CaptureInterpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, is_selected: NodeFilter, sink: Sink) -> None:
        super().__init__(module)
        self.is_selected = is_selected
        self.sink = sink

    def run_node(self, node: fx.Node) -> Any:
        target: Any = type(self.fetch_attr(str(node.target))) if node.op == "call_module" else node.target
        op = getattr(target, "__name__", target) if node.op.startswith("call") else node.op
        if not self.is_selected(node.name, op):
            return super().run_node(node)
        inputs = _copy_to_numpy(self.fetch_args_kwargs_from_env(node))
        result = super().run_node(node)
        self.sink(node.name, op, inputs, _copy_to_numpy(result))
        return result


def capture_module(model: nn.Module, inputs: Any, is_selected: NodeFilter, sink: Sink) -> None:
    """Run in eval mode on copies of the inputs, so that neither the module nor the inputs change."""
    keyword_inputs = (
        {name: torch.as_tensor(tensor).clone() for name, tensor in inputs.items()}
        if isinstance(inputs, Mapping)
        else {}
    )
    positional_inputs = [] if keyword_inputs else [torch.as_tensor(tensor).clone() for tensor in _to_sequence(inputs)]
    with torch.no_grad(), set_eval_mode(model), ExitStack() as stack:
        if isinstance(model, fx.GraphModule):
            names = [str(node.target) for node in model.graph.find_nodes(op="placeholder")]
            _CaptureInterpreter(model, is_selected, sink).run(
                *positional_inputs, *(keyword_inputs[name] for name in names if name in keyword_inputs)
            )
            return
        mode = _CaptureMode(is_selected, sink)
        for path, module in model.named_modules():
            mode.track_module(path, module, stack)
        with mode:
            model(*positional_inputs, **keyword_inputs)


def capture_onnx(path: Path, inputs: Any, is_selected: NodeFilter, sink: Sink) -> None:
    """Run node by node in ONNX Runtime, releasing each tensor after its last consumer."""
    model = read_model(path)
    arrays = inputs if isinstance(inputs, Mapping) else dict(zip(model.inputs, _to_sequence(inputs), strict=False))
    if missing := [name for name in model.inputs if name not in arrays]:
        raise InputError(
            f"`inputs` has no array for the model's input '{missing[0]}'. Give an array for each of: "
            f"{', '.join(model.inputs)}."
        )
    values = model.constants | {name: np.asarray(arrays[name], model.get_dtype(name)) for name in model.inputs}
    name_counts = Counter[str]()
    for node in model.nodes:
        with wrap_as_input_error(f"The node '{node.label}' ({node.op}) fails on these inputs", "Check their shapes."):
            outputs = run_node(node, values, model.opsets)
        base_name = node.path or node.output
        name_counts[base_name] += 1
        name = f"{base_name}#{name_counts[base_name]}" if name_counts[base_name] > 1 else base_name
        if is_selected(name, node.op):
            sink(
                name,
                node.op,
                [values[tensor_name] for tensor_name in node.inputs if tensor_name],
                list(outputs.values()),
            )
        values |= outputs
        for tensor_name in node.dependencies:
            if model.consumers[tensor_name][-1] is node:
                del values[tensor_name]


def _to_sequence(inputs: Any) -> Sequence[Any]:
    return inputs if isinstance(inputs, tuple | list) else [inputs]
