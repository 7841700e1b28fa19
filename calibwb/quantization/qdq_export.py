"""Export a plan as QuantizeLinear and DequantizeLinear nodes, in a model with the user's own inputs and outputs."""

from dataclasses import replace

import numpy as np
import onnx

from calibwb.graph.editor import GraphEditor, NameGenerator, rename_tensors, sort_topologically
from calibwb.graph.ir import Graph, Node, TensorType
from calibwb.graph.passes.constant_folding import fold_constants
from calibwb.graph.passes.version_conversion import convert_opset
from calibwb.quantization.plan import QuantizationPlan
from calibwb.quantization.qparams import Encoding

_OPSET_FOR_16_BITS = 21


def insert_qdq_nodes(graph: Graph, plan: QuantizationPlan, signed: bool = False) -> Graph:
    """Return the graph with integer constants, and a Q/DQ pair on every quantized activation.

    Unless `signed` is true, int8 tensors are stored as uint8 with the same values. On x86 without VNNI,
    ONNX Runtime's fused kernels saturate with int8 weights, and not with uint8 weights.
    """
    encodings = (*plan.activations.values(), *plan.constants.values())
    if any(encoding.is_integer and encoding.is_16_bit for encoding in encodings):
        graph = fold_constants(convert_opset(graph, max(graph.opset, _OPSET_FOR_16_BITS)))
    if not signed:
        plan = replace(plan, activations=_make_unsigned(plan.activations), constants=_make_unsigned(plan.constants))
    editor = GraphEditor(graph)
    # A runtime selects integer kernels by the Q/DQ nodes next to an op, so moved tensors repeat their origin's pair.
    activations = {name: encoding for name in (*plan.activations, *plan.moved) if (encoding := plan.get_encoding(name))}
    shape_constants = {name for node in graph.folded_shape_nodes for name in node.outputs}
    dequantized_names = {}
    for node in graph.nodes:
        if node.stage != "device":
            continue
        for name in node.dependencies:
            if name in dequantized_names:
                continue
            producer = graph.producers.get(name)
            if name in plan.constants and name not in shape_constants:
                encoding = plan.constants[name]
                integers = encoding.quantize(graph.constants[name], plan.rounding)
                stored_name = editor.add_constant(f"{name}_quantized", integers)
                dequantized_names[name] = _add_qdq_nodes(editor, node, stored_name, name, encoding)
            elif name in activations and (producer is None or producer.stage != "device"):
                dequantized_names[name] = _add_qdq_nodes(editor, node, name, name, activations[name], quantize=True)
        new_inputs = {name: dequantized_names[name] for name in node.dependencies if name in dequantized_names}
        new_outputs = {
            name: editor.names.generate_name(f"{name}_float") for name in node.outputs if name in activations
        }
        editor.replace_node(node, rename_tensors(node, new_inputs | new_outputs))
        for name, float_name in new_outputs.items():
            _add_qdq_nodes(editor, node, float_name, name, activations[name], quantize=True, output=name)
    return editor.build_graph()


def widen_matmul_weights(graph: Graph, plan: QuantizationPlan) -> QuantizationPlan:
    """Return the plan with int16 storage, and the same values, for matrices that no 8-bit kernel multiplies.

    A default ONNX Runtime session turns such a product with 8-bit weights into MatMulNBits, which rounds its input
    to 8 bits again.
    """
    widened = {}
    for node in graph.nodes:
        if node.op not in ("MatMul", "Gemm") or not (weights := plan.constants.get(node.inputs[1])):
            continue
        input_encoding = plan.get_encoding(node.inputs[0])
        output_encoding = _find_output_encoding(graph, plan, node)
        has_8_bit_input = input_encoding and input_encoding.is_8_bit and input_encoding.is_per_tensor
        has_8_bit_kernel = has_8_bit_input and (output_encoding is None or output_encoding.is_8_bit)
        if weights.is_8_bit and not has_8_bit_kernel:
            widened[node.inputs[1]] = replace(weights, dtype="int16")
    return replace(plan, constants=plan.constants | widened)


def _find_output_encoding(graph: Graph, plan: QuantizationPlan, node: Node) -> Encoding | None:
    """Return the encoding at the end of the layer that starts with `node`."""
    name = node.output
    while name not in plan.activations and name not in plan.floats and graph.consumers.get(name):
        name = graph.consumers[name][0].output
    return plan.activations.get(name)


def _make_unsigned(encodings: dict[str, Encoding]) -> dict[str, Encoding]:
    return encodings | {
        name: replace(encoding, dtype="uint8", zero=np.asarray(encoding.zero - encoding.limits[0]))
        for name, encoding in encodings.items()
        if encoding.dtype == "int8"
    }


def restore_signature(graph: Graph) -> Graph:
    """Return the graph with the types, symbolic sizes and unused inputs that the user's file declared."""
    names = NameGenerator(graph)
    nodes = list(graph.nodes)
    types = dict(graph.types)
    constants = dict(graph.constants)
    if _can_restore_shape_nodes(graph):
        nodes += graph.folded_shape_nodes
        for name in (name for node in graph.folded_shape_nodes for name in node.outputs):
            constants.pop(name, None)
    inputs = [value.name for value in graph.signature.input]
    casts = []
    inner_names = {}
    for value in (*graph.signature.input, *graph.signature.output):
        name = value.name
        element_type = value.type.tensor_type.elem_type
        if name in inputs and name not in graph.inputs:
            # The `set` option made this input constant. The model still accepts it, and no longer reads it.
            inner_names[name] = names.generate_name(f"{name}_fixed")
            if name in constants:
                constants[inner_names[name]] = constants.pop(name)
        elif element_type not in (0, onnx.TensorProto.FLOAT) and graph.is_float(name) and name not in inner_names:
            inner_names[name] = names.generate_name(f"{name}_float32")
            if name in inputs:
                casts.append(Node("Cast", (name,), (inner_names[name],), {"to": onnx.TensorProto.FLOAT}))
            else:
                casts.append(Node("Cast", (inner_names[name],), (name,), {"to": element_type}))
        if value.type.tensor_type.HasField("shape"):
            types[name] = TensorType.from_proto(value.type)
        elif element_type:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
            types[name] = TensorType.from_dtype(dtype, graph.get_shape(name))
    nodes = sort_topologically([*casts, *(rename_tensors(node, inner_names) for node in nodes)])
    restored = replace(graph, nodes=nodes, constants=constants, types=types, folded_shape_nodes=[])
    return restored.extract_subgraph(inputs, graph.outputs)


def _can_restore_shape_nodes(graph: Graph) -> bool:
    """Return whether every tensor that `graph.folded_shape_nodes` read still exists."""
    shape_outputs = (name for node in graph.folded_shape_nodes for name in node.outputs)
    available = {*graph.inputs, *graph.producers, *graph.constants, *shape_outputs}
    return all(available.issuperset(node.dependencies) for node in graph.folded_shape_nodes)


def _add_qdq_nodes(
    editor: GraphEditor,
    anchor: Node,
    source: str,
    name_prefix: str,
    encoding: Encoding,
    quantize: bool = False,
    output: str = "",
) -> str:
    """Dequantize `source`, after quantizing it if `quantize` is true, and return the name of the result."""
    output = output or editor.names.generate_name(f"{name_prefix}_dequantized")
    quantized = editor.names.generate_name(f"{name_prefix}_quantized") if quantize else source
    if not encoding.is_integer:
        if quantize:
            editor.add_node(anchor, "Cast", [source], quantized, to=onnx.TensorProto.FLOAT16)
        return editor.add_node(anchor, "Cast", [quantized], output, to=onnx.TensorProto.FLOAT)
    scale = editor.add_constant(f"{name_prefix}_scale", encoding.scale, np.float32)
    zero_point = editor.add_constant(f"{name_prefix}_zero_point", encoding.zero, encoding.dtype)
    axis = {} if encoding.is_per_tensor else {"axis": encoding.axis}
    if quantize and axis:
        # ONNX Runtime fuses such a pair into kernels that reject a scale per channel. Max and Min, which change
        # no finite value here, prevent that fusion.
        limits = np.finfo(np.float32)
        guarded = editor.add_node(anchor, "Max", [source, editor.add_constant("lowest", limits.min, np.float32)])
        editor.add_node(anchor, "QuantizeLinear", [guarded, scale, zero_point], quantized, **axis)
        dequantized = editor.add_node(anchor, "DequantizeLinear", [quantized, scale, zero_point], axis=encoding.axis)
        return editor.add_node(
            anchor, "Min", [dequantized, editor.add_constant("highest", limits.max, np.float32)], output
        )
    if quantize:
        editor.add_node(anchor, "QuantizeLinear", [source, scale, zero_point], quantized)
    return editor.add_node(anchor, "DequantizeLinear", [quantized, scale, zero_point], output, **axis)
